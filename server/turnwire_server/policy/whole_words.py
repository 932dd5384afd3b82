"""Whether a text has a value whole, in any case: `ann@x.co` is not in `ann@x.co.uk`, nor `7` in `7.50`."""

import re
import unicodedata
from collections.abc import Sequence

from turnwire_server.expressions import exact
from turnwire_server.session.record_pb2 import Passage

MAX_NEAR_MISSES = 10_000
"""A text that has the value this often, and never whole, counts as not having it."""
_UNSPACED_SCRIPTS = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR")
_MARKS_IN_WORD = re.compile(r"(?<=[^\W_])_(?=[^\W_])|(?<=[0-9]),(?=[0-9]{2,3}(?![0-9]))")
_MARKS_IN_ADDRESS = re.compile(r"(?<=[^\W_])[_+'%]")
_KELVIN_SIGN = "\u212a"


def folded(text: str) -> str:
    """Not `casefold`, under which `straße.de` would pass for `strasse.de`. Nor may the Kelvin sign pass for a K."""
    return text.replace(_KELVIN_SIGN, "\ufffd").lower().replace("ς", "σ")


def spellings(value: object) -> list[str]:
    """The folded ways to write a text or a number. An amount can have two decimals, and commas in thousands."""
    if isinstance(value, str):
        return [folded(value)] if value.strip() and "\0" not in value else []
    if (number := exact.as_decimal(value)) is None:
        return []
    forms = ("f", ",f", ".2f", ",.2f") if len(f"{number:f}".partition(".")[2]) < 2 else ("f", ",f")
    return list(dict.fromkeys(format(number, form) for form in forms))


def has_whole(text: str, spelling: str) -> bool:
    """Both are folded."""
    start = -1
    for _ in range(MAX_NEAR_MISSES):
        if (start := text.find(spelling, start + 1)) < 0:
            break
        end = start + len(spelling)
        before, after = text[max(start - 1, 0) : start], text[end : end + 1]
        if after == ".":
            after = text[end + 1 : end + 2]
        is_joined = before == "." or _joins(before, spelling[0]) or _joins(after, spelling[-1])
        if not (is_joined or _is_cut_at(text, start, end)):
            return True
    return False


def is_typed_in(words: Passage, spellings: Sequence[str]) -> bool:
    """A value that the model offered in its question is not the user's, though they pick it."""
    typed, offered = (folded("\0".join(texts)) for texts in (words.texts, words.offered))
    return any(has_whole(typed, each) for each in spellings) and not any(each in offered for each in spellings)


def _is_cut_at(text: str, start: int, end: int) -> bool:
    """Whether an edge falls at a mark inside one word, address or amount."""
    marks = _MARKS_IN_ADDRESS if "@" in text[start:end] else _MARKS_IN_WORD
    return bool((start and marks.match(text, start - 1)) or _MARKS_IN_WORD.match(text, end))


def _joins(neighbour: str, edge: str) -> bool:
    """Where a script has no spaces, a change of script ends a word. Within such a script nothing tells."""
    if not neighbour or neighbour in "@-":
        return bool(neighbour)
    if unicodedata.category(neighbour)[0] not in "LMN":
        return False
    return neighbour.isascii() or _is_unspaced(edge) or not _is_unspaced(neighbour)


def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)
