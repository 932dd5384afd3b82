"""Keeps a sub-agent and its parent in step: waits and unknown calls go up, and their answers go down.

People act on the parent, whose worker passes each answer down. So no change spans two sessions, and the parent can
be suspended for as long as its child is. Each change here is safe to repeat.
"""

from turnwire import v1 as pb
from turnwire_server.commands import live_runs
from turnwire_server.session.changes.waits import add_answer, mirror_unknown, mirror_wait, withdraw
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Transaction


def interrupt(tx: Transaction) -> None:
    """A change to the child: abort it, unless it has ended."""
    if tx.state.run is not None and tx.run.abort is None:
        live_runs.abort(tx, tx.run, pb.StopRequested(reason="its parent was interrupted"))


def pass_down(parent_run: Run, parent: SessionState, interrupted: bool, tx: Transaction) -> SessionState:
    """A change to the child: take in what has happened to its parent. Returns the child's new state."""
    if tx.state.run is None:
        return tx.state
    for id_ in [*tx.state.unknown_calls, *(wait.id for wait in tx.run.pending_waits())]:
        above = parent.late_results.get(id_) or parent_run.waits.get(id_)
        # One answer may withdraw another wait.
        if above and above.answer and not (id_ in tx.run.waits and tx.run.waits[id_].answer):
            add_answer(tx, above.answer)
    # A steer ends waits, even if it lets running calls finish.
    if interrupted or (parent.stopping() and tx.run.pending_waits()):
        interrupt(tx)
    return tx.state


def pass_up(call_id: str, child: SessionState, tx: Transaction) -> None:
    """A change to the parent: show what the child of this call waits for, and what it has left unknown."""
    run = tx.run
    for id_, shown in list(tx.state.unknown_calls.items()):
        if shown.own_call_id == call_id and id_ not in child.unknown_calls:
            tx.add(pb.Event(call_settled=pb.CallSettled(call_id=id_)))
    for id_, unknown in child.unknown_calls.items():
        # A wait whose result came too late for the child becomes unknown too, so that the parent is told.
        if id_ in run.waits or not (id_ in tx.state.unknown_calls or id_ in tx.state.resolutions):
            mirror_unknown(tx, call_id, unknown)
    pending = {wait.id: wait for wait in child.run.pending_waits()} if child.run else {}
    withdraw(tx, [wait for wait in run.pending_waits() if wait.call_id == call_id and wait.id not in pending])
    for wait in pending.values():
        if wait.id not in run.waits:
            mirror_wait(tx, call_id, wait)
