"""The fold: applies one record of the log to a session's state. Nothing else changes that state."""

from collections.abc import Callable

from google.protobuf.unknown_fields import UnknownFieldSet

from turnwire_server.session import run_states
from turnwire_server.session.content import seconds_of
from turnwire_server.session.fold import calls, history, old_guards, ratings, results, runs, steps, waits
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.run_states import IllegalEvent
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.waits import ANSWER_ID_FIELDS, WAIT_KINDS


def _no_change(state: SessionState, run: Run, record: Record) -> None:
    """For events that only inform readers, or only move the run to another state."""


_SESSION_EVENTS: dict[str, Callable[[SessionState, Record], None]] = {
    "message_added": history.message_added,
    "input_queued": history.input_queued,
    "input_applied": history.input_applied,
    "input_discarded": history.input_discarded,
    "compacted": history.history_compacted,
    "todos_changed": history.todos_changed,
    "skills_changed": history.skills_changed,
    "tool_returned": results.tool_returned,
    "forked": history.forked,
    "run_rated": ratings.run_rated,
}
"""Events that need no run. A result can come after its run, so `tool_returned` finds its own wait, if it has one."""

_RUN_EVENTS: dict[str, Callable[[SessionState, Run, Record], None]] = {
    "run_queued": _no_change,
    "run_started": runs.run_started,
    "handed_off": runs.handed_off,
    "tools_added": runs.take_plan,
    "attempt_started": runs.attempt_started,
    "run_suspended": _no_change,
    "run_waiting": _no_change,
    "retry_scheduled": runs.retry_scheduled,
    "abort_requested": runs.abort_requested,
    "pause_requested": runs.pause_requested,
    "run_ended": runs.run_ended,
    "step_started": steps.step_started,
    "step_ended": steps.step_ended,
    "model_call_started": steps.model_call_started,
    "model_call_ended": steps.model_call_ended,
    "model_switched": _no_change,
    "leak_detected": _no_change,
    "tool_started": calls.tool_started,
    "tool_dispatched": calls.tool_dispatched,
    "tool_handed_back": calls.tool_handed_back,
    "tool_rerouted": calls.tool_dispatched,
    "tool_ended": calls.tool_ended,
    **dict.fromkeys(WAIT_KINDS, waits.opened),
    **dict.fromkeys(ANSWER_ID_FIELDS, waits.answered),
    "call_unknown": results.call_unknown,
    "call_settled": results.call_settled,
    "warning": history.warning,
}
"""Events of a run that has not ended."""


def fold(state: SessionState, record: Record) -> Run | None:
    """Apply a record, and return the run that it belongs to. After `IllegalEvent`, the state must be thrown away."""
    event = record.event
    kind = event.WhichOneof("kind") or ""
    try:
        return _apply(state, record, kind)
    except (IllegalEvent, KeyError) as problem:
        cause = f"it names {problem}, which is not open" if isinstance(problem, KeyError) else problem
        raise IllegalEvent(f"event {event.sequence} ({kind}) cannot apply: {cause}") from problem


def is_understood(record: Record) -> bool:
    """False for a record that a newer server wrote, with a kind or a field that this one would overlook.

    Deeper fields may have come from newer callers, and are not looked at. So a new meaning there needs a field here.
    """
    kind = record.event.WhichOneof("kind")
    if kind is None:
        return False
    return not any(map(len, map(UnknownFieldSet, (record, record.plan, record.event, getattr(record.event, kind)))))


def _apply(state: SessionState, record: Record, kind: str) -> Run | None:
    event = record.event
    if event.sequence != state.sequence + 1:
        raise IllegalEvent(f"the log has reached event {state.sequence}")
    state.sequence = event.sequence
    if record.guarded_tools:
        old_guards.add(state, record)
    if kind == "run_scheduled":
        return runs.run_scheduled(state, record)
    if event.run_id in state.scheduled:
        runs.unschedule(state, record)
    run = state.find_run(event.run_id)
    if run is None and kind in ("run_queued", "run_started") and record.HasField("plan"):
        run = runs.admit(state, record, getattr(event, kind))
    if record.reminders and run is not None:
        run.reminders.update(record.reminders)
    if kind in _SESSION_EVENTS:
        _SESSION_EVENTS[kind](state, record)
    elif kind not in _RUN_EVENTS:
        raise IllegalEvent("no such event is ever stored")
    elif run is None:
        raise IllegalEvent(f"the run {event.run_id!r} is not live")
    else:
        if kind in run_states.TRANSITIONS:
            runs.move(run, run_states.next_state(run.info.state, kind), seconds_of(event))
        _RUN_EVENTS[kind](state, run, record)
    return run
