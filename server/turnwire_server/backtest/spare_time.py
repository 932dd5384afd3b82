"""How a backtest or a rehearsal shares a server with live runs: a few at once, and in the time that runs leave free."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from turnwire_server.store.passages import PAUSE_SECONDS, WORK_SECONDS, Conversations
from turnwire_server.util.errors import over_limit
from turnwire_server.util.fairness import counted

MAX_AT_ONCE = 4
MAX_AT_ONCE_OF_TENANT = 2
PAUSE_PER_WORK = 4
"""On a busy server, a reader waits this many times as long as it works."""
BUSY_SECONDS = 0.0002
"""The process is busy if others take this much CPU in one pause."""


class Slots:
    """One server's slots for a kind of long work, such as "backtests"."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._taken: Counter[str] = Counter()

    @contextmanager
    def take(self, tenant: str) -> Iterator[None]:
        with counted(self._taken, tenant) as others:
            if others >= MAX_AT_ONCE_OF_TENANT or self._taken.total() > MAX_AT_ONCE:
                limits = f"{MAX_AT_ONCE} {self._kind} at once, and {MAX_AT_ONCE_OF_TENANT} for one tenant"
                raise over_limit(f"a server runs up to {limits}; try again when one has ended")
            yield


class SpareTimeReader(Conversations):
    """A read of a tenant's conversations that nobody's run waits for."""

    async def give_way(self) -> None:
        now = time.monotonic()
        if (worked := now - self._paused_at) > WORK_SECONDS:
            until = now + PAUSE_PER_WORK * min(worked, 1)
            while await _is_busy() and time.monotonic() < until:
                pass
            self.has_paused()

    def has_paused(self) -> None:
        self._paused_at = time.monotonic()


async def _is_busy() -> bool:
    """Pauses, and tells whether anything else wanted the time."""
    before = time.process_time()
    await asyncio.sleep(PAUSE_SECONDS)
    return time.process_time() - before > BUSY_SECONDS
