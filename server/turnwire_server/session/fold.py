"""The fold: one record in, the state changed. Live runs and recovery both go through here and nowhere else."""

from turnwire import v1 as pb
from turnwire_server.session import compacted, receipt, run_states
from turnwire_server.session.content import calls_of, results_message, seconds_of, text_of
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.run_states import IllegalEvent
from turnwire_server.session.state import ApprovalState, Call, FailedAttempt, LateResult, Run, SessionState


def fold(state: SessionState, record: Record) -> Run | None:
    """Apply a record, and return the run that it belongs to."""
    event = record.event
    kind = event.WhichOneof("kind") or ""
    state.sequence = event.sequence
    if guarded := record.guarded_tools:
        state.guarded_tools.update(guarded)
    run = state.find_run(event.run_id)
    if run is None and record.HasField("plan"):
        run = _admit(state, record, getattr(event, kind))
    if run is not None and kind in run_states.TRANSITIONS:
        _move(run, run_states.next_state(run.info.state, kind), seconds_of(event))
    if for_session := _SESSION_EVENTS.get(kind):
        for_session(state, record)
    if run is not None and (for_run := _RUN_EVENTS.get(kind)):
        for_run(state, run, record)
    return run


def _admit(state: SessionState, record: Record, logged: pb.RunInfo) -> Run:
    run = Run(pb.RunInfo(), record.plan)
    run.info.CopyFrom(logged)
    run.info.state = run_states.QUEUED
    state.queue.insert(0 if record.goes_next else len(state.queue), run)
    return run


def _move(run: Run, to: pb.RunState.ValueType, now: float) -> None:
    if run.info.state in run_states.SUSPENDED:
        run.suspended_seconds += now - run.suspended_at
    if to in run_states.SUSPENDED:
        run.suspended_at = now
    if to != run_states.RUNNING:
        run.fence = 0
    run.info.state = to


def _message_added(state: SessionState, record: Record) -> None:
    message = record.event.message_added
    if message.role == pb.ROLE_APP:
        (state.held_back if state.run and state.run.calls else state.history).append(message)
        return
    state.history.append(message)
    state.awaits_model = message.role != pb.ROLE_ASSISTANT
    if record.call_id:
        del state.late_results[record.call_id], state.unknown_plans[record.call_id]
    if message.label == compacted.CONTEXT_LABEL:
        state.context_note = text_of(message.content)


def _input_queued(state: SessionState, record: Record) -> None:
    state.inputs[record.event.input_queued.input_id] = record.event.input_queued


def _input_applied(state: SessionState, record: Record) -> None:
    del state.inputs[record.event.input_applied.input_id]


def _input_discarded(state: SessionState, record: Record) -> None:
    queued = state.inputs.pop(record.event.input_discarded.input_id)
    if state.run is not None:
        state.run.discarded_inputs.append(queued)


def _tool_returned(state: SessionState, record: Record) -> None:
    if call := state.call_holding(record.returned.token):
        call.returned = record.returned
    else:
        started = state.unanswered.pop(record.returned.token)
        state.late_results[started.call_id] = LateResult(started, record.returned)


def _compacted(state: SessionState, record: Record) -> None:
    state.history = compacted.apply(state.history, record.event.compacted)
    state.reported_tokens = state.reported_length = 0
    state.context_note = ""
    if state.run:
        state.run.overflow = None


def _todos_changed(state: SessionState, record: Record) -> None:
    state.todos = list(record.event.todos_changed.todos)


def _skills_changed(state: SessionState, record: Record) -> None:
    state.skills = list(record.event.skills_changed.names)


def _run_started(state: SessionState, run: Run, record: Record) -> None:
    state.queue.remove(run)
    state.run = run
    run.started_at = seconds_of(record.event)
    if run.info.kind == pb.RUN_KIND_AGENT:
        state.last_run = run


def _attempt_started(state: SessionState, run: Run, record: Record) -> None:
    run.fence = state.sequence
    run.receipt.attempts += 1


def _retry_scheduled(state: SessionState, run: Run, record: Record) -> None:
    retry = record.event.retry_scheduled
    run.retry_at = retry.retry_time.ToMilliseconds() / 1000
    if retry.HasField("error"):
        run.failed_attempts.append(FailedAttempt(retry.error.cause, run.retry_at - seconds_of(record.event)))


def _abort_requested(state: SessionState, run: Run, record: Record) -> None:
    run.abort = record.event.abort_requested


def _pause_requested(state: SessionState, run: Run, record: Record) -> None:
    run.pausing = True


def _run_ended(state: SessionState, run: Run, record: Record) -> None:
    run.info.receipt.CopyFrom(record.event.run_ended.receipt)
    run.output_json = record.event.run_ended.output_json
    dead = run.info.receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER and not run.info.parent_run_id
    run.info.state = pb.RUN_STATE_DEAD_LETTER if dead else pb.RUN_STATE_ENDED
    run.fence = 0
    if run is state.run:
        state.run = None
    else:
        state.queue.remove(run)


def _step_started(state: SessionState, run: Run, record: Record) -> None:
    run.open_step = record.event.step_started
    run.receipt.steps += 1
    run.replied = False
    if record.HasField("call"):
        run.calls = {record.call.call_id: Call(record.call)}


def _step_ended(state: SessionState, run: Run, record: Record) -> None:
    results = [call.result for call in run.calls.values() if call.result]
    if run.info.kind != pb.RUN_KIND_AGENT:
        run.step_results[record.event.step_ended.name] = results[0] if results else None
    elif results:
        # Sharing its reply's sequence, no cut by sequence can part the two.
        state.history.append(results_message(results, state.history[-1].sequence))
        state.awaits_model = True
        run.invalid_steps = run.invalid_steps + 1 if all(call.invalid for call in run.calls.values()) else 0
        del run.reminders["continue"], run.reminders["format"]
    state.history += state.held_back
    state.held_back.clear()
    run.fell_silent = not run.replied
    run.open_step = None
    run.calls = {}
    run.approvals = {}


def _model_call_started(state: SessionState, run: Run, record: Record) -> None:
    run.open_model_call = record.event.model_call_started
    run.model_calls += 1
    run.model_call_sequence = state.sequence


def _model_call_ended(state: SessionState, run: Run, record: Record) -> None:
    started = run.open_model_call
    ended = record.event.model_call_ended
    assert started is not None
    run.open_model_call = None
    receipt.count_model_call(run.receipt, started.model, ended)
    if started.auxiliary:
        return
    if ended.stop == pb.MODEL_STOP_ERROR:
        if ended.error.cause == pb.FAILURE_CAUSE_CONTEXT_OVERFLOW:
            run.overflows += 1
            run.overflow = ended.error
    elif ended.stop != pb.MODEL_STOP_INTERRUPTED:
        run.overflows = 0
        run.failed_attempts.clear()
        state.reported_tokens = ended.usage.input_tokens
        state.reported_length = len(state.history)


def _leak_detected(state: SessionState, run: Run, record: Record) -> None:
    run.leaks[record.event.leak_detected.action] += 1
    run.leaky_model_call = run.model_calls


def _said(state: SessionState, run: Run, record: Record) -> None:
    message = record.event.message_added
    if message.role == pb.ROLE_ASSISTANT:
        run.replied = True
        run.text = (run.text if run.reminders.pop("resume", 0) else "") + text_of(message.content)
        run.calls = {call.call_id: Call(call) for call in calls_of(message.content)}
        if run.leaks and run.leaky_model_call != run.model_calls:
            run.leaks.clear()
    elif message.role == pb.ROLE_NOTE:
        run.fell_silent = False
        run.reminders[message.label] += 1
    elif message.role == pb.ROLE_USER:
        run.fell_silent = False
        run.invalid_steps = 0
        run.reminders.clear()
        run.repeats.clear()


def _tool_started(state: SessionState, run: Run, record: Record) -> None:
    started = record.event.tool_started
    run.calls[started.call_id].started = started


def _tool_dispatched(state: SessionState, run: Run, record: Record) -> None:
    call = run.calls[record.event.tool_dispatched.call_id]
    call.token = record.token
    call.executor = record.executor
    call.returned = None
    call.deliveries += 1
    call.dispatched_at = seconds_of(record.event)


def _tool_ended(state: SessionState, run: Run, record: Record) -> None:
    ended = record.event.tool_ended
    result = ended.result
    status = ended.result.status
    call = run.calls[result.call_id]
    if call.result is not None or call.started is None:
        raise IllegalEvent(f"tool_ended is not legal for {call.id}, which is not open")
    call.result = result
    call.invalid = ended.invalid
    latency = seconds_of(record.event) - call.dispatched_at if call.token else 0
    receipt.count_call(run.receipt, ended, max(0, round(latency * 1000)))
    run.failed_attempts.clear()
    if status == pb.TOOL_STATUS_UNKNOWN:
        state.guarded_tools.add(result.tool_name)
        state.unknown_plans[call.id] = run.plan
        if call.returned and not call.returned.cancelled:
            state.late_results[call.id] = LateResult(call.started, call.returned)
        else:
            state.unanswered[call.token] = call.started
    if status in (pb.TOOL_STATUS_ERROR, pb.TOOL_STATUS_TIMEOUT):
        run.failure_streaks[result.tool_name] += 1
    elif status == pb.TOOL_STATUS_OK:
        del run.failure_streaks[result.tool_name]
    if not ended.invalid and status not in (pb.TOOL_STATUS_SKIPPED, pb.TOOL_STATUS_ABORTED):
        _count_repeat(run, call, result)


def _count_repeat(run: Run, call: Call, result: pb.ToolResult) -> None:
    seen = (block.text or block.image.data for block in result.content if block.text != CHANGE_APPROACH)
    outcome = hash((result.status, *seen))
    last, times = run.repeats.get(call.identity, (outcome, 0))
    run.repeats[call.identity] = (outcome, times + 1 if last == outcome else 1)


def _approval_requested(state: SessionState, run: Run, record: Record) -> None:
    request = record.event.approval_requested
    guarded = request.tool_name in state.guarded_tools
    run.approvals[request.approval_id] = ApprovalState(request, record.call_id or request.call_id, guarded)


def _approval_decided(state: SessionState, run: Run, record: Record) -> None:
    decision = record.event.approval_decided
    approval = run.approvals[decision.approval_id]
    approval.decision = decision
    if decision.verdict == pb.VERDICT_APPROVED:
        if approval.lifts_guard:
            state.guarded_tools.discard(approval.request.tool_name)
        if approval.request.tier == pb.TIER_CONFIRM_ONCE:
            state.granted_tools.add(approval.request.tool_name)


CHANGE_APPROACH = "This tool has now failed more than once in a row. Change your approach instead of trying the same."

_SESSION_EVENTS = {
    "message_added": _message_added,
    "input_queued": _input_queued,
    "input_applied": _input_applied,
    "input_discarded": _input_discarded,
    "tool_returned": _tool_returned,
    "compacted": _compacted,
    "todos_changed": _todos_changed,
    "skills_changed": _skills_changed,
}
_RUN_EVENTS = {
    "run_started": _run_started,
    "attempt_started": _attempt_started,
    "retry_scheduled": _retry_scheduled,
    "abort_requested": _abort_requested,
    "pause_requested": _pause_requested,
    "run_ended": _run_ended,
    "step_started": _step_started,
    "step_ended": _step_ended,
    "model_call_started": _model_call_started,
    "model_call_ended": _model_call_ended,
    "leak_detected": _leak_detected,
    "message_added": _said,
    "tool_started": _tool_started,
    "tool_dispatched": _tool_dispatched,
    "tool_ended": _tool_ended,
    "approval_requested": _approval_requested,
    "approval_decided": _approval_decided,
}
