"""The text that is taken from a document, within its limits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

MAX_CHARACTERS = 1_000_000
EXTRACTION_SECONDS = 15
"""Processor time after which no further page, row or paragraph is begun."""
_LEFT_OUT = "The rest is left out.]"


class _Full(Exception):
    """A limit is reached."""


class ExtractedText:
    """Lines of text, which end with a note if a limit cut them short."""

    def __init__(self, pages: int) -> None:
        self.pages = pages
        self._lines: list[str] = []
        self._room = MAX_CHARACTERS
        self._place = ""

    @contextmanager
    def until_full(self) -> Iterator[None]:
        """`begin` and `add` leave this block when a limit is reached."""
        try:
            yield
        except _Full:
            self._lines.append(f"\n[The text stops {self._place or 'here'}. {_LEFT_OUT}")

    def begin(self, place: str) -> None:
        """Goes on to a place such as "on page 2 of 5"."""
        if self._place and time.process_time() > EXTRACTION_SECONDS:
            raise _Full
        self._place = place

    def add(self, *lines: str) -> None:
        for line in lines:
            if len(line) > self._room:
                self._lines.append(line[: max(self._room, 0)].rstrip("0123456789.,"))  # Half a number is a wrong one.
                raise _Full
            self._lines.append(line)
            self._room -= len(line) + 1

    def text(self) -> str:
        return "\n".join(self._lines).replace("\0", "").strip().encode(errors="replace").decode()


def was_cut(text: str) -> bool:
    return text.endswith(_LEFT_OUT)


def marked(mark: str, text: str) -> str:
    return f"[{mark}: {text}]" if text.strip() else text


def superscript(text: str) -> str:
    """Or a footnote's mark after a sum would pass for a digit of it."""
    return f"^{text}" if text[:1].isdigit() else text
