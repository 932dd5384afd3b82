"""Folds the events that move a tool call."""

from hashlib import sha256

from turnwire import v1 as pb
from turnwire_server.session import bound_tools, excerpts, receipt
from turnwire_server.session.calls import CALL_MOVES, SENT, Call
from turnwire_server.session.content import is_skipped_repeat, seconds_of
from turnwire_server.session.fold import results
from turnwire_server.session.record_pb2 import Excerpt, Record
from turnwire_server.session.run_states import IllegalEvent
from turnwire_server.session.state import Repeats, Run, SessionState, remember, shallow_copy


def move(run: Run, call_id: str, event_kind: str) -> Call:
    """Replace a call with a copy in its next phase, and return that for the event to change."""
    call = shallow_copy(run.calls[call_id])
    if event_kind not in CALL_MOVES[call.phase]:
        raise IllegalEvent(f"the call {call_id} is {call.phase}")
    call.phase = CALL_MOVES[call.phase][event_kind]
    run.calls[call_id] = call
    return call


def tool_started(state: SessionState, run: Run, record: Record) -> None:
    started = record.event.tool_started
    call = move(run, started.call_id, "tool_started")
    call.started = started
    call.arguments_at = state.sequence
    if record.asked_arguments_json:
        call.earlier_arguments = (record.asked_arguments_json,)
    if record.HasField("approval_reason"):
        call.approval_reason = record.approval_reason


def tool_dispatched(state: SessionState, run: Run, record: Record) -> None:
    event = record.event
    kind = "tool_rerouted" if event.HasField("tool_rerouted") else "tool_dispatched"
    dispatched = getattr(event, kind)
    call = move(run, dispatched.call_id, kind)
    call.sent_as = dispatched.earlier_call_id
    call.is_write = call.is_write or bool(record.keys) or bound_tools.is_write(run.tools[call.tool_name])
    call.token = record.token
    call.executor = record.executor
    call.dispatched_at = seconds_of(event)
    call.dispatches += 1
    call.deliveries += 1
    call.returned = None


def tool_handed_back(state: SessionState, run: Run, record: Record) -> None:
    handed_back = record.event.tool_handed_back
    call = move(run, handed_back.call_id, "tool_handed_back")
    call.returned = None
    call.losses += record.lost
    call.is_unstarted = not handed_back.started
    call.deliveries -= call.is_unstarted
    if not call.deliveries:
        call.token = ""


def tool_ended(state: SessionState, run: Run, record: Record) -> None:
    ended = record.event.tool_ended
    result = excerpts.shown_result(record)
    now = seconds_of(record.event)
    was_sent = run.calls[result.call_id].phase == SENT
    call = move(run, result.call_id, "tool_ended")
    call.result = result
    call.result_at = state.sequence
    if record.HasField("excerpt"):
        results.was_shortened(state, run, call.id)
    call.invalid = ended.invalid
    receipt.count_call(run.receipt, ended, max(0, round((now - call.dispatched_at) * 1000)) if call.token else 0)
    run.failed_attempts.clear()
    if result.status != pb.TOOL_STATUS_OK and _was_told_to_stop(state, run, call, result.status):
        remember(state.cancelled_tokens, call.token, None)
    if result.status != pb.TOOL_STATUS_OK and call.token and run.tools[call.tool_name].source == bound_tools.DELEGATE:
        state.unseen_call_ids.add(call.id)
        state.recap_due_at = state.sequence
    # A model's own refusal has no cause.
    if (child := ended.child_run.receipt).stop_reason == pb.STOP_REASON_REFUSED and child.error.cause:
        run.stopped_child = child.error
    # A step that is unknown for its sub-agent's call is settled by settling that.
    is_unknown = result.status == pb.TOOL_STATUS_UNKNOWN and not ended.HasField("child_run")
    if is_unknown or run.waits:
        results.call_ended(state, run, call, is_unknown, was_sent, now)
    call.returned = None
    if is_skipped_repeat(result):
        _count_skip(run, call, result.repeat_of_call_id)
    elif not ended.invalid and result.status not in (pb.TOOL_STATUS_SKIPPED, pb.TOOL_STATUS_ABORTED):
        _count_repeat(run, call, result, record.excerpt)


def _was_told_to_stop(state: SessionState, run: Run, call: Call, status: pb.ToolStatus.ValueType) -> bool:
    """Whether its host may still be at work on it, and should not be."""
    if not call.token or call.wait_id == call.id:
        return False
    was_cancelled = status in (pb.TOOL_STATUS_UNKNOWN, pb.TOOL_STATUS_ABORTED) and state.stopping()
    is_abortable = bound_tools.is_abortable(run.tools[call.tool_name].definition)
    return is_abortable and (was_cancelled or status == pb.TOOL_STATUS_TIMEOUT)


def _count_skip(run: Run, call: Call, repeat_of_call_id: str) -> None:
    """A repeat counts as giving the same result again. A twin does not, since the model had seen none."""
    if repeat_of_call_id not in run.calls:
        last = run.repeats.pop(call.identity, Repeats(b"", 0))
        remember(run.repeats, call.identity, last._replace(times=last.times + 1))


def _count_repeat(run: Run, call: Call, result: pb.ToolResult, excerpt: Excerpt) -> None:
    tool = run.tools[call.tool_name].definition
    if tool.repeatable and result.status == pb.TOOL_STATUS_OK:
        return  # A poll may hear the same for as long as it takes.
    may_have_changed_something = call.token and tool.tier != pb.TIER_READ_ONLY
    if may_have_changed_something and call.identity not in run.earlier_calls:
        run.repeats.clear()
    digest = sha256(bytes([result.status]))
    if excerpt.length:  # Its notice has a new number each time.
        digest.update(f"{excerpt.start}{excerpt.length}{excerpt.end}".encode())
    for block in result.content[bool(excerpt.length) :]:
        digest.update(block.SerializeToString(deterministic=True))
    last = run.repeats.pop(call.identity, None)
    times = last.times + 1 if last is not None and last.result == digest.digest() else 1
    remember(run.repeats, call.identity, Repeats(digest.digest(), times))
    remember(run.earlier_calls, call.identity, None)
