"""Deciding a run's approvals with a function of the caller's."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from turnwire import _commands
from turnwire import v1 as pb
from turnwire._connection import Connection
from turnwire._numbers import read_arguments
from turnwire._wire import from_a_thread, task_was_cancelled
from turnwire.enums import enum_name
from turnwire.errors import TurnwireError
from turnwire.tools import Tier

ApprovalCause = Literal["tier", "rule", "hook", "repeat", "unknown_outcome", "preview_changed", "unspecified"]


@dataclass(frozen=True, kw_only=True)
class Approval:
    """A call that waits for a decision. `v1.Approval` describes each field."""

    tool_name: str
    arguments: dict[str, Any]
    """A fraction is a float, unless only a Decimal can hold it. Changing them here changes nothing."""
    arguments_json: str
    cause: ApprovalCause
    """Code should approve only the causes that it was written for."""
    reason: str
    intent: str
    label: str
    tier: Tier | None
    preview: str
    earlier_preview: str
    said_since: list[str]
    earlier_effects: list[pb.Effect]
    earlier_effect_count: int
    broken_rules: list[pb.BrokenRule]
    origins: list[pb.ValueOrigin]
    approvers: list[str]
    expire_time: datetime
    user_key: str
    metadata: dict[str, str]
    approval_id: str
    call_id: str
    run_id: str
    child_run_id: str
    session_id: str


OnApproval = Callable[[Approval], bool | Awaitable[bool | None] | None]


class Approver:
    """Puts each approval of one run to a function, once, and sends its decisions."""

    def __init__(self, function: OnApproval) -> None:
        if not callable(function):
            raise TypeError(f"on_approval takes a function of an approval, not {function!r:.80}")
        self._function = function
        self.seen: set[str] = set()
        """The ids of those that need no more asking."""

    async def decide_pending(self, connection: Connection, session_id: str, run_id: str) -> None:
        """One at a time and oldest first, so that questions at a terminal do not overlap."""
        while approval := await self._next_pending(connection, session_id, run_id):
            self.seen.add(approval.approval_id)
            try:
                await self._decide(connection, approval)
            except Exception as error:
                error.add_note(f"on_approval did not decide approval {approval.approval_id} of run {run_id}")
                raise

    async def _next_pending(self, connection: Connection, session_id: str, run_id: str) -> pb.Approval | None:
        """Listed anew for each question: an event may be of one that is settled, and has no `said_since`."""
        listed = connection.pages(pb.ListApprovalsRequest(session_id=session_id), pb.ListApprovalsResponse, "approvals")
        newest_first = [each async for each in listed if each.run_id == run_id]
        return next((each for each in reversed(newest_first) if each.approval_id not in self.seen), None)

    async def _decide(self, connection: Connection, approval: pb.Approval) -> None:
        answer = await self._ask(_parsed(approval))
        if answer is None:
            return
        if not isinstance(answer, bool):
            raise TypeError(f"on_approval must return True, False or None, not {answer!r:.80}")
        decide = pb.Decide(approval_id=approval.approval_id, approve=answer)
        try:
            await _commands.send(connection, pb.Command(run_id=approval.run_id, decide=decide))
        except TurnwireError as error:
            if error.reason not in ("APPROVAL_SETTLED", "RUN_ENDED"):
                raise

    async def _ask(self, approval: Approval) -> object:
        answer: object
        if inspect.iscoroutinefunction(self._function):
            answer = self._function(approval)
        else:
            answer = await from_a_thread(partial(copy_context().run, self._call, approval))
        try:
            return await answer if inspect.isawaitable(answer) else answer
        except asyncio.CancelledError as error:
            if task_was_cancelled():
                raise
            raise RuntimeError("on_approval awaited something that was cancelled") from error

    def _call(self, approval: Approval) -> object:
        try:
            return self._function(approval)
        except Exception:
            raise
        except BaseException as error:  # Such as SystemExit, which would end the thread with nobody told.
            raise RuntimeError(f"on_approval raised {error!r}") from error


def _parsed(approval: pb.Approval) -> Approval:
    lists = ("said_since", "earlier_effects", "broken_rules", "origins", "approvers")
    values: dict[str, Any] = {name: list(getattr(approval, name)) for name in lists} | {
        "arguments": read_arguments(approval.arguments_json),
        "cause": enum_name(pb.ApprovalCause, approval.cause),
        "tier": Tier(approval.tier) if approval.tier in set(map(int, Tier)) else None,
        "expire_time": approval.expire_time.ToDatetime(UTC),
        "metadata": dict(approval.metadata),
    }
    plain = {field.name: getattr(approval, field.name) for field in fields(Approval) if field.name not in values}
    return Approval(**values, **plain)
