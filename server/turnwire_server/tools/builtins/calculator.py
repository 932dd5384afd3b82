"""Arithmetic on exact fractions, so that 0.1 + 0.2 is 0.3. The length and every value on the way are bounded."""

import ast
import math
import operator
from collections.abc import Callable
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from typing import Any

from turnwire_server.tools.builtins.definition import define
from turnwire_server.tools.source import Answered, text_answer

MAX_CHARACTERS = 1000
MAX_DIGITS = 1000
_TOO_LARGE = 10**MAX_DIGITS

DEFINITION = define(
    "calculator",
    "Work out an arithmetic expression. It has + - * / // % **, brackets, and functions such as sqrt and round.",
    {"expression": {"type": "string", "description": "For example: (12.5 + 3) * 4"}},
    ["expression"],
    intent="Calculate {expression}",
)

Number = Fraction | float


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        digits = math.log10(max(abs(base.numerator), base.denominator))
        if abs(exponent.numerator) * Fraction(digits) < MAX_DIGITS:
            return base**exponent.numerator
    return math.pow(base, exponent)


def _whole(number: Number) -> int:
    if number != int(number):
        raise ValueError("a whole number is needed")
    if abs(int(number)) > MAX_DIGITS:
        raise OverflowError
    return int(number)


def _round(number: Number, places: Number = 0) -> Fraction:
    """Halves go away from zero, as people expect of money."""
    unit = Fraction(10) ** -_whole(places)
    return math.floor(abs(Fraction(number)) / unit + Fraction(1, 2)) * unit * (-1 if number < 0 else 1)


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FROM_MATH = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan", "floor", "ceil")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "pow": _power,
    "factorial": lambda number: math.factorial(_whole(number)),
    **{name: getattr(math, name) for name in _FROM_MATH},
}
_CONSTANTS = {"pi": math.pi, "e": math.e}
_SPELLINGS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-"})
_GRAMMAR = f"use only numbers (no commas or units), + - * / // % **, brackets, pi, e and {', '.join(_FUNCTIONS)}"


def calculate(expression: str) -> Answered:
    if len(expression) > MAX_CHARACTERS:
        return text_answer(f"The expression is longer than {MAX_CHARACTERS} characters.", is_error=True)
    source = " ".join(expression.translate(_SPELLINGS).split())
    try:
        return text_answer(_as_decimal(_evaluate(ast.parse(source, mode="eval").body, source.encode())))
    except ZeroDivisionError:
        cause = "division by zero"
    except ArithmeticError:
        cause = f"a number is too large (exact ones may have {MAX_DIGITS} digits)"
    except (RecursionError, MemoryError):
        cause = "it is nested too deeply"
    except SyntaxError:
        cause = _GRAMMAR
    except TypeError:
        cause = "a function has the wrong number of arguments"
    except ValueError as error:
        cause = f"it has no value: {error}"
    return text_answer(f"Cannot calculate this: {cause}.", is_error=True)


def _evaluate(node: ast.expr, source: bytes) -> Number:
    match node:
        case ast.Constant(value=float()):
            written = Decimal(source[node.col_offset : node.end_col_offset].decode())
            if abs(written.adjusted()) > MAX_DIGITS:
                raise OverflowError
            value: Number | int = Fraction(written)
        case ast.Constant(value=int(whole)) if not isinstance(whole, bool):
            value = whole
        case ast.Name(id=name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(operand, source))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(left, source), _evaluate(right, source))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*(_evaluate(argument, source) for argument in arguments))
        case _:
            raise SyntaxError
    if not abs(value) < _TOO_LARGE:
        raise OverflowError
    if isinstance(value, float) or value.denominator >= _TOO_LARGE:
        return float(value)
    return Fraction(value)


def _as_decimal(number: Number) -> str:
    """In full if it has an exact decimal form, or else to 15 digits."""
    if isinstance(number, float):
        return f"{number:.15g}"
    exact = Context(prec=MAX_DIGITS)
    quotient = exact.divide(number.numerator, number.denominator)
    if not exact.flags[Inexact]:
        return f"{quotient:f}"
    return f"{Context(prec=15).plus(quotient):g}"
