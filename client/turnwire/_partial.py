"""Reads a structured answer that is still being written. On every provider's API it streams as the reply's text."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, RootModel, TypeAdapter
from pydantic_core import from_json

from turnwire._numbers import fits_float

_START = re.compile(r"(?:\A|```(?:json)?)\s*(?=[\[{])", re.IGNORECASE)
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*+"?|[-\d][-+.\deE]*')
_OPEN_NUMBER = re.compile(r'"?[-\d][-+.\deE]*|"')
"""Money is often written as a string."""
_FRACTION = re.compile(r"-?\d+\.\d+")
_MISSING: Any = object()


def read_partial(reply: str, model: type[Any] | None) -> Any:
    """What the reply has of its answer, as the model or else as plain data. None if it has nothing yet."""
    if not (start := _START.search(reply)):
        return None
    text = _with_whole_numbers(reply[start.end() :], exact=model is not None)
    try:
        begun = from_json(text, allow_partial="trailing-strings")
        finished = from_json(text, allow_partial=True)
    except ValueError:
        return None
    value = _build(model, begun, finished) if model and begun else begun
    return value if begun and value is not _MISSING else None


def _with_whole_numbers(text: str, exact: bool) -> str:
    """Drops a number that may have more digits to come. If `exact`, quotes a fraction that a float would round."""

    def rewrite(found: re.Match[str]) -> str:
        token = found[0]
        if found.end() == len(text) and _OPEN_NUMBER.fullmatch(token):
            return ""
        return f'"{token}"' if exact and _FRACTION.fullmatch(token) and not fits_float(Decimal(token)) else token

    return _STRING_OR_NUMBER.sub(rewrite, text)


def _build(kind: Any, begun: Any, finished: Any) -> Any:
    """A value of this type, or _MISSING. `begun` has the string that is being written, and `finished` does not."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        return _build(arguments[0], begun, finished)
    if origin in (Union, UnionType):
        # The value's own type comes first, so that 1.0 in `int | float` stays a float.
        choices = (_build(each, begun, finished) for each in sorted(arguments, key=lambda k: k is not type(begun)))
        return max((each for each in choices if each is not _MISSING), key=_fields_filled, default=_MISSING)
    if kind is Any or (kind is str and isinstance(begun, str)):
        return begun
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return _build_model(kind, begun, finished)
    if origin in (list, Sequence) and arguments and isinstance(begun, list):
        items = (_build(arguments[0], *pair) for pair in zip(begun, [*finished, _MISSING], strict=False))
        return [item for item in items if item is not _MISSING]
    if origin in (dict, Mapping) and arguments[:1] == (str,) and isinstance(begun, dict):
        members = {key: _build(arguments[1], each, finished.get(key, _MISSING)) for key, each in begun.items()}
        return {key: each for key, each in members.items() if each is not _MISSING}
    if finished is not _MISSING:
        with suppress(Exception):  # Whatever a type makes of half an answer, the whole one is validated.
            return _adapter(kind).validate_python(finished)
    return _MISSING


def _build_model(model: type[BaseModel], begun: Any, finished: Any) -> Any:
    """Runs none of its validators, which were written for a whole answer."""
    if issubclass(model, RootModel):
        begun, finished = {"root": begun}, {"root": finished}
    if not isinstance(begun, dict):
        return _MISSING
    values = {}
    for name, field in model.model_fields.items():
        key = field.validation_alias if isinstance(field.validation_alias, str) else name
        value = _build(field.annotation, begun[key], finished.get(key, _MISSING)) if key in begun else _MISSING
        if value is not _MISSING:
            values[name] = value
    with suppress(Exception):  # Its `model_post_init` may need a field that is still to come.
        # A default would pass for what the model said.
        return model.model_construct(_fields_set=set(values), **dict.fromkeys(model.model_fields) | values)
    return _MISSING


def _fields_filled(value: object) -> int:
    return len(value.model_fields_set) if isinstance(value, BaseModel) else 0


@lru_cache(maxsize=1024)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
