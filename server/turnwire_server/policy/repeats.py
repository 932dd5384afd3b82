"""The ledger's gate: whether a write has been done, or might have been, and what follows from that."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.policy.gates import ApprovalNeed, GatedCall
from turnwire_server.session import asides, calls
from turnwire_server.session.bound_tools import is_idempotent, is_write, tool_id
from turnwire_server.session.calls import Call
from turnwire_server.session.changes.waits import NOW_KNOWN
from turnwire_server.session.effects import (
    DONE,
    IN_DOUBT,
    IN_FLIGHT,
    MAX_SHOWN,
    UNKNOWN,
    Findings,
    Lookup,
    Match,
    Relation,
)
from turnwire_server.session.receipt import STATUS_FIELDS
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.ledger.reading import excerpt

_NOTHING = Findings()
_ROUNDING_SECONDS = 1e-5
_REASONS = {
    Relation.IDENTICAL: "the same call of {tool} {outcome} in this conversation",
    Relation.SAME_KEY: "a call with the same {paths} {outcome}",
    Relation.SAME_USER: "the same call of {tool} {outcome} for this user in the last 24 hours",
    Relation.UNSETTLED: "an earlier call of {tool} {outcome}",
    Relation.UNSEEN: "a call of {tool} that this conversation no longer shows {outcome}",
}
_OUTCOMES = {
    IN_FLIGHT: "is still running",
    DONE: "has already succeeded",
    IN_DOUBT: "failed but may have taken effect",
    UNKNOWN: "has an unknown outcome",
}


class Behind(NamedTuple):
    """The call cannot be judged until another of its reply has ended."""


class Skip(NamedTuple):
    """The call is a repeat that the model did not mean, and is answered with this text.

    Only the tool's schema tells of `_again`. A small model that reads of it here takes that as an order to set it.
    """

    text: str
    repeat_of_call_id: str = ""
    result_text: str | None = None
    """The start of that call's result, if it succeeded. It may be from another branch of the conversation."""


class Proceed(NamedTuple):
    """The call goes on."""

    need: ApprovalNeed | None = None
    """Why a person must approve it first, whatever its tier."""
    is_repeat: bool = False
    earlier_call_id: str = ""
    """The id that its tool gets it under, if not its own."""


def judge(tx: Transaction, call: Call, gated: GatedCall, findings: Findings | None) -> Behind | Skip | Proceed:
    """Goes by the store's last `findings`, or else assumes no earlier effect. The store checks that as it commits."""
    run = tx.run
    by_model = run.info.kind == pb.RUN_KIND_AGENT
    if by_model and tx.state.late_results and _was_just_settled(tx.state, gated):
        return Skip(f"Not run: {NOW_KNOWN}.")
    if by_model and len(run.calls) > 1 and not call.approval and (twin := _twin_of(run, call)):
        return _as_twin(twin)
    state = tx.state
    unseen = state.unseen_call_ids.union(state.unknown_calls)
    findings = findings or _NOTHING
    is_risky = by_model and gated.is_risky()
    tx.ledger.append(
        Lookup(call.id, gated.tool, call.digests, gated.keys, is_risky, unseen, set(state.reviewed_ids), findings)
    )
    if not findings.matches:
        return Proceed()
    if any(each.id == match.call_id != call.id for each in run.open_calls() for match in findings.matches):
        return Behind()
    return (_judge_for_model if by_model else _judge_for_program)(tx, call, gated, findings)


def _judge_for_model(tx: Transaction, call: Call, gated: GatedCall, findings: Findings) -> Behind | Skip | Proceed:
    identical, others = _identical_and_others(findings)
    need_for = partial(_need, tx.run, call, gated, findings)
    if not identical:
        return Proceed(need_for(others))
    latest = identical[0]
    if latest.state in (IN_FLIGHT, UNKNOWN):
        return Proceed(need_for(identical + others), is_repeat=True)
    is_meant = call.started.again or (latest.state == DONE and _follows_news(tx.state, latest, findings))
    is_unasked = not (is_meant or call.approval)
    if is_unasked and _has_open_write_before(tx.run, call):
        return Behind()
    wants_resend = latest.state == IN_DOUBT or not (is_meant or gated.is_risky())
    if wants_resend and latest.ran_alike and is_idempotent(gated.tool.definition):
        return Proceed(need_for([each for each in others if each.call_id != latest.call_id]), True, latest.call_id)
    if is_unasked:
        return _as_repeat(findings.effects[latest.call_id], tx.state)
    # One that is approved and not meant has become a repeat since it was asked about.
    return Proceed(need_for(identical + others if gated.is_risky() or not is_meant else others), is_repeat=True)


def _judge_for_program(tx: Transaction, call: Call, gated: GatedCall, findings: Findings) -> Proceed:
    identical, others = _identical_and_others(findings)
    concerns = [each for each in identical[:1] if each.state == UNKNOWN]
    concerns += [each for each in others if _holds_a_program(each, findings)]
    return Proceed(_need(tx.run, call, gated, findings, concerns), is_repeat=bool(identical))


def _identical_and_others(findings: Findings) -> tuple[list[Match], list[Match]]:
    identical = [match for match in findings.matches if match.relation == Relation.IDENTICAL]
    return identical, list(findings.matches[len(identical) :])


def _holds_a_program(match: Match, findings: Findings) -> bool:
    """A program means what it says, so of what it has not seen, only an outcome that it cannot know holds it."""
    was_unknown = match.call_id in findings.effects and bool(findings.effects[match.call_id].settled_by)
    return match.relation != Relation.UNSEEN or match.state in (IN_FLIGHT, UNKNOWN) or was_unknown


def _was_just_settled(state: SessionState, gated: GatedCall) -> bool:
    """The reply that makes this call was written before the truth about an unknown call of its tool was told."""
    return any(tool_id(late.call.tool) == tool_id(gated.tool) for late in state.late_results.values())


def _earlier_in_reply(run: Run, call: Call) -> list[Call]:
    ids = list(run.calls)
    return [run.calls[each] for each in ids[: ids.index(call.id)]]


def _twin_of(run: Run, call: Call) -> Call | None:
    """The identical call that comes first in the reply, with no write of another tool between; or one that may be."""
    twin = None
    for earlier in reversed(_earlier_in_reply(run, call)):
        if earlier.invalid or (tool := run.tools.get(earlier.tool_name)) is None:
            continue
        if earlier.tool_name != call.tool_name:
            if is_write(tool):
                break
        elif earlier.phase == calls.ASKED:
            return earlier
        elif set(earlier.digests).intersection(call.digests) and earlier.started.again >= call.started.again:
            twin = earlier
    return twin


def _has_open_write_before(run: Run, call: Call) -> bool:
    """An earlier call of the reply may yet make the write after which this one is meant."""
    others = (each for each in _earlier_in_reply(run, call) if each.phase != calls.DONE)
    return any(each.tool_name != call.tool_name and _may_write(run, each) for each in others)


def _may_write(run: Run, call: Call) -> bool:
    tool = run.tools.get(call.tool_name)
    return tool is None or tool.definition.tier != pb.TIER_READ_ONLY


def _follows_news(state: SessionState, latest: Match, findings: Findings) -> bool:
    """Whether the model can see the effect, and the user has spoken or another tool has written since."""
    if state.run is not None and latest.call_id in state.run.calls:
        return findings.has_written_since
    if latest.call_id in state.withheld_call_ids:
        return False
    has_spoken = False
    for message in reversed(state.history):
        if message.role == pb.ROLE_USER or asides.is_from_user(message):
            has_spoken |= any(block.text for block in message.content)
        elif any(block.tool_result.call_id == latest.call_id for block in message.content):
            # What was typed while the call waited comes after it in the history, and is no answer to it.
            sent_at = findings.effects[latest.call_id].create_time.ToMicroseconds() / 1e6
            return findings.has_written_since or (has_spoken and state.user_spoke_at >= sent_at - _ROUNDING_SECONDS)
    return False


def _as_twin(twin: Call) -> Behind | Skip:
    if twin.result is None:
        return Behind()
    heading = "Not run again: this reply has the same call more than once, and only the first counts."
    outcome = f"That call ended {STATUS_FIELDS[twin.result.status]}:\n{excerpt(twin.result.content)}"
    return Skip(f"{heading} {outcome}", twin.id)


def _as_repeat(effect: pb.Effect, state: SessionState) -> Skip:
    heading = f"Not run again: the same call {_OUTCOMES[effect.state]}."
    may_quote = effect.result_text and effect.call_id not in state.withheld_call_ids
    text = f"{heading} It gave:\n{effect.result_text}" if may_quote else heading
    return Skip(text, effect.call_id, effect.result_text if effect.state == DONE else None)


def _need(run: Run, call: Call, gated: GatedCall, findings: Findings, concerns: Sequence[Match]) -> ApprovalNeed | None:
    """None if there is no concern, or the call has an approval that showed each."""
    if not concerns or (call.approval and _are_covered(run, call, concerns)):
        return None
    first = next((match for match in concerns if match.state != DONE), concerns[0])
    cause = pb.APPROVAL_CAUSE_REPEAT if first.state == DONE else pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME
    paths = ", ".join(dict.fromkeys(path for key in gated.keys for path in key.once.paths))
    reason = _REASONS[first.relation].format(tool=call.tool_name, paths=paths, outcome=_OUTCOMES[first.state])
    ids = list(dict.fromkeys(match.call_id for match in concerns))
    known = [findings.effects[each] for each in ids if each in findings.effects]
    newest = sorted(known, key=lambda effect: effect.create_time.ToMicroseconds(), reverse=True)[:MAX_SHOWN]
    return ApprovalNeed(cause, f"{reason}, so this one may repeat it", ids, newest)


def _are_covered(run: Run, call: Call, concerns: Collection[Match]) -> bool:
    """A yes to a call that only might be a repeat is no yes to one that is now known to be."""
    approval = run.waits[call.wait_id]
    assert isinstance(approval.request, pb.Approval)
    unsure = {each.call_id for each in approval.request.earlier_effects if each.state in (IN_DOUBT, UNKNOWN)}
    return all(
        match.call_id in approval.effect_ids and not (match.state == DONE and match.call_id in unsure)
        for match in concerns
    )
