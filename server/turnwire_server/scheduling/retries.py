"""The retry policy: for each cause of a failed attempt, how long the run waits, and when it becomes a dead letter.

It is the same for every scheduler. Its counts start again whenever the run makes progress.
"""

import random
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, PositiveInt

from turnwire import v1 as pb
from turnwire_server.session.state import FailedAttempt
from turnwire_server.util.settings import PositiveSeconds, Seconds, Settings

MAX_CRASH_WAIT = 30
MIN_RATE_LIMIT_WAIT = 0.05

Cause = Literal["shutdown", "crash", "rate limit", "capacity", "execution", "permanent"]
"""Why an attempt failed, as far as retrying it goes."""
EXECUTION_FAILURES = (
    pb.FAILURE_CAUSE_TRANSPORT,
    pb.FAILURE_CAUSE_TIMEOUT,
    pb.FAILURE_CAUSE_BAD_RESPONSE,
    pb.FAILURE_CAUSE_INTERNAL,
)


class Retries(Settings):
    """The config's `[retries]`: how often, and after what waits, a failed attempt is made again."""

    deliveries: PositiveInt = 5
    capacity_waits: Annotated[tuple[Seconds, ...], Field(min_length=1)] = (30, 120, 300, 750)
    max_capacity_seconds: PositiveSeconds = 1200
    first_execution_wait: Seconds = 5
    max_execution_wait: Seconds = 120
    max_lost_workers: PositiveInt = 20
    jitter: Annotated[float, Field(ge=0, le=1)] = 0.1


def cause_of(failure: pb.Failure | FailedAttempt) -> Cause:
    if failure.cause == pb.FAILURE_CAUSE_WORKER_LOST:
        return "shutdown" if failure.orderly_shutdown else "crash"
    if failure.cause == pb.FAILURE_CAUSE_CAPACITY:
        return "rate limit" if failure.rate_limited else "capacity"
    return "execution" if failure.cause in EXECUTION_FAILURES else "permanent"


def count(failures: Sequence[FailedAttempt], *causes: Cause) -> int:
    return sum(cause_of(each) in causes for each in failures)


class Retry(NamedTuple):
    """What the next attempt of a run is decided from. Times are in seconds."""

    settings: Retries
    earlier: Sequence[FailedAttempt]
    """The failures before this one."""
    retry_after: float | None = None
    recovers_in: float = 0

    def wait_after(self, failure: pb.Failure) -> float | None:
        """None if the run becomes a dead letter."""
        backoff, limits = POLICY[cause_of(failure)]
        return None if any(reached(self) for reached in limits) else backoff(self)

    def crash_backoff(self) -> float:
        crashes = count(self.earlier, "crash")
        return self._doubled(0.25, crashes - 1, MAX_CRASH_WAIT) if crashes else 0

    def rate_limit_backoff(self) -> float:
        # With no jitter, runs come back together and are paced oldest first. One that is refused for long asks less.
        return min(max(self._soonest(), self._waited() / 10, MIN_RATE_LIMIT_WAIT), self._time_left())

    def capacity_backoff(self) -> float:
        waits = self.settings.capacity_waits
        listed = waits[min(count(self.earlier, "capacity"), len(waits) - 1)] if self.retry_after is None else 0
        return min(self._jittered(max(listed, self._soonest())), self._time_left())

    def execution_backoff(self) -> float:
        failures = count(self.earlier, "execution")
        return self._doubled(self.settings.first_execution_wait, failures, self.settings.max_execution_wait)

    def out_of_workers(self) -> bool:
        return 1 + count(self.earlier, "crash") >= self.settings.max_lost_workers

    def out_of_attempts(self) -> bool:
        return 1 + count(self.earlier, "capacity", "execution") >= self.settings.deliveries

    def out_of_time(self) -> bool:
        return self._soonest() >= self._time_left()

    def _soonest(self) -> float:
        return max(self.retry_after or 0, self.recovers_in)

    def _waited(self) -> float:
        return sum(each.wait for each in self.earlier if each.cause == pb.FAILURE_CAUSE_CAPACITY)

    def _time_left(self) -> float:
        return self.settings.max_capacity_seconds - self._waited()

    def _doubled(self, first: float, times: int, longest: float) -> float:
        return self._jittered(min(first * 2.0 ** min(times, 64), longest))

    def _jittered(self, wait: float) -> float:
        return wait * (1 + random.random() * self.settings.jitter)


POLICY: dict[Cause, tuple[Callable[[Retry], float], Sequence[Callable[[Retry], bool]]]] = {
    "shutdown": (lambda _: 0, []),
    "crash": (Retry.crash_backoff, [Retry.out_of_workers]),
    "rate limit": (Retry.rate_limit_backoff, [Retry.out_of_time]),
    "capacity": (Retry.capacity_backoff, [Retry.out_of_attempts, Retry.out_of_time]),
    "execution": (Retry.execution_backoff, [Retry.out_of_attempts]),
    "permanent": (lambda _: 0, [lambda _: True]),
}
"""For each cause, its backoff, and the limits at any of which the run is given up."""
