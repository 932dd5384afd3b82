"""What every request that changes a session goes through: its limits, its id, and the append before its ack."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext

from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.commands import embedded, live_runs
from turnwire_server.commands.backlog import Backlog
from turnwire_server.commands.request_identity import RequestIdentity
from turnwire_server.commands.screening import Screen
from turnwire_server.live.journal import Journal, Journals
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import validation
from turnwire_server.policy.agents import INLINE
from turnwire_server.policy.allowances import Allowances
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.settings import Policies
from turnwire_server.redaction.content import Redaction
from turnwire_server.redaction.settings import joined
from turnwire_server.session.changes.runs import NewRun, open_run
from turnwire_server.session.record_pb2 import Plan, Record
from turnwire_server.session.state import SessionState, settings_name
from turnwire_server.session.transaction import AnsweredRequest, Change, Transaction
from turnwire_server.store import request_ids, session_keys, sessions
from turnwire_server.store.log import SessionRef
from turnwire_server.store.runs import RunKey
from turnwire_server.util import long_work
from turnwire_server.util.errors import Refused, StoreUnavailable, conflict, invalid, over_limit
from turnwire_server.util.ids import new_id

SHORT_HISTORY = 100
Prepared = tuple[Journal, Change[pb.Ack]]
Prepare = Callable[[], Awaitable[Prepared]]
"""Does the part of a request that must wait for something, and returns its session and the change to append."""


class Admission:
    """The one way in for every request that changes a session."""

    def __init__(self, journals: Journals, planner: Planner, services: Services) -> None:
        self.journals = journals
        self.planner = planner
        self.database = journals.database
        self.services = services
        self.limits = planner.policies.limits
        self.allowances = Allowances(journals.clock, lambda: self.policies)
        self._backlog = Backlog(
            journals.database, self.limits.max_waiting_runs, lambda: self.policies.has_several_tenants()
        )

    @property
    def policies(self) -> Policies:
        """Those in force now. A reload replaces them."""
        return self.planner.policies

    async def admit_once(
        self,
        caller: Caller,
        request_id: str,
        request: Message,
        prepare: Prepare,
        namespace: str = "",
        screen: Screen | None = None,
    ) -> pb.Ack:
        """Make a change, unless its request id has been answered before. Callers' ids are in the empty `namespace`.

        `screen` is the one that `prepare` uses.
        """
        validation.label(request_id, "request_id")
        identity = await RequestIdentity.of(request_id, request, screen)
        size = identity.size or (await long_work.run(request.ByteSize) if caller.end_user else 0)
        is_start = not isinstance(request, pb.Command | pb.RateRunRequest)

        def acknowledge(tx: Transaction) -> pb.Ack:
            if caller.end_user:
                self.allowances.check_session(caller, journal.size, size)
            after = tx.state.sequence
            ack = change(tx)
            ack.request_id = request_id
            ack.session_id = journal.key.session_id
            ack.after_sequence = after
            if caller.end_user:
                tx.end_user = None if caller.user_key is None else caller.principal
                if is_start and not ack.input_id and not _replaces_live_run(tx):
                    tx.users_run_limit = (caller.principal, self.allowances.max_live_runs(caller))
            if request_id:
                tx.request = AnsweredRequest(identity.stored_id(caller, namespace), identity.digest(), ack)
            return ack

        try:
            if caller.end_user:
                self._count_against_user(caller, request, size)
            # A command is for a run that is already in, and may be what stops it.
            async with self._backlog.slot(caller.tenant) if is_start else nullcontext():
                journal, change = await prepare()
                accepted = await self.journals.update(journal, acknowledge, on_thread=has_long_history(request))
            if is_start:  # It may have joined a run whose process has gone, or be queued behind one.
                embedded.take_on(self.journals, journal, accepted.run_id)
            return accepted
        except StoreUnavailable:
            raise
        except Refused as refusal:
            # A repeat may be refused for what its first try did, such as making the session busy.
            if request_id and (ack := await self.first_answer(caller, identity, namespace)):
                if is_start:
                    key = RunKey(caller.tenant, ack.aside_session_id or ack.session_id, ack.run_id)
                    await embedded.come_back_to(self.journals, key)
                return ack
            # It may quote the request, and goes into traces and the log.
            refusal.args = (await Redaction(self.policies.redact_anywhere()).remark(str(refusal)),)
            raise

    async def first_answer(self, caller: Caller, identity: RequestIdentity, namespace: str = "") -> pb.Ack | None:
        """The answer that a request has had, if any. Refuses if its id was used for another."""
        stored_id = identity.stored_id(caller, namespace)
        return await request_ids.first_answer(self.database, caller.tenant, stored_id, identity.matches)

    def screen(self, *, names_input: bool = False) -> Screen:
        """A new screen, for one request."""
        return Screen(self.services.plugins, names_input=names_input)

    def redact_of(self, plan: Plan) -> list[str]:
        """A run's `redact`: its own, and what a reload has added since."""
        return joined(plan.redact, self.policies.redact_for(settings_name(plan)))

    async def redact_in(self, tenant: str, state: SessionState, agent_name: str) -> list[str]:
        """A new run's `redact`. With no agent named it keeps the last run's, since it may be a late steer."""
        tenant_agents = self.planner.agents_of(tenant)
        named = await tenant_agents.if_usable(agent_name) if agent_name else None
        own = await tenant_agents.redact_of(named or INLINE)
        if agent_name or not (state.last_run and state.last_run.plan.redact):
            return own
        return joined(own, (each for each in self.policies.redact_anywhere() if each in state.last_run.plan.redact))

    def _count_against_user(self, caller: Caller, request: Message, size: int) -> None:
        """An answer, a pause or an abort is never refused for a user's pace."""
        if not isinstance(request, pb.Command) or request.WhichOneof("kind") in ("steer", "follow_up"):
            self.allowances.count_start(caller)
        self.allowances.count_bytes(caller, size)

    async def open_session(self, caller: Caller, session_id: str, fresh: pb.Session) -> tuple[Journal, pb.Session]:
        """Opens the session named, or else a new one described by `fresh`, which `validation.new_session` makes."""
        if fresh.session_key:
            session_id = await session_keys.find(self.database, caller.tenant, fresh.user_key, fresh.session_key)
        if not session_id:
            fresh.session_id = fresh.session_id or new_id("ses")
            return self.journals.create(SessionRef(caller.tenant, fresh.session_id)), fresh
        key = SessionRef(caller.tenant, session_id)
        session = await sessions.get(self.database, key)
        if fresh.user_key not in ("", session.user_key):
            raise invalid("user_key", "the session belongs to another user key")
        if session.parent_session_id:
            raise conflict("SUB_AGENT", f"session {session_id} is a sub-agent's; fork it to go on with it")
        return await self.journals.open(key), session

    def admit_run(
        self,
        tenant: str,
        session: pb.Session,
        new: NewRun,
        tx: Transaction,
        on_busy: pb.OnBusy.ValueType = pb.ON_BUSY_REJECT,
    ) -> pb.Ack:
        """The change that opens a caller's or a trigger's run, of any kind, within the limits on runs."""
        if (live := tx.state.run) is not None:
            if on_busy in (pb.ON_BUSY_UNSPECIFIED, pb.ON_BUSY_REJECT):
                raise conflict("SESSION_BUSY", f"run {live.id} is live in this session; wait, or set on_busy")
            if len(tx.state.queue) >= self.limits.max_queued_runs:
                raise over_limit(f"a session queues up to {self.limits.max_queued_runs} runs")
        tx.max_live_runs = self.policies.tenant(tenant).max_concurrent_runs
        interrupts = on_busy == pb.ON_BUSY_INTERRUPT
        overtaken = interrupts and live_runs.pause_queued_messages(tx, new)
        run_id = open_run(
            tx, session, embedded.marked(self.journals, new), Record(goes_next=interrupts and not overtaken)
        )
        if live is not None and interrupts:
            live_runs.abort(tx, live, pb.StopRequested(principal=new.principal, reason="interrupted by a new run"))
        return pb.Ack(run_id=run_id)


def _replaces_live_run(tx: Transaction) -> bool:
    """Such a start is how a chat stops a run, so no limit on runs refuses it."""
    return any(kind == "abort_requested" for kind, _ in tx.events) and not (tx.committed.run and tx.committed.run.abort)


def has_long_history(request: Message) -> bool:
    return isinstance(request, pb.Start) and len(request.history) > SHORT_HISTORY
