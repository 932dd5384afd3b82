"""Asks for a call's approval, with all that its approver should see, and says when one that was given is not enough."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.policy import verdicts
from turnwire_server.policy.gates import ApprovalNeed, GatedCall
from turnwire_server.policy.origins import OriginSearch
from turnwire_server.policy.verdicts import Approvers
from turnwire_server.session.calls import Call
from turnwire_server.session.changes.waits import open_wait
from turnwire_server.session.record_pb2 import Passage
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.session.waits import REPEAT_CAUSES
from turnwire_server.store import sessions
from turnwire_server.store.passages import Conversations
from turnwire_server.util import long_work
from turnwire_server.util.ids import new_id

MAX_SEARCH_SECONDS = 10
MAX_ALIKE = 16
SMALL_LENGTH = 10_000
BATCH_BYTES = 1 << 20
PREVIEW_CHANGED = ApprovalNeed(pb.APPROVAL_CAUSE_PREVIEW_CHANGED, "its preview has changed since it was approved")


class Asking:
    """Makes the approvals of one attempt."""

    def __init__(self, attempt: Attempt, services: Services) -> None:
        self._attempt = attempt
        self._services = services
        self._origins: dict[tuple[int, str], list[pb.ValueOrigin]] = {}
        """By the step and the arguments of each call that was last searched for."""

    def has_origins(self, run: Run, gated: GatedCall) -> bool:
        return (run.receipt.steps, gated.call.arguments_json) in self._origins

    async def find_origins(self, call: Call) -> None:
        """Searches for the values of the tool's next calls too, which are likely to be asked about."""
        run = self._attempt.run
        alike = [each for each in run.open_calls() if each.tool_name == call.tool_name and not each.wait_id]
        written = [each.started.arguments_json or each.request.arguments_json for each in [call, *alike[:MAX_ALIKE]]]
        search = await long_work.run(partial(OriginSearch, written), on_thread=sum(map(len, written)) > SMALL_LENGTH)
        is_complete = False
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_SEARCH_SECONDS):
                async for batch in self._passages():
                    await asyncio.to_thread(search.add, batch)
            is_complete = True
        step = run.receipt.steps
        self._origins = {key: origins for key, origins in self._origins.items() if key[0] == step}
        self._origins |= {(step, each): origins for each, origins in search.origins(is_complete=is_complete).items()}

    async def _passages(self) -> AsyncIterator[list[Passage]]:
        key = self._attempt.journal.key
        session = await sessions.get(self._services.database, key)
        batch: list[Passage] = []
        size = 0
        async for passage in Conversations(self._services.log, key.tenant).read(session):
            assert isinstance(passage, Passage)
            batch.append(passage)
            if (size := size + passage.ByteSize()) > BATCH_BYTES:
                yield batch
                batch, size = [], 0
        yield batch

    def ask(self, tx: Transaction, call: Call, gated: GatedCall, need: ApprovalNeed, preview: str) -> None:
        """Open the approval, and set its expiry."""
        asks = gated.breaking("ask")
        approval = pb.Approval(approval_id=new_id("apr"), tier=gated.tool.definition.tier, cause=need.cause)
        approval.reason = "; and ".join(dict.fromkeys([need.reason, *(each.explanation for each in asks)]))
        approval.preview = preview
        approval.origins.extend(self._origins[tx.run.receipt.steps, gated.call.arguments_json])
        approval.broken_rules.extend(each.as_shown() for each in asks)
        approvers = approvers_of(tx.run, gated)
        approval.approvers.extend(sorted(approvers.named or ()))
        approval.excluded_approver = approvers.excluded
        approval.earlier_effects.extend(need.effects)
        approval.earlier_effect_count = len(need.effect_ids)
        effect_ids = [*need.effect_ids, *need.stand_in_ids]
        if earlier := given_approval(tx.run, call):
            is_same_call = earlier.arguments_json == gated.call.arguments_json
            if need == PREVIEW_CHANGED or (is_same_call and earlier.preview != approval.preview):
                approval.earlier_preview = earlier.preview
            if earlier.cause in REPEAT_CAUSES and need.cause not in REPEAT_CAUSES:
                # It may still be a repeat, which no program and no end user may approve.
                approval.cause, approval.reason = earlier.cause, f"{earlier.reason}; and {approval.reason}"
                approval.earlier_effects.extend(earlier.earlier_effects)
                approval.earlier_effect_count = earlier.earlier_effect_count
                effect_ids = sorted(tx.run.waits[call.wait_id].effect_ids)
        tx.limit_checks.append(gated.limit_check(spend=False))
        open_wait(tx, call, pb.Event(approval_requested=approval), self._services.timeouts.approval, effect_ids)


def given_approval(run: Run, call: Call) -> pb.Approval | None:
    """The latest approval of a call, if that has been decided."""
    request = run.waits[call.wait_id].request if call.approval else None
    return request if isinstance(request, pb.Approval) else None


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


def preview_to_recheck(run: Run, call: Call, gated: GatedCall) -> pb.Approval | None:
    """The approval whose preview must still hold. A preview that keeps changing asks again only once."""
    if not (call.approval and gated.tool.definition.has_preview):
        return None
    has_changed = any(each.earlier_preview or each.cause == PREVIEW_CHANGED.cause for each in _approvals_of(run, call))
    return None if has_changed else given_approval(run, call)


def _approvals_of(run: Run, call: Call) -> list[pb.Approval]:
    """Those that were answered with a yes."""
    approved = (
        wait.request
        for wait in run.waits.values()
        if wait.answer and wait.answer.event.approval_decided.verdict == pb.VERDICT_APPROVED
    )
    return [each for each in approved if isinstance(each, pb.Approval) and each.call_id == call.id]
