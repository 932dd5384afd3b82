"""A workflow's expressions, alone or inside text as `${...}`, and the JSON that they read and give.

Only a workflow's own text is ever read as an expression. Input and results stay data.
"""

import json
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any

from turnwire_server import expressions, schemas
from turnwire_server.expressions import ExpressionError, Names, syntax
from turnwire_server.schemas import digits
from turnwire_server.workflows import loop_cost

MAX_VALUE_BYTES = 1 << 20
MAX_SECONDS = 3
MAX_LOOP_ITEMS = 1000
"""The library's `map` and `filter` take quadratic time, and hold up the whole server meanwhile."""
_BUILDS_A_LIST = re.compile(r"\.\s*(?:filter|map)\s*\(")
_STRING_OR_BRACE = re.compile(syntax.STRING.pattern + "|[{}]")
_KEY = re.compile(r"""(?:^|\.)([A-Za-z_]\w*)|\[(?:([0-9]+)|'([^'\\]*)'|"([^"\\]*)")\]""")

Lookup = Callable[[str], Any]


class LongStep(dict[str, Any]):
    """A step whose text is only an excerpt, which no expression may take for the whole."""


def check(source: str, names: Names) -> None:
    expressions.check(source, names, unknown="is not an earlier step")


def check_value(template: Any, names: Names) -> None:
    """Checks every `${...}` in a string, or in the strings of a nested value."""
    if isinstance(template, str):
        for source in list(_pieces(template))[1::2]:
            check(source, names)
    elif isinstance(template, dict | list):
        for inner in template.values() if isinstance(template, dict) else template:
            check_value(inner, names)


def is_name(word: str) -> bool:
    """Whether a word can name a variable. CEL keeps some words for itself."""
    try:
        return expressions.variables_of(word) == [word]
    except ExpressionError:
        return False


def holds(source: str, lookup: Lookup) -> bool:
    """Evaluates a condition."""
    if not isinstance(answer := _evaluate(source, lookup), bool):
        raise ExpressionError(source, "a condition must give true or false")
    return answer


def fill(template: Any, lookup: Lookup) -> Any:
    """Replaces each `${...}` by its value. A string that is only one expression takes the type of that value."""
    if isinstance(template, dict):
        return {key: fill(inner, lookup) for key, inner in template.items()}
    if isinstance(template, list):
        return [fill(inner, lookup) for inner in template]
    if not isinstance(template, str):
        return template
    pieces = [_evaluate(piece, lookup) if index % 2 else piece for index, piece in enumerate(_pieces(template))]
    return pieces[1] if pieces[::2] == ["", ""] else "".join(map(as_text, pieces))


def without_expressions(template: str) -> str:
    """The parts of a template that its author wrote, and that no data can change."""
    return "\n".join(list(_pieces(template))[::2])


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def as_json(value: Any) -> str:
    """A value as JSON text. Raises ValueError past the limit on size."""
    # CEL's maps have no order, and the same values should give the same text.
    text = digits.unmarked(json.dumps(value, ensure_ascii=False, allow_nan=False, sort_keys=True, default=_plain))
    if len(text.encode()) > MAX_VALUE_BYTES:
        raise ValueError(f"the value is over the limit of {MAX_VALUE_BYTES >> 20} MiB")
    return text


def from_json(text: str) -> Any:
    """Parses JSON for use in expressions. An integer past 64 bits becomes text, since CEL would round it."""
    schemas.parse(text)
    return json.loads(text, parse_int=_integer, parse_float=fraction)


def _integer(text: str) -> int | str:
    return int(text) if -(2**63) <= int(text) < 2**64 else text


def fraction(text: str) -> float | Decimal:
    """CEL reads a Decimal as the nearest double. Its digits are kept for where it is only passed on."""
    number = float(text)
    return Decimal(text) if number and Decimal(repr(number)) != Decimal(text) else number


def _plain(value: object) -> str:
    if isinstance(value, Decimal):
        return f"{digits.MARK}{value}"
    if isinstance(value, datetime):
        return value.isoformat()
    raise ValueError(f"JSON cannot hold a {type(value).__name__}; convert it with string()")


def _pieces(text: str) -> Iterator[str]:
    """Splits a template into plain text and expressions, by turns, beginning and ending with text."""
    position = 0
    while (opening := text.find("${", position)) >= 0:
        yield text[position:opening]
        depth = 0
        for token in _STRING_OR_BRACE.finditer(text, opening):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if not depth:
                break
        else:
            raise ExpressionError(text[opening:], "the closing } is missing")
        yield text[opening + 2 : token.start()].strip()
        position = token.end()
    yield text[position:]


def _evaluate(source: str, lookup: Lookup) -> Any:
    variables = {name: value for name in expressions.variables_of(source) if (value := lookup(name)) is not None}
    for name in (name for name, value in variables.items() if isinstance(value, LongStep)):
        if re.search(rf"(?<![\w.]){name}\b(?!\.(status|details|truncated)\b)", syntax.without_strings(source)):
            problem = f"the result of {name!r} is too long for an expression; read it in a step of run_code"
            raise ExpressionError(source, problem)
    if _BUILDS_A_LIST.search(source) and loop_cost.longest_by_name(variables)[loop_cost.ANY_NAME] > MAX_LOOP_ITEMS:
        raise ExpressionError(source, f"map and filter take data with up to {MAX_LOOP_ITEMS} items in a list or map")
    if loop_cost.nested_iterations(syntax.without_strings(source), variables) > loop_cost.MAX_ITERATIONS:
        raise ExpressionError(source, f"loops inside loops may turn up to {loop_cost.MAX_ITERATIONS} times in all")
    value = expressions.prepared(source).evaluate(variables, MAX_SECONDS)
    return _as_given(source, variables) if variables and not _KEY.sub("", source) else value


def _as_given(path: str, variables: dict[str, Any]) -> Any:
    """The value that a path such as `order.json.lines[0]` names, without the rounding of a trip through CEL."""
    value: Any = variables
    for name, index, single_quoted, double_quoted in _KEY.findall(path):
        value = value[int(index) if index else name or single_quoted or double_quoted]
    return value
