"""Carries a number's digits through the SDK, which can write a fraction only as a float.

Such a number crosses it as a marked string, and each transport takes the marks off the text that it sends.
"""

import re
import secrets
from typing import Any

from turnwire_server import schemas

MARK = f"number-{secrets.token_hex(16)}:"
"""Random, and never sent, so that no string in the arguments can pass for a number."""
_MARKED = re.compile(f'"{MARK}([^"]+)"')
_MARKING = schemas.decoder(parse_float=lambda text: float(text) if repr(float(text)) == text else MARK + text)


def marked(arguments_json: str) -> Any:
    """Raises ValueError for text that is not valid JSON."""
    schemas.parse(arguments_json)
    return _MARKING.decode(arguments_json)


def unmarked(message_json: str) -> str:
    return _MARKED.sub(r"\1", message_json)
