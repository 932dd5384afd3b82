"""Folds the events that open a wait, of any kind, and those that answer it."""

from copy import copy

from turnwire import v1 as pb
from turnwire_server.session import bound_tools, call_messages
from turnwire_server.session.fold import old_guards
from turnwire_server.session.fold.calls import move
from turnwire_server.session.fold.runs import wake
from turnwire_server.session.questions import asked_for
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.waits import ANSWER_ID_FIELDS, Wait


def opened(state: SessionState, run: Run, record: Record) -> None:
    kind = record.event.WhichOneof("kind") or ""
    request = getattr(record.event, kind)
    wait = Wait(request, record.call_id or record.sub_agent_call.own_call_id, record.tool_id)
    if not wait.tool_id and (tool := run.tools.get(request.tool_name)):
        wait = wait._replace(tool_id=bound_tools.tool_id(tool))  # Formats 1 and 2 have only its name.
    if not wait.delegating_call_id:
        own = move(run, wait.call_id, kind)
        own.wait_id = wait.id
        own.approval = None if wait.kind.before_dispatch else own.approval
    if isinstance(request, pb.Approval):
        effect_ids = frozenset(record.effect_ids) if record.tool_id else old_guards.covered_by(state, request)
        wait = wait._replace(effect_ids=effect_ids)
    elif wait.is_question:
        wait = wait._replace(asked=record.asked)
    elif isinstance(request, pb.PendingCall):
        call = call_messages.logged_in(record, request) or call_messages.describe(run, run.calls[wait.id], request)
        supplied_early = run.waits.get(wait.id)
        wait = wait._replace(resolvable=call, answer=supplied_early and supplied_early.answer)
    run.waits[wait.id] = wait


def answered(state: SessionState, run: Run, record: Record) -> None:
    kind = record.event.WhichOneof("kind") or ""
    wait = run.waits[getattr(getattr(record.event, kind), ANSWER_ID_FIELDS[kind])]
    run.waits[wait.id] = wait._replace(answer=record)
    wake(run, record)
    if wait.kind.before_dispatch and not wait.delegating_call_id:
        move(run, wait.call_id, kind)
    if isinstance(wait.request, pb.Approval):
        _decided(state, run, wait, wait.request.tier, record.event.approval_decided)


def _decided(state: SessionState, run: Run, approval: Wait, tier: int, decision: pb.ApprovalDecided) -> None:
    may_be_namesake = approval.delegating_call_id and run.plan.agent.sub_agents  # Those have toolsets of their own.
    if decision.verdict == pb.VERDICT_APPROVED and tier == pb.TIER_CONFIRM_ONCE and not may_be_namesake:
        state.granted_tools[approval.tool_id] = run.id
    if not approval.delegating_call_id:
        call = run.calls[approval.call_id]
        call.approval = decision
        if decision.arguments_json:
            call.earlier_arguments += (call.started.arguments_json,)
            call.arguments_at = state.sequence
            # What its server was told, and what was debited, was for the old arguments.
            call.dispatches = 0
            for question in asked_for(run, call.id):
                del run.waits[question.id]
            vars(call).pop("digests", None)
            call.started = copy(call.started)
            call.started.arguments_json = decision.arguments_json
