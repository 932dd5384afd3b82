"""When two calls' arguments, or two values of a `once_per` key, are the same."""

import json
import re
from contextlib import suppress
from hashlib import sha256

import orjson

MAX_KEY_PARTS = 8
MAX_KEY_BYTES = 1024
_NUMBER = re.compile(r"(-?)(0|[1-9][0-9]*)(?:\.([0-9]+))?(?:[eE]([+-]?[0-9]{1,9}))?")


def _one_form(number: str) -> str:
    """The same for 100, 100.0 and 1e2, and exact however many digits there are. Any other text stays as it is."""
    if not (parts := _NUMBER.fullmatch(number)):
        return number
    sign, whole, fraction, exponent = parts.groups("")
    digits = (whole + fraction).lstrip("0")
    significant = digits.rstrip("0")
    power = int(exponent or 0) - len(fraction) + len(digits) - len(significant)
    return f"{sign}{significant}e{power}" if significant else "0"


def _number(written: str) -> orjson.Fragment:
    return orjson.Fragment(_one_form(written))


_IN_ONE_FORM = json.JSONDecoder(parse_int=_number, parse_float=_number)


def digest(arguments_json: str) -> bytes:
    """Equal for arguments that differ only in key order, spacing or the form of their numbers."""
    with suppress(ValueError, TypeError, RecursionError):
        return sha256(orjson.dumps(_IN_ONE_FORM.decode(arguments_json), option=orjson.OPT_SORT_KEYS)).digest()
    return sha256(arguments_json.encode()).digest()


def key_value(value: object) -> str:
    """One part of a key, from a value whose numbers were read as text. Raises ValueError with what is wrong with it.

    A model that rewords a call changes case and spacing too, and a needless approval is the smaller harm.
    """
    text = value.strip() if isinstance(value, str) else orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()
    if value is None or text in ("", "[]", "{}"):
        raise ValueError("is missing or empty")
    if len(text.encode()) > MAX_KEY_BYTES:
        raise ValueError(f"is over the limit of {MAX_KEY_BYTES} bytes")
    return _one_form(text).casefold()
