"""The one path of a call, whoever made it: validate, before-hook, gates, approval, dispatch.

Each stage either decides at once, in the transaction, or returns a job that must wait for something outside.
"""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from turnwire import v1 as pb
from turnwire_server.ids import new_id
from turnwire_server.loop.calls.execution import Executions, Job, Outcome
from turnwire_server.loop.services import Services
from turnwire_server.plugins import Block
from turnwire_server.session.approvals import request_approval
from turnwire_server.session.changes import close_call, close_unanswered_call, skip_call
from turnwire_server.session.record_pb2 import BoundTool, Record
from turnwire_server.session.resolutions import NOW_KNOWN
from turnwire_server.session.resolvable import call_message
from turnwire_server.session.state import ApprovalState, Call
from turnwire_server.session.transaction import Denial, Transaction
from turnwire_server.store.attempt import Attempt
from turnwire_server.tools.gates import ApprovalNeed, GatedCall, blocked_text
from turnwire_server.tools.hooks import ToolHooks
from turnwire_server.tools.hosts.waiting import announcing_wait
from turnwire_server.tools.registry import InvalidCall, Registry
from turnwire_server.tools.source import HOST, Unreachable, new_token


class CallPipeline:
    """Takes each call of an attempt through the stages that come before its tool."""

    def __init__(self, attempt: Attempt, services: Services, registry: Registry) -> None:
        self._attempt = attempt
        self._services = services
        self._registry = registry
        self._hooks = ToolHooks(services.plugins, services.hosts, attempt.tenant, attempt.plan)
        self._executions = Executions(attempt, services, self._hooks)
        self._executors: dict[tuple[str, int], str] = {}
        """By call id and count of dispatches, since each dispatch needs a search of its own."""
        self._previews: dict[str, str] = {}
        self.interrupt = self._executions.interrupt

    def in_flight(self, tx: Transaction, call: Call) -> bool:
        """Whether the call has been dispatched, and is not to be dispatched again."""
        is_with_host = bool(call.token) and call.handed_back is None and call.token not in self._executions.lost
        return is_with_host or call.id in tx.run.waits

    def resume(self, tx: Transaction, call: Call) -> Job | None:
        """Carry on with a dispatched call. None while it waits, or if it has just ended."""
        tool = self._registry[call.tool_name]
        if call.id in tx.run.waits:
            return self._executions.continue_wait(tx, call, tool)
        if (awaited := self._executions.waiting.get(call.id)) and _all_still_pending(tx, awaited):
            return None
        return partial(self._executions.run, call, tool, resumed=True)

    def skip(self, tx: Transaction, call: Call) -> None:
        """An abort or a steer came before the call could be sent, or sent again."""
        if call.started is None:
            tx.add(pb.Event(tool_started=self._registry.describe(call.request)))
        if call.token:
            close_unanswered_call(tx, call, pb.TOOL_STATUS_ABORTED, "it was cancelled after it had started")
        else:
            skip_call(tx, call)

    def advance(self, tx: Transaction, call: Call) -> Job | None:
        """Take a call through each stage that it can pass now. None if it has ended, or waits for an approval."""
        if call.started is None:
            try:
                started = self._registry.prepare(call.request)
            except InvalidCall as problem:
                tx.add(pb.Event(tool_started=self._registry.describe(call.request)))
                close_call(tx, call, pb.TOOL_STATUS_ERROR, str(problem), invalid=True)
                return None
            if self._hooks.has_before:
                return partial(self._before_hook, started)
            tx.add(pb.Event(tool_started=started))
        assert call.started is not None
        tool = self._registry[call.tool_name]
        rules = self._services.tool_rules(self._attempt.tenant)
        gated = GatedCall(call.started, tool, self._attempt.plan, rules, tx.state.skills)
        if denial := gated.judge(tx):
            _block(tx, call, denial)
            return None
        approval = next((each for each in tx.run.approvals.values() if each.request.call_id == call.id), None)
        if approval is not None and not _approved(tx, call, approval):
            return None
        if not call.token and _repeats_a_call_just_resolved(tx, call):
            skip_call(tx, call, NOW_KNOWN)
            return None
        if approval is None and not call.token and (need := gated.approval_need(tx.state, call.approval_reason)):
            return self._ask(tx, gated, need)
        return self._dispatch(tx, call, gated, pinned=approval is not None or bool(tool.owner))

    async def _before_hook(self, started: pb.ToolStarted) -> Outcome:
        denial = None
        envelope = Record()
        try:
            message = call_message(self._attempt.run, started, self._registry[started.tool_name])
            arguments, approval_reason = await self._hooks.before(message)
            envelope = Record(approval_reason=approval_reason)
            rewritten = self._registry.prepare(pb.ToolCall(tool_name=started.tool_name, arguments_json=arguments))
            # An intent that is derived from the arguments must tell an approver of the new ones.
            started.arguments_json = rewritten.arguments_json
            started.intent = rewritten.intent or started.intent
        except Block as block:
            denial = Denial("hook", str(block))
        except InvalidCall as problem:
            denial = Denial("hook", f"a hook gave arguments that are not valid. {problem}")

        def start(tx: Transaction, call: Call) -> None:
            tx.add(pb.Event(tool_started=started), envelope)
            if denial is not None:
                _block(tx, call, denial)

        return Outcome.of(started.call_id, start)

    def _ask(self, tx: Transaction, gated: GatedCall, need: ApprovalNeed) -> Job | None:
        """Ask for the call's approval and set its expiry, after fetching its preview if its tool has one."""
        call = gated.call
        if tx.run.info.source == pb.RUN_SOURCE_ASIDE:
            _block(tx, tx.run.calls[call.call_id], Denial("aside", f"an aside cannot wait for approval: {need.reason}"))
            return None
        definition = gated.tool.definition
        pending = (approval.request.tool_name for approval in tx.run.pending_approvals())
        # One approval grants such a tool, unless this very call is what needs it.
        shares_an_approval = definition.tier == pb.TIER_CONFIRM_ONCE and need.cause == pb.APPROVAL_CAUSE_TIER
        if shares_an_approval and call.tool_name in pending:
            return None
        if definition.has_preview and call.call_id not in self._previews:
            return partial(self._fetch_preview, gated)
        tx.limit_checks.append(gated.limit_check(spend=False))
        approval = pb.Approval(
            approval_id=new_id("apr"),
            call_id=call.call_id,
            tool_name=call.tool_name,
            label=call.label,
            arguments_json=call.arguments_json,
            intent=call.intent,
            tier=definition.tier,
            cause=need.cause,
            reason=need.reason,
            preview=self._previews.get(call.call_id, ""),
            user_key=tx.run.plan.user_key,
            metadata=tx.run.info.metadata,
        )
        approval.expire_time.FromMilliseconds(int((tx.now + self._services.timeouts.approval) * 1000))
        request_approval(tx, approval)
        return None

    async def _fetch_preview(self, gated: GatedCall) -> Outcome:
        call = call_message(self._attempt.run, gated.call, gated.tool)
        self._previews[call.call_id] = await self._hooks.preview(gated.tool, call)
        return Outcome()

    def _dispatch(self, tx: Transaction, call: Call, gated: GatedCall, pinned: bool) -> Job:
        """Log the dispatch and return the job that executes the call, or first the job that finds its executor."""
        tool = gated.tool
        source = self._services.sources[gated.tool.source]
        found_earlier = self._executors.get((call.id, call.dispatches))
        executor = source.executor(self._attempt.tenant, tool, pinned) or found_earlier
        if executor is None:
            return partial(self._find_executor, call, tool, pinned)
        limit_check = gated.limit_check(spend=True)
        tx.limit_checks.append(limit_check._replace(debits=()) if call.dispatches else limit_check)
        tx.audit("allowed", "gate:tier", gated.call)
        dispatched = pb.ToolDispatched(call_id=call.id, delivery=call.deliveries + 1)
        rerouted = call.handed_back is not None and not call.handed_back.started
        event = pb.Event(tool_rerouted=dispatched) if rerouted else pb.Event(tool_dispatched=dispatched)
        tx.add(event, Record(token=new_token(self._attempt.session_id), executor=executor))
        return partial(self._executions.run, call, tool, resumed=False)

    async def _find_executor(self, call: Call, tool: BoundTool, pinned: bool) -> Outcome:
        seconds = self._services.timeouts.find_host
        about = pb.Call(session_id=self._attempt.session_id, run_id=self._attempt.info.run_id, call_id=call.id)
        announcing = announcing_wait(self._services.feeds, about, tool.origin, seconds)
        try:
            async with asyncio.timeout(seconds):
                with announcing if tool.source == HOST else nullcontext():
                    found = await self._services.sources[tool.source].find_executor(self._attempt.tenant, tool, pinned)
        except (TimeoutError, Unreachable) as error:
            same = ", with the schema that this call was made for," if pinned or tool.source == HOST else ""
            why = str(error) or f"no host of this tool{same} appeared within {seconds:g} s"
            return Outcome.of(call.id, partial(_unsent, why))
        self._executors[call.id, call.dispatches] = found
        return Outcome()


def _approved(tx: Transaction, call: Call, approval: ApprovalState) -> bool:
    """Closes the call if the answer was no."""
    if (decision := approval.decision) is None:
        return False
    if decision.verdict == pb.VERDICT_APPROVED:
        return True
    if decision.verdict == pb.VERDICT_WITHDRAWN:
        skip_call(tx, call, decision.reason or "its approval was withdrawn")
        return False
    verdict = "was denied" if decision.verdict == pb.VERDICT_DENIED else "was not given in time"
    denial = Denial("approval", f"approval {verdict}" + (f": {decision.reason}" if decision.reason else ""))
    close_call(tx, call, pb.TOOL_STATUS_BLOCKED, blocked_text(denial))
    return False


def _all_still_pending(tx: Transaction, awaited_ids: Sequence[str]) -> bool:
    """Whether nothing has happened that a waiting sub-agent must hear of."""
    expiries = tx.run.expiries()
    if tx.state.stopping() and not tx.run.waits.keys().isdisjoint(awaited_ids):
        return False
    return all(expiries.get(each, 0) > tx.now for each in awaited_ids)


def _repeats_a_call_just_resolved(tx: Transaction, call: Call) -> bool:
    """The reply that makes this call was written before the truth about an unknown call of its tool was told."""
    untold = (late.call.info.tool_name for late in tx.state.late_results.values())
    return tx.run.info.kind == pb.RUN_KIND_AGENT and call.tool_name in untold and tx.state.is_guarded(call.tool_name)


def _unsent(why: str, tx: Transaction, call: Call) -> None:
    if call.token:
        close_unanswered_call(tx, call, pb.TOOL_STATUS_ERROR, why)
    else:
        close_call(tx, call, pb.TOOL_STATUS_ERROR, f"Not run: {why}.", unreachable=True)


def _block(tx: Transaction, call: Call, denial: Denial) -> None:
    tx.audit("blocked", f"gate:{denial.gate}", call.started, denial.reason)
    if call.token:
        close_unanswered_call(tx, call, pb.TOOL_STATUS_ERROR, f"it was lost, and not sent again, since {denial.reason}")
    else:
        close_call(tx, call, pb.TOOL_STATUS_BLOCKED, blocked_text(denial))
