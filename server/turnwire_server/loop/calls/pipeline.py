"""The one path of a call, whoever made it: validate, before-hook, gates, approval, dispatch.

Each stage either decides at once, in the transaction, or returns a job that must wait for something outside.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from turnwire import v1 as pb
from turnwire_server.ids import new_id
from turnwire_server.loop.calls.execution import Executions, Outcome, call_message
from turnwire_server.loop.services import Services
from turnwire_server.plugins import Block
from turnwire_server.session.changes import close_call, close_unanswered_call, request_approval, skip_call
from turnwire_server.session.record_pb2 import BoundTool, Record
from turnwire_server.session.state import ApprovalState, Call
from turnwire_server.session.transaction import Denial, Transaction
from turnwire_server.store.attempt import Attempt
from turnwire_server.tools.gates import GatedCall, blocked_text
from turnwire_server.tools.hooks import ToolHooks
from turnwire_server.tools.registry import InvalidCall, Registry
from turnwire_server.tools.source import Unreachable, new_token

Job = Callable[[], Coroutine[Any, Any, Outcome]]


class CallPipeline:
    def __init__(self, attempt: Attempt, services: Services, registry: Registry) -> None:
        self._attempt = attempt
        self._services = services
        self._registry = registry
        self._hooks = ToolHooks(services.plugins, services.hosts, attempt.tenant, attempt.plan)
        self._rules = services.tool_rules(attempt.tenant)
        self._executions = Executions(attempt, services, self._hooks)
        self._executors: dict[tuple[str, int], str] = {}
        """By call id and count of dispatches, since each dispatch needs a search of its own."""
        self._previews: dict[str, str] = {}
        self.interrupt = self._executions.interrupt

    def in_flight(self, call: Call) -> bool:
        return bool(call.token) and call.handed_back is None and call.token not in self._executions.lost

    def resume(self, tx: Transaction, call: Call) -> Job | None:
        """Carry on with a dispatched call, unless it still waits for the approvals that it lay down for."""
        waits_for = self._executions.waiting.get(call.id)
        if waits_for and all(tx.run.approvals[each].decision is None for each in waits_for):
            return None
        return partial(self._executions.run, call, self._registry[call.tool_name], resumed=True)

    def skip(self, tx: Transaction, call: Call) -> None:
        """An abort or a steer came before the call could be sent, or sent again."""
        if call.started is None:
            tx.add(pb.Event(tool_started=self._registry.describe(call.request)))
        if call.token:
            close_unanswered_call(tx, call, pb.TOOL_STATUS_ABORTED, "it was cancelled after it had started")
        else:
            skip_call(tx, call)

    def advance(self, tx: Transaction, call: Call) -> Job | None:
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
        gated = GatedCall(call.started, tool, self._attempt.plan, self._rules, tx.state.skills)
        if denial := gated.judge(tx):
            _block(tx, call, denial)
            return None
        approval = next((each for each in tx.run.approvals.values() if each.request.call_id == call.id), None)
        if approval is not None and not _approved(tx, call, approval):
            return None
        if approval is None and not call.token and (reason := gated.reason_to_ask(tx.state)):
            return self._ask(tx, gated, reason)
        return self._dispatch(tx, call, gated, pinned=approval is not None or bool(tool.owner))

    async def _before_hook(self, started: pb.ToolStarted) -> Outcome:
        denial = None
        try:
            arguments = await self._hooks.before(
                call_message(self._attempt, started, self._registry[started.tool_name])
            )
            rewritten = self._registry.prepare(pb.ToolCall(tool_name=started.tool_name, arguments_json=arguments))
            # An intent that is derived from the arguments must tell an approver of the new ones.
            started.arguments_json = rewritten.arguments_json
            started.intent = rewritten.intent or started.intent
        except Block as block:
            denial = Denial("hook", str(block))
        except InvalidCall as problem:
            denial = Denial("hook", f"a hook gave arguments that are not valid. {problem}")

        def start(tx: Transaction, call: Call) -> None:
            tx.add(pb.Event(tool_started=started))
            if denial is not None:
                _block(tx, call, denial)

        return Outcome.of(started.call_id, start)

    def _ask(self, tx: Transaction, gated: GatedCall, reason: str) -> Job | None:
        call = gated.call
        definition = gated.tool.definition
        pending = (approval.request.tool_name for approval in tx.run.pending_approvals())
        # One approval grants such a tool, but any of its calls may be the one that repeats an unknown.
        shares_an_approval = definition.tier == pb.TIER_CONFIRM_ONCE and not tx.state.is_guarded(call.tool_name)
        if shares_an_approval and call.tool_name in pending:
            return None
        if definition.has_preview and call.call_id not in self._previews:
            return partial(self._fetch_preview, gated)
        tx.limit_checks.append(gated.limit_check(spend=False))
        approval = pb.Approval(approval_id=new_id("apr"), call_id=call.call_id, tool_name=call.tool_name, reason=reason)
        approval.arguments_json = call.arguments_json
        approval.intent = call.intent
        approval.tier = definition.tier
        approval.preview = self._previews.get(call.call_id, "")
        approval.expire_time.FromMilliseconds(int((tx.now + self._services.timeouts.approval) * 1000))
        request_approval(tx, approval)
        return None

    async def _fetch_preview(self, gated: GatedCall) -> Outcome:
        call = call_message(self._attempt, gated.call, gated.tool)
        self._previews[call.call_id] = await self._hooks.preview(gated.tool, call)
        return Outcome()

    def _dispatch(self, tx: Transaction, call: Call, gated: GatedCall, pinned: bool) -> Job:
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
        try:
            async with asyncio.timeout(seconds):
                found = await self._services.sources[tool.source].find_executor(self._attempt.tenant, tool, pinned)
        except (TimeoutError, Unreachable) as error:
            same = ", with the schema that this call was made for," if pinned else ""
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
    verdict = "was denied" if decision.verdict == pb.VERDICT_DENIED else "was not given in time"
    denial = Denial("approval", f"approval {verdict}" + (f": {decision.reason}" if decision.reason else ""))
    close_call(tx, call, pb.TOOL_STATUS_BLOCKED, blocked_text(denial))
    return False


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
