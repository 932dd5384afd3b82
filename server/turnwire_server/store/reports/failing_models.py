"""Which models are failing a tenant. Each row of `usage_totals` has the time of its latest reply and failure.

That row is written for every call anyway, so all replicas know of a failure at the cost of no further statement.
"""

from typing import NamedTuple, Self

from turnwire import v1 as pb
from turnwire_server.session.content import seconds_of
from turnwire_server.store.databases.base import Database
from turnwire_server.util.clock import utc_day

RECENT_SECONDS = 3600
_NOT_THE_PROVIDERS = (
    pb.FAILURE_CAUSE_UNSPECIFIED,
    pb.FAILURE_CAUSE_CONTEXT_OVERFLOW,
    pb.FAILURE_CAUSE_INVALID_REQUEST,
    pb.FAILURE_CAUSE_WORKER_LOST,
    pb.FAILURE_CAUSE_INTERNAL,
)


class Latest(NamedTuple):
    """Those columns. A time of 0 is never."""

    replied_at: float = 0.0
    failed_at: float = 0.0
    failure_cause: pb.FailureCause.ValueType = pb.FAILURE_CAUSE_UNSPECIFIED

    def after(self, event: pb.Event) -> Self:
        """A call that was cut off, or refused for what it held, says nothing of its provider."""
        call = event.model_call_ended
        if call.error.cause not in _NOT_THE_PROVIDERS:
            return self._replace(failed_at=seconds_of(event), failure_cause=call.error.cause)
        has_replied = call.stop not in (pb.MODEL_STOP_ERROR, pb.MODEL_STOP_INTERRUPTED)
        return self._replace(replied_at=seconds_of(event)) if has_replied else self


KEEP_LATEST = [
    f"{column} = CASE WHEN excluded.{time} > usage_totals.{time} THEN excluded.{column} ELSE usage_totals.{column} END"
    for column, time in zip(Latest._fields, ("replied_at", "failed_at", "failed_at"), strict=True)
]
"""The assignments of an upsert."""


async def of_tenant(database: Database, tenant: str, now: float) -> list[pb.FailingModel]:
    rows = await database.query(
        "SELECT model, failure_cause, max(failed_at), max(replied_at) FROM usage_totals "
        "WHERE tenant = $1 AND day >= $2 GROUP BY model, failure_cause ORDER BY 1, 3",
        *(tenant, utc_day(now) - 1),
    )
    models: dict[str, Latest] = {}
    for model, cause, failed_at, replied_at in rows:
        models[model] = Latest(max(replied_at, models.get(model, Latest()).replied_at), failed_at, cause)
    failing = []
    for model, latest in models.items():
        if latest.failed_at > max(latest.replied_at, now - RECENT_SECONDS):
            failing.append(each := pb.FailingModel(model=model, cause=latest.failure_cause))
            each.fail_time.FromSeconds(int(latest.failed_at))
            if latest.replied_at:
                each.reply_time.FromSeconds(int(latest.replied_at))
    return failing
