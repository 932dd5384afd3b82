"""All that the command line prints goes through here, so that nobody's text can act on the terminal."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import TYPE_CHECKING, Literal, TextIO

if TYPE_CHECKING:
    from google.protobuf.message import Message

Style = Literal["plain", "bold", "dim", "red", "green", "yellow", "cyan"]
_CODES: dict[Style, int] = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
# Control characters but tab and line feed, and the marks that show text in another order than it has.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Exit(IntEnum):
    """The commands' exit codes."""

    OK = 0
    FAILED = 1
    USAGE = 2
    AWAITING_APPROVAL = 3
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def safe(text: str) -> str:
    """Spells out control characters, as in \\x1b, and drops carriage returns."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r", ""))


def one_line(text: str, limit: int = 200) -> str:
    line = safe(" ".join(text.split()))
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def show(text: str = "", style: Style = "plain", *, end: str = "\n") -> None:
    """Prints what was asked for, on stdout."""
    _write(sys.stdout, text, style, end)


def note(text: str = "", style: Style = "dim", *, end: str = "\n") -> None:
    """Prints what goes on meanwhile, on stderr."""
    _write(sys.stderr, text, style, end)


def complain(message: str) -> None:
    """Prints an error on stderr."""
    with suppress(OSError):
        for line in message.splitlines():
            note(f"turnwire: {line}", "red")


def show_json(message: "Message") -> None:
    """One line, in protobuf's standard JSON mapping."""
    from google.protobuf.json_format import MessageToJson

    show(MessageToJson(message, indent=None))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints rows in aligned columns. On a terminal, the last column is cut to fit."""
    table = [list(headings), *([one_line(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)][:-1]
    room = max(shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths), 24) if sys.stdout.isatty() else 200
    for row in table:
        cells = [*map(str.ljust, row, widths), one_line(row[-1], room)]
        show("  ".join(cells).rstrip(), "bold" if row is table[0] else "plain")


def _write(stream: TextIO, text: str, style: Style, end: str) -> None:
    text = safe(text)
    if style in _CODES and stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = f"\x1b[{_CODES[style]}m{text}\x1b[0m"
    stream.write(text + end)
    stream.flush()
