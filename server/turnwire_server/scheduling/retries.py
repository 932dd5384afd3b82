"""The retry policy: how long a run waits after a 429, a failure or a lost worker, and when it becomes a dead letter.

It is the same for every scheduler. Its counts start again whenever the run makes progress.

Each wait is in seconds until the next attempt. None means that the run becomes a dead letter.
"""

import random
from collections.abc import Sequence

from turnwire import v1 as pb
from turnwire_server.models.errors import RateLimited
from turnwire_server.models.interface import ModelError
from turnwire_server.scheduling.settings import Retries
from turnwire_server.session.state import FailedAttempt

EXECUTION_FAILURES = (
    pb.FAILURE_CAUSE_TRANSPORT,
    pb.FAILURE_CAUSE_TIMEOUT,
    pb.FAILURE_CAUSE_BAD_RESPONSE,
    pb.FAILURE_CAUSE_INTERNAL,
)
MAX_LOST_WORKER_WAIT = 30
MIN_RATE_LIMIT_WAIT = 0.05


def count_crashes(failed_attempts: Sequence[FailedAttempt]) -> int:
    return sum(each.cause == pb.FAILURE_CAUSE_WORKER_LOST and not each.orderly_shutdown for each in failed_attempts)


def wait_after_lost_worker(failed_attempts: Sequence[FailedAttempt], settings: Retries, orderly: bool) -> float | None:
    """An orderly shutdown counts only where the config sets `max_lost_workers`."""
    if settings.is_set("max_lost_workers"):
        lost = sum(each.cause == pb.FAILURE_CAUSE_WORKER_LOST for each in failed_attempts)
    elif orderly:
        return 0
    else:
        lost = count_crashes(failed_attempts)
    if lost + 1 >= settings.max_lost_workers:
        return None
    return _jittered(min(2 ** (lost - 1) / 4, MAX_LOST_WORKER_WAIT), settings) if lost else 0


def wait_after(error: ModelError, failed_attempts: Sequence[FailedAttempt], settings: Retries) -> float | None:
    """A rate limit uses up a delivery only where the config sets `deliveries`."""
    rate_limits_count = settings.is_set("deliveries")
    executions = sum(each.cause in EXECUTION_FAILURES for each in failed_attempts)
    capacity = [each for each in failed_attempts if each.cause == pb.FAILURE_CAUSE_CAPACITY]
    deliveries_used = 1 + executions + sum(rate_limits_count or not each.rate_limited for each in capacity)
    if deliveries_used >= settings.deliveries and (rate_limits_count or not isinstance(error, RateLimited)):
        return None
    if error.cause in EXECUTION_FAILURES:
        return _jittered(min(settings.first_execution_wait * 2**executions, settings.max_execution_wait), settings)
    if error.cause == pb.FAILURE_CAUSE_CAPACITY:
        return _wait_for_capacity(error, capacity, settings)
    return None


def _wait_for_capacity(error: ModelError, earlier: Sequence[FailedAttempt], settings: Retries) -> float | None:
    waited = sum(each.wait for each in earlier)
    seconds_left = settings.max_capacity_seconds - waited
    soonest = max(error.retry_after or 0, error.recovers_in)
    if soonest >= seconds_left:
        return None
    rate_limits_use_waits = settings.is_set("deliveries") or settings.is_set("capacity_waits")
    if isinstance(error, RateLimited) and not rate_limits_use_waits:
        # With no jitter, runs come back together and are paced oldest first. One that is refused for long asks less.
        wait = max(soonest, waited / 10, MIN_RATE_LIMIT_WAIT)
    elif error.retry_after is not None:
        wait = _jittered(soonest, settings)
    else:
        waits_used = sum(rate_limits_use_waits or not each.rate_limited for each in earlier)
        wait = _jittered(
            max(settings.capacity_waits[min(waits_used, len(settings.capacity_waits) - 1)], soonest), settings
        )
    return min(wait, seconds_left)


def _jittered(wait: float, settings: Retries) -> float:
    return wait * (1 + random.random() * settings.jitter)
