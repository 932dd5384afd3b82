"""Checks and evaluates CEL, for workflows and for rules. Only an operator's own text is ever an expression."""

import logging
import re
import time
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from turnwire_server.expressions import syntax

if TYPE_CHECKING:
    import cel

MAX_LENGTH = 2000
_EACH_TURN = "_turn"
_FIELD = re.compile(r"(?<![\w.])(\w+)\s*\.\s*(\w+)\b(?!\s*\()")
_EXTENSIONS = ("join", "lowerAscii", "max", "min", "replace", "substring", "sum", "trim", "upperAscii")
_BUILT_IN = frozenset(
    "bytes contains double duration dyn endsWith getDate getDayOfMonth getDayOfWeek getDayOfYear getFullYear getHours "  # noqa: SIM905
    "getMilliseconds getMinutes getMonth getSeconds int matches size startsWith string timestamp uint".split()
)

Names = Mapping[str, tuple[str, ...] | None]
"""The variables in reach, each with its fields if those are fixed."""
Functions = Mapping[str, Callable[..., Any]]

logging.getLogger("cel").setLevel(logging.ERROR)  # It warns of each error that it also raises.


class ExpressionError(ValueError):
    """An expression is malformed, or failed when it was evaluated."""

    def __init__(self, source: str, cause: str, plain_cause: str = "") -> None:
        super().__init__(f"`{source[:200]}`: {cause[:500]}")
        self.cause = plain_cause or cause
        """Why, in words that quote none of the data."""


class Unanswerable(ValueError):
    """Raised by a function that an expression calls. Its message quotes none of the data."""


def check(source: str, names: Names, functions: Collection[str] = (), unknown: str = "is unknown") -> None:
    """Raises `ExpressionError` if an expression uses a variable, field or function that it cannot have."""
    program = _compiled(source)
    code = syntax.without_strings(source)
    own = set(syntax.LOOP.findall(code))
    for name in program.variables():
        if name not in names and name not in own:
            raise ExpressionError(source, f"{name!r} {unknown}; here you can use {', '.join(names)}")
    check_fields(source, {name: fields for name, fields in names.items() if name not in own})
    for name in program.functions():
        if name[0].isalpha() and name not in (*_BUILT_IN, *_EXTENSIONS, *functions):
            raise ExpressionError(source, f"there is no function {name!r}")


def check_fields(source: str, names: Names) -> None:
    for name, field in _FIELD.findall(syntax.without_strings(source)):
        if (fields := names.get(name)) and field not in fields:
            raise ExpressionError(source, f"{name} has no {field!r}; it has {', '.join(fields)}")


def variables_of(source: str) -> list[str]:
    return _compiled(source).variables()


def evaluate(source: str, variables: dict[str, Any], seconds: float, functions: Functions | None = None) -> Any:
    """The expression's value, within so many seconds of CPU. `functions` may replace those of CEL."""
    from cel import Context

    given = functions or {}
    program, needed = compile_for(source, tuple(given))
    deadline = time.thread_time() + seconds
    earliest = time.monotonic() + seconds  # This clock needs no system call.
    causes: list[str] = []

    def call(function: Callable[..., Any], *arguments: object) -> Any:
        try:
            if time.monotonic() > earliest and time.thread_time() > deadline:
                raise Unanswerable(f"it ran for over {seconds:g} s")
            return function(*arguments)
        except Unanswerable as error:
            causes.append(str(error))
            raise

    bound: dict[str, Any] = {
        alias: partial(call, function or given[name]) for alias, (name, function) in needed.items()
    }
    try:
        return program.execute(Context(variables, bound))
    except KeyError as error:
        is_written = error.args[0] in source
        raise ExpressionError(source, f"there is no key {error}", "" if is_written else "a key is missing") from None
    except Exception as error:
        if own := next((cause for cause in causes if cause in str(error)), None):
            raise ExpressionError(source, own) from None
        plain = "an index is out of range" if isinstance(error, IndexError) else "a value does not fit its use"
        raise ExpressionError(source, str(error).replace("_own_", ""), plain) from None


@lru_cache(maxsize=4096)
def compile_for(source: str, given: tuple[str, ...]) -> tuple["cel.Program", dict[str, tuple[str, Any]]]:
    """The program, and the Python functions that it calls, by their aliases. Those that are given are None."""
    import cel
    from cel.stdlib import STDLIB_FUNCTIONS

    # The library's `size` counts a string's bytes.
    own = {"size": len} | {name: STDLIB_FUNCTIONS[name] for name in _EXTENSIONS} | dict.fromkeys(given)
    aliases = {name: f"_own_{name}" for name in own}
    program = cel.compile(syntax.redirected(source, aliases, _EACH_TURN))
    called = {aliases[name]: (name, own[name]) for name in own} | {_EACH_TURN: (_EACH_TURN, bool)}
    return program, {alias: called[alias] for alias in program.functions() if alias in called}


@lru_cache(maxsize=4096)
def _compiled(source: str) -> "cel.Program":
    import cel  # Slow to import, and most servers have no expression.

    if len(source) > MAX_LENGTH:
        raise ExpressionError(source, f"an expression can have up to {MAX_LENGTH} characters")
    try:
        return cel.compile(source)
    except ValueError as error:
        cause = str(error).partition("ERROR: <input>:")[2].partition("\n")[0].partition(" expecting ")[0]
        raise ExpressionError(source, f"this is not valid CEL: {cause}") from None
