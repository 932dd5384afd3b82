"""Notices a tenant's burst of starts, and keeps it back until gRPC has handed over the calls behind it."""

import asyncio
from collections import Counter
from contextlib import suppress

BURST_STARTS = 64
BURST_SECONDS = 5
"""A tenant that makes that many starts in this time may have many more on the way."""
STARTS_BETWEEN_SAMPLES = 8
"""A burst can pause and go on. Once its runs keep the loop busy its starts seem to come slowly, so sampling goes on."""
SAMPLE_SECONDS = 0.005
SAMPLE_PASSES = 40
"""A sample lasts for both, so that starts which wait to be handed over show up in it, on an idle loop or a busy one."""
STARTS_IN_A_BUSY_SAMPLE = 3
MAX_BURST_SECONDS = 3


class Bursts:
    """Keeps a tenant's starts back for as long as more of them are pouring in.

    gRPC hands over calls in their order of arrival, one for each pass of the event loop. If a burst's first runs made
    those passes long, another tenant's call would wait behind the whole burst before it could even ask for its turn.
    """

    def __init__(self) -> None:
        self._starts: Counter[str] = Counter()
        """By tenant, since `_counting_since`."""
        self._counting_since = 0.0
        self._bursts: dict[str, asyncio.Event] = {}

    async def arrive(self, tenant: str) -> None:
        """Counts a start, and returns once its tenant's burst, if it has one, is over."""
        now = asyncio.get_running_loop().time()
        if now > self._counting_since + BURST_SECONDS and not self._bursts:
            self._starts.clear()
            self._counting_since = now
        self._starts[tenant] += 1
        is_due = self._starts[tenant] >= BURST_STARTS and self._starts[tenant] % STARTS_BETWEEN_SAMPLES == 0
        if is_due and tenant not in self._bursts:
            self._bursts[tenant] = asyncio.Event()
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._until_quiet(tenant), MAX_BURST_SECONDS)
            finally:
                self._bursts.pop(tenant).set()
        await self.wait(tenant)

    async def wait(self, tenant: str) -> None:
        if burst := self._bursts.get(tenant):
            await burst.wait()

    async def _until_quiet(self, tenant: str) -> None:
        before = 0
        while self._starts[tenant] - before >= STARTS_IN_A_BUSY_SAMPLE:
            before = self._starts[tenant]
            for _ in range(SAMPLE_PASSES):
                await asyncio.sleep(0)
            await asyncio.sleep(SAMPLE_SECONDS)
