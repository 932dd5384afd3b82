"""The scheduler that needs only the database: it polls the table of runs, and holds runs by leases."""

import asyncio
import logging
from typing import NoReturn

from turnwire import v1 as pb
from turnwire_server.live.journal import Journals
from turnwire_server.scheduling.attempts import Attempts
from turnwire_server.session import run_states
from turnwire_server.store import runs
from turnwire_server.store.log import SessionRef
from turnwire_server.store.runs import RunKey
from turnwire_server.util.errors import Refused, StoreUnavailable
from turnwire_server.util.tasks import Tasks

POLL_SECONDS = 1.0
OWN_POLL_SECONDS = 0.2
"""For a scheduler that has only its own runs, which a caller in its process waits for."""
logger = logging.getLogger(__name__)


class LocalScheduler:
    """Gives a worker in this process to each run that is due.

    Several can share a database: each holds its runs by a lease, and takes over those whose lease has run out.
    With `own_runs_only`, it has only those that were admitted here or that it has adopted, and their sub-agents.
    """

    def __init__(self, journals: Journals, attempts: Attempts, *, own_runs_only: bool = False) -> None:
        self._journals = journals
        self._database = journals.database
        self._clock = journals.clock
        self._attempts = attempts
        self._lease = journals.log.lease_seconds
        self._own: set[RunKey] | None = set() if own_runs_only else None
        self._tasks = Tasks()
        self._offered: dict[RunKey, bool] = {}
        """For each, whether it was woken again in the meantime."""
        self._schedule_changed = asyncio.Event()
        self._renewed_at = 0.0

    async def start(self) -> None:
        self._tasks.spawn(self._poll())

    def wake(self, key: RunKey, state: pb.RunState.ValueType, asked_here: bool) -> None:
        if asked_here and self._own is not None:
            self._own.add(key)
        if state == pb.RUN_STATE_READY:
            self._launch(key, take_over=False)
        elif state == pb.RUN_STATE_AWAITING_RETRY:
            self._schedule_changed.set()
        elif state not in run_states.LIVE and self._own is not None:
            self._own.discard(key)

    def owns(self, key: RunKey) -> bool:
        return self._own is None or key in self._own

    def adopt(self, key: RunKey) -> None:
        """Makes a run its own. It still leaves the run to any other server that is at work on it."""
        if self._own is not None:
            self._own.add(key)
            self._schedule_changed.set()

    async def check(self) -> None:
        """It needs nothing but the database."""

    async def stop(self) -> None:
        await self._tasks.close()

    def _is_mine(self, key: RunKey) -> bool:
        return not self._attempts.draining and self.owns(key)

    def _launch(self, key: RunKey, *, take_over: bool) -> None:
        if key in self._offered:
            self._offered[key] = True
        elif self._is_mine(key):
            self._offered[key] = False
            self._tasks.spawn(self._offer(key, take_over))

    async def _offer(self, key: RunKey, take_over: bool) -> None:
        try:
            result = await self._attempts.offer(key, take_over=take_over)
            if result.ended and self._own is not None:
                self._own.discard(key)
            if result.due_at is not None and result.due_at < self._clock.now() + POLL_SECONDS:
                self._schedule_changed.set()
        except StoreUnavailable as error:
            logger.warning("run %s will be offered again: %s", key.run_id, error)
        finally:
            if self._offered.pop(key):
                self._launch(key, take_over=False)

    async def _poll(self) -> NoReturn:
        has_warned = False
        while True:
            self._schedule_changed.clear()
            try:
                next_look = await self._look()
                has_warned = False
            except StoreUnavailable as error:
                if not has_warned:
                    logger.warning("cannot look for runs: %s", error)
                has_warned = True
                next_look = self._clock.now() + POLL_SECONDS
            await self._clock.wait(self._schedule_changed, next_look)

    async def _look(self) -> float:
        """Renew leases and take what is due. Returns when to look again."""
        now = self._clock.now()
        interval = min(POLL_SECONDS, self._lease / 4)
        if self._offered and now - self._renewed_at >= interval:
            self._renewed_at = now
            await runs.renew(self._database, self._offered, now + self._lease)
        if self._own is not None:
            await self._take_own(self._own, now)
            return now + min(interval, OWN_POLL_SECONDS if self._own else POLL_SECONDS)
        soon = await runs.soonest(self._database, now + interval)
        soon = [(key, at) for key, at in soon if self._is_mine(key)]
        # A due retry that waits here for a slot is leased again too, or many such would hide other due runs.
        if due := [key for key, at in soon if at <= now]:
            for key in await runs.lease(self._database, due, now, now + self._lease):
                self._launch(key, take_over=True)
        return min((at for _, at in soon if at > now), default=now + interval)

    async def _take_own(self, own: set[RunKey], now: float) -> None:
        if not (asked := set(own)):
            return
        # A parent's worker follows its sub-agents' sessions, whichever process began them.
        live = await runs.live_in(
            self._database, {key.session_id for key in asked} | {*self._journals.feeds.by_session}
        )
        own -= asked - {run.key for run in live}
        working = {key.run_id for key in self._offered}
        for key, parent_run_id, state, wake_at in live:
            is_due = wake_at is not None and wake_at <= now
            # Whoever made a run ready, as by deciding an approval, holds a lease on it and may never use it.
            needs_worker = (is_due or state == pb.RUN_STATE_READY) and key not in self._offered
            if not needs_worker or not (key in own or parent_run_id in working) or self._attempts.draining:
                continue
            try:
                run = (await self._journals.open(SessionRef(key.tenant, key.session_id))).state.find_run(key.run_id)
            except StoreUnavailable:
                raise
            except Refused:  # Its session was deleted.
                continue
            if run is None or not (key in own or run.traits.is_mirrored):
                continue
            own.add(key)
            if not is_due or await runs.lease(self._database, [key], now, now + self._lease):
                self._launch(key, take_over=is_due and state == pb.RUN_STATE_RUNNING)
