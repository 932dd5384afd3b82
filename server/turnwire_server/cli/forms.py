"""An MCP server's form, filled in with a line for each field. The server converts and judges the values."""

import json
from typing import Any

from turnwire_server.cli.terminal import one_line


class Form:
    """The fields that are left to ask, and the values so far."""

    def __init__(self, schema_json: str) -> None:
        schema = json.loads(schema_json or "{}")
        self._fields = {name: _object(field) for name, field in _object(schema.get("properties")).items()}
        self._required = schema.get("required", ())
        self.left = list(self._fields)
        self.values: dict[str, object] = {}

    def describe(self, name: str) -> str:
        field = self._fields[name]
        kind = "y/n" if field.get("type") == "boolean" else field.get("format") or field.get("type")
        hints = ["/".join(_choices(field)) or kind, "with commas" if kind == "array" else ""]
        if field.get("default") is not None:
            hints.append(f"default {json.dumps(field['default'], ensure_ascii=False)}")
        elif name not in self._required:
            hints.append("optional")
        about = str(field.get("description") or field.get("title") or name)
        said = "" if about.lower() == name.lower().replace("_", " ") else f": {about}"
        return one_line(f"{name} ({', '.join(map(str, filter(None, hints)))}){said}", 1000)

    def fill(self, text: str) -> None:
        """Gives the next field its value. No text leaves it out, if the form allows that."""
        field = self._fields[name := self.left[0]]
        if field.get("type") == "array" and text:
            self.values[name] = [each.strip() for each in text.split(",")]
        elif text:
            self.values[name] = text
        elif name in self._required and field.get("default") is None:
            return
        del self.left[0]


def _choices(field: dict[str, Any]) -> list[str]:
    one = _object(field.get("items", field))
    titled = (each for each in map(_object, one.get("oneOf") or one.get("anyOf") or ()) if "const" in each)
    return [*map(str, one.get("enum", ())), *(f"{each['const']} {_title(each)}".strip() for each in titled)]


def _title(choice: dict[str, Any]) -> str:
    return f"[{choice['title']}]" if choice.get("title") else ""


def _object(schema: object) -> dict[str, Any]:
    """A schema may also be `true`."""
    return schema if isinstance(schema, dict) else {}
