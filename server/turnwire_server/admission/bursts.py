"""Notices a tenant's burst of starts, and holds it back until gRPC has handed over the calls behind it."""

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
MAX_HOLD_SECONDS = 3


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
        if tenant in self._holds:
            await self.wait_while_held(tenant)
            return
        if (now := asyncio.get_running_loop().time()) > self._counting_since + BURST_SECONDS:
            self._starts.clear()
            self._counting_since = now
        self._starts[tenant] += 1
        if self._starts[tenant] >= BURST_STARTS and self._starts[tenant] % STARTS_BETWEEN_SAMPLES == 0:
            await self._hold_until_lull(tenant)

    async def wait_while_held(self, tenant: str) -> None:
        if hold := self._holds.get(tenant):
            await hold.wait()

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
