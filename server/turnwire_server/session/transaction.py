"""A change to a session that is not stored yet. Each record is folded as it is added, into the transaction's own copy
of the state, so later decisions see earlier ones and nobody else sees any.

The store writes all of it or none. If another writer came first, the change is made again on the newer state,
so a change may touch nothing but its transaction.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from decimal import Decimal
from hashlib import sha256
from typing import NamedTuple, TypeVar

from turnwire import v1 as pb
from turnwire_server.session import effects
from turnwire_server.session.content import copy_blocks
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import Record, Records
from turnwire_server.session.run_states import TRANSITIONS
from turnwire_server.session.state import Run, SessionState

Decision = TypeVar("Decision")
Change = Callable[["Transaction"], Decision]


class Debit(NamedTuple):
    """An amount that a call adds to its tool's daily total, and a limit on the totals of all tools that match."""

    argument: str
    amount: Decimal
    pattern: str
    daily_limit: Decimal


class AgentCheck(NamedTuple):
    """Lets the store ask, if a stored agent is no longer published as it was, whether it still has a tool."""

    name: str
    published_version: int
    judge: Callable[[pb.AgentVersion | None], "Denial | None"]
    """Takes the version that is published now, or None if the agent is archived."""


class LimitCheck(NamedTuple):
    """The gates that only the store can judge, since they span sessions: kill switches, agents and daily limits."""

    call_id: str
    tool_name: str
    debits: tuple[Debit, ...]
    spend: bool
    """False only checks that there is room, before anyone is asked to approve."""
    origin_name: str = ""
    """An MCP tool's own name, if it was renamed."""
    agents: Sequence[AgentCheck] = ()


class Denial(NamedTuple):
    """Which gate refused a call, and why."""

    gate: str
    reason: str


class AnsweredRequest(NamedTuple):
    """A request id, and the answer that its repeats will get."""

    id: str
    digest: bytes
    ack: pb.Ack


@dataclass(slots=True, eq=False)
class Transaction:
    """The records of one append, and what the store must check or write with them."""

    committed: SessionState
    """The state before the change."""
    now: float
    denials: Mapping[str, Denial]
    """By call id: limit checks that the store refused on an earlier try of this change."""
    findings: Mapping[str, effects.Findings] = field(default_factory=dict)
    """By call id: what the ledger held for a write, where an earlier try of this change assumed otherwise."""
    state: SessionState = field(init=False)
    appended: Records = field(default_factory=Records)
    events: list[tuple[str, pb.Event]] = field(default_factory=list)
    """Each event of `appended`, after its kind. This is many times faster to walk than the message."""
    changed_runs: dict[str, Run] = field(default_factory=dict)
    limit_checks: list[LimitCheck] = field(default_factory=list)
    ledger: list[effects.Entry] = field(default_factory=list)
    audit_entries: list[pb.AuditEntry] = field(default_factory=list)
    child_totals: Mapping[str, pb.Receipt] | None = None
    """By call id: what the sub-agents of open calls have spent, for the receipt if this change ends their parent."""
    new_session: pb.Session | None = None
    request: AnsweredRequest | None = None
    max_live_runs: int | None = None
    """The tenant's quota, to be checked once this change has added its run."""
    users_run_limit: tuple[str, int] | None = None
    """The same for the runs of the session's user that this principal has started."""
    end_user: str | None = None
    """The principal that asks for this change, if that is the session's own user."""
    session_key: str = ""
    """A key that must name this session, or be free, for the change to be stored."""
    created: dict[str, "Transaction"] = field(default_factory=dict)
    """By session id: the first changes of other sessions, which are stored with this one or not at all."""
    has_long_result: bool = False

    def __post_init__(self) -> None:
        self.state = self.committed.copy()

    @property
    def run(self) -> Run:
        assert self.state.run is not None
        return self.state.run

    def add(
        self,
        event: pb.Event,
        envelope: Record | None = None,
        run_id: str | None = None,
        content: Iterable[pb.Block] = (),
    ) -> None:
        """Log an event of the live run, unless `run_id` names another or none.

        The `content` of a message, an input or a result may be large. Given apart from its event, it is copied once.
        """
        record = self.appended.records.add()
        if envelope is not None:
            record.CopyFrom(envelope)
        record.event.CopyFrom(event)
        event = record.event
        event.sequence = self.state.sequence + 1
        event.run_id = self.run.id if run_id is None else run_id
        time = event.time
        time.seconds = int(self.now)
        time.nanos = int(self.now % 1 * 1e9)
        kind = event.WhichOneof("kind") or ""
        if content:
            copy_blocks(content, (event.tool_ended.result if kind == "tool_ended" else getattr(event, kind)).content)
        self.events.append((kind, event))
        if kind == "message_added":
            event.message_added.sequence = event.sequence
            if event.run_id and event.message_added.role == pb.ROLE_ASSISTANT:
                event.message_added.run_id = event.run_id
        live = self.state.run
        live_state = live.info.state if live else None
        # Any part of a record keeps all of its append in memory, so the state takes none that follows a long result.
        is_long = record.HasField("excerpt") and not (record.text_digests or record.file_digests)
        run = fold(self.state, copy(record) if self.has_long_result and not is_long else record)
        self.has_long_result |= is_long
        if kind in effects.EVENT_KINDS:
            self.ledger += effects.entries_of(self.state, record, kind)
        if run is not None and (kind in TRANSITIONS or kind in ("run_scheduled", "run_queued", "run_ended")):
            self.changed_runs[run.id] = run
        elif live is not None and live.info.state != live_state:
            self.changed_runs[live.id] = live

    def store_new_session(self, session: pb.Session) -> None:
        """Make this the first change of `session`, which is stored with it."""
        self.new_session = copy(session)
        self.new_session.create_time.FromMicroseconds(int(self.now * 1e6))

    def create_session(self, session: pb.Session) -> "Transaction":
        """Begin another session in the same commit, and return the transaction for its first events."""
        first = Transaction(SessionState(), self.now, {})
        first.store_new_session(session)
        self.created[session.session_id] = first
        return first

    def add_message(
        self, role: pb.Role.ValueType, content: Iterable[pb.Block], label: str = "", message_id: str = ""
    ) -> None:
        self.add(pb.Event(message_added=pb.Message(role=role, label=label, message_id=message_id)), content=content)

    def add_note(self, label: str, text: str) -> None:
        self.add_message(pb.ROLE_NOTE, [pb.Block(text=text)], label)

    def warn(self, message: str, envelope: Record | None = None) -> None:
        self.add(pb.Event(warning=pb.Warning(message=message)), envelope)

    def audit(
        self,
        decision: str,
        by: str,
        call: pb.ToolStarted | pb.Approval | pb.PendingCall | None = None,
        reason: str = "",
    ) -> pb.AuditEntry:
        """Add an entry to the audit log, about the live run unless the call names its own."""
        run = call if isinstance(call, pb.PendingCall) else self.run.info
        entry = pb.AuditEntry(
            decision=decision, decided_by=by, reason=reason, session_id=run.session_id, run_id=run.run_id
        )
        if call is not None:
            entry.call_id = call.call_id
            entry.tool_name = call.tool_name
            entry.arguments_sha256 = sha256(call.arguments_json.encode()).hexdigest()
        self.audit_entries.append(entry)
        return entry
