"""What the log says about a session: its runs, its history and its open calls. Only the fold changes it.

All of it is plain data that depends on the log alone. Protobuf messages and tuples in it are never changed in place,
except for a run's receipt, so `SessionState.copy` can share them.
"""

import json
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar, get_origin

from turnwire import v1 as pb
from turnwire_server.session import run_states
from turnwire_server.session.record_pb2 import (
    BoundTool,
    ContextNote,
    Plan,
    Reduction,
    Refusal,
    ResolvableCall,
    Workaround,
)

INTENT = "_i"
"""The argument in which a model says why it makes a call."""
INHERITED = ""
"""The cause of a guard that no call of this session can settle, as in a fork. Only an approval lifts it."""
_SORTED_JSON = json.JSONEncoder(sort_keys=True)
Part = TypeVar("Part")


def _copy(original: Part) -> Part:
    """A copy of a dataclass that has lists, dicts and sets of its own, and shares their items."""
    kind: type = type(original)
    copy: Part = object.__new__(kind)
    copy.__dict__ = values = dict(vars(original))
    for name in _container_fields(kind):
        values[name] = values[name].copy()
    return copy


@cache
def _container_fields(kind: Any) -> list[str]:
    return [each.name for each in fields(kind) if get_origin(each.type) in (list, dict, set)]


@dataclass
class Call:
    """One use of a tool, from the model's request to its result."""

    request: pb.ToolCall
    started: pb.ToolStarted | None = None
    """The call as its tool will receive it, once it has been validated and hooked."""
    token: str = ""
    """Names its latest delivery. Once it has one, the call may have taken effect."""
    executor: str = ""
    """The host instance or other source that the latest delivery went to."""
    deliveries: int = 0
    """How often it may have run."""
    dispatches: int = 0
    """How often it was sent, counting the times that it was handed back."""
    abandoned_deliveries: int = 0
    """Those that an orderly deploy cut short, which do not count against its limit."""
    handed_back: pb.ToolHandedBack | None = None
    """Set while it waits for another host, because its latest dispatch came to nothing."""
    dispatched_at: float = 0
    returned: pb.CallResult | None = None
    """An answer from its host that was stored while no worker was there to take it."""
    result: pb.ToolResult | None = None
    invalid: bool = False
    approval_reason: str | None = None
    """Why a before-hook wants it approved."""

    @cached_property
    def id(self) -> str:
        return self.request.call_id

    @property
    def tool_name(self) -> str:
        return (self.started or self.request).tool_name

    @cached_property
    def identity(self) -> bytes:
        """Equal for calls that differ only in key order, spacing or stated intent."""
        try:
            arguments = json.loads(self.request.arguments_json)
            arguments.pop(INTENT, None)
            canonical = _SORTED_JSON.encode(arguments)
        except (ValueError, TypeError, AttributeError, RecursionError):
            canonical = self.request.arguments_json
        return sha256(f"{self.request.tool_name}\0{canonical}".encode()).digest()


@dataclass
class ApprovalState:
    """An approval, and what became of it."""

    request: pb.Approval
    call_id: str
    """The call of this run that waits: for a sub-agent's approval, the one that delegated."""
    guard_causes: frozenset[str]
    """Why its tool was guarded when it was asked. A yes covers these, and no unknown outcome that comes later."""
    decision: pb.ApprovalDecided | None = None

    @property
    def lifts_guard(self) -> bool:
        return bool(self.guard_causes)

    @property
    def expires_at(self) -> float:
        return self.request.expire_time.ToMilliseconds() / 1000


class LateResult(NamedTuple):
    """The truth about a call that has already had its one result."""

    call: ResolvableCall
    output: pb.ToolOutput
    contradicts: bool = False
    """It is the host's own answer, and says the opposite of a result that someone supplied."""


class Resolution(NamedTuple):
    """What is remembered of a late or supplied result, so that a repeat can be told from a second, different one."""

    call: ResolvableCall
    digest: bytes
    is_error: bool
    resolved_by: str
    host_answered: bool


class Repeats(NamedTuple):
    """A digest of a call's latest result, and how often the call has given it since the run last made progress."""

    result: bytes
    times: int


class Situation(NamedTuple):
    """What changes during a session, and so is told to the model in context notes."""

    skills: Mapping[str, str] = {}
    """The instructions of each active skill, by name."""
    signals: Mapping[str, str] = {}
    guarded_tools: Set[str] = frozenset()


class Briefing(NamedTuple):
    """What the context notes in a history have told the model."""

    situation: Situation = Situation()
    instructions: Mapping[str, str] = {}
    """The latest that it was given for each skill, whether or not that is still active."""

    def note_for(self, now: Situation) -> ContextNote:
        """The fields of the note that brings the model from here to `now`."""
        new = {name: text for name, text in now.skills.items() if self.instructions.get(name) != text}
        return ContextNote(skills=now.skills, instructions=new, signals=now.signals, guarded_tools=now.guarded_tools)

    def after(self, note: ContextNote) -> "Briefing":
        instructions = {**self.instructions, **note.instructions}
        skills = {name: instructions.get(name, "") for name in note.skills}
        return Briefing(Situation(skills, dict(note.signals), frozenset(note.guarded_tools)), instructions)


class Healing(NamedTuple):
    """How far a step has come since its request was refused."""

    refusal: Refusal
    latest: Workaround
    is_unanswered: bool = False
    """The provider has neither taken nor refused `latest`, so that is still the one to try."""


class FailedAttempt(NamedTuple):
    """Why an attempt failed, and how long the run then waited."""

    cause: pb.FailureCause.ValueType
    wait: float
    rate_limited: bool = False
    orderly_shutdown: bool = False


@dataclass(eq=False)
class Run:
    """One turn of a session, from accepted input to receipt."""

    info: pb.RunInfo
    plan: Plan
    receipt: pb.Receipt = field(default_factory=pb.Receipt)
    """The running totals. `receipt.finish` completes them."""
    started_at: float = 0
    started_sequence: int = 0
    suspended_at: float = 0
    suspended_seconds: float = 0
    fence: int = 0
    """The sequence of the live attempt's first event, or 0 if no attempt is live."""
    retry_at: float = 0
    failed_attempts: list[FailedAttempt] = field(default_factory=list)
    """Failed attempts since the run last made progress."""
    abort: pb.StopRequested | None = None
    pausing: bool = False
    discarded_inputs: list[pb.InputQueued] = field(default_factory=list)
    """Steers and follow-ups that the run ended without reading. A retry of a dead letter gets them."""

    open_step: pb.Step | None = None
    calls: dict[str, Call] = field(default_factory=dict)
    """The open step's calls by id, in the order asked."""
    approvals: dict[str, ApprovalState] = field(default_factory=dict)
    """The open step's approvals, by id."""
    waits: dict[str, ResolvableCall] = field(default_factory=dict)
    """The open step's deferred calls and those of its sub-agents, by id."""
    supplied: dict[str, pb.ToolOutput] = field(default_factory=dict)
    """Results that were supplied for the open step's calls. One counts only once its call is in `waits`."""
    step_results: dict[str, pb.ToolResult | None] = field(default_factory=dict)
    """In a workflow or an invocation: each finished step's result, by its name. None if it made no call."""
    model_calls: int = 0
    model_call_sequence: int = 0
    open_model_call: pb.ModelCallStarted | None = None

    text: str = ""
    """The text of the latest reply."""
    output_json: str = ""
    replied: bool = False
    """The model has given a reply that is not empty in the latest step."""
    fell_silent: bool = False
    """The latest step's reply was empty, and the model has had no input or reminder since."""
    reminders: dict[str, int] = field(default_factory=dict)
    """How many second chances the model has had since the user last spoke, by label. Each note counts as one."""
    healing: Healing | None = None
    """Set from a refusal until the model replies or the user speaks."""
    invalid_steps: int = 0
    """Steps in a row whose calls were all invalid."""
    repeats: dict[bytes, Repeats] = field(default_factory=dict)
    """The latest calls since the run last made progress or the user spoke, by their identities."""
    earlier_calls: dict[bytes, None] = field(default_factory=dict)
    """The identities of the latest calls since the user spoke. Making one of these again is no progress."""

    def copy(self) -> "Run":
        run = _copy(self)
        run.receipt = pb.Receipt()
        run.receipt.CopyFrom(self.receipt)
        run.calls = {call_id: _copy(call) for call_id, call in self.calls.items()}
        run.approvals = {approval_id: _copy(approval) for approval_id, approval in self.approvals.items()}
        return run

    def tool(self, name: str) -> BoundTool | None:
        return next((tool for tool in self.plan.tools if tool.definition.name == name), None)

    @cached_property
    def id(self) -> str:
        return self.info.run_id

    def open_calls(self) -> list[Call]:
        return [call for call in self.calls.values() if call.result is None]

    def pending_approvals(self) -> list[ApprovalState]:
        return [approval for approval in self.approvals.values() if approval.decision is None]

    def seconds_left(self, now: float) -> float | None:
        """What is left of the time budget, if there is one. Negative once it is overdrawn."""
        budget = self.plan.agent.budget
        active = now - self.started_at - self.suspended_seconds
        return budget.max_seconds - active if budget.HasField("max_seconds") else None

    def pending_waits(self) -> list[ResolvableCall]:
        return [wait for call_id, wait in self.waits.items() if call_id not in self.supplied]

    def expiries(self) -> dict[str, float]:
        """All that the run waits for, by approval id or call id, and when each wait runs out."""
        approvals = {each.request.approval_id: each.expires_at for each in self.pending_approvals()}
        calls = {each.info.call_id: each.info.expire_time.ToMilliseconds() / 1000 for each in self.pending_waits()}
        return approvals | calls

    def due_at(self) -> float | None:
        """When a waiting run needs a worker even if nobody acts."""
        if self.info.state == run_states.AWAITING_RETRY:
            return self.retry_at
        return min(self.expiries().values()) if self.info.state in run_states.SUSPENDED else None


@dataclass(eq=False)
class SessionState:
    """A session as of the event `sequence`."""

    sequence: int = 0
    run: Run | None = None
    """The run whose turn it is. Others wait in `queue`."""
    queue: list[Run] = field(default_factory=list)
    last_run: Run | None = None
    """The latest agent run to have started."""
    inputs: dict[str, pb.InputQueued] = field(default_factory=dict)
    """Steers and follow-ups that no model has been given yet, by id."""

    history: list[pb.Message] = field(default_factory=list)
    """What the model is shown. It only grows, until compaction replaces the list."""
    held_back: list[pb.Message] = field(default_factory=list)
    """Messages that came between calls and their results. They join the history after those results."""
    awaits_model: bool = False
    """The history ends with something that the model has not answered."""
    reported_tokens: int = 0
    reported_length: int = 0
    """How much of the history the provider's `reported_tokens` covers."""
    briefing: Briefing = field(default_factory=Briefing)
    reductions: dict[str, Reduction] = field(default_factory=dict)
    """By model: what it has refused, and is no longer sent."""
    todos: list[pb.Todo] = field(default_factory=list)
    skills: list[str] = field(default_factory=list)

    granted_tools: set[str] = field(default_factory=set)
    """Tools of the tier `confirm_once` that have had their approval."""
    guards: dict[str, frozenset[str]] = field(default_factory=dict)
    """For each tool whose next call needs approval: the unknown calls that are the cause, or `INHERITED`."""
    unknown_calls: dict[str, ResolvableCall] = field(default_factory=dict)
    """Calls with an unknown outcome that nobody has resolved, by id."""
    reconciled: set[str] = field(default_factory=set)
    """Those of them that their tool has been asked about, in vain."""
    sole_executors: dict[str, str] = field(default_factory=dict)
    """By token: the host instance that had an unknown call's only delivery, and so can say that it never began."""
    late_results: dict[str, LateResult] = field(default_factory=dict)
    """By call id, until the model has been told."""
    resolutions: dict[str, Resolution] = field(default_factory=dict)
    cancelled_tokens: set[str] = field(default_factory=set)
    """Of calls that were told to stop and ended with no answer. A host that comes back with one is told again."""

    @property
    def guarded_tools(self) -> set[str]:
        return set(self.guards)

    def pending_calls(self) -> dict[str, ResolvableCall]:
        """Every call whose result someone can supply, by id."""
        if self.run is None or not self.run.waits:
            return dict(self.unknown_calls)
        return self.unknown_calls | {wait.info.call_id: wait for wait in self.run.pending_waits()}

    def copy(self) -> "SessionState":
        """A state that can be folded further while this one stays as it is. Ended runs never change, and are shared."""
        state = _copy(self)
        state.queue = [run.copy() for run in self.queue]
        if self.run is not None:
            state.run = self.run.copy()
            if self.last_run is self.run:
                state.last_run = state.run
        return state

    def is_guarded(self, tool_name: str) -> bool:
        """Whether a call of this tool needs approval because an earlier one has an unknown outcome.

        An approval lifts the guard only for later steps, since any call of its own step may be the repeat.
        """
        asked = self.run.approvals.values() if self.run else ()
        lifted = (approval.request.tool_name for approval in asked if approval.lifts_guard)
        return tool_name in self.guards or tool_name in lifted

    def find_run(self, run_id: str) -> Run | None:
        """The live or queued run with this id."""
        if self.run and self.run.id == run_id:
            return self.run
        return next((run for run in self.queue if run.id == run_id), None)

    def steered(self) -> bool:
        """Whether a steer waits for the live run. One that outlasts a pause stops no run that has no model."""
        waiting = any(queued.steer for queued in self.inputs.values())
        return waiting and self.run is not None and self.run.info.kind == pb.RUN_KIND_AGENT

    def stopping(self) -> bool:
        """Whether an abort or a steer has come, so that the live run should start no more calls."""
        return self.run is not None and (self.run.abort is not None or self.steered())

    def call_holding(self, token: str) -> Call | None:
        """The open call that still waits for its host's first answer under this token."""
        if self.run is None or not token:  # A call that is not dispatched has no token either.
            return None
        calls = (call for call in self.run.open_calls() if call.id not in self.run.waits)
        holding = (call for call in calls if call.token == token and call.handed_back is None)
        return next((call for call in holding if call.returned is None), None)
