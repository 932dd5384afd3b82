"""The one path of a call, whoever made it: validate, before-hook, gates, ledger, approval, dispatch, result.

Each stage either decides at once, in the transaction, or returns a job that must wait for something outside.
"""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple

from turnwire import v1 as pb
from turnwire_server.calls.hooks import ToolHooks
from turnwire_server.calls.sending import Executions, Found
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.plugins import Block
from turnwire_server.policy import repeats
from turnwire_server.policy.gates import ApprovalNeed, GatedCall, blocked_text, with_raised_tier
from turnwire_server.policy.restores import Restore
from turnwire_server.policy.rules import as_meant_for
from turnwire_server.session import calls
from turnwire_server.session.bound_tools import is_write
from turnwire_server.session.call_messages import call_message
from turnwire_server.session.calls import Call
from turnwire_server.session.changes.calls import close_call, close_unanswered_call, skip_call
from turnwire_server.session.changes.waits import open_wait
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.transaction import Denial, Transaction
from turnwire_server.store import sessions
from turnwire_server.tools.registry import InvalidCall, Registry
from turnwire_server.tools.source import ChildWaits, Stopped, new_token
from turnwire_server.util.ids import new_id


class Previewed(NamedTuple):
    """What a tool says that a call would do, for its approver."""

    text: str


Finding = Found | Previewed | ChildWaits | None
"""What a call's latest job learnt that is not for the log. A new attempt simply finds it out again."""
Job = Callable[[], Coroutine[Any, Any, Finding]]
"""Work for one call that must wait for something outside, and so cannot be done in a transaction."""


class CallPipeline:
    """Takes each call of an attempt through its phases, which `session/calls.py` lists."""

    def __init__(self, attempt: Attempt, services: Services, registry: Registry) -> None:
        self._attempt = attempt
        self._services = services
        self._registry = registry
        self._by_model = attempt.info.kind not in (pb.RUN_KIND_INVOKE, pb.RUN_KIND_WORKFLOW)
        self._hooks = ToolHooks(services.plugins, services.hosts, attempt.tenant, attempt.plan)
        self._executions = Executions(attempt, services, self._hooks)
        self._conversation_id = ""
        self.interrupt = self._executions.interrupt

    def advance(self, tx: Transaction, call: Call, finding: Finding) -> Job | None:
        """Move a call on until it needs a job, must wait for someone, or is done."""
        match call.phase:
            case calls.ASKED:
                job = self._check(tx, call)
            case calls.CHECKED:
                job = self._gate(tx, call, finding)
            case calls.SENT:
                job = self._resume(tx, call, finding)
            case calls.DEFERRED:
                job = self._await_result(tx, call)
            case _:
                return None  # It is done, or it waits, and then its wait's answer or withdrawal moves it on.
        moved = tx.run.calls.get(call.id, call)
        return job if job or moved is call else self.advance(tx, moved, finding)

    def skip(self, tx: Transaction, call: Call) -> None:
        """An abort or a steer came before the call could be sent, or sent again."""
        if call.phase == calls.ASKED:
            tx.add(pb.Event(tool_started=self._registry.describe(call.request, by_model=self._by_model)))
        if call.token:
            close_unanswered_call(tx, call, pb.TOOL_STATUS_ABORTED, Stopped().why)
        else:
            skip_call(tx, call)

    def _check(self, tx: Transaction, call: Call) -> Job | None:
        """Validate the call, and have the before-hooks settle its arguments."""
        try:
            started = self._registry.prepare(call.request, by_model=self._by_model)
        except InvalidCall as problem:
            tx.add(pb.Event(tool_started=self._registry.describe(call.request, by_model=self._by_model)))
            close_call(tx, call, pb.TOOL_STATUS_ERROR, str(problem), invalid=True)
            return None
        if self._hooks.has_before:
            return partial(self._before_hook, started)
        tx.add(pb.Event(tool_started=started))
        return None

    async def _before_hook(self, started: pb.ToolStarted) -> None:
        denial = None
        envelope = Record()
        try:
            arguments, approval_reason = await self._hooks.before(call_message(self._attempt.run, started))
            envelope = Record(approval_reason=approval_reason)
            hooked = pb.ToolCall(tool_name=started.tool_name, arguments_json=arguments)
            rewritten = self._registry.prepare(hooked, by_model=False)
            if rewritten.arguments_json != started.arguments_json:
                envelope.asked_arguments_json = started.arguments_json
            started.arguments_json = rewritten.arguments_json
            # An intent that is derived from the arguments must tell an approver of the new ones.
            started.intent = rewritten.intent or started.intent
        except Block as block:
            denial = Denial("hook", str(block))
        except InvalidCall as problem:
            denial = Denial("hook", f"a hook gave arguments that are not valid. {problem}")

        def start(tx: Transaction) -> None:
            if (call := tx.run.calls.get(started.call_id)) and call.phase == calls.ASKED:
                tx.add(pb.Event(tool_started=started), envelope)
                if denial is not None:
                    _block(tx, tx.run.calls[call.id], denial)

        self._attempt.stage(start)

    def _gate(self, tx: Transaction, call: Call, finding: Finding) -> Job | None:
        """Refuse the call, ask for its approval, or dispatch it."""
        tool = tx.run.tools[call.tool_name]
        rules = as_meant_for(tool, self._services.tool_rules(self._attempt.tenant))
        tool = with_raised_tier(tool, rules) if rules else tool
        gated = GatedCall(call.started, tool, self._attempt.plan, rules, tx.state.skills)
        if denial := gated.judge(tx):
            _block(tx, call, denial)
        elif call.approval and call.approval.verdict != pb.VERDICT_APPROVED:
            _close_unapproved(tx, call, call.approval)
        elif call.token:
            return self._dispatch(tx, call, gated, repeats.Proceed(earlier_call_id=call.sent_as), finding)
        else:
            return self._gate_unsent(tx, call, gated, finding)
        return None

    def _gate_unsent(self, tx: Transaction, call: Call, gated: GatedCall, finding: Finding) -> Job | None:
        """Answer a repeat that was not meant, or ask about one that was. Then come the routine reasons to ask."""
        writes = bool(gated.keys) or is_write(gated.tool)  # A rule's key may be newer than the run.
        verdict = repeats.judge(tx, call, gated) if writes else repeats.Proceed()
        if isinstance(verdict, repeats.Skip):
            tx.audit("skipped", "gate:repeat", call.started, verdict.repeat_of_call_id)
            close_call(tx, call, pb.TOOL_STATUS_SKIPPED, verdict.text, repeat_of_call_id=verdict.repeat_of_call_id)
        if not isinstance(verdict, repeats.Proceed):
            return None
        need = verdict.need or (None if call.approval else gated.approval_need(tx.state, call.approval_reason))
        if released_at := self._services.hold.until:
            is_risky = writes and bool(need or call.approval or gated.is_risky())
            if is_risky and not self._conversation_id:
                return self._find_conversation
            debits = not _was_debited(call, verdict) and bool(gated.limit_check(spend=False).debits)
            restore = Restore(released_at, self._conversation_id)
            need = restore.need(tx, call, gated, need, is_risky=is_risky, debits=debits)
        return self._ask(tx, call, gated, need, finding) if need else self._dispatch(tx, call, gated, verdict, finding)

    async def _find_conversation(self) -> None:
        self._conversation_id = await sessions.conversation_id(self._services.database, self._attempt.journal.key)

    def _ask(self, tx: Transaction, call: Call, gated: GatedCall, need: ApprovalNeed, finding: Finding) -> Job | None:
        """Ask for the call's approval and set its expiry, after fetching its preview if its tool has one."""
        if not tx.run.traits.may_wait:
            _block(tx, call, Denial("aside", f"{tx.run.traits.name} cannot wait for approval: {need.reason}"))
            return None
        definition = gated.tool.definition
        asked = (wait.request.tool_name for wait in tx.run.pending_waits() if isinstance(wait.request, pb.Approval))
        # One approval grants such a tool, unless this very call is what needs it.
        shares_an_approval = definition.tier == pb.TIER_CONFIRM_ONCE and need.cause == pb.APPROVAL_CAUSE_TIER
        if shares_an_approval and call.tool_name in asked:
            return None
        if definition.has_preview and not isinstance(finding, Previewed):
            return partial(self._fetch_preview, gated)
        tx.limit_checks.append(gated.limit_check(spend=False))
        approval = pb.Approval(approval_id=new_id("apr"), tier=definition.tier, cause=need.cause, reason=need.reason)
        approval.preview = finding.text if isinstance(finding, Previewed) else ""
        approval.earlier_effects.extend(need.effects)
        approval.earlier_effect_count = len(need.effect_ids)
        effect_ids = [*need.effect_ids, *need.stand_in_ids]
        open_wait(tx, call, pb.Event(approval_requested=approval), self._services.timeouts.approval, effect_ids)
        return None

    async def _fetch_preview(self, gated: GatedCall) -> Previewed:
        return Previewed(await self._hooks.preview(gated.tool, call_message(self._attempt.run, gated.call)))

    def _dispatch(
        self, tx: Transaction, call: Call, gated: GatedCall, verdict: repeats.Proceed, finding: Finding
    ) -> Job:
        """Log the dispatch, which claims its effect, and return the job that sends it, or first finds its executor."""
        tool = gated.tool
        pinned = call.approval is not None or bool(tool.owner)
        executor = self._services.sources[tool.source].executor(self._attempt.tenant, tool, pinned)
        if executor is None:
            if not isinstance(finding, Found):
                return partial(self._executions.find_executor, call, tool, pinned)
            executor = finding.executor
        limit_check = gated.limit_check(spend=True)
        tx.limit_checks.append(limit_check._replace(debits=()) if _was_debited(call, verdict) else limit_check)
        tx.audit("allowed", "gate:tier", gated.call)
        dispatched = pb.ToolDispatched(
            call_id=call.id, delivery=call.deliveries + 1, earlier_call_id=verdict.earlier_call_id
        )
        event = pb.Event(tool_rerouted=dispatched) if call.is_unstarted else pb.Event(tool_dispatched=dispatched)
        envelope = Record(token=new_token(self._attempt.session_id), executor=executor, is_repeat=verdict.is_repeat)
        for key in gated.keys:
            envelope.keys.append(key.once)
        tx.add(event, envelope)
        return partial(self._executions.send, tx.run.calls[call.id], tool, resumed=False)

    def _resume(self, tx: Transaction, call: Call, finding: Finding) -> Job | None:
        """Carry on with a call that an earlier job sent, unless its sub-agent waits and has nothing to hear of."""
        if isinstance(finding, ChildWaits) and finding.wait_ids and not tx.state.stopping():
            waits = [tx.run.waits.get(wait_id) for wait_id in finding.wait_ids]
            if all(wait and wait.answer is None and wait.expires_at > tx.now for wait in waits):
                return None
        return partial(self._executions.send, call, tx.run.tools[call.tool_name], resumed=True)

    def _await_result(self, tx: Transaction, call: Call) -> Job | None:
        """A deferred call ends when its result is supplied, its time runs out, or its run is steered or aborted."""
        wait = tx.run.waits[call.wait_id]
        if wait.answer is not None:
            return partial(self._executions.take_supplied, call, wait.answer.returned.output)
        if tx.state.stopping():
            close_unanswered_call(tx, call, pb.TOOL_STATUS_ABORTED, "the wait for its result was cancelled")
        elif wait.expires_at <= tx.now:
            close_unanswered_call(tx, call, pb.TOOL_STATUS_TIMEOUT, "its result did not come in time")
        return None


def _was_debited(call: Call, verdict: repeats.Proceed) -> bool:
    return bool(call.dispatches or verdict.earlier_call_id)


def _close_unapproved(tx: Transaction, call: Call, decision: pb.ApprovalDecided) -> None:
    if decision.verdict == pb.VERDICT_WITHDRAWN:
        skip_call(tx, call, decision.reason or "its approval was withdrawn")
        return
    verdict = "was denied" if decision.verdict == pb.VERDICT_DENIED else "was not given in time"
    denial = Denial("approval", f"approval {verdict}" + (f": {decision.reason}" if decision.reason else ""))
    close_call(tx, call, pb.TOOL_STATUS_BLOCKED, blocked_text(denial))


def _block(tx: Transaction, call: Call, denial: Denial) -> None:
    tx.audit("blocked", f"gate:{denial.gate}", call.started, denial.reason)
    if call.token:
        close_unanswered_call(tx, call, pb.TOOL_STATUS_ERROR, f"it was lost, and not sent again, since {denial.reason}")
    else:
        close_call(tx, call, pb.TOOL_STATUS_BLOCKED, blocked_text(denial))
