"""The one path of a call, whoever made it: validate, before-hook, gates, ledger, rules, approval, dispatch, result.

Each stage either decides at once, in the transaction, or returns a job that must wait for something outside.
"""

import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from turnwire import v1 as pb
from turnwire_server.calls import questions
from turnwire_server.calls.asking import Asking, Previewed, Rechecked, approvers_of, need_of
from turnwire_server.calls.hooks import ToolHooks
from turnwire_server.calls.origin_finder import OriginFinder
from turnwire_server.calls.sending import Executions, Found
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.plugins import Block
from turnwire_server.policy import repeats, verdicts, withdrawals
from turnwire_server.policy.gates import ApprovalNeed, GatedCall, blocked_text, with_raised_tier
from turnwire_server.policy.restores import Restore
from turnwire_server.policy.rules import as_meant_for
from turnwire_server.session import calls
from turnwire_server.session.bound_tools import wrapper_name
from turnwire_server.session.call_messages import call_message
from turnwire_server.session.calls import Call
from turnwire_server.session.changes.calls import close_call, close_unanswered_call, skip_call
from turnwire_server.session.effects import Findings
from turnwire_server.session.passages import names_in_run, quoted
from turnwire_server.session.questions import stand_in_for
from turnwire_server.session.record_pb2 import BoundTool, Record
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Denial, Transaction
from turnwire_server.store import sessions
from turnwire_server.tools.registry import InvalidCall, Registry
from turnwire_server.tools.source import ChildWaits, Stopped, new_token
from turnwire_server.util.clock import utc_day

Fetched = Found | Previewed | Rechecked | ChildWaits | None
"""What a call's latest job learnt that is not for the log. A new attempt simply finds it out again."""
Job = Callable[[], Coroutine[Any, Any, Fetched]]
"""Work for one call that must wait for something outside, and so cannot be done in a transaction."""


class CallPipeline:
    """Takes each call of an attempt through its phases, which `session/calls.py` lists."""

    def __init__(self, attempt: Attempt, services: Services, registry: Registry) -> None:
        self._attempt = attempt
        self._services = services
        self._registry = registry
        self._by_model = attempt.info.kind not in (pb.RUN_KIND_INVOKE, pb.RUN_KIND_WORKFLOW)
        self._has_stored_agent = attempt.plan.HasField("stored") or attempt.plan.HasField("stored_parent")
        self._hooks = ToolHooks(services.plugins, services.hosts, attempt.journal, attempt.plan)
        self._executions = Executions(attempt, services, self._hooks)
        self._asking = Asking(attempt, services, self._hooks, self._executions)
        self._origins = OriginFinder(attempt, services)
        self._conversation_id = ""
        self._earlier_effects: dict[str, Findings] = {}
        """What the ledger held for a call that now has a job. The store corrects only a change that writes."""
        self.reading_log: set[str] = set()
        """The calls whose gates wait for a read of the log. Later calls do not overtake them."""
        self.rule_seconds = 0.0
        """How long rules have taken since the scheduler last gave way."""
        self.interrupt = self._executions.interrupt

    def advance(self, tx: Transaction, call: Call, fetched: Fetched) -> Job | None:
        """Move a call on until it needs a job, must wait for someone, or is done."""
        self.reading_log.discard(call.id)
        match call.phase:
            case calls.ASKED | calls.CHECKED if tx.run.waits and questions.holds_back(tx, call):
                return None
            case calls.ASKED if stand_in := self.stand_in_for(tx.run, call):
                return partial(self._executions.sign_in, call, stand_in)
            case calls.ASKED:
                job = self._check(tx, call)
            case calls.CHECKED:
                job = self._gate(tx, call, fetched)
            case calls.SENT:
                job = self._resume(tx, call, fetched)
            case calls.DEFERRED:
                job = self._await_result(tx, call)
            case _:
                return None  # It is done, or it waits, and then its wait's answer or withdrawal moves it on.
        moved = tx.run.calls.get(call.id, call)
        return job if job or moved is call else self.advance(tx, moved, fetched)

    def stand_in_for(self, run: Run, call: Call) -> BoundTool | None:
        """The stand-in whose hidden tools the run must first be given, if the call needs them."""
        if call.tool_name == wrapper_name(run.plan, run.tools):
            return None  # It could not be unwrapped, or has no name at all.
        tool = self._registry.get(call.tool_name)
        return stand_in_for(run.tools, tool.definition.name if tool else call.tool_name)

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

    def _gate(self, tx: Transaction, call: Call, fetched: Fetched) -> Job | None:
        """Refuse the call, ask for its approval, or dispatch it."""
        tool = tx.run.tools[call.tool_name]
        rules = as_meant_for(tool, self._services.tool_rules(self._attempt.tenant))
        tool = with_raised_tier(tool, rules) if rules else tool
        gated = GatedCall(call.started, tool, self._attempt.plan, rules, tx.state.skills)
        if self._has_stored_agent:
            policies, tenant = self._services.policies(), self._attempt.tenant
            gated.agent_checks = withdrawals.checks(policies, tenant, gated.plan, tool, call.started)
        if denial := gated.judge(tx):
            _block(tx, call, denial)
        elif call.approval and call.approval.verdict != pb.VERDICT_APPROVED:
            _close_unapproved(tx, call, call.approval)
        elif call.token:
            return self._gate_by_rules(tx, call, gated, repeats.Proceed(earlier_call_id=call.sent_as), fetched)
        else:
            return self._gate_unsent(tx, call, gated, fetched)
        return None

    def _gate_unsent(self, tx: Transaction, call: Call, gated: GatedCall, fetched: Fetched) -> Job | None:
        """Answer a repeat that was not meant. That comes before the rules, which may take it for a second effect."""
        earlier = self._earlier_effects.pop(call.id, None)
        findings = tx.findings.get(call.id, earlier)
        verdict = repeats.judge(tx, call, gated, findings) if gated.writes else repeats.Proceed()
        if isinstance(verdict, repeats.Skip):
            _skip_repeat(tx, call, gated, verdict)
        job = self._gate_by_rules(tx, call, gated, verdict, fetched) if isinstance(verdict, repeats.Proceed) else None
        if job and findings and tx.run.calls[call.id].phase == calls.CHECKED:
            self._earlier_effects[call.id] = findings
        return job

    def _gate_by_rules(
        self, tx: Transaction, call: Call, gated: GatedCall, verdict: repeats.Proceed, fetched: Fetched
    ) -> Job | None:
        """Refuse a call that a rule's `require` blocks. Any other goes on with the rules that it breaks."""
        if gated.rules:
            if not call.token and verdicts.awaits_late_result(tx.state, gated.rules):
                skip_call(tx, call, "an earlier call is now known to have succeeded, and a rule must see its result")
                return None
            evidence = self._services.evidence.current(self._attempt.journal, tx, gated.rules)
            if evidence is None:
                self.reading_log.add(call.id)
                return partial(self._catch_up, gated)
            began = time.monotonic()
            gated.breaches = verdicts.breaches(evidence, gated.rules, tx.run, gated.call, tx.now)
            self.rule_seconds += time.monotonic() - began
            if blocking := gated.breaking("block"):
                tx.limit_checks.append(gated.limit_check(spend=False)._replace(debits=()))
                for each in gated.breaches:
                    each.audit(tx, gated.call, "blocked" if each in blocking else "flagged")
                _close_blocked(tx, call, Denial("rule", "; and ".join(each.explanation for each in blocking)))
                return None
        if call.token:
            return self._dispatch(tx, call, gated, verdict, fetched)
        return self._ask_or_dispatch(tx, call, gated, verdict, fetched)

    async def _catch_up(self, gated: GatedCall) -> None:
        await self._services.evidence.catch_up(self._attempt.journal, gated.rules)

    def _ask_or_dispatch(
        self, tx: Transaction, call: Call, gated: GatedCall, verdict: repeats.Proceed, fetched: Fetched
    ) -> Job | None:
        """Ask about a repeat that was meant. Then come the routine reasons to ask."""
        need = verdict.need or need_of(tx.state, call, gated)
        if released_at := self._services.hold.until:
            is_risky = gated.writes and bool(need or call.approval or gated.is_risky())
            if is_risky and not self._conversation_id:
                return self._find_conversation
            debits = not _was_debited(call, verdict, tx.now) and bool(gated.limit_check(spend=False).debits)
            restore = Restore(released_at, self._conversation_id)
            need = restore.need(tx, call, gated, need, is_risky=is_risky, debits=debits)
        if not need and call.approval:
            if callable(checked := self._asking.check_preview(tx.run, call, gated, fetched)):
                return checked
            need = checked
        return self._ask(tx, call, gated, need, fetched) if need else self._dispatch(tx, call, gated, verdict, fetched)

    async def _find_conversation(self) -> None:
        self._conversation_id = await sessions.conversation_id(self._services.database, self._attempt.journal.key)

    def _ask(self, tx: Transaction, call: Call, gated: GatedCall, need: ApprovalNeed, fetched: Fetched) -> Job | None:
        """Ask for the call's approval, after gathering what its approver is shown."""
        if not tx.run.traits.may_wait:
            _block(tx, call, Denial("aside", f"{tx.run.traits.name} cannot wait for approval"), need)
        elif approvers_of(tx.run, gated).admit_nobody:
            _block(tx, call, Denial("approval", "the rules leave nobody who may approve it"), need)
        elif _shares_an_approval(tx, call, gated, need):
            return None
        elif (origins := self._origins.found(tx.run, call)) is None:
            self.reading_log.add(call.id)
            return partial(self._origins.find, call)
        elif not isinstance(preview := self._asking.preview(tx.run, call, gated, fetched), str):
            return preview
        else:
            self._asking.ask(tx, call, gated, need, pb.Approval(preview=preview, origins=origins))
        for each in gated.breaches:
            each.audit(tx, gated.call, "flagged")
        return None

    def _dispatch(
        self, tx: Transaction, call: Call, gated: GatedCall, verdict: repeats.Proceed, fetched: Fetched
    ) -> Job:
        """Log the dispatch, which claims its effect, and return the job that sends it, or first finds its executor."""
        tool = gated.tool
        pinned = call.approval is not None or bool(tool.owner)
        executor = self._services.sources[tool.source].executor(self._attempt.customer, tool, pinned)
        if executor is None:
            if not isinstance(fetched, Found | Rechecked):
                return partial(self._executions.find_executor, call, tool, pinned)
            executor = fetched.executor
        limit_check = gated.limit_check(spend=True)
        tx.limit_checks.append(limit_check._replace(debits=()) if _was_debited(call, verdict, tx.now) else limit_check)
        for each in gated.breaking("log") if not call.token else ():
            each.audit(tx, gated.call, "flagged")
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

    def _resume(self, tx: Transaction, call: Call, fetched: Fetched) -> Job | None:
        """Carry on with a call that an earlier job sent, unless its sub-agent waits and has nothing to hear of."""
        if isinstance(fetched, ChildWaits) and fetched.wait_ids and not tx.state.stopping():
            waits = [tx.run.waits.get(wait_id) for wait_id in fetched.wait_ids]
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


def _shares_an_approval(tx: Transaction, call: Call, gated: GatedCall, need: ApprovalNeed) -> bool:
    """One approval grants a `CONFIRM_ONCE` tool, unless this very call is what needs it."""
    asked = (wait.request.tool_name for wait in tx.run.pending_waits() if isinstance(wait.request, pb.Approval))
    is_for_tier = gated.tool.definition.tier == pb.TIER_CONFIRM_ONCE and need.cause == pb.APPROVAL_CAUSE_TIER
    return is_for_tier and call.tool_name in asked


def _skip_repeat(tx: Transaction, call: Call, gated: GatedCall, skip: repeats.Skip) -> None:
    earlier_id = skip.repeat_of_call_id
    tx.audit("skipped", "gate:repeat", call.started, earlier_id)
    relayed = []
    if skip.result_text is not None:
        relayed.append(quoted(earlier_id, names_in_run(gated.tool), gated.call.arguments_json, [skip.result_text]))
    close_call(tx, call, pb.TOOL_STATUS_SKIPPED, skip.text, repeat_of_call_id=earlier_id, relayed=relayed)


def _was_debited(call: Call, verdict: repeats.Proceed, now: float) -> bool:
    """One that came back unstarted on an earlier day counts on the day that it runs."""
    is_counted = call.token or (call.dispatches and utc_day(call.dispatched_at) == utc_day(now))
    return bool(is_counted or verdict.earlier_call_id)


def _close_unapproved(tx: Transaction, call: Call, decision: pb.ApprovalDecided) -> None:
    if decision.verdict == pb.VERDICT_WITHDRAWN:
        skip_call(tx, call, decision.reason or "its approval was withdrawn")
        return
    verdict = "was denied" if decision.verdict == pb.VERDICT_DENIED else "was not given in time"
    denial = Denial("approval", f"approval {verdict}" + (f": {decision.reason}" if decision.reason else ""))
    close_call(tx, call, pb.TOOL_STATUS_BLOCKED, blocked_text(denial))


def _block(tx: Transaction, call: Call, denial: Denial, need: ApprovalNeed | None = None) -> None:
    """Only the model is told why approval was needed. A hook may have written that, and the audit outlasts erasure."""
    tx.audit("blocked", f"gate:{denial.gate}", call.started, denial.reason)
    _close_blocked(tx, call, denial._replace(reason=f"{denial.reason}: {need.reason}") if need else denial)


def _close_blocked(tx: Transaction, call: Call, denial: Denial) -> None:
    if call.token:
        close_unanswered_call(
            tx, call, pb.TOOL_STATUS_ERROR, f"it had no result, and was not sent again, since {denial.reason}"
        )
    else:
        close_call(tx, call, pb.TOOL_STATUS_BLOCKED, blocked_text(denial))
