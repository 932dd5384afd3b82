"""Reads an MCP server's list of tools, so that one tool which cannot be used costs only itself."""

import math
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from mcp import Client
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import find_invalid_x_mcp_header
from mcp_types.methods import validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from turnwire import v1 as pb
from turnwire_server.tools.definitions import MAX_TOOLS
from turnwire_server.tools.mcp import convert
from turnwire_server.tools.mcp.settings import McpServerSettings

MAX_PAGES = 200
MAX_FRESH_MS = 24 * 3600 * 1000
_PAGE_DEFAULTS = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
_entries: ContextVar[list[Any]] = ContextVar("entries")
"""Those of the latest page that this task asked for, as the server wrote them."""


@dataclass
class ToolListing:
    """The tools that a server offers, and by name why others are left out."""

    tools: dict[str, pb.ToolDefinition] = field(default_factory=dict)
    malformed: dict[str, str] = field(default_factory=dict)
    withheld: dict[str, str] = field(default_factory=dict)
    """Sound tools that are not for a client like this one."""
    fresh_until: float = math.inf

    def __len__(self) -> int:
        return len(self.tools) + len(self.malformed) + len(self.withheld)


async def read(client: Client, settings: McpServerSettings) -> ToolListing:
    listing = ToolListing()
    if client.server_capabilities.tools is None:
        return listing
    is_modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
    cursor = None
    size_at_empty_cursor = None
    for _ in range(MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError:
            if cursor == "" and not is_modern:
                return listing
            raise
        for entry in _entries.get():
            _add(listing, entry, client.protocol_version, settings)
        if len(listing) > MAX_TOOLS:
            break
        if is_modern:
            listing.fresh_until = min(listing.fresh_until, time.monotonic() + min(page.ttl_ms, MAX_FRESH_MS) / 1000)
        # An empty cursor is one like any other. But some servers mean the end by it, and refuse it or start over.
        if (cursor := page.next_cursor) is None or (cursor == "" and len(listing) == size_at_empty_cursor):
            return listing
        if cursor == "":
            size_at_empty_cursor = len(listing)
    raise ValueError(f"it lists more than {MAX_TOOLS} tools or {MAX_PAGES} pages of them")


async def sift(message: Any, call_next: Any) -> Any:
    """Middleware that keeps from the SDK the tools for which it would refuse their whole page."""
    page = await call_next(message)
    if message.method != "tools/list" or not isinstance(page.get("tools"), list):
        return page
    _entries.set(page["tools"])
    version = message.context.protocol_version
    sound = [_essentials(entry) for entry in page["tools"] if not _fault(entry, version)]
    return _PAGE_DEFAULTS | page | {"tools": sound}


def _add(listing: ToolListing, entry: Any, version: str, settings: McpServerSettings) -> None:
    name = str(entry.get("name", "") if isinstance(entry, dict) else entry)
    if not settings.offers(name):
        return
    if fault := _fault(entry, version):
        listing.malformed[name] = fault
    elif reason := _why_withheld(entry):
        listing.withheld[name] = reason
    else:
        listing.tools[name] = convert.definition(_essentials(entry), entry.get("annotations"), settings)


def _essentials(entry: dict[str, Any]) -> dict[str, Any]:
    """A fault in any other field does no harm. Arguments are always an object, whether the schema says so or not."""
    tool: dict[str, Any] = {key: entry[key] for key in ("name", "title", "description", "inputSchema") if key in entry}
    if isinstance(tool.get("inputSchema"), dict):
        tool["inputSchema"] = tool["inputSchema"] | {"type": tool["inputSchema"].get("type", "object")}
    return tool


def _fault(entry: Any, version: str) -> str:
    if not isinstance(entry, dict):
        return "it is not an object"
    tool = _essentials(entry)
    try:
        validate_server_result("tools/list", version, _PAGE_DEFAULTS | {"tools": [tool]})
    except ValidationError as error:
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc'][2:]))}: {problem['msg']}"[:300]
    return ((version in MODERN_PROTOCOL_VERSIONS and find_invalid_x_mcp_header(tool["inputSchema"])) or "")[:300]


def _why_withheld(entry: dict[str, Any]) -> str:
    match entry:
        case {"_meta": {"ui": {"visibility": list() | str() as audience}}} if "model" not in audience:
            return "it is only for the server's own app"
        case {"execution": {"taskSupport": "required"}}:
            return "it runs only as an MCP task"
    return ""
