"""Turns the arguments that a model wrote into the ones that the tool's own schema describes.

A property that had to be renamed for the provider gets its name back. An object or a list that came as a string of
JSON is decoded, where the schema allows no string. This comes before validation, gates and approval.
"""

import json
import re
from functools import lru_cache
from typing import Any

import orjson

from turnwire_server import schemas
from turnwire_server.models.interface import MAX_REPLY_BYTES
from turnwire_server.schemas.dialects import Schema, adapted, plain_name, resolve

_MAY_HOLD_JSON = re.compile(r'(?<!\\)"(?: |\\[nrt]){0,16}[\[{]')
_ANYTHING: Schema = {}
_MAX_STEPS = 200_000
"""Values times the parts of the schema that may describe them. Past it, arguments stay as they were written."""


def restored(schema_json: str, arguments_json: str) -> str:
    """The very same text if nothing needs restoring, or if it is not valid JSON. Numbers keep their digits."""
    schema_json = schema_json or "{}"
    if len(arguments_json) > MAX_REPLY_BYTES:
        return arguments_json
    if not (_MAY_HOLD_JSON.search(arguments_json) or _has_renamed_properties(schema_json)):
        return arguments_json
    try:
        schemas.parse(arguments_json)
        restorer = _Restorer(json.loads(schema_json))
        whole = schemas.VERBATIM.decode(arguments_json)
        arguments = restorer.restore(restorer.decoded(whole, {"object"}), [restorer.root])
        return orjson.dumps(arguments).decode() if restorer.changed else arguments_json
    except (ValueError, TypeError, RecursionError):
        return arguments_json


@lru_cache(maxsize=2048)
def _has_renamed_properties(schema_json: str) -> bool:
    return adapted(schema_json, "anthropic") != adapted(schema_json, "standard")


class _Restorer:
    """Walks a value beside all the parts of a schema that could describe it."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.changed = False
        self._types: dict[int, set[str] | None] = {}
        self._steps = 0

    def restore(self, value: Any, shapes: list[Any]) -> Any:
        self._count(1 + len(shapes))
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            value = self.decoded(value, self._types_of_any(shapes) or set())
        if isinstance(value, list):
            parts = self._expanded(shapes)
            self._count(len(parts) * len(value))
            return [self.restore(item, _item_shapes(parts, index)) for index, item in enumerate(value)]
        if isinstance(value, dict):
            return self._restore_members(value, self._expanded(shapes))
        return value

    def decoded(self, value: Any, types: set[str]) -> Any:
        """What a string of JSON holds, if that is of one of the types and a string is not. Otherwise the value."""
        if not isinstance(value, str) or "string" in types:
            return value
        try:
            inner = schemas.parse(value)
        except ValueError:
            return value
        if not isinstance(inner, dict | list) or ("object" if isinstance(inner, dict) else "array") not in types:
            return value
        self.changed = True
        return schemas.VERBATIM.decode(value.strip())

    def _restore_members(self, members: dict[str, Any], parts: list[Schema]) -> dict[str, Any]:
        declared = {name for part in parts for name in part.get("properties", ())}
        self._count(len(declared) + len(parts) * len(members))
        originals = {} if members.keys() <= declared else {plain_name(name): name for name in declared - members.keys()}
        result = {}
        for written, value in members.items():
            name = written if written in declared else originals.get(written, written)
            self.changed |= name != written
            result[name] = self.restore(value, _member_shapes(parts, name))
        return result

    def _expanded(self, shapes: list[Any]) -> list[Schema]:
        """The shapes, and all that their unions and references lead to."""
        found: dict[int, Schema] = {}
        waiting = list(shapes)
        while waiting:
            self._count(1)
            if isinstance(shape := waiting.pop(), dict) and id(shape) not in found:
                found[id(shape)] = shape
                waiting += [*shape.get("anyOf", ()), *shape.get("oneOf", ()), *self._also_required(shape)]
        return list(found.values())

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ValueError("the arguments are too intricate to restore")

    def _also_required(self, shape: Schema) -> list[Any]:
        return [*shape.get("allOf", ()), *([resolve(self.root, shape["$ref"])] if "$ref" in shape else ())]

    def _types_of_any(self, shapes: list[Any]) -> set[str] | None:
        """The JSON types that at least one of the shapes allows. None stands for all."""
        union: set[str] = set()
        for shape in shapes:
            if (types := self._types_of(shape)) is None:
                return None
            union |= types
        return union

    def _types_of(self, shape: Any) -> set[str] | None:
        if not isinstance(shape, dict):
            return set() if shape is False else None
        if id(shape) not in self._types:
            self._types[id(shape)] = None  # Ends a cycle.
            limits = [self._types_of(each) for each in self._also_required(shape)]
            limits += [self._types_of_any(shape[keyword]) for keyword in ("anyOf", "oneOf") if keyword in shape]
            if own := shape.get("type"):
                limits.append({own} if isinstance(own, str) else set(own))
            known = [types for types in limits if types is not None]
            self._types[id(shape)] = set.intersection(*known) if known else None
        return self._types[id(shape)]


def _member_shapes(parts: list[Schema], name: str) -> list[Any]:
    declared = [part["properties"][name] for part in parts if name in part.get("properties", ())]
    if declared or any("patternProperties" in part for part in parts):
        return declared or [_ANYTHING]
    return [part["additionalProperties"] for part in parts if "additionalProperties" in part] or [_ANYTHING]


def _item_shapes(parts: list[Schema], index: int) -> list[Any]:
    shapes = []
    for part in parts:
        is_old_tuple = isinstance(part.get("items"), list)
        first = part["items"] if is_old_tuple else part.get("prefixItems", ())
        if index < len(first):
            shapes.append(first[index])
        elif (further := part.get("additionalItems" if is_old_tuple else "items")) is not None:
            shapes.append(further)
    return shapes or [_ANYTHING]
