"""What metrics and spans need to know of a commit, beyond its events."""

from turnwire_server.session.calls import Call
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.log import SessionRef
from turnwire_server.telemetry import Telemetry


def dispatched_call(tx: Transaction, call_id: str) -> Call | None:
    """The call as it was before this commit, if it had been sent to its tool."""
    run = tx.committed.run
    call = run.calls.get(call_id) if run else None
    return call if call and call.dispatches else None


def trace_commit(telemetry: Telemetry, key: SessionRef, tx: Transaction) -> None:
    """Reports what no span is open for: calls that never reached a tool, and how attempts and runs ended."""
    for kind, event in tx.events:
        if kind not in ("tool_ended", "retry_scheduled", "run_ended"):
            continue
        run = tx.changed_runs.get(event.run_id) or tx.run
        if kind == "run_ended":
            telemetry.run_ended(key.tenant, run.info, run.plan.trace_context)
        elif kind == "retry_scheduled":
            telemetry.attempt_failed(run.info, event.retry_scheduled.error)
        elif dispatched_call(tx, event.tool_ended.result.call_id) is None:
            telemetry.call_not_sent(run.info, run.plan.trace_context, event.tool_ended.result)
