"""The changes that open a wait, answer it, and end it with no answer. Approvals are audited."""

from collections.abc import Iterable

from turnwire import v1 as pb
from turnwire_server.session.bound_tools import tool_id
from turnwire_server.session.call_messages import shared_fields
from turnwire_server.session.calls import Call
from turnwire_server.session.record_pb2 import Record, ResolvableCall
from turnwire_server.session.transaction import Transaction
from turnwire_server.session.waits import Wait
from turnwire_server.util.wording import short_name

MAX_WAIT_SECONDS = 1e8
NOW_KNOWN = "the outcome of an earlier call of this tool is now known, and this one may have repeated it"


def make_wait(tx: Transaction, call: Call, opening: pb.Event, seconds: float, effect_ids: Iterable[str] = ()) -> None:
    """Make a call wait. `opening` needs only what is particular to its kind."""
    record = Record(event=opening, tool_id=tool_id(tx.run.tools[call.tool_name]), effect_ids=effect_ids)
    request = getattr(record.event, opening.WhichOneof("kind") or "")
    request.MergeFrom(type(request)(**shared_fields(tx.run, call)))
    open_wait(tx, record, seconds)


def open_wait(tx: Transaction, record: Record, seconds: float) -> None:
    request = getattr(record.event, record.event.WhichOneof("kind") or "")
    request.expire_time.FromMilliseconds(int((tx.now + min(seconds, MAX_WAIT_SECONDS)) * 1000))
    _open(tx, record)


def mirror_wait(tx: Transaction, call_id: str, wait: Wait) -> None:
    """Show a wait of this call's sub-agent on the live run, where people can answer it."""
    _mirror(tx, _opening(wait, call_id))


def ask_again(tx: Transaction, approval: Wait, cause: pb.ApprovalCause.ValueType, reason: str) -> None:
    """Replace a pending approval, so that a yes to what it said counts for nothing.

    The new id follows from the old, so that a parent and its sub-agent can each do this by themselves.
    """
    withdraw(tx, [approval], reason)
    record = _opening(approval, approval.delegating_call_id)
    record.event.approval_requested.MergeFrom(pb.Approval(approval_id=f"{approval.id}a", cause=cause, reason=reason))
    _open(tx, record)


def _opening(wait: Wait, delegating_call_id: str) -> Record:
    record = Record(call_id=delegating_call_id, tool_id=wait.tool_id, sub_agent_call=wait.resolvable)
    record.effect_ids.extend(sorted(wait.effect_ids))
    getattr(record.event, wait.kind.opened_by).CopyFrom(wait.request)
    return record


def mirror_unknown(tx: Transaction, call_id: str, unknown: ResolvableCall) -> None:
    """Show an unknown call of this call's sub-agent on the live run, where people can resolve it."""
    record = Record(event=pb.Event(call_unknown=unknown.info), call_id=call_id, sub_agent_call=unknown)
    info = record.event.call_unknown
    info.state = pb.CALL_STATE_UNKNOWN
    info.caller_may_resolve = False
    info.ClearField("expire_time")
    _mirror(tx, record)


def add_answer(tx: Transaction, answer: Record, run_id: str | None = None) -> None:
    """Log the answer to a wait, or the result of an unknown call. `run_id` names the run that made the call."""
    event = answer.event
    tx.add(event, answer, run_id)
    if event.HasField("approval_decided"):
        _after_decision(tx, tx.run.waits[event.approval_decided.approval_id], event.approval_decided)
    elif (late := tx.state.late_results.get(event.tool_returned.call_id)) and tx.state.run is not None:
        # A call that waits for approval because it may repeat this one goes back to its model.
        withdraw(tx, [wait for wait in tx.run.pending_waits() if late.call.call.call_id in wait.effect_ids], NOW_KNOWN)


def withdraw(tx: Transaction, waits: Iterable[Wait], reason: str = "") -> None:
    """End waits that nobody has answered. With no reason, one whose time is over has expired."""
    for wait in waits:
        expired = not reason and wait.expires_at <= tx.now
        add_answer(tx, Record(event=wait.kind.withdrawal(wait.id, expired, reason)))


def withdraw_unsent(tx: Transaction, reason: str) -> None:
    """Withdraw every wait whose call has not been sent, so that no answer can send it now."""
    withdraw(tx, [wait for wait in tx.run.pending_waits() if wait.kind.before_dispatch], reason)


def expire_unsent(tx: Transaction) -> None:
    """Withdraw every wait whose call has not been sent, and whose time is over."""
    withdraw(tx, [wait for wait in tx.run.pending_waits() if wait.kind.before_dispatch and wait.expires_at <= tx.now])


def suspend(tx: Transaction) -> None:
    """Let the run go until one of its waits ends."""
    waits = pb.RunSuspended()
    for wait in tx.run.pending_waits():
        getattr(waits, wait.kind.listed_in).append(wait.id)
    tx.add(pb.Event(run_suspended=waits) if waits.approval_ids else pb.Event(run_waiting=waits))


def _mirror(tx: Transaction, record: Record) -> None:
    request = getattr(record.event, record.event.WhichOneof("kind") or "")
    request.child_run_id = request.child_run_id or request.run_id
    request.session_id = tx.run.info.session_id
    request.run_id = tx.run.id
    _open(tx, record)


def _open(tx: Transaction, record: Record) -> None:
    tx.add(record.event, record)
    if record.event.HasField("approval_requested") and not tx.run.traits.is_mirrored:
        tx.audit("asked", "gate:approval", record.event.approval_requested, record.event.approval_requested.reason)


def _after_decision(tx: Transaction, approval: Wait, decision: pb.ApprovalDecided) -> None:
    """Tell the model of an edit, and audit the decision."""
    request = approval.request
    if decision.arguments_json and not approval.delegating_call_id and tx.run.info.kind == pb.RUN_KIND_AGENT:
        why = f" Their reason: {decision.reason}" if decision.reason else ""
        change = f"The approver changed the arguments of your call of {request.tool_name} ({request.call_id})"
        tx.add_note(
            "edited",
            f"{change} to {decision.arguments_json}. The call went ahead with those, so do not make it again.{why}",
        )
    if not tx.run.traits.is_mirrored:
        verdict = "edited" if decision.arguments_json else short_name(pb.Verdict, decision.verdict)
        arguments_json = decision.arguments_json or request.arguments_json
        call = pb.ToolStarted(call_id=request.call_id, tool_name=request.tool_name, arguments_json=arguments_json)
        tx.audit(verdict, decision.principal or "gate:approval", call, decision.reason).approver = decision.approver
