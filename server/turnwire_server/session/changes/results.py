"""The changes that record a result which comes from outside its call's attempt: from a host, a caller or a lookup."""

from turnwire import v1 as pb
from turnwire_server.session.call_messages import result_record
from turnwire_server.session.calls import has_output
from turnwire_server.session.changes.waits import add_answer
from turnwire_server.session.record_pb2 import Record, ResolvableCall
from turnwire_server.session.transaction import Transaction

RECONCILE = "reconcile"
_NEVER_BEGAN = pb.ToolOutput(content=[pb.Block(text="Not run: its host never began it.")], is_error=True)


def resolve(
    tx: Transaction, call: ResolvableCall, output: pb.ToolOutput, resolved_by: str, *, has_no_plugin_hook: bool = False
) -> None:
    """Log a result that did not come from the call's own delivery, and audit it."""
    record = result_record(call.info.call_id, output, resolved_by)
    record.has_no_plugin_hook = has_no_plugin_hook
    add_answer(tx, record, call.info.run_id)
    tx.audit("resolved", resolved_by, call.info, "it failed" if output.is_error else "it succeeded")


def add_host_result(tx: Transaction, executor: str, result: pb.CallResult) -> None:
    """Log what a host sends while no worker waits for it. A repeat changes nothing."""
    state = tx.state
    if call := state.call_holding(result.token):
        # Only the instance that was sent a call knows what it did with it.
        if executor == call.executor or not (result.not_started or result.abandoned):
            tx.add(pb.Event(tool_returned=pb.ToolReturned(call_id=call.id)), Record(returned=result))
        return
    unanswered = [each.call for each in state.resolutions.values() if not each.host_answered]
    for each in (*state.pending_calls().values(), *unanswered):
        never_began = result.not_started and each.sole_executor == executor
        if each.token == result.token and (never_began or has_output(result)):
            output = _NEVER_BEGAN if never_began else result.output
            add_answer(tx, result_record(each.info.call_id, output, ""), each.info.run_id)
