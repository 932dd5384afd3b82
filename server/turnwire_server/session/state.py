"""What the log says about a session. Only `fold` changes it."""

import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import Plan

INTENT = "_i"


@dataclass
class Call:
    request: pb.ToolCall
    started: pb.ToolStarted | None = None
    token: str = ""
    """Of its latest delivery. Once it has one, the call may have taken effect."""
    executor: str = ""
    deliveries: int = 0
    dispatched_at: float = 0
    returned: pb.CallResult | None = None
    result: pb.ToolResult | None = None
    invalid: bool = False

    @property
    def id(self) -> str:
        return self.request.call_id

    @property
    def tool_name(self) -> str:
        return (self.started or self.request).tool_name

    @cached_property
    def identity(self) -> int:
        """Equal for calls that differ only in key order, spacing or stated intent."""
        try:
            arguments = json.loads(self.request.arguments_json)
            arguments.pop(INTENT, None)
            return hash((self.request.tool_name, json.dumps(arguments, sort_keys=True)))
        except (ValueError, TypeError, AttributeError, RecursionError):
            return hash((self.request.tool_name, self.request.arguments_json))


@dataclass(slots=True)
class ApprovalState:
    """An approval, and what became of it."""

    request: pb.Approval
    call_id: str
    """The call of this run that waits: for a sub-agent's approval, the one that delegated."""
    lifts_guard: bool
    decision: pb.ApprovalDecided | None = None

    @property
    def expires_at(self) -> float:
        return self.request.expire_time.ToMilliseconds() / 1000


class LateResult(NamedTuple):
    call: pb.ToolStarted
    returned: pb.CallResult


class FailedAttempt(NamedTuple):
    cause: pb.FailureCause.ValueType
    wait: float


@dataclass(slots=True, eq=False)
class Run:
    info: pb.RunInfo
    plan: Plan
    receipt: pb.Receipt = field(default_factory=pb.Receipt)
    """The running totals. `receipt.finish` completes them."""
    started_at: float = 0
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

    open_step: pb.Step | None = None
    calls: dict[str, Call] = field(default_factory=dict)
    """Those of the open step, in the order asked."""
    approvals: dict[str, ApprovalState] = field(default_factory=dict)
    """The open step's, by approval id."""
    step_results: dict[str, pb.ToolResult | None] = field(default_factory=dict)
    """By name, for finished steps that no model chose. None for one that made no call."""
    model_calls: int = 0
    model_call_sequence: int = 0
    open_model_call: pb.ModelCallStarted | None = None

    text: str = ""
    output_json: str = ""
    replied: bool = False
    """The latest step added a message."""
    fell_silent: bool = False
    """The latest step added none, and nothing has been said since."""
    reminders: Counter[str] = field(default_factory=Counter)
    leaks: Counter[str] = field(default_factory=Counter)
    leaky_model_call: int = 0
    overflows: int = 0
    overflow: pb.Failure | None = None
    """The provider's complaint, until compaction answers it."""
    invalid_steps: int = 0
    failure_streaks: Counter[str] = field(default_factory=Counter)
    repeats: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By call identity: the hash of its latest result, and how often in a row it gave that."""

    @property
    def id(self) -> str:
        return self.info.run_id

    def open_calls(self) -> list[Call]:
        return [call for call in self.calls.values() if call.result is None]

    def pending_approvals(self) -> list[ApprovalState]:
        return [approval for approval in self.approvals.values() if approval.decision is None]

    def seconds_left(self, now: float) -> float | None:
        """Of the time budget, if there is one. Negative once it is overdrawn."""
        budget = self.plan.agent.budget
        active = now - self.started_at - self.suspended_seconds
        return budget.max_seconds - active if budget.HasField("max_seconds") else None

    def due_at(self) -> float | None:
        """When a waiting run needs a worker even if nobody acts."""
        if self.info.state == pb.RUN_STATE_AWAITING_RETRY:
            return self.retry_at
        if self.info.state == pb.RUN_STATE_AWAITING_APPROVAL:
            return min(approval.expires_at for approval in self.pending_approvals())
        return None


@dataclass(slots=True, eq=False)
class SessionState:
    sequence: int = 0
    run: Run | None = None
    queue: list[Run] = field(default_factory=list)
    last_run: Run | None = None
    """The latest agent run to have started."""
    inputs: dict[str, pb.InputQueued] = field(default_factory=dict)

    history: list[pb.Message] = field(default_factory=list)
    """What the model is shown. It only grows, until compaction replaces the list."""
    held_back: list[pb.Message] = field(default_factory=list)
    """App messages that came between calls and their results."""
    awaits_model: bool = False
    reported_tokens: int = 0
    reported_length: int = 0
    """How much of the history the provider's `reported_tokens` covers."""
    context_note: str = ""
    todos: list[pb.Todo] = field(default_factory=list)
    skills: list[str] = field(default_factory=list)

    granted_tools: set[str] = field(default_factory=set)
    guarded_tools: set[str] = field(default_factory=set)
    """Their last outcome is unknown, so their next call needs approval."""
    unanswered: dict[str, pb.ToolStarted] = field(default_factory=dict)
    """Calls that ended unknown, by the token under which a result may still come."""
    unknown_plans: dict[str, Plan] = field(default_factory=dict)
    """By call id: the plan of the run that left it unknown, whose hooks a late result must pass."""
    late_results: dict[str, LateResult] = field(default_factory=dict)
    """By call id, until the model has been told."""

    def is_guarded(self, tool_name: str) -> bool:
        """An approval lifts a guard for later steps. Any call of its own step may still be the repeat."""
        asked = self.run.approvals.values() if self.run else ()
        lifted = (approval.request.tool_name for approval in asked if approval.lifts_guard)
        return tool_name in self.guarded_tools or tool_name in lifted

    def find_run(self, run_id: str) -> Run | None:
        """The live or queued run with this id."""
        if self.run and self.run.id == run_id:
            return self.run
        return next((run for run in self.queue if run.id == run_id), None)

    def steered(self) -> bool:
        """A steer that outlasts a pause is for the next run with a model, and stops no other."""
        waiting = any(queued.steer for queued in self.inputs.values())
        return waiting and self.run is not None and self.run.info.kind == pb.RUN_KIND_AGENT

    def call_holding(self, token: str) -> Call | None:
        """The open call that still waits for a result under this token."""
        calls = self.run.open_calls() if self.run else ()
        return next((call for call in calls if call.token == token and call.returned is None), None)
