"""Validates starts and commands, and appends them to the log before acknowledging them."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Literal, NamedTuple

from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.commands import asides, decisions, live_runs, resolve_call
from turnwire_server.commands.backlog import Backlog
from turnwire_server.commands.request_digests import RequestDigest
from turnwire_server.commands.screening import Screen
from turnwire_server.commands.supplied_history import add_supplied_history
from turnwire_server.files import extraction
from turnwire_server.live.journal import Journal, Journals
from turnwire_server.planning import inputs
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import validation
from turnwire_server.policy.allowances import Allowances
from turnwire_server.policy.caller import Caller, Scope
from turnwire_server.policy.settings import Policies
from turnwire_server.policy.validation import ValidStart
from turnwire_server.redaction.content import Redaction
from turnwire_server.redaction.settings import joined
from turnwire_server.session.changes.runs import NewRun, open_run
from turnwire_server.session.record_pb2 import Plan, Record
from turnwire_server.session.state import SessionState
from turnwire_server.session.transaction import Change, Request, Transaction
from turnwire_server.store import request_ids, runs, session_keys, sessions, waits
from turnwire_server.store.log import SessionRef
from turnwire_server.util import long_work
from turnwire_server.util.errors import Refused, StoreUnavailable, conflict, invalid, over_limit
from turnwire_server.util.ids import new_id

_SCOPES: dict[str, tuple[Scope, ...]] = {
    "decide": ("approve",),
    "approve_edited": ("approve", "edit"),
    "resolve_call": (),
}
"""What the commands need that do not need just `run`. Who may resolve a call depends on the call."""
SHORT_HISTORY = 100
Prepared = tuple[Journal, Change[pb.Ack]]
Prepare = Callable[[], Awaitable[Prepared]]
"""Does the part of a request that must wait for something, and returns its session and the change to append."""


class Admission:
    """The one way in for every request that changes a session."""

    def __init__(self, journals: Journals, planner: Planner, services: Services) -> None:
        self._journals = journals
        self._planner = planner
        self.database = journals.database
        self._services = services
        self._limits = planner.policies.limits
        self.allowances = Allowances(journals.clock, lambda: self.policies)
        self._backlog = Backlog(
            journals.database, self._limits.max_waiting_runs, lambda: self.policies.has_several_tenants()
        )

    @property
    def policies(self) -> Policies:
        """Those in force now. A reload replaces them."""
        return self._planner.policies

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
        if caller.user_key is not None:
            namespace = request_ids.space_of_user(caller.user_key)
        stored_id = f"{namespace}:{validation.label(request_id, 'request_id')}"
        digest = await RequestDigest.of(request, screen) if request_id or caller.end_user else RequestDigest()
        size = digest.size
        is_start = not isinstance(request, pb.Command)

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
            tx.request = Request(stored_id, digest.to_store(), ack) if request_id else None
            return ack

        try:
            if caller.end_user:
                self._count_against_user(caller, request, size)
            # A command is for a run that is already in, and may be what stops it.
            async with self._backlog.slot(caller.tenant) if is_start else nullcontext():
                journal, change = await prepare()
                return await self._journals.update(journal, acknowledge, on_thread=_has_long_history(request))
        except StoreUnavailable:
            raise
        except Refused as refusal:
            # A repeat may be refused for what its first try did, such as making the session busy.
            if request_id and (
                ack := await request_ids.first_answer(self.database, caller.tenant, stored_id, digest.matches)
            ):
                return ack
            # It may quote the request, and goes into traces and the log.
            refusal.args = (await self.redact_for_any_agent(str(refusal)),)
            raise

    def screen(self) -> Screen:
        """For one request."""
        return Screen(self._services.plugins)

    def may_change_input(self, agent_name: str) -> bool:
        return bool(self._services.plugins.hooks["before_input"] or self.policies.redact_for(agent_name))

    async def redact_for_any_agent(self, text: str) -> str:
        """For a few words that belong to no run."""
        return await Redaction(self.policies.redact_for(*self.policies.agents)).remark(text)

    async def as_stored(self, caller: Caller, session: pb.Session, agent: str, given: list[pb.Block]) -> list[pb.Block]:
        """What a start in this session would keep of its input, so that a chat can tell a repeat from an edit."""
        self.allowances.count_start(caller)
        content = validation.user_input(given, "input")
        await extraction.read_input(content, "input")
        screen = self.screen()
        screen.use(_run_to_be(caller, session, agent, {}), self.policies.redact_for(agent))
        return await screen.input(content, "input")

    def _count_against_user(self, caller: Caller, request: Message, size: int) -> None:
        """An answer, a pause or an abort is never refused for a user's pace."""
        if not isinstance(request, pb.Command) or request.WhichOneof("kind") in ("steer", "follow_up"):
            self.allowances.count_start(caller)
        self.allowances.count_bytes(caller, size)

    async def start(self, caller: Caller, request: pb.Start, new_session_id: str = "") -> pb.Ack:
        """Admits an agent's run, or input for the live one: validate, find the session, screen, plan, append."""
        screen = self.screen()

        async def prepare() -> Prepared:
            start = await long_work.run(partial(validation.start, request), on_thread=_has_long_history(request))
            await extraction.read_input(start.input, "input")
            await extraction.read_input((block for message in start.history for block in message.content), "history")
            start.new_session.session_id = new_session_id
            start.new_session.session_key = request.session_key
            journal, session = await self.open_session(caller, request.session_id, start.new_session)
            if request.history and session.last_sequence:
                raise invalid("history", "only a new session takes one, and this session_key names one that exists")
            route = _route(journal.state, request.on_busy)
            redact = self.policies.redact_for(request.agent.name)
            run = _run_to_be(caller, session, request.agent.name, request.metadata)
            if route.kind != "run" and (live := journal.state.run):
                redact = joined(redact, self._redact_of(live.plan))
                run = run if route.kind == "aside" else await runs.get(self.database, caller.tenant, live.id)
            screen.use(run, redact)
            is_new = session is start.new_session
            start = await screen.start(start)
            session = start.new_session if is_new else session
            change = await self._start_change(caller, start, session, journal.state, route, redact)

            def change_if_still_so(tx: Transaction) -> pb.Ack:
                if _route(tx.state, request.on_busy) != route:
                    raise conflict("LIVE_RUN_CHANGED", "the session's live run changed while the start was prepared")
                tx.session_key = request.session_key
                return change(tx)

            return journal, change_if_still_so

        # Meanwhile the live run or the memory may change, and the key's session may come, go or be forked.
        races = ["LIVE_RUN_CHANGED", "MEMORY_CHANGED", "SESSION_KEY_MOVED"]
        races += ["SESSION_NOT_FOUND"] if request.session_key else []
        while True:
            try:
                return await self.admit_once(caller, request.request_id, request, prepare, screen=screen)
            except Refused as refusal:
                if refusal.reason not in races:
                    raise

    async def _start_change(
        self,
        caller: Caller,
        start: ValidStart,
        session: pb.Session,
        state: SessionState,
        route: "_Route",
        redact: list[str],
    ) -> Change[pb.Ack]:
        if route.kind != "run" and not start.input:
            raise invalid("input", "it is empty")
        if route.kind in ("steer", "follow_up"):
            return await self._input_change(caller, state, route.live_run_id, start.input, route.kind)
        if not (start.input or start.request.agent.name) and (last := state.last_run) and last.plan.agent.name:
            # The default agent would finish its work without its instructions, tools or limits.
            problem = f"run {last.id}, which this continues, had the agent {last.plan.agent.name!r}"
            raise invalid("agent.name", f"{problem}; name it again, with the same options")
        plan = await self._planner.for_agent(caller, start, session.user_key, state, _authored(caller), redact)
        new = NewRun(pb.RUN_KIND_AGENT, plan, caller.principal, start.request.metadata)
        if route.kind == "aside":
            return partial(asides.open_aside, new, self._limits)
        if plan.blocked and not start.request.title:
            session.title = ""  # It was made from input that must not be stored.

        def append(tx: Transaction) -> pb.Ack:
            if start.history:
                add_supplied_history(tx, start.history, plan, self.policies.rules_for(caller.tenant))
            if not (start.input or (tx.state.run is None and (tx.state.awaits_model or tx.state.inputs))):
                raise conflict("NOTHING_TO_CONTINUE", "give some input: nothing is queued or waits for an answer")
            return self.admit_run(caller.tenant, session, new, tx, start.request.on_busy)

        return append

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
            if len(tx.state.queue) >= self._limits.max_queued_runs:
                raise over_limit(f"a session queues up to {self._limits.max_queued_runs} runs")
        tx.max_live_runs = self.policies.tenant(tenant).max_concurrent_runs
        interrupts = on_busy == pb.ON_BUSY_INTERRUPT
        overtaken = interrupts and live_runs.pause_queued_messages(tx, new)
        run_id = open_run(tx, session, new, Record(goes_next=interrupts and not overtaken))
        if live is not None and interrupts:
            live_runs.abort(tx, live, pb.StopRequested(principal=new.principal, reason="interrupted by a new run"))
        return pb.Ack(run_id=run_id)

    async def command(self, caller: Caller, command: pb.Command) -> pb.Ack:
        """Admits a command to a run that has started: a steer, an abort, a decision and so on."""
        kind = command.WhichOneof("kind")
        for scope in _SCOPES.get(kind or "", ("run",)):
            caller.require(scope)
        if kind is None:
            raise invalid("command", "it has no kind that this server knows")
        screen = self.screen()

        async def prepare() -> Prepared:
            if kind in ("decide", "approve_edited"):
                decision = await self._screened_decision(caller, screen, getattr(command, kind), kind)
                return await decisions.prepare(self._journals, self._services, caller, decision)
            if kind == "resolve_call":
                return await resolve_call.prepare(self._journals, self.policies, screen, caller, command.resolve_call)
            if not command.run_id:
                raise invalid("run_id", "name the run")
            info = await runs.get(self.database, caller.tenant, command.run_id)
            journal = await self._journals.open(SessionRef(caller.tenant, info.session_id))
            run = journal.state.find_run(command.run_id)
            screen.use(info, self._redact_of(run.plan) if run else ())
            if kind in ("steer", "follow_up"):
                content = validation.user_input(getattr(command, kind).content, f"{kind}.content")
                await extraction.read_input(content, f"{kind}.content")
                content = await screen.input(content, f"{kind}.content")
                return journal, await self._input_change(caller, journal.state, command.run_id, content, kind)
            if kind == "append_message":
                return journal, partial(_append, command.run_id, await _app_message(screen, command.append_message))
            reason = await screen.remark(validation.remark(getattr(command, kind).reason, f"{kind}.reason"))
            stop = pb.StopRequested(principal=caller.principal, reason=reason)
            return journal, partial(_stop, command.run_id, stop, kind == "abort")

        return await self.admit_once(caller, command.request_id, command, prepare, screen=screen)

    def _redact_of(self, plan: Plan) -> list[str]:
        """A run's own, and what a reload has added since."""
        return joined(plan.redact, self.policies.redact_for(plan.agent.name))

    async def _screened_decision(
        self, caller: Caller, screen: Screen, given: pb.Decide | pb.ApproveEdited, kind: str
    ) -> pb.Decide | pb.ApproveEdited:
        if isinstance(given, pb.Decide) and not given.reason:
            return given
        validation.remark(given.reason, f"{kind}.reason")
        session_id = await waits.session_of_approval(self.database, caller.tenant, given.approval_id)
        if run := (await self._journals.open(SessionRef(caller.tenant, session_id))).state.last_run:
            screen.use(run.info, self._redact_of(run.plan))
        decision = copy(given)
        decision.reason = await screen.remark(given.reason)
        if isinstance(given, pb.ApproveEdited):
            await screen.check_arguments(given.arguments_json, f"{kind}.arguments_json")
        return decision

    async def _input_change(
        self, caller: Caller, state: SessionState, run_id: str, content: list[pb.Block], kind: str
    ) -> Change[pb.Ack]:
        """The change that queues a steer or a follow-up, which is examined under its run's plan."""
        examined = inputs.Input(content)
        if (run := state.find_run(run_id)) and run.info.kind == pb.RUN_KIND_AGENT:
            examined = await inputs.examine(run.plan, self._services.models, content, _authored(caller))
        return partial(live_runs.queue_input, run_id, examined, self._limits, kind == "steer")


class _Route(NamedTuple):
    """What a start becomes, given its `on_busy` and the session's live run."""

    kind: Literal["run", "steer", "follow_up", "aside"]
    live_run_id: str = ""


def _route(state: SessionState, on_busy: pb.OnBusy.ValueType) -> _Route:
    if (live := state.run) is None or live.abort is not None:
        return _Route("run")
    if on_busy == pb.ON_BUSY_STEER:
        return _Route("steer", live.id)
    if on_busy == pb.ON_BUSY_ASIDE and asides.is_waiting(live):
        return _Route("aside", live.id)
    if on_busy == pb.ON_BUSY_ASIDE and live.info.kind == pb.RUN_KIND_AGENT:
        return _Route("follow_up", live.id)
    return _Route("run")


def _replaces_live_run(tx: Transaction) -> bool:
    """Such a start is how a chat stops a run, so no limit on runs refuses it."""
    return any(kind == "abort_requested" for kind, _ in tx.events) and not (tx.committed.run and tx.committed.run.abort)


def _authored(caller: Caller) -> str | None:
    """An end user's text names no file of the server's."""
    return None if caller.end_user is None else ""


def _has_long_history(request: Message) -> bool:
    return isinstance(request, pb.Start) and len(request.history) > SHORT_HISTORY


def _run_to_be(caller: Caller, session: pb.Session, agent: str, metadata: Mapping[str, str]) -> pb.RunInfo:
    """What a hook is told of a run that has no id yet."""
    run = pb.RunInfo(session_id=session.session_id, kind=pb.RUN_KIND_AGENT, source=pb.RUN_SOURCE_USER, name=agent)
    run.MergeFrom(pb.RunInfo(principal=caller.principal, user_key=session.user_key, metadata=metadata))
    return run


async def _app_message(screen: Screen, given: pb.AppMessage) -> pb.Message:
    label = validation.label(given.label, "append_message.label")
    content = validation.content(given.content, "append_message.content")
    if screen.is_active:
        await extraction.read_input(content, "append_message.content")
        content = await screen.content(content, "append_message.content")
    return pb.Message(role=pb.ROLE_APP, label=await screen.remark(label), content=content)


def _append(run_id: str, message: pb.Message, tx: Transaction) -> pb.Ack:
    live_runs.append_message(tx, live_runs.target(tx, run_id), message)
    return pb.Ack(run_id=run_id)


def _stop(run_id: str, request: pb.StopRequested, aborting: bool, tx: Transaction) -> pb.Ack:
    stop = live_runs.abort if aborting else live_runs.pause
    stop(tx, live_runs.target(tx, run_id, aborting=aborting), request)
    return pb.Ack(run_id=run_id)
