"""Finds the run that keeps killing its server, among all the runs that die with it.

A run that has been through two crashes without progress is resumed in isolation: a server resumes no other such run
until it makes progress or has lived long enough. An isolation is recorded in the database before it begins and cleared
when it ends, so only a crash leaves the record.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from turnwire_server.live.journal import Journal, Journals
from turnwire_server.scheduling.retries import count
from turnwire_server.session.state import Run
from turnwire_server.store import runs
from turnwire_server.util.fairness import FairSemaphore, Waiter

CRASHES_BEFORE_ISOLATION = 2
MAX_CRASHES_IN_ISOLATION = 3
FIRST_ISOLATION_SECONDS = 2
"""It doubles with each crash, so that it comes to cover a run that takes long to kill its server."""
MAX_ISOLATION_SECONDS = 600
POLL_SECONDS = 0.02


class Quarantine:
    """Resumes, one at a time, the runs that may have crashed a server."""

    def __init__(self, journals: Journals) -> None:
        self._database = journals.database
        self._one_at_a_time = FairSemaphore(1)
        self._isolations: set[asyncio.Task[None]] = set()
        self._stopping = False

    def must_isolate(self, run: Run) -> bool:
        return count(run.failed_attempts, "crash") >= CRASHES_BEFORE_ISOLATION

    async def keeps_crashing(self, run: Run) -> bool:
        return await runs.crashes_in_isolation(self._database, run.id) >= MAX_CRASHES_IN_ISOLATION

    def stop_waiting(self) -> None:
        """The server is draining, so no further run is isolated."""
        self._stopping = True
        self._one_at_a_time.lift_limit()

    async def isolations_ended(self) -> None:
        """A server that stopped before this would leave an isolation recorded, as a crash does."""
        if self._isolations:
            await asyncio.wait(self._isolations)

    @asynccontextmanager
    async def isolate(self, journal: Journal, run: Run, waiter: Waiter) -> AsyncIterator[None]:
        """Waits until no other run is isolated. Make the run's attempt inside it."""
        began = asyncio.Event()
        attempt_ended = asyncio.Event()
        isolation = asyncio.create_task(self._keep_isolated(journal, run, waiter, began, attempt_ended))
        self._isolations.add(isolation)
        isolation.add_done_callback(self._isolations.discard)
        isolation.add_done_callback(lambda _: began.set())
        try:
            await began.wait()
            if isolation.done():
                isolation.result()
            yield
            attempt_ended.set()
            await isolation
        finally:
            isolation.cancel()

    async def _keep_isolated(
        self, journal: Journal, run: Run, waiter: Waiter, began: asyncio.Event, attempt_ended: asyncio.Event
    ) -> None:
        crashes = count(run.failed_attempts, "crash")
        seconds = min(FIRST_ISOLATION_SECONDS * 2 ** (crashes - CRASHES_BEFORE_ISOLATION), MAX_ISOLATION_SECONDS)

        def may_yet_crash() -> bool:
            live = journal.state.find_run(run.id)
            return live is not None and self.must_isolate(live) and not attempt_ended.is_set()

        async with self._one_at_a_time.slot(waiter):
            if self._stopping:
                return
            await runs.begin_isolation(self._database, run.id)
            began.set()
            for _ in range(round(seconds / POLL_SECONDS)):
                await asyncio.sleep(POLL_SECONDS)
                if not may_yet_crash():
                    break
            await runs.clear_isolations(self._database, run.id)
