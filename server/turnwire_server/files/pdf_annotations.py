"""What lies on top of a PDF's page, as text: the fields of a form, comments, stamps and links."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pypdf import PageObject
from pypdf.generic import NameObject, NullObject, StreamObject, create_string_object

_HIDDEN = 2 | 32
_PUSH_BUTTON = 1 << 16
_MAX_PARENTS = 32
_LABEL_LENGTH = 60
_KINDS = {
    "/Text": "comment",
    "/FreeText": "added text",
    "/StrikeOut": "strike-out",
    "/Ink": "handwriting",
    "/FileAttachment": "attachment",
}


class PrintedText(NamedTuple):
    """A piece of a page's text, and where it starts."""

    x: float
    y: float
    text: str


def entry(dictionary: Any, key: str) -> Any:
    """None if it is missing or null, or if what should be a dictionary is not."""
    value = dictionary[key] if isinstance(dictionary, dict) and key in dictionary else None  # `get` follows no link.
    return None if isinstance(value, NullObject) else value


def annotations_on(page: PageObject, printed: list[PrintedText]) -> Iterator[str]:
    listed = entry(page, "/Annots")
    for reference in listed if isinstance(listed, list) else ():
        try:
            line = _describe(reference.get_object(), printed)
        except Exception:  # pypdf raises errors of many kinds, and the rest of the page is still of use.
            line = "[A field or a comment on this page cannot be read.]"
        if line:
            yield line


def _describe(annotation: Any, printed: list[PrintedText]) -> str:
    kind = entry(annotation, "/Subtype")
    if kind in (None, "/Popup") or int(entry(annotation, "/F") or 0) & _HIDDEN:
        return ""
    if kind == "/Link":
        address = _text(entry(entry(annotation, "/A"), "/URI"))
        return address and f"[link to {address}]"
    if kind == "/Widget":
        parents = [annotation]
        while len(parents) < _MAX_PARENTS and (parent := entry(parents[-1], "/Parent")):
            parents.append(parent)
        field = {key: entry(each, key) for each in reversed(parents) for key in each}
        if int(field.get("/Ff") or 0) & _PUSH_BUTTON:
            return ""
        name = ".".join(filter(None, (_text(entry(each, "/T")) for each in reversed(parents))))
        return f'[field "{_text(field.get("/TU")) or name}"{_place(annotation, printed)}: {_value(field)}]'
    if kind == "/FileAttachment":
        said = f"the file {_text(entry(entry(annotation, '/FS'), '/F'))!r} is left out"
    elif kind == "/Stamp":
        said = f"{_text(entry(annotation, '/Name'))} (its picture is left out)".lstrip()
    else:
        said = ""
    said = "; ".join(filter(None, (_text(entry(annotation, "/Contents")) or _text(entry(annotation, "/RC")), said)))
    author = _text(entry(annotation, "/T"))
    about = _KINDS.get(kind, _text(kind).lower()) + (author and f" by {author}") + _place(annotation, printed)
    return f"[{about}: {said or 'the mark itself is left out'}]"


def _value(field: dict[str, Any]) -> str:
    value = field.get("/V")
    match field.get("/FT"):
        case "/Sig":
            return "signed, and the signature is not checked" if value else "not signed"
        case "/Btn":
            # The buttons of a group share one value, and each has a state of its own.
            looks = entry(field.get("/AP"), "/N") or {}
            states = [] if isinstance(looks, StreamObject) else [state for state in looks if state != "/Off"]
            state = field.get("/AS") or (value if not states or value in states else None)
            is_checked = _text(state) not in ("", "Off")
            option = _text(state if is_checked else states[0] if len(states) == 1 else None)
            return ("checked" if is_checked else "not checked") + (option and f" (option {option})")
    options = (each.get_object() for each in field.get("/Opt") or ())
    shown = {_text(each[0]): _text(each[1]) for each in options if isinstance(each, list)}
    values = map(_text, value if isinstance(value, list) else [value])
    return ", ".join(shown.get(each, each) for each in values) or _drawn_value(field)


def _drawn_value(field: dict[str, Any]) -> str:
    """Some programs fill in only how a field looks."""
    look = entry(field.get("/AP"), "/N")
    is_drawn = isinstance(look, StreamObject)
    drawn = PageObject().extract_xform_text(look).strip() if is_drawn else ""
    return f"{drawn} (as drawn; no value is saved)" if drawn else "(empty)"


def _place(annotation: Any, printed: list[PrintedText]) -> str:
    """The text on the same line, since a field's name is often no more than "Text7"."""
    x1, y1, x2, y2 = (float(each.get_object()) for each in entry(annotation, "/Rect") or ())
    line = sorted(each for each in printed if min(y1, y2) - 4 <= each.y <= max(y1, y2))
    left = [each.text[-_LABEL_LENGTH:] for each in line if each.x <= (x1 + x2) / 2][-1:]
    right = [each.text[:_LABEL_LENGTH] for each in line if each.x > (x1 + x2) / 2][:1]
    labels = " and ".join(f'"{" ".join(text.split())}"' for text in left + right)
    return labels and f", {'between' if left and right else 'beside'} {labels}"


def _text(value: Any) -> str:
    value = value.get_object() if value is not None else None
    if isinstance(value, StreamObject):
        value = create_string_object(value.get_data())
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    text = "" if value is None or isinstance(value, NullObject) else str(value)
    return (text[1:] if isinstance(value, NameObject) else text).replace("\r\n", "\n").replace("\r", "\n").strip()
