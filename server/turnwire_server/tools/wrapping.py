"""`call_tool`, through which a model calls the tools that it has found.

The log has the real call, so all that reads it sees the real tool. Only the model's own history has the wrapper.
"""

from contextlib import suppress

import orjson

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.session.calls import AGAIN, INTENT
from turnwire_server.tools.definitions import MAX_NAME_LENGTH

MAX_NESTING = 4
_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The tool's name"},
        "arguments": {"type": "object", "description": "As the tool's schema says", "additionalProperties": True},
    },
    "required": ["name", "arguments"],
}


def definition(name: str, finder_name: str) -> pb.ToolDefinition:
    description = f"Call a tool that {finder_name} has returned."
    return pb.ToolDefinition(name=name, description=description, input_schema_json=orjson.dumps(_SCHEMA).decode())


def unwrap(call: pb.ToolCall, wrapper_name: str) -> None:
    """Makes a call of the wrapper the real call, in place. One that names none stays, and is answered as invalid."""
    if wrapper_name and call.tool_name == wrapper_name and not call.truncated:
        with suppress(ValueError):
            written = call.arguments_json
            call.tool_name, call.arguments_json = inner_call(wrapper_name, written)
            call.wrapper_name, call.wrapper_arguments_json = wrapper_name, written


def as_written(call: pb.ToolCall) -> pb.ToolCall:
    """For the model's history. If a hook or a compaction has changed the real call, the wrapper holds that."""
    if not call.wrapper_name:
        return call
    arguments = f'{{"name":{orjson.dumps(call.tool_name).decode()},"arguments":{call.arguments_json}}}'
    with suppress(ValueError):
        if inner_call(call.wrapper_name, call.wrapper_arguments_json) == (call.tool_name, call.arguments_json):
            arguments = call.wrapper_arguments_json
    return pb.ToolCall(call_id=call.call_id, tool_name=call.wrapper_name, arguments_json=arguments)


def inner_call(wrapper_name: str, arguments_json: str) -> tuple[str, str]:
    """The real tool's name and arguments. Raises ValueError with what is wrong."""
    for _ in range(MAX_NESTING):
        name, arguments_json = _opened(arguments_json)
        if name != wrapper_name:
            return name, arguments_json
    raise ValueError("it only calls itself")


def _opened(arguments_json: str) -> tuple[str, str]:
    if not isinstance(schemas.parse(arguments_json), dict):
        raise ValueError("they are not a JSON object")
    outer = schemas.VERBATIM.decode(arguments_json)
    name, inner = outer.pop("name", None), outer.pop("arguments", None)
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError("`name` must be a tool's name")
    if strays := outer.keys() - {INTENT, AGAIN}:  # Without them, the call might do something else.
        raise ValueError(f"{min(strays)[:MAX_NAME_LENGTH]!r} belongs inside `arguments`")
    if isinstance(inner, str) and inner.strip():
        try:
            schemas.parse(inner)
        except ValueError:
            return name, inner  # The real tool's call is the invalid one.
        inner = schemas.VERBATIM.decode(inner)
    elif inner is None or isinstance(inner, str):
        inner = {}
    return name, orjson.dumps(outer | inner if isinstance(inner, dict) else inner).decode()
