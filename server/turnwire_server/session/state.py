"""What the log says about a session: its runs, its history and its open calls. Only the fold changes it.

All of it is plain data that depends on the log alone. The calls, tuples and protobuf messages in it are never changed
in place, except for a run's receipt, so `SessionState.copy` can share them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar, get_origin

from turnwire import v1 as pb
from turnwire_server.session import run_states
from turnwire_server.session.calls import DONE, SENT, Call
from turnwire_server.session.children import Traits, traits_of
from turnwire_server.session.record_pb2 import (
    BoundTool,
    ContextNote,
    Plan,
    Record,
    Reduction,
    Refusal,
    ResolvableCall,
    Workaround,
)
from turnwire_server.session.waits import Wait

REMEMBERED_CALLS = 512
"""How many past calls each of a state's records of them holds. It keeps the state of a long session small."""
Part = TypeVar("Part")
Key = TypeVar("Key")


def remember(latest: dict[Key, Part], key: Key, value: Part) -> None:
    """Add to a record of past calls, which forgets its oldest."""
    latest[key] = value
    if len(latest) > REMEMBERED_CALLS:
        del latest[next(iter(latest))]


def shallow_copy(original: Part) -> Part:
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


class LateResult(NamedTuple):
    """The truth about a call that has already had its one result."""

    call: ResolvableCall
    answer: Record
    """The `tool_returned` that brought it."""
    contradicts: bool = False
    """It is the host's own answer, and says the opposite of a result that someone supplied."""


class Resolution(NamedTuple):
    """What is remembered of a late or supplied result, so that a repeat can be told from a second, different one."""

    call: ResolvableCall
    digest: bytes
    is_error: bool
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


class Briefing(NamedTuple):
    """What the context notes in a history have told the model."""

    situation: Situation = Situation()
    instructions: Mapping[str, str] = {}
    """The latest that it was given for each skill, whether or not that is still active."""

    def note_for(self, now: Situation) -> ContextNote:
        """The fields of the note that brings the model from here to `now`."""
        new = {name: text for name, text in now.skills.items() if self.instructions.get(name) != text}
        return ContextNote(skills=now.skills, instructions=new, signals=now.signals)

    def after(self, note: ContextNote) -> "Briefing":
        instructions = {**self.instructions, **note.instructions}
        skills = {name: instructions.get(name, "") for name in note.skills}
        return Briefing(Situation(skills, dict(note.signals)), instructions)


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
    tools: Mapping[str, BoundTool]
    """The plan's tools, by name."""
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
    was_given_input: bool = False
    """It has been given a steer, a follow-up or an aside."""
    discarded_inputs: list[pb.InputQueued] = field(default_factory=list)
    """Steers and follow-ups that the run ended without reading. A retry of a dead letter gets them."""

    open_step: pb.Step | None = None
    calls: dict[str, Call] = field(default_factory=dict)
    """The open step's calls by id, in the order asked."""
    waits: dict[str, Wait] = field(default_factory=dict)
    """The open step's waits and those of its sub-agents, by id, answered or not."""
    step_results: dict[str, pb.ToolResult | None] = field(default_factory=dict)
    """In a workflow or an invocation: each finished step's result, by its name. None if it made no call."""
    shortened_call_ids: set[str] = field(default_factory=set)
    """The calls of those steps whose results are there only as excerpts."""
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
    stopped_child: pb.Failure | None = None
    """Why a provider's monitor stopped one of its sub-agents."""
    invalid_steps: int = 0
    """Steps in a row whose calls were all invalid."""
    repeats: dict[bytes, Repeats] = field(default_factory=dict)
    """The latest calls since the run last made progress or the user spoke, by their identities."""
    earlier_calls: dict[bytes, None] = field(default_factory=dict)
    """The identities of the latest calls since the user spoke. Making one of these again is no progress."""

    def copy(self) -> "Run":
        run = shallow_copy(self)
        run.receipt = pb.Receipt()
        run.receipt.CopyFrom(self.receipt)
        return run

    @cached_property
    def id(self) -> str:
        return self.info.run_id

    @property
    def traits(self) -> Traits:
        return traits_of(self.info)

    @property
    def must_end(self) -> bool:
        return self.abort is not None or self.stopped_child is not None

    @property
    def is_later_start(self) -> bool:
        return self.info.HasField("start_time")

    @property
    def withholds_grants(self) -> bool:
        """A rule's `grant_unattended` is for what a trusted caller began, and not for whoever speaks into that."""
        return self.plan.withholds_grants or self.was_given_input

    def open_calls(self) -> list[Call]:
        return [call for call in self.calls.values() if call.phase != DONE]

    def decided_approval(self, call: Call) -> pb.Approval | None:
        """The latest approval of a call, if that has been decided."""
        request = self.waits[call.wait_id].request if call.approval else None
        return request if isinstance(request, pb.Approval) else None

    def pending_waits(self) -> list[Wait]:
        return [wait for wait in self.waits.values() if wait.answer is None]

    def seconds_left(self, now: float) -> float | None:
        """What is left of the time budget, if there is one. Negative once it is overdrawn."""
        budget = self.plan.agent.budget
        active = now - self.started_at - self.suspended_seconds
        return budget.max_seconds - active if budget.HasField("max_seconds") else None

    def due_at(self) -> float | None:
        """When a waiting run needs a worker even if nobody acts."""
        if self.info.state == run_states.AWAITING_RETRY:
            return self.retry_at
        if self.info.state == run_states.SCHEDULED:
            return self.info.start_time.ToMicroseconds() / 1e6
        if self.info.state in run_states.SUSPENDED:
            return min(wait.expires_at for wait in self.pending_waits())
        return None


@dataclass(eq=False)
class SessionState:
    """A session as of the event `sequence`."""

    sequence: int = 0
    run: Run | None = None
    """The run whose turn it is. Others wait in `queue`."""
    queue: list[Run] = field(default_factory=list)
    scheduled: dict[str, Run] = field(default_factory=dict)
    """The later starts that wait for their time, by id. They are never changed in place."""
    turns_since_input: int = 0
    """How many turns the model has scheduled since the user last spoke."""
    last_run: Run | None = None
    """The latest agent run to have started."""
    handed_to: dict[str, str] = field(default_factory=dict)
    """By the agent that a start named, or that an inline one handed off to: the one that has the conversation now."""
    inputs: dict[str, pb.InputQueued] = field(default_factory=dict)
    """Steers and follow-ups that no model has been given yet, by id."""
    input_bytes: dict[str, int] = field(default_factory=dict)
    """The size of each. Measuring one copies it, so that is done once."""
    input_sequences: dict[str, int] = field(default_factory=dict)

    history: list[pb.Message] = field(default_factory=list)
    """What the model is shown. It only grows, until compaction replaces the list."""
    held_back: list[pb.Message] = field(default_factory=list)
    """Messages that came between calls and their results. They join the history after those results."""
    result_places: bytes = b""
    """Where the log has each result that has joined the history, as `numbering` packs them."""
    has_shortened_result: bool = False
    """The model has been given less than the whole of one."""
    attachments: dict[str, int] = field(default_factory=dict)
    """By the name of a document that the user sent: the latest message that has one."""
    awaits_model: bool = False
    """The history ends with something that the model has not answered."""
    reported_tokens: int = 0
    reported_length: int = 0
    """How much of the history the provider's `reported_tokens` covers."""
    model_refused: bool = False
    """The model's latest reply was a refusal."""
    briefing: Briefing = field(default_factory=Briefing)
    reductions: dict[str, Reduction] = field(default_factory=dict)
    """By model: what it has refused, and is no longer sent."""
    todos: list[pb.Todo] = field(default_factory=list)
    skills: list[str] = field(default_factory=list)

    granted_tools: dict[str, str] = field(default_factory=dict)
    """By the identity of a tool of the tier `confirm_once`, the run in which it last had its approval."""
    unseen_call_ids: set[str] = field(default_factory=set)
    """Calls whose effects, or whose sub-agents' effects, this session was not told of: cut off, or never reported."""
    withheld_call_ids: set[str] = field(default_factory=set)
    """Calls that are in the history without their arguments or their results, which a provider refused."""
    reviewed_ids: set[str] = field(default_factory=set)
    """The effects that no longer hold their tools' other calls: an approver said yes, or the session was told."""
    recap_due_at: int = 0
    """The sequence at which effects may have left the model's view, until the model is next asked."""
    had_recap: bool = False
    recap_was_refused: bool = False
    """A provider refused a request after a recap, perhaps for what that quoted."""
    user_spoke_at: float = 0
    """When the user's latest input was accepted, which may be long before a model is given it."""
    has_lost_key: bool = False
    """A fork has taken the session's key since its last run began, so the conversation has gone on there."""
    unknown_calls: dict[str, ResolvableCall] = field(default_factory=dict)
    """Calls with an unknown outcome that nobody has resolved, by id."""
    reconciled: set[str] = field(default_factory=set)
    """Those of them that their tool has been asked about, in vain."""
    late_results: dict[str, LateResult] = field(default_factory=dict)
    """By call id, until the model has been told."""
    resolutions: dict[str, Resolution] = field(default_factory=dict)
    """The latest results that came from outside their calls' attempts, by call id."""
    cancelled_tokens: dict[str, None] = field(default_factory=dict)
    """Of the latest calls that were told to stop and ended with no answer. A returning host is told again."""
    rating_digests: dict[str, bytes] = field(default_factory=dict)
    """Of the latest ratings, by run id."""

    def unsettled_call_ids(self) -> list[str]:
        """The calls that may yet turn out to have happened: a host can contradict whoever said that one failed."""
        denied = (id_ for id_, each in self.resolutions.items() if each.is_error and not each.host_answered)
        return [*self.unknown_calls, *self.late_results, *denied]

    def inheritance(self) -> Record:
        """What a sub-agent takes over. It will not be told how the unknown calls are settled."""
        unseen = self.unseen_call_ids.union(self.unsettled_call_ids())
        return Record(unseen_call_ids=sorted(unseen), reviewed_ids=sorted(self.reviewed_ids))

    def awaits_hooks(self) -> bool:
        """Whether it holds a result as its tool gave it, which may be long."""
        calls, waits = (self.run.calls.values(), self.run.waits.values()) if self.run else ((), ())
        is_supplied = any(wait.answer and wait.answer.HasField("returned") for wait in waits)
        return bool(self.late_results) or is_supplied or any(call.returned for call in calls)

    def pending_calls(self) -> dict[str, ResolvableCall]:
        """Every call whose result someone can supply, by id."""
        waits = self.run.pending_waits() if self.run else ()
        return self.unknown_calls | {wait.id: wait.resolvable for wait in waits if wait.resolvable}

    def copy(self) -> "SessionState":
        """A state that can be folded further while this one stays as it is. Ended runs never change, and are shared."""
        state = shallow_copy(self)
        state.queue = [run.copy() for run in self.queue]
        if self.run is not None:
            state.run = self.run.copy()
            if self.last_run is self.run:
                state.last_run = state.run
        return state

    def find_run(self, run_id: str) -> Run | None:
        """The live, queued or scheduled run with this id."""
        if self.run and self.run.id == run_id:
            return self.run
        return next((run for run in self.queue if run.id == run_id), self.scheduled.get(run_id))

    def steered(self) -> bool:
        """Whether a steer waits for the live run. One that outlasts a pause stops no run that has no model."""
        waiting = any(queued.steer for queued in self.inputs.values())
        return waiting and self.run is not None and self.run.info.kind == pb.RUN_KIND_AGENT

    def stopping(self) -> bool:
        """Whether the live run must end or is steered, so that it should start no more calls."""
        return self.run is not None and (self.run.must_end or self.steered())

    def call_holding(self, token: str) -> Call | None:
        """The open call that still waits for its host's first answer under this token."""
        calls = self.run.calls.values() if self.run else ()
        return next((call for call in calls if call.token == token and call.phase == SENT and not call.returned), None)


def agent_name(reference: str) -> str:
    """Without its version."""
    return reference.rpartition("@")[0] or reference


def settings_name(plan: Plan) -> str:
    """The agent in the config whose settings the plan has, if any is."""
    return plan.stored.extends if plan.HasField("stored") else plan.agent.name


def has_user(plan: Plan) -> bool:
    """Whether other sessions may be the same person's. With no user key, each is taken for a stranger's."""
    return bool(plan.user_key) or plan.single_user
