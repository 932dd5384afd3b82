"""Looks at each message as it arrives. The SDK has no hook before its parser, but all of its transports share one
parser object, so this module wraps that object's method.

It keeps a message whose text is not valid Unicode, as when a server in JavaScript cuts a result inside an emoji. And it
marks a server's own codes for a bad request, because the SDK makes up the same ones for answers that it cannot read.
A long fraction in structured content is marked too, so that it keeps its digits.
"""

import json
import re
from contextlib import suppress
from typing import Any, TypeGuard

from mcp import types
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError

from turnwire.content import valid_unicode
from turnwire_server.schemas import digits

_BAD_REQUEST_CODES = (types.PARSE_ERROR, types.INVALID_REQUEST, types.METHOD_NOT_FOUND, types.INVALID_PARAMS)
_FROM_THE_SERVER = object()
_LONG_NUMBER = re.compile(r"[0-9][0-9.]{15}")
_parse_strictly = types.jsonrpc_message_adapter.validate_json


def install() -> None:
    types.jsonrpc_message_adapter.validate_json = _parse  # type: ignore[method-assign,assignment]


def calls_it_a_bad_request(error: BaseException) -> TypeGuard[MCPError]:
    """Whether the server itself answered with one of the codes for a bad request."""
    return isinstance(error, MCPError) and error.data is _FROM_THE_SERVER


def _parse(data: str | bytes, **options: Any) -> types.JSONRPCMessage:
    message = _parse_any_text(data, **options)
    if isinstance(message, types.JSONRPCError) and message.error.code in _BAD_REQUEST_CODES:
        message.error.data = _FROM_THE_SERVER  # The one field that reaches the caller as it is.
    if isinstance(message, types.JSONRPCResponse) and "structuredContent" in message.result:
        with suppress(ValueError):
            if _LONG_NUMBER.search(text := data if isinstance(data, str) else data.decode()):
                message.result["structuredContent"] = digits.marked(text)["result"]["structuredContent"]
    return message


def _parse_any_text(data: str | bytes, **options: Any) -> types.JSONRPCMessage:
    with suppress(ValidationError):
        return _parse_strictly(data, **options)
    text = data if isinstance(data, str) else data.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        text = valid_unicode(json.dumps(json.loads(text), ensure_ascii=False))
    return _parse_strictly(text, **options)
