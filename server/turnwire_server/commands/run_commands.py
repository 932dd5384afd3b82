"""Admits a command to a run that has started: a steer, an abort, a decision and so on."""

from copy import copy
from functools import partial

from turnwire import v1 as pb
from turnwire_server.commands import decisions, live_runs, resolve_call
from turnwire_server.commands.admission import Admission, Prepared
from turnwire_server.commands.screening import Screen
from turnwire_server.files import extraction
from turnwire_server.planning import inputs
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller, Scope
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Change, Transaction
from turnwire_server.store import runs, waits
from turnwire_server.store.log import SessionRef
from turnwire_server.util.errors import Refused, forbidden, invalid

_SCOPES: dict[str, tuple[Scope, ...]] = {
    "decide": ("approve",),
    "approve_edited": ("approve", "edit"),
    "resolve_call": (),
}
"""What the commands need that do not need just `run`. Who may resolve a call depends on the call."""


async def admit(admission: Admission, caller: Caller, command: pb.Command) -> pb.Ack:
    kind = command.WhichOneof("kind")
    for scope in _SCOPES.get(kind or "", ("run",)):
        caller.require(scope)
    if kind is None:
        raise invalid("command", "it has no kind that this server knows")
    screen, journals = admission.screen(), admission.journals
    if kind == "resolve_call":
        sharing = admission.services.hosts.directory.sharing
        caller = await resolve_call.in_tenant_of(journals, sharing, caller, command.resolve_call)

    found_in: list[str] = []

    async def prepare() -> Prepared:
        if kind in ("decide", "approve_edited"):
            decision = await _screened_decision(admission, caller, screen, getattr(command, kind), kind)
            return await decisions.prepare(journals, admission.services, caller, decision)
        if kind == "resolve_call":
            return await resolve_call.prepare(journals, admission.policies, screen, caller, command.resolve_call)
        if not command.run_id:
            raise invalid("run_id", "name the run")
        info = await runs.get(admission.database, caller.tenant, command.run_id)
        found_in.append(info.session_id)
        journal = await journals.open(SessionRef(caller.tenant, info.session_id))
        run = journal.state.find_run(command.run_id)
        screen.use(admission.redact_of(run.plan) if run else (), info)
        if kind in ("steer", "follow_up"):
            content = validation.user_input(getattr(command, kind).content, f"{kind}.content")
            await extraction.read_input(content, f"{kind}.content")
            content = await screen.input(content, f"{kind}.content")
            return journal, await input_change(admission, caller, journal.state, command.run_id, content, kind)
        if kind == "append_message":
            return journal, partial(_append, command.run_id, await _app_message(screen, command.append_message))
        reason = await screen.remark(validation.remark(getattr(command, kind).reason, f"{kind}.reason"))
        if caller.user_key is not None and not live_runs.waits_only_for(run, caller):
            await _refuse_anothers_later_start(admission, caller, info)
        stop = pb.StopRequested(principal=caller.principal, reason=reason)
        return journal, partial(_stop, command.run_id, stop, kind == "abort")

    namespace = f"host {caller.principal}" if caller.host_tenant else ""
    while True:
        try:
            return await admission.admit_once(caller, command.request_id, command, prepare, namespace, screen)
        except Refused as refusal:
            # A later start that a fork took meanwhile is gone from its session, and has not ended.
            if refusal.reason != "RUN_ENDED" or not await _has_moved(admission, caller, command.run_id, found_in):
                raise


async def _refuse_anothers_later_start(admission: Admission, caller: Caller, run: pb.RunInfo) -> None:
    while run.source == pb.RUN_SOURCE_DELEGATION:
        run = await runs.get(admission.database, caller.tenant, run.parent_run_id)
    if run.HasField("start_time") and run.principal != caller.principal:
        raise forbidden("an end user's token cannot stop a later start that another caller made")


async def refuse_run_for_staff(admission: Admission, caller: Caller, run: Run) -> None:
    """Staff may start in a user's session what that user could not. The user must not then give it orders."""
    if caller.user_key is None:
        return
    tenant_agents, info = admission.planner.agents_of(caller.tenant), run.info
    names = [info.name]
    while info.source == pb.RUN_SOURCE_DELEGATION:
        info = await runs.get(admission.database, caller.tenant, info.parent_run_id)
        names.append(info.name)
    agents = [await tenant_agents.if_usable(name) for name in names if name]
    if info.principal != caller.principal:  # The user's own run was planned with no way to such an agent.
        agents += await tenant_agents.reached_by(run.plan.agent)
    if any(each and not each.settings.end_users for each in agents):
        raise forbidden("this run's agent is not for end users, or can pass its work to one that is not")


async def _has_moved(admission: Admission, caller: Caller, run_id: str, found_in: list[str]) -> bool:
    return bool(found_in) and (await runs.get(admission.database, caller.tenant, run_id)).session_id != found_in[-1]


async def input_change(
    admission: Admission, caller: Caller, state: SessionState, run_id: str, content: list[pb.Block], kind: str
) -> Change[pb.Ack]:
    """The change that queues a steer or a follow-up, which is examined under its run's plan."""
    examined = inputs.Input(content)
    if (run := state.find_run(run_id)) and run.info.kind == pb.RUN_KIND_AGENT:
        await refuse_run_for_staff(admission, caller, run)
        examined = await inputs.examine(run.plan, admission.services.models, content, inputs.authored_by(caller))
    return partial(live_runs.queue_input, run_id, examined, admission.limits, kind == "steer")


async def _screened_decision(
    admission: Admission, caller: Caller, screen: Screen, given: pb.Decide | pb.ApproveEdited, kind: str
) -> pb.Decide | pb.ApproveEdited:
    if (isinstance(given, pb.Decide) and not given.reason) or not admission.policies.redact_anywhere():
        return given
    validation.remark(given.reason, f"{kind}.reason")
    session_id = await waits.session_of_approval(admission.database, caller.tenant, given.approval_id)
    if run := (await admission.journals.open(SessionRef(caller.tenant, session_id))).state.run:
        screen.use(admission.redact_of(run.plan))
    decision = copy(given)
    decision.reason = await screen.remark(given.reason)
    if isinstance(given, pb.ApproveEdited):
        await screen.check_arguments(given.arguments_json, f"{kind}.arguments_json")
    return decision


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
