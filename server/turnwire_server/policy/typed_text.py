"""All that a user has typed, in parts, so that a search reads only the few parts that may have its value."""

import re
from copy import copy
from typing import NamedTuple

from turnwire_server.policy import whole_words

PART_LENGTH = 1 << 15
MAX_INDEXED_LENGTH = 1 << 17
"""Indexing a longer part would hold up other runs, so it is always read."""
_WORD = re.compile(r"[a-z0-9]+")
"""Where a text has a value whole, each such word of the value is a whole word of the text too."""


class _Part(NamedTuple):
    """Whole texts, and a mark at the hash of each word in them."""

    text: str
    marks: bytes


class TypedText:
    """Keeps the newest texts, up to so many characters."""

    def __init__(self, max_length: int) -> None:
        self.is_whole = True
        self._max_length = max_length
        self._parts: list[_Part] = []
        self.length = 0
        self._newest = ""

    def add(self, text: str) -> None:
        self._newest += "\0" + whole_words.folded(text)
        if len(self._newest) >= PART_LENGTH:
            self._parts.append(_Part(self._newest, _marks_of(self._newest)))
            self.length += len(self._newest)
            self._newest = ""
        while self._parts and self.length + len(self._newest) > self._max_length:
            self.length -= len(self._parts.pop(0).text)
            self.is_whole = False

    def copy(self) -> "TypedText":
        other = copy(self)
        other._parts = list(self._parts)
        return other

    def has_whole(self, spelling: str) -> bool:
        parts = self._parts
        for each in _hashes_of(spelling) if parts else ():
            parts = [part for part in parts if part.marks[each % len(part.marks)]]
        return whole_words.has_whole("".join([*(part.text for part in parts), self._newest]), spelling)


def _hashes_of(text: str) -> set[int]:
    return set(map(hash, _WORD.findall(text)))


def _marks_of(text: str) -> bytes:
    """Their number differs between parts, so that no value shares its mark with a common word in all of them."""
    if len(text) > MAX_INDEXED_LENGTH:
        return b"\1"
    marks = bytearray(PART_LENGTH + hash(text) % 1024)
    for each in _hashes_of(text):
        marks[each % len(marks)] = 1
    return bytes(marks)
