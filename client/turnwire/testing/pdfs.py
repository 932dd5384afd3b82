"""PDFs in a request, in the form that each API demands."""

from base64 import b64decode
from collections.abc import Callable
from typing import Any

from turnwire.content import Document

PDF_PARTS = {"image": "document", "image_url": "file", "input_image": "input_file"}
"""An API takes a PDF wherever it takes an image. This gives the type of the one from that of the other."""
_DATA_URL = "data:application/pdf;base64,"


def is_pdf_as_image(part: dict[str, Any]) -> bool:
    """The only form that Gemini takes, and no other provider does."""
    return bool(part["type"] == "image_url" and part["image_url"]["url"].startswith(_DATA_URL))


def read_pdf(part: dict[str, Any], require: Callable[[object, str], None]) -> Document:
    if part["type"] == "document":
        source = part["source"]
        require(source["media_type"] == "application/pdf", "document.source.media_type: must be 'application/pdf'")
        name = part.get("title", "")
        encoded = source["data"]
    elif part["type"] == "image_url":
        name = ""
        encoded = part["image_url"]["url"].removeprefix(_DATA_URL)
    else:
        file = part.get("file", part)
        name = file["filename"]
        require(name.lower().endswith(".pdf"), f"Invalid 'filename': '{name}' is not of a supported type.")
        require(file["file_data"].startswith(_DATA_URL), "Invalid file data: expected a data URL of a PDF.")
        encoded = file["file_data"].removeprefix(_DATA_URL)
    try:
        data = b64decode(encoded, validate=True)
    except ValueError:
        data = b""
    require(b"%PDF-" in data[:1024], "The PDF specified was not valid.")
    return Document(data, name=name)
