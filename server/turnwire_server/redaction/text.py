"""Replaces what `redact` finds in one text. JSON stays JSON, and a second pass changes nothing."""

import json
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from turnwire_server.redaction.limits import TooSlow, check_time
from turnwire_server.redaction.settings import CARDS, PATTERN, SECRETS
from turnwire_server.schemas import patterns

REDACTED = "[redacted]"
MARK = re.compile(r"\[(?:card ending [0-9]{4}|redacted|#[0-9]{1,7})\]")
_BARE_MARK = re.compile(rf'(?<!\\)"(?:\\")?(?:{MARK.pattern})++(?:\\")?"')
MAX_ESCAPE_DEPTH = 3
"""JSON in a string of JSON is escaped twice."""
MAX_PASSES = 8
_ESCAPE = re.compile(r'\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\[bfnrt"/\\]')
_JSON_VALUE = re.compile(r'"((?:[^"\\]++|\\.)*+)"(?=(\s*+:)?)|-?[0-9][0-9.eE+-]*')
_OPENS_JSON = re.compile(r'\s*+[\[{"]')


class _Match(NamedTuple):
    """A match, and what takes its place."""

    start: int
    end: int
    mark: str = REDACTED


def redacted(text: str, entries: Sequence[str], *, is_data: bool = False) -> str:
    """Call it inside `limits.limited`. If the text `is_data`, a bare number counts as JSON too."""
    for _ in range(MAX_PASSES):  # A mark may give a pattern the boundary that it lacked.
        if (changed := _one_pass(text, entries, is_data)) == text:
            return text
        text = changed
    raise TooSlow("a pattern of `redact` finds more each time that its matches are replaced")


def bare_marks(json_text: str) -> int:
    """How many of its strings are nothing but a mark, with or without the quotes that a number's mark is given."""
    return len(_BARE_MARK.findall(json_text))


def _one_pass(text: str, entries: Sequence[str], is_data: bool) -> str:
    as_written = list(_find(text, entries))
    unescaped = list(_find_unescaped(text, entries, MAX_ESCAPE_DEPTH))
    if not (as_written or unescaped):
        return text
    if not ((is_data or _OPENS_JSON.match(text)) and _is_json(text)):
        return _replaced(text, _merged(_outside_marks(text, as_written + unescaped)))
    # What was found in JSON as it is written may begin or end inside an escape.
    spans = _merged(_outside_marks(text, unescaped if "\\" in text else as_written))
    return _replaced(text, _inside_values(text, spans))


def _find(text: str, entries: Sequence[str]) -> Iterator[_Match]:
    for entry in entries:
        check_time()
        if entry == CARDS:
            from turnwire_server.redaction import cards  # These take a while to compile.

            yield from (_Match(start, end, f"[card ending {last}]") for start, end, last in cards.find(text))
        elif entry == SECRETS:
            from turnwire_server.redaction import secrets

            yield from (_Match(*span) for span in secrets.find(text))
        elif (spans := patterns.spans(entry.removeprefix(PATTERN), text)) is None:
            raise TooSlow("a pattern of `redact` takes too long on it")
        else:
            yield from (_Match(*span) for span in spans)


def _find_unescaped(text: str, entries: Sequence[str], depth: int) -> Iterator[_Match]:
    """What is found once JSON's escapes are read, by its place in the text as it is."""
    places, shifts = array("l", [0]), array("l", [0])

    def unescape(escape: re.Match[str]) -> str:
        check_time()
        places.append(escape.start() - shifts[-1] + 1)
        shifts.append(shifts[-1] + len(escape[0]) - 1)
        return str(json.loads(f'"{escape[0]}"'))

    if not depth or (plain := _ESCAPE.sub(unescape, text)) == text:
        return
    for span in (*_find(plain, entries), *_find_unescaped(plain, entries, depth - 1)):
        start, end = (place + shifts[bisect_right(places, place) - 1] for place in span[:2])
        yield _Match(start, end, span.mark)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _outside_marks(text: str, spans: Iterable[_Match]) -> Iterator[_Match]:
    marks = [mark.span() for mark in MARK.finditer(text)]
    ends = [end for _, end in marks]
    for start, end, mark in spans:
        index = bisect_right(ends, start)
        while index < len(marks) and marks[index][0] < end:
            if start < marks[index][0]:
                yield _Match(start, marks[index][0], mark)
            start = ends[index]
            index += 1
        if start < end:
            yield _Match(start, end, mark)


def _merged(spans: Iterable[_Match]) -> list[_Match]:
    """In order, and with no overlap. A card's last digits are shown only if nothing else would hide them."""
    merged: list[_Match] = []
    for span in sorted(spans):
        if not merged or merged[-1].end <= span.start:
            merged.append(span)
            continue
        last = max(merged[-1], span, key=lambda each: each.end)
        merged[-1] = _Match(
            merged[-1].start, last.end, REDACTED if REDACTED in (merged[-1].mark, span.mark) else last.mark
        )
    return merged


def _replaced(text: str, spans: Iterable[_Match]) -> str:
    parts, place = [], 0
    for start, end, mark in spans:
        parts += [text[place:start], mark]
        place = end
    return "".join([*parts, text[place:]])


def _inside_values(text: str, spans: list[_Match]) -> Iterator[_Match]:
    """The spans, kept off the structure of JSON. A number becomes a string, and keys that differed still differ."""
    keys: dict[str, dict[str, int]] = {}
    first = 0
    for value in _JSON_VALUE.finditer(text):
        start, end = value.span(0 if value[1] is None else 1)
        while first < len(spans) and spans[first].end <= start:
            first += 1
        inside: list[_Match] = []
        while (index := first + len(inside)) < len(spans) and spans[index].start < end and start < end:
            span = spans[index]
            inside.append(_Match(max(span.start, start) - start, min(span.end, end) - start, span.mark))
        if not inside:
            continue
        if value[1] is None:
            yield _Match(start, end, f'"{inside[0].mark}"')
            continue
        new = _replaced(value[1], inside)
        if value[2]:
            alike = keys.setdefault(new, {})
            number = alike.setdefault(value[1], len(alike) + 1)
            new += f"[#{number}]" if number > 1 else ""
        yield _Match(start, end, new)
