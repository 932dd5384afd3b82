"""The order of a step's calls: which run at once, and which in turn. Suspends the run when all that are left wait."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from turnwire import v1 as pb
from turnwire_server.calls.pipeline import CallPipeline, Fetched, Job
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.policy.rules import ToolRule, takes_turns
from turnwire_server.session.calls import ASKED, CHECKED, DEFERRED, DONE, SENT, Call
from turnwire_server.session.changes.waits import expire_unsent, suspend
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.tools.registry import Registry

Action = Callable[[], Awaitable[None]]
MAX_CALLS_AT_ONCE = 8
MAX_CHECKS_AT_ONCE = 16
MAX_RULE_SECONDS = 0.02
"""Arguments and rules are checked on the event loop, so other runs go on before a step's next calls are."""


class CallScheduler:
    """Decides which of a step's calls may start, and owns the tasks that carry them out."""

    def __init__(self, attempt: Attempt, services: Services, registry: Registry) -> None:
        self._registry = registry
        self._pipeline = CallPipeline(attempt, services, registry)
        self._attempt = attempt
        self._services = services
        self._tasks: dict[str, asyncio.Task[Fetched]] = {}
        self._fetched: dict[str, Fetched] = {}
        self._changed = asyncio.Event()

    async def __aenter__(self) -> None:
        self._attempt.journal.listeners.add(self._changed.set)

    async def __aexit__(self, *_: object) -> None:
        """Lets go of running calls without stopping them: the next attempt resumes them."""
        self._attempt.journal.listeners.discard(self._changed.set)
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def advance(self, tx: Transaction) -> Action | None:
        """Move each open call as far as it can go without waiting."""
        run = tx.run
        expire_unsent(tx)  # First, since a call may share the approval of one that comes after it.
        stopping = tx.state.stopping()
        jobs: dict[str, Job] = {}
        ahead: dict[str, int] = {}  # By source: the calls that come before this one, and are still open.
        is_behind_exclusive = False
        rules = self._services.tool_rules(self._attempt.tenant)
        checks = 0
        self._pipeline.rule_seconds = 0
        may_have_freed_one = False
        for call in run.open_calls():
            if checks == MAX_CHECKS_AT_ONCE or self._pipeline.rule_seconds > MAX_RULE_SECONDS:
                return partial(self._carry_out, jobs, tx.now)
            if stopping and call.phase not in (SENT, DEFERRED):
                checks += call.phase == ASKED
                self._pipeline.skip(tx, call)
                continue
            source, is_exclusive = self._needs_of(run, call, rules)
            has_turn = not ahead or not (is_exclusive or is_behind_exclusive or self._is_full(source, ahead, jobs))
            if (has_turn or call.phase not in (ASKED, CHECKED)) and self._is_idle(call):
                checks += call.phase == ASKED
                if job := self._pipeline.advance(tx, call, self._fetched.get(call.id)):
                    jobs[call.id] = job
                elif not _is_open(run, call.id):
                    may_have_freed_one |= bool(ahead) and call.is_write  # An earlier call may wait for its effect.
                    continue
            ahead[source] = ahead.get(source, 0) + 1
            is_behind_exclusive |= is_exclusive or call.id in self._pipeline.reading_log
        if may_have_freed_one and run.calls:
            return partial(self._carry_out, jobs, tx.now)
        if jobs or any(_is_open(run, call_id) for call_id in self._tasks):
            expiries = (wait.expires_at for wait in run.pending_waits())
            return partial(self._carry_out, jobs, min((at for at in expiries if at > tx.now), default=None))
        if ahead and not self._attempt.draining:
            suspend(tx)
        return None

    def _needs_of(self, run: Run, call: Call, rules: Sequence[ToolRule]) -> tuple[str, bool]:
        """The call's source, and whether it must run alone."""
        agent = self._attempt.plan.agent
        if (tool := self._registry.get(call.tool_name)) is None:
            return "", agent.sequential_tools or self._pipeline.stand_in_for(run, call) is not None
        is_ordered_write = agent.ordered_writes and tool.definition.tier != pb.TIER_READ_ONLY
        is_exclusive = agent.sequential_tools or tool.definition.exclusive or is_ordered_write
        return tool.source, is_exclusive or (bool(rules) and len(run.calls) > 1 and takes_turns(rules, run, tool))

    def _is_full(self, source: str, ahead: Mapping[str, int], jobs: Mapping[str, Job]) -> bool:
        if source and ahead.get(source, 0) >= self._services.sources[source].max_open_calls:
            return True
        return len(self._tasks) + len(jobs) >= MAX_CALLS_AT_ONCE

    def _is_idle(self, call: Call) -> bool:
        return call.id not in self._tasks and not self._attempt.draining

    async def _carry_out(self, jobs: Mapping[str, Job], next_expiry: float | None) -> None:
        """Start what was decided, and return when there is something new to decide on."""
        run = self._attempt.run
        for call_id, job in jobs.items():
            self._tasks[call_id] = task = asyncio.create_task(job())
            task.add_done_callback(lambda _: self._changed.set())
        for call_id, task in self._tasks.items():
            if not _is_open(run, call_id):
                task.cancel()
        patient = run.plan.agent.interrupt_mode == pb.INTERRUPT_MODE_WAIT
        if run.must_end or (not patient and self._attempt.state.steered()):
            self._pipeline.interrupt()
        await self._services.clock.wait(self._changed, next_expiry)
        self._changed.clear()
        for call_id in [call_id for call_id, task in self._tasks.items() if task.done()]:
            self._fetched.pop(call_id, None)
            if not (task := self._tasks.pop(call_id)).cancelled() and (fetched := task.result()):
                self._fetched[call_id] = fetched


def _is_open(run: Run, call_id: str) -> bool:
    return call_id in run.calls and run.calls[call_id].phase != DONE
