"""The one path of a call, whoever made it: validate, before-hook, gates, approval, dispatch.

Each stage either decides at once, in the transaction, or returns a job that must wait for something outside.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from turnwire import v1 as pb
from turnwire_server.ids import new_id
from turnwire_server.loop.calls.execution import Executions, Outcome, for_hosts
from turnwire_server.loop.services import Services
from turnwire_server.plugins import Block
from turnwire_server.session.changes import ask, close_call, give_up, pass_over
from turnwire_server.session.record_pb2 import BoundTool, Record
from turnwire_server.session.state import Call, Question
from turnwire_server.session.transaction import Denial, Transaction
from turnwire_server.store.attempt import Attempt
from turnwire_server.tools.gates import Passage, blocked_text
from turnwire_server.tools.hooks import ToolHooks
from turnwire_server.tools.registry import InvalidCall, Registry
from turnwire_server.tools.source import Unreachable, new_token

Job = Callable[[], Coroutine[Any, Any, Outcome]]


class CallPath:
    def __init__(self, attempt: Attempt, services: Services) -> None:
        self._attempt, self._services = attempt, services
        self.registry = Registry(attempt.plan)
        self._hooks = ToolHooks(services.plugins, services.hosts, attempt.tenant, attempt.plan)
        self._rules = services.tool_rules(attempt.tenant)
        self._executions = Executions(attempt, services, self._hooks)
        self._executors: dict[str, str] = {}
        self._previews: dict[str, str] = {}
        self.interrupt = self._executions.interrupt

    def in_flight(self, call: Call) -> bool:
        return bool(call.token) and call.token not in self._executions.lost

    def resume(self, tx: Transaction, call: Call) -> Job | None:
        """Carry on with a dispatched call, unless it still waits for the approvals that it lay down for."""
        waits_for = self._executions.dormant.get(call.id)
        if waits_for and all(tx.run.questions[each].decision is None for each in waits_for):
            return None
        return partial(self._executions.run, call, self.registry[call.tool_name], resumed=True)

    def skip(self, tx: Transaction, call: Call) -> None:
        """An abort or a steer came before the call could be sent, or sent again."""
        if call.started is None:
            tx.add(pb.Event(tool_started=self.registry.describe(call.request)))
        if call.token:
            give_up(tx, call, pb.TOOL_STATUS_ABORTED, "it was cancelled after it had started")
        else:
            pass_over(tx, call)

    def advance(self, tx: Transaction, call: Call) -> Job | None:
        if call.started is None:
            try:
                started = self.registry.prepare(call.request)
            except InvalidCall as problem:
                tx.add(pb.Event(tool_started=self.registry.describe(call.request)))
                close_call(tx, call, pb.TOOL_STATUS_ERROR, str(problem), invalid=True)
                return None
            if self._hooks.has_before:
                return partial(self._before_hook, started)
            tx.add(pb.Event(tool_started=started))
        assert call.started is not None
        tool = self.registry[call.tool_name]
        passage = Passage(call.started, tool, self._attempt.plan, self._rules, tx.state.skills)
        if denial := passage.judge(tx):
            _block(tx, call, denial)
            return None
        question = next((each for each in tx.run.questions.values() if each.approval.call_id == call.id), None)
        if question is not None and not _approved(tx, call, question):
            return None
        if question is None and not call.token and (reason := passage.reason_to_ask(tx.state)):
            return self._ask(tx, passage, reason)
        return self._dispatch(tx, call, passage, pinned=question is not None or bool(tool.owner))

    async def _before_hook(self, started: pb.ToolStarted) -> Outcome:
        denial = None
        try:
            arguments = await self._hooks.before(for_hosts(self._attempt, started, self.registry[started.tool_name]))
            rewritten = self.registry.prepare(pb.ToolCall(tool_name=started.tool_name, arguments_json=arguments))
            # An intent that is derived from the arguments must tell an approver of the new ones.
            started.arguments_json, started.intent = rewritten.arguments_json, rewritten.intent or started.intent
        except Block as block:
            denial = Denial("hook", str(block))
        except InvalidCall as problem:
            denial = Denial("hook", f"a hook gave arguments that are not valid. {problem}")

        def start(tx: Transaction, call: Call) -> None:
            tx.add(pb.Event(tool_started=started))
            if denial is not None:
                _block(tx, call, denial)

        return Outcome.of(started.call_id, start)

    def _ask(self, tx: Transaction, passage: Passage, reason: str) -> Job | None:
        call, definition = passage.call, passage.tool.definition
        pending = (question.approval.tool_name for question in tx.run.pending_questions())
        # One approval grants such a tool, but any of its calls may be the one that repeats an unknown.
        shares_a_question = definition.tier == pb.TIER_CONFIRM_ONCE and not tx.state.is_guarded(call.tool_name)
        if shares_a_question and call.tool_name in pending:
            return None
        if definition.has_preview and call.call_id not in self._previews:
            return partial(self._fetch_preview, passage)
        tx.clearances.append(passage.clearance(spend=False))
        approval = pb.Approval(approval_id=new_id("apr"), call_id=call.call_id, tool_name=call.tool_name, reason=reason)
        approval.arguments_json, approval.intent, approval.tier = call.arguments_json, call.intent, definition.tier
        approval.preview = self._previews.get(call.call_id, "")
        approval.expire_time.FromMilliseconds(int((tx.now + self._services.timeouts.approval) * 1000))
        ask(tx, approval)
        return None

    async def _fetch_preview(self, passage: Passage) -> Outcome:
        call = for_hosts(self._attempt, passage.call, passage.tool)
        self._previews[call.call_id] = await self._hooks.preview(passage.tool, call)
        return Outcome()

    def _dispatch(self, tx: Transaction, call: Call, passage: Passage, pinned: bool) -> Job:
        tool, source = passage.tool, self._services.sources[passage.tool.source]
        executor = source.executor(self._attempt.tenant, tool, pinned) or self._executors.get(call.token or call.id)
        if executor is None:
            return partial(self._find_executor, call, tool, pinned)
        clearance = passage.clearance(spend=True)
        tx.clearances.append(clearance._replace(debits=()) if call.token else clearance)
        tx.audit("allowed", "gate:tier", passage.call)
        dispatched = pb.ToolDispatched(call_id=call.id, delivery=call.deliveries + 1)
        tx.add(
            pb.Event(tool_dispatched=dispatched), Record(token=new_token(self._attempt.session_id), executor=executor)
        )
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
        self._executors[call.token or call.id] = found
        return Outcome()


def _approved(tx: Transaction, call: Call, question: Question) -> bool:
    """Closes the call if the answer was no."""
    if (decision := question.decision) is None:
        return False
    if decision.verdict == pb.VERDICT_APPROVED:
        return True
    verdict = "was denied" if decision.verdict == pb.VERDICT_DENIED else "was not given in time"
    denial = Denial("approval", f"approval {verdict}" + (f": {decision.reason}" if decision.reason else ""))
    close_call(tx, call, pb.TOOL_STATUS_BLOCKED, blocked_text(denial))
    return False


def _unsent(why: str, tx: Transaction, call: Call) -> None:
    if call.token:
        give_up(tx, call, pb.TOOL_STATUS_ERROR, why)
    else:
        close_call(tx, call, pb.TOOL_STATUS_ERROR, f"Not run: {why}.", unreachable=True)


def _block(tx: Transaction, call: Call, denial: Denial) -> None:
    tx.audit("blocked", f"gate:{denial.gate}", call.started, denial.reason)
    if call.token:
        give_up(tx, call, pb.TOOL_STATUS_ERROR, f"it was lost, and not sent again, since {denial.reason}")
    else:
        close_call(tx, call, pb.TOOL_STATUS_BLOCKED, blocked_text(denial))
