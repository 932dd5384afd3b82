"""What callers can do to a run that has started, as changes to its session."""

from turnwire import v1 as pb
from turnwire_server.planning.inputs import Input
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.settings import Limits
from turnwire_server.session import run_states
from turnwire_server.session.changes.runs import ABORTED, NewRun, end_run, give_receipt
from turnwire_server.session.changes.waits import withdraw_unsent
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.util.errors import conflict, invalid, over_limit
from turnwire_server.util.ids import new_id

MAX_QUEUED_BYTES = 128 << 20
MAX_APP_MESSAGES = 10_000
MAX_APP_MESSAGE_BYTES = 32 << 20


def target(tx: Transaction, run_id: str, *, aborting: bool = False) -> Run:
    """The run that a command names. A child run and a later start take only an abort."""
    if (run := tx.state.find_run(run_id)) is None:
        raise conflict("RUN_ENDED", f"run {run_id} has ended")
    if run_id in tx.state.scheduled and not aborting:
        raise conflict("RUN_SCHEDULED", f"run {run_id} has not begun; abort it, and start another")
    if run.traits.is_child and not aborting:
        raise conflict("SUB_AGENT", f"run {run_id} is {run.traits.name}; act on its parent, {run.info.parent_run_id}")
    return run


def queue_input(run_id: str, given: Input, limits: Limits, steer: bool, tx: Transaction) -> pb.Ack:
    """Queue a steer or a follow-up for the live run."""
    run = target(tx, run_id)
    if given.blocked:
        raise invalid("input", given.blocked)
    if run is not tx.state.run:
        raise conflict("RUN_QUEUED", f"run {run.id} is queued behind another, and takes no input yet")
    if run.abort is not None:
        raise conflict("RUN_ENDED", f"run {run.id} is being aborted")
    if run.info.kind != pb.RUN_KIND_AGENT:
        raise conflict("NO_MODEL", f"run {run.id} has no model to give input to")
    input_id = new_id("inp")
    tx.add(pb.Event(input_queued=pb.InputQueued(input_id=input_id, steer=steer)), content=given.content)
    if len(tx.state.inputs) > limits.max_queued_inputs or sum(tx.state.input_bytes.values()) > MAX_QUEUED_BYTES:
        raise over_limit(f"a session queues up to {limits.max_queued_inputs} inputs and {MAX_QUEUED_BYTES >> 20} MiB")
    if steer:
        withdraw_unsent(tx, "a steer came first")
    for warning in given.warnings:
        tx.warn(warning)
    return pb.Ack(run_id=run_id, input_id=input_id)


def append_message(tx: Transaction, run: Run, message: pb.Message) -> None:
    """Log an app message. These cost no tokens, so they would never bring on the compaction that frees them."""
    held = [each for each in (*tx.state.history, *tx.state.held_back, message) if each.role == pb.ROLE_APP]
    if len(held) > MAX_APP_MESSAGES or sum(each.ByteSize() for each in held) > MAX_APP_MESSAGE_BYTES:
        limit = f"{MAX_APP_MESSAGES} app messages and {MAX_APP_MESSAGE_BYTES >> 20} MiB of them"
        raise over_limit(f"a session holds up to {limit} since its last summary")
    tx.add(pb.Event(message_added=message), run_id=run.id)


def abort(tx: Transaction, run: Run, request: pb.StopRequested) -> None:
    """End a run at once if nothing of it is under way, or else ask its worker to."""
    if run is not tx.state.run:
        give_receipt(tx, run, ABORTED)
        return
    tx.add(pb.Event(abort_requested=request))
    withdraw_unsent(tx, "the run was aborted")
    # A call that may be running takes a worker to stop it, or to wait for it.
    if not run.fence and not any(call.token for call in run.open_calls()):
        end_run(tx, ABORTED)


def pause(tx: Transaction, run: Run, request: pb.StopRequested) -> None:
    if run.info.kind != pb.RUN_KIND_AGENT:
        raise conflict("NO_MODEL", f"run {run.id} is not an agent's, and could not be continued; abort it instead")
    if not run.pausing:
        tx.add(pb.Event(pause_requested=request), run_id=run.id)


def waits_only_for(run: Run | None, caller: Caller) -> bool:
    """Whether nothing of it is under way, and this caller could answer all that it waits for."""
    waits = run.pending_waits() if run and run.info.state in run_states.SUSPENDED else []
    return bool(waits) and caller.may_answer_all(waits)


def pause_queued_messages(tx: Transaction, newer: NewRun) -> bool:
    """A chat's message that is still queued may be taken back by a newer one, so it only joins the history."""
    queued = [run for run in tx.state.queue if newer.plan.message_id and run.plan.message_id and not run.is_later_start]
    for run in queued:
        stop = abort if run.plan.message_id == newer.plan.message_id else pause  # An edit replaces it.
        stop(tx, run, pb.StopRequested(principal=newer.principal, reason="a newer message came"))
    return bool(queued)
