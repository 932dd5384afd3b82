"""The retry policy, for every scheduler. Its counts start again whenever the run makes progress."""

import random
from collections.abc import Sequence

from turnwire import v1 as pb
from turnwire_server.models.interface import ModelError
from turnwire_server.scheduling.settings import Retries
from turnwire_server.session.state import FailedAttempt

EXECUTION = (pb.FAILURE_CAUSE_TRANSPORT, pb.FAILURE_CAUSE_TIMEOUT, pb.FAILURE_CAUSE_BAD_RESPONSE)
MAX_LOST_WORKER_WAIT = 30


def wait_after_lost_worker(failed_attempts: Sequence[FailedAttempt], settings: Retries) -> float | None:
    """Seconds until the next attempt, or None for a dead letter."""
    lost = sum(each.cause == pb.FAILURE_CAUSE_WORKER_LOST for each in failed_attempts)
    if lost + 1 >= settings.max_lost_workers:
        return None
    return _jittered(min(2 ** (lost - 1) / 4, MAX_LOST_WORKER_WAIT), settings) if lost else 0


def wait_after(error: ModelError, failed_attempts: Sequence[FailedAttempt], settings: Retries) -> float | None:
    """Seconds until the next attempt, or None for a dead letter."""
    capacity = [each.wait for each in failed_attempts if each.cause == pb.FAILURE_CAUSE_CAPACITY]
    executions = sum(each.cause in EXECUTION for each in failed_attempts)
    waits_left = settings.deliveries - 1 - len(capacity) - executions
    if waits_left <= 0:
        return None
    if error.cause in EXECUTION:
        return _jittered(min(settings.first_execution_wait * 2**executions, settings.max_execution_wait), settings)
    if error.cause != pb.FAILURE_CAUSE_CAPACITY:
        return None
    seconds_left = settings.max_capacity_seconds - sum(capacity)
    if error.retry_after is not None:
        wait = soonest = max(error.retry_after, error.recovers_in)
    else:
        rung = settings.capacity_waits[min(len(capacity), len(settings.capacity_waits) - 1)]
        wait = max(rung, error.recovers_in)
        soonest = error.recovers_in
    return min(_jittered(wait, settings), seconds_left) if soonest < seconds_left else None


def _jittered(wait: float, settings: Retries) -> float:
    return wait * (1 + random.random() * settings.jitter)
