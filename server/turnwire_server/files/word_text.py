"""What a person would see in a docx file, as text, with a note for each thing that text cannot hold."""

from collections.abc import Iterator
from functools import partial
from io import BytesIO
from typing import Any

from docx.opc.package import OpcPackage
from docx.oxml.ns import qn
from docx.oxml.parser import parse_xml

from turnwire_server.files.extracted_text import ExtractedText, marked, superscript
from turnwire_server.files.word_numbering import Numbering
from turnwire_server.files.word_styles import Styles, setting
from turnwire_server.session.file_types import UnusableFile

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_CHANGES = {"ins": "inserted", "del": "deleted", "moveTo": "moved here", "moveFrom": "moved away"}
_NOTES = ("footnote", "endnote", "comment")
_SYMBOLS = {("Wingdings", 0xA8): "☐", ("Wingdings", 0x6F): "☐", ("Wingdings", 0xFE): "☑", ("Wingdings", 0xFD): "☒"}
_PICTURES = {"pic": "A picture", "imagedata": "A picture", "chart": "A chart", "relIds": "A diagram"}
_EMBEDDED = "[An embedded file is left out.]"
_MARGINS = ("header", "footer")
_PROPERTIES = ("pPr", "rPr", "sdtPr", "trPr", "tcPr")
_MAX_COLUMNS = 63
_OFF = ("", "0", "false", "off")


def read_word_file(file: BytesIO) -> ExtractedText:
    """python-docx's own text skips tracked changes, text boxes, notes and controls, so its elements are walked here."""
    try:
        main = OpcPackage.open(file).main_document_part
    except KeyError as error:
        raise UnusableFile(f"it is damaged, or in the Strict Open XML format ({str(error)[:200]})") from None
    related = [
        (each.reltype.rpartition("/")[2], each.target_part) for each in main.rels.values() if not each.is_external
    ]
    parts = dict(related)
    styles = Styles(_root(parts["styles"]) if "styles" in parts else None)
    numbering = Numbering(_root(parts["numbering"]) if "numbering" in parts else None, styles)
    story = partial(_Story, styles=styles, numbering=numbering)
    extract = ExtractedText(pages=1)
    with extract.until_full():
        margins = [(kind, story(part).text(_root(part))) for kind, part in related if kind in _MARGINS]
        extract.add(*(f"[{kind}: {text}]" for kind, text in dict.fromkeys(margins) if text))
        for number, line in enumerate(story(main).lines(_root(main)), 1):
            extract.begin(f"at paragraph {number}")
            extract.add(line)
        for kind in _NOTES:
            part = parts.get(f"{kind}s")
            for note in _root(part).iterfind(qn(f"w:{kind}")) if part else ():
                extract.begin(f"in the {kind}s")
                if text := story(part).text(note):
                    extract.add(f"[{kind} {note.get(qn('w:id'))}{_by(note)}: {text}]")
    if not extract.text():
        extract.add("[This document is blank.]")
    return extract


class _Story:
    """Reads one part of the file: its body, a header, or its notes."""

    def __init__(self, part: Any, styles: Styles, numbering: Numbering) -> None:
        self._styles = styles
        self._part = part
        self._numbering = numbering

    def text(self, holder: Any) -> str:
        return "\n".join(self.lines(holder)).strip()

    def lines(self, holder: Any) -> Iterator[str]:
        """One for each paragraph, and for each row of a table."""
        for element in _children(holder):
            match _name(element):
                case "p":
                    label = self._numbering.label(element)
                    if (text := self._inside(element)).strip():
                        yield label + text
                case "tbl":
                    yield from ("[table]", *self.lines(element), "[end of table]")
                case "tr":
                    changes = [_CHANGES[kind] for kind in ("ins", "del") if setting(element, "trPr", kind)]
                    skipped = " |" * min(int(setting(element, "trPr", "gridBefore") or 0), _MAX_COLUMNS)
                    yield f"|{skipped}{''.join(self.lines(element))}{''.join(f' [row {each}]' for each in changes)}"
                case "tc":
                    yield self._cell(element)
                case "altChunk":
                    yield _EMBEDDED
                case _:
                    yield from self.lines(element)

    def _cell(self, cell: Any) -> str:
        text = self.text(cell).replace("|", "\\|").replace("\n", " <br> ")
        if setting(cell, "tcPr", "vMerge") not in ("", "restart"):
            text = f"[merged with above] {text}".strip()
        span = min(int(setting(cell, "tcPr", "gridSpan") or 1), _MAX_COLUMNS)
        return f" {text} |" + " [merged with left] |" * (span - 1)

    def _inside(self, element: Any) -> str:
        return "".join(map(self._inline, _children(element)))

    def _run(self, run: Any) -> str:
        text = self._inside(run)
        look = self._styles.of_run(run)
        if look["vanish"] not in _OFF:
            return marked("hidden", text)
        if look["strike"] not in _OFF or look["dstrike"] not in _OFF:
            return marked("struck out", text)
        return superscript(text) if look["vertAlign"] == "superscript" else text

    def _inline(self, element: Any) -> str:
        match name := _name(element):
            case "t" | "delText":
                return element.text or ""
            case "r":
                return self._run(element)
            case "sdt" if setting(element, "sdtPr", "showingPlcHdr") not in _OFF:
                return marked("not filled in", self._inside(element))
            case "hyperlink" if link := self._part.rels.get(element.get(qn("r:id"))):
                return f"{self._inside(element)} [link to {link.target_ref}]"
            case "footnoteReference" | "endnoteReference" | "commentReference":
                return f"[{name.removesuffix('Reference')} {element.get(qn('w:id'))}]"
            case "txbxContent":
                return marked("text box", self.text(element))
            case "textpath":
                return marked("watermark", element.get("string", ""))
            case "docPr":
                return marked("described as", element.get("descr", ""))
            case "oMath":
                return marked("equation, without its layout", " ".join(map(self._inline, element.iter(qn("m:t")))))
            case "checkBox":
                return "☐" if (setting(element, "checked") or setting(element, "default")) in _OFF else "☒"
            case "ddList":
                options = [each.get(qn("w:val"), "") for each in element.iterfind(qn("w:listEntry"))]
                return "".join(options[int(setting(element, "result") or setting(element, "default") or 0) :][:1])
            case "sym":
                key = (element.get(qn("w:font")), int(element.get(qn("w:char"), "0"), 16) & 0xFF)
                return _SYMBOLS.get(key, "[A symbol is left out.]")
            case "OLEObject":
                return _EMBEDDED
            case "control":
                return "[A form's control and its value are left out.]"
            case "contentPart":
                return "[Handwriting is left out.]"
            case _ if name in _CHANGES:
                return marked(_CHANGES[name] + _by(element), self._inside(element))
            case _ if name in _PICTURES:
                return f"[{_PICTURES[name]} is left out.]"
        return _CHARACTERS.get(name) or self._inside(element)


def _children(element: Any) -> list[Any]:
    """Without properties, and with only the first of the forms in which a drawing is saved."""
    children = [each for each in element.iterchildren("{*}*") if _name(each) not in _PROPERTIES]
    return children[:1] if _name(element) == "AlternateContent" else children


def _root(part: Any) -> Any:
    return part.element if hasattr(part, "element") else parse_xml(part.blob)


def _name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _by(element: Any) -> str:
    author = element.get(qn("w:author"), "")
    return f" by {author}" if author else ""
