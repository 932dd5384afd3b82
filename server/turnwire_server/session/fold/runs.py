"""Folds the events of a run's life: its start, attempts, stops and end."""

from turnwire import v1 as pb
from turnwire_server.session import bound_tools, run_states
from turnwire_server.session.content import seconds_of
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import FailedAttempt, Run, SessionState, agent_name


def admit(state: SessionState, record: Record, logged: pb.RunInfo) -> Run:
    """Put a new run in the session's queue."""
    run = Run(_in_state(logged, run_states.QUEUED), record.plan, bound_tools.callable_tools(record.plan))
    state.queue.insert(0 if record.goes_next else len(state.queue), run)
    return run


def run_scheduled(state: SessionState, record: Record) -> Run | None:
    """Adds a later start. A record with no plan takes it away instead, since it has moved to a fork."""
    event = record.event
    if not record.HasField("plan"):
        state.scheduled.pop(event.run_id, None)
        state.queue[:] = [run for run in state.queue if run.id != event.run_id]
        return None
    state.turns_since_input += bool(record.plan.scheduling_call_id)
    state.scheduled[event.run_id] = Run(event.run_scheduled, record.plan, {})
    return state.scheduled[event.run_id]


def unschedule(state: SessionState, record: Record) -> None:
    """A later start's next event admits it anew with its whole plan, or else ends it as it would a queued run."""
    run = state.scheduled.pop(record.event.run_id)
    if not record.HasField("plan"):
        state.queue.append(run.copy())


def handed_off(state: SessionState, run: Run, record: Record) -> None:
    event = record.event.handed_off
    run.info.hand_offs.add(from_agent=event.from_agent, to_agent=event.to_agent, to_version=event.to_version)
    offered = run.receipt.coverage.tools_available
    listed = bound_tools.listed(run.plan, run.tools, run.receipt.tools_by_name)
    offered[:] = sorted({*offered, *(tool.name for tool in listed)})
    # A grant is kept under a tool's name, and the new agent's toolset may have another tool of that name.
    origins = {bound_tools.tool_id(tool): tool.origin for tool in run.plan.tools}
    for tool in record.plan.tools:
        if origins.get(identity := bound_tools.tool_id(tool)) != tool.origin:
            state.granted_tools.pop(identity, None)
    take_plan(state, run, record)
    firsts = [first for first, holder in state.handed_to.items() if holder == event.from_agent]
    for first in filter(None, [*firsts, agent_name(run.plan.asked.name) or event.from_agent]):
        state.handed_to[first] = event.to_agent
    state.handed_to.pop(event.to_agent, None)


def take_plan(state: SessionState, run: Run, record: Record) -> None:
    run.plan = record.plan
    run.tools = bound_tools.callable_tools(record.plan)
    run.repeats.clear()
    state.reported_tokens = state.reported_length = 0


def move(run: Run, to: run_states.RunState, now: float) -> None:
    if run.info.state in run_states.SUSPENDED:
        run.suspended_seconds += now - run.suspended_at
    if to in run_states.SUSPENDED:
        run.suspended_at = now
    if to != run_states.RUNNING:
        run.fence = 0
    run.info = _in_state(run.info, to)


def wake(run: Run, record: Record) -> None:
    """Make a suspended run ready for a worker."""
    if run.info.state in run_states.SUSPENDED:
        move(run, run_states.READY, seconds_of(record.event))


def run_started(state: SessionState, run: Run, record: Record) -> None:
    state.queue.remove(run)
    state.run = run
    inherit(state, record)
    run.started_at = seconds_of(record.event)
    run.started_sequence = state.sequence
    if run.info.kind == pb.RUN_KIND_AGENT:
        state.last_run = run
        state.has_lost_key = False
    if run.info.kind == pb.RUN_KIND_AGENT and not (run.plan.scheduling_call_id or record.says_nothing_new):
        # A later start speaks at its own time, so next month's payment is no repeat of this month's.
        spoken = run.info.start_time if run.is_later_start else run.info.create_time
        state.user_spoke_at = max(state.user_spoke_at, spoken.ToMicroseconds() / 1e6)


def inherit(state: SessionState, record: Record) -> None:
    state.unseen_call_ids.update(record.unseen_call_ids)
    state.reviewed_ids.update(record.reviewed_ids)
    state.handed_to.update(record.handed_to)


def attempt_started(state: SessionState, run: Run, record: Record) -> None:
    run.fence = state.sequence
    run.receipt.attempts += 1


def retry_scheduled(state: SessionState, run: Run, record: Record) -> None:
    retry = record.event.retry_scheduled
    run.retry_at = retry.retry_time.ToMilliseconds() / 1000
    if retry.HasField("error"):
        error = retry.error
        wait = run.retry_at - seconds_of(record.event)
        run.failed_attempts.append(FailedAttempt(error.cause, wait, error.rate_limited, error.orderly_shutdown))


def abort_requested(state: SessionState, run: Run, record: Record) -> None:
    run.abort = record.event.abort_requested


def pause_requested(state: SessionState, run: Run, record: Record) -> None:
    run.pausing = True


def run_ended(state: SessionState, run: Run, record: Record) -> None:
    ended = record.event.run_ended
    dead = ended.receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER and not run.traits.is_child
    move(run, pb.RUN_STATE_DEAD_LETTER if dead else pb.RUN_STATE_ENDED, seconds_of(record.event))
    run.info.receipt.CopyFrom(ended.receipt)
    run.output_json = ended.output_json
    if run.info.kind == pb.RUN_KIND_WORKFLOW:
        state.result_places = b""  # No model was ever shown them, and no fork has them.
    if run is state.run:
        state.run = None
    else:
        state.queue.remove(run)


def _in_state(info: pb.RunInfo, state: run_states.RunState) -> pb.RunInfo:
    changed = pb.RunInfo()
    changed.CopyFrom(info)
    changed.state = state
    return changed
