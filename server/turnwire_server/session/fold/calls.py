"""Folds the events of tool calls and their approvals."""

from copy import copy
from hashlib import sha256

from turnwire import v1 as pb
from turnwire_server.session import receipt, tiers
from turnwire_server.session.content import seconds_of
from turnwire_server.session.fold import resolutions
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.run_states import IllegalEvent
from turnwire_server.session.state import ApprovalState, Call, Repeats, Run, SessionState

REMEMBERED_CALLS = 512
"""How far back a repeated call is noticed. It keeps the state of a long run small."""


def tool_started(state: SessionState, run: Run, record: Record) -> None:
    started = record.event.tool_started
    call = run.calls[started.call_id]
    call.started = started
    if record.HasField("approval_reason"):
        call.approval_reason = record.approval_reason


def tool_dispatched(state: SessionState, run: Run, record: Record) -> None:
    event = record.event
    call = run.calls[event.tool_dispatched.call_id or event.tool_rerouted.call_id]
    call.handed_back = None
    call.dispatches += 1
    call.token = record.token
    call.executor = record.executor
    call.returned = None
    call.deliveries += 1
    call.dispatched_at = seconds_of(record.event)


def tool_handed_back(state: SessionState, run: Run, record: Record) -> None:
    handed_back = record.event.tool_handed_back
    call = run.calls[handed_back.call_id]
    call.handed_back = handed_back
    call.returned = None
    if handed_back.started:
        call.abandoned_deliveries += 1
    else:
        call.deliveries -= 1
    if not call.deliveries:
        call.token = ""


def tool_ended(state: SessionState, run: Run, record: Record) -> None:
    ended = record.event.tool_ended
    result = ended.result
    status = ended.result.status
    call = run.calls[result.call_id]
    if call.result is not None or call.started is None:
        raise IllegalEvent(f"the call {call.id} is not open")
    call.result = result
    call.invalid = ended.invalid
    latency = seconds_of(record.event) - call.dispatched_at if call.token else 0
    receipt.count_call(run.receipt, ended, max(0, round(latency * 1000)))
    run.failed_attempts.clear()
    if call.token and call.id not in run.waits and _was_told_to_stop(state, run, result):
        state.cancelled_tokens.add(call.token)
    resolutions.call_ended(state, run, call, status, seconds_of(record.event))
    if not ended.invalid and status not in (pb.TOOL_STATUS_SKIPPED, pb.TOOL_STATUS_ABORTED):
        _count_repeat(run, call, result)


def approval_requested(state: SessionState, run: Run, record: Record) -> None:
    request = record.event.approval_requested
    causes = state.guards.get(request.tool_name, frozenset())
    run.approvals[request.approval_id] = ApprovalState(request, record.call_id or request.call_id, causes)


def approval_decided(state: SessionState, run: Run, record: Record) -> None:
    decision = record.event.approval_decided
    approval = run.approvals[decision.approval_id]
    approval.decision = decision
    if decision.verdict == pb.VERDICT_APPROVED:
        resolutions.lift_guard(state, approval.request.tool_name, approval.guard_causes)
        if approval.request.tier == pb.TIER_CONFIRM_ONCE:
            state.granted_tools.add(approval.request.tool_name)
        if decision.arguments_json and not approval.request.child_run_id:
            _change_arguments(run.calls[approval.call_id], decision.arguments_json)


def _change_arguments(call: Call, arguments_json: str) -> None:
    assert call.started is not None
    call.started = copy(call.started)
    call.started.arguments_json = arguments_json


def _was_told_to_stop(state: SessionState, run: Run, result: pb.ToolResult) -> bool:
    unanswered = result.status in (pb.TOOL_STATUS_UNKNOWN, pb.TOOL_STATUS_ABORTED)
    if result.status != pb.TOOL_STATUS_TIMEOUT and not (unanswered and state.stopping()):
        return False
    tool = run.tool(result.tool_name)
    return tool is not None and tiers.is_abortable(tool.definition)


def _count_repeat(run: Run, call: Call, result: pb.ToolResult) -> None:
    tool = run.tool(result.tool_name)
    may_have_changed_something = call.token and tool is not None and tool.definition.tier != pb.TIER_READ_ONLY
    if may_have_changed_something and call.identity not in run.earlier_calls:
        run.repeats.clear()
    digest = sha256(bytes([result.status]))
    for block in result.content:
        digest.update(block.SerializeToString(deterministic=True))
    last = run.repeats.pop(call.identity, None)
    times = last.times + 1 if last is not None and last.result == digest.digest() else 1
    run.repeats[call.identity] = Repeats(digest.digest(), times)
    run.earlier_calls[call.identity] = None
    for remembered in (run.repeats, run.earlier_calls):
        if len(remembered) > REMEMBERED_CALLS:
            del remembered[next(iter(remembered))]
