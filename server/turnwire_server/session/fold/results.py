"""Folds the events of calls that end unknown, and of the results that come from outside a call's attempt."""

from turnwire import v1 as pb
from turnwire_server.session import call_messages, receipt
from turnwire_server.session.calls import Call, has_output
from turnwire_server.session.content import late_result_of, seconds_of
from turnwire_server.session.fold.runs import wake
from turnwire_server.session.record_pb2 import Record, ResolvableCall
from turnwire_server.session.state import LateResult, Resolution, Run, SessionState, remember, shallow_copy
from turnwire_server.session.waits import Wait


def call_unknown(state: SessionState, run: Run, record: Record) -> None:
    """A run's own calls became unknown with their `tool_ended`, which is all that logs of format 1 hold."""
    if call := call_messages.logged_in(record, record.event.call_unknown):
        _became_unknown(state, run, call)


def call_settled(state: SessionState, run: Run, record: Record) -> None:
    call_id = record.event.call_settled.call_id
    if run.waits.pop(call_id, None) is None:
        del state.unknown_calls[call_id]
        state.reconciled.discard(call_id)


def call_ended(state: SessionState, run: Run, call: Call, is_unknown: bool, was_sent: bool, now: float) -> None:
    """The part of `tool_ended` that concerns waits for results, and unknown outcomes."""
    assert call.result is not None
    if is_unknown:
        unknown = call_messages.describe_now(run, call, pb.CALL_STATE_UNKNOWN, now)
        if was_sent and call.deliveries == 1:
            unknown.sole_executor = call.executor
        _became_unknown(state, run, unknown)
        if call.returned and has_output(call.returned):
            _take_late_result(state, call_messages.result_record(call.id, call.returned.output, ""))
    elif run.waits.pop(call.id, None) and call.wait_id != call.id and call.id in state.resolutions:
        # The host's own answer was used, and the supplied one was not.
        state.resolutions[call.id] = state.resolutions[call.id]._replace(host_answered=True)
    if call.result.status != pb.TOOL_STATUS_OK:
        # A sub-agent that did not finish has not reported the results that were supplied to it, so they are late ones.
        for wait in list(run.waits.values()):
            if wait.call_id == call.id and wait.resolvable:
                _became_unknown(state, run, wait.resolvable)


def tool_returned(state: SessionState, record: Record) -> None:
    """A result is a host's first answer, a late one, or the answer to a wait. Its call may have been forgotten."""
    call_id = record.event.tool_returned.call_id
    run = state.run
    if run and not record.event.tool_returned.resolved_by and (call := state.call_holding(record.returned.token)):
        run.calls[call.id] = call = shallow_copy(call)
        call.returned = record.returned
    elif call_id in state.unknown_calls or call_id in state.resolutions:
        _take_late_result(state, record)
    elif run and (call_id in run.waits or call_id in run.calls):
        wait = run.waits.get(call_id) or _wait_to_come(run, run.calls[call_id], seconds_of(record.event))
        if wait.resolvable:
            _remember(state, wait.resolvable, record)
        run.waits[call_id] = wait._replace(answer=record)
        wake(run, record)


def was_shortened(state: SessionState, run: Run | None, call_id: str) -> None:
    if run is None or run.info.kind == pb.RUN_KIND_AGENT:
        state.has_shortened_result = True
    else:
        run.shortened_call_ids.add(call_id)


def late_result_told(state: SessionState, call_id: str, note: pb.Message) -> None:
    """A model reads the note. A program reads its step's result, so that is put right."""
    state.late_results.pop(call_id, None)
    state.reconciled.discard(call_id)
    if state.run is not None and note.HasField("late_result"):
        for name, result in state.run.step_results.items():
            if result is not None and result.call_id == call_id:
                state.run.step_results[name] = late_result_of(note)


def _wait_to_come(run: Run, call: Call, now: float) -> Wait:
    """Holds a result that was supplied while the host still has the call. It counts only if the call is deferred."""
    waiting = call_messages.describe_now(run, call, pb.CALL_STATE_WAITING, now)
    return Wait(waiting.info, resolvable=waiting)


def _settle(state: SessionState, late: LateResult) -> None:
    state.late_results[late.call.info.call_id] = late
    if state.run is not None and state.run.id == late.call.info.run_id:
        receipt.add_settlement(state.run.receipt, call_messages.settlement(late))


def _became_unknown(state: SessionState, run: Run, call: ResolvableCall) -> None:
    call_id = call.info.call_id
    if (wait := run.waits.pop(call_id, None)) and wait.answer:
        _settle(state, LateResult(call, wait.answer))
    else:
        state.unknown_calls[call_id] = call


def _take_late_result(state: SessionState, answer: Record) -> None:
    """A result for a call that ended unknown, or its host's own answer after someone has supplied one."""
    call_id = answer.event.tool_returned.call_id
    if call := state.unknown_calls.pop(call_id, None):
        _remember(state, call, answer)
        _settle(state, LateResult(call, answer))
    elif earlier := state.resolutions.get(call_id):
        state.resolutions[call_id] = earlier._replace(host_answered=True)
        if answer.returned.output.is_error != earlier.is_error:
            state.unseen_call_ids.add(call_id)
            state.reviewed_ids.discard(call_id)
            _settle(state, LateResult(earlier.call, answer, contradicts=True))


def _remember(state: SessionState, call: ResolvableCall, answer: Record) -> None:
    output = answer.returned.output
    is_from_host = not answer.event.tool_returned.resolved_by
    resolution = Resolution(call, call_messages.digest(output), output.is_error, is_from_host)
    remember(state.resolutions, call.info.call_id, resolution)
