"""The calls that a fork cuts off. They did happen, so the fork tells its model of them and guards their tools."""

from dataclasses import dataclass

import orjson

from turnwire import v1 as pb
from turnwire_server.session.bound_tools import DELEGATE
from turnwire_server.session.content import calls_of, clip, text_of
from turnwire_server.session.receipt import STATUS_FIELDS
from turnwire_server.session.record_pb2 import BoundTool, Record
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.util.ids import derived_id

NOTE_LABEL = "cut_off_calls"
CALLS_PER_NOTE = 100
EXCERPT_BYTES = 400
_HEADING = (
    "The conversation was rewound to this point, but these calls were made after it, and were not undone. "
    "Do not repeat one unless the user asks for that."
)
_MAY_HAVE_RUN = (pb.TOOL_STATUS_OK, pb.TOOL_STATUS_ERROR, pb.TOOL_STATUS_TIMEOUT, pb.TOOL_STATUS_UNKNOWN)


@dataclass
class _Call:
    """A call that was made after the cut."""

    tool_name: str
    arguments: str
    dispatched: bool = False
    tool: BoundTool | None = None
    """As its run knew it. History that was copied or supplied does not say."""
    status: str = "had not ended"
    result: str | None = None

    def end(self, result: pb.ToolResult) -> None:
        self.tool_name = result.tool_name or self.tool_name
        self.status = STATUS_FIELDS[result.status]
        self.result = clip(text_of(result.content, "\n"), EXCERPT_BYTES)

    def describe(self) -> str:
        facts = {"tool": self.tool_name, "arguments": self.arguments, "status": self.status, "result": self.result}
        return orjson.dumps(facts).decode()


@dataclass
class Effects:
    """What a fork must know of the part that it cuts off."""

    notes: list[pb.Message]
    guarded_tools: set[str]


class CutOffCalls:
    """Reads a session's log, and keeps the calls that come after a sequence."""

    def __init__(self, log: Log, key: SessionRef, cut: int) -> None:
        self.sequence = 0
        """How far the log has been read."""
        self._log = log
        self._key = key
        self._cut = cut
        self._tools_by_run: dict[str, dict[str, BoundTool]] = {}
        self._latest_tools: dict[str, BoundTool] = {}
        self._calls: dict[str, _Call] = {}
        self._call_ids_by_approval: dict[str, str] = {}
        self._earlier_notes: list[pb.Message] = []
        self._guarded_tools: set[str] = set()

    async def effects(self) -> Effects:
        """Reads on to the log's end, so it can be asked again after the session has grown."""
        calls = await self._with_effects()
        lines = [call.describe() for call in calls]
        notes = list(self._earlier_notes)
        for start in range(0, len(lines), CALLS_PER_NOTE):
            text = "\n".join([_HEADING, *lines[start : start + CALLS_PER_NOTE]])
            notes.append(pb.Message(role=pb.ROLE_NOTE, label=NOTE_LABEL, content=[pb.Block(text=text)]))
        return Effects(notes, self._guarded_tools | {call.tool_name for call in calls})

    async def _with_effects(self) -> list[_Call]:
        """The dispatched calls that were not read-only. A sub-agent's stand in the place of the call that made it."""
        async for record in self._log.records(self._key, self.sequence):
            self._read(record)
        found = []
        for call_id, call in self._calls.items():
            tool = call.tool or self._latest_tools.get(call.tool_name)
            if not call.dispatched or (tool is not None and not _has_effects(tool)):
                continue
            if tool is not None and tool.source != DELEGATE:
                found.append(call)
                continue
            child = CutOffCalls(self._log, SessionRef(self._key.tenant, derived_id("ses", call_id)), 0)
            found += await child._with_effects()
            if call.result is None:
                # A sub-agent that is still at work may yet call any of its tools.
                tools = child._latest_tools or self._latest_tools
                self._guarded_tools.update(name for name, each in tools.items() if _has_effects(each))
            if call.result is None or not child.sequence:
                found.append(call)
        return found

    def _read(self, record: Record) -> None:
        event = record.event
        self.sequence = event.sequence
        if record.HasField("plan"):
            self._tools_by_run[event.run_id] = {tool.definition.name: tool for tool in record.plan.tools}
            self._latest_tools |= self._tools_by_run[event.run_id]
        if event.sequence <= self._cut:
            return
        self._guarded_tools.update(record.guarded_tools)
        match event.WhichOneof("kind"):
            case "tool_started":
                started = event.tool_started
                call = _Call(started.tool_name, clip(started.arguments_json, EXCERPT_BYTES))
                call.tool = self._tools_by_run[event.run_id].get(started.tool_name)
                self._calls[started.call_id] = call
            case "approval_requested":
                self._call_ids_by_approval[event.approval_requested.approval_id] = event.approval_requested.call_id
            case "approval_decided" if edited := event.approval_decided.arguments_json:
                # A sub-agent's call is not among this session's.
                if approved := self._calls.get(self._call_ids_by_approval[event.approval_decided.approval_id]):
                    approved.arguments = clip(edited, EXCERPT_BYTES)
            case "tool_dispatched":
                self._calls[event.tool_dispatched.call_id].dispatched = True
            case "tool_ended":
                self._calls[event.tool_ended.result.call_id].end(event.tool_ended.result)
            case "message_added" if event.message_added.role == pb.ROLE_NOTE:
                if event.message_added.label in (NOTE_LABEL, "late_result"):
                    self._earlier_notes.append(event.message_added)
            case "message_added" if not event.run_id:
                self._read_history(event.message_added)

    def _read_history(self, message: pb.Message) -> None:
        """Copied or supplied history has no record of dispatch, so a call's status must tell."""
        for request in calls_of(message.content):
            self._calls[request.call_id] = _Call(request.tool_name, clip(request.arguments_json, EXCERPT_BYTES))
        for block in message.content:
            if call := self._calls.get(block.tool_result.call_id):
                call.dispatched = block.tool_result.status in _MAY_HAVE_RUN
                call.end(block.tool_result)


def _has_effects(tool: BoundTool) -> bool:
    """A read-only tool whose tier a rule has raised counts as one that has."""
    return tool.definition.tier != pb.TIER_READ_ONLY
