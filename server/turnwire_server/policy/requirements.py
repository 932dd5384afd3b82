"""A rule's `require`: checked when it is loaded, and read for what it needs of a conversation."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from turnwire_server import expressions
from turnwire_server.expressions import ExpressionError, Unanswerable, exact, guarded, syntax

MAX_SECONDS = 0.1
"""Of CPU, for one rule on one call."""
_VARIABLES: expressions.Names = {
    "args": None,
    "tool": None,
    "run": ("user_key", "metadata", "agent", "unattended"),
    "now": None,
}
RESULT_FIELDS = ("tool", "args", "text", "json")
_SIGNATURES = {
    "results": ("results(PATTERN)", (1,)),
    "returned": ("returned(VALUE, PATTERN) or returned(VALUE, PATTERN, FIELD)", (2, 3)),
    "user_said": ("user_said(VALUE)", (1,)),
}
_FUNCTIONS = {**exact.FUNCTIONS, **guarded.FUNCTIONS}
_TEXT_CHECKS = {"matches": "''.matches({})", "timestamp": "timestamp({})", "duration": "duration({})"}
"""The functions that can refuse a text, each with an expression that tries one."""
_LOOP_OVER_RESULTS = re.compile(r"\bresults\s*\([^()]*\)\s*" + syntax.LOOP.pattern)
_ARGUMENT = re.compile(r"(?<![\w.])args\.(\w+)\b(?!\s*\()")
_KEY = re.compile(r"""\.\s*(\w+)\b(?!\s*\()|['"](\w+)['"]""")
_WORD_AND_FIELD = re.compile(r"(\w+)(?=(?:\s*\.\s*(\w+)\b(?!\s*\())?)")


class Requirement:
    """A valid expression of a rule."""

    def __init__(self, source: str) -> None:
        """Raises `ExpressionError`."""
        expressions.check(source, _VARIABLES, _SIGNATURES)
        code = syntax.without_strings(source)
        over_results = _LOOP_OVER_RESULTS.findall(code)
        loops = syntax.LOOP.findall(code)
        only_results = [name for name in over_results if over_results.count(name) == loops.count(name)]
        expressions.check_fields(source, dict.fromkeys(only_results, RESULT_FIELDS))
        rewriter = syntax.Rewriter(exact.OPERATORS, exact.literal)
        try:
            self._expression = expressions.Expression(rewriter.rewrite(source), _FUNCTIONS, _SIGNATURES)
        except (ValueError, RecursionError):
            raise ExpressionError(
                source, "it has too many operators in a row, or a number with too many digits"
            ) from None
        for call in rewriter.calls:
            _check_call(source, call)
        self.source = source
        self.variables = expressions.variables_of(source)
        self.listed = _patterns(rewriter.calls, "results", 0)
        """The patterns that it gives to `results`."""
        self.searched = _patterns(rewriter.calls, "returned", 1)
        """Those that it gives to `returned`."""
        self.patterns = list(dict.fromkeys(self.listed + self.searched))
        self.reads_results = bool(self.patterns)
        self.reads_words = any(call.name == "user_said" for call in rewriter.calls)
        self.fields = _fields_by_name(source)
        """For each word in it, the fields that it takes of that. None if it may use the whole."""
        self.argument_names = _ARGUMENT.findall(code)
        self._keys = {field or text for field, text in _KEY.findall(source)}
        self._folded_keys = {key.casefold() for key in self._keys}
        self._check_is_condition()

    def _check_is_condition(self) -> None:
        answer = True
        empty: expressions.Functions = {"results": lambda _: [], "returned": lambda *_: False, "user_said": bool}
        with suppress(ExpressionError):
            answer = self.evaluate({"args": {}, "tool": ""}, empty)
        if not isinstance(answer, bool):
            raise ExpressionError(self.source, "it must give true or false")

    def evaluate(self, variables: dict[str, Any], functions: expressions.Functions) -> Any:
        return self._expression.evaluate(variables, MAX_SECONDS, functions)

    def trimmed(self, name: str, value: Any) -> Any:
        """Only as much of a value as the expression can reach, since handing one to CEL takes most of the time."""
        if (fields := self.fields[name]) is None:
            return value
        if not isinstance(value, dict):
            return [] if isinstance(value, list) else value
        return {field: self.trimmed(field, value[field]) for field in fields if field in value}

    def check_case(self, name: str | None, value: Any) -> None:
        """Some tools' parsers, such as Go's, read `CC` as `cc`, though the expression would not see it."""
        if isinstance(value, dict):
            for key in value.keys() - self._keys:
                if key.casefold() in self._folded_keys:
                    raise Unanswerable(f"the arguments have {key.casefold()!r} in another case")
            fields = self.fields[name] if name else None
            for key in value if fields is None else fields.intersection(value):
                self.check_case(None if fields is None else key, value[key])
        elif isinstance(value, list):
            for inner in value:
                self.check_case(None, inner)


@lru_cache(maxsize=4096)
def requirement_of(source: str) -> Requirement:
    return Requirement(source)


def _check_call(source: str, call: syntax.FunctionCall) -> None:
    if call.name in _SIGNATURES:
        usage, counts = _SIGNATURES[call.name]
        if call.is_method or len(call.arguments) not in counts:
            raise ExpressionError(source, f"write {usage}")
    elif call.name in _TEXT_CHECKS and call.arguments and syntax.STRING.fullmatch(text := call.arguments[-1]):
        try:
            _constant(_TEXT_CHECKS[call.name].format(text))
        except ExpressionError:
            raise ExpressionError(source, f"{call.name} cannot take {text}") from None


def _patterns(calls: list[syntax.FunctionCall], function: str, position: int) -> list[str]:
    """One that is computed may be any."""
    given = (call.arguments[position] for call in calls if call.name == function)
    return [_constant(each) if syntax.STRING.fullmatch(each) else "*" for each in given]


def _constant(source: str) -> Any:
    return expressions.Expression(source, _FUNCTIONS).evaluate({}, MAX_SECONDS)


def _fields_by_name(source: str) -> dict[str, set[str] | None]:
    """Words in strings count too, since `r['json']` reaches as far as `r.json`."""
    found: dict[str, set[str] | None] = {}
    for word, field in _WORD_AND_FIELD.findall(source):
        known = found.setdefault(word, set())
        found[word] = None if known is None or not field else known | {field}
    return found
