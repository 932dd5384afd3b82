"""What a model request waits for before it is logged and sent, and what interrupts it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from decimal import Decimal

from turnwire import v1 as pb
from turnwire_server.clock import Clock
from turnwire_server.models.interface import ModelError
from turnwire_server.session.state import Run
from turnwire_server.store import limits
from turnwire_server.store.attempt import Attempt
from turnwire_server.store.databases.base import Database


class DailyQuotaSpent(ModelError):
    """The tenant has spent its `max_daily_usd`, perhaps in other runs, so no request is made."""

    def __init__(self, message: str) -> None:
        super().__init__(pb.FAILURE_CAUSE_QUOTA, message)


class DailyQuotas:
    """Each tenant's `max_daily_usd`, checked before every model request against what all of its runs have spent."""

    def __init__(self, database: Database, clock: Clock, quotas: Mapping[str, Decimal]) -> None:
        self._database = database
        self._clock = clock
        self._quotas = quotas

    def apply_to(self, tenant: str) -> bool:
        return tenant in self._quotas

    async def check(self, tenant: str) -> None:
        quota = self._quotas.get(tenant)
        if quota is not None and await limits.spent_today(self._database, tenant, self._clock.now()) >= quota:
            raise DailyQuotaSpent(f"the tenant has spent its daily quota of {quota} USD")


@asynccontextmanager
async def interruptible(
    attempt: Attempt, now: float, also_if: Callable[[Run], bool] | None = None
) -> AsyncIterator[None]:
    """Raises `TimeoutError` on an abort, a newer attempt, the end of the time budget, or once `also_if` holds."""
    scope = asyncio.timeout(attempt.run.seconds_left(now))

    def unwanted() -> bool:
        run = attempt.state.run
        if run is None or run.fence != attempt.fence or run.abort is not None:
            return True
        return also_if is not None and also_if(run)

    def interrupt_if_unwanted() -> None:
        if unwanted() and not scope.expired():
            scope.reschedule(0)

    if unwanted():
        raise TimeoutError
    attempt.journal.listeners.add(interrupt_if_unwanted)
    try:
        async with scope:
            yield
    finally:
        attempt.journal.listeners.discard(interrupt_if_unwanted)
