"""The changes that ask for an approval, and that decide, expire or withdraw it. Each is audited."""

from collections.abc import Iterable

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import ApprovalState
from turnwire_server.session.transaction import Transaction
from turnwire_server.wording import short_name


def request_approval(tx: Transaction, approval: pb.Approval, envelope: Record | None = None) -> None:
    event = pb.Event(approval_requested=approval)
    event.approval_requested.session_id = tx.run.info.session_id
    event.approval_requested.run_id = tx.run.id
    tx.add(event, envelope)
    if _is_audited(tx):
        tx.audit("asked", "gate:approval", approval, approval.reason)


def decide_approval(tx: Transaction, approval: ApprovalState, decision: pb.ApprovalDecided) -> None:
    request = approval.request
    event = pb.Event(approval_decided=decision)
    event.approval_decided.approval_id = request.approval_id
    tx.add(event)
    if decision.arguments_json and not request.child_run_id:
        _tell_of_edit(tx, request, decision)
    if _is_audited(tx):
        verdict = "edited" if decision.arguments_json else short_name(pb.Verdict, decision.verdict)
        arguments_json = decision.arguments_json or request.arguments_json
        call = pb.ToolStarted(call_id=request.call_id, tool_name=request.tool_name, arguments_json=arguments_json)
        tx.audit(verdict, decision.principal or "gate:approval", call, decision.reason).approver = decision.approver


def expire_approvals(tx: Transaction) -> None:
    """Turn each approval that nobody decided in time into a denial."""
    for approval in tx.run.pending_approvals():
        if approval.expires_at <= tx.now:
            decide_approval(tx, approval, pb.ApprovalDecided(verdict=pb.VERDICT_EXPIRED))


def withdraw_approvals(tx: Transaction, approvals: Iterable[ApprovalState], reason: str) -> None:
    for approval in approvals:
        decide_approval(tx, approval, pb.ApprovalDecided(verdict=pb.VERDICT_WITHDRAWN, reason=reason))


def _is_audited(tx: Transaction) -> bool:
    """A sub-agent's approvals are put to people, and so audited, on the run at the top."""
    return not tx.run.info.parent_run_id


def _tell_of_edit(tx: Transaction, request: pb.Approval, decision: pb.ApprovalDecided) -> None:
    if tx.run.info.kind == pb.RUN_KIND_AGENT:
        why = f" Their reason: {decision.reason}" if decision.reason else ""
        change = f"The approver changed the arguments of your call of {request.tool_name} ({request.call_id})"
        tx.add_note(
            "edited",
            f"{change} to {decision.arguments_json}. The call went ahead with those, so do not make it again.{why}",
        )
