"""JSON pointers as they stand in the fragment of a schema's `$ref`, such as /$defs/Page%3COrder%3E."""

from typing import Any
from urllib.parse import quote, unquote


def at_pointer(document: Any, pointer: str) -> Any:
    """What the pointer points to, or None."""
    for escaped in unquote(pointer).split("/")[1:]:
        step = escaped.replace("~1", "/").replace("~0", "~")
        if isinstance(document, list) and step.isdecimal() and int(step) < len(document):
            document = document[int(step)]
        else:
            document = document.get(step) if isinstance(document, dict) else None
    return document


def below(pointer: str, *steps: str | int) -> str:
    """The pointer with these keys and indexes added to it."""
    escaped = (quote(str(step).replace("~", "~0").replace("/", "~1"), safe="$") for step in steps)
    return "/".join((pointer, *escaped))
