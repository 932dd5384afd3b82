"""When two calls' arguments, or two values of a `once_per` key, are the same."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from functools import partial
from hashlib import sha256

import orjson

MAX_KEY_PARTS = 8
MAX_KEY_BYTES = 1024
_UUID = re.compile(r"(?:urn:uuid:|\{)?([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{12})\}?")
_PADDED_NUMBER = re.compile(r"[#+]? ?0*([1-9][0-9]*|0)")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MAX_EXPONENT = 400


def _one_form(number: str) -> str:
    """The same for 100, 100.0 and 1e2, and exact however many digits there are."""
    if "e" in number or "E" in number:
        if abs(int(number.lower().partition("e")[2])) > _MAX_EXPONENT:
            return number
        number = f"{Decimal(number):f}"
    return number.rstrip("0").removesuffix(".") if "." in number else number


def _exactly(fraction: str) -> int | str:
    """A whole number as an int, like those that are written so. Any other as text that no argument is likely to be."""
    number = _one_form(fraction)
    return int(number) if number.lstrip("-").isdigit() else f"\0{number}"


_EXACT = json.JSONDecoder(parse_float=_exactly)
_SORTED = json.JSONEncoder(sort_keys=True)


def digest(arguments_json: str) -> bytes:
    """Equal for arguments that differ only in key order, spacing or the form of their numbers."""
    with suppress(ValueError, RecursionError):
        arguments_json = _SORTED.encode(_EXACT.decode(arguments_json))
    return sha256(arguments_json.encode()).digest()


def key_value(value: object) -> str:
    """One part of a key, from a value whose numbers were read as text. Raises ValueError with what is wrong with it.

    A model that rewords a call respells its ids too, and a needless approval is the smaller harm.
    """
    if isinstance(value, list):
        value = sorted(value, key=partial(orjson.dumps, option=orjson.OPT_SORT_KEYS))
    text = value.strip() if isinstance(value, str) else orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()
    if value is None or text in ("", "[]", "{}"):
        raise ValueError("is missing or empty")
    if len(text.encode()) > MAX_KEY_BYTES:
        raise ValueError(f"is over the limit of {MAX_KEY_BYTES} bytes")
    text = text.casefold()
    if uuid := _UUID.fullmatch(text):
        text = "".join(uuid.groups())
    if padded := _PADDED_NUMBER.fullmatch(text):
        text = padded[1]
    return _one_form(text) if _NUMBER.fullmatch(text) else text
