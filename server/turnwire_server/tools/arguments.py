"""Mends the arguments that a model wrote, where the tool's schema leaves one reading of them.

A value of a type that the schema allows in its place is never changed. Of the others, a string that holds JSON of an
allowed type is decoded, and a null for an optional property is left out. A property that had to be renamed for the
provider gets its name back.
"""

import json
import re
from functools import lru_cache
from typing import Any

import orjson

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.models.interface import MAX_REPLY_BYTES
from turnwire_server.schemas.dialects import adapted, plain_name
from turnwire_server.schemas.openapi import as_json_schema
from turnwire_server.schemas.ways import Way, Ways
from turnwire_server.session.record_pb2 import BoundTool

_TYPE_OF_TEXT = {
    "object": re.compile(r"\s*\{.*", re.DOTALL),
    "array": re.compile(r"\s*\[.*", re.DOTALL),
    "boolean": re.compile("true|false"),
    "null": re.compile("null"),
    "integer": re.compile("-?(0|[1-9][0-9]*)"),
    # In much of the world, 1.500 is fifteen hundred.
    "number": re.compile(r"-?(?![1-9][0-9]{0,2}\.[0-9]{3}$)(0|[1-9][0-9]*)(\.[0-9]+)?"),
}
_NO_VALUES: list[Any] = [None, False, "", [], {}]
"""And 0, which equals False."""


def mended(tool: BoundTool, arguments_json: str) -> str:
    """The very same text if nothing can be mended, or if it is not valid JSON. Numbers keep their digits."""
    if len(arguments_json) > MAX_REPLY_BYTES:
        return arguments_json
    try:
        schemas.parse(arguments_json)
        mender = _Mender(tool)
        arguments = mender.mend(schemas.VERBATIM.decode(arguments_json), mender.schema.of_arguments())
        return orjson.dumps(arguments).decode() if mender.changed else arguments_json
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return arguments_json


@lru_cache(maxsize=2048)
def has_renamed_properties(schema_json: str) -> bool:
    return bool(schema_json) and adapted(schema_json, "anthropic") != adapted(schema_json, "standard")


class _Mender:
    """Walks a value beside all the ways in which its schema could describe it."""

    def __init__(self, tool: BoundTool) -> None:
        self.schema = Ways(json.loads(as_json_schema(tool.definition.input_schema_json or "{}")))
        self.changed = False
        self._is_lenient = tool.definition.lenient
        self._only_reads = tool.only_reads or tool.definition.tier == pb.TIER_READ_ONLY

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
        """A null may also mean "none", which a lenient tool can take, and which a default such as a fee would undo."""
        if self._is_lenient or self.schema.allowing(ways, "null"):
            return False
        return self._only_reads or all(part.default in _NO_VALUES for way in ways for part in way)


def _is_optional(name: str, way: Way) -> bool:
    return any(name in part.properties for part in way) and not any(name in part.required for part in way)
