"""Mends the arguments or the answer that a model wrote, where the schema leaves one reading.

A value of a type that the schema allows in its place is never changed. Of the others, a string that holds JSON of an
allowed type is decoded, and a null for an optional property is left out. A property that had to be renamed for the
provider gets its name back.
"""

import json
import re
from functools import lru_cache
from typing import Any

import orjson

from turnwire_server import schemas
from turnwire_server.schemas.dialects import adapted, plain_name
from turnwire_server.schemas.openapi import as_json_schema
from turnwire_server.schemas.ways import SchemaWalk, Way

_TYPE_OF_TEXT = {
    "object": re.compile(r"\s*\{.*", re.DOTALL),
    "array": re.compile(r"\s*\[.*", re.DOTALL),
    "boolean": re.compile("true|false"),
    "null": re.compile("null"),
    "integer": re.compile("-?(0|[1-9][0-9]*)"),
    # In much of the world, 1.500 is fifteen hundred.
    "number": re.compile(r"-?(?![1-9][0-9]{0,2}\.[0-9]{3}$)(0|[1-9][0-9]*)(\.[0-9]+)?"),
}
_MAX_CHARACTERS = 1 << 20
_BASE_STEPS = 10_000
_MAX_STEPS = 200_000
"""A walk gets the first, and a step for each character up to this, so that many short calls cost little together."""


def mended(schema_json: str, text: str, *, keeps_nulls: bool = False) -> str:
    """The very same text if nothing can be mended, or if it is not valid JSON. Numbers keep their digits.

    `keeps_nulls` is for a reader that takes what its schema does not allow, and may mean something by a null.
    """
    if len(text) > _MAX_CHARACTERS:
        return text
    try:
        schemas.parse(text)
        mender = _Mender(schema_json, keeps_nulls, min(_BASE_STEPS + len(text), _MAX_STEPS))
        value = mender.mend(schemas.VERBATIM.decode(text), mender.schema.of_root())
        return orjson.dumps(value).decode() if mender.changed else text
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return text


@lru_cache(maxsize=2048)
def has_renamed_properties(schema_json: str) -> bool:
    return bool(schema_json) and adapted(schema_json, "anthropic") != adapted(schema_json, "standard")


class _Mender:
    """Walks a value beside all the ways in which its schema could describe it."""

    def __init__(self, schema_json: str, keeps_nulls: bool, max_steps: int) -> None:
        self.schema = SchemaWalk(json.loads(as_json_schema(schema_json or "{}")), max_steps)
        self.changed = False
        self._keeps_nulls = keeps_nulls

    def mend(self, value: Any, ways: list[Way]) -> Any:
        if isinstance(value, str) and not self.schema.allowing(ways, "string"):
            value = self._decoded(value, ways)
        if isinstance(value, list) and (ways := self.schema.allowing(ways, "array")):
            return [self.mend(item, self.schema.of_item(ways, index)) for index, item in enumerate(value)]
        if isinstance(value, dict) and (ways := self.schema.allowing(ways, "object")):
            return self._mend_members(self._with_own_names(value, ways), ways)
        return value

    def _decoded(self, text: str, ways: list[Way]) -> Any:
        if not any(form.fullmatch(text) and self.schema.allowing(ways, name) for name, form in _TYPE_OF_TEXT.items()):
            return text
        try:
            schemas.parse(text)
        except ValueError:
            return text
        self.changed = True
        return schemas.VERBATIM.decode(text)

    def _with_own_names(self, members: dict[str, Any], ways: list[Way]) -> dict[str, Any]:
        declared = self.schema.property_names(ways)
        if not (others := members.keys() - declared):
            return members
        originals = {plain: name for name in declared - members.keys() if (plain := plain_name(name)) in others}
        self.changed |= bool(originals)
        return {originals.get(name, name): value for name, value in members.items()}

    def _mend_members(self, members: dict[str, Any], ways: list[Way]) -> dict[str, Any]:
        ways = [way for way in ways if all(part.may_describe(members) for part in way)] or ways
        result = {}
        for name, value in members.items():
            own_ways = self.schema.of_member(ways, name)
            if value is None and any(_is_optional(name, way) for way in ways) and self._null_means_absent(own_ways):
                self.changed = True
            else:
                result[name] = self.mend(value, own_ways)
        return result

    def _null_means_absent(self, ways: list[Way]) -> bool:
        return not (self._keeps_nulls or self.schema.allowing(ways, "null"))


def _is_optional(name: str, way: Way) -> bool:
    return any(name in part.properties for part in way) and not any(name in part.required for part in way)
