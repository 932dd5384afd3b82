"""Tells what a file is. Its bytes decide, since a label comes from a file's name or a browser's guess."""

import codecs
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from webencodings import Encoding

PDF = "application/pdf"
XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
HEIC = "image/heic"
_IMAGE_MARKS = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    HEIC: re.compile(rb"\0...ftyp(hei[cmsx]|hev[cmsx]|m[is]f1)", re.DOTALL),
}
IMAGE_TYPES = tuple(_IMAGE_MARKS)
HEAD_BYTES = 1024
"""Enough of a file for `has_mark`."""
_PDF_MARK = re.compile(rb"(\xef\xbb\xbf)?\s{0,1000}%PDF-")
_ZIP_MARK = b"PK\3\4"
_OLD_OFFICE_MARK = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_MAIN_PARTS = {b"xl/workbook.xml": XLSX, b"word/document": DOCX, b"ppt/presentation.xml": ""}
_ZIP_INDEX_BYTES = 1 << 20
_MAX_LABEL_LENGTH = 200
_TEXT_FORMATS = ("json", "ndjson", "jsonl", "xml", "yaml", "toml", "javascript", "sql", "sh", "csv")
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^\s";]+)')
_CONTROL = re.compile("[\x01-\x08\x0e-\x19]")
_GIVE = "give text, a PDF, an xlsx or docx file, or a PNG, JPEG, GIF, WebP or HEIC image"


class UnusableFile(Exception):
    """Why a file or a block is refused."""


def identify(data: bytes, label: str, called: str) -> tuple[str, bytes]:
    """The file's media type and its bytes, which for a text are UTF-8. A refusal says that it is `called` this."""
    label = label[: _MAX_LABEL_LENGTH + 1]
    if not data:
        raise UnusableFile(f"{called} is empty")
    if marked := image_type(data) or _document_type(data):
        return marked, data
    if data.startswith(_OLD_OFFICE_MARK):
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise UnusableFile(f"{called} needs a password; save a copy without one")
        raise UnusableFile(f"{called} is in an old Office format, such as .xls or .doc; save it as xlsx, docx or PDF")
    if data.startswith(_ZIP_MARK):
        raise UnusableFile(
            f"{called} has the type {label!r}, and is an archive that is damaged or not supported; {_GIVE}"
        )
    if _essence(label) in IMAGE_TYPES:
        return _essence(label), data  # A provider may know it.
    if _essence(label) == PDF:
        # Readers allow a PDF some bytes before its mark. Without one it is most often the page of a failed download.
        if b"%PDF-" not in data[:HEAD_BYTES]:
            raise UnusableFile(f"{called} is not a PDF")
        return PDF, data
    return _as_utf8(data, label, called)


def image_type(data: bytes) -> str:
    return next((media_type for media_type, mark in _IMAGE_MARKS.items() if mark.match(data)), "")


def has_mark(head: bytes) -> bool:
    """Whether the start of a file says that it is something other than UTF-8 text."""
    marks = (_ZIP_MARK, _OLD_OFFICE_MARK, BOM_UTF16_LE, BOM_UTF16_BE)
    return head.startswith(marks) or bool(image_type(head) or _PDF_MARK.match(head))


def _document_type(data: bytes) -> str:
    """Nothing is parsed here. An archive's index comes last, after any Office file that is embedded in it."""
    if not data.startswith(_ZIP_MARK):
        return PDF if _PDF_MARK.match(data) else ""
    place, media_type = max((data.rfind(part, -_ZIP_INDEX_BYTES), kind) for part, kind in _MAIN_PARTS.items())
    return media_type if place >= 0 else ""


def _as_utf8(data: bytes, label: str, called: str) -> tuple[str, bytes]:
    import webencodings

    declared = _CHARSET.search(label.lower())
    # Mail programs call any text ASCII, and the web's name for that is a code page.
    charset = declared[1] if declared and declared[1] not in ("ascii", "us-ascii") else "utf-8"
    try:
        text, encoding = webencodings.decode(data, _encoding(charset, data), errors="strict")
    except LookupError:
        raise UnusableFile(f"{called} has the unknown charset {charset!r}; save it as UTF-8") from None
    except UnicodeDecodeError as error:
        if b"\0" in data[:HEAD_BYTES] and error.encoding == "utf-8":
            raise _not_text(label, called) from None
        tried = charset if error.encoding == "charmap" else error.encoding
        raise UnusableFile(
            f"{called} is not {tried.upper()} text, at byte {error.start}, and a code page is never guessed; "
            "save it as UTF-8, or name its charset in its media type, as in 'text/csv; charset=windows-1252'"
        ) from None
    # Fixed-width exports pad with NULs. One at the very start is of UTF-16 or UTF-32 that nothing declares.
    has_nuls = "\0" in text
    if has_nuls and ("\0" in text[:2] or _CONTROL.search(text, 0, HEAD_BYTES)):
        raise _not_text(label, called)
    if has_nuls or encoding.name != "utf-8":
        label, data = _essence(label), text.replace("\0", " ").encode()
    return label if _is_text_type(label) else "text/plain", data


def _encoding(charset: str, data: bytes) -> "Encoding":
    """The web's names, with Python's spellings of them and its code pages. Raises LookupError for any other."""
    import webencodings

    bare = re.sub("[_-]|sig$", "", charset)
    if (encoding := webencodings.lookup(charset) or webencodings.lookup(bare)) is None:
        if not re.fullmatch(r"cp[0-9]{3,4}", bare):
            raise LookupError(charset)
        return webencodings.Encoding(bare, codecs.lookup(bare))
    # What HTTP's libraries call any text. Real text in it is hardly ever valid UTF-8.
    if encoding.name == "windows-1252":
        with suppress(UnicodeDecodeError):
            data.decode()
            return webencodings.UTF8
    return encoding


def _not_text(label: str, called: str) -> UnusableFile:
    return UnusableFile(f"{called} has the type {label!r}, and holds NUL bytes, so it is not UTF-8 text; {_GIVE}")


def _essence(label: str) -> str:
    return label.partition(";")[0].strip().lower()


def _is_text_type(label: str) -> bool:
    """Such as text/csv, application/json, application/ld+json and application/x-yaml, with any parameters."""
    family, _, subtype = _essence(label).partition("/")
    text_format = subtype.rpartition("+")[2].removeprefix("x-")
    return len(label) <= _MAX_LABEL_LENGTH and (family == "text" or text_format in _TEXT_FORMATS)
