"""Writes whatever came of a delivery into the log."""

from turnwire import v1 as pb
from turnwire_server.session.bound_tools import is_idempotent, is_write
from turnwire_server.session.call_messages import pending_call, status_of
from turnwire_server.session.calls import DONE, SENT, Call
from turnwire_server.session.changes import questions
from turnwire_server.session.changes.calls import (
    UNKNOWN_OUTCOME,
    close_call,
    close_unanswered_call,
    close_unfinished_call,
    close_unsent_call,
)
from turnwire_server.session.changes.waits import make_wait, withdraw
from turnwire_server.session.content import text_of
from turnwire_server.session.questions import asked_for
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.transaction import Transaction
from turnwire_server.tools.source import Answered, Asks, HandedBack, Later, Lost, Outcome, Stopped, Unreachable, Unsure

MAX_LOSSES = 3
MAX_DISPATCHES = 50


def record(call_id: str, outcome: Outcome, tx: Transaction) -> None:
    if (call := tx.run.calls.get(call_id)) is None or call.phase == DONE:
        return
    match outcome:
        case Answered() if outcome.child_run and (unknown := _left_unknown_in_workflow(tx, call)):
            text = UNKNOWN_OUTCOME.format(
                why=f"its agent's call of {unknown.tool_name} ({unknown.call_id}) has no result"
            )
            close_call(tx, call, pb.TOOL_STATUS_UNKNOWN, text, child_run=outcome.child_run)
        case Answered(output, events, child_run, effect_state, then):
            for event in events:
                tx.add(event)
            close_call(tx, call, answer_status(outcome), output, child_run=child_run, effect_state=effect_state)
            if then and not output.is_error:
                then(tx)
        case Later(seconds):
            _defer(tx, call, seconds)
        case HandedBack(started):
            _hand_back(tx, call, started)
        case Asks():
            _ask(tx, call, outcome)
        case Unreachable(why):
            close_unsent_call(tx, call, why)
        case Unsure() | Stopped() | Lost() if call_id in tx.run.waits:
            _defer(tx, call, 0)  # Its result was supplied meanwhile, and counts now that its host has given none.
        case Unsure(output):
            close_unanswered_call(tx, call, pb.TOOL_STATUS_UNKNOWN, text_of(output.content, " ").rstrip("."))
        case Stopped(why, status):
            close_unanswered_call(tx, call, status, why)
        case Lost(why) if not is_idempotent(tx.run.tools[call.tool_name].definition):
            close_unanswered_call(tx, call, pb.TOOL_STATUS_UNKNOWN, why)
        case Lost(why) if call.losses >= MAX_LOSSES:
            close_unanswered_call(tx, call, pb.TOOL_STATUS_ERROR, f"after {call.losses + 1} tries, {why}")
        case Lost():
            _hand_back(tx, call, started=True, lost=True)


def answer_status(answer: Answered) -> pb.ToolStatus.ValueType:
    if answer.child_run and answer.child_run.receipt.stop_reason == pb.STOP_REASON_ABORTED:
        return pb.TOOL_STATUS_ABORTED
    return status_of(answer.output)


def _left_unknown_in_workflow(tx: Transaction, step: Call) -> pb.PendingCall | None:
    """A model reads what its sub-agent says of an unknown write. A workflow reads only the step's status."""
    unknown = tx.state.unknown_calls.values() if tx.run.info.kind == pb.RUN_KIND_WORKFLOW else ()
    return next((each.info for each in unknown if each.own_call_id == step.id and is_write(each.tool)), None)


def _defer(tx: Transaction, call: Call, seconds: float) -> None:
    if tx.run.traits.may_wait or call.id in tx.run.waits:
        make_wait(tx, call, pb.Event(call_waiting=pending_call(tx.run, call, pb.CALL_STATE_WAITING, tx.now)), seconds)
    else:
        why = f"the tool would answer later, and {tx.run.traits.name} cannot wait"
        close_unanswered_call(tx, call, pb.TOOL_STATUS_ERROR, why)


def _hand_back(tx: Transaction, call: Call, started: bool, lost: bool = False) -> None:
    withdraw(tx, [wait for wait in asked_for(tx.run, call.id) if wait.answer is None], "its call has come back")
    tx.add(pb.Event(tool_handed_back=pb.ToolHandedBack(call_id=call.id, started=started)), Record(lost=lost))
    if call.dispatches >= MAX_DISPATCHES:
        close_unsent_call(tx, tx.run.calls[call.id], f"its hosts handed it back {MAX_DISPATCHES} times")


def _ask(tx: Transaction, call: Call, asks: Asks) -> None:
    """The call passes the gates again once it has its answers.

    A server that gives no state could not know next time what it had done, so it has done nothing. Any other may have,
    and the call keeps its claim to the effect.
    """
    started = asks.state is not None
    if why := questions.why_not_asked(tx, call, asks.questions):
        if started:
            close_unfinished_call(tx, call, why)
        else:
            close_unsent_call(tx, call, why, unreachable=False)
        return
    if call.phase == SENT:
        _hand_back(tx, call, started)
    if (moved := tx.run.calls.get(call.id)) and moved.phase != DONE:
        questions.ask(tx, moved, asks.questions, asks.seconds, asks.state)
