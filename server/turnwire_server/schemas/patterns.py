"""JSON Schema's `pattern`, matched by an engine that can be stopped.

The validator's own engine has no deadline, and can take megabytes to compile one short pattern.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from turnwire_server.util.garbage import collection_put_off

if TYPE_CHECKING:
    import regex

MAX_PATTERNS = 1000
MAX_LENGTH = 50_000
"""Of all the patterns in one schema."""
MAX_UNROLLED_LENGTH = 10_000
"""Of one pattern. The engine writes `x{3}` out as `xxx`."""
SECONDS_PER_STRING = 1e-5
SECONDS_PER_SEARCHED_CHARACTER = 1e-6
Found = TypeVar("Found")

_ESCAPE = r"\\[pPux]\{\w[^}]{0,80}\}|\\k<\w+>|\\c[A-Za-z]|\\."
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\[:\w+:\]|\\.|[^\]\\])*+\]?|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
# In JSON Schema, as in JavaScript, these classes are ASCII.
_CLASSES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "0-9A-Z_a-z",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
}


@dataclass
class Allowance:
    """The CPU time that is left for the patterns of one check. Each string that is matched adds a little."""

    seconds: float
    spent_on: str = ""
    """The pattern that used it up, if one has."""
    compiled: "dict[str, regex.Pattern[str]]" = field(default_factory=dict)
    """A schema may have more patterns than the cache holds."""


_allowance: ContextVar[Allowance] = ContextVar("allowance")


@contextmanager
def allowing(seconds: float) -> Iterator[Allowance]:
    """Limits the CPU time of `matches` and `spans` inside it. Once that is spent, they give up unchecked."""
    token = _allowance.set(allowance := Allowance(seconds))
    try:
        yield allowance
    finally:
        _allowance.reset(token)


def matches(pattern: str, text: str) -> bool:
    def search(compiled: "regex.Pattern[str]", seconds: float) -> bool:
        return compiled.search(text, timeout=seconds, concurrent=False) is not None

    return bool(_within_allowance(pattern, SECONDS_PER_STRING, search))


def spans(pattern: str, text: str) -> list[tuple[int, int]] | None:
    """Where each match is, or None once the time is spent. Other threads go on meanwhile."""

    def search(compiled: "regex.Pattern[str]", seconds: float) -> list[tuple[int, int]]:
        return [found.span() for found in compiled.finditer(text, timeout=seconds, concurrent=True)]

    return _within_allowance(pattern, SECONDS_PER_STRING + SECONDS_PER_SEARCHED_CHARACTER * len(text), search)


@collection_put_off()
def _within_allowance(
    pattern: str, earned: float, search: "Callable[[regex.Pattern[str], float], Found]"
) -> Found | None:
    allowance = _allowance.get()
    if allowance.spent_on:
        return None
    compiled = allowance.compiled[pattern] = allowance.compiled.get(pattern) or _cached(pattern)
    allowance.seconds += earned
    # The engine's timeout also counts the time of other threads, so it may give up while some is left.
    while allowance.seconds > 0:
        started = time.thread_time()
        try:
            return search(compiled, allowance.seconds)
        except TimeoutError:
            continue
        except MemoryError:
            break
        finally:
            allowance.seconds -= time.thread_time() - started
    allowance.spent_on = pattern
    return None


class PatternKeyword:
    """Takes the place of the validator's `pattern` keyword."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        self._pattern = value

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not matches(self._pattern, instance):
            shown = instance if len(instance) <= 100 else instance[:100] + "…"
            raise ValueError(f'"{shown}" does not match "{self._pattern[:180]}"')


def check(patterns: Iterable[str]) -> None:
    """Raises ValueError unless a schema's patterns are all valid, and within the limits."""
    distinct = list(dict.fromkeys(patterns))
    if len(distinct) > MAX_PATTERNS or sum(map(len, distinct)) > MAX_LENGTH:
        raise ValueError(f"it has over {MAX_PATTERNS} patterns, or they have over {MAX_LENGTH} characters in all")
    lengths = [_unrolled_length(pattern) for pattern in distinct]
    if max(lengths, default=0) > MAX_UNROLLED_LENGTH or sum(lengths) > 2 * MAX_LENGTH:
        raise ValueError("its patterns are too long once their repeats are written out; use minLength for a length")
    for pattern in distinct:
        _cached(pattern)


@lru_cache(maxsize=256)
def _cached(pattern: str) -> "regex.Pattern[str]":
    import regex  # Slow to import, and most schemas have no pattern.

    multiline = re.search(r"\(\?[a-z]*m", pattern) is not None
    try:
        translated = "".join(_translated(token, multiline) for token in _TOKEN.findall(pattern))
        return regex.compile(translated, cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f'"{pattern[:100]}" is not a "regex": {getattr(error, "msg", error)}') from None


def _translated(token: str, multiline: bool) -> str:
    """One token of a JavaScript pattern, as Python spells it."""
    if token == "$" and not multiline:
        return r"\Z"  # Python's `$` would let a final newline through.
    if token in _CLASSES:
        return f"[{_CLASSES[token]}]"
    return re.sub(_ESCAPE, lambda found: _translated_escape(found[0]), token) if "\\" in token else token


def _translated_escape(escape: str) -> str:
    if escape.startswith((r"\u{", r"\x{")):
        return rf"\U{int(escape[3:-1], 16):08x}"
    if escape.startswith(r"\k<"):
        return f"(?P={escape[3:-1]})"
    if escape.startswith(r"\c") and len(escape) == 3:
        return rf"\x{ord(escape[2]) % 32:02x}"
    return _CLASSES.get(escape, escape)


def _unrolled_length(pattern: str) -> int:
    groups = [0]
    last = 0
    for token in _TOKEN.findall(pattern):
        if token == "(":
            groups.append(0)
        elif token == ")" and len(groups) > 1:
            last = groups.pop()
            groups[-1] += last
        elif token == "+" or (token[0] == "{" and len(token) > 1):
            at_least = 1 if token == "+" else int(token[1:-1].partition(",")[0][:9])
            groups[-1] += last * at_least
            last *= at_least + 1
        else:
            last = 1 + len(token) // 16
            groups[-1] += last
    return sum(groups)
