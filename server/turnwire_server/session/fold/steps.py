"""Folds the events of a step and of its requests to the model."""

from turnwire import v1 as pb
from turnwire_server.session import numbering, receipt
from turnwire_server.session.calls import Call
from turnwire_server.session.content import results_message
from turnwire_server.session.record_pb2 import Record, Refusal, Workaround
from turnwire_server.session.run_states import IllegalEvent
from turnwire_server.session.state import Healing, Run, SessionState


def step_started(state: SessionState, run: Run, record: Record) -> None:
    run.open_step = record.event.step_started
    run.receipt.steps += 1
    run.replied = False
    if record.HasField("call"):
        run.calls = {record.call.call_id: Call(record.call)}


def step_ended(state: SessionState, run: Run, record: Record) -> None:
    results = [call.result for call in run.calls.values() if call.result]
    if results and run.info.kind != pb.RUN_KIND_INVOKE:
        state.result_places += numbering.packed(numbering.places_of_step(state, run))
    elif run.info.kind == pb.RUN_KIND_WORKFLOW:
        state.result_places += numbering.packed([numbering.Place()])  # A skipped step keeps its number.
    if run.info.kind != pb.RUN_KIND_AGENT:
        run.step_results[record.event.step_ended.name] = results[0] if results else None
    elif results:
        # The results take their reply's sequence, so that no compaction can part the two.
        state.history.append(results_message(results, state.history[-1].sequence))
        state.awaits_model = True
        run.invalid_steps = run.invalid_steps + 1 if all(call.invalid for call in run.calls.values()) else 0
        run.reminders.pop("continue", None)
        run.reminders.pop("format", None)
    state.history += state.held_back
    state.held_back.clear()
    run.fell_silent = not run.replied
    run.open_step = None
    for wait in run.waits.values():
        # Only now, since any call of an approval's own step may be the repeat.
        if wait.answer and wait.answer.event.approval_decided.verdict == pb.VERDICT_APPROVED:
            state.reviewed_ids |= wait.effect_ids
    run.calls = {}
    run.waits = {}


def model_call_started(state: SessionState, run: Run, record: Record) -> None:
    run.open_model_call = record.event.model_call_started
    run.model_calls += 1
    run.model_call_sequence = state.sequence
    if run.healing:
        begin_workaround(run, record)


def model_call_ended(state: SessionState, run: Run, record: Record) -> None:
    started = run.open_model_call
    ended = record.event.model_call_ended
    if started is None:
        raise IllegalEvent("no model call is open")
    run.open_model_call = None
    receipt.count_model_call(run.receipt, started.model, ended)
    if ended.stop in (pb.MODEL_STOP_ERROR, pb.MODEL_STOP_INTERRUPTED):
        if record.HasField("refusal"):
            run.healing = _after_refusal(run.healing, record.refusal)
    elif started.auxiliary:
        run.healing = run.healing and run.healing._replace(is_unanswered=False)
    else:
        run.healing = None
        state.model_refused = ended.stop == pb.MODEL_STOP_REFUSAL
        state.recap_due_at = 0
        run.failed_attempts.clear()
        if not record.usage_is_summed:
            state.reported_tokens = ended.usage.input_tokens
            state.reported_length = len(state.history)


def begin_workaround(run: Run, record: Record) -> None:
    if run.healing and record.HasField("workaround"):
        run.healing = Healing(run.healing.refusal, record.workaround, is_unanswered=True)


def _after_refusal(healing: Healing | None, refusal: Refusal) -> Healing:
    """Healing begins again for another model, and for a kind of refusal that leaves more to be tried."""
    if healing is None or refusal.model != healing.refusal.model or refusal.kind > healing.refusal.kind:
        return Healing(refusal, Workaround())
    return healing._replace(is_unanswered=False)
