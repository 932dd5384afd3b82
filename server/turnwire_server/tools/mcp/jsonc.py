"""JSON with comments and trailing commas, as editors allow it, and the line of each key."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnwire_server.util.errors import ConfigError
from turnwire_server.util.settings import read_text

_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)\*/")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")
_TOKEN = re.compile(rf"{_STRING}(?=(\s*:)?)|[{{}}\n]")

Keys = tuple[str, ...]
"""The way from the top of a document to a value."""


@dataclass(frozen=True)
class Document:
    """A parsed file."""

    value: Any
    lines: dict[Keys, list[int]]
    """Each line on which a key stands. There are several if it is repeated, or is in the objects of a list."""

    def get(self, *keys: str) -> Any:
        """None if there is no such value."""
        value = self.value
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value


def read(path: Path) -> Document:
    text = _blank_out(_TRAILING_COMMA, _blank_out(_COMMENT, read_text(path)))
    if not text.strip():
        raise ConfigError(f"{path}: the file is empty")
    try:
        return Document(json.loads(text), _lines_of_keys(text))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}: line {error.lineno}: this is not valid JSON: {error.msg}") from None


def _blank_out(pattern: re.Pattern[str], text: str) -> str:
    """Spaces in place of each match that is not a string, so that lines keep their numbers."""
    return pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)


def _lines_of_keys(text: str) -> dict[Keys, list[int]]:
    lines: dict[Keys, list[int]] = {}
    keys: list[str] = []
    line = 1
    for token in _TOKEN.finditer(text):
        if token[0] == "\n":
            line += 1
        elif token[0] == "{":
            keys.append("")
        elif token[0] == "}":
            keys.pop()
        elif token[2]:
            keys[-1] = json.loads(token[1])
            lines.setdefault(tuple(keys), []).append(line)
    return lines
