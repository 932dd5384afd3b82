"""What providers refuse inside a tool's schema, and in one that they are to enforce."""

import re
from collections.abc import Iterator
from typing import Any

_PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_NOT_ENFORCED = {"oneOf", "not", "if", "patternProperties", "propertyNames", "prefixItems", "uniqueItems", "contains"}
_NOT_ENFORCED_BY_OPENAI = _NOT_ENFORCED | {"allOf", "dependentRequired", "minProperties", "maxProperties"}
_NOT_ENFORCED_BY_ANTHROPIC = _NOT_ENFORCED | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "maxItems"}


def problems_with(schema: dict[str, Any], *, for_anthropic: bool) -> Iterator[str]:
    for part in _parts(schema):
        exclusive = (part.get("exclusiveMinimum"), part.get("exclusiveMaximum"))
        if isinstance(part.get("items"), list) or any(isinstance(bound, bool) for bound in exclusive):
            yield "JSON schema is invalid. It must match JSON Schema draft 2020-12."
        if for_anthropic and not all(map(_PROPERTY_NAME.fullmatch, part.get("properties", ()))):
            yield f"Property keys should match pattern '^{_PROPERTY_NAME.pattern}$'"
        if not for_anthropic and part.get("type") in ("array", ["array", "null"]) and "items" not in part:
            yield "array schema missing items."


def problems_with_enforced(schema: dict[str, Any], *, for_anthropic: bool) -> Iterator[str]:
    parts = list(_parts(schema))
    optional = 0
    for part in parts:
        unsupported = part.keys() & (_NOT_ENFORCED_BY_ANTHROPIC if for_anthropic else _NOT_ENFORCED_BY_OPENAI)
        yield from (f"Invalid output schema: '{keyword}' is not permitted." for keyword in sorted(unsupported))
        if not part.keys() & {"type", "anyOf", "$ref"}:
            yield "Invalid output schema: schema must have a 'type' key."
        if "$ref" in part and len(part) > 1 and not for_anthropic:
            yield "Invalid output schema: $ref cannot have keywords beside it."
        if part.get("type") == "object" and part.get("additionalProperties") is not False:
            yield "Invalid output schema: 'additionalProperties' is required to be supplied and to be false."
        optional += len(part.get("properties", {}).keys() - part.get("required", ()))
    if optional > (24 if for_anthropic else 0):
        yield f"Invalid output schema: too many properties ({optional}) are not in 'required'."
    if for_anthropic and sum("anyOf" in part or isinstance(part.get("type"), list) for part in parts) > 16:
        yield "Invalid output schema: too many parameters with union types."
    if for_anthropic and _is_recursive(schema, schema, ("#",)):
        yield "Invalid output schema: circular reference detected."


def _is_recursive(root: dict[str, Any], schema: dict[str, Any], inside: tuple[str, ...]) -> bool:
    references = {part["$ref"] for part in _parts(schema | {"$defs": {}}) if "$ref" in part}
    return any(
        each in inside or _is_recursive(root, root["$defs"][each.removeprefix("#/$defs/")], (*inside, each))
        for each in references
    )


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _parts(schema.get(keyword))
        for keyword in ("properties", "$defs", "definitions"):
            yield from _parts(list(schema.get(keyword, {}).values()))
