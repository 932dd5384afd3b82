"""Documents: which ones callers and tools may send, and the text that stands for one."""

import json
from collections.abc import Iterable, Iterator

from turnwire import v1 as pb

PDF = "application/pdf"
MAX_DOCUMENT_BYTES = 20 << 20
MAX_NAME_BYTES = 200
_TEXT_FORMATS = ("json", "ndjson", "jsonl", "xml", "yaml", "toml", "javascript", "sql", "sh", "csv")
_NO_TEXT = "[This PDF holds no text. It may be a scan, which only a model that takes PDFs can read.]"


def is_pdf(block: pb.Block) -> bool:
    return block.document.media_type == PDF


def documents_in(blocks: Iterable[pb.Block]) -> Iterator[pb.Block]:
    """The blocks that hold a document, those inside tools' results included."""
    for block in blocks:
        if block.HasField("document"):
            yield block
        yield from documents_in(block.tool_result.content)


def problem_with(document: pb.Document) -> str:
    """Why the document is refused, as far as that shows without parsing it. Empty if it is not."""
    data = document.data
    if len(document.name.encode()) > MAX_NAME_BYTES or "\0" in document.name:
        return f"a document's name may have up to {MAX_NAME_BYTES} bytes, with no NUL"
    if not data:
        return f"{describe(document)} is empty"
    if len(data) > MAX_DOCUMENT_BYTES:
        return f"{describe(document)} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB"
    if document.media_type == PDF:
        return "" if b"%PDF-" in data[:1024] else f"{describe(document)} is not a PDF"
    if not _is_text_type(document.media_type):
        return f"{describe(document)} has the type {document.media_type[:100]!r}; give {PDF}, or a type of text"
    try:
        is_text = "\0" not in data.decode()
    except UnicodeDecodeError:
        is_text = False
    return "" if is_text else f"{describe(document)} is not UTF-8 text"


def as_sent(document: pb.Document) -> pb.Block:
    """The document without the fields that only the server may set."""
    return pb.Block(document=pb.Document(media_type=document.media_type, data=document.data, name=document.name))


def describe(document: pb.Document) -> str:
    return f"the document {document.name!r}" if document.name else "the document"


def contents(document: pb.Document) -> str:
    """A text file's text, or what was extracted from a PDF."""
    if document.media_type == PDF:
        return document.extracted_text or _NO_TEXT
    return document.data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def as_text(document: pb.Document) -> str:
    """What a model is shown in place of the file. Its contents cannot close the tag and pass for the user's words."""
    name = f" name={json.dumps(document.name, ensure_ascii=False)}" if document.name else ""
    inside = f"<document{name}>\n{contents(document)}".replace("</document", "&lt;/document")
    return f"{inside}\n</document>"


def text_of_documents(blocks: Iterable[pb.Block]) -> str:
    return "\n".join(contents(block.document) for block in documents_in(blocks))


def _is_text_type(media_type: str) -> bool:
    """Such as text/csv, application/json, application/ld+json and application/x-yaml, with any parameters."""
    family, _, subtype = media_type.partition(";")[0].strip().lower().partition("/")
    text_format = subtype.rpartition("+")[2].removeprefix("x-")
    return len(media_type) <= MAX_NAME_BYTES and (family == "text" or text_format in _TEXT_FORMATS)
