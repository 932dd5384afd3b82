"""Reads and rewrites the text of CEL, since the library shows no syntax tree and lets nobody replace a built-in."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

STRING = re.compile(
    r"""(?s)\b[rR](?P<raw>'{3}|"{3}|'|").*?(?P=raw)|(?P<quote>'{3}|"{3}|'|")(?:\\.|[^\\])*?(?P=quote)"""
)
LOOP = re.compile(r"\.\s*(?:all|exists|exists_one|filter|map)\s*\(\s*(?P<variable>\w+)\s*,")
_STRING_OR_COMMENT = re.compile(STRING.pattern + r"|//[^\n]*")
_LOOP_OR_CALL = re.compile(rf"{_STRING_OR_COMMENT.pattern}|{LOOP.pattern}|\b(?P<function>\w+)(?=\s*\()")
_TOKEN = re.compile(
    _STRING_OR_COMMENT.pattern + r"|(?P<fraction>\d*\.\d+(?:[eE][+-]?\d+)?|\d+[eE][+-]?\d+)|\w+|[<>=!]=|&&|\|\||\S"
)
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_SEPARATORS = ("?", ":", "||", "&&")
_BY_PRECEDENCE = (("==", "!=", "in", "<", "<=", ">", ">="), ("+", "-"), ("*", "/", "%"))
_OPERATORS = {operator for level in _BY_PRECEDENCE for operator in level}


class FunctionCall(NamedTuple):
    """A call in an expression, with the text of each argument. A method's receiver is not among them."""

    name: str
    arguments: list[str]
    is_method: bool


def without_strings(source: str) -> str:
    """With every string emptied and no comment, so that all that is left is code."""
    return _STRING_OR_COMMENT.sub(lambda found: "" if found[0].startswith("//") else "''", source)


def redirected(source: str, functions: Mapping[str, str], each_iteration: str) -> str:
    """With these functions renamed, and a call of `each_iteration` before each iteration of a loop."""

    def replace(found: re.Match[str]) -> str:
        if found["variable"]:
            return f"{found[0]} {each_iteration}() ? null :"
        return functions.get(found["function"], found[0])

    return _LOOP_OR_CALL.sub(replace, source)


class Rewriter:
    """Turns the operators of a valid expression into calls, and notes the calls that it had."""

    def __init__(self, operators: Mapping[str, str], fraction: Callable[[str], str]) -> None:
        self._operators = operators
        self._fraction = fraction
        self.calls: list[FunctionCall] = []

    def rewrite(self, source: str) -> str:
        found = (each for each in _TOKEN.finditer(source) if not each[0].startswith("//"))
        return self._parts(self._fraction(each[0]) if each["fraction"] else each[0] for each in found)[0]

    def _parts(self, tokens: Iterator[str]) -> list[str]:
        """The expressions between commas, up to the closing bracket."""
        parts = [""]
        pieces: list[str] = []
        for token in tokens:
            if token in _CLOSING.values():
                break
            if token in _CLOSING:
                inside = self._parts(tokens)
                if token == "(" and pieces and pieces[-1].isidentifier():
                    self.calls.append(FunctionCall(pieces[-1], list(filter(None, inside)), pieces[-2:-1] == ["."]))
                pieces.append(f"{token}{', '.join(inside)}{_CLOSING[token]}")
            elif token == "," or token in _SEPARATORS:
                parts[-1] += self._as_calls(pieces) + ("" if token == "," else f" {token} ")
                parts += [""] if token == "," else []
                pieces = []
            else:
                pieces.append(token)
        parts[-1] += self._as_calls(pieces)
        return parts

    def _as_calls(self, pieces: list[str]) -> str:
        for level in _BY_PRECEDENCE:
            for at in range(len(pieces) - 1, 0, -1):
                if (operator := pieces[at]) in level and pieces[at - 1] not in _OPERATORS:
                    left, right = self._as_calls(pieces[:at]), self._as_calls(pieces[at + 1 :])
                    function = self._operators.get(operator)
                    return f"{function}({left}, {right})" if function else f"{left} {operator} {right}"
        return self._as_calls(["0", *pieces]) if pieces[:1] == ["-"] else "".join(pieces)
