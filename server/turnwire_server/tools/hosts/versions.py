"""Whether one version of a hosted tool can take the calls that were made for another."""

import json
from functools import lru_cache
from typing import Any

from turnwire import v1 as pb

_ANNOTATIONS = ("description", "title", "examples", "$comment")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LITERALS = ("const", "default", "enum", "dependentRequired")


def takes_calls_of(offered: pb.ToolDefinition, planned: pb.ToolDefinition, pinned: bool) -> bool:
    """Whether `offered` means the same by all that `planned` accepts. If `pinned`, only its wording may differ."""
    if offered.input_schema_json == planned.input_schema_json:
        return True
    return _takes(offered.input_schema_json, planned.input_schema_json, pinned)


def can_stand_in(new: pb.Toolset, old: pb.Toolset) -> bool:
    """Whether the runs of a private toolset are as safe with `new`: it has the same schemas, tiers and hooks."""

    def gates(toolset: pb.Toolset) -> object:
        tools = {tool.name: (tool.tier, tool.idempotent, tool.repeatable, tool.once_per) for tool in toolset.tools}
        return toolset.private, toolset.before_tool_hook, toolset.after_tool_hook, tools

    planned = {tool.name: tool for tool in old.tools}
    return gates(new) == gates(old) and all(takes_calls_of(tool, planned[tool.name], True) for tool in new.tools)


@lru_cache(maxsize=64)
def _takes(offered_json: str, planned_json: str, pinned: bool) -> bool:
    offered = _without_wording(json.loads(offered_json or "{}"))
    planned = _without_wording(json.loads(planned_json or "{}"))
    return bool(offered == planned) if pinned else _widens(offered, planned)


def _without_wording(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_wording(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    bare: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            bare[keyword] = {name: _without_wording(each) for name, each in value.items()}
        elif keyword == "required" and isinstance(value, list):
            bare[keyword] = sorted(map(repr, value))
        elif keyword not in _ANNOTATIONS:
            bare[keyword] = value if keyword in _LITERALS else _without_wording(value)
    return bare


def _widens(new: Any, old: Any) -> bool:
    """Whether `new` differs from `old` only by more optional properties, more choices, fewer limits or its defaults."""
    if not (isinstance(new, dict) and isinstance(old, dict)):
        return bool(new == old)
    return all(_keyword_widens(keyword, new.get(keyword), old.get(keyword)) for keyword in new.keys() | old.keys())


def _keyword_widens(keyword: str, new: Any, old: Any) -> bool:
    match keyword:
        case _ if new == old:
            return True
        case "default":
            return True
        case "properties" | "$defs" | "definitions" if isinstance(new, dict) and isinstance(old, dict | None):
            return all(name in new and _widens(new[name], each) for name, each in (old or {}).items())
        case "required" if isinstance(new, list | None) and isinstance(old, list):
            return set(new or ()) <= set(old)
        case "enum" if isinstance(new, list) and isinstance(old, list):
            return set(map(repr, old)) <= set(map(repr, new))
        case "anyOf" if isinstance(new, list) and isinstance(old, list):
            return len(old) <= len(new) and all(map(_widens, new, old))
        case "items":
            return _widens(new, old)
        case "maximum" | "maxLength" | "maxItems":
            return new is None or _in_order(old, new)
        case "minimum" | "minLength" | "minItems":
            return new is None or _in_order(new, old)
    return False


def _in_order(lower: object, upper: object) -> bool:
    return isinstance(lower, int | float) and isinstance(upper, int | float) and lower <= upper
