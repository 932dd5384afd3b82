"""Admits the runs that are not an agent's turn: an invocation, a compaction, and an operator's retry."""

from turnwire import v1 as pb
from turnwire_server.control import agents, checks
from turnwire_server.control.admission import Admission
from turnwire_server.control.caller import Caller
from turnwire_server.errors import conflict, invalid, not_found, over_limit
from turnwire_server.ids import new_id
from turnwire_server.models.catalog import Models
from turnwire_server.models.interface import MAX_REPLY_BYTES
from turnwire_server.session.changes import schedule_retry
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Change, Transaction
from turnwire_server.store import audit, runs, sessions
from turnwire_server.store.database import Connection
from turnwire_server.store.journal import Journal
from turnwire_server.store.log import SessionKey


async def invoke(admission: Admission, caller: Caller, request: pb.InvokeRequest) -> pb.Ack:
    async def prepare() -> tuple[Journal, Change[pb.Ack]]:
        if len(request.arguments_json.encode()) > MAX_REPLY_BYTES:
            raise over_limit(f"arguments_json is over the limit of {MAX_REPLY_BYTES >> 20} MiB", "arguments_json")
        name = checks.label(request.tool_name, "tool_name", 512)
        fresh = pb.Session(title=name, user_key=request.user_key, metadata=request.metadata)
        journal, session = await admission.session(caller, request.session_id, fresh)
        plan, _ = await admission.planner.for_tools(caller, request.agent, session.user_key)
        names = [tool.definition.name for tool in plan.tools]
        if name not in names:
            hint = "; ".join([f"the agent's tools are: {', '.join(names)[:2000] or 'none'}", *plan.warnings])
            raise not_found("tool", name, "tool_name", hint)
        if name == "delegate" and name in plan.agent.builtin_tools:
            raise invalid("tool_name", "delegate needs a model; start a run instead")
        plan.call.CopyFrom(pb.ToolCall(call_id=new_id("call"), tool_name=name, arguments_json=request.arguments_json))
        info = pb.RunInfo(kind=pb.RUN_KIND_INVOKE, name=name, metadata=request.metadata)
        return journal, lambda tx: admission.open_run(tx, caller, session, info, plan)

    return await admission.once(caller.tenant, request.request_id, request, prepare)


async def compact(admission: Admission, caller: Caller, request: pb.CompactSessionRequest) -> pb.Ack:
    async def prepare() -> tuple[Journal, Change[pb.Ack]]:
        if not request.session_id:
            raise invalid("session_id", "name the session")
        journal, session = await admission.session(caller, request.session_id, pb.Session())
        last = journal.state.last_run
        if request.HasField("agent") or last is None:
            plan = Plan(agent=agents.define(request.agent, admission.planner.policies, caller.tenant)[0])
        else:
            plan = Plan(agent=last.plan.agent)
        await admission.planner.check_models(caller.tenant, plan.agent)
        info = pb.RunInfo(kind=pb.RUN_KIND_COMPACT, model=plan.agent.auxiliary_model)
        return journal, lambda tx: admission.open_run(tx, caller, session, info, plan)

    return await admission.once(caller.tenant, request.request_id, request, prepare)


async def retry(admission: Admission, models: Models, caller: Caller, request: pb.RetryRunRequest) -> pb.Ack:
    async def prepare() -> tuple[Journal, Change[pb.Ack]]:
        dead = await runs.get(admission.journals.database, caller.tenant, request.run_id)
        key = SessionKey(caller.tenant, dead.session_id)
        journal, session = await admission.journals.open(key), await sessions.get(admission.journals.database, key)
        plan = Plan()
        if dead.state == pb.RUN_STATE_DEAD_LETTER and (last := journal.state.last_run):
            # A retry continues from the history as it stands, so nothing that the dead letter did is done again.
            plan.CopyFrom(last.plan)
            del plan.input[:], plan.warnings[:]
            await admission.planner.hold_to_config(caller.tenant, plan)

        def change(tx: Transaction) -> pb.Ack:
            run = tx.state.find_run(dead.run_id)
            if run is not None and run.info.state == pb.RUN_STATE_AWAITING_RETRY:
                schedule_retry(tx, 0)
                ack = pb.Ack(run_id=run.id)
            else:
                unread = _dead_letter(tx, dead).discarded_inputs
                info = pb.RunInfo(kind=dead.kind, name=dead.name, model=dead.model, metadata=dead.metadata)
                info.source, info.retry_of_run_id = dead.source, dead.run_id
                starter = caller._replace(principal=dead.principal)
                ack = admission.open_run(tx, starter, session, info, plan)
                # A steer that was acknowledged may be the one that says not to pay.
                for each in unread:
                    queued = pb.InputQueued(input_id=new_id("inp"), steer=each.steer, content=each.content)
                    tx.add(pb.Event(input_queued=queued))
            tx.audit("retried", caller.principal, reason=dead.run_id)
            models.wake(agents.models_of(tx.run.plan.agent))
            return ack

        return journal, change

    return await admission.once(caller.tenant, "", request, prepare)


def _dead_letter(tx: Transaction, dead: pb.RunInfo) -> Run:
    """Refuses one that cannot be continued."""
    last = tx.state.last_run
    if dead.state != pb.RUN_STATE_DEAD_LETTER:
        raise conflict("NOT_A_DEAD_LETTER", f"run {dead.run_id} is not an open dead letter, and awaits no retry")
    if last is None or last.id != dead.run_id or not tx.state.awaits_model:
        problem = "it is not an agent's run" if dead.kind != pb.RUN_KIND_AGENT else "its session has moved on"
        raise conflict("CANNOT_RETRY", f"run {dead.run_id} cannot be continued, since {problem}; dismiss it")
    return last


async def dismiss(admission: Admission, caller: Caller, run_id: str) -> None:
    journals = admission.journals
    dead = await runs.get(journals.database, caller.tenant, run_id)
    entry = pb.AuditEntry(decision="dismissed", decided_by=caller.principal, session_id=dead.session_id, run_id=run_id)

    async def write(connection: Connection) -> None:
        await runs.close_dead_letter(connection, caller.tenant, run_id)
        await audit.write(connection, caller.tenant, entry, journals.clock.now())

    await journals.database.transact(write)
