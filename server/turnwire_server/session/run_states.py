"""The states of a run, and the events that move it from one to another."""

from typing import TypeAlias

from turnwire import v1 as pb

RunState: TypeAlias = pb.RunState.ValueType

SCHEDULED = pb.RUN_STATE_SCHEDULED
QUEUED = pb.RUN_STATE_QUEUED
READY = pb.RUN_STATE_READY
RUNNING = pb.RUN_STATE_RUNNING
AWAITING_APPROVAL = pb.RUN_STATE_AWAITING_APPROVAL
AWAITING_RESULT = pb.RUN_STATE_AWAITING_RESULT
AWAITING_RETRY = pb.RUN_STATE_AWAITING_RETRY

SUSPENDED = frozenset({AWAITING_APPROVAL, AWAITING_RESULT})
"""The run waits for someone outside. It holds no worker, and its time budget stands still."""
LIVE = frozenset({QUEUED, READY, RUNNING, AWAITING_RETRY, *SUSPENDED})
"""The run has not ended, and is no later start that waits for its time."""

TRANSITIONS: dict[str, dict[RunState, RunState]] = {
    "run_started": {QUEUED: READY},
    "attempt_started": dict.fromkeys((READY, AWAITING_RETRY, *SUSPENDED), RUNNING),
    "handed_off": {RUNNING: READY},
    "tools_added": {RUNNING: READY},
    "run_suspended": {RUNNING: AWAITING_APPROVAL},
    "run_waiting": {RUNNING: AWAITING_RESULT},
    "retry_scheduled": {RUNNING: AWAITING_RETRY, AWAITING_RETRY: AWAITING_RETRY},
    "abort_requested": {RUNNING: RUNNING, **dict.fromkeys((READY, AWAITING_RETRY, *SUSPENDED), READY)},
    "pause_requested": {**{state: state for state in LIVE}, AWAITING_RETRY: READY},
}
"""For each kind of event: the states in which it is legal, and the state that each leads to.

Any live run may end. A steer, or the answer to a wait, makes a suspended run ready.
"""


class IllegalEvent(Exception):
    """An event cannot apply to the state that the log has reached."""


def next_state(state: RunState, kind: str) -> RunState:
    if state not in TRANSITIONS[kind]:
        raise IllegalEvent(f"it is not legal in {pb.RunState.Name(state)}")
    return TRANSITIONS[kind][state]
