"""Finds the words of a search in the texts of a page."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from turnwire_server.store.reports.search import MAX_QUERY_LENGTH

MAX_MARKS = 100
"""In one text."""


class Piece(NamedTuple):
    """A stretch of a text. The page scrolls to its first match."""

    text: str
    is_match: bool = False
    is_first: bool = False


class Marker:
    """Splits texts at a query's words, in the order in which a page shows them."""

    def __init__(self, query: str) -> None:
        words = sorted(query[:MAX_QUERY_LENGTH].split(), key=len, reverse=True)
        self._words = re.compile(f"({'|'.join(map(re.escape, words))})", re.IGNORECASE) if words else None
        self.has_matched = False

    def pieces(self, text: str) -> Iterator[Piece]:
        for number, piece in enumerate(self._words.split(text, MAX_MARKS) if self._words else [text]):
            if number % 2:
                yield Piece(piece, is_match=True, is_first=not self.has_matched)
                self.has_matched = True
            else:
                yield Piece(piece)
