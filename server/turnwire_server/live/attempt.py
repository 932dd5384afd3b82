"""A worker's right to write to a run, which lasts until another attempt starts."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from turnwire_server.live.journal import Journal, StaleAttempt
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Change, Decision, Transaction
from turnwire_server.util.fairness import Customer


class Attempt:
    """One worker's access to a run. Its writes are refused once any other attempt has started."""

    def __init__(self, journal: Journal, run: Run) -> None:
        self.journal = journal
        self.tenant, self.session_id = journal.key
        self.info = run.info
        self.plan = run.plan
        self.customer = Customer(self.tenant, run.plan.user_key)
        self.fence = run.fence
        self.root_session_id = run.plan.root_session_id or self.session_id
        self.draining = False
        """The server is stopping, so nothing new should begin."""
        self._staged: list[tuple[Change[object], Callable[[bool], None] | None]] = []

    @property
    def state(self) -> SessionState:
        return self.journal.state

    @property
    def turn_taker(self) -> Customer:
        """Whose turn it takes at something scarce. With no user key, each session is a stranger's."""
        return Customer(self.tenant, self.plan.user_key or self.root_session_id)

    @property
    def run(self) -> Run:
        run = self.journal.state.run
        if run is None or run.fence != self.fence:
            raise StaleAttempt
        return run

    def stage(self, change: Change[object], on_stored: Callable[[bool], None] | None = None) -> None:
        """Have the next write make this change first, so that it and what follows from it share one sync."""
        self._staged.append((change, on_stored))

    async def write(self, change: Change[Decision | None]) -> Decision | None:
        staged = self._staged
        self._staged = []

        def staged_first(tx: Transaction) -> Decision | None:
            run = tx.run
            for earlier, _ in staged:
                earlier(tx)
            return change(tx) if run.fence else None

        stored = False
        try:
            decision = await self.journal.update(staged_first, self.fence)
            stored = True
            return decision
        finally:
            self._report(staged, stored)

    @asynccontextmanager
    async def until_aborted(
        self, seconds: float | None = None, also_if: Callable[[Run], bool] | None = None
    ) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, and it also expires on an abort, on a newer attempt, or once `also_if` holds."""
        scope = asyncio.timeout(seconds)

        def unwanted() -> bool:
            run = self.state.run
            if run is None or run.fence != self.fence or run.abort is not None:
                return True
            return also_if is not None and also_if(run)

        def expire_if_unwanted() -> None:
            if unwanted() and not scope.expired():
                scope.reschedule(0)

        if unwanted():
            raise TimeoutError
        self.journal.listeners.add(expire_if_unwanted)
        try:
            async with scope:
                yield
        finally:
            self.journal.listeners.discard(expire_if_unwanted)

    def drain(self) -> None:
        self.draining = True
        self.journal.notify()

    def abandon(self) -> None:
        staged = self._staged
        self._staged = []
        self._report(staged, False)

    @staticmethod
    def _report(staged: list[tuple[Change[object], Callable[[bool], None] | None]], stored: bool) -> None:
        for _, on_stored in staged:
            if on_stored is not None:
                on_stored(stored)
