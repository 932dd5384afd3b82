"""Checks of what callers send, against the stated limits."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from turnwire import v1 as pb
from turnwire_server.errors import invalid, over_limit
from turnwire_server.ids import new_id
from turnwire_server.models.interface import MAX_REPLY_BYTES
from turnwire_server.session.content import calls_of, results_message
from turnwire_server.session.history_repair import paired
from turnwire_server.tools.results import MAX_BLOCKS, block_problem

MAX_LABEL_BYTES = 200
MAX_TITLE_BYTES = 1024
MAX_REMARK_BYTES = 4096
MAX_MAP_BYTES = 64 << 10
MAX_HISTORY_MESSAGES = 10_000
MAX_HISTORY_BLOCKS = 50_000


def label(text: str, field: str, size: int = MAX_LABEL_BYTES) -> str:
    if len(text.encode()) > size or "\0" in text:
        raise invalid(field, f"give up to {size} bytes, with no NUL")
    return text


def remark(text: str, field: str) -> str:
    return label(text, field, MAX_REMARK_BYTES)


def title(text: str) -> str:
    return label(text, "title", MAX_TITLE_BYTES)


def known(enum: Any, value: int, field: str) -> None:
    """A newer client's choice must not pass for the default."""
    if value not in enum.DESCRIPTOR.values_by_number:
        raise invalid(field, f"{value} is not a value that this server knows")


def small_map(entries: Mapping[str, str], field: str) -> Mapping[str, str]:
    if sum(len(key.encode()) + len(value.encode()) + 8 for key, value in entries.items()) > MAX_MAP_BYTES:
        raise over_limit(f"{field} is over the limit of {MAX_MAP_BYTES >> 10} KiB", field)
    return entries


def content(blocks: Sequence[pb.Block], field: str) -> list[pb.Block]:
    """Only the text and images, without blank text, which providers reject."""
    if len(blocks) > MAX_BLOCKS:
        raise over_limit(f"{field} has over {MAX_BLOCKS} blocks", field)
    for index, block in enumerate(blocks):
        if problem := block_problem(block):
            raise invalid(f"{field}[{index}]", problem)
    return [
        pb.Block(image=block.image) if block.HasField("image") else pb.Block(text=block.text)
        for block in blocks
        if block.HasField("image") or (block.text and not block.text.isspace())
    ]


def said(blocks: Sequence[pb.Block], field: str) -> list[pb.Block]:
    if not (kept := content(blocks, field)):
        raise invalid(field, "it is empty")
    return kept


def history(messages: Sequence[pb.Message]) -> list[pb.Message]:
    """A caller's conversation, as the log would have had it."""
    if len(messages) > MAX_HISTORY_MESSAGES or sum(len(each.content) for each in messages) > MAX_HISTORY_BLOCKS:
        raise over_limit(f"history has over {MAX_HISTORY_MESSAGES} messages or {MAX_HISTORY_BLOCKS} blocks", "history")
    repaired = paired(_message(message, f"history[{index}]") for index, message in enumerate(messages))
    for reply, results in pairwise(repaired):
        for call, block in zip(calls_of(reply.content), results.content, strict=False):
            call.call_id = block.tool_result.call_id = new_id("call")
    return one_result_each(repaired)


def one_result_each(messages: Iterable[pb.Message]) -> list[pb.Message]:
    """As a run logs them. Together, the results of one step may be too large for a frame."""
    split = []
    for message in messages:
        if message.role == pb.ROLE_TOOL:
            split += [results_message([block.tool_result], message.sequence) for block in message.content]
        else:
            split.append(message)
    return split


def _message(message: pb.Message, field: str) -> pb.Message:
    if message.role not in (pb.ROLE_USER, pb.ROLE_ASSISTANT, pb.ROLE_TOOL, pb.ROLE_NOTE, pb.ROLE_APP):
        raise invalid(f"{field}.role", "give a role")
    kept = pb.Message(role=message.role)
    if message.role == pb.ROLE_APP:
        kept.label = label(message.label, f"{field}.label")
    if (
        sum(call.ByteSize() for call in calls_of(message.content)) > MAX_REPLY_BYTES
        or len(message.content) > MAX_BLOCKS
    ):
        raise over_limit(f"{field} has over {MAX_BLOCKS} blocks, or over {MAX_REPLY_BYTES >> 20} MiB of calls", field)
    for block in message.content:
        if message.role == pb.ROLE_TOOL:
            result = block.tool_result
            if not block.HasField("tool_result") or result.status not in pb.ToolStatus.values():
                raise invalid(f"{field}.content", "a tool message holds only results, with known statuses")
            blocks = content(result.content, f"{field}.content")
            kept.content.add(tool_result=pb.ToolResult(call_id=result.call_id, status=result.status, content=blocks))
        elif message.role == pb.ROLE_ASSISTANT and block.HasField("tool_call"):
            kept.content.add(tool_call=block.tool_call)
        elif not block.HasField("thinking"):
            kept.content.extend(content([block], f"{field}.content"))
    return kept
