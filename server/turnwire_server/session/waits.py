"""A wait: something that a call needs from outside its run, within a time: an approval, a result or an answer.

Every kind is stored, expired, shown on a sub-agent's parent and answered from there in the same way.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import Asked, Record, ResolvableCall

Request = pb.Approval | pb.PendingCall
"""What announces a wait. Each has `call_id`, `tool_name`, `arguments_json`, `label` and `child_run_id`."""
REPEAT_CAUSES = (pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME, pb.APPROVAL_CAUSE_REPEAT)
"""An approval with one of these is no routine one, and no end user may decide it."""


class WaitKind(NamedTuple):
    """One kind of wait: how the protocol shows it, and who sees to it."""

    awaited: str
    """For people: the call waits for this."""
    status: str
    """For people: the state of a call that waits so."""
    opened_by: str
    """The event that holds its request."""
    answered_by: str
    id_field: str
    """Where both of those events have its id."""
    closed_by: dict[str, str]
    """All the events that end it, each with the path to its id."""
    withdrawal: Callable[[str, bool, str], pb.Event]
    """The event that ends it with no answer, from its id, whether it has expired, and the reason."""
    before_dispatch: bool
    """Its call cannot go on without it, so a steer or an abort can simply withdraw it."""
    listed_in: str
    """Its field in `RunSuspended`."""
    returned_in: str
    """Its field in `AskResponse` and `InvokeResponse`."""
    needs_caller: Callable[[Any], bool]
    """Whether whoever started the run is to see to this request, and so must not be left waiting."""
    may_answer: Callable[[Any, str, Collection[str], bool], bool]
    """Whether it is for someone to answer in a chat, given their principal, scopes and whether they are an end user."""


def _no_decision(approval_id: str, expired: bool, reason: str) -> pb.Event:
    verdict = pb.VERDICT_EXPIRED if expired else pb.VERDICT_WITHDRAWN
    return pb.Event(approval_decided=pb.ApprovalDecided(approval_id=approval_id, verdict=verdict, reason=reason))


def _no_answer(question_id: str, expired: bool, reason: str) -> pb.Event:
    status = pb.TOOL_STATUS_TIMEOUT if expired else pb.TOOL_STATUS_ABORTED
    return pb.Event(tool_returned=pb.ToolReturned(call_id=question_id, status=status))


def may_decide(approval: pb.Approval, principal: str, scopes: Collection[str], is_end_user: bool) -> bool:
    is_for_staff = is_end_user and approval.cause in REPEAT_CAUSES
    return "approve" in scopes and not (is_for_staff or is_shut_out(approval, principal, is_end_user))


def is_shut_out(approval: pb.Approval, principal: str, is_end_user: bool) -> bool:
    """By a rule. An end user counts as the run's starter, and as no named approver, whatever their token calls them."""
    if is_end_user:
        return bool(approval.excluded_approver or approval.approvers)
    if approval.excluded_approver and principal == approval.excluded_approver:
        return True
    return bool(approval.approvers) and principal not in approval.approvers


_KINDS_BY_REQUEST: dict[type[Request], WaitKind] = {
    pb.Approval: WaitKind(
        awaited="approval",
        status="awaiting approval",
        opened_by="approval_requested",
        answered_by="approval_decided",
        id_field="approval_id",
        closed_by={"approval_decided": "approval_id"},
        withdrawal=_no_decision,
        before_dispatch=True,
        listed_in="approval_ids",
        returned_in="pending_approvals",
        needs_caller=lambda approval: True,
        may_answer=may_decide,
    ),
    pb.PendingCall: WaitKind(
        awaited="its result",
        status="waiting",
        opened_by="call_waiting",
        answered_by="tool_returned",
        id_field="call_id",
        closed_by={
            "tool_returned": "call_id",
            "tool_ended": "result.call_id",
            "call_settled": "call_id",
            "call_unknown": "call_id",
        },
        withdrawal=lambda call_id, expired, reason: pb.Event(call_settled=pb.CallSettled(call_id=call_id)),
        before_dispatch=False,
        listed_in="call_ids",
        returned_in="pending_calls",
        needs_caller=lambda call: call.brought_by_request or call.caller_may_resolve,
        may_answer=lambda call, principal, scopes, is_end_user: call.caller_may_resolve,
    ),
}
_QUESTION = _KINDS_BY_REQUEST[pb.PendingCall]._replace(
    awaited="the user", status="awaiting the user", withdrawal=_no_answer, before_dispatch=True
)
"""The protocol shows a question as a call that waits, so that whatever answers `ask_user` can answer it."""
WAIT_KINDS = {kind.opened_by: kind for kind in _KINDS_BY_REQUEST.values()}
ANSWER_ID_FIELDS = {kind.answered_by: kind.id_field for kind in WAIT_KINDS.values()}


class Wait(NamedTuple):
    """One thing that a run waits for. Its public events show only `request`: the rest is the fold's to fill in."""

    request: Request
    delegating_call_id: str = ""
    """If its request is no call of this run: the call that asks the question, or whose sub-agent's wait it shows."""
    tool_id: str = ""
    answer: Record | None = None
    resolvable: ResolvableCall | None = None
    """Of a wait for a result: what is needed to take that in."""
    effect_ids: frozenset[str] = frozenset()
    """Of an approval: the earlier effects that its call may repeat. A yes covers these, and none that comes later."""
    asked: Asked = Asked()
    """Of a question: what its server must be sent back."""

    @property
    def is_question(self) -> bool:
        return isinstance(self.request, pb.PendingCall) and self.request.HasField("question")

    @property
    def kind(self) -> WaitKind:
        return _QUESTION if self.is_question else _KINDS_BY_REQUEST[type(self.request)]

    @property
    def id(self) -> str:
        """No two waits have the same, whatever their kinds."""
        return str(getattr(self.request, self.kind.id_field))

    @property
    def call_id(self) -> str:
        """The call of this run that waits."""
        return self.delegating_call_id or self.request.call_id

    @property
    def expires_at(self) -> float:
        return self.request.expire_time.ToMilliseconds() / 1000
