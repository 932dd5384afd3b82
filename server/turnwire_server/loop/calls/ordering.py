"""The order of a step's calls: which run at once, and which in turn. Suspends the run when all that are left wait."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from turnwire import v1 as pb
from turnwire_server.loop.calls.execution import Job, Outcome
from turnwire_server.loop.calls.pipeline import CallPipeline
from turnwire_server.loop.services import Services
from turnwire_server.session.approvals import expire_approvals
from turnwire_server.session.state import Call
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.attempt import Attempt
from turnwire_server.tools.registry import Registry
from turnwire_server.tools.source import DELEGATE

Action = Callable[[], Awaitable[None]]
MAX_CALLS_AT_ONCE = 8
MAX_CHILDREN_AT_ONCE = 3


class CallScheduler:
    """Decides which of a step's calls may start, and owns the tasks that carry them out."""

    def __init__(self, attempt: Attempt, services: Services, registry: Registry) -> None:
        self._registry = registry
        self._pipeline = CallPipeline(attempt, services, registry)
        self._attempt = attempt
        self._clock = services.clock
        self._tasks: dict[str, asyncio.Task[Outcome]] = {}
        self._changed = asyncio.Event()

    async def __aenter__(self) -> None:
        self._attempt.journal.listeners.add(self._changed.set)

    async def __aexit__(self, *_: object) -> None:
        """Lets go of running calls without stopping them: the next attempt resumes them."""
        self._attempt.journal.listeners.discard(self._changed.set)
        for task in self._tasks.values():
            task.cancel()
        for outcome in await asyncio.gather(*self._tasks.values(), return_exceptions=True):
            if isinstance(outcome, Outcome) and outcome.change:
                self._attempt.stage(outcome.change, outcome.on_stored)

    def advance(self, tx: Transaction) -> Action | None:
        """Move each open call as far as it can go without waiting."""
        run = tx.run
        expire_approvals(tx)
        stopping = tx.state.stopping()
        jobs: dict[str, Job] = {}
        ahead: list[Call] = []
        for call in run.open_calls():
            job = None
            idle = call.id not in self._tasks and not self._attempt.draining
            if self._pipeline.in_flight(tx, call):
                job = self._pipeline.resume(tx, call) if idle else None
            elif stopping:
                self._pipeline.skip(tx, call)
            elif idle and self._has_turn(call, ahead, jobs):
                job = self._pipeline.advance(tx, call)
            if job:
                jobs[call.id] = job
            if call.result is None:
                ahead.append(call)
        if jobs or any(call.id in self._tasks for call in ahead):
            next_expiry = min((at for at in run.expiries().values() if at > tx.now), default=None)
            return partial(self._carry_out, jobs, next_expiry)
        if ahead and not self._attempt.draining:
            _suspend(tx)
        return None

    def _has_turn(self, call: Call, ahead: list[Call], jobs: Mapping[str, Job]) -> bool:
        """Whether a call may begin while those `ahead` of it in the step are still open."""
        if not ahead:
            return True
        if self._attempt.plan.agent.sequential_tools or any(map(self._is_exclusive, (call, *ahead))):
            return False
        if self._delegates(call) and sum(map(self._delegates, ahead)) >= MAX_CHILDREN_AT_ONCE:
            return False
        return len(self._tasks) + len(jobs) < MAX_CALLS_AT_ONCE

    def _is_exclusive(self, call: Call) -> bool:
        tool = self._registry.get(call.tool_name)
        if tool is None:
            return False
        is_ordered_write = self._attempt.plan.agent.ordered_writes and tool.definition.tier != pb.TIER_READ_ONLY
        return tool.definition.exclusive or is_ordered_write

    def _delegates(self, call: Call) -> bool:
        tool = self._registry.get(call.tool_name)
        return tool is not None and tool.source == DELEGATE

    async def _carry_out(self, jobs: Mapping[str, Job], next_expiry: float | None) -> None:
        """Start what was decided, and return when there is something new to decide on."""
        run = self._attempt.run
        for call_id, job in jobs.items():
            self._tasks[call_id] = task = asyncio.create_task(job())
            task.add_done_callback(lambda _: self._changed.set())
        for call_id, task in self._tasks.items():
            if call_id not in run.calls or run.calls[call_id].result is not None:
                task.cancel()
        patient = run.plan.agent.interrupt_mode == pb.INTERRUPT_MODE_WAIT
        if run.abort is not None or (not patient and self._attempt.state.steered()):
            self._pipeline.interrupt()
        await self._clock.wait(self._changed, next_expiry)
        self._changed.clear()
        for call_id in [call_id for call_id, task in self._tasks.items() if task.done()]:
            task = self._tasks.pop(call_id)
            if not task.cancelled() and (outcome := task.result()).change:
                self._attempt.stage(outcome.change, outcome.on_stored)


def _suspend(tx: Transaction) -> None:
    waits = pb.RunSuspended(
        approval_ids=[approval.request.approval_id for approval in tx.run.pending_approvals()],
        call_ids=[wait.info.call_id for wait in tx.run.pending_waits()],
    )
    tx.add(pb.Event(run_suspended=waits) if waits.approval_ids else pb.Event(run_waiting=waits))
