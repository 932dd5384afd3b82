"""Puts what a schema says in the words of OpenAPI 3.0 as JSON Schema says it."""

import json

from turnwire_server.schemas.cost import Schema, subschemas
from turnwire_server.schemas.json_pointers import at_pointer

_NOT_RULES = frozenset(("title", "description", "default", "$schema", "$id", "id", "$anchor", "$defs", "definitions"))
"""These stay where they are when a schema's rules become one branch of a union with null."""


def as_json_schema(schema_json: str) -> str:
    """The very same text, if it has no `nullable: true` and no boolean `exclusiveMinimum` or `exclusiveMaximum`."""
    if '"nullable"' not in schema_json and '"exclusiveM' not in schema_json:
        return schema_json
    root = json.loads(schema_json)
    parts = list(subschemas(root))
    nullable = [part for part in parts if part.get("nullable") is True]
    for part in parts:
        if isinstance(part.get("$ref"), str):
            part["$ref"] = _following_moves(root, part["$ref"])
        if "draft-04" not in str(root.get("$schema")):  # That draft knows only the boolean form.
            make_bounds_numeric(part)
    for part in nullable:
        del part["nullable"]
        rules = {keyword: part.pop(keyword) for keyword in list(part) if keyword not in _NOT_RULES}
        part["anyOf"] = [rules, {"type": "null"}]
    if root == json.loads(schema_json):
        return schema_json
    return json.dumps(root, ensure_ascii=False, separators=(",", ":"))


def make_bounds_numeric(schema: Schema) -> None:
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def _following_moves(root: Schema, reference: str) -> str:
    """The reference as it must read once the rules of each nullable schema on its way are in a union."""
    start, *steps = reference.split("/")
    if start != "#":
        return reference
    part = root
    for step in steps:
        is_moved = isinstance(part, dict) and part.get("nullable") is True and step not in _NOT_RULES
        start += f"/anyOf/0/{step}" if is_moved else f"/{step}"
        part = at_pointer(part, f"/{step}")
    return start
