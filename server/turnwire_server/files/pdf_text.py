"""What a reader would see in a PDF, as text, with a note for each thing that text cannot hold."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any
from xml.etree import ElementTree

from pypdf import PageObject, PdfReader, mult
from pypdf.errors import FileNotDecryptedError

from turnwire_server.files.extracted_text import ExtractedText
from turnwire_server.files.pdf_annotations import PrintedText, annotations_on, entry
from turnwire_server.session.file_types import UnusableFile

MAX_PAGES = 1000
_DRAWING = {b"sh", b"f", b"F", b"f*", b"S", b"s", b"B", b"B*", b"b", b"b*"}
_NO_TEXT = "[This page is a scan or a drawing with no text, and is left out.]"
_XFA_DATA = "{http://www.xfa.org/schema/xfa-data/1.0/}data"


def read_pdf(file: BytesIO) -> ExtractedText:
    """A page that pypdf cannot read may be fine for a model that takes the file, so only a file with no other fails."""
    try:
        reader = PdfReader(file)
        pages = len(reader.pages)
    except FileNotDecryptedError:
        raise UnusableFile("it needs a password") from None
    if not 0 < pages <= MAX_PAGES:
        raise UnusableFile(f"it has {pages} pages, and may have from 1 to {MAX_PAGES}")
    extract = ExtractedText(pages)
    failures: list[Exception] = []
    with extract.until_full():
        extract.add(*(beside_pages := _beside_pages(reader)))
        is_all_scans = not beside_pages
        for number, page in enumerate(reader.pages, 1):
            extract.begin(f"on page {number} of {pages}")
            content = _PageContent(page)
            try:
                lines = content.lines()
            except Exception as error:
                failures.append(error.with_traceback(None))
                lines = ["[The text of this page cannot be extracted.]"]
            if len(failures) == pages:
                raise failures[0]
            if lines := [*lines, *annotations_on(page, content.printed)]:
                extract.add("", f"[page {number}]", *lines)
                is_all_scans &= lines == [_NO_TEXT]
        if is_all_scans:
            return ExtractedText(pages)  # With no text at all, its tokens are counted as those of images.
    return extract


class _PageContent:
    """Follows pypdf through a page, to learn what its text leaves out."""

    def __init__(self, page: PageObject) -> None:
        self._page = page
        self.printed: list[PrintedText] = []
        self._has_drawing = False
        self._objects: set[str] = set()
        self._has_inline_picture = False
        self._has_unknown_letters = False

    def lines(self) -> list[str]:
        text = self._page.extract_text(visitor_operand_before=self._on_operator, visitor_text=self._on_text)
        if not (text := text.replace("\0", "").strip()):
            is_painted = self._has_drawing or self._objects or self._has_inline_picture or self._has_unknown_letters
            return [_NO_TEXT] if is_painted else []
        lines = [text]
        if self._has_unknown_letters:
            lines.append("[A font on this page does not say which letters it draws, so some of the text is garbled.]")
        if self._has_inline_picture or not self._objects.isdisjoint(_picture_names(self._page, set())):
            lines.append("[The pictures on this page, and any text in them, are left out.]")
        if self._has_drawing:
            lines.append("[Its lines and shapes, such as those of a table or a chart, are left out.]")
        return lines

    def _on_operator(self, operator: bytes, operands: Any, *_: Any) -> None:
        self._has_drawing |= operator in _DRAWING
        self._has_inline_picture |= operator == b"INLINE IMAGE"
        if operator == b"Do":
            self._objects.update(map(str, operands))

    def _on_text(self, text: str, page_matrix: Any, text_matrix: Any, font: Any, _: Any) -> None:
        if text := text.strip():
            *_, x, y = mult(text_matrix, page_matrix)
            self.printed.append(PrintedText(x, y, text))
            is_by_glyph = entry(font, "/Encoding") in ("/Identity-H", "/Identity-V")
            self._has_unknown_letters |= is_by_glyph and "/ToUnicode" not in font


def _picture_names(holder: Any, seen: set[int]) -> Iterator[str]:
    """Those that a page may draw, by itself or through the forms that it draws. Pages often share one list."""
    objects = entry(entry(holder, "/Resources"), "/XObject")
    if objects and id(objects) not in seen:
        seen.add(id(objects))
        for name in objects:
            if entry(objects[name], "/Subtype") == "/Image":
                yield name
            yield from _picture_names(objects[name], seen)


def _beside_pages(reader: PdfReader) -> list[str]:
    """It comes first, so that no cut takes it."""
    lines = []
    try:
        lines += [f"[The attached file {name!r} is left out.]" for name in reader.attachments]
    except Exception:
        lines.append("[The list of attached files cannot be read.]")
    if (xfa := entry(entry(reader.root_object, "/AcroForm"), "/XFA")) is not None:
        lines.append("[This is an XFA form. Its layout and labels may be left out. Its data:]")
        try:
            packets = [each.get_object() for each in xfa[1::2]] if isinstance(xfa, list) else [xfa]
            for data in ElementTree.fromstring(b"".join(each.get_data() for each in packets)).iter(_XFA_DATA):
                lines += _xfa_values(data, "")
        except Exception:
            lines.append("[It cannot be read.]")
    return lines


def _xfa_values(group: ElementTree.Element, path: str) -> Iterator[str]:
    for field in group:
        name = path + field.tag.rpartition("}")[2]
        if len(field) and "xhtml" not in field[0].tag:
            yield from _xfa_values(field, f"{name}.")
        elif value := " ".join(field.itertext()).strip():
            yield f"{name}: {value}"
