"""Reads a log as passages: all that entered its conversation from outside the model, each with its true author.

Compaction and healing change only what a model is shown, so they change nothing here. A step's results come in the
order of its calls, whenever each ended.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session import asides
from turnwire_server.session.bound_tools import (
    BUILTIN,
    DEFERRED,
    DELEGATE,
    FIND_TOOLS,
    HAND_OFF,
    callable_tools,
    is_finder,
)
from turnwire_server.session.content import seconds_of, text_of
from turnwire_server.session.documents import contents
from turnwire_server.session.numbering import READING_TOOLS
from turnwire_server.session.record_pb2 import BoundTool, Passage, Plan, Record
from turnwire_server.session.state import Run

_RELAYING_TOOLS = (
    "ask_user",
    "calculator",
    "delegate",
    "memory",
    "schedule_turn",
    "session_search",
    "todo",
    *READING_TOOLS,
)
_REFERENCED_TEXT = ("--- @file:", "--- @folder:")
"""How the block begins in which a message's references are expanded."""
_NEVER_RAN = (pb.TOOL_STATUS_BLOCKED, pb.TOOL_STATUS_SKIPPED)
_BLOCKED_BY_RULE = '{"error":"blocked","gate":"rule"'
"""How such a result begins. The log names the gate nowhere else."""
_NO_RUN = Run(pb.RunInfo(), Plan(), {})
_PLANNING_EVENTS = ("run_queued", "run_started", "handed_off", "tools_added")
_ALWAYS_READ = frozenset((*_PLANNING_EVENTS, "message_added", "run_ended", "forked", "call_waiting", "call_unknown"))
_READ_IN_STEPS = _ALWAYS_READ.union(
    ("step_started", "tool_started", "approval_requested", "approval_decided", "tool_dispatched", "tool_ended")
)


class SubAgentAt(NamedTuple):
    """The place where the passages of this call's sub-agent belong."""

    call_id: str
    is_copied: bool = False
    """The call is in a fork's history, so its sub-agent's gates are the original's."""


class AsideAt(NamedTuple):
    """The place where the passages of the aside with this run belong."""

    run_id: str


class Gated(NamedTuple):
    """A moment at which a call had passed the gates: it was asked about, or else dispatched."""

    run: Run
    call: pb.ToolStarted
    time: float
    approval: pb.Approval | None


class BlockedByRule(NamedTuple):
    """A call that a rule kept from being sent."""

    at: Gated


class Decided(NamedTuple):
    """The answer to a call's latest approval."""

    call_id: str
    decision: pb.ApprovalDecided


class Closed(NamedTuple):
    """A call has ended, so it comes to no more gates, and nor do its sub-agent's calls."""

    call_id: str


Entry = Passage | SubAgentAt | AsideAt | Gated | BlockedByRule | Decided | Closed
TakesTurns = Callable[[Run, BoundTool], bool]


@dataclass(slots=True)
class _OpenCall:
    """A call of the open step, with the entries that wait for the calls before it."""

    started: pb.ToolStarted | None = None
    approval_id: str = ""
    was_sent: bool = False
    has_ended: bool = False
    entries: list[Entry] = field(default_factory=list)


class PassageReader:
    """Takes one session's records in order. It does a small part of the fold's work, many times faster."""

    def __init__(
        self,
        *,
        is_child: bool,
        takes_turns: TakesTurns | None = None,
        is_wanted: Callable[[BoundTool], bool] | None = None,
    ) -> None:
        """With `takes_turns` it tells of the gates too: for such a tool, as if each call had waited for its turn.

        With `is_wanted` it passes over a model's steps that call no such tool, and numbers none.
        """
        self.kinds = _READ_IN_STEPS
        """The events that it looks at for now."""
        self._is_wanted = is_wanted
        self._is_child = is_child
        self._takes_turns = takes_turns
        self._plans: dict[str, Plan] = {}
        self._run = _NO_RUN
        self._step = 0
        self._calls: dict[str, _OpenCall] = {}
        self._at_work: set[str] = set()
        """The calls whose sub-agents have begun, and have yet to take their places."""
        self._behind_sub_agents: list[Entry] = []
        self._asked: dict[str, pb.ToolCall] = {}
        self._unknown: dict[str, Passage] = {}

    def read(self, record: Record) -> Sequence[Entry]:
        event = record.event
        kind = event.WhichOneof("kind")
        return self.read_kind(kind, event, record) if kind in self.kinds else ()

    def read_kind(self, kind: str, event: pb.Event, record: Record) -> Sequence[Entry]:
        """For a reader that has taken the record apart already."""
        match kind:
            case "message_added" if event.run_id or not self._is_child:  # An aside begins with a copy.
                return self._message_added(event, record)
            case "run_queued":
                self._plans[event.run_id] = record.plan
            case "run_started":
                plan = self._plans.pop(event.run_id, record.plan)
                self.kinds = _READ_IN_STEPS
                self._run = Run(event.run_started, plan, _tools_of(event.run_started, plan))
            case "handed_off" | "tools_added":
                self._run = Run(self._run.info, record.plan, _tools_of(self._run.info, record.plan))
            case "run_ended" if event.run_id == self._run.id:
                self._run, self._asked = _NO_RUN, {}  # Each keeps all of its append in memory.
            case "step_started":
                self._step = event.step_started.number
                if record.call.call_id:
                    self._calls[record.call.call_id] = _OpenCall()
            case "tool_started":
                self._calls[event.tool_started.call_id].started = event.tool_started
            case "approval_requested" if not record.call_id:
                self._calls[event.approval_requested.call_id].approval_id = event.approval_requested.approval_id
                return self._gated(event.approval_requested.call_id, event, event.approval_requested)
            case "approval_decided":
                return self._decided(event.approval_decided)
            case "tool_dispatched":
                return self._dispatched(event)
            case "call_waiting" | "call_unknown" if record.HasField("sub_agent_call"):
                call = record.sub_agent_call
                self._unknown[call.info.call_id] = _result_of(call.tool, call.call.call_id, call.call.arguments_json)
            case "forked":
                return record.passages.passages
            case "tool_ended":
                return [*self._blocked(event), *self._ended(event.tool_ended.result, record)]
        return ()

    def rest(self) -> list[Entry]:
        """What still waits for an open call, and the gates of the sub-agents that are at work."""
        entries: list[Entry] = []
        for call_id, call in self._calls.items():
            entries += call.entries
            if self._takes_turns and call_id in self._at_work and not call.has_ended:
                entries.append(SubAgentAt(call_id))
        return entries + self._behind_sub_agents

    def read_message(self, message: pb.Message, is_users: bool = True) -> list[Passage]:
        """A message's passages, as far as the message itself and those before it show them."""
        if message.role == pb.ROLE_USER:
            texts = _texts(message.content)
            typed = [text for text in texts if not text.startswith(_REFERENCED_TEXT)]
            attached = [text for text in texts if text.startswith(_REFERENCED_TEXT)]
            words = _passages(Passage.AUTHOR_USER, typed if is_users else [])
            return words + _passages(Passage.AUTHOR_ATTACHMENT, attached + _documents(message.content))
        if message.role == pb.ROLE_ASSISTANT and not asides.is_aside(message):
            return self._replied(message)
        if message.role == pb.ROLE_TOOL:
            found = []
            for result in (block.tool_result for block in message.content):
                if result.status not in _NEVER_RAN and (call := self._asked.get(result.call_id)):
                    tool = _known_only_as(result.tool_name or call.tool_name)
                    found += self._answered(_result_of(tool, call.call_id, call.arguments_json), result)
            return found
        if message.role == pb.ROLE_NOTE and message.HasField("late_result"):
            late = message.late_result
            settled = copy(
                self._unknown.get(late.call_id) or _result_of(_known_only_as(late.tool_name), late.call_id, "")
            )
            settled.is_quoted = True
            return self._answered(settled, pb.ToolResult(status=late.status, content=message.content[1:]))
        return []

    def _replied(self, reply: pb.Message) -> list[Passage]:
        """Notes a reply's calls. What its provider's own tools found has entered the conversation, unseen."""
        self._asked = {}
        used = {}
        for block in reply.content:
            if (kind := block.WhichOneof("kind")) == "tool_call":
                self._asked[block.tool_call.call_id] = block.tool_call
            elif kind == "provider_tool_use":
                name = block.provider_tool_use.tool_name
                used[name] = Passage(author=Passage.AUTHOR_RELAYING_TOOL, tool_names=[name], status=pb.TOOL_STATUS_OK)
        return list(used.values())

    def _message_added(self, event: pb.Event, record: Record) -> list[Entry]:
        message = event.message_added
        role = message.role
        is_task = role == pb.ROLE_USER and self._run.info.source == pb.RUN_SOURCE_DELEGATION
        entries: list[Entry] = [*self.read_message(message, not is_task)]
        if record.HasField("passages"):
            entries = [*record.passages.passages]
            self._unknown |= {each.call_id: each for each in record.passages.passages if _is_unknown(each)}
        elif role == pb.ROLE_TOOL:
            # A fork of format 2 copied no passages of its sub-agents, which are there while its original is.
            entries[:0] = [SubAgentAt(call_id, is_copied=True) for call_id in delegating_ids(message)]
        if role == pb.ROLE_ASSISTANT and event.run_id:
            if asides.is_aside(message):
                entries.append(AsideAt(event.run_id))
            else:
                self._open_calls()
        if not self._at_work:
            return entries
        self._behind_sub_agents += entries  # A sub-agent has what its parent had when it began.
        return []

    def _open_calls(self) -> None:
        is_read = any(self._is_read(call.tool_name) for call in self._asked.values())
        self._calls = {call_id: _OpenCall() for call_id in self._asked} if is_read else {}
        self.kinds = _READ_IN_STEPS if is_read or self._is_wanted is None else _ALWAYS_READ

    def _is_read(self, name: str) -> bool:
        """A model may have written another form of a tool's name."""
        if self._is_wanted is None or (tool := self._run.tools.get(name)) is None:
            return True
        return tool.source == DELEGATE or self._is_wanted(tool)

    def _dispatched(self, event: pb.Event) -> Sequence[Entry]:
        call_id = event.tool_dispatched.call_id
        call = self._calls[call_id]
        if call.was_sent:
            return ()
        call.was_sent = True
        if self._tool_of(call).source == DELEGATE:
            self._at_work.add(call_id)
        return self._gated(call_id, event, None)

    def _gated(self, call_id: str, event: pb.Event, approval: pb.Approval | None) -> Sequence[Entry]:
        if self._takes_turns is None or (started := self._calls[call_id].started) is None:
            return ()
        return self._at_its_gate(call_id, Gated(self._run, started, seconds_of(event), approval))

    def _blocked(self, event: pb.Event) -> Sequence[Entry]:
        result = event.tool_ended.result
        if self._takes_turns is None or result.status != pb.TOOL_STATUS_BLOCKED:
            return ()
        started = self._calls[result.call_id].started
        if started is None or not text_of(result.content).startswith(_BLOCKED_BY_RULE):
            return ()
        return self._at_its_gate(result.call_id, BlockedByRule(Gated(self._run, started, seconds_of(event), None)))

    def _decided(self, decision: pb.ApprovalDecided) -> Sequence[Entry]:
        for call_id, call in self._calls.items():
            if call.approval_id == decision.approval_id and call.started is not None:
                if decision.arguments_json:
                    call.started = copy(call.started)
                    call.started.arguments_json = decision.arguments_json
                return self._at_its_gate(call_id, Decided(call_id, decision))
        return ()

    def _at_its_gate(self, call_id: str, entry: Gated | BlockedByRule | Decided) -> Sequence[Entry]:
        call = self._calls[call_id]
        if self._takes_turns is None:
            return ()
        if not self._takes_turns(self._run, self._tool_of(call)):
            return [entry]
        call.entries.append(entry)
        return self._in_turn()

    def _ended(self, result: pb.ToolResult, record: Record) -> list[Entry]:
        call = self._calls[result.call_id]
        call.has_ended = True
        if result.call_id in self._at_work:
            call.entries.append(SubAgentAt(result.call_id))
        if call.was_sent and call.started is not None and result.status not in _NEVER_RAN:
            effect_id = result.repeat_of_call_id or result.call_id
            passage = _result_of(self._tool_of(call), effect_id, call.started.arguments_json)
            passage.step = self._step
            call.entries += self._answered(passage, result)
        elif record.HasField("passages"):
            call.entries += record.passages.passages
        if self._takes_turns:
            call.entries.append(Closed(result.call_id))
        return self._in_turn()

    def _in_turn(self) -> list[Entry]:
        """The entries that have no open call before them."""
        entries: list[Entry] = []
        while self._calls:
            call_id, call = next(iter(self._calls.items()))
            entries += call.entries
            call.entries = []
            if not call.has_ended:
                break
            del self._calls[call_id]
            self._at_work.discard(call_id)
        if self._behind_sub_agents and not self._at_work:
            entries += self._behind_sub_agents
            self._behind_sub_agents = []
        return entries

    def _tool_of(self, call: _OpenCall) -> BoundTool:
        assert call.started is not None
        return self._run.tools[call.started.tool_name]

    def _answered(self, call: Passage, result: pb.ToolResult) -> list[Passage]:
        """Completes the passage of a call. The files in its result are passages of their own."""
        call.status = result.status
        # A model can make these print anything, and the conversation already has what they read.
        is_reading = call.author == Passage.AUTHOR_RELAYING_TOOL and call.tool_names[0] in READING_TOOLS
        call.texts[:] = [] if is_reading else _texts(result.content)
        if _is_unknown(call):
            self._unknown[result.call_id] = call
        files = _passages(Passage.AUTHOR_ATTACHMENT, _documents(result.content))
        for each in files:
            each.MergeFrom(Passage(tool_names=call.tool_names, call_id=call.call_id, step=call.step))
        return [*_typed_answer(call), call, *files]


def delegating_ids(results: pb.Message) -> list[str]:
    return [block.tool_result.call_id for block in results.content if block.tool_result.tool_name == "delegate"]


def brings_passages(kind: str, event: pb.Event) -> bool:
    if kind != "message_added":
        return kind == "tool_ended"
    message = event.message_added
    return message.role != pb.ROLE_ASSISTANT or any(each.HasField("provider_tool_use") for each in message.content)


def quoted(call_id: str, tool_names: Iterable[str], arguments_json: str, texts: Iterable[str]) -> Passage:
    """The passage of an effect's result, for a skip or a note that relays it."""
    passage = Passage(author=Passage.AUTHOR_TOOL, texts=texts, tool_names=tool_names, is_quoted=True)
    passage.call_id, passage.arguments_json, passage.status = call_id, arguments_json, pb.TOOL_STATUS_OK
    return passage


def names_in_run(tool: BoundTool) -> list[str]:
    return list(dict.fromkeys(filter(None, (tool.definition.name, tool.origin_name))))


def _tools_of(run: pb.RunInfo, plan: Plan) -> dict[str, BoundTool]:
    tools = callable_tools(plan)
    if run.kind == pb.RUN_KIND_AGENT and not plan.offers_again and (plan.user_key or plan.message_id):
        # Format 2 does not say which tools were a page's, and this run may have been a chat's.
        for name, tool in tools.items():
            if tool.brought_by_request and tool.source == DEFERRED and tool.origin != BUILTIN:
                tools[name] = copy(tool)
                tools[name].from_end_user = True
    return tools


def _result_of(tool: BoundTool, call_id: str, arguments_json: str) -> Passage:
    is_built_in = BUILTIN in (tool.source, tool.origin)
    relays = tool.source in (DELEGATE, HAND_OFF) or (is_built_in and tool.definition.name in _RELAYING_TOOLS)
    relays |= is_finder(tool)  # The examples in a description are nobody's data.
    author = Passage.AUTHOR_RELAYING_TOOL if relays else Passage.AUTHOR_TOOL
    author = Passage.AUTHOR_PAGE if tool.from_end_user else author
    return Passage(author=author, tool_names=names_in_run(tool), call_id=call_id, arguments_json=arguments_json)


def _known_only_as(name: str) -> BoundTool:
    """A tool of supplied history, which is taken for the built-in if it has the name of one."""
    origin = FIND_TOOLS if name.removeprefix("turnwire_") == FIND_TOOLS else ""
    return BoundTool(definition=pb.ToolDefinition(name=name), source=BUILTIN, origin=origin)


def _typed_answer(call: Passage) -> list[Passage]:
    """An answer to `ask_user` is the user's words."""
    is_answer = call.author == Passage.AUTHOR_RELAYING_TOOL and call.tool_names[0] == "ask_user"
    if is_answer and call.status == pb.TOOL_STATUS_OK:
        with suppress(ValueError, KeyError, TypeError):
            asked = json.loads(call.arguments_json)
            offered = [asked["question"], *asked.get("choices", ())]
            return [Passage(author=Passage.AUTHOR_USER, texts=call.texts, offered=offered)]
    return []


def _is_unknown(passage: Passage) -> bool:
    return passage.status == pb.TOOL_STATUS_UNKNOWN


def _passages(author: Passage.Author.ValueType, texts: Sequence[str]) -> list[Passage]:
    return [Passage(author=author, texts=texts)] if texts else []


def _texts(blocks: Iterable[pb.Block]) -> list[str]:
    return [text for block in blocks if (text := block.text)]


def _documents(blocks: Iterable[pb.Block]) -> list[str]:
    return [contents(block.document) for block in blocks if block.HasField("document")]
