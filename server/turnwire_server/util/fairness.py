"""Waiting in turn: tenants alternate, and within a tenant the oldest goes first."""

import asyncio
import heapq
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple


class Waiter(NamedTuple):
    """Who waits, and since when. Equal times are served in the order of arrival."""

    tenant: str
    since: float = 0


class FairQueue:
    """A queue of waiters. Whoever owns it decides when the next may go."""

    def __init__(self) -> None:
        self._by_tenant: dict[str, list[tuple[float, int, asyncio.Future[None]]]] = {}
        """A heap for each tenant that waits. The first tenant is the next to be served."""
        self._arrivals = count()

    def __len__(self) -> int:
        return sum(map(len, self._by_tenant.values()))

    def join(self, waiter: Waiter) -> asyncio.Future[None]:
        """A future that is done when it is this waiter's turn. Cancel it to leave."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._by_tenant.setdefault(waiter.tenant, []), (waiter.since, next(self._arrivals), turn))
        return turn

    def release_next(self) -> bool:
        """Let one waiter go. False if there is none."""
        while self._by_tenant:
            tenant = next(iter(self._by_tenant))
            waiting = self._by_tenant.pop(tenant)
            *_, turn = heapq.heappop(waiting)
            if waiting:
                self._by_tenant[tenant] = waiting
            if not turn.cancelled():
                turn.set_result(None)
                return True
        return False

    def release_all(self) -> None:
        while self.release_next():
            pass


class FairSemaphore:
    """A semaphore whose waiters are served in the order of a `FairQueue`."""

    def __init__(self, limit: float) -> None:
        self._free = limit
        self._queue = FairQueue()

    async def acquire(self, waiter: Waiter) -> None:
        if self._free > 0:
            self._free -= 1
            return
        turn = self._queue.join(waiter)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        if not self._queue.release_next():
            self._free += 1

    def lift_limit(self) -> None:
        """Let everyone through, from now on."""
        self._free = float("inf")
        self._queue.release_all()

    @asynccontextmanager
    async def slot(self, waiter: Waiter, at_most: float | None = None) -> AsyncIterator[None]:
        """After `at_most` seconds the next waiter is let in, though this holder goes on."""
        await self.acquire(waiter)
        held = True

        def release_once() -> None:
            nonlocal held
            if held:
                held = False
                self.release()

        timer = None if at_most is None else asyncio.get_running_loop().call_later(at_most, release_once)
        try:
            yield
        finally:
            if timer is not None:
                timer.cancel()
            release_once()
