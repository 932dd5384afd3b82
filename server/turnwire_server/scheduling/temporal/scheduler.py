"""The scheduler of a fleet: one workflow for each run that waits or moves, and the table of runs as the outbox."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from datetime import timedelta

from cachetools import TTLCache
from grpc import StatusCode
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from turnwire import v1 as pb
from turnwire_server.live.journal import Journals
from turnwire_server.scheduling.attempts import Attempts, OfferResult
from turnwire_server.scheduling.temporal.activities import Activities
from turnwire_server.scheduling.temporal.connecting import RPC_TIMEOUT, connect, load_tls
from turnwire_server.scheduling.temporal.settings import TemporalSettings
from turnwire_server.scheduling.temporal.workflows import RunIds, RunWorkflow, ScheduleWorkflow
from turnwire_server.scheduling.triggers import Triggers
from turnwire_server.session import run_states
from turnwire_server.store import runs
from turnwire_server.store.runs import RunKey
from turnwire_server.util.errors import Refused, StoreUnavailable
from turnwire_server.util.fairness import FairSemaphore, Waiter
from turnwire_server.util.tasks import Tasks, every

WORKFLOW_TASK_TIMEOUT = timedelta(seconds=4)
"""How long a dead replica can hold up a workflow."""
SWEEP_SECONDS = 1
RESEND_SECONDS = 30
STOP_SECONDS = 3
HANDOVERS_AT_ONCE = 16
"""Ready runs that Temporal has been sent and has not offered. The rest wait here, in a fair queue."""
HANDOVER_SECONDS = 5
HANDOVER_POLL_SECONDS = 0.05
SLOTS = 1_000_000
"""`Attempts` is what limits runs. With few slots, parents could take them all and wait for their children for ever."""


def _unavailable(cause: object) -> Refused:
    return Refused(StatusCode.UNAVAILABLE, "SCHEDULER_UNAVAILABLE", f"Temporal is unavailable: {cause}")


class TemporalScheduler:
    """Has Temporal time waits, hand out takeovers and spread load. While Temporal is away, only those are delayed."""

    def __init__(self, settings: TemporalSettings, journals: Journals, attempts: Attempts, triggers: Triggers) -> None:
        self._settings = settings
        self._tls = load_tls(settings)
        self._attempts = attempts
        self._triggers = triggers
        self._database = journals.database
        self._clock = journals.clock
        self._lease = journals.log.lease_seconds
        self._tasks = Tasks()
        self._signals = Tasks()
        self._handovers = FairSemaphore(HANDOVERS_AT_ONCE)
        self._begun_here: Counter[str] = Counter()
        self._unsent: set[RunKey] = set()
        self._activities = Activities(journals, attempts, triggers, self._tasks)
        self._client: Client | None = None
        self._problem = "it has not been reached yet"
        self._resent: TTLCache[tuple[RunKey, float], bool] = TTLCache(math.inf, RESEND_SECONDS, self._clock.now)
        self._schedules_due_at = 0.0
        self._tried = asyncio.Event()

    async def start(self) -> None:
        self._working = asyncio.create_task(self._work())
        self._tasks.spawn(every(min(1, self._lease / 4), self._renew, Refused, RPCError))
        self._tasks.spawn(every(SWEEP_SECONDS, self._sweep, Refused, RPCError))
        await self._tried.wait()

    def wake(self, key: RunKey, state: pb.RunState.ValueType, asked_here: bool) -> None:
        # Where an offer leaves its run is that activity's result, and needs no signal.
        silent = (pb.RUN_STATE_SCHEDULED, pb.RUN_STATE_QUEUED, pb.RUN_STATE_RUNNING)
        news = state not in silent and key not in self._activities.offered
        if state == pb.RUN_STATE_READY and self._can_begin_here(key):
            self._begun_here[key.tenant] += 1
            attempt = self._activities.begin(key, take_over=False)
            self._signals.spawn(self._tell_afterwards(key, attempt, is_new=asked_here))
        elif state == pb.RUN_STATE_READY:
            self._signals.spawn(self._hand_over(key))
        elif news:
            self._signals.spawn(self._signal(key, start=state in run_states.LIVE))

    async def check(self) -> None:
        # Temporal closes each connection after five minutes, which can fail one call.
        with suppress(RPCError):
            await self._connected().service_client.check_health(timeout=RPC_TIMEOUT / 2)
            return
        try:
            await self._connected().service_client.check_health(timeout=RPC_TIMEOUT)
        except RPCError as error:
            raise _unavailable(error) from None

    async def stop(self) -> None:
        self._activities.turned_away.set()
        await self._signals.close(STOP_SECONDS)
        if self._client is not None:
            await asyncio.wait([self._working], timeout=STOP_SECONDS)
        self._working.cancel()
        await self._tasks.close()

    def _connected(self) -> Client:
        if self._client is None:
            raise _unavailable(self._problem)
        return self._client

    async def _work(self) -> None:
        """Take tasks until this replica drains. Once connected, the SDK waits out an outage by itself."""
        while not self._activities.turned_away.is_set():
            try:
                client = await connect(self._settings, self._tls)
                async with self._worker(client):
                    self._client = client
                    self._tried.set()
                    await self._activities.turned_away.wait()
            except Exception as error:
                self._client = None
                self._problem = str(error) or "it did not answer in time"
                self._tried.set()
                await asyncio.sleep(SWEEP_SECONDS)

    def _worker(self, client: Client) -> Worker:
        return Worker(
            client,
            task_queue=self._settings.task_queue,
            workflows=[RunWorkflow, ScheduleWorkflow],
            activities=[self._activities.offer, self._activities.keep_time],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_concurrent_activities=SLOTS,
            # Each open poll of a frozen replica swallows a task until that times out, so keep them few.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            max_heartbeat_throttle_interval=timedelta(seconds=self._lease / 4),
            # `Attempts.drain` is what ends attempts.
            graceful_shutdown_timeout=timedelta(days=1),
        )

    def _can_begin_here(self, key: RunKey) -> bool:
        """A run goes through Temporal, to any replica, once this one is full or has many of its tenant's runs."""
        begun = self._begun_here[key.tenant]
        if self._attempts.draining or key in self._activities.offered or begun >= self._settings.max_direct_runs:
            return False
        # A tenant with no run here gets the next free slot, sooner than it would behind a burst in Temporal.
        return self._attempts.has_room() or not begun

    async def _tell_afterwards(self, key: RunKey, attempt: Awaitable[OfferResult], is_new: bool) -> None:
        """Temporal hears of a run that began here only if it outlives that attempt, or from another replica's sweep."""
        try:
            ended = (await asyncio.shield(attempt)).ended
        except StoreUnavailable:
            ended = False
        finally:
            self._begun_here -= Counter([key.tenant])
        if self._attempts.draining:
            self._activities.turned_away.set()
        if not (ended and is_new):
            await self._signal(key, start=not ended)

    async def _hand_over(self, key: RunKey) -> None:
        """Send a ready run when a slot is free. It holds the slot until a replica has the run, or for a few seconds."""
        self._unsent.add(key)
        async with self._handovers.slot(Waiter(key.tenant)):
            self._unsent.discard(key)
            await self._signal(key, start=True)
            for _ in range(round(HANDOVER_SECONDS / HANDOVER_POLL_SECONDS)):
                await asyncio.sleep(HANDOVER_POLL_SECONDS)
                if self._attempts.draining or key in self._activities.offered:
                    return
                if (await runs.get(self._database, key.tenant, key.run_id)).state != pb.RUN_STATE_READY:
                    return

    async def _signal(self, key: RunKey, *, start: bool) -> None:
        try:
            if start:
                await self._connected().start_workflow(
                    RunWorkflow.run,
                    args=[RunIds(*key), self._lease],
                    id=key.run_id,
                    task_queue=self._settings.task_queue,
                    task_timeout=WORKFLOW_TASK_TIMEOUT,
                    start_signal="wake",
                    rpc_timeout=RPC_TIMEOUT,
                )
            else:
                await self._connected().get_workflow_handle(key.run_id).signal("wake", rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            raise _unavailable(error) from None

    async def _renew(self) -> None:
        if held := self._unsent | self._activities.offered.keys():
            await runs.renew(self._database, held, self._clock.now() + self._lease)

    async def _sweep(self) -> None:
        """Send again what is overdue. A healthy run never is, since its lease is renewed."""
        now = self._clock.now()
        for key, due_at in await runs.soonest(self._database, now - SWEEP_SECONDS):
            if (key, due_at) not in self._resent:
                await self._signal(key, start=True)
                self._resent[key, due_at] = True
        if now >= self._schedules_due_at and not self._attempts.draining:
            await self._start_schedules()
            self._schedules_due_at = now + RESEND_SECONDS

    async def _start_schedules(self) -> None:
        """Repeated, because during an upgrade an older replica may end a schedule that it does not know."""
        for name in self._triggers.schedules():
            await self._connected().start_workflow(
                ScheduleWorkflow.run,
                args=[name, 0.0],
                id=f"{self._settings.task_queue}/schedule/{name}",
                task_queue=self._settings.task_queue,
                task_timeout=WORKFLOW_TASK_TIMEOUT,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                rpc_timeout=RPC_TIMEOUT,
            )
