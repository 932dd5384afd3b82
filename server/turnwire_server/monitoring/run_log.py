"""The log lines about runs. They hold ids, names and counts, and never what a user, a model or a tool said."""

import logging
from functools import partial

from turnwire import v1 as pb
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.log import SessionRef
from turnwire_server.util.log_fields import log_fields
from turnwire_server.util.wording import short_name

logger = logging.getLogger(__name__)


def log_commit(key: SessionRef, tx: Transaction) -> None:
    for at, (kind, event) in enumerate(tx.events):
        match kind:
            case "run_ended":
                _log_end(key, tx.changed_runs[event.run_id].info)
            case "retry_scheduled" if event.retry_scheduled.HasField("error"):
                _log_retry(key, event)
            # A sub-agent's call is logged in its own session, and not again by each parent that lists it.
            case "call_unknown" if not tx.appended.records[at].HasField("sub_agent_call"):
                call = event.call_unknown
                fields = _fields(key, event.run_id, "unknown_outcome", call_id=call.call_id, tool=call.tool_name)
                logger.warning("a call's outcome is unknown", extra=fields)


def _log_end(key: SessionRef, run: pb.RunInfo) -> None:
    receipt = run.receipt
    fields = partial(
        _fields,
        key,
        run.run_id,
        agent=run.name,
        parent_run_id=run.parent_run_id,
        stop_reason=short_name(pb.StopReason, receipt.stop_reason),
        cause=short_name(pb.FailureCause, receipt.error.cause) if receipt.error.cause else None,
        attempts=receipt.attempts,
    )
    totals = fields(
        "run_ended",
        steps=receipt.steps,
        duration_ms=receipt.duration_ms,
        input_tokens=receipt.usage.input_tokens,
        output_tokens=receipt.usage.output_tokens,
        cost_usd=receipt.cost.usd,
    )
    logger.info("a run ended", extra=totals)
    if run.state == pb.RUN_STATE_DEAD_LETTER:
        logger.warning("a run became a dead letter", extra=fields("dead_letter"))


def _log_retry(key: SessionRef, event: pb.Event) -> None:
    error = event.retry_scheduled.error
    fields = partial(_fields, key, event.run_id)
    if error.orderly_shutdown:
        logger.info("a run was left for the next server", extra=fields("handover"))
    elif error.cause == pb.FAILURE_CAUSE_WORKER_LOST:
        logger.warning("a run was taken over from a server that stopped", extra=fields("takeover"))
    else:
        cause = short_name(pb.FailureCause, error.cause)
        retry_time = event.retry_scheduled.retry_time.ToJsonString()
        logger.info("a run will be retried", extra=fields("retry", cause=cause, retry_time=retry_time))


def _fields(key: SessionRef, run_id: str, event: str, **more: object) -> dict[str, object]:
    return log_fields(event, tenant=key.tenant, session_id=key.session_id, run_id=run_id, **more)
