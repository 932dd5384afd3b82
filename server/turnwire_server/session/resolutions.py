"""The changes that make a call wait, and that record a result which comes from outside its attempt.

A host's late answer, a caller's `resolve_call` and a tool's `reconcile` all end in `add_result`.
"""

from turnwire import v1 as pb
from turnwire_server.session import resolvable
from turnwire_server.session.approvals import withdraw_approvals
from turnwire_server.session.record_pb2 import Record, ResolvableCall
from turnwire_server.session.state import Call
from turnwire_server.session.transaction import Transaction

RECONCILE = "reconcile"
NOW_KNOWN = "the outcome of an earlier call of this tool is now known, and this one may have repeated it"


def start_wait(tx: Transaction, call: Call, seconds: float) -> None:
    info = resolvable.describe(tx.run, call, pb.CALL_STATE_WAITING, tx.now).info
    info.expire_time.FromMilliseconds(int((tx.now + seconds) * 1000))
    tx.add(pb.Event(call_waiting=info))


def add_result(tx: Transaction, call: ResolvableCall, output: pb.ToolOutput, resolved_by: str) -> None:
    """Log the result. A call that waits for approval because it may repeat this one goes back to its model."""
    info = call.info
    returned = pb.ToolReturned(call_id=info.call_id, resolved_by=resolved_by)
    tx.add(pb.Event(tool_returned=returned), Record(returned=pb.CallResult(output=output)), info.run_id)
    if info.call_id in tx.state.late_results and tx.state.run is not None:
        pending = tx.run.pending_approvals()
        repeats = [each for each in pending if each.lifts_guard and each.request.tool_name == info.tool_name]
        withdraw_approvals(tx, repeats, NOW_KNOWN)


def resolve(tx: Transaction, call: ResolvableCall, output: pb.ToolOutput, resolved_by: str) -> None:
    """Log a result that did not come from the call's own delivery, and audit it."""
    add_result(tx, call, output, resolved_by)
    tx.audit("resolved", resolved_by, call.info, "it failed" if output.is_error else "it succeeded")


def add_host_result(tx: Transaction, executor: str, result: pb.CallResult) -> pb.CallResult:
    """Log what a host sends while no worker waits for it, and return what it was taken as. A repeat changes nothing."""
    state = tx.state
    if result.not_started and state.sole_executors.get(result.token) == executor:
        output = pb.ToolOutput(content=[pb.Block(text="Not run: its host never began it.")], is_error=True)
        result = pb.CallResult(token=result.token, output=output)
    if call := state.call_holding(result.token):
        if executor != call.executor and (result.not_started or result.abandoned):
            return result  # Only the instance that was sent a call knows what it did with it.
        tx.add(pb.Event(tool_returned=pb.ToolReturned(call_id=call.id)), Record(returned=result))
    elif not result.cancelled and result.HasField("output"):
        unanswered = [each.call for each in state.resolutions.values() if not each.host_answered]
        for each in (*state.pending_calls().values(), *unanswered):
            if each.token == result.token:
                add_result(tx, each, result.output, "")
    return result


def add_sub_agent_call(tx: Transaction, own_call_id: str, call: ResolvableCall, state: pb.CallState.ValueType) -> None:
    """Show a sub-agent's waiting or unknown call on this run, where people can resolve it."""
    mirror = ResolvableCall()
    mirror.CopyFrom(call)
    mirror.own_call_id = own_call_id
    info = mirror.info
    info.child_run_id = call.call.run_id
    info.session_id = tx.run.info.session_id
    info.run_id = tx.run.id
    info.state = state
    if state == pb.CALL_STATE_UNKNOWN:
        info.caller_may_resolve = False
        info.ClearField("expire_time")
    event = pb.Event(call_waiting=info) if state == pb.CALL_STATE_WAITING else pb.Event(call_unknown=info)
    tx.add(event, Record(sub_agent_call=mirror))
