"""Waiting in turn: tenants alternate, and within a tenant the oldest goes first."""

import asyncio
import heapq
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

Key = TypeVar("Key")


class Waiter(NamedTuple):
    """Who waits, and since when. Equal times are served in the order of arrival."""

    tenant: str
    since: float = 0


class FairQueue:
    """A queue of waiters. Whoever owns it decides when the next may go."""

    def __init__(self) -> None:
        self._by_tenant: dict[str, list[tuple[float, int, int, asyncio.Future[None]]]] = {}
        """A heap for each tenant that waits. The first tenant is the next to be served."""
        self._arrivals = count()

    def __len__(self) -> int:
        return sum(map(len, self._by_tenant.values()))

    def __bool__(self) -> bool:
        return bool(self._by_tenant)

    def join(self, waiter: Waiter, amount: int = 1) -> asyncio.Future[None]:
        """A future that is done when it is this waiter's turn. Cancel it to leave."""
        turn = asyncio.get_running_loop().create_future()
        entry = (waiter.since, next(self._arrivals), amount, turn)
        heapq.heappush(self._by_tenant.setdefault(waiter.tenant, []), entry)
        return turn

    def release_next(self, room: float = math.inf) -> int:
        """Let the next waiter go, if there is one and it has room. Returns the amount that it asked for, or 0."""
        while self._by_tenant:
            tenant, waiting = next(iter(self._by_tenant.items()))
            *_, amount, turn = waiting[0]
            if amount > room and not turn.cancelled():
                break
            heapq.heappop(self._by_tenant.pop(tenant))
            if waiting:
                self._by_tenant[tenant] = waiting
            if not turn.cancelled():
                turn.set_result(None)
                return amount
        return 0

    def release_all(self) -> None:
        while self.release_next():
            pass


class FairSemaphore:
    """A semaphore whose waiters are served in the order of a `FairQueue`."""

    def __init__(self, limit: float) -> None:
        self._free = limit
        self._queue = FairQueue()

    async def acquire(self, waiter: Waiter, amount: int = 1) -> None:
        if self._free >= amount and not self._queue:
            self._free -= amount
            return
        turn = self._queue.join(waiter, amount)
        try:
            await turn
        except asyncio.CancelledError:
            self.release(0 if turn.cancelled() else amount)  # Either way, those behind it may now have room.
            raise

    def release(self, amount: int = 1) -> None:
        self._free += amount
        while taken := self._queue.release_next(self._free):
            self._free -= taken

    def lift_limit(self) -> None:
        """Let everyone through, from now on."""
        self._free = float("inf")
        self._queue.release_all()

    def slot(self, waiter: Waiter, at_most: float | None = None, amount: int = 1) -> AbstractAsyncContextManager[None]:
        """After `at_most` seconds the next waiter is let in, though this holder goes on."""
        return _Slot(self, waiter, at_most, amount)


@dataclass(slots=True)
class _Slot:
    """A hold on a semaphore. Every write takes one, and a class makes fewer calls than a generator."""

    semaphore: FairSemaphore
    waiter: Waiter
    at_most: float | None
    amount: int
    timer: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> None:
        await self.semaphore.acquire(self.waiter, self.amount)
        if self.at_most is not None:
            self.timer = asyncio.get_running_loop().call_later(self.at_most, self._release)

    async def __aexit__(self, *_: object) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self._release()

    def _release(self) -> None:
        amount, self.amount = self.amount, 0
        self.semaphore.release(amount)


class Customer(NamedTuple):
    """A user of a tenant. An empty `user` is anyone, so two such need not wait for each other."""

    tenant: str
    user: str = ""


class PerCustomer:
    """A semaphore for each customer, which exists only while it is in use."""

    def __init__(self, limit: int = 1) -> None:
        self._limit = limit
        self._semaphores: WeakValueDictionary[Customer, FairSemaphore] = WeakValueDictionary()

    def slot(
        self, customer: Customer, at_most: float | None = None, amount: int = 1
    ) -> AbstractAsyncContextManager[None]:
        if not customer.user:
            return nullcontext()
        semaphore = self._semaphores.setdefault(customer, FairSemaphore(self._limit))
        return semaphore.slot(Waiter(customer.tenant), at_most, min(amount, self._limit))


class Pool:
    """Something scarce. A user has one piece at a time, and a tenant two thirds at most, which leaves some."""

    def __init__(self, size: int) -> None:
        self._tenants_share = math.ceil(size * 2 / 3)
        self._users = PerCustomer()
        self._tenants = PerCustomer(self._tenants_share)
        self._all = FairSemaphore(size)

    @asynccontextmanager
    async def slot(self, customer: Customer, amount: int = 1) -> AsyncIterator[None]:
        amount = min(amount, self._tenants_share)
        async with (
            self._users.slot(customer),
            self._tenants.slot(Customer(customer.tenant, "*"), amount=amount),
            self._all.slot(Waiter(customer.tenant), amount=amount),
        ):
            yield


@contextmanager
def counted(counts: Counter[Key], key: Key) -> Iterator[int]:
    """Counts one more for as long as it is open, and gives the count before it."""
    counts[key] += 1
    try:
        yield counts[key] - 1
    finally:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]
