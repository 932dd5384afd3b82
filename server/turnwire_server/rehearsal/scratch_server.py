"""Rehearses one run: a small server of its own, whose parts are the real ones but for those that reach outside."""

import asyncio
from collections import defaultdict
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial

from turnwire import v1 as pb
from turnwire_server.calls.evidence_cache import EvidenceCache
from turnwire_server.calls.services import Services
from turnwire_server.live.journal import Journals
from turnwire_server.planning.replanning import for_hand_off
from turnwire_server.planning.tools import ToolBinder
from turnwire_server.planning.workflows import for_child
from turnwire_server.plugins import HOOKS
from turnwire_server.policy.agents import NamedAgent
from turnwire_server.rehearsal.past import PastLog, Spent
from turnwire_server.rehearsal.planning import NoAccounts, NoHosts, RehearsalPlanner
from turnwire_server.rehearsal.recording import Recording, recordings
from turnwire_server.rehearsal.replay import RehearsalWorker, Replay
from turnwire_server.rehearsal.scratch import ScratchDatabase
from turnwire_server.rehearsal.spending import Meter
from turnwire_server.runs.hand_offs import HandOffs
from turnwire_server.runs.request_builder import REQUEST_HOOKS
from turnwire_server.runs.sub_agents import SubAgents
from turnwire_server.scheduling.attempts import Attempts
from turnwire_server.scheduling.local import LocalScheduler
from turnwire_server.scheduling.retries import Retries
from turnwire_server.session import run_states
from turnwire_server.session.bound_tools import DELEGATE, HAND_OFF
from turnwire_server.session.changes.runs import NewRun, open_run
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import sessions
from turnwire_server.store.hold import Hold
from turnwire_server.store.log import SessionRef
from turnwire_server.store.memories import Memories
from turnwire_server.store.passages import Conversations
from turnwire_server.store.runs import RunKey
from turnwire_server.telemetry import Telemetry
from turnwire_server.tools.builtins import BuiltinSource
from turnwire_server.tools.mcp.source import McpSource
from turnwire_server.tools.source import Source
from turnwire_server.util.clock import Clock
from turnwire_server.util.tasks import Tasks

MAX_DELIVERIES = 3
MAX_CAPACITY_SECONDS = 60
"""Someone is waiting for the report, so a failing model is given up sooner than in a run."""


@dataclass(frozen=True)
class RealServer:
    """What a rehearsal takes from the real server."""

    services: Services
    mcp: McpSource
    retries: Retries
    writes: Tasks


class _PastClock(Clock):
    """Runs on from an earlier time, which is what rules, keys' windows and daily limits then go by."""

    def __init__(self, clock: Clock, start: float) -> None:
        self._clock = clock
        self._lag = clock.now() - start

    def now(self) -> float:
        return self._clock.now() - self._lag

    async def wait(self, event: asyncio.Event, until: float | None) -> None:
        await self._clock.wait(event, None if until is None else until + self._lag)


class ScratchServer:
    """The server for one case. Its workers can reach no tool, and only its meter writes to the real store."""

    def __init__(
        self,
        real_server: RealServer,
        empty: ScratchDatabase,
        tenant: str,
        candidate: NamedAgent,
        real: Recording,
        meter: Meter,
    ) -> None:
        live = real_server.services
        self.database = scratch = ScratchDatabase(empty)
        self._real_server, self._real, self._meter = real_server, real, meter
        self._key = SessionRef(tenant, real.run.info.session_id)
        self._changed = asyncio.Event()
        self._session_ids = {self._key.session_id}
        self._tasks = Tasks()
        self._log = PastLog(scratch, live.log, self._key, real)
        clock = _PastClock(live.clock, real.as_started.started_at)
        self._journals = journals = Journals(self._log, clock, self._tasks)
        hosts, memories = NoHosts(live.hosts, real), Memories(scratch)
        evidence = EvidenceCache(journals, live.tool_rules)
        builtins = BuiltinSource(memories, journals, live.plugins, live.sandboxes)
        self.replay = replay = Replay(real, builtins, self._changed)
        binder = ToolBinder(hosts, NoAccounts(real_server.mcp, real))
        self._planner = planner = RehearsalPlanner(live, binder, candidate, real, meter)
        sources: dict[str, Source] = defaultdict(lambda: replay)
        sources[DELEGATE] = SubAgents(journals, partial(for_child, planner))
        sources[HAND_OFF] = HandOffs(partial(for_hand_off, planner))
        plugins = copy(live.plugins)
        plugins.hooks = {name: live.plugins.hooks[name] if name in REQUEST_HOOKS else [] for name in HOOKS}
        plugins.hooks["after_tool"] = [replay.after_tool]
        # Each is named, so that a part that is added to them does not come along unseen.
        services = Services(
            models=live.models,
            sources=sources,
            hosts=hosts,
            plugins=plugins,
            feeds=journals.feeds,
            memories=memories,
            telemetry=Telemetry(),
            clock=clock,
            timeouts=live.timeouts,
            compaction=live.compaction,
            policies=live.policies,
            kill_switches=_stop_provider_tools,
            daily_quotas=meter,
            evidence=evidence,
            log=self._log,
            database=scratch,
            hold=Hold(scratch),
            file_readers=live.file_readers,
            sandboxes=live.sandboxes,
            plan_with_tools=planner.with_tools_of,
        )
        retries = real_server.retries.model_copy(
            update={
                "deliveries": min(real_server.retries.deliveries, MAX_DELIVERIES),
                "max_capacity_seconds": min(real_server.retries.max_capacity_seconds, MAX_CAPACITY_SECONDS),
            }
        )
        workers = {pb.RUN_KIND_AGENT: partial(RehearsalWorker, replay)}
        self._attempts = Attempts(journals, services, workers, retries, 1, services.hold)
        self._scheduler = LocalScheduler(journals, self._attempts, own_runs_only=True)
        journals.observers[:] = [evidence, meter.committed, self._committed]

    async def rehearse(self, spent: Spent) -> Recording:
        """Runs the candidate until it ends or diverges. Refuses if it would have refused the real run's start."""
        plan = await self._planner.for_start(self._key.tenant)
        self.replay.allow_time(plan.agent.budget)
        await self._log.fill(spent)
        info = self._real.as_started.info
        journal = self._journals.create(self._key)
        journal.state = before = replace(self._real.before.copy(), queue=[], scheduled={})

        def start(tx: Transaction) -> str:
            new = NewRun(pb.RUN_KIND_AGENT, plan, info.principal, info.metadata, info.source)
            run_id = open_run(tx, pb.Session(session_id=info.session_id), new)
            tx.new_session = None  # Its row has been copied, even if this run was its first.
            tx.state.user_spoke_at = self._real.user_spoke_at  # It may have waited in the queue.
            return run_id

        await self._scheduler.start()
        run_id = await journal.update(start)
        while (run := journal.state.run) and not self.replay.new_calls:
            if run.info.state in run_states.SUSPENDED:
                await journal.update(self.replay.decide_approvals)
            await self._changed.wait()
            self._changed.clear()
        await asyncio.shield(self._halting)
        reader = Conversations(self._log, self._key.tenant)
        [rehearsed] = [each async for each in recordings(reader, info.session_id, [run_id], before)]
        return rehearsed

    def _committed(self, key: SessionRef, tx: Transaction) -> None:
        """A memory review is not given a worker."""
        self._session_ids.add(key.session_id)
        for run in tx.changed_runs.values():
            if run.info.kind == pb.RUN_KIND_AGENT:
                self._scheduler.wake(RunKey(*key, run.id), run.info.state, asked_here=True)
                self._changed.set()

    async def aclose(self) -> None:
        """It goes on if its caller is cancelled, so that no model call outlasts the stream or goes uncounted."""

        async def close() -> None:
            try:
                await self._halting
            finally:
                await self.database.close()
                # These cycles would keep the recording until the next full collection, which may be many cases away.
                self._journals.observers.clear()
                for session_id in self._session_ids:
                    self._journals.note_new_sequence(session_id, sessions.DELETED)

        await self._real_server.writes.shielded(close())

    @cached_property
    def _halting(self) -> asyncio.Task[None]:
        return self._real_server.writes.spawn(self._halt())

    async def _halt(self) -> None:
        """A drain cuts off a request in flight, and logs what it is thought to have cost."""
        try:
            await self._attempts.drain(0)
        finally:
            await self._scheduler.stop()
            await self._tasks.close()
            await self._meter.save()


async def _stop_provider_tools(tenant: str) -> list[pb.KillSwitch]:
    """Only those are judged by this list. The switches for all other tools are the scratch store's, which has none."""
    return [pb.KillSwitch(tool_pattern="*")]
