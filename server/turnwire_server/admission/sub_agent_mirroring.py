"""Keeps a sub-agent and its parent in step: approvals and resolvable calls go up, decisions and results go down.

People act on the parent, whose worker passes each decision down. So no change spans two sessions, and the parent can
be suspended for as long as its child is. Each change here is safe to repeat.
"""

from turnwire import v1 as pb
from turnwire_server.admission import commands
from turnwire_server.session.approvals import decide_approval, request_approval
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.resolutions import add_result, add_sub_agent_call
from turnwire_server.session.state import INHERITED, Run, SessionState
from turnwire_server.session.transaction import Transaction


def interrupt(tx: Transaction) -> None:
    """A change to the child: abort it, unless it has ended."""
    if tx.state.run is not None and tx.run.abort is None:
        commands.abort(tx, tx.run, pb.StopRequested(reason="its parent was interrupted"))


def pass_down(parent_run: Run, parent: SessionState, interrupted: bool, tx: Transaction) -> SessionState:
    """A change to the child: take in what has happened to its parent. Returns the child's new state."""
    if tx.state.run is not None:
        _take_results(tx, parent_run, parent)
        # A steer ends waits for results, even if it lets running calls finish.
        if interrupted or (parent.stopping() and tx.run.pending_waits()):
            interrupt(tx)
    if tx.state.run is not None:
        for approval in tx.run.pending_approvals():
            if (mirror := parent_run.approvals.get(approval.request.approval_id)) and mirror.decision:
                decide_approval(tx, approval, mirror.decision)
        own_calls = tx.state.unknown_calls.keys() | tx.state.resolutions.keys()
        guarded_above = {tool for tool, causes in parent.guards.items() if causes - own_calls}
        _share_guards(tx, guarded_above - _inherited(tx.state), "its parent")
    return tx.state


def pass_up(call_id: str, child: SessionState, tx: Transaction) -> None:
    """A change to the parent: show what the child of this call waits for, and what it has left unknown."""
    _mirror_calls(tx, call_id, child)
    _share_guards(tx, _inherited(child) - tx.state.guarded_tools, "a sub-agent")
    _mirror_approvals(tx, call_id, child.run)


def _take_results(tx: Transaction, parent_run: Run, parent: SessionState) -> None:
    for call_id, call in tx.state.pending_calls().items():
        late = parent.late_results.get(call_id)
        if (output := late.output if late else parent_run.supplied.get(call_id)) is not None:
            add_result(tx, call, output, parent.resolutions[call_id].resolved_by)


def _mirror_calls(tx: Transaction, call_id: str, child: SessionState) -> None:
    shown = {id_: call for id_, call in tx.state.pending_calls().items() if call.own_call_id == call_id}
    pending = child.pending_calls()
    for id_ in shown:
        if id_ not in pending:
            tx.add(pb.Event(call_settled=pb.CallSettled(call_id=id_)))
    for id_, call in pending.items():
        # A wait whose result came too late for the child becomes unknown too, so that the parent is told.
        mirror = shown.get(id_) or tx.run.waits.get(id_)
        if mirror.info.state != call.info.state if mirror else id_ not in tx.state.resolutions:
            add_sub_agent_call(tx, call_id, call, call.info.state)


def _mirror_approvals(tx: Transaction, call_id: str, child: Run | None) -> None:
    pending = {each.request.approval_id: each.request for each in child.pending_approvals()} if child else {}
    for mirror in tx.run.pending_approvals():
        if mirror.call_id == call_id and mirror.request.approval_id not in pending:
            verdict = pb.VERDICT_EXPIRED if mirror.expires_at <= tx.now else pb.VERDICT_WITHDRAWN
            decide_approval(tx, mirror, pb.ApprovalDecided(verdict=verdict))
    for approval_id, request in pending.items():
        if child is not None and approval_id not in tx.run.approvals:
            shown = pb.Approval(child_run_id=child.id)
            shown.MergeFrom(request)
            request_approval(tx, shown, Record(call_id=call_id))


def _inherited(state: SessionState) -> set[str]:
    """The tools that stay guarded even if every unknown call of the session's own is resolved."""
    return {tool for tool, causes in state.guards.items() if INHERITED in causes}


def _share_guards(tx: Transaction, guarded: set[str], source: str) -> None:
    if new := sorted(guarded):
        message = f"a call of {', '.join(new)} by {source} has an unknown outcome, so the next one needs approval"
        tx.warn(message, Record(guarded_tools=new))
