"""What a tool's definition means, and whether it is a valid one."""

import threading
from collections.abc import Collection
from hashlib import sha256

from cachetools import LRUCache, cached

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.session.arguments import MAX_KEY_PARTS
from turnwire_server.session.bound_tools import BY_RISK
from turnwire_server.util.errors import invalid, over_limit

MAX_TOOLS = 5000
MAX_NAME_LENGTH = 128
MAX_PATH_LENGTH = 256
MAX_TOOLSET_BYTES = 16 << 20


def check_name(name: str, field: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise invalid(field, f"give 1 to {MAX_NAME_LENGTH} printable characters")


def check_tool(tool: pb.ToolDefinition, field: str) -> None:
    check_name(tool.name, f"{field}.name")
    if tool.tier not in BY_RISK:
        raise invalid(f"{field}.tier", f"{tool.tier} is not a tier that this server knows")
    if tool.HasField("timeout_seconds") and not 0 < tool.timeout_seconds < 1e8:
        raise invalid(f"{field}.timeout_seconds", "it must be a positive number")
    try:
        _check_schema(tool.input_schema_json)
    except ValueError as error:
        raise invalid(f"{field}.input_schema_json", f"the schema of {tool.name!r} is not valid: {error}") from None
    if tool.HasField("once_within_seconds") and not (tool.once_per and tool.once_within_seconds > 0):
        raise invalid(f"{field}.once_within_seconds", "it must be a positive number, and needs once_per")
    if tool.once_per and (problem := key_problem(tool, tool.once_per)):
        raise invalid(f"{field}.once_per", problem)


@cached(LRUCache(10 * MAX_TOOLS), key=lambda text: sha256(text.encode()).digest(), lock=threading.Lock())
def _check_schema(schema_json: str) -> None:
    """An MCP server's tools are checked for each run, and may be more than stay compiled."""
    schemas.compiled(schema_json)
    if "object" not in schemas.parse(schema_json or "{}").get("type", "object"):
        raise ValueError("it must describe an object")


def key_problem(tool: pb.ToolDefinition, paths: Collection[str]) -> str:
    """Why no call of the tool could have this `once_per` key. Empty if one could."""
    if len(paths) > MAX_KEY_PARTS:
        return f"a key has up to {MAX_KEY_PARTS} paths"
    for path in paths:
        if len(path) > MAX_PATH_LENGTH or not all(path.split(".")):
            return f"{path[:MAX_PATH_LENGTH]!r} is not a dotted path of up to {MAX_PATH_LENGTH} characters"
        if not schemas.may_have(tool.input_schema_json, path.split(".")):
            return f"{path!r} names no argument of {tool.name}"
    return ""


def check_toolset(toolset: pb.Toolset) -> None:
    check_name(toolset.name, "register.name")
    if len(toolset.tools) > MAX_TOOLS or toolset.ByteSize() > MAX_TOOLSET_BYTES:
        raise over_limit(f"a toolset holds up to {MAX_TOOLS} tools and {MAX_TOOLSET_BYTES >> 20} MiB", "register.tools")
    names: set[str] = set()
    for index, tool in enumerate(toolset.tools):
        check_tool(tool, f"register.tools[{index}]")
        if tool.name in names:
            raise invalid(f"register.tools[{index}].name", f"duplicate tool name {tool.name!r}")
        names.add(tool.name)
