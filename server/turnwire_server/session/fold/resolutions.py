"""Folds the events of calls that wait or end unknown, of the results that settle them, and of their guards."""

from turnwire import v1 as pb
from turnwire_server.session import resolvable
from turnwire_server.session.content import seconds_of
from turnwire_server.session.fold.runs import wake
from turnwire_server.session.record_pb2 import Record, ResolvableCall
from turnwire_server.session.run_states import IllegalEvent
from turnwire_server.session.state import INHERITED, Call, LateResult, Resolution, Run, SessionState


def call_waiting(state: SessionState, run: Run, record: Record) -> None:
    info = record.event.call_waiting
    wait = record.sub_agent_call
    if not record.HasField("sub_agent_call"):
        wait = resolvable.describe(run, run.calls[info.call_id], pb.CALL_STATE_WAITING, seconds_of(record.event))
        wait.info.CopyFrom(info)
    run.waits[info.call_id] = wait


def call_unknown(state: SessionState, run: Run, record: Record) -> None:
    """A run's own calls became unknown with their `tool_ended`, which is all that logs of format 1 hold."""
    if record.HasField("sub_agent_call"):
        _became_unknown(state, run, record.sub_agent_call)


def call_settled(state: SessionState, run: Run, record: Record) -> None:
    call_id = record.event.call_settled.call_id
    if run.waits.pop(call_id, None) is None:
        _became_known(state, state.unknown_calls.pop(call_id))


def call_ended(state: SessionState, run: Run, call: Call, status: pb.ToolStatus.ValueType, now: float) -> None:
    """The part of `tool_ended` that concerns waits and unknown outcomes."""
    if status == pb.TOOL_STATUS_UNKNOWN:
        if call.deliveries == 1 and call.id not in run.waits:
            state.sole_executors[call.token] = call.executor
        _became_unknown(state, run, resolvable.describe(run, call, pb.CALL_STATE_UNKNOWN, now))
        if call.returned and not call.returned.cancelled:
            _take_result(state, call.id, call.returned.output, "")
    elif run.waits.pop(call.id, None) is None and call.id in run.supplied:
        # The host's own answer was used, and the supplied one was not.
        state.resolutions[call.id] = state.resolutions[call.id]._replace(host_answered=True)
    if status != pb.TOOL_STATUS_OK:
        # A sub-agent that did not finish has not reported the results that were supplied to it, so they are late ones.
        for wait in [each for each in run.waits.values() if each.own_call_id == call.id]:
            _became_unknown(state, run, wait)


def tool_returned(state: SessionState, record: Record) -> None:
    returned = record.event.tool_returned
    run = state.run
    if not returned.resolved_by and (call := state.call_holding(record.returned.token)):
        call.returned = record.returned
    elif returned.call_id in state.unknown_calls or returned.call_id in state.resolutions:
        _take_result(state, returned.call_id, record.returned.output, returned.resolved_by)
    elif run is None:
        raise IllegalEvent(f"the call {returned.call_id} expects no result")
    else:
        wait = run.waits.get(returned.call_id) or resolvable.describe(
            run, run.calls[returned.call_id], pb.CALL_STATE_WAITING, seconds_of(record.event)
        )
        _remember(state, wait, record.returned.output, returned.resolved_by)
        run.supplied[returned.call_id] = record.returned.output
        wake(run, record)


def late_result_told(state: SessionState, call_id: str) -> None:
    _became_known(state, state.late_results.pop(call_id).call)


def guard(state: SessionState, tool_name: str, cause: str) -> None:
    state.guards[tool_name] = state.guards.get(tool_name, frozenset()) | {cause}


def lift_guard(state: SessionState, tool_name: str, causes: frozenset[str]) -> None:
    """The guard stays for as long as it has another cause."""
    if others := state.guards.pop(tool_name, frozenset()) - causes:
        state.guards[tool_name] = others


def _became_known(state: SessionState, call: ResolvableCall) -> None:
    state.reconciled.discard(call.info.call_id)
    lift_guard(state, call.info.tool_name, frozenset({call.info.call_id}))


def _became_unknown(state: SessionState, run: Run, call: ResolvableCall) -> None:
    call_id = call.info.call_id
    run.waits.pop(call_id, None)
    guard(state, call.info.tool_name, call_id)
    if call_id in run.supplied:
        state.late_results[call_id] = LateResult(call, run.supplied[call_id])
    else:
        state.unknown_calls[call_id] = call


def _take_result(state: SessionState, call_id: str, output: pb.ToolOutput, resolved_by: str) -> None:
    """A result for a call that ended unknown, or its host's own answer after someone has supplied one."""
    if (earlier := state.resolutions.get(call_id)) is None:
        call = state.unknown_calls.pop(call_id)
        _remember(state, call, output, resolved_by)
        state.late_results[call_id] = LateResult(call, output)
        return
    state.resolutions[call_id] = earlier._replace(host_answered=True)
    if output.is_error != earlier.is_error:
        guard(state, earlier.call.info.tool_name, INHERITED)
        state.late_results[call_id] = LateResult(earlier.call, output, contradicts=True)


def _remember(state: SessionState, call: ResolvableCall, output: pb.ToolOutput, resolved_by: str) -> None:
    resolution = Resolution(call, resolvable.digest(output), output.is_error, resolved_by, not resolved_by)
    state.resolutions[call.info.call_id] = resolution
