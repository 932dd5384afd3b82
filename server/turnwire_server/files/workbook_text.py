"""What a person would see in an xlsx workbook, as text, with a note for each thing that text cannot hold."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any
from zipfile import ZipFile

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.comments.comment_sheet import CommentSheet
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser
from openpyxl.xml.functions import fromstring

from turnwire_server.files.cell_values import shown
from turnwire_server.files.extracted_text import ExtractedText, marked, superscript
from turnwire_server.session.file_types import UnusableFile

_LEGEND = "[Each row has its number, and then its cells from column A on, as CSV.]"
_DRAWN = {"pic": "A picture", "graphicFrame": "A chart or diagram", "sp": "A shape"}
_NOT_READ = {"oleObject": "embedded files", "package": "embedded files", "ctrlProp": "check boxes and other controls"}
_TRUE = ("1", "true")


def read_workbook(file: BytesIO) -> ExtractedText:
    """`load_workbook` would either hold every cell in memory, or drop all that is not a cell. So its steps are here."""
    reader: Any = ExcelReader(file, keep_links=False, rich_text=True)
    reader.read_manifest()
    reader.read_strings()
    reader.read_workbook()
    apply_stylesheet(reader.archive, reader.wb)
    workbook = fromstring(reader.archive.read(reader.parser.workbook_part_name))
    if "purl.oclc.org" in workbook.tag:
        raise UnusableFile("it is in the Strict Open XML format; save it as an ordinary xlsx workbook")
    is_uncalculated = any(each.get("fullCalcOnLoad") in _TRUE for each in workbook.iterfind("{*}calcPr"))
    sheets = list(reader.parser.find_sheets())
    names = [f'"{sheet.name}"' + ("" if sheet.state in (None, "visible") else " (hidden)") for sheet, _ in sheets]
    extract = ExtractedText(len(sheets))
    with extract.until_full():
        extract.add(_LEGEND)
        if len(sheets) > 1:
            extract.add(f"[sheets: {', '.join(names)}]")
        if any(name.startswith("xl/richData/") for name in reader.valid_files):
            extract.add("[Pictures and linked data in cells are left out, and read as #VALUE!.]")
        for name, (_, relationship) in zip(names, sheets, strict=True):
            extract.begin(f"at the start of sheet {name}")
            extract.add("", f"[sheet {name}]")
            _Sheet(reader, relationship.target, is_uncalculated).write(name, extract)
    return extract


class _Sheet(WorkSheetParser):
    """Parses a sheet row by row. A formula gives its saved result, or else itself."""

    def __init__(self, reader: Any, path: str, is_uncalculated: bool) -> None:
        book = reader.wb
        source = reader.archive.open(path)
        super().__init__(source, reader.shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        self.rich_text = True
        self._archive: ZipFile = reader.archive
        self._related = _related(reader.archive, path)
        self._styled = book.create_sheet()
        self._is_uncalculated = is_uncalculated
        self._has_colours = False

    def write(self, name: str, extract: ExtractedText) -> None:
        extract.add(*self._over_cells())
        for number, cells in self.parse():
            extract.begin(f"in row {number} of sheet {name}")
            if values := {cell["column"]: text for cell in cells if (text := self._text(cell))}:
                is_hidden = self.row_dimensions.get(str(number), {}).get("hidden") in _TRUE
                line = ",".join(_quoted(values.get(column, "")) for column in range(1, max(values) + 1))
                extract.add(f"{number}{' (hidden)' if is_hidden else ''}: {line}")
            self.row_dimensions.clear()
        extract.add(*self._about_cells())

    def parse_cell(self, element: Any) -> Any:
        cell: Any = super().parse_cell(element)
        if (formula := element.find(FORMULA_TAG)) is None:
            return cell
        saved = element.findtext(VALUE_TAG)
        # A program that cannot calculate saves nothing or a zero, and asks Excel to calculate on opening.
        is_missing = saved is None or (saved == "" and element.get("t") != "str")
        is_missing |= self._is_uncalculated and saved in ("", "0")
        if is_missing or formula.get("ref"):  # Later cells may share this one's formula.
            parsed: Any = self.parse_formula(element)  # type: ignore[no-untyped-call]
            if is_missing:
                cell["value"] = (
                    f"{parsed if isinstance(parsed, str) else getattr(parsed, 'text', '=')} [not calculated]"
                )
        return cell

    def _text(self, cell: Any) -> str:
        if (value := cell["value"]) is None:
            return ""
        if isinstance(value, CellRichText):
            value = "".join(map(_piece, value))
        style: Any = ReadOnlyCell(self._styled, 0, 0, None, style_id=cell["style_id"] or 0)
        text = unescape(value) if isinstance(value, str) else shown(value, style.number_format)
        if cell["style_id"]:
            self._has_colours |= getattr(style.fill, "patternType", None) == "solid"
            if text and style.font.strike:
                return f"{text} [struck out]"
        return text

    def _over_cells(self) -> Iterator[str]:
        """It comes before the rows, so that no cut takes it."""
        kinds = [(each.Type.rpartition("/")[2], each.target) for each in self._related.values()]
        for kind, path in kinds:
            if kind == "comments":
                comments: Any = CommentSheet.from_tree(self._xml(path))
                yield from (f"[comment on {place}: {unescape(each.text)}]" for place, each in comments.comments)
            elif kind == "drawing":
                yield from self._drawn(path)
        for what in sorted({_NOT_READ[kind] for kind, _ in kinds if kind in _NOT_READ}):
            yield f"[The {what} on this sheet are left out.]"

    def _drawn(self, path: str) -> Iterator[str]:
        related = _related(self._archive, path)
        for item in self._xml(path).iterfind(".//*"):
            if what := _DRAWN.get(item.tag.rpartition("}")[2]):
                ids = (each for chart in item.iterfind(".//{*}chart") for each in chart.attrib.values())
                parts = [item, *(self._xml(related[each].target) for each in ids if each in related)]
                paragraphs = (paragraph for part in parts for paragraph in part.iterfind(".//{*}p"))
                texts = ["".join(each.text or "" for each in paragraph.iterfind(".//{*}t")) for paragraph in paragraphs]
                texts += [each.get("descr", "") for each in item.iterfind(".//{*}cNvPr")]
                text = "; ".join(filter(None, texts))
                yield f"[{what} is left out{text and ', but for its text: '}{text or '.'}]"

    def _about_cells(self) -> Iterator[str]:
        hidden = [each for each in self.column_dimensions.values() if each.get("hidden") in _TRUE]
        spans = (dict.fromkeys(get_column_letter(int(each[end])) for end in ("min", "max")) for each in hidden)
        if hidden:
            yield f"[hidden columns: {', '.join(map(':'.join, spans))}]"
        if merged := self.merged_cells and self.merged_cells.mergeCell:
            yield f"[merged cells: {', '.join(each.ref for each in merged)}]"
        for link in self.hyperlinks.hyperlink:
            if link.id in self._related:
                yield f"[{link.ref} links to {self._related[link.id].target}]"
        margins = getattr(self, "HeaderFooter", None)
        for name in margins.__elements__ if margins else ():
            margin = getattr(margins, name)
            if margin and (text := " ".join(each.text for each in (margin.left, margin.center, margin.right) if each)):
                yield f"[printed {'header' if 'Header' in name else 'footer'}: {text}]"
        if self._has_colours or self.formatting:
            yield "[The colours of cells are left out.]"

    def _xml(self, path: str) -> Any:
        return fromstring(self._archive.read(path))


def _related(archive: ZipFile, path: str) -> dict[str, Any]:
    """What a part refers to, by id."""
    listing = get_rels_path(path)  # type: ignore[no-untyped-call]
    return {each.id: each for each in get_dependents(archive, listing)} if listing in archive.NameToInfo else {}


def _piece(piece: str | TextBlock) -> str:
    """A part of a cell's text that may have a font of its own."""
    if isinstance(piece, str):
        return piece
    if piece.font.strike:
        return marked("struck out", piece.text)
    return superscript(piece.text) if piece.font.vertAlign == "superscript" else piece.text


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in ',"\r\n') else text
