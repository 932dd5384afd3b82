"""Temporal's activities: offering a run to a worker on this replica, and firing a schedule."""

import asyncio
import logging

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from turnwire import v1 as pb
from turnwire_server.live.journal import Journals
from turnwire_server.scheduling.attempts import Attempts, OfferResult
from turnwire_server.scheduling.temporal.workflows import KEEP_TIME, OFFER, RunIds
from turnwire_server.scheduling.triggers import Triggers
from turnwire_server.store.runs import RunKey
from turnwire_server.util.tasks import Tasks

LONGEST_WAIT_SECONDS = 3600
logger = logging.getLogger(__name__)


class Activities:
    """One replica's activities.

    An attempt outlives its activity, and keeps its lease in the database. So when Temporal misses heartbeats because
    it was away itself, the next offer finds the lease and stands by.
    """

    def __init__(self, journals: Journals, attempts: Attempts, triggers: Triggers, tasks: Tasks) -> None:
        self._database = journals.database
        self._clock = journals.clock
        self._attempts = attempts
        self._triggers = triggers
        self._tasks = tasks
        self.offered: dict[RunKey, asyncio.Task[OfferResult]] = {}
        self.turned_away = asyncio.Event()
        """An offer found this replica draining."""

    @activity.defn(name=OFFER)
    async def offer(self, ids: RunIds) -> float | None:
        """Seconds until the run should be offered again, or None if it has ended."""
        heartbeats = self._tasks.spawn(_send_heartbeats())
        try:
            result = await self._offer(RunKey(ids.tenant, ids.session_id, ids.run_id))
        except asyncio.CancelledError:
            raise ApplicationError("given up on", category=ApplicationErrorCategory.BENIGN) from None
        except Exception as error:
            logger.warning("run %s will be offered again: %s", ids.run_id, error)
            # An error's own text could quote a transcript.
            raise ApplicationError(type(error).__name__, category=ApplicationErrorCategory.BENIGN) from None
        finally:
            heartbeats.cancel()
        if self._attempts.draining:
            self.turned_away.set()
        if result.ended:
            return None
        return LONGEST_WAIT_SECONDS if result.due_at is None else result.due_at - self._clock.now()

    @activity.defn(name=KEEP_TIME)
    async def keep_time(self, name: str, fired: float) -> tuple[float, float] | None:
        """The next `fired` and the seconds until the next look, or None if there is no such schedule."""
        if name not in self._triggers.schedules():
            return None
        fired, again_at = await self._triggers.advance(name, fired)
        return fired, again_at - self._clock.now()

    async def _offer(self, key: RunKey) -> OfferResult:
        if key not in self.offered:
            sql = "SELECT wake_at FROM runs WHERE run_id = $1 AND state = $2 AND wake_at > $3"
            for (lease_end,) in await self._database.query(sql, key.run_id, pb.RUN_STATE_RUNNING, self._clock.now()):
                return OfferResult(False, lease_end)
        return await asyncio.shield(self.begin(key, take_over=True))

    def begin(self, key: RunKey, *, take_over: bool) -> asyncio.Task[OfferResult]:
        """The offer of a run on this replica, which is started unless it is under way."""
        if key not in self.offered:
            self.offered[key] = self._tasks.spawn(self._attempt(key, take_over))
        return self.offered[key]

    async def _attempt(self, key: RunKey, take_over: bool) -> OfferResult:
        try:
            return await self._attempts.offer(key, take_over=take_over)
        finally:
            del self.offered[key]


async def _send_heartbeats() -> None:
    timeout = activity.info().heartbeat_timeout
    while timeout is not None:
        await asyncio.sleep(timeout.total_seconds() / 3)
        activity.heartbeat()
