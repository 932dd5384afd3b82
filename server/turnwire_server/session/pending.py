"""What a run waits for, going by its public events. Every reader of events asks this, and `KINDS` is all it knows."""

from collections.abc import Callable, Collection, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from turnwire import v1 as pb

Request = pb.Approval | pb.PendingCall
"""What announces a wait. Each has `call_id`, `tool_name`, `arguments_json`, `label` and `child_run_id`."""


class WaitKind(NamedTuple):
    """One kind of wait, as the protocol shows it."""

    awaited: str
    """For people: the call waits for this."""
    status: str
    """For people: the state of a call that waits so."""
    opened_by: str
    """The event that holds its request."""
    id_field: str
    closed_by: dict[str, str]
    """The events that end it, each with the path to its id."""
    listed_in: str
    """Its field in `RunSuspended`."""
    returned_in: str
    """Its field in `AskResponse` and `InvokeResponse`."""
    needs_caller: Callable[[Any], bool]
    """Whether whoever started the run is to see to this request, and so must not be left waiting."""
    may_answer: Callable[[Any, Collection[str], bool], bool]
    """Whether it is for someone to answer in a chat, given their scopes and whether they are an end user."""


def _may_decide(approval: pb.Approval, scopes: Collection[str], is_end_user: bool) -> bool:
    return "approve" in scopes and not (is_end_user and approval.cause == pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME)


KINDS = (
    WaitKind(
        awaited="approval",
        status="awaiting approval",
        opened_by="approval_requested",
        id_field="approval_id",
        closed_by={"approval_decided": "approval_id"},
        listed_in="approval_ids",
        returned_in="pending_approvals",
        needs_caller=lambda approval: True,
        may_answer=_may_decide,
    ),
    WaitKind(
        awaited="its result",
        status="waiting",
        opened_by="call_waiting",
        id_field="call_id",
        closed_by={
            "tool_returned": "call_id",
            "tool_ended": "result.call_id",
            "call_settled": "call_id",
            "call_unknown": "call_id",
        },
        listed_in="call_ids",
        returned_in="pending_calls",
        needs_caller=lambda call: call.brought_by_request or call.caller_may_resolve,
        may_answer=lambda call, scopes, is_end_user: call.caller_may_resolve,
    ),
)
_KINDS_BY_OPENER = {kind.opened_by: kind for kind in KINDS}


class Wait(NamedTuple):
    """One thing that a run waits for. No two have the same id, whatever their kinds."""

    kind: WaitKind
    id: str
    run_id: str
    request: Request


def opened_by(event: pb.Event) -> Wait | None:
    """The wait that this event announces, if any."""
    if (kind := _KINDS_BY_OPENER.get(event.WhichOneof("kind") or "")) is None:
        return None
    request = getattr(event, kind.opened_by)
    return Wait(kind, getattr(request, kind.id_field), event.run_id, request)


class Pending:
    """The open waits, oldest first. It is given the events of one run, or of a whole session, in order."""

    def __init__(self) -> None:
        self.waits: dict[str, Wait] = {}
        self._suspended_run_id = ""

    def __iter__(self) -> Iterator[Wait]:
        return iter(self.waits.values())

    @property
    def suspended(self) -> bool:
        """Whether the run can do nothing until someone answers."""
        return bool(self._suspended_run_id)

    @property
    def needs_caller(self) -> bool:
        """Whether the run is suspended, and some of what it waits for is its caller's to see to."""
        return self.suspended and any(wait.kind.needs_caller(wait.request) for wait in self)

    def add(self, event: pb.Event) -> Wait | None:
        """Returns the wait that this event settles, if any."""
        name = event.WhichOneof("kind") or ""
        if wait := opened_by(event):
            self.waits[wait.id] = wait
        elif name in ("run_suspended", "run_waiting"):
            self._suspended_run_id = event.run_id
            # A result can be supplied before its call begins to wait, so this list has the last word.
            listed = {each for kind in KINDS for each in getattr(getattr(event, name), kind.listed_in)}
            self.waits = {wait.id: wait for wait in self if wait.id in listed}
        elif name == "run_ended":
            self.waits = {wait.id: wait for wait in self if wait.run_id != event.run_id}
        settled = self._settle(name, event) if self.waits else None
        wakes = settled or name in ("attempt_started", "abort_requested", "run_ended") or event.input_queued.steer
        if wakes and event.run_id == self._suspended_run_id:
            self._suspended_run_id = ""
        return settled

    def _settle(self, name: str, event: pb.Event) -> Wait | None:
        for kind in KINDS:
            if (path := kind.closed_by.get(name)) and (wait_id := attrgetter(f"{name}.{path}")(event)) in self.waits:
                return self.waits.pop(wait_id)
        return None
