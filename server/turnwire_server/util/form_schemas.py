"""Reads the JSON Schema of an MCP server's form, for whatever shows it to a person."""

import json
from typing import Any, NamedTuple


class FormField(NamedTuple):
    """One thing that a form asks."""

    name: str
    type: str
    format: str
    about: str
    """Empty if it would only repeat the name."""
    choices: dict[str, str]
    """Each value that it allows, with its title if it has one."""
    default: Any
    is_required: bool
    """It has no default, and cannot be left out."""


def form_fields(schema_json: str) -> list[FormField]:
    schema = json.loads(schema_json or "{}")
    required = schema.get("required", ())
    return [_field(name, _object(each), name in required) for name, each in _object(schema.get("properties")).items()]


def _field(name: str, schema: dict[str, Any], is_listed_as_required: bool) -> FormField:
    about = str(schema.get("description") or schema.get("title") or "")
    item = _object(schema.get("items", schema))
    titled = (each for each in map(_object, item.get("oneOf") or item.get("anyOf") or ()) if "const" in each)
    choices = {str(each): "" for each in item.get("enum", ())}
    return FormField(
        name,
        str(schema.get("type", "")),
        str(schema.get("format", "")),
        "" if about.lower() == name.lower().replace("_", " ") else about,
        choices | {str(each["const"]): str(each.get("title") or "") for each in titled},
        schema.get("default"),
        is_listed_as_required and schema.get("default") is None,
    )


def _object(schema: object) -> dict[str, Any]:
    """A schema may also be `true`."""
    return schema if isinstance(schema, dict) else {}
