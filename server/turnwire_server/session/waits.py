"""A wait: something that a call needs from outside its run, such as an approval or a result, within a time.

Every kind is stored, expired, shown on a sub-agent's parent and answered from there in the same way.
"""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import Record, ResolvableCall


class WaitKind(NamedTuple):
    """How one kind of wait appears in the log. Its request has the fields that `Approval` and `PendingCall` share."""

    answered_by: str
    """The event that answers it."""
    id_field: str
    """Where both events have its id."""
    listed_in: str
    """The field of `RunSuspended` that has its id."""
    before_dispatch: bool
    """Its call has not been sent, so a steer or an abort can simply withdraw it."""
    withdrawal: Callable[[str, bool, str], pb.Event]
    """The event that ends it with no answer, from its id, whether it has expired, and the reason."""


def _no_decision(approval_id: str, expired: bool, reason: str) -> pb.Event:
    verdict = pb.VERDICT_EXPIRED if expired else pb.VERDICT_WITHDRAWN
    return pb.Event(approval_decided=pb.ApprovalDecided(approval_id=approval_id, verdict=verdict, reason=reason))


def _no_result(call_id: str, expired: bool, reason: str) -> pb.Event:
    return pb.Event(call_settled=pb.CallSettled(call_id=call_id))


APPROVAL: Final = "approval_requested"
RESULT: Final = "call_waiting"
WAIT_KINDS = {
    APPROVAL: WaitKind("approval_decided", "approval_id", "approval_ids", True, _no_decision),
    RESULT: WaitKind("tool_returned", "call_id", "call_ids", False, _no_result),
}
"""By the event that opens the wait."""
ANSWER_ID_FIELDS = {kind.answered_by: kind.id_field for kind in WAIT_KINDS.values()}


class Wait(NamedTuple):
    """One wait of a run's open step, and its answer."""

    kind: str
    id: str
    call_id: str
    """The call of this run that waits: for a sub-agent's wait, the one that delegated."""
    request: Any
    """The body of the event that opened it."""
    tool_id: str = ""
    answer: Record | None = None
    resolvable: ResolvableCall | None = None
    """Of a wait for a result: what is needed to take that in."""
    guard_causes: frozenset[str] = frozenset()
    """Of an approval: why its tool was guarded. A yes covers these, and no unknown outcome that comes later."""

    @property
    def expires_at(self) -> float:
        return float(self.request.expire_time.ToMilliseconds() / 1000)

    @property
    def is_mirrored(self) -> bool:
        """It is a sub-agent's, and is shown on this run so that people can answer it here."""
        return bool(self.request.call_id != self.call_id)

    @property
    def before_dispatch(self) -> bool:
        return WAIT_KINDS[self.kind].before_dispatch
