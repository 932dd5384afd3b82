"""An MCP server's form, filled in with a line for each field. The server converts and judges the values."""

import json

from turnwire_server.cli.terminal import one_line
from turnwire_server.util.form_schemas import form_fields


class Form:
    """The fields that are left to ask, and the values so far."""

    def __init__(self, schema_json: str) -> None:
        self._fields = {field.name: field for field in form_fields(schema_json)}
        self.left = list(self._fields)
        self.values: dict[str, object] = {}

    def describe(self, name: str) -> str:
        field = self._fields[name]
        kind = "y/n" if field.type == "boolean" else field.format or field.type
        choices = "/".join(f"{value} [{title}]" if title else value for value, title in field.choices.items())
        hints = [choices or kind, "with commas" if kind == "array" else ""]
        if field.default is not None:
            hints.append(f"default {json.dumps(field.default, ensure_ascii=False)}")
        elif not field.is_required:
            hints.append("optional")
        return one_line(f"{name} ({', '.join(filter(None, hints))}){field.about and f': {field.about}'}", 1000)

    def fill(self, text: str) -> None:
        """Gives the next field its value. No text leaves it out, if the form allows that."""
        field = self._fields[self.left[0]]
        if field.type == "array" and text:
            self.values[field.name] = [each.strip() for each in text.split(",")]
        elif text:
            self.values[field.name] = text
        elif field.is_required:
            return
        del self.left[0]
