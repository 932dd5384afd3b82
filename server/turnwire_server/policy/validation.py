"""Checks what callers send against the stated limits. It needs no config and no store."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from typing import Any, Final, get_args

from google.protobuf.unknown_fields import UnknownFieldSet

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.models.interface import MAX_REPLY_BYTES
from turnwire_server.policy.settings import BuiltinName
from turnwire_server.session.content import calls_of, copy_blocks, results_message, text_of
from turnwire_server.session.file_types import UnusableFile
from turnwire_server.session.history_repair import paired
from turnwire_server.tools.definitions import check_tool
from turnwire_server.tools.results import MAX_BLOCKS, accepted
from turnwire_server.util.errors import invalid, not_found, over_limit
from turnwire_server.util.ids import new_id

MAX_LABEL_BYTES = 200
MAX_TITLE_BYTES = 1024
MAX_REMARK_BYTES = 4096
MAX_MAP_BYTES = 64 << 10
MAX_HISTORY_MESSAGES = 10_000
MAX_HISTORY_BLOCKS = 50_000
MAX_INSTRUCTIONS_BYTES = 1 << 20
MAX_LINKED_AGENTS = 32
MAX_MERGE_MS = 1000
DERIVED_TITLE_LENGTH = 60
BUDGET_FIELDS: Final = ("max_tokens", "max_cost_usd", "max_seconds")
MAX_LIST_ENTRIES = 512
MAX_DEFERRED_BYTES = 2 << 20
"""Less than a toolset's, since these come with each start, and may be an end user's."""
_LISTS = (
    "fallback_models",
    "builtin_tools",
    "mcp_servers",
    "toolsets",
    "allowed_tools",
    "pinned_tools",
    "handoffs",
    "sub_agents",
)
_DOLLARS = re.compile(r"[0-9]{1,12}(\.[0-9]{1,20})?")


@dataclass(frozen=True, slots=True)
class ValidStart:
    """A start that has passed every check, with its content cleaned."""

    request: pb.Start
    input: list[pb.Block]
    """Empty if the start only continues a session."""
    history: list[pb.Message]
    new_session: pb.Session
    """The session to create, if the start names none."""


def start(request: pb.Start) -> ValidStart:
    """Checks all of a start, so that no later stage of admission has to."""
    if request.session_id and request.history:
        raise invalid("history", "only a new session takes one")
    if request.session_id and request.session_key:
        raise invalid("session_key", "give it or session_id, not both")
    label(request.session_key, "session_key")
    label(request.message_id, "message_id")
    if not 0 <= request.merge_deltas_ms <= MAX_MERGE_MS:
        raise invalid("merge_deltas_ms", f"it must be from 0 to {MAX_MERGE_MS}")
    known(pb.OnBusy, request.on_busy, "on_busy")
    small_map(request.signals, "signals")
    agent(request.agent)
    return ValidStart(
        request=request,
        input=user_input(request.input, "input") if request.input else [],
        history=history(request.history),
        new_session=new_session(title(request.title) or first_words(request.input), request.user_key, request.metadata),
    )


def first_words(blocks: Iterable[pb.Block]) -> str:
    """The title of a session that is given none."""
    return " ".join(text_of(blocks, " ")[:500].split())[:DERIVED_TITLE_LENGTH]


def new_session(name: str, user_key: str, metadata: Mapping[str, str]) -> pb.Session:
    """The description of a session to create, titled `name`."""
    return pb.Session(title=name, user_key=label(user_key, "user_key"), metadata=small_map(metadata, "metadata"))


def dollars(text: str, field: str) -> Decimal:
    if not _DOLLARS.fullmatch(text):
        raise invalid(field, 'give a decimal such as "0.25"')
    if not (amount := Decimal(text)):
        raise invalid(field, "it must be a positive number")
    return amount


def agent(definition: pb.Agent) -> None:
    """Refuses an agent, or a set of overrides, with a value that is malformed or past a limit."""
    for name in _LISTS:
        if len(getattr(definition, name)) > MAX_LIST_ENTRIES:
            raise over_limit(f"agent.{name} has over {MAX_LIST_ENTRIES} entries", f"agent.{name}")
        for entry in getattr(definition, name):
            label(entry, f"agent.{name}", 400)
    for name in ("handoffs", "sub_agents"):
        if len(getattr(definition, name)) > MAX_LINKED_AGENTS:
            raise over_limit(f"agent.{name} has over {MAX_LINKED_AGENTS} entries", f"agent.{name}")
        if any("@" in entry for entry in getattr(definition, name)):
            raise invalid(f"agent.{name}", "name agents with no version; the published one is used")
    remark(definition.description, "agent.description")
    for name in ("model", "auxiliary_model"):
        label(getattr(definition, name), f"agent.{name}", 400)
    label(definition.instructions, "agent.instructions", MAX_INSTRUCTIONS_BYTES)
    label(definition.reasoning_effort, "agent.reasoning_effort")
    for name in definition.builtin_tools:
        if name and name not in get_args(BuiltinName):
            hint = f"they are {', '.join(get_args(BuiltinName))}"
            raise not_found("builtin tool", name, "agent.builtin_tools", hint)
    deferred = definition.deferred_tools
    if len(deferred) > MAX_LIST_ENTRIES or sum(tool.ByteSize() for tool in deferred) > MAX_DEFERRED_BYTES:
        problem = f"give up to {MAX_LIST_ENTRIES} tools and {MAX_DEFERRED_BYTES >> 20} MiB"
        raise over_limit(problem, "agent.deferred_tools")
    for index, tool in enumerate(definition.deferred_tools):
        if tool.ByteSize() or len(definition.deferred_tools) > 1:  # A blank one, alone, means none.
            check_tool(tool, f"agent.deferred_tools[{index}]")
        if tool.has_preview or tool.has_reconcile:
            raise invalid(f"agent.deferred_tools[{index}]", "a tool with no host can neither preview nor reconcile")
    known(pb.Tier, definition.risk_ceiling, "agent.risk_ceiling")
    known(pb.InterruptMode, definition.interrupt_mode, "agent.interrupt_mode")
    if definition.budget.HasField("max_cost_usd"):
        dollars(definition.budget.max_cost_usd, "agent.budget.max_cost_usd")
    for holder, prefix, names in (
        (definition, "", ("max_steps", "max_output_tokens", "max_repeats")),
        (definition.budget, "budget.", BUDGET_FIELDS),
    ):
        for field, value in holder.ListFields():
            if field.name in names and not 0 < float(value) < 1e18:
                raise invalid(f"agent.{prefix}{field.name}", "it must be a positive number")
    if not 0 <= definition.temperature <= 2:
        raise invalid("agent.temperature", "it must be from 0 to 2")
    try:
        schemas.compiled(definition.output_schema_json, check_formats=True)
    except ValueError as error:
        raise invalid("agent.output_schema_json", f"the schema is not valid: {error}") from None


def label(text: str, field: str, size: int = MAX_LABEL_BYTES) -> str:
    """A name or an id, which must be short and hold no NUL."""
    if len(text.encode()) > size or "\0" in text:
        raise invalid(field, f"give up to {size} bytes, with no NUL")
    return text


def remark(text: str, field: str) -> str:
    """A reason or comment of a few sentences."""
    return label(text, field, MAX_REMARK_BYTES)


def title(text: str) -> str:
    return label(text, "title", MAX_TITLE_BYTES)


def known(enum: Any, value: int, field: str) -> None:
    """Refuses a value that is not in the enum: a newer client's choice must not pass for the default."""
    if value not in enum.DESCRIPTOR.values_by_number:
        raise invalid(field, f"{value} is not a value that this server knows")


def small_map(entries: Mapping[str, str], field: str) -> Mapping[str, str]:
    """A map of strings, such as metadata, within its limit on size."""
    if sum(len(key.encode()) + len(value.encode()) + 8 for key, value in entries.items()) > MAX_MAP_BYTES:
        raise over_limit(f"{field} is over the limit of {MAX_MAP_BYTES >> 10} KiB", field)
    return entries


def content(blocks: Sequence[pb.Block], field: str) -> list[pb.Block]:
    """Only the text, images and documents, without blank text, which providers reject."""
    if len(blocks) > MAX_BLOCKS:
        raise over_limit(f"{field} has over {MAX_BLOCKS} blocks", field)
    kept = []
    for index, given in enumerate(blocks):
        try:
            block = accepted(given)
        except UnusableFile as problem:
            raise invalid(f"{field}[{index}]", str(problem)) from None
        has_more = block.replay_json or block.citations or UnknownFieldSet(block)
        if block.HasField("image"):
            kept.append(pb.Block(image=block.image) if has_more else block)
        elif block.HasField("document"):
            kept.append(block)
        elif (text := block.text) and not text.isspace():
            kept.append(pb.Block(text=text) if has_more else block)
    return kept


def user_input(blocks: Sequence[pb.Block], field: str) -> list[pb.Block]:
    """A user's input: `content` that is not empty."""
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
    """Gives each tool result a message of its own, as a run does. Together they may be too large for a frame."""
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
        elif block.WhichOneof("kind") not in ("thinking", "provider_tool_use"):
            copy_blocks(content([block], f"{field}.content"), kept.content)
    return kept
