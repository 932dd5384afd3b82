"""Keeps a message whose text is not valid Unicode, as when a server in JavaScript cuts a result inside an emoji.

The SDK refuses the whole message, and has no hook before its parser. All of its transports share one parser object,
so this module wraps that object's method. Messages that the SDK accepts are not touched.
"""

import json
from contextlib import suppress
from typing import Any

from mcp.types import JSONRPCMessage, jsonrpc_message_adapter
from pydantic import ValidationError

from turnwire.content import valid_unicode

_parse_strictly = jsonrpc_message_adapter.validate_json


def tolerate() -> None:
    jsonrpc_message_adapter.validate_json = _parse  # type: ignore[method-assign,assignment]


def _parse(data: str | bytes, **options: Any) -> JSONRPCMessage:
    with suppress(ValidationError):
        return _parse_strictly(data, **options)
    text = data if isinstance(data, str) else data.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        text = valid_unicode(json.dumps(json.loads(text), ensure_ascii=False))
    return _parse_strictly(text, **options)
