"""A cell's value as its format shows it, but never rounded, and with nothing that depends on the reader's country.

So a date is year first, and a number has a decimal point and no thousands separator.
"""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from typing import NamedTuple

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|e[+-]|.', re.IGNORECASE | re.DOTALL)
_DIGITS = ("0", "#", "?")


class _Section(NamedTuple):
    """The part of a format that is for positive numbers, negative ones or zero."""

    before: str = ""
    whole: tuple[str, ...] = ()
    """The places for digits before the point, and the text between them."""
    decimals: int = 0
    after: str = ""
    percents: int = 0
    is_only_text: bool = False


def shown(value: object, number_format: str) -> str:
    match value:
        case bool():
            return str(value).upper()
        case int() | float():
            # Excel keeps 15 digits. Any others in a fraction are the noise of binary arithmetic.
            return _number(Decimal(value if isinstance(value, int) else f"{value:.15g}"), number_format)
        case datetime() if value.time() == time() and "h" not in number_format.lower():
            return value.date().isoformat()
        case datetime():
            return f"{value.date()} {shown(value.time(), number_format)}"
        case time():
            return value.isoformat("milliseconds" if value.microsecond else "seconds")
        case date():
            return value.isoformat()
        case timedelta():
            minutes, seconds = divmod(abs(value).total_seconds(), 60)
            clock = f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
            return f"-{clock}" if value < timedelta() else clock
    return "" if value is None else str(value)


def _number(number: Decimal, number_format: str) -> str:
    sections = _sections(number_format)
    place = 1 if number < 0 and len(sections) > 1 else 2 if number == 0 and len(sections) > 2 else 0
    section = sections[place]
    if section.is_only_text:
        return f"{number:f} [shown as {section.before}]" if any(map(str.isalpha, section.before)) else f"{number:f}"
    whole, _, fraction = f"{abs(number).scaleb(2 * section.percents):f}".partition(".")
    fraction = fraction.rstrip("0").ljust(section.decimals, "0")
    # A format may show the sign by colour alone.
    has_sign = place == 1 and any(sign in section.before + section.after for sign in "-(−")
    sign = "-" if number < 0 and not has_sign else ""
    return f"{sign}{section.before}{_filled(section.whole, whole)}{fraction and '.'}{fraction}{section.after}".strip()


def _filled(places: tuple[str, ...], digits: str) -> str:
    """Such as 012-34-5678, from 000-00-0000."""
    text = ""
    for place in reversed(places):
        if place in _DIGITS:
            text, digits = (digits[-1:] or ("0" if place == "0" else "")) + text, digits[:-1]
        else:
            text = _literal(place) + text
    return digits + text


@cache
def _sections(number_format: str) -> list[_Section]:
    parts: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            parts.append([])
        else:
            parts[-1].append("#" if token.lower() == "general" or token == "@" else token)
    has_condition = any(token.startswith(("[<", "[>", "[=")) for part in parts for token in part)
    sections = list(map(_section, parts))
    if not has_condition:
        return sections
    # Conditions are not worked out, so only the words that all of the sections share are kept, such as a currency.
    agree = len({(each.before, each.after, each.percents, each.is_only_text) for each in sections}) == 1
    return [sections[-1] if agree and len(sections) > 1 else _Section()]


def _section(tokens: list[str]) -> _Section:
    places = [place for place, token in enumerate(tokens) if token in _DIGITS or token == "."]
    if not places:
        return _Section("".join(map(_literal, tokens)).strip(), is_only_text=True)
    before, digits, after = tokens[: places[0]], tokens[places[0] : places[-1] + 1], tokens[places[-1] + 1 :]
    point = digits.index(".") if "." in digits else len(digits)
    # Fractions, exponents and counts of thousands all round, and their units would be wrong for the whole number.
    is_scaled = after[:1] == [","] or digits[point - 1 : point] == [","] or digits.count(".") > 1
    if is_scaled or any(token.lower() in ("/", "e+", "e-") for token in tokens) or set(digits) == {"?"}:
        return _Section()
    whole = tuple(token for token in digits[:point] if token != ",")
    # Some formats spell their separators out, as in #\ ##0.
    separators = " ,.'" if len(whole) > 3 and all(token in _DIGITS for token in whole[-3:]) else ""
    whole = tuple(token for token in whole if token in _DIGITS or "#" not in whole or _literal(token).strip(separators))
    text_before, text_after = ("".join(map(_literal, each)) for each in (before, after))
    if digits[-1] == "." or text_after.startswith((".-", ",-")):
        text_after = re.sub("^[.,]?-+", "", text_after)  # A dash in place of the cents, as in CHF 12.-, is no sign.
    return _Section(text_before.lstrip(), whole, digits[point:].count("0"), text_after, tokens.count("%"))


def _literal(token: str) -> str:
    match token[0]:
        case '"':
            return token[1:-1]
        case "\\":
            return token[1:]
        case "[":
            return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return "" if token[0] in "_*" else token
