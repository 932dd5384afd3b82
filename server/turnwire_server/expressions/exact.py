"""Numbers that are never rounded, for expressions that judge money.

A number is a 64-bit integer, or else a double that prints as its very digits, or else bytes that hold a fraction. Each
has one form, so CEL's own `==` and `in` are right. JSON has no bytes, so no data can pass for a fraction.
"""

import operator
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any

from turnwire_server import schemas
from turnwire_server.expressions import Unanswerable

_FRACTION = b"fraction "
_UNUSABLE = b"digits "
_DECIMAL = re.compile(r"[+-]?(?=\.?[0-9])[0-9]{0,100}(\.[0-9]{0,100})?([eE][+-]?[0-9]{1,3})?")
_MAX_EXPONENT = 100
_MAX_BITS = 8192
_DATE_OR_TIME = re.compile(r"[0-9]{4}-[0-9]{2}|[0-9]{2}:[0-9]{2}")
_DIGIT = re.compile(r"\d")
_KINDS = {str: "text", bool: "true or false", list: "a list", dict: "a map", type(None): "null"}
_KINDS[bytes] = "a number with too many digits"


class Digits(str):
    """A number of JSON, as it is written. Reading one takes a while, so only those that are needed are read."""

    __slots__ = ()


parse_valid = schemas.decoder(parse_int=Digits, parse_float=Digits).decode
"""As `parse`, for a call's arguments, which have been checked."""


def parse(text: str) -> Any:
    """JSON whose numbers are `Digits`. Raises ValueError."""
    schemas.parse(text)
    return parse_valid(text)


def with_numbers(parsed: Any) -> Any:
    """Raises `Unanswerable` for a number with too many digits, which would differ even from its own value."""
    if isinstance(parsed, dict):
        return {name: with_numbers(inner) for name, inner in parsed.items()}
    if isinstance(parsed, list):
        return [with_numbers(inner) for inner in parsed]
    if isinstance(parsed, Digits) and isinstance(parsed := number(parsed), bytes) and parsed.startswith(_UNUSABLE):
        raise Unanswerable("a number has too many digits")
    return parsed


def number(text: str) -> int | float | bytes:
    """The number that a decimal stands for. With too many digits, it is a value that nothing can be computed from."""
    if len(text) < 16 and "e" not in text and "E" not in text:
        return _whole(float(text))  # A double holds any 15 digits.
    if not _DECIMAL.fullmatch(text) or abs(Decimal(text).adjusted()) > _MAX_EXPONENT:
        return _UNUSABLE + text.encode()
    return _packed(Fraction(Decimal(text)))


def as_decimal(given: object) -> Decimal | None:
    """None if it is no number, or one such as a third."""
    if (value := value_of(given)) is not None:
        for places in range(2 * _MAX_EXPONENT):
            if (scaled := value * 10**places).denominator == 1:
                return Decimal(f"{scaled}e-{places}")
    return None


def literal(text: str) -> str:
    """The CEL for a fraction that an expression spells out."""
    if value_of(value := number(text)) is None:
        raise ValueError("it has too many digits")
    return f"({value!r})"


def value_of(given: object) -> int | Fraction | None:
    """None if it is no number."""
    if type(given) is int:
        return given
    if type(given) is float:
        return Fraction(repr(given))
    return (
        Fraction(given.removeprefix(_FRACTION).decode())
        if type(given) is bytes and given.startswith(_FRACTION)
        else None
    )


def _whole(double: float) -> int | float:
    return int(double) if double.is_integer() else double


def _packed(value: int | Fraction) -> int | float | bytes:
    if value.denominator == 1 and -(2**63) <= value < 2**63:
        return int(value)
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > _MAX_BITS:
        raise Unanswerable("a number has too many digits")
    if -(2**52) < value < 2**52 and Fraction(repr(double := float(value))) == value:
        return double
    return _FRACTION + str(value).encode()


def _kind(value: object) -> str:
    return "a number" if value_of(value) is not None else _KINDS.get(type(value), f"a {type(value).__name__}")


def _compare(test: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    if type(left) in (int, float) and type(right) is type(left):
        return test(left, right)
    if type(left) is type(right) is str and not _sort_as_text(left, right):
        left, right = _double(left), _double(right)
    if (first := value_of(left)) is not None and (second := value_of(right)) is not None:
        return test(first, second)
    if type(left) is type(right) and isinstance(left, str | datetime | timedelta):
        return test(left, right)
    raise Unanswerable(f"{_kind(left)} cannot be compared with {_kind(right)}")


def _sort_as_text(left: str, right: str) -> bool:
    """Words, dates and times do. Amounts do not: "1,000" would be less than "900"."""
    return all(_DATE_OR_TIME.match(each) for each in (left, right)) or not _DIGIT.search(left + right)


def _compute(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if (first := value_of(left)) is not None and (second := value_of(right)) is not None:
        if not second and operation in (Fraction, _remainder):
            raise Unanswerable("it divides by zero")
        return _packed(operation(first, second))
    if type(left) is type(right) is str and _DECIMAL.fullmatch(left) and _DECIMAL.fullmatch(right):
        raise Unanswerable("two amounts are text; put each in double()")
    if operation is operator.sub and left == 0 and isinstance(right, timedelta):
        return -right
    is_joined = operation is operator.add and type(left) is type(right) and isinstance(left, str | list)
    is_about_time = isinstance(left, datetime | timedelta) and isinstance(right, datetime | timedelta)
    if is_joined or (is_about_time and operation in (operator.add, operator.sub)):
        return operation(left, right)
    raise Unanswerable(f"arithmetic cannot combine {_kind(left)} with {_kind(right)}")


def _remainder(left: Fraction, right: Fraction) -> Fraction:
    return left - right * int(Fraction(left, right))


def _numbers(given: tuple[Any, ...]) -> list[int | Fraction]:
    items = given[0] if len(given) == 1 and isinstance(given[0], list) else given
    values = [value for each in items if (value := value_of(each)) is not None]
    if len(values) < len(items):
        raise Unanswerable("sum, min and max take only numbers")
    return values


def _extreme(pick: Callable[[list[int | Fraction]], int | Fraction], *given: Any) -> object:
    if not (values := _numbers(given)):
        raise Unanswerable(f"{pick.__name__} has no numbers to choose from")
    return _packed(pick(values))


def _double(given: object) -> object:
    if isinstance(given, str):
        if not _DECIMAL.fullmatch(given):
            raise Unanswerable("a text is not a decimal number, or has too many digits")
        given = number(given)
    if value_of(given) is None:
        raise Unanswerable(f"double() cannot take {_kind(given)}")
    return given


def _int(given: object) -> object:
    if isinstance(given, datetime):
        return int(given.timestamp())
    if (value := value_of(_double(given))) is None or value.denominator != 1:
        raise Unanswerable("int() would drop a fraction")
    return _packed(value)


def _string(given: object) -> str:
    if isinstance(given, datetime):
        return given.isoformat().replace("+00:00", "Z")
    if not isinstance(given, str) and (given := as_decimal(given)) is None:
        raise Unanswerable("string() takes a text, a decimal number or a timestamp")
    return given if isinstance(given, str) else f"{given:f}"


_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ARITHMETIC: dict[str, Any] = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction, "%": _remainder}
OPERATORS = {symbol: f"_{operation.__name__}" for symbol, operation in (_COMPARISONS | _ARITHMETIC).items()}
"""The function that stands in for each operator."""
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{OPERATORS[symbol]: partial(_compare, test) for symbol, test in _COMPARISONS.items()},
    **{OPERATORS[symbol]: partial(_compute, operation) for symbol, operation in _ARITHMETIC.items()},
    "double": _double,
    "int": _int,
    "uint": _int,
    "string": _string,
    "sum": lambda *given: _packed(sum(_numbers(given))),
    "min": partial(_extreme, min),
    "max": partial(_extreme, max),
}
