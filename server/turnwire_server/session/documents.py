"""Documents: which ones callers and tools may send, and the text that stands for one."""

import json
from collections.abc import Iterable, Iterator

from turnwire import v1 as pb
from turnwire_server.session.file_types import DOCX, IMAGE_TYPES, PDF, XLSX, UnusableFile, identify

MAX_DOCUMENT_BYTES = 20 << 20
MAX_NAME_BYTES = 200
_EXTRACTED = (PDF, XLSX, DOCX)
_NO_TEXT = "[This PDF holds no text. It may be a scan, which only a model that takes PDFs can read.]"


def is_pdf(block: pb.Block) -> bool:
    return block.document.media_type == PDF


def needs_extraction(block: pb.Block) -> bool:
    """Whether it is a document whose text must be taken out of it."""
    return block.document.media_type in _EXTRACTED


def is_text_file(block: pb.Block) -> bool:
    return block.HasField("document") and not needs_extraction(block)


def documents_in(blocks: Iterable[pb.Block]) -> Iterator[pb.Block]:
    """The blocks that hold a document, those inside tools' results included."""
    for block in blocks:
        if block.HasField("document"):
            yield block
        yield from documents_in(block.tool_result.content)


def file_block(data: bytes, label: str, name: str) -> pb.Block:
    """The image or the document that a file is. Raises `UnusableFile` for what is refused, if that shows unparsed."""
    media_type, data = identify(data, label, describe(name))
    is_image = media_type in IMAGE_TYPES
    if not is_image and (len(name.encode()) > MAX_NAME_BYTES or "\0" in name):
        raise UnusableFile(f"a document's name may have up to {MAX_NAME_BYTES} bytes, with no NUL")
    if not is_image and len(data) > MAX_DOCUMENT_BYTES:
        raise UnusableFile(f"{describe(name)} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    block = pb.Block() if is_image else pb.Block(document=pb.Document(name=name))
    file = block.image if is_image else block.document
    file.media_type, file.data = media_type, data  # Constructors would copy the data three times.
    return block


def describe(name: str) -> str:
    return f"the document {name[:MAX_NAME_BYTES]!r}" if name else "the document"


def contents(document: pb.Document) -> str:
    """A text file's text, or what was extracted from another."""
    if document.media_type in _EXTRACTED:
        return document.extracted_text or (_NO_TEXT if document.media_type == PDF else "")
    return document.data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def as_text(document: pb.Document) -> str:
    """What a model is shown in place of the file. Its contents cannot close the tag and pass for the user's words."""
    name = f" name={json.dumps(document.name, ensure_ascii=False)}" if document.name else ""
    inside = f"<document{name}>\n{contents(document)}".replace("</document", "&lt;/document")
    return f"{inside}\n</document>"


def text_of_documents(blocks: Iterable[pb.Block]) -> str:
    return "\n".join(contents(block.document) for block in documents_in(blocks))
