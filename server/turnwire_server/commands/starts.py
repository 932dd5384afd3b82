"""Admits a start: an agent's run or, by its `on_busy`, input for the live one."""

from collections.abc import Mapping
from functools import partial
from typing import Literal, NamedTuple

from turnwire import v1 as pb
from turnwire_server.commands import asides, embedded, later_starts, live_runs, run_commands
from turnwire_server.commands.admission import Admission, Prepared, has_long_history
from turnwire_server.commands.request_identity import RequestIdentity
from turnwire_server.commands.supplied_history import add_supplied_history
from turnwire_server.files import extraction
from turnwire_server.planning import inputs, replanning
from turnwire_server.policy import validation
from turnwire_server.policy.agents import INLINE, NamedAgent
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.validation import ValidStart
from turnwire_server.redaction.settings import joined
from turnwire_server.session.changes.runs import NewRun
from turnwire_server.session.state import Run, SessionState, agent_name
from turnwire_server.session.transaction import Change, Transaction
from turnwire_server.store import runs
from turnwire_server.util import long_work
from turnwire_server.util.errors import Refused, conflict, invalid


class Screened(NamedTuple):
    """What a start would keep of its input, and the answer that the same start has had."""

    kept: list[pb.Block]
    first_answer: pb.Ack | None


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


async def admit(admission: Admission, caller: Caller, request: pb.Start, new_session_id: str = "") -> pb.Ack:
    """Validate, find the session, screen, plan, append."""
    screen = admission.screen(names_input=caller.in_chat and bool(request.request_id))

    async def prepare() -> Prepared:
        start = await long_work.run(partial(validation.start, request), on_thread=has_long_history(request))
        at = later_starts.time_of(request, admission.journals.clock.now())
        await extraction.read_input(start.input, "input")
        await extraction.read_input((block for message in start.history for block in message.content), "history")
        start.new_session.session_id = new_session_id
        start.new_session.session_key = request.session_key
        journal, session = await admission.open_session(caller, request.session_id, start.new_session)
        if request.history and session.last_sequence:
            raise invalid("history", "only a new session takes one, and this session_key names one that exists")
        route = _route(journal.state, request.on_busy)
        named, redact = await _agent(admission, caller, request.agent, journal.state, route)
        if route.kind != "run" and (live := journal.state.run):
            redact = joined(redact, admission.redact_of(live.plan))
        run = None
        if screen.has_hooks and route.kind in ("steer", "follow_up"):
            run = await runs.get(admission.database, caller.tenant, route.live_run_id)
        elif screen.has_hooks:
            run = _run_to_be(caller, session, named.definition.name, request.metadata)
        screen.use(redact, run)
        is_new = session is start.new_session
        start = await screen.start(start)
        session = start.new_session if is_new else session
        change = await _change(admission, caller, start, session, journal.state, route, named, redact, at)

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
            return await admission.admit_once(caller, request.request_id, request, prepare, screen=screen)
        except Refused as refusal:
            if refusal.reason not in races:
                raise


async def screen_only(admission: Admission, caller: Caller, session: pb.Session, request: pb.Start) -> Screened | None:
    """Screens a chat's start and stores nothing, so that the chat can tell a repeat from an edit."""
    screen = admission.screen(names_input=True)
    redact = await admission.redact_in(caller.tenant, SessionState(), request.agent.name)
    screen.use(redact, _run_to_be(caller, session, agent_name(request.agent.name), {}))
    if not screen.is_active:
        return None
    admission.allowances.count_start(caller)
    content = validation.user_input(request.input, "input")
    await extraction.read_input(content, "input")
    kept = await screen.input(content, "input")
    return Screened(kept, await admission.first_answer(caller, RequestIdentity(request.request_id, screen)))


async def _agent(
    admission: Admission, caller: Caller, asked: pb.Agent, state: SessionState, route: _Route
) -> tuple[NamedAgent, list[str]]:
    """The start's agent, and its `redact`. Input for the live run has no use for one, so it may name any."""
    if route.kind in ("steer", "follow_up"):
        return INLINE, await admission.redact_in(caller.tenant, state, asked.name)
    tenant_agents = admission.planner.agents_of(caller.tenant)
    if asked.name:
        return await replanning.agent_for(tenant_agents, caller, asked.name, state)
    reached = await tenant_agents.redact_of(INLINE._replace(definition=asked))
    return await tenant_agents.find(""), joined(await admission.redact_in(caller.tenant, state, ""), reached)


async def _change(
    admission: Admission,
    caller: Caller,
    start: ValidStart,
    session: pb.Session,
    state: SessionState,
    route: _Route,
    named: NamedAgent,
    redact: list[str],
    at: float | None,
) -> Change[pb.Ack]:
    if route.kind != "run" and not start.input:
        raise invalid("input", "it is empty")
    if route.kind in ("steer", "follow_up"):
        return await run_commands.input_change(admission, caller, state, route.live_run_id, start.input, route.kind)
    if route.kind == "aside" and (waiting := state.find_run(route.live_run_id)):
        await run_commands.refuse_run_for_staff(admission, caller, waiting)
    if not (start.input or start.request.agent.name) and (last := state.last_run) and last.plan.agent.name:
        # The default agent would finish its work without its instructions, tools or limits.
        problem = f"run {last.id}, which this continues, had the agent {last.plan.agent.name!r}"
        raise invalid("agent.name", f"{problem}; name it again, with the same options")
    plan = await admission.planner.for_agent(
        caller, start, session.user_key, state, inputs.authored_by(caller), redact, named=named
    )
    if at is not None and plan.private_toolsets and embedded.binds(admission.journals, plan):
        problem = "a later start is run by `turnwire serve`, which cannot reach a local client's own tools"
        raise invalid("agent.toolsets", f"{problem}; host them with `turnwire host`")
    new = NewRun(pb.RUN_KIND_AGENT, plan, caller.principal, start.request.metadata)
    if route.kind == "aside":
        return partial(asides.open_aside, embedded.marked(admission.journals, new), admission.limits)
    if (plan.blocked or at is not None) and not start.request.title:
        session.title = ""  # It was made from input that must not be stored, or must not be shown yet.

    def append(tx: Transaction) -> pb.Ack:
        if start.history:
            add_supplied_history(tx, start.history, plan, admission.policies.rules_for(caller.tenant))
        if at is not None:
            return later_starts.store(caller, start, session, plan, at, tx)
        if not (start.input or (tx.state.run is None and (tx.state.awaits_model or tx.state.inputs))):
            raise conflict("NOTHING_TO_CONTINUE", "give some input: nothing is queued or waits for an answer")
        on_busy = start.request.on_busy
        if on_busy == pb.ON_BUSY_INTERRUPT and _spares(caller, tx.state.run):
            live_runs.pause_queued_messages(tx, new)
            on_busy = pb.ON_BUSY_QUEUE
        return admission.admit_run(caller.tenant, session, new, tx, on_busy)

    return append


def _spares(caller: Caller, live: Run | None) -> bool:
    """A user who types does not know that a later start is at work, and does not mean to stop it."""
    is_typed = caller.in_chat or caller.user_key is not None
    return is_typed and live is not None and live.is_later_start and not live_runs.waits_only_for(live, caller)


def _run_to_be(caller: Caller, session: pb.Session, agent: str, metadata: Mapping[str, str]) -> pb.RunInfo:
    """What a hook is told of a run that has no id yet."""
    run = pb.RunInfo(session_id=session.session_id, kind=pb.RUN_KIND_AGENT, source=pb.RUN_SOURCE_USER, name=agent)
    run.MergeFrom(pb.RunInfo(principal=caller.principal, user_key=session.user_key, metadata=metadata))
    return run
