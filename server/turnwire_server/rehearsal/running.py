"""Chooses a rehearsal's runs, takes them one at a time, and sends the case of each."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress

from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.backtest.spare_time import Slots, SpareTimeReader
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import agents, validation
from turnwire_server.policy.agents import NamedAgent
from turnwire_server.policy.daily_quotas import DailyQuotaSpent
from turnwire_server.rehearsal import comparing
from turnwire_server.rehearsal.past import Spent, spending_since
from turnwire_server.rehearsal.recording import DELETED, Recording, recordings, unless_deleted
from turnwire_server.rehearsal.scratch import ScratchDatabase
from turnwire_server.rehearsal.scratch_server import RealServer, ScratchServer
from turnwire_server.rehearsal.spending import Meter
from turnwire_server.session.children import traits_of
from turnwire_server.session.content import clip
from turnwire_server.session.state import SessionState
from turnwire_server.store.migrations import migrate
from turnwire_server.store.reports.run_lists import list_runs
from turnwire_server.util.clock import utc_day
from turnwire_server.util.errors import Refused, StoreUnavailable, invalid, over_limit

MAX_RUNS = 10_000
MAX_FAILURES_IN_A_ROW = 3
REASON_BYTES = 2500

Send = Callable[[pb.RehearseResponse], Awaitable[None]]


class Rehearsals:
    """Runs one server's rehearsals, a few at once."""

    def __init__(self, real_server: RealServer, planner: Planner) -> None:
        self._real_server = real_server
        self._planner = planner
        self._slots = Slots("rehearsals")

    async def run(self, tenant: str, request: pb.RehearseRequest, send: Send) -> None:
        with self._slots.take(tenant):
            if not validation.label(request.agent, "agent"):
                raise invalid("agent", 'name the candidate, as in "support@8"')
            limit = validation.dollars(request.max_cost_usd, "max_cost_usd") if request.max_cost_usd else None
            candidate = await self._planner.agents_of(tenant).find(request.agent)
            agent = agents.resolve(pb.Agent(), candidate, self._planner.policies, tenant)
            if agent.model:  # Or else each start named its own.
                await self._planner.check_models(tenant, agent)
            meter = Meter(self._real_server.services, tenant, agent.name, limit)
            meter.check_prices(agent)
            await migrate(empty := ScratchDatabase())
            await _Rehearsal(self._real_server, empty, tenant, candidate, meter, send).run(request)


class _Rehearsal:
    """One rehearsal. It plays one case at a time, so it weighs on the server as one more run would."""

    def __init__(
        self,
        real_server: RealServer,
        empty: ScratchDatabase,
        tenant: str,
        candidate: NamedAgent,
        meter: Meter,
        send: Send,
    ) -> None:
        self._real_server = real_server
        self._database = real_server.services.database
        self._tenant = tenant
        self._candidate = candidate
        self._meter = meter
        self._send = send
        self._reader = SpareTimeReader(real_server.services.log, tenant)
        self._progress = pb.RehearsalProgress()
        self._empty = empty
        self._spent: Spent = {}
        self._failures = 0

    async def run(self, request: pb.RehearseRequest) -> None:
        chosen, earliest = await self._choose(request)
        await self._send_part(
            pb.RehearsalReport(agent=self._candidate.definition.name, agent_version=self._candidate.version)
        )
        rules = self._real_server.services.tool_rules(self._tenant)
        self._spent = await spending_since(self._reader, self._database, self._tenant, rules, utc_day(earliest))
        for session_id, run_ids in chosen.items():
            done_after = self._progress.runs_done + len(run_ids)
            with unless_deleted():
                await self._rehearse_session(session_id, run_ids)
            if self._meter.stopped_because:
                break
            self._progress.runs_done = done_after  # Its session may have been deleted meanwhile.
        await self._send_part(pb.RehearsalReport(stopped_because=self._meter.stopped_because))

    async def _choose(self, request: pb.RehearseRequest) -> tuple[dict[str, set[str]], float]:
        """The runs that the agent had a part in, by session and the newest first; and when the oldest was accepted."""
        name = self._candidate.definition.name
        own_runs = self._runs(request, pb.ListRunsRequest(name=name))
        parent_ids = {run.parent_run_id async for run in own_runs if run.source == pb.RUN_SOURCE_DELEGATION}
        chosen: dict[str, set[str]] = {}
        earliest = 0.0
        async for run in self._runs(request, pb.ListRunsRequest(rated=request.rated)):
            had_it = run.run_id in parent_ids or name in (run.name, *(each.to_agent for each in run.hand_offs))
            if had_it and _can_be_chosen(run):
                chosen.setdefault(run.session_id, set()).add(run.run_id)
                earliest = run.create_time.seconds
                self._progress.runs += 1
            if self._progress.runs > MAX_RUNS:
                raise over_limit(f"a rehearsal takes up to {MAX_RUNS:,} runs; choose a later time", "since_time")
        if not chosen:
            is_narrowed = request.rated or request.HasField("since_time")
            how = "fits the time and the rating that were given" if is_narrowed else "is stored"
            raise Refused(StatusCode.NOT_FOUND, "NO_RUNS", f"no ended run of the agent {name!r} {how}")
        return chosen, earliest

    async def _runs(self, request: pb.RehearseRequest, listing: pb.ListRunsRequest) -> AsyncIterator[pb.RunInfo]:
        listing.page_size = 200
        if request.HasField("since_time"):
            listing.since_time.CopyFrom(request.since_time)
        while True:
            page = await list_runs(self._database, self._tenant, listing)
            for run in page.runs:
                yield run
            listing.page_token = page.next_page_token
            if not listing.page_token:
                return
            await self._reader.give_way()

    async def _rehearse_session(self, session_id: str, run_ids: set[str]) -> None:
        self._meter.session_id = session_id
        async with aclosing(recordings(self._reader, session_id, run_ids, SessionState())) as stored:
            async for real in stored:
                with suppress(DailyQuotaSpent):
                    await self._meter.check(self._tenant, "")
                if self._meter.stopped_because or not real.run.info.HasField("receipt"):
                    return
                case = await comparing.case_of(real, self._database, self._tenant)
                server = ScratchServer(self._real_server, self._empty, self._tenant, self._candidate, real, self._meter)
                async with aclosing(server):
                    await self._rehearse(real, server, case)
                case.reason = clip(case.reason, REASON_BYTES)
                self._progress.runs_done += 1
                await self._send_part(pb.RehearsalReport(cases=[case]))
                self._reader.has_paused()

    async def _rehearse(self, real: Recording, server: ScratchServer, case: pb.RehearsalCase) -> None:
        """Fills in the other side of the case."""
        case.outcome, case.reason = pb.REHEARSAL_OUTCOME_INCOMPLETE, real.obstacle
        if real.obstacle:
            return
        usd_before = self._meter.usd
        try:
            rehearsed = await server.rehearse(self._spent)
            await self._meter.check_session()
        except Refused as refusal:
            if isinstance(refusal, StoreUnavailable) or refusal.reason == DELETED:
                raise
            case.reason = f"the candidate would refuse its start: {refusal}"
            return
        case.rehearsed.CopyFrom(await comparing.side_of(rehearsed, server.database, self._tenant))
        case.rehearsed.cost_usd = f"{usd:f}" if (usd := self._meter.usd - usd_before) else ""
        receipt = rehearsed.run.info.receipt
        has_failed = receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER
        case.reason = self._meter.stopped_because or rehearsed.obstacle or (receipt.error.message if has_failed else "")
        if server.replay.new_calls:
            case.outcome, case.reason = pb.REHEARSAL_OUTCOME_DIVERGED, comparing.divergence(*server.replay.new_calls[0])
        comparing.compare(case, real, rehearsed)
        self._failures = self._failures + 1 if has_failed else 0
        if self._failures == MAX_FAILURES_IN_A_ROW:
            self._meter.stopped_because = f"{self._failures} runs in a row failed: {clip(case.reason, REASON_BYTES)}"

    async def _send_part(self, part: pb.RehearsalReport) -> None:
        self._progress.cost_usd = f"{self._meter.usd:f}"
        await self._send(pb.RehearseResponse(progress=self._progress, report=part))


def _can_be_chosen(run: pb.RunInfo) -> bool:
    """One that ended before any worker had it has nothing to compare."""
    return run.kind == pb.RUN_KIND_AGENT and not traits_of(run).is_child and run.receipt.attempts > 0
