"""An attempt from end to end: claim the run, let a worker at it, and settle whatever the worker could not."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.errors import Refused, StoreUnavailable
from turnwire_server.loop.services import Services
from turnwire_server.loop.worker import Worker
from turnwire_server.models.interface import ModelError
from turnwire_server.plugins import Block
from turnwire_server.scheduling import retries
from turnwire_server.scheduling.settings import Retries
from turnwire_server.session.changes import ABORTED, Ending, end_run, failed, schedule_retry
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Change, Transaction
from turnwire_server.store.attempt import Attempt
from turnwire_server.store.journal import Journals, StaleAttempt
from turnwire_server.store.log import SessionKey
from turnwire_server.store.runs import RunKey

Workers = Mapping[pb.RunKind.ValueType, Callable[[Attempt, Services], Worker]]
logger = logging.getLogger(__name__)


class DeliveryResult(NamedTuple):
    """Where a delivery left its run."""

    ended: bool
    due_at: float | None = None
    """When to deliver it again. None means when it is next woken."""


class Attempts:
    def __init__(self, journals: Journals, services: Services, workers: Workers, settings: Retries) -> None:
        self._journals = journals
        self._services = services
        self._workers = workers
        self._settings = settings
        self._live: set[Attempt] = set()
        self._working: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()
        self.draining = False

    def count(self) -> int:
        return len(self._live)

    async def deliver(self, key: RunKey, *, take_over: bool) -> DeliveryResult:
        """Work on a run if it is due. `take_over` says that the scheduler holds any running attempt to be dead.

        It is always safe to call: at worst it fences off an attempt that was alive. Raises `StoreUnavailable`.
        """
        try:
            journal = await self._journals.open(SessionKey(key.tenant, key.session_id), trust_cache=not take_over)
        except StoreUnavailable:
            raise
        except Refused:
            return DeliveryResult(ended=True)
        if run := await journal.update(partial(self._claim, key.run_id, take_over)):
            await self._attempt(Attempt(journal, run))
        return await journal.update(partial(self._delivery_result, key.run_id))

    async def drain(self, grace: float) -> None:
        """Let steps in flight finish, and hand every run back to be resumed."""
        self.draining = True
        for attempt in self._live:
            attempt.drain()
        for scope in self._working:
            scope.reschedule(asyncio.get_running_loop().time() + grace)
        while self._live:
            self._idle.clear()
            await self._idle.wait()

    def _claim(self, run_id: str, take_over: bool, tx: Transaction) -> Run | None:
        run = tx.state.run
        if run is None or run.id != run_id or self.draining:
            return None
        if run.fence and take_over:
            self._lose_worker("the server that was running it stopped", tx)
        if run.info.state != pb.RUN_STATE_READY and (run.due_at() or float("inf")) > tx.now:
            return None
        tx.add(pb.Event(attempt_started=pb.AttemptStarted(attempt=run.receipt.attempts + 1)))
        return run

    def _delivery_result(self, run_id: str, tx: Transaction) -> DeliveryResult:
        if (run := tx.state.find_run(run_id)) is None:
            return DeliveryResult(ended=True)
        return DeliveryResult(False, tx.now if run.info.state == pb.RUN_STATE_READY else run.due_at())

    async def _attempt(self, attempt: Attempt) -> None:
        attempt.draining = self.draining
        self._live.add(attempt)
        try:
            with self._services.telemetry.attempt(attempt.info, attempt.plan.trace_context):
                await attempt.write(await self._work(attempt))
        except StaleAttempt:
            pass
        finally:
            attempt.abandon()
            self._live.remove(attempt)
            self._idle.set()

    async def _work(self, attempt: Attempt) -> Change[None]:
        """Run the worker, and give the change to make if the run is still this attempt's afterwards."""
        scope = asyncio.timeout(0 if self.draining else None)
        self._working.add(scope)
        try:
            async with scope:
                await self._workers[attempt.info.kind](attempt, self._services).work()
        except (StaleAttempt, StoreUnavailable):
            raise
        except ModelError as error:
            return partial(self._fail, error)
        except Block as block:
            return partial(end_run, ending=failed(pb.STOP_REASON_BLOCKED, str(block)))
        except Refused as refusal:
            return partial(self._fail, ModelError(pb.FAILURE_CAUSE_NOT_FOUND, str(refusal)))
        except Exception as error:
            if not scope.expired():
                logger.exception("run %s failed", attempt.info.run_id)
                message = f"a fault in the server ({type(error).__name__}); its log has the details"
                return partial(self._fail, ModelError(pb.FAILURE_CAUSE_INTERNAL, message))
        finally:
            self._working.remove(scope)
        return partial(self._lose_worker, "the server that was running it shut down")

    def _fail(self, error: ModelError, tx: Transaction) -> None:
        wait = retries.wait_after(error, tx.run.failed_attempts, self._settings)
        _retry_or_give_up(tx, wait, pb.Failure(cause=error.cause, message=str(error)))

    def _lose_worker(self, why: str, tx: Transaction) -> None:
        wait = retries.wait_after_lost_worker(tx.run.failed_attempts, self._settings)
        if wait is None:
            why += f", and it has lost {self._settings.max_lost_workers} workers without making progress"
        _retry_or_give_up(tx, wait, pb.Failure(cause=pb.FAILURE_CAUSE_WORKER_LOST, message=why))


def _retry_or_give_up(tx: Transaction, wait: float | None, failure: pb.Failure) -> None:
    run = tx.run
    if wait is not None:
        if (left := run.seconds_left(tx.now)) is not None:
            wait = min(wait, max(0, left))
        schedule_retry(tx, 0 if run.abort is not None or run.pausing else wait, failure)
    elif run.abort is not None:
        end_run(tx, ABORTED)
    else:
        end_run(tx, Ending(pb.STOP_REASON_DEAD_LETTER, failure))
