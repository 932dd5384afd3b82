"""What each end user has used of their limits, on this server. The store counts live runs and spending."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from cachetools import LRUCache

from turnwire_server.policy.caller import Caller
from turnwire_server.policy.settings import Policies
from turnwire_server.util.clock import Clock
from turnwire_server.util.errors import over_limit
from turnwire_server.util.fairness import Customer, counted

LARGE_BYTES = 128 << 10
"""A request of more waits for room, and can fill a session."""
REMEMBERED_USERS = 100_000


class _Rate:
    """For each customer, an amount that can be used at once, and that comes back evenly over a period."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._whole_again_at: LRUCache[Customer, float] = LRUCache(REMEMBERED_USERS)

    def use(self, customer: Customer, share: float, now: float, limit: str) -> None:
        whole_again_at = max(self._whole_again_at.get(customer, now), now) + share * self._seconds
        if (wait := whole_again_at - now - self._seconds) > 0.001:
            seconds = math.ceil(wait)
            raise over_limit(f"this user has reached their limit of {limit}; try again in {seconds} s", "", seconds)
        self._whole_again_at[customer] = whole_again_at


class Allowances:
    """Counts what end users use, and refuses one who is past a limit. Other callers are not counted."""

    def __init__(self, clock: Clock, policies: Callable[[], Policies]) -> None:
        self._clock = clock
        self._policies = policies
        self._open_requests: Counter[Customer] = Counter()
        self._run_streams: Counter[Customer] = Counter()
        self._starts = _Rate(60)
        self._bytes = _Rate(3600)

    def open_request(self, caller: Caller) -> AbstractContextManager[None]:
        if not caller.end_user:
            return nullcontext()
        policies = self._policies()
        own = policies.end_user_limits_for(caller.tenant).max_open_requests
        limit = _at_most_half(own, policies.limits.max_http_requests)
        return _within(self._open_requests, caller.customer, limit, "open requests and streams")

    def open_two_way_stream(self, caller: Caller) -> AbstractContextManager[None]:
        """Such a stream may be sent a large frame at any time, and gRPC takes that in unasked, so there are few."""
        if not caller.end_user:
            return nullcontext()
        limit = self._policies().end_user_limits_for(caller.tenant).max_run_streams
        return _within(self._run_streams, caller.customer, limit, "Run streams and Multiplex streams; close one")

    def count_start(self, caller: Caller) -> None:
        if caller.end_user:
            limit = self._policies().end_user_limits_for(caller.tenant).max_starts_per_minute
            self._starts.use(caller.customer, 1 / limit, self._clock.now(), f"{limit} messages a minute")

    def count_bytes(self, caller: Caller, size: int) -> None:
        if caller.end_user:
            limit = self._policies().end_user_limits_for(caller.tenant).max_mib_per_hour
            self._bytes.use(caller.customer, size / (limit << 20), self._clock.now(), f"{limit} MiB an hour")

    def check_session(self, caller: Caller, held: int, more: int) -> None:
        """A full session still takes a plain message, so that it is not lost to its own history."""
        if caller.end_user and more > LARGE_BYTES:
            limit = self._policies().end_user_limits_for(caller.tenant).max_session_mib
            if held + more > limit << 20:
                raise over_limit(f"a user's session holds up to {limit} MiB; send this in a new one")

    def max_live_runs(self, caller: Caller) -> int:
        policies = self._policies()
        own = policies.end_user_limits_for(caller.tenant).max_live_runs
        return _at_most_half(own, policies.tenant(caller.tenant).max_concurrent_runs)


@contextmanager
def _within(counts: Counter[Customer], customer: Customer, limit: int, what: str) -> Iterator[None]:
    with counted(counts, customer) as already:
        if already >= limit:
            raise over_limit(f"this user already has their limit of {limit} {what}")
        yield


def _at_most_half(own: int, shared: int | None) -> int:
    """Of a limit that all users share. A chat needs two, for a run that waits and an aside."""
    return own if shared is None else min(own, max(2, shared // 2))
