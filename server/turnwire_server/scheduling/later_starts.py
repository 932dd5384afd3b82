"""Begins later starts when they are due. From that commit on each is a run like any other, for either scheduler."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection
from typing import NoReturn

from turnwire_server.commands import later_starts
from turnwire_server.commands.admission import Admission
from turnwire_server.session import run_states
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import runs
from turnwire_server.store.log import SessionRef
from turnwire_server.util.errors import StoreUnavailable
from turnwire_server.util.fairness import FairSemaphore, Waiter
from turnwire_server.util.tasks import Tasks

POLL_SECONDS = 1.0
BATCH = 128
"""A tenant gets no more while this server has so many of them at work.

A reminder for every customer at nine o'clock must leave room for those who are waiting for an answer.
"""
PLANS_AT_ONCE = 16
PLAN_SECONDS = 0.25

logger = logging.getLogger(__name__)


class LaterStarts:
    """Polls the table of runs. Any number of servers can, since the log lets each start begin only once."""

    def __init__(self, admission: Admission, tasks: Tasks) -> None:
        self._admission = admission
        self._journals = admission.journals
        self._database = admission.database
        self._tasks = tasks
        self._slots = FairSemaphore(PLANS_AT_ONCE)
        self._planning: set[str] = set()
        self._at_work: dict[str, set[str]] = {}
        """By tenant: the ids of the runs that were taken here, until they end or wait."""
        self._changed = asyncio.Event()

    def committed(self, key: SessionRef, tx: Transaction) -> None:
        for run in tx.changed_runs.values():
            if run.info.state == run_states.SCHEDULED:
                if (run.due_at() or 0) < tx.now + POLL_SECONDS:
                    self._changed.set()
            elif run.info.state not in runs.LEASED and run.id in (at_work := self._at_work.get(key.tenant, ())):
                if len(at_work) == BATCH:
                    self._changed.set()
                self._at_work[key.tenant].remove(run.id)

    async def run(self) -> NoReturn:
        while True:
            self._changed.clear()
            now = self._journals.clock.now()
            try:
                next_look = await self._look(now)
            except StoreUnavailable as error:
                logger.debug("cannot look for later starts: %s", error)  # The scheduler warns of it.
                next_look = now + POLL_SECONDS
            await self._journals.clock.wait(self._changed, next_look)

    async def _look(self, now: float) -> float:
        """Takes a batch of what is due. Returns when to look again."""
        await self._forget_finished()
        busy = [tenant for tenant, ids in self._at_work.items() if len(ids) >= BATCH]
        soon = await runs.soonest_later_starts(self._database, now + POLL_SECONDS, busy, BATCH)
        due = [key for key, at in soon if at <= now]
        # One that cannot begin yet is tried again when its lease ends, and hides no other meanwhile.
        taken = await runs.lease(self._database, due, now, now + self._journals.log.lease_seconds) if due else ()
        by_session: dict[SessionRef, list[str]] = defaultdict(list)
        for key in (key for key in taken if key.run_id not in self._planning):
            self._planning.add(key.run_id)
            self._at_work.setdefault(key.tenant, set()).add(key.run_id)
            by_session[SessionRef(key.tenant, key.session_id)].append(key.run_id)
        for session, run_ids in by_session.items():
            self._tasks.spawn(self._begin(session, run_ids))
        return now if len(due) == BATCH else min((at for _, at in soon if at > now), default=now + POLL_SECONDS)

    async def _forget_finished(self) -> None:
        """Another replica may have had the worker, and then no commit here tells of it."""
        begun = {run_id for ids in self._at_work.values() for run_id in ids} - self._planning
        finished = begun - await runs.leased_among(self._database, begun)
        self._at_work = {tenant: left for tenant, ids in self._at_work.items() if (left := ids - finished)}

    async def _begin(self, session: SessionRef, run_ids: Collection[str]) -> None:
        """A session's begin in the order of their times, also after an outage."""
        try:
            async with self._slots.slot(Waiter(session.tenant), PLAN_SECONDS):
                journal = await self._journals.open(session)
                while not (waiting := journal.state.scheduled).keys().isdisjoint(run_ids):
                    first = min(waiting.values(), key=lambda run: (run.due_at(), run.info.after_sequence))
                    if not await later_starts.begin(self._admission, journal, first):
                        return
        finally:
            self._planning.difference_update(run_ids)
