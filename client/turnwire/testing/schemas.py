"""What providers refuse inside a tool's schema."""

import re
from collections.abc import Iterator
from typing import Any

_PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def problems_with(schema: dict[str, Any], *, for_anthropic: bool) -> Iterator[str]:
    for part in _parts(schema):
        exclusive = (part.get("exclusiveMinimum"), part.get("exclusiveMaximum"))
        if isinstance(part.get("items"), list) or any(isinstance(bound, bool) for bound in exclusive):
            yield "JSON schema is invalid. It must match JSON Schema draft 2020-12."
        if for_anthropic and not all(map(_PROPERTY_NAME.fullmatch, part.get("properties", ()))):
            yield f"Property keys should match pattern '^{_PROPERTY_NAME.pattern}$'"
        if not for_anthropic and part.get("type") in ("array", ["array", "null"]) and "items" not in part:
            yield "array schema missing items."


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
