"""Converts MCP's tools, results and progress reports into Turnwire's."""

import base64
import json
from fnmatch import fnmatchcase
from typing import Any

from mcp import types

from turnwire import v1 as pb
from turnwire_server.schemas import digits
from turnwire_server.session import documents
from turnwire_server.session.content import clip
from turnwire_server.session.file_types import UnusableFile
from turnwire_server.tools.mcp.settings import McpServerSettings
from turnwire_server.tools.results import MAX_BLOCKS, MAX_DETAILS_BYTES


def definition(tool: dict[str, Any], annotations: object, settings: McpServerSettings) -> pb.ToolDefinition:
    hints = annotations if settings.trust_annotations and isinstance(annotations, dict) else {}
    only_reads = hints.get("readOnlyHint") is True
    declared = any(fnmatchcase(tool["name"], pattern) for pattern in settings.idempotent_tools)
    return pb.ToolDefinition(
        name=tool["name"],
        description=tool.get("description") or tool.get("title") or "",
        input_schema_json=_json(tool["inputSchema"]),
        tier=pb.TIER_READ_ONLY if only_reads else pb.TIER_UNSPECIFIED,
        idempotent=declared or only_reads or hints.get("idempotentHint") is True,
        timeout_seconds=settings.call_timeout_seconds,
    )


def output(result: types.CallToolResult) -> pb.ToolOutput:
    content = [_block(item) for item in result.content]
    structured = result.structured_content
    # Most often it is a string that the server has wrapped, and a long one is not worth writing out to compare.
    if len(content) == 1 and len(text := content[0].text) > MAX_DETAILS_BYTES and structured == {"result": text}:
        structured = None
    details = "" if structured is None else digits.unmarked(_json(structured))
    if details and not _repeats_content(result, details):
        content.append(pb.Block(text=details))
    elif details and len(content) > MAX_BLOCKS and all(block.HasField("text") for block in content):
        content = [pb.Block(text=details)]  # It has a block for each item of a list, which code could not parse.
    if len(details.encode()) > MAX_DETAILS_BYTES:
        details = ""  # Nothing is lost, since the content has it.
    failed = result.is_error  # MCP's SDKs make this of any exception, so the tool may have acted first.
    return pb.ToolOutput(content=content, details_json=details, is_error=failed, in_doubt=failed)


def is_large(result: types.CallToolResult) -> bool:
    length = sum(len(item.text) for item in result.content if isinstance(item, types.TextContent))
    return length > MAX_DETAILS_BYTES or len(result.content) > MAX_BLOCKS


def _repeats_content(result: types.CallToolResult, details: str) -> bool:
    """Whether the structured content says only what the content does, so that sending both would double the cost."""
    texts = [item.text for item in result.content if isinstance(item, types.TextContent)]
    values = [_parsed(text) for text in texts]
    match _parsed(details):
        case structured if structured in values:
            return True
        # Structured content used to have to be an object, so servers wrap other values in one.
        case {"result": wrapped, **rest} | {"content": wrapped, **rest} if not rest and result.content:
            blocks = (item.model_dump(mode="json", by_alias=True, exclude_none=True) for item in result.content)
            return wrapped in (*texts, *values, texts, values) or wrapped == list(blocks)
        case dict(structured) if len(structured) == 1:
            [wrapped] = structured.values()
            return isinstance(wrapped, list) and wrapped in values
    return False


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def progress(done: float, total: float | None, message: str | None) -> str:
    count = f"{done:.12g}" if total is None else f"{done:.12g}/{total:.12g}"
    return f"{message} ({count})" if message else count


def _block(item: types.ContentBlock) -> pb.Block:
    match item:
        case types.TextContent():
            return pb.Block(text=item.text)
        case types.ImageContent() | types.AudioContent():
            return _binary(item.data, item.mime_type, item.type)
        case types.ResourceLink():
            about = ": ".join(filter(None, (item.name, item.description)))
            return pb.Block(text=f"[link to {item.uri}] {about}")
    resource = item.resource
    if isinstance(resource, types.TextResourceContents):
        return pb.Block(text=f"[resource {resource.uri}]\n{resource.text}")
    return _binary(resource.blob, resource.mime_type or "application/octet-stream", f"resource {resource.uri}")


def _binary(encoded: str, media_type: str, what: str) -> pb.Block:
    try:
        data = base64.b64decode(encoded)
        if not media_type.startswith("audio/"):
            block = documents.file_block(data, media_type, clip(what.rpartition("/")[2], documents.MAX_NAME_BYTES))
            is_text = documents.is_text_file(block)
            return pb.Block(text=f"[{what}]\n{documents.contents(block.document)}") if is_text else block
    except ValueError:
        return pb.Block(text=f"[{what} left out: it is not valid base64]")
    except UnusableFile as problem:
        return pb.Block(text=f"[{what} left out: {problem}]")
    return pb.Block(text=f"[{what} left out: {len(data)} bytes of {media_type}]")


def _json(value: object) -> str:
    # Not orjson, which stops at 64-bit integers.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
