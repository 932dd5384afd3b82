"""Reads what a run did, and what was done to it from outside, out of its log. Both sides of a case are read so."""

from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.policy.gates import blocked_text
from turnwire_server.session import arguments, asides
from turnwire_server.session.bound_tools import DELEGATE, tool_id
from turnwire_server.session.compacted import SCHEDULED_LABEL, is_note
from turnwire_server.session.content import seconds_of
from turnwire_server.session.fold import fold, is_understood
from turnwire_server.session.record_pb2 import BoundTool, Record
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Denial
from turnwire_server.store.passages import Conversations
from turnwire_server.util.errors import Refused, SessionTooNew
from turnwire_server.util.ids import derived_id

MAX_BYTES = 64 << 20
DELETED = "SESSION_NOT_FOUND"
_OUTSIDE_DENIALS = tuple(blocked_text(Denial(gate, "")).partition('"reason"')[0] for gate in ("hook", "kill_switch"))
"""How the results begin of the gates that a rehearsal cannot judge again."""
_NO_REPLY = (pb.MODEL_STOP_INTERRUPTED, pb.MODEL_STOP_ERROR)

Key = tuple[str, bytes]
"""A tool's identity, and the digest of some arguments."""


def key_of(tool: BoundTool, arguments_json: str) -> Key:
    return tool_id(tool), arguments.digest(arguments_json)


class Asked(NamedTuple):
    """An approval, with the arguments that it showed."""

    arguments_json: str
    decision: pb.ApprovalDecided


@dataclass(slots=True)
class RecordedCall:
    """A call of the run or of one of its sub-agents."""

    tool: BoundTool
    started: Record
    arguments_json: str
    """As they were last, after any hook or edit."""
    approvals: list[Asked] = field(default_factory=list)
    ended: Record | None = None
    was_sent: bool = False
    was_stopped_outside: bool = False
    """It was not sent, for a cause that is not the agent's or a rule's: a hook, a kill switch, a steer, or no host."""

    @property
    def id(self) -> str:
        return self.started.event.tool_started.call_id


class Arrival(NamedTuple):
    """Input, an aside, an app's message or a late result, which came once the run had taken so many steps."""

    steps: int
    record: Record


class Stop(NamedTuple):
    """An abort, a pause or the end of a run's time, which came once it had so many whole replies."""

    steps: int
    reason: pb.StopReason.ValueType


class Recording:
    """One run, with its sub-agents."""

    def __init__(self, before: SessionState, started: SessionState) -> None:
        assert started.run is not None
        self.before = before
        """Its session just before it began."""
        self.as_started = self.run = started.run
        self.user_spoke_at = started.user_spoke_at
        self.input: list[pb.Block] = []
        self.calls: dict[str, RecordedCall] = {}
        self.arrivals: list[Arrival] = []
        self.stops: dict[str, Stop] = {}
        """By the id of its session, or of a sub-agent's."""
        self.run_ids = [self.run.id]
        self.obstacle = ""
        """Why it cannot be rehearsed."""
        self._awaited: dict[str, RecordedCall] = {}
        self._replied_steps: dict[str, int] = {}
        self._follows_queued_input = False
        self._size = 0

    async def take(self, reader: Conversations, state: SessionState, record: Record) -> None:
        """Takes each later record of its session, once that has been folded into `state`."""
        self.run = state.last_run or self.run
        self._take_own(record)
        await self._take_call(reader, state, record)

    def _take_own(self, record: Record) -> None:
        event, steps = record.event, self.run.receipt.steps
        message = event.message_added
        if event.HasField("input_queued"):
            is_early = self.run.open_step is not None and not event.input_queued.steer
            self.arrivals.append(Arrival(steps - is_early, self._kept(record)))
        elif asides.is_aside(message) or message.role == pb.ROLE_APP or (message.role and record.call_id):
            self.arrivals.append(Arrival(steps, self._kept(record)))
        elif message.role == pb.ROLE_USER and not self._follows_queued_input:
            self.input = list(self._kept(record).event.message_added.content)
        elif is_note(message, SCHEDULED_LABEL):
            self.input = list(self._kept(record).event.message_added.content[1:])
        self._follows_queued_input = event.HasField("input_applied")

    async def _take_call(self, reader: Conversations, state: SessionState, record: Record) -> None:
        event, run = record.event, state.run
        match event.WhichOneof("kind") if self._size <= MAX_BYTES else None:
            case "message_added" if any(each.HasField("provider_tool_use") for each in event.message_added.content):
                self.obstacle = "its provider ran tools of its own, which a rehearsal can neither run nor replay"
            case "model_call_ended" if run and event.model_call_ended.stop not in _NO_REPLY:
                self._replied_steps[run.id] = run.receipt.steps
            case "run_ended" if (ended := state.last_run) and ended.id == event.run_id and _was_cut_off(ended, event):
                stop = Stop(self._replied_steps.get(ended.id, 0), event.run_ended.receipt.stop_reason)
                self.stops[ended.info.session_id] = stop
            case "tool_started" if run and (tool := run.tools.get(event.tool_started.tool_name)):
                started = event.tool_started
                self.calls[started.call_id] = RecordedCall(tool, self._kept(record), started.arguments_json)
            case "approval_requested" if not record.call_id:
                self._asked(event.approval_requested)
            case "approval_decided" if call := self._awaited.pop(event.approval_decided.approval_id, None):
                call.approvals[-1].decision.MergeFrom(event.approval_decided)
                call.arguments_json = event.approval_decided.arguments_json or call.arguments_json
            case "tool_dispatched":
                call = self.calls[event.tool_dispatched.call_id]
                if call.tool.source == DELEGATE and not call.was_sent:
                    await self._take_sub_agent(reader, call.id)
                call.was_sent = True
            case "tool_ended" if call := self.calls.get(event.tool_ended.result.call_id):
                call.ended = self._kept(record)
                call.was_stopped_outside = _was_stopped_outside(state, record)
                never_ran = event.tool_ended.result.status in (pb.TOOL_STATUS_BLOCKED, pb.TOOL_STATUS_SKIPPED)
                if call.approvals and (last := call.approvals[-1].decision).verdict == pb.VERDICT_WITHDRAWN:
                    # Replayed, the withdrawal must tell the model what the steer or the abort did.
                    last.reason = event.tool_ended.result.content[0].text.removeprefix("Not run: ").removesuffix(".")
                call.was_sent &= not (never_ran or event.tool_ended.unreachable)

    def _asked(self, approval: pb.Approval) -> None:
        """An approval that only takes another's place, or shows a new preview, counts as the same one."""
        call = self._awaited[approval.approval_id] = self.calls[approval.call_id]
        is_replaced = call.approvals and call.approvals[-1].decision.verdict == pb.VERDICT_WITHDRAWN
        if is_replaced or approval.cause == pb.APPROVAL_CAUSE_PREVIEW_CHANGED:
            call.approvals[-1].decision.ClearField("reason")
        else:
            call.approvals.append(Asked(approval.arguments_json, pb.ApprovalDecided()))

    async def _take_sub_agent(self, reader: Conversations, call_id: str) -> None:
        self.run_ids.append(derived_id("run", call_id))
        async for state, record in folded(reader, derived_id("ses", call_id)):
            await self._take_call(reader, state, record)

    def _kept(self, record: Record) -> Record:
        """A copy, since a record keeps all of its append in memory."""
        self._size += record.ByteSize()
        if self._size > MAX_BYTES:
            self.obstacle = f"its input, calls and results take over {MAX_BYTES >> 20} MiB"
            return Record()
        return Record.FromString(record.SerializeToString())


def _was_cut_off(run: Run, end: pb.Event) -> bool:
    reason, left = end.run_ended.receipt.stop_reason, run.seconds_left(seconds_of(end))
    is_late = reason == pb.STOP_REASON_BUDGET_EXCEEDED and left is not None and left <= 0
    return is_late or reason in (pb.STOP_REASON_ABORTED, pb.STOP_REASON_PAUSED)


def _was_stopped_outside(state: SessionState, record: Record) -> bool:
    ended = record.event.tool_ended
    result = ended.result
    if state.run is None or state.run.calls[result.call_id].token:
        return False
    if result.status == pb.TOOL_STATUS_BLOCKED:
        return result.content[0].text.startswith(_OUTSIDE_DENIALS)
    return ended.unreachable or (state.stopping() and not (result.repeat_of_call_id or ended.invalid))


@contextmanager
def unless_deleted() -> Iterator[None]:
    """Passes over a session that goes while it is read."""
    try:
        yield
    except Refused as refusal:
        if refusal.reason != DELETED:
            raise


def _fold(state: SessionState, session_id: str, record: Record) -> None:
    if not is_understood(record):
        raise SessionTooNew(session_id, record.event.sequence)
    fold(state, record)


async def folded(reader: Conversations, session_id: str) -> AsyncIterator[tuple[SessionState, Record]]:
    """A session's records, each with the one state that it has just been folded into."""
    state = SessionState()
    async for record in reader.records(session_id):
        _fold(state, session_id, record)
        yield state, record


async def recordings(
    reader: Conversations, session_id: str, run_ids: Collection[str], start: SessionState
) -> AsyncGenerator[Recording, None]:
    """Those of these runs of a session, oldest first, in one pass from `start`. The last may not have ended."""
    state = start.copy()
    recording: Recording | None = None
    left = len(run_ids)
    async for record in reader.records(session_id, state.sequence):
        before = state.copy() if record.event.run_id in run_ids and record.event.HasField("run_started") else None
        _fold(state, session_id, record)
        if before is not None:
            recording = Recording(before, state.copy())
        elif recording is not None:
            await recording.take(reader, state, record)
            if state.run is None:
                yield recording
                recording, left = None, left - 1
                if not left:
                    return
    if recording is not None:
        yield recording
