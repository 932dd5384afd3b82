"""Validates starts and commands, and appends them to the log before acknowledging them."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from hashlib import sha256

from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server import long_work
from turnwire_server.admission import asides, commands, decisions, resolve_call, validation
from turnwire_server.admission.backlog import Backlog
from turnwire_server.admission.caller import Caller, Scope
from turnwire_server.admission.planning import SMALL_INPUT, Planner, scan
from turnwire_server.admission.settings import Policies
from turnwire_server.admission.validation import ValidStart
from turnwire_server.errors import Refused, StoreUnavailable, conflict, invalid, over_limit
from turnwire_server.ids import new_id
from turnwire_server.loop.services import Services
from turnwire_server.session.changes import open_run
from turnwire_server.session.content import text_of
from turnwire_server.session.documents import text_of_documents
from turnwire_server.session.record_pb2 import Plan, Record
from turnwire_server.session.transaction import Change, Request, Transaction
from turnwire_server.store import request_ids, runs, session_keys, sessions
from turnwire_server.store.journal import Journal, Journals
from turnwire_server.store.log import SessionRef
from turnwire_server.tools import pdfs

_SCOPES: dict[str, tuple[Scope, ...]] = {
    "decide": ("approve",),
    "approve_edited": ("approve", "edit"),
    "resolve_call": (),
}
"""What the commands need that do not need just `run`. Who may resolve a call depends on the call."""
SHORT_HISTORY = 100
Prepare = Callable[[], Awaitable[tuple[Journal, Change[pb.Ack]]]]
"""Does the part of a request that must wait for something, and returns its session and the change to append."""


class Admission:
    """The one way in for every request that changes a session."""

    def __init__(self, journals: Journals, planner: Planner, services: Services) -> None:
        self._journals = journals
        self._planner = planner
        self.database = journals.database
        self._services = services
        self._limits = planner.policies.limits
        self._backlog = Backlog(journals.database, self._limits.max_waiting_runs)

    @property
    def policies(self) -> Policies:
        """Those in force now. A reload replaces them."""
        return self._planner.policies

    async def admit_once(
        self, caller: Caller, request_id: str, request: Message, prepare: Prepare, namespace: str = ""
    ) -> pb.Ack:
        """Make a change, unless its request id has been answered before. Callers' ids are in the empty `namespace`."""
        if caller.user_key is not None:
            namespace = request_ids.space_of_user(caller.user_key)
        stored_id = f"{namespace}:{validation.label(request_id, 'request_id')}"
        digest = await _digest(request) if request_id else b""

        def acknowledge(tx: Transaction) -> pb.Ack:
            after = tx.state.sequence
            ack = change(tx)
            ack.request_id = request_id
            ack.session_id = journal.key.session_id
            ack.after_sequence = after
            tx.request = Request(stored_id, digest, ack) if request_id else None
            return ack

        try:
            # A command is for a run that is already in, and may be what stops it.
            async with nullcontext() if isinstance(request, pb.Command) else self._backlog.turn(caller.tenant):
                journal, change = await prepare()
                return await self._journals.update(journal, acknowledge, on_thread=_has_long_history(request))
        except StoreUnavailable:
            raise
        except Refused:
            # A repeat may be refused for what its first try did, such as making the session busy.
            if request_id and (ack := await request_ids.first_answer(self.database, caller.tenant, stored_id, digest)):
                return ack
            raise

    async def start(self, caller: Caller, request: pb.Start, new_session_id: str = "") -> pb.Ack:
        """Admits an agent's run: validate, find the session, plan, append."""

        async def prepare() -> tuple[Journal, Change[pb.Ack]]:
            start = await long_work.run(partial(validation.start, request), on_thread=_has_long_history(request))
            await pdfs.read_input(start.input, "input")
            await pdfs.read_input((block for message in start.history for block in message.content), "history")
            start.new_session.session_id = new_session_id
            start.new_session.session_key = request.session_key
            journal, session = await self.open_session(caller, request.session_id, start.new_session)
            if request.history and session.last_sequence:
                raise invalid("history", "only a new session takes one, and this session_key names one that exists")
            authored = None if caller.user_key is None else ""  # An end user's text names no file of the server's.
            plan = await self._planner.for_agent(caller, start, session.user_key, journal.state, authored)
            return journal, partial(self._append_start, caller, start, session, plan)

        while True:
            # Another start may create the key's session first, or a fork may take the key.
            with suppress(session_keys.KeyMoved):
                return await self.admit_once(caller, request.request_id, request, prepare)

    def _append_start(
        self, caller: Caller, start: ValidStart, session: pb.Session, plan: Plan, tx: Transaction
    ) -> pb.Ack:
        """The change that a start makes: its history and its run, or else what `on_busy` asks of a live run."""
        request = start.request
        tx.session_key = request.session_key
        live = tx.state.run
        info = pb.RunInfo(kind=pb.RUN_KIND_AGENT, name=plan.agent.name, model=plan.agent.model)
        info.metadata.update(request.metadata)
        if live is not None and live.abort is None and request.on_busy in (pb.ON_BUSY_STEER, pb.ON_BUSY_ASIDE):
            if not start.input:
                raise invalid("input", "it is empty")
            steer = request.on_busy == pb.ON_BUSY_STEER
            if not steer and asides.is_waiting(live):
                return self._open_aside(tx, caller, session, info, plan)
            if steer or live.info.kind == pb.RUN_KIND_AGENT:
                return self._queue_input(tx, live.id, start.input, plan.blocked, steer=steer)
        for message in start.history:
            guards = Record(guarded_tools=sorted(start.unknown_outcomes - tx.state.guarded_tools))
            tx.add(pb.Event(message_added=message), guards, run_id="")
        if not (start.input or (live is None and (tx.state.awaits_model or tx.state.inputs))):
            raise conflict("NOTHING_TO_CONTINUE", "give some input: nothing is queued or waits for an answer")
        if plan.blocked and not request.title:
            session.title = ""  # It was made from input that must not be stored.
        return self.open_run(tx, caller, session, info, plan, request.on_busy)

    def _open_aside(self, tx: Transaction, caller: Caller, session: pb.Session, info: pb.RunInfo, plan: Plan) -> pb.Ack:
        """The change that admits a run in a child session, to answer while this session's run waits."""
        if plan.blocked:
            raise invalid("input", plan.blocked)
        child_tx, child = asides.create_session(tx, session, self._limits)
        info.source = pb.RUN_SOURCE_ASIDE
        info.parent_run_id = tx.run.id
        info.aside_of_session_id = session.session_id
        ack = self.open_run(child_tx, caller, child, info, asides.read_only_plan(plan, session.session_id))
        asides.log_message(tx, pb.ROLE_USER, list(plan.input), ack.run_id)
        ack.aside_session_id = child.session_id
        return ack

    async def open_session(self, caller: Caller, session_id: str, fresh: pb.Session) -> tuple[Journal, pb.Session]:
        """Opens the session named, or else a new one described by `fresh`, which `validation.new_session` makes."""
        if fresh.session_key:
            database = self.database
            session_id = await session_keys.find(database, caller.tenant, fresh.user_key, fresh.session_key)
        if not session_id:
            fresh.session_id = fresh.session_id or new_id("ses")
            return self._journals.create(SessionRef(caller.tenant, fresh.session_id)), fresh
        key = SessionRef(caller.tenant, session_id)
        session = await sessions.get(self.database, key)
        if fresh.user_key not in ("", session.user_key):
            raise invalid("user_key", "the session belongs to another user key")
        if session.parent_session_id:
            raise conflict("SUB_AGENT", f"session {session_id} is a sub-agent's; fork it to go on with it")
        return await self._journals.open(key), session

    def open_run(
        self,
        tx: Transaction,
        caller: Caller,
        session: pb.Session,
        info: pb.RunInfo,
        plan: Plan,
        on_busy: pb.OnBusy.ValueType = pb.ON_BUSY_REJECT,
    ) -> pb.Ack:
        """The change that admits a run of any kind."""
        if (live := tx.state.run) is not None:
            if on_busy in (pb.ON_BUSY_UNSPECIFIED, pb.ON_BUSY_REJECT):
                raise conflict("SESSION_BUSY", f"run {live.id} is live in this session; wait, or set on_busy")
            if len(tx.state.queue) >= self._limits.max_queued_runs:
                raise over_limit(f"a session queues up to {self._limits.max_queued_runs} runs")
        if not session.last_sequence:
            tx.store_new_session(session)
        tx.max_live_runs = self.policies.tenant(caller.tenant).max_concurrent_runs
        info.run_id = new_id("run")
        info.session_id = session.session_id
        info.principal = caller.principal
        info.source = info.source or pb.RUN_SOURCE_USER
        info.private_toolsets[:] = plan.private_toolsets
        envelope = Record(goes_next=on_busy == pb.ON_BUSY_INTERRUPT)
        envelope.plan.CopyFrom(plan)
        open_run(tx, info, envelope)
        if live is not None and on_busy == pb.ON_BUSY_INTERRUPT:
            commands.abort(tx, live, pb.StopRequested(principal=caller.principal, reason="interrupted by a new run"))
        return pb.Ack(run_id=info.run_id)

    async def command(self, caller: Caller, command: pb.Command) -> pb.Ack:
        """Admits a command to a run that has started: a steer, an abort, a decision and so on."""
        kind = command.WhichOneof("kind")
        for scope in _SCOPES.get(kind or "", ("run",)):
            caller.require(scope)
        if kind is None:
            raise invalid("command", "it has no kind that this server knows")

        async def prepare() -> tuple[Journal, Change[pb.Ack]]:
            if kind in ("decide", "approve_edited"):
                return await decisions.prepare(self._journals, self._services, caller, getattr(command, kind))
            if kind == "resolve_call":
                policy = self.policies.tenant(caller.tenant)
                return await resolve_call.prepare(self._journals, policy, caller, command.resolve_call)
            if not command.run_id:
                raise invalid("run_id", "name the run")
            session_id = (await runs.get(self.database, caller.tenant, command.run_id)).session_id
            journal = await self._journals.open(SessionRef(caller.tenant, session_id))
            if kind in ("steer", "follow_up"):
                return journal, await self._input_change(journal, command, kind)
            return journal, lambda tx: _apply(tx, caller, command, kind)

        return await self.admit_once(caller, command.request_id, command, prepare)

    async def _input_change(self, journal: Journal, command: pb.Command, kind: str) -> Change[pb.Ack]:
        """Validates and scans a steer or follow-up, and returns the change that queues it."""
        content = validation.user_input(getattr(command, kind).content, f"{kind}.content")
        await pdfs.read_input(content, f"{kind}.content")
        finding = ""
        text = "\n".join([text_of(content, "\n"), text_of_documents(content)])
        if run := journal.state.find_run(command.run_id):
            finding = await long_work.run(partial(scan, run.plan, text), on_thread=len(text) > SMALL_INPUT)
        return lambda tx: self._queue_input(tx, command.run_id, content, finding, steer=kind == "steer")

    def _queue_input(
        self, tx: Transaction, run_id: str, content: list[pb.Block], finding: str, *, steer: bool
    ) -> pb.Ack:
        run = commands.target(tx, run_id)
        if finding and run.plan.scan_input == "block":
            raise invalid("input", finding)
        input_id = commands.queue_input(tx, run, content, self._limits, steer=steer)
        if finding:
            tx.warn(finding)
        return pb.Ack(run_id=run_id, input_id=input_id)


def _has_long_history(request: Message) -> bool:
    return isinstance(request, pb.Start) and len(request.history) > SHORT_HISTORY


async def _digest(request: Message) -> bytes:
    """Tells a repeat of a request from another request with the same id."""
    digest = sha256(request.DESCRIPTOR.name.encode())
    data = await long_work.run(partial(request.SerializeToString, deterministic=True))
    await long_work.run(partial(digest.update, data))
    return digest.digest()


def _apply(tx: Transaction, caller: Caller, command: pb.Command, kind: str) -> pb.Ack:
    run = commands.target(tx, command.run_id, aborting=kind == "abort")
    if kind == "append_message":
        given = command.append_message
        message = pb.Message(role=pb.ROLE_APP, label=validation.label(given.label, "append_message.label"))
        message.content.extend(validation.content(given.content, "append_message.content"))
        commands.append_message(tx, run, message)
    else:
        reason = validation.remark(getattr(command, kind).reason, f"{kind}.reason")
        stop = commands.abort if kind == "abort" else commands.pause
        stop(tx, run, pb.StopRequested(principal=caller.principal, reason=reason))
    return pb.Ack(run_id=run.id)
