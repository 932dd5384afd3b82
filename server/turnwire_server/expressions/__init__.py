"""Checks and evaluates CEL, for workflows and for rules. Only an operator's own text is ever an expression."""

import logging
import re
import time
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from turnwire_server.expressions import syntax
from turnwire_server.util.garbage import collection_put_off

if TYPE_CHECKING:
    import cel

MAX_LENGTH = 2000
_ITERATION = "_iteration"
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
    for name in program.functions():
        if name[0].isalpha() and name not in (*_BUILT_IN, *_EXTENSIONS, *functions):
            raise ExpressionError(source, f"there is no function {name!r}")
    for name in program.variables():
        if name not in names and name not in own:
            raise ExpressionError(source, f"{name!r} {unknown}; here you can use {', '.join(names)}")
    check_fields(source, {name: fields for name, fields in names.items() if name not in own})


def check_fields(source: str, names: Names) -> None:
    for name, field in _FIELD.findall(syntax.without_strings(source)):
        if (fields := names.get(name)) and field not in fields:
            raise ExpressionError(source, f"{name} has no {field!r}; it has {', '.join(fields)}")


def variables_of(source: str) -> list[str]:
    return _compiled(source).variables()


class _Calls:
    """Makes an expression's calls of Python functions, and ends its evaluation once that has had its time."""

    def __init__(self, fixed: Functions) -> None:
        self._fixed = fixed
        self.begin({}, 0)

    def begin(self, given: Functions, seconds: float) -> None:
        self.given = given
        self.causes: list[str] = []
        self._seconds = seconds
        self._deadline = time.thread_time() + seconds
        self._earliest = time.monotonic() + seconds  # This clock needs no system call.

    def call(self, name: str, *arguments: object) -> Any:
        try:
            if time.monotonic() > self._earliest and time.thread_time() > self._deadline:
                raise Unanswerable(f"it ran for over {self._seconds:g} s")
            return (self.given.get(name) or self._fixed[name])(*arguments)
        except Unanswerable as error:
            self.causes.append(str(error))
            raise


class Expression:
    """An expression that is ready to be evaluated, by one thread at a time."""

    def __init__(self, source: str, fixed: Functions | None = None, given: Collection[str] = ()) -> None:
        """The `fixed` functions may replace those of CEL. Those that are `given` come with each evaluation."""
        import cel
        from cel.stdlib import STDLIB_FUNCTIONS

        # The library's `size` counts a string's bytes.
        own = {
            "size": len,
            _ITERATION: bool,
            **{name: STDLIB_FUNCTIONS[name] for name in _EXTENSIONS},
            **(fixed or {}),
        }
        aliases = {name: f"_own_{name}" for name in (*own, *given)}
        self._source = source
        self._program = cel.compile(syntax.redirected(source, aliases, aliases[_ITERATION]))
        self._calls = _Calls(own)
        called = self._program.functions()
        # A new context for each evaluation would take a sixth of a rule's time.
        self._context = cel.Context(
            {}, {alias: partial(self._calls.call, name) for name, alias in aliases.items() if alias in called}
        )

    @collection_put_off()
    def evaluate(self, variables: dict[str, Any], seconds: float, given: Functions | None = None) -> Any:
        """Its value, within so many seconds of CPU. Raises `ExpressionError`."""
        self._calls.begin(given or {}, seconds)
        try:
            for name, value in variables.items():
                self._context.add_variable(name, value)
            return self._program.execute(self._context)
        except Exception as error:
            raise self._explained(error, self._calls.causes) from None
        finally:  # It outlives the sessions that it is used on.
            self._calls.given = {}
            for name in variables:
                self._context.add_variable(name, None)

    def _explained(self, error: Exception, causes: list[str]) -> ExpressionError:
        if isinstance(error, KeyError):
            is_written = error.args[0] in self._source
            return ExpressionError(self._source, f"there is no key {error}", "" if is_written else "a key is missing")
        if own := next((cause for cause in causes if cause in str(error)), None):
            return ExpressionError(self._source, own)
        plain = "an index is out of range" if isinstance(error, IndexError) else "a value does not fit its use"
        return ExpressionError(self._source, str(error).replace("_own_", ""), plain)


prepared = lru_cache(maxsize=4096)(Expression)
"""An expression with only the functions that all have."""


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
