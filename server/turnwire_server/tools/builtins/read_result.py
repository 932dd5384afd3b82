"""Reads a range of an earlier result, or its lines that match."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from turnwire_server.session import result_reader
from turnwire_server.tools.earlier_results import EarlierResults, Unreadable
from turnwire_server.tools.source import Answered, text_answer
from turnwire_server.util import long_work

DEFINITION = result_reader.definition()
MAX_AT_ONCE = 4
"""Each holds a whole result in memory."""
MARGIN = 300
"""Of a long line, this much is given on each side of its match."""
SEARCHED_AT_ONCE = 1 << 18
"""A search holds the GIL."""


async def read(earlier: EarlierResults, arguments: Mapping[str, Any]) -> Answered:
    try:
        number = await earlier.number(int(arguments["n"]))
        text = await earlier.result(number)
    except Unreadable as problem:
        return text_answer(str(problem), is_error=True)
    offset = int(arguments.get("offset", 0))
    length = min(int(arguments.get("length", result_reader.DEFAULT_LENGTH)), result_reader.MAX_LENGTH)
    if offset > len(text):
        return text_answer(f"Result {number} has only {len(text)} characters.", is_error=True)
    if match := arguments.get("match"):
        if len(match) > MARGIN:
            return text_answer(f"The text to match can have up to {MARGIN} characters.", is_error=True)
        part, stop = await long_work.run(partial(_matching_lines, text, match, offset, length), on_thread=True)
        heading = "lines that match, each after its offset" if part else "no line matches"
    else:
        stop = min(offset + length, len(text))
        part, heading = text[offset:stop], f"characters {offset} to {stop} of {len(text)}"
    more = f" Go on with offset={stop}." if stop < len(text) else ""
    return text_answer(f"[Result {number}: {heading}.{more}]\n{part}")


def _matching_lines(text: str, match: str, at: int, room: int) -> tuple[str, int]:
    """As many as have room, and where the search stopped."""
    pattern = re.compile(re.escape(match), re.IGNORECASE)
    lines = []
    while at < len(text) and room > 0:
        if (found := pattern.search(text, at, at + SEARCHED_AT_ONCE + len(match))) is None:
            at += SEARCHED_AT_ONCE
            continue
        start = max(found.start() - MARGIN, 0)
        start = text.rfind("\n", start, found.start()) + 1 or start
        at = found.end() + len(text[found.end() : found.end() + MARGIN].partition("\n")[0])
        lines.append(f"{start}: {text[start:at]}")
        room -= len(lines[-1]) + 1
    return "\n".join(lines), at
