"""Rewrites a JSON Schema into the form that a provider takes. Calls are still checked against the original."""

import json
import re
from functools import lru_cache
from hashlib import sha256
from typing import Any, Literal
from urllib.parse import unquote

from turnwire_server.schemas.cost import Schema
from turnwire_server.schemas.json_pointers import at_pointer, below
from turnwire_server.schemas.openapi import as_json_schema, make_bounds_numeric

Dialect = Literal["standard", "anthropic", "basic"]
"""Draft 2020-12 with `items` on every array; that with plain property names; and that with only common keywords."""

_ILLEGAL_IN_NAME = re.compile(r"[^a-zA-Z0-9_.-]")
_MAX_NAME_LENGTH = 64
_HOLD_ONE = frozenset(("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"))
_HOLD_A_LIST = frozenset(("allOf", "anyOf", "oneOf", "prefixItems"))
_HOLD_A_TABLE = frozenset(("properties", "patternProperties", "dependentSchemas", "$defs"))
_BASIC_KEYWORDS = frozenset(
    ("type", "title", "description", "default", "enum", "properties", "required", "additionalProperties", "items")
) | {"anyOf", "minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}
_MAX_INLINED_REFERENCES = 200
_MAX_NESTED_REFERENCES = 6
_MAX_INLINED_BYTES = 256 << 10


def plain_name(name: str) -> str:
    """A property name that every provider takes. It depends on no other name, so it can be mapped back."""
    legal = _ILLEGAL_IN_NAME.sub("_", name)
    if legal == name and 0 < len(name) <= _MAX_NAME_LENGTH:
        return name
    return f"{legal[: _MAX_NAME_LENGTH - 5]}_{sha256(name.encode()).hexdigest()[:4]}"


@lru_cache(maxsize=2048)
def adapted(schema_json: str, dialect: Dialect) -> str:
    """The very same text, if the dialect has nothing to change in it."""
    schema_json = as_json_schema(schema_json)
    original = json.loads(schema_json)
    schema = _Modernizer(rename=dialect != "standard").rewrite(original)
    if dialect == "basic":
        schema = _Simplifier(schema).simplify(schema, ("#",))
    return schema_json if schema == original else json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def resolve(root: Any, reference: str) -> Any:
    """What a reference within the schema points to, or None."""
    return at_pointer(root, reference[1:]) if reference == "#" or reference.startswith("#/") else None


class _Modernizer:
    """Brings one schema up to draft 2020-12. References follow whatever is moved or renamed."""

    def __init__(self, rename: bool) -> None:
        self._rename = rename
        self._new_places: dict[int, str] = {}
        """By the id of a part of the original."""
        self._referring: list[Schema] = []

    def rewrite(self, original: Schema) -> Any:
        schema = self._visit(original, "#")
        for part in self._referring:
            place = self._new_places.get(id(resolve(original, part["$ref"])))
            if place is not None and unquote(place) != unquote(part["$ref"]):
                part["$ref"] = place
        return schema

    def _visit(self, original: Any, place: str) -> Any:
        if not isinstance(original, dict):
            return original
        self._new_places[id(original)] = place
        schema = _with_current_keywords(original)
        if self._rename:
            _rename_properties(schema)
        for keyword, value in schema.items():
            inner = f"{place}/{keyword}"
            if keyword in _HOLD_ONE:
                schema[keyword] = self._visit(value, inner)
            elif keyword in _HOLD_A_LIST and isinstance(value, list):
                schema[keyword] = [self._visit(each, below(inner, index)) for index, each in enumerate(value)]
            elif keyword in _HOLD_A_TABLE and isinstance(value, dict):
                schema[keyword] = {name: self._visit(each, below(inner, name)) for name, each in value.items()}
        if isinstance(schema.get("$ref"), str):
            self._referring.append(schema)
        return schema


def _with_current_keywords(original: Schema) -> Schema:
    """A shallow copy, with what drafts 4 to 7 said put as draft 2020-12 says it."""
    schema = {keyword: value for keyword, value in original.items() if keyword not in ("$schema", "id")}
    if str(schema.get("$id")).startswith("#"):
        del schema["$id"]
    if isinstance(schema.get("definitions"), dict):
        schema["$defs"] = schema.pop("definitions") | schema.get("$defs", {})
    make_bounds_numeric(schema)
    if isinstance(schema.get("dependencies"), dict):
        for name, needs in schema.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            schema[keyword] = schema.get(keyword, {}) | {name: needs}
    further_items = schema.pop("additionalItems", {})
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = further_items
    types = schema.get("type")
    is_array = types == "array" or (isinstance(types, list) and "array" in types)
    if is_array and not isinstance(schema.get("items"), dict):
        if schema.get("items") is False:
            schema.setdefault("maxItems", len(schema.get("prefixItems", ())))
        schema["items"] = {}
    return schema


def _rename_properties(schema: Schema) -> None:
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {plain_name(name): shape for name, shape in schema["properties"].items()}
    if isinstance(schema.get("required"), list):
        schema["required"] = [plain_name(name) for name in schema["required"]]


class _Simplifier:
    """Keeps only the keywords that every server knows, with references written out. The result allows more."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._references_left = _MAX_INLINED_REFERENCES
        self._bytes_left = _MAX_INLINED_BYTES

    def simplify(self, schema: Any, inside: tuple[str, ...]) -> Schema:
        """`inside` has the references that led here, so that a cycle ends."""
        if not isinstance(schema, dict):
            return {}
        simple = {keyword: value for keyword, value in schema.items() if keyword in _BASIC_KEYWORDS}
        if "const" in schema:
            simple["enum"] = [schema["const"]]
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            simple["anyOf"] = [self.simplify(each, inside) for each in branches]
        if "properties" in schema:
            simple["properties"] = {name: self.simplify(each, inside) for name, each in schema["properties"].items()}
        if "items" in schema:
            simple["items"] = {} if "prefixItems" in schema else self.simplify(schema["items"], inside)
        if "patternProperties" in schema:
            simple.pop("additionalProperties", None)
        elif isinstance(schema.get("additionalProperties"), dict):
            simple["additionalProperties"] = self.simplify(schema["additionalProperties"], inside)
        also_required = [self.simplify(each, inside) for each in schema.get("allOf", ())]
        for part in (self._inlined(schema.get("$ref"), inside), *also_required):
            properties = part.get("properties", {}) | simple.get("properties", {})
            simple = part | simple | ({"properties": properties} if properties else {})
        return simple

    def _inlined(self, reference: Any, inside: tuple[str, ...]) -> Schema:
        if not isinstance(reference, str) or reference in inside or len(inside) > _MAX_NESTED_REFERENCES:
            return {}
        if self._references_left <= 0 or self._bytes_left <= 0:
            return {}
        target = resolve(self._root, reference)
        self._references_left -= 1
        self._bytes_left -= len(json.dumps(target))
        return self.simplify(target, (*inside, reference))
