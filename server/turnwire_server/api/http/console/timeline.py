"""Turns events into the entries of a timeline: messages, each call of a model or a tool, and notices."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from turnwire import v1 as pb
from turnwire_server.session.bound_tools import DELEGATE
from turnwire_server.session.call_messages import settled_by
from turnwire_server.session.content import is_skipped_repeat, late_result_of
from turnwire_server.session.pending import Pending, opened_by
from turnwire_server.session.questions import question_of
from turnwire_server.session.waits import Wait
from turnwire_server.util.approval_wording import grounds, has_new_preview
from turnwire_server.util.ids import derived_id
from turnwire_server.util.wording import attachment, count, real_outcome, settled, with_reason, word

MAX_CHARACTERS = 20_000
"""Of one text on a timeline. The CLI and the SDK give the rest."""
_OUTCOMES = {pb.TOOL_STATUS_OK: "succeeded", pb.TOOL_STATUS_ERROR: "failed"}
_ANSWERS = {pb.TOOL_STATUS_OK: "Answered", pb.TOOL_STATUS_ERROR: "Declined"}


class Part(NamedTuple):
    """A piece of a message or of a result. `kind` is "text", "thinking" or "attachment"."""

    kind: str
    text: str


@dataclass
class Entry:
    """One row of a timeline, under the event that began it."""

    kind: ClassVar[str]
    sequence: int = field(default=0, kw_only=True)
    step: int = field(default=0, kw_only=True)
    milliseconds: int | None = field(default=None, kw_only=True)
    is_hit: bool = field(default=False, kw_only=True)
    """It shows the event that a search found."""


@dataclass
class MessageEntry(Entry):
    """A message."""

    kind = "message"
    role: str
    label: str
    parts: list[Part]


@dataclass
class ModelCall(Entry):
    """A request to a model, and how it ended."""

    kind = "model_call"
    started: pb.ModelCallStarted
    ended: pb.ModelCallEnded | None = None


@dataclass
class ToolCall(Entry):
    """A call of a tool, from the model's request to its result. It is timed from its last dispatch."""

    kind = "tool_call"
    name: str
    intent: str
    arguments: str
    status: str = "running"
    gates: list[str] = field(default_factory=list)
    result: list[Part] = field(default_factory=list)
    settlement: str = ""
    """If it ended unknown: who has said what really happened."""
    outcome: str = ""
    """What that was: "succeeded", "failed" or "in doubt"."""
    late_result: list[Part] = field(default_factory=list)
    child_run_id: str = ""
    dispatched_at: int | None = None
    has_ended: bool = False


@dataclass
class Notice(Entry):
    """Something else that happened, in a sentence."""

    kind = "notice"
    text: str
    tone: str = "plain"
    run_id: str = ""
    """Set at the end of a run, and for a later start."""
    time: Timestamp | None = None
    """Ends the sentence."""
    quote: str = ""
    receipt: pb.Receipt | None = None


class Timeline:
    """Collects entries from events in order. It may begin anywhere in a session."""

    def __init__(self, hit: int = 0) -> None:
        """`hit` is the sequence of an event that a search found. Its message is not cut."""
        self._hit = hit
        self.entries: list[Entry] = []
        self.step = 0
        self.sequence = 0
        self._model_call: ModelCall | None = None
        self._calls: dict[str, ToolCall] = {}
        self._pending = Pending()
        self._unread: dict[str, Entry] = {}
        """The notices of steers and follow-ups, by input id, until each is shown as a message instead."""

    def add(self, event: pb.Event) -> None:
        if not event.sequence:
            return
        self.sequence = event.sequence
        kind = event.WhichOneof("kind") or ""
        wait = self._pending.add(event) or opened_by(event)
        if kind == "step_started":
            self.step = event.step_started.number
        is_hit = event.sequence == self._hit
        self.take_late_result(event.message_added)
        if entry := self._new_entry(kind, event):
            entry.is_hit = is_hit
            entry.sequence = event.sequence
            entry.step = self.step
            self.entries.append(entry)
            if kind == "input_queued":
                self._unread[event.input_queued.input_id] = entry
        elif notice := self._unread.pop(event.input_applied.input_id, None):
            self.entries.remove(notice)
        elif kind == "model_call_ended" and self._model_call:
            self._model_call.ended = event.model_call_ended
            self._model_call.milliseconds = event.model_call_ended.latency_ms
        elif wait and wait.is_question:
            self._add_question(wait, event)
        elif call := self._calls.get(wait.request.call_id if wait else _call_named(event)):
            call.is_hit |= is_hit
            self._update(call, kind, event)

    def take_late_result(self, message: pb.Message) -> None:
        """A later run of the session may be the one that logs it."""
        if call := self._calls.get(message.late_result.call_id):
            call.late_result = parts(late_result_of(message).content)

    def has_open_call(self, through: int) -> bool:
        return any(call.sequence <= through and not call.has_ended for call in self._calls.values())

    def cut(self, through: int) -> None:
        """Drops the entries after an event. Earlier calls keep what later events said of them."""
        self.entries = [entry for entry in self.entries if entry.sequence <= through]
        self.sequence = min(self.sequence, through)

    def settle(self, settlements: Iterable[pb.Settlement]) -> None:
        """Takes a receipt's settlements too, since a sub-agent's call is settled in its parent's log."""
        for each in settlements:
            if (call := self._calls.get(each.call_id)) and call.status == "unknown":
                call.settlement = f"Its outcome was unknown. Later {settled(each)}"
                call.outcome = "in doubt" if each.in_doubt else _OUTCOMES.get(each.status, "unknown")
                call.late_result = call.late_result or parts([pb.Block(text=each.text)])

    def _new_entry(self, kind: str, event: pb.Event) -> Entry | None:
        limit = None if event.sequence == self._hit else MAX_CHARACTERS
        match kind:
            case "message_added" if content := parts(event.message_added.content, limit):
                return MessageEntry(word(pb.Role, event.message_added.role), event.message_added.label, content)
            case "model_call_started":
                self._model_call = ModelCall(event.model_call_started)
                return self._model_call
            case "tool_started":
                started = event.tool_started
                call = ToolCall(started.tool_name, _clipped(started.intent), _clipped(started.arguments_json))
                self._calls[started.call_id] = call
                return call
            case "call_unknown" if event.call_unknown.child_run_id:
                lost = event.call_unknown
                call = ToolCall(lost.tool_name, _clipped(lost.intent), _clipped(lost.arguments_json), "unknown")
                call.child_run_id = lost.child_run_id
                call.has_ended = True
                self._calls[lost.call_id] = call
                return call
            case "approval_requested" if event.approval_requested.child_run_id:
                return Notice(f"A sub-agent asked for approval of {event.approval_requested.tool_name}.", "attention")
            case "call_waiting" if event.call_waiting.child_run_id and (asked := event.call_waiting.question).kind:
                return Notice(f"For a sub-agent, {_asks(asked)}", "attention")
        return _notice(kind, event)

    def _add_question(self, wait: Wait, event: pb.Event) -> None:
        """It is shown on the call that needs the answer."""
        if (call := self._calls.get(question_of(wait).call_id)) is None:
            return
        if opened_by(event):
            call.status = wait.kind.status
            call.gates.append(_asks(question_of(wait)))
            return
        answer = _ANSWERS.get(event.tool_returned.status)
        call.gates.append(f"{answer} by {event.tool_returned.resolved_by}" if answer else "Not answered")
        others = (question_of(each).call_id for each in self._pending if each.is_question)
        if call.status == wait.kind.status and question_of(wait).call_id not in others:
            call.status = "running"

    def _update(self, call: ToolCall, kind: str, event: pb.Event) -> None:
        if wait := opened_by(event):
            call.status = wait.kind.status
        match kind:
            case "approval_requested":
                approval = event.approval_requested
                call.gates.append(f"Approval needed: {approval.reason}")
                if has_new_preview(approval):
                    call.gates += [f"Was: {_clipped(approval.earlier_preview)}", f"Now: {_clipped(approval.preview)}"]
                for label, lines in grounds(approval).items():
                    call.gates += [f"{label.capitalize()}: {line}" for line in lines]
            case "approval_decided":
                decided = event.approval_decided
                by = f" by {decided.approver or decided.principal}" if decided.principal else ""
                call.gates.append(with_reason(word(pb.Verdict, decided.verdict).capitalize() + by, decided.reason))
                if decided.arguments_json:
                    call.gates.append(f"The approver changed the arguments, which were {call.arguments}")
                    call.arguments = _clipped(decided.arguments_json)
            case "tool_dispatched":
                call.status = "running"
                call.dispatched_at = event.time.ToMilliseconds()
                if call.name == DELEGATE:
                    call.child_run_id = derived_id("run", event.tool_dispatched.call_id)
                if event.tool_dispatched.delivery > 1:
                    call.gates.append("Sent again, after its host was lost")
            case "tool_returned" if call.status == "unknown":
                late = event.tool_returned
                self.settle([pb.Settlement(call_id=late.call_id, status=late.status, settled_by=settled_by(late))])
            case "tool_returned" if by := event.tool_returned.resolved_by:
                call.gates.append(with_reason(f"Resolved by {by}", real_outcome(event.tool_returned.status)))
            case "tool_ended":
                ended = event.tool_ended
                call.has_ended = True
                call.status = "in doubt" if ended.result.in_doubt else word(pb.ToolStatus, ended.result.status)
                if ended.result.in_doubt:
                    call.gates.append("It failed, and may have taken effect first")
                if is_skipped_repeat(ended.result):
                    call.gates.append(f"Not run: it repeats {ended.result.repeat_of_call_id}")
                call.result = parts(ended.result.content)
                call.child_run_id = ended.child_run.run_id
                if call.dispatched_at is not None:
                    call.milliseconds = max(0, event.time.ToMilliseconds() - call.dispatched_at)


def _asks(question: pb.Question) -> str:
    return f"MCP server {question.mcp_server} asked the user: {question.message}"


def _call_named(event: pb.Event) -> str:
    return event.tool_dispatched.call_id or event.tool_returned.call_id or event.tool_ended.result.call_id


def _notice(kind: str, event: pb.Event) -> Notice | None:
    match kind:
        case "run_queued":
            return Notice("Queued behind another run of this session.")
        case "run_scheduled":
            return Notice("A later start was stored, due", run_id=event.run_id, time=event.run_scheduled.start_time)
        case "handed_off":
            handed = event.handed_off
            text = f"{handed.from_agent or 'The inline agent'} handed off to {handed.to_agent}@{handed.to_version}"
            return Notice(text, "busy", quote=_clipped(handed.note))
        case "step_started" if event.step_started.name:
            return Notice(f"Step {event.step_started.name}")
        case "input_queued":
            text = " ".join(part.text for part in parts(event.input_queued.content))
            return Notice(f"{'Steered' if event.input_queued.steer else 'Followed up'}, not yet read: {text}", "busy")
        case "input_discarded":
            return Notice(with_reason("Queued input was discarded", event.input_discarded.reason), "attention")
        case "model_switched":
            switch = event.model_switched
            return Notice(f"Fell back from {switch.from_model} to {switch.to_model}.", "attention")
        case "retry_scheduled":
            return Notice(with_reason("A retry was scheduled", event.retry_scheduled.error.message), "attention")
        case "compacted":
            sizes = event.compacted
            return Notice(f"The history was compacted from {sizes.tokens_before:,} tokens to {sizes.tokens_after:,}.")
        case "leak_detected":
            return Notice(f"The reply leaked the model's internal format: {event.leak_detected.action}.", "attention")
        case "abort_requested" | "pause_requested":
            stop = getattr(event, kind)
            return Notice(with_reason(f"{stop.principal} asked to {kind.partition('_')[0]}", stop.reason), "attention")
        case "skills_changed":
            return Notice(f"Skills: {', '.join(event.skills_changed.names) or 'none'}")
        case "tools_added":
            return Notice(f"The run now has the tools of {event.tools_added.mcp_server}.")
        case "warning":
            return Notice(event.warning.message, "attention")
        case "run_ended":
            receipt = event.run_ended.receipt
            ending = with_reason(word(pb.StopReason, receipt.stop_reason).capitalize(), receipt.error.message)
            return Notice(ending, "bad" if receipt.HasField("error") else "plain", event.run_id, receipt=receipt)
    return None


def parts(blocks: Iterable[pb.Block], limit: int | None = MAX_CHARACTERS) -> list[Part]:
    """What there is to read in some blocks. Calls and results have entries of their own."""
    found = []
    for block in blocks:
        match block.WhichOneof("kind"):
            case "text" | "thinking" as kind if text := getattr(block, kind):
                found.append(Part(kind, _clipped(text, limit)))
            case "image" | "document" | "blob":
                found.append(Part("attachment", attachment(block)))
                if start := block.blob.text_start:
                    found.append(Part("text", _clipped(f"{start}…", limit)))
            case "provider_tool_use" if block.provider_tool_use.input_json:
                use = block.provider_tool_use
                found.append(Part("attachment", _clipped(f"{use.tool_name} {use.input_json}", limit)))
    return found


def _clipped(text: str, limit: int | None = MAX_CHARACTERS) -> str:
    if limit is None or len(text) <= limit:
        return text
    return f"{text[:limit]}\n[… and {count(len(text) - limit, 'more character')}]"
