"""Lets starts in by turns, so that one tenant's burst holds up no other, and refuses those past the backlog."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from grpc import StatusCode

from turnwire_server.errors import Refused
from turnwire_server.fairness import FairSemaphore, Waiter
from turnwire_server.store import runs
from turnwire_server.store.databases.base import Database

STARTS_AT_ONCE = 16
TURN_SECONDS = 0.25
"""A start that takes longer is waiting for something, such as an MCP server, and no longer keeps others out."""
RETRY_SECONDS = 1
BURST_STARTS = 64
BURST_SECONDS = 0.5
"""A tenant that makes that many starts in this time may have many more on the way."""
SAMPLE_SECONDS = 0.005
SAMPLE_PASSES = 40
"""A sample lasts for both, so that starts which wait to be handed over show up in it, on an idle loop or a busy one."""
STARTS_IN_A_BUSY_SAMPLE = 3
MAX_HOLD_SECONDS = 1


class Bursts:
    """Holds a tenant's starts back for as long as more of them are pouring in.

    gRPC hands over calls in their order of arrival, one for each pass of the event loop. If a burst's first runs made
    those passes long, another tenant's call would wait behind the whole burst before it could even ask for its turn.
    """

    def __init__(self) -> None:
        self._starts: Counter[str] = Counter()
        """By tenant, since `_counting_since`."""
        self._counting_since = 0.0
        self._holds: dict[str, asyncio.Event] = {}
        self._arrivals = 0

    async def wait_for_lull(self, tenant: str) -> None:
        self._arrivals += 1
        if hold := self._holds.get(tenant):
            await hold.wait()
            return
        if (now := asyncio.get_running_loop().time()) > self._counting_since + BURST_SECONDS:
            self._starts.clear()
            self._counting_since = now
        self._starts[tenant] += 1
        if self._starts[tenant] % BURST_STARTS == 0:
            await self._hold_until_lull(tenant)

    async def _hold_until_lull(self, tenant: str) -> None:
        self._holds[tenant] = asyncio.Event()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(MAX_HOLD_SECONDS):
                    while await self._sample_arrivals() >= STARTS_IN_A_BUSY_SAMPLE:
                        pass
        finally:
            self._holds.pop(tenant).set()

    async def _sample_arrivals(self) -> int:
        before = self._arrivals
        for _ in range(SAMPLE_PASSES):
            await asyncio.sleep(0)
        await asyncio.sleep(SAMPLE_SECONDS)
        return self._arrivals - before


class Backlog:
    """Each tenant's starts that wait to be admitted, and its runs that wait for a worker."""

    def __init__(self, database: Database, limit: int) -> None:
        self._database = database
        self._limit = limit
        self._turns = FairSemaphore(STARTS_AT_ONCE)
        self._bursts = Bursts()
        self._arrived: Counter[str] = Counter()
        self._being_admitted: Counter[str] = Counter()

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        """Waits for the tenant's turn to admit a run, or refuses if its backlog is full."""
        with _counted(self._arrived, tenant) as arrived_before:
            self._check(arrived_before)
            await self._bursts.wait_for_lull(tenant)
            async with self._turns.hold(Waiter(tenant), TURN_SECONDS):
                with _counted(self._being_admitted, tenant) as admitted_before:
                    self._check(admitted_before + await runs.count_ready(self._database, tenant))
                    yield

    def _check(self, waiting: int) -> None:
        if waiting >= self._limit:
            message = f"the tenant already has {self._limit} runs waiting to begin; try again in {RETRY_SECONDS} s"
            raise Refused(StatusCode.RESOURCE_EXHAUSTED, "BACKLOG_FULL", message, retry_after=RETRY_SECONDS)


@contextmanager
def _counted(counts: Counter[str], tenant: str) -> Iterator[int]:
    """Counts one more for as long as it is open, and gives the count before it."""
    counts[tenant] += 1
    try:
        yield counts[tenant] - 1
    finally:
        counts[tenant] -= 1
        if not counts[tenant]:
            del counts[tenant]
