"""Two of CEL's functions, made safe for text that a model wrote."""

import re
from typing import Any

from turnwire_server.expressions import Functions, Unanswerable, prepared

MAX_MATCH_STEPS = 50_000_000
"""A pattern's length, with its counted repeats written out, times that of the text. A match cannot be stopped."""
_DURATION = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]+)?(?:ns|us|ms|s|m|h))+|0")
_TOKEN = re.compile(r"(?s)\\.|\[(?:\\.|[^]])+\]|\{(?:[0-9]*,)?(?P<most>[0-9]{1,9}),?\}|.")


def _duration(text: object) -> Any:
    """The library reads "30months" as 30 minutes."""
    if not (isinstance(text, str) and _DURATION.fullmatch(text)):
        raise Unanswerable("a duration must be written like 1h30m")
    return prepared("duration(text)").evaluate({"text": text}, 1)


def _matches(text: object, pattern: object) -> Any:
    if not (isinstance(text, str) and isinstance(pattern, str)):
        raise Unanswerable("matches takes a text and a pattern")
    if _written_out(pattern) * len(text) > MAX_MATCH_STEPS:
        raise Unanswerable("a text is too long to match with its pattern")
    return prepared("text.matches(pattern)").evaluate({"text": text, "pattern": pattern}, 1)


def _written_out(pattern: str) -> int:
    lengths = [0]
    last = 1
    for token in _TOKEN.finditer(pattern):
        if token["most"]:
            lengths[-1] += last * int(token["most"])
        elif token[0] == "(":
            lengths.append(0)
        else:
            last = lengths.pop() if token[0] == ")" and len(lengths) > 1 else 1
            lengths[-1] += last
    return sum(lengths)


FUNCTIONS: Functions = {"duration": _duration, "matches": _matches}
