"""Where the members of a JSON object stand in its text, so that a model's bytes need never be written anew."""

import json
import re
from collections.abc import Iterator

_SPACE = re.compile(r"[ \t\r\n]*")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_decode = json.JSONDecoder(parse_int=len, parse_constant=_refuse_constant).raw_decode


def members(text: str, start: int = 0) -> tuple[dict[str, slice], int]:
    """The place of each value of the object at `start`, and the object's end. Raises ValueError if it is broken."""
    try:
        value, end = _decode(text, _skip(text, start))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("it is not an object")
    places = list(_places(text, _skip(text, start))) if value else []
    if len(places) != len(value):
        raise ValueError("a key is repeated")
    return dict(places), end


def _places(text: str, position: int) -> Iterator[tuple[str, slice]]:
    while text[position] != "}":
        key, position = _decode(text, _skip(text, position + 1))
        start = _skip(text, _skip(text, position) + 1)
        _, end = _decode(text, start)
        yield key, slice(start, end)
        position = _skip(text, end)


def _skip(text: str, position: int) -> int:
    return space.end() if (space := _SPACE.match(text, position)) else position
