"""Asks for a call's approval, with all that its approver should see, and says when one that was given is not enough."""

from collections.abc import Callable, Coroutine
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from turnwire import v1 as pb
from turnwire_server.calls.hooks import ToolHooks
from turnwire_server.calls.sending import Executions
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.policy import verdicts
from turnwire_server.policy.gates import ApprovalNeed, GatedCall
from turnwire_server.policy.verdicts import Approvers
from turnwire_server.session.call_messages import call_message
from turnwire_server.session.calls import Call
from turnwire_server.session.changes.waits import make_wait
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.session.waits import REPEAT_CAUSES
from turnwire_server.util.ids import new_id

_PREVIEW_CHANGED = ApprovalNeed(pb.APPROVAL_CAUSE_PREVIEW_CHANGED, "its preview has changed since it was approved")


class Previewed(NamedTuple):
    """What a tool says that a call would do, for its approver."""

    text: str
    after_wait_id: str
    """The call's latest wait when this was fetched. It is too old for any later one."""


class Rechecked(NamedTuple):
    """What a tool says, just before the dispatch, that an approved call would do."""

    approval_id: str
    preview: str
    executor: str


Fetch = Callable[[], Coroutine[Any, Any, Previewed | Rechecked | None]]


class Asking:
    """Makes the approvals of one attempt. `fetched` is what the call's latest job learnt."""

    def __init__(self, attempt: Attempt, services: Services, hooks: ToolHooks, executions: Executions) -> None:
        self._attempt = attempt
        self._seconds = services.timeouts.approval
        self._hooks = hooks
        self._executions = executions

    def check_preview(self, run: Run, call: Call, gated: GatedCall, fetched: object) -> ApprovalNeed | Fetch | None:
        """Whether the preview that was approved still holds, or the job that finds that out."""
        if (approved := _preview_to_recheck(run, call, gated)) is None:
            return None
        if isinstance(fetched, Rechecked) and fetched.approval_id == approved.approval_id:
            return None if fetched.preview == approved.preview else _PREVIEW_CHANGED
        if isinstance(fetched, Previewed) and fetched.after_wait_id == call.wait_id:
            return _PREVIEW_CHANGED  # That of an approver's edit, which was fetched to ask again.
        return partial(self._recheck, call, gated, approved)

    async def _recheck(self, call: Call, gated: GatedCall, approved: pb.Approval) -> Rechecked | None:
        """Previews the arguments that were shown, since an approver's edit is no change in the world."""
        if (found := await self._executions.find_executor(call, gated.tool, pinned=True)) is None:
            return None
        shown = copy(gated.call)
        shown.arguments_json = approved.arguments_json
        preview = await self._hooks.preview(gated.tool, call_message(self._attempt.run, shown))
        return Rechecked(approved.approval_id, preview, found.executor)

    def preview(self, run: Run, call: Call, gated: GatedCall, fetched: object) -> str | Fetch:
        """The preview to ask with, or the job that fetches it."""
        if isinstance(fetched, Previewed) and fetched.after_wait_id == call.wait_id:
            return fetched.text
        if isinstance(fetched, Rechecked) and (approved := run.decided_approval(call)):
            is_of_this_call = approved.arguments_json == gated.call.arguments_json
            if is_of_this_call and fetched.approval_id == approved.approval_id:
                return fetched.preview
        return partial(self._fetch_preview, call, gated) if gated.tool.definition.has_preview else ""

    async def _fetch_preview(self, call: Call, gated: GatedCall) -> Previewed:
        preview = await self._hooks.preview(gated.tool, call_message(self._attempt.run, gated.call))
        return Previewed(preview, call.wait_id)

    def ask(self, tx: Transaction, call: Call, gated: GatedCall, need: ApprovalNeed, approval: pb.Approval) -> None:
        """Complete an approval that has its preview and its origins, and open it."""
        asks = gated.breaking("ask")
        approval.MergeFrom(pb.Approval(approval_id=new_id("apr"), tier=gated.tool.definition.tier, cause=need.cause))
        approval.reason = "; and ".join(dict.fromkeys([need.reason, *(each.explanation for each in asks)]))
        approval.broken_rules.extend(each.as_shown() for each in asks)
        approvers = approvers_of(tx.run, gated)
        approval.approvers.extend(sorted(approvers.named or ()))
        approval.excluded_approver = approvers.excluded
        approval.earlier_effects.extend(need.effects)
        approval.earlier_effect_count = len(need.effect_ids)
        effect_ids = [*need.effect_ids, *need.stand_in_ids]
        if earlier := tx.run.decided_approval(call):
            is_same_call = earlier.arguments_json == gated.call.arguments_json
            if need == _PREVIEW_CHANGED or (is_same_call and earlier.preview != approval.preview):
                approval.earlier_preview = earlier.preview
            if earlier.cause in REPEAT_CAUSES and need.cause not in REPEAT_CAUSES:
                # It may still be a repeat, which no program and no end user may approve.
                approval.cause, approval.reason = earlier.cause, f"{earlier.reason}; and {approval.reason}"
                approval.earlier_effects.extend(earlier.earlier_effects)
                approval.earlier_effect_count = earlier.earlier_effect_count
                effect_ids = sorted(tx.run.waits[call.wait_id].effect_ids)
        tx.limit_checks.append(gated.limit_check(spend=False))
        make_wait(tx, call, pb.Event(approval_requested=approval), self._seconds, effect_ids)


def need_of(state: SessionState, call: Call, gated: GatedCall) -> ApprovalNeed | None:
    """An approval answers the rules that it showed, if they let its approver decide. An edit may bring in others."""
    routine = None if call.approval else gated.approval_need(state, call.approval_reason)
    if not gated.rules or state.run is None or (routine and routine.cause != pb.APPROVAL_CAUSE_TIER):
        return routine
    shown = [rule for each in _approvals_of(state.run, call) for rule in each.broken_rules]
    for breach in gated.breaking("ask"):
        if not verdicts.is_among(breach.rule, shown):
            return ApprovalNeed(pb.APPROVAL_CAUSE_RULE, breach.explanation)
    if call.approval and not approvers_of(state.run, gated).admit(call.approval.principal):
        return ApprovalNeed(pb.APPROVAL_CAUSE_RULE, "a rule wants this call approved by someone else")
    return routine


def approvers_of(run: Run, gated: GatedCall) -> Approvers:
    return verdicts.approvers(gated, [each.as_shown() for each in gated.breaking("ask")], run.info.principal)


def _preview_to_recheck(run: Run, call: Call, gated: GatedCall) -> pb.Approval | None:
    """The approval whose preview must still hold. A preview that keeps changing asks again only once."""
    if not (call.approval and gated.tool.definition.has_preview):
        return None
    has_changed = any(each.earlier_preview or each.cause == _PREVIEW_CHANGED.cause for each in _approvals_of(run, call))
    return None if has_changed else run.decided_approval(call)


def _approvals_of(run: Run, call: Call) -> list[pb.Approval]:
    """Those that were answered with a yes."""
    approved = (
        wait.request
        for wait in run.waits.values()
        if wait.answer and wait.answer.event.approval_decided.verdict == pb.VERDICT_APPROVED
    )
    return [each for each in approved if isinstance(each, pb.Approval) and each.call_id == call.id]
