"""Estimates the iterations of loops in CEL. So a workflow is refused at once, and not after its time is up."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

MAX_ITERATIONS = 200_000
ANY_NAME = ""
_LOOP_OR_BRACKET = re.compile(
    r"(?:(?P<name>\b\w++)|(?<![\w\])])(?P<literal>\[[^\[\]()]*+\]))?\s*+"
    r"\.\s*(?P<loop>all|exists|exists_one|filter|map)\s*\(\s*(?P<variable>\w+)|[()]"
)


def nested_iterations(code: str, variables: Mapping[str, Any]) -> int:
    """The most iterations that a loop inside another can make. `code` is an expression with its strings emptied."""
    tokens = list(_LOOP_OR_BRACKET.finditer(code))
    loop_variables = [token["variable"] for token in tokens if token["variable"]]
    if len(loop_variables) < 2:
        return 0
    longest = longest_by_name(variables)
    unknown = max(longest[ANY_NAME], code.count(",") + 1)
    enclosing = [1]  # For each open bracket, how often its contents are evaluated.
    most = 0
    for token in tokens:
        if token[0] == ")":
            enclosing = enclosing[:-1] or [1]
        elif token[0] == "(":
            enclosing.append(enclosing[-1])
        else:
            if token["literal"]:
                length = token["literal"].count(",") + 1
            elif token["name"] in longest and token["name"] not in loop_variables:
                length = longest[token["name"]]
            else:
                length = unknown
            if enclosing[-1] > 1:
                # `map` and `filter` copy their result at each iteration.
                copying = length // 50 if token["loop"] in ("map", "filter") else 0
                most = max(most, enclosing[-1] * length * (1 + copying))
            enclosing.append(enclosing[-1] * max(length, 1))
    return most


def longest_by_name(variables: Mapping[str, Any]) -> Counter[str]:
    """The length of the longest list or map under each name, and under any name."""
    longest = Counter[str]()
    waiting = list(variables.items())
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, dict | list):
            for key in (name, ANY_NAME):
                longest[key] = max(longest[key], len(value))
            waiting += value.items() if isinstance(value, dict) else ((ANY_NAME, item) for item in value)
    return longest
