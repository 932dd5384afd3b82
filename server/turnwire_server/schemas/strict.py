"""Rewrites an output schema into the part of JSON Schema that a provider can enforce while its model writes.

Bounds and patterns are left out: the prompt states them, and the answer is checked against the original. A schema is
given up on where enforcing it would keep the model from an answer that the original allows it to mean.
"""

import json
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from turnwire_server.schemas.cost import Schema

Enforcer = Literal["openai", "anthropic"]
"""OpenAI's form, which other servers take too, has no optional properties. Anthropic's has no recursion."""


class _Limits(NamedTuple):
    """The most of each that one schema may have."""

    properties: int = 5000
    optional_properties: float = float("inf")
    unions: float = float("inf")
    enum_values: int = 1000


_LIMITS: dict[Enforcer, _Limits] = {"openai": _Limits(), "anthropic": _Limits(optional_properties=24, unions=16)}
_MAX_DEPTH = 10
_DEFINITIONS = "#/$defs/"
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_SHAPED_ELSEWHERE = frozenset(
    ("allOf", "prefixItems", "patternProperties", "unevaluatedProperties", "dependentSchemas", "if", "$dynamicRef")
)
_TYPES_OF_VALUES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class _NotEnforceable(Exception):
    """The schema says something that the strict form cannot."""


@lru_cache(maxsize=256)
def strict_form(schema_json: str, enforcer: Enforcer) -> str | None:
    """For a schema of draft 2020-12 whose root is an object. None if it has no such form."""
    try:
        strict = _StrictRewriter(json.loads(schema_json), enforcer).rewrite()
    except (_NotEnforceable, RecursionError):
        return None
    return json.dumps(strict, ensure_ascii=False, separators=(",", ":"))


class _StrictRewriter:
    """Rewrites one schema, with the definitions that it uses, and counts what providers limit."""

    def __init__(self, root: Schema, enforcer: Enforcer) -> None:
        self._root = root
        self._enforcer = enforcer
        self._definitions: dict[str, Schema | None] = {}
        """None while a definition is being rewritten, which shows recursion."""
        self._taking_null: set[str] = set()
        """The references whose definitions allow null."""
        self._left = _LIMITS[enforcer]._asdict()

    def rewrite(self) -> Schema:
        strict = self._part(self._root, depth=0)
        _require(strict.get("type") == "object")
        return strict | ({"$defs": self._definitions} if self._definitions else {})

    def _part(self, schema: Any, depth: int) -> Schema:
        _require(isinstance(schema, dict) and not schema.keys() & _SHAPED_ELSEWHERE)
        ways = schema.keys() & {"$ref", "anyOf", "oneOf", "properties", "items"}
        _require(len(ways) <= 1)
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        described = {"description": schema["description"]} if "description" in schema else {}
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            self._count("unions", 1)
            return described | {"anyOf": [self._part(branch, depth) for branch in branches]}
        if "enum" in schema or "const" in schema:
            return described | self._choice([schema["const"]] if "const" in schema else schema["enum"])
        types = schema.get("type")
        _require(types)
        if isinstance(types, list):
            self._count("unions", 1)
            bare = {keyword: value for keyword, value in schema.items() if keyword != "description"}
            return described | {"anyOf": [self._part(bare | {"type": each}, depth) for each in types]}
        return described | {"type": types} | self._of_type(schema, depth)

    def _of_type(self, schema: Schema, depth: int) -> Schema:
        match schema["type"]:
            case "object":
                return self._object(schema, depth + 1)
            case "array":
                return {"items": self._part(schema.get("items"), depth)}
            case "string" if schema.get("format") in _FORMATS:
                return {"format": schema["format"]}
        return {}

    def _object(self, schema: Schema, depth: int) -> Schema:
        given: Schema = schema.get("properties", {})
        required = schema.get("required", [])
        # An object that invites names of the model's choosing, as a dictionary does, would be left empty.
        _require(schema.get("additionalProperties", not given) is False)
        _require(depth <= _MAX_DEPTH and given.keys() >= set(required))
        properties = {name: self._part(shape, depth) for name, shape in given.items()}
        optional = [name for name in given if name not in required]
        self._count("properties", len(given))
        self._count("optional_properties", len(optional))
        if self._enforcer == "openai":
            properties |= {name: self._without_absence(given[name], properties[name]) for name in optional}
            required = list(given)
        return {"properties": properties, "required": required, "additionalProperties": False}

    def _without_absence(self, given: Schema, strict: Schema) -> Schema:
        """An optional property must be written, as its default or as a null, which is then read as its absence."""
        if given.get("default") is not None:
            return strict
        if not self._takes_null(strict):
            return {"anyOf": [strict, {"type": "null"}]}
        _require("default" in given)  # Otherwise null and absence may differ, as in a patch.
        return strict

    def _takes_null(self, strict: Schema) -> bool:
        if "$ref" in strict:
            return strict["$ref"] in self._taking_null
        return strict.get("type") == "null" or any(map(self._takes_null, strict.get("anyOf", ())))

    def _choice(self, values: list[Any]) -> Schema:
        """OpenAI wants a type beside every list of values."""
        _require(values and all(type(value) in _TYPES_OF_VALUES for value in values))
        self._count("enum_values", len(values))
        by_type: dict[str, list[Any]] = {}
        for value in values:
            by_type.setdefault(_TYPES_OF_VALUES[type(value)], []).append(value)
        branches = [{"type": name} | ({} if name == "null" else {"enum": each}) for name, each in by_type.items()]
        self._count("unions", len(branches) > 1)
        return {"anyOf": branches} if len(branches) > 1 else branches[0]

    def _reference(self, reference: str) -> Schema:
        name = reference.removeprefix(_DEFINITIONS)
        _require(reference == "#" or (reference.startswith(_DEFINITIONS) and name in self._root.get("$defs", ())))
        if reference != "#" and name not in self._definitions:
            self._definitions[name] = None
            self._definitions[name] = strict = self._part(self._root["$defs"][name], depth=0)
            if self._takes_null(strict):
                self._taking_null.add(reference)
        _require(self._enforcer == "openai" or self._definitions.get(name))
        return {"$ref": reference}

    def _count(self, what: str, number: int) -> None:
        self._left[what] -= number
        _require(self._left[what] >= 0)


def _require(condition: object) -> None:
    if not condition:
        raise _NotEnforceable
