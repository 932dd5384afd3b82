"""Later starts. One is stored as what was asked for, and is planned when its time comes."""

import logging
from functools import partial

from turnwire import v1 as pb
from turnwire_server.commands.admission import Admission
from turnwire_server.live.journal import Journal
from turnwire_server.planning import replanning
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.validation import ValidStart
from turnwire_server.session.changes.runs import (
    MAX_SCHEDULED_RUNS,
    NewRun,
    failed,
    give_receipt,
    later_plan,
    schedule_run,
)
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.util.errors import Refused, StoreUnavailable, forbidden, invalid, over_limit

MAX_DAYS = 366
MAX_SESSION_BYTES = 32 << 20

logger = logging.getLogger(__name__)


def time_of(request: pb.Start, now: float) -> float | None:
    """When a later start is due. None for any other."""
    if (field := request.WhichOneof("later")) is None:
        return None
    if not request.input:
        raise invalid("input", "a later start needs some")
    if request.on_busy not in (pb.ON_BUSY_UNSPECIFIED, pb.ON_BUSY_QUEUE):
        raise invalid("on_busy", "a later start always queues behind a live run")
    if field == "start_time":
        seconds = request.start_time.seconds + request.start_time.nanos / 1e9 - now
        seconds = 0 if -86400 < seconds < 0 else seconds  # A slow job or clock, and not a wrong year.
    else:
        seconds = request.start_after_seconds
    if not 0 <= seconds <= MAX_DAYS * 86400:
        raise invalid(field, f"it must be from now to {MAX_DAYS} days ahead")
    return now + seconds


def store(
    caller: Caller, start: ValidStart, session: pb.Session, as_of_now: Plan, at: float, tx: Transaction
) -> pb.Ack:
    """The change that stores a later start. `as_of_now` shows that the start could be planned today."""
    if as_of_now.blocked:
        raise invalid("input", as_of_now.blocked)
    # Or else a delay of a second would get round every approval that unattended runs are spared.
    plan = later_plan(as_of_now, start.request.agent, start.input, withholds_grants="approve" not in caller.scopes)
    plan.message_id = start.request.message_id
    plan.private_toolsets.extend(as_of_now.private_toolsets)
    run_id = schedule_run(tx, session, NewRun(pb.RUN_KIND_AGENT, plan, caller.principal, start.request.metadata), at)
    scheduled = tx.state.scheduled.values()
    if len(scheduled) > MAX_SCHEDULED_RUNS or sum(run.plan.ByteSize() for run in scheduled) > MAX_SESSION_BYTES:
        raise over_limit(f"a session holds up to {MAX_SCHEDULED_RUNS} later starts and {MAX_SESSION_BYTES >> 20} MiB")
    return pb.Ack(run_id=run_id)


async def begin(admission: Admission, journal: Journal, run: Run) -> bool:
    """Starts, queues or fails a later start that is due. False if it must wait longer."""
    if admission.services.hold.is_engaged:
        return False
    tenant, principal = journal.key.tenant, run.info.principal
    scopes = admission.policies.scopes_now(tenant, principal)
    try:
        if (run.due_at() or 0) < admission.services.hold.until:
            raise forbidden("runs were held at its time, and it may have run before the store was restored")
        if "run" not in scopes:
            raise forbidden(f"{principal!r}, whose start it was, may no longer start runs")
        plan = await replanning.for_later_start(admission.planner, tenant, run, journal.state)
        plan.withholds_grants |= "approve" not in scopes
    except StoreUnavailable:
        raise
    except Refused as refusal:
        await journal.update(partial(_fail, run.id, f"the run could not start: {refusal}"))
        return True
    try:
        await journal.update(partial(_open, admission, tenant, run, plan))
    except Refused as refusal:
        if refusal.reason != "LIMIT_EXCEEDED":
            raise
        logger.info("run %s will begin later: %s", run.id, refusal)
        return False
    return True


def _open(admission: Admission, tenant: str, run: Run, plan: Plan, tx: Transaction) -> None:
    """Another replica, an abort or a fork may have come first."""
    if run.id in tx.state.scheduled:
        info = run.info
        new = NewRun(info.kind, plan, info.principal, info.metadata, info.source, run_id=run.id)
        admission.admit_run(tenant, pb.Session(session_id=info.session_id), new, tx, pb.ON_BUSY_QUEUE)
        if plan.for_end_user:
            limit = admission.allowances.max_live_runs(replanning.caller_of(tenant, run))
            tx.users_run_limit = (info.principal, limit)


def _fail(run_id: str, problem: str, tx: Transaction) -> None:
    if run := tx.state.scheduled.get(run_id):
        give_receipt(tx, run, failed(pb.STOP_REASON_FAILED, problem))
