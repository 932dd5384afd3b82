"""Stops a tenant's model requests once it has spent its quota for the day."""

from collections.abc import Callable
from decimal import Decimal

from turnwire import v1 as pb
from turnwire_server.models.interface import ModelError
from turnwire_server.store.databases.base import Database
from turnwire_server.store.reports import usage
from turnwire_server.util.clock import Clock


class DailyQuotaSpent(ModelError):
    """The tenant has spent its `max_daily_usd`, perhaps in other runs, so no request is made."""

    def __init__(self, message: str) -> None:
        super().__init__(pb.FAILURE_CAUSE_QUOTA, message)


class DailyQuotas:
    """Each tenant's `max_daily_usd`, checked before every model request against what all of its runs have spent."""

    def __init__(self, database: Database, clock: Clock, quota_of: Callable[[str], Decimal | None]) -> None:
        self._database = database
        self._clock = clock
        self._quota_of = quota_of

    def apply_to(self, tenant: str) -> bool:
        return self._quota_of(tenant) is not None

    async def check(self, tenant: str) -> None:
        quota = self._quota_of(tenant)
        if quota is not None and await usage.spent_today(self._database, tenant, self._clock.now()) >= quota:
            raise DailyQuotaSpent(f"the tenant has spent its daily quota of {quota} USD")
