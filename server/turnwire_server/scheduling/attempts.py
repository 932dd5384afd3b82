"""An attempt from end to end: claim the run, run its worker, and schedule a retry if that fails."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.files import readers
from turnwire_server.live.attempt import Attempt
from turnwire_server.live.journal import Journal, Journals, StaleAttempt
from turnwire_server.models.errors import EndsRun, RateLimited
from turnwire_server.models.interface import ModelError
from turnwire_server.plugins import Block
from turnwire_server.policy.daily_quotas import DailyQuotaSpent
from turnwire_server.runs import estimates
from turnwire_server.runs.sub_agents import with_child_totals
from turnwire_server.runs.worker import Worker
from turnwire_server.scheduling import retries
from turnwire_server.scheduling.quarantine import Quarantine
from turnwire_server.session.changes.runs import ABORTED, Ending, close_model_call, end_run, failed, schedule_retry
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Change, Transaction
from turnwire_server.store import runs
from turnwire_server.store.hold import Hold
from turnwire_server.store.log import SessionRef
from turnwire_server.store.runs import RunKey
from turnwire_server.util.errors import Refused, StoreUnavailable
from turnwire_server.util.fairness import Customer, FairSemaphore, PerCustomer, Waiter

Workers = Mapping[pb.RunKind.ValueType, Callable[[Attempt, Services], Worker]]
CLAIMS_AT_ONCE = 32
"""Runs that fall due together are read and claimed by turns, so that they do not crowd out other tenants' work."""
CLAIM_SECONDS = 0.25
USERS_WORKING_BYTES = 32 << 20
"""An end user's runs take turns once their sessions hold more. A request to a model copies its session a few times."""
logger = logging.getLogger(__name__)


class OfferResult(NamedTuple):
    """Where the offer of a run to a worker left it."""

    ended: bool
    """Or it is not this server's to work on."""
    due_at: float | None = None
    """When to offer it again. None means when it is next woken."""


class DueRun(NamedTuple):
    """What a run that needs a worker must wait for. It is all that is kept of the run meanwhile."""

    waiter: Waiter
    needs_slot: bool
    """False for a sub-agent, which uses its parent's slot, and for a run that only has to be stopped."""
    customer: Customer
    """Names a user only if the run's session is large."""
    session_bytes: int


class Attempts:
    """Makes one server's attempts, up to `max_running_runs` at once."""

    def __init__(
        self,
        journals: Journals,
        services: Services,
        workers: Workers,
        settings: retries.Retries,
        max_running_runs: int,
        hold: Hold,
        may_work_on: Callable[[str, Run], bool] = lambda _tenant, _run: True,
    ) -> None:
        self._journals = journals
        self._services = services
        self._workers = workers
        self._settings = settings
        self._max_running_runs = max_running_runs
        self._hold = hold
        self._may_work_on = may_work_on
        self._slots = FairSemaphore(max_running_runs)
        self._claims = FairSemaphore(CLAIMS_AT_ONCE)
        self._large_sessions = PerCustomer(USERS_WORKING_BYTES)
        self._quarantine = Quarantine(journals)
        self._unclaimed: set[RunKey] = set()
        self._live: set[Attempt] = set()
        self._working: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()
        self.draining = False

    async def offer(self, key: RunKey, *, take_over: bool) -> OfferResult:
        """Work on a run if it is due. `take_over` says that the scheduler holds any running attempt to be dead.

        It is always safe to call: at worst it fences off an attempt that was alive. Raises `StoreUnavailable`.
        """
        self._unclaimed.add(key)
        try:
            due = await self._check_due(key, take_over)
            if isinstance(due, OfferResult):
                return due
            async with (
                self._large_sessions.slot(due.customer, amount=due.session_bytes),
                self._slots.slot(due.waiter) if due.needs_slot else nullcontext(),
            ):
                return await self._claim_and_work(key, due.waiter)
        except StoreUnavailable:
            raise
        except Refused:  # Its session was deleted.
            return OfferResult(ended=True)
        finally:
            self._unclaimed.discard(key)

    def has_room(self) -> bool:
        """Whether a run that is offered now would begin at once."""
        return len(self._live) + len(self._unclaimed) < self._max_running_runs

    async def drain(self, grace: float) -> None:
        """Let steps in flight finish, and hand every run back to be resumed."""
        self.draining = True
        unclaimed = list(self._unclaimed)
        self._slots.lift_limit()
        self._quarantine.stop_waiting()
        for attempt in self._live:
            attempt.drain()
        for scope in self._working:
            scope.reschedule(asyncio.get_running_loop().time() + grace)
        while self._live:
            self._idle.clear()
            await self._idle.wait()
        await self._quarantine.isolations_ended()
        if unclaimed:
            with suppress(StoreUnavailable):
                await runs.release(self._journals.database, unclaimed, self._journals.clock.now())

    async def _open(self, key: RunKey, *, trust_cache: bool) -> Journal:
        return await self._journals.open(SessionRef(key.tenant, key.session_id), trust_cache=trust_cache)

    async def _check_due(self, key: RunKey, take_over: bool) -> DueRun | OfferResult:
        def check(tx: Transaction) -> DueRun | OfferResult:
            run = tx.state.run
            if run is not None and run.id == key.run_id and not self._may_work_on(key.tenant, run):
                return OfferResult(ended=True)
            if run is not None and run.id == key.run_id and run.fence and take_over and not self.draining:
                self._lose_worker(tx, orderly=False)
            if not self._is_due(key.run_id, tx):
                return self._offer_result(key.run_id, tx)
            # A run that is being aborted calls nothing, and an operator must be able to end it.
            if self._hold.is_engaged and tx.run.abort is None:
                return OfferResult(False, tx.now + self._journals.log.lease_seconds)
            waiter = Waiter(key.tenant, tx.run.started_at)
            needs_slot = tx.run.traits.own_slot and tx.run.abort is None
            is_large = needs_slot and journal.size > USERS_WORKING_BYTES // 32 and tx.run.plan.for_end_user
            customer = Customer(key.tenant, tx.run.plan.user_key if is_large else "")
            return DueRun(waiter, needs_slot, customer, journal.size)

        async with self._claims.slot(Waiter(key.tenant), CLAIM_SECONDS):
            journal = await self._open(key, trust_cache=not take_over)
            return await journal.update(await with_child_totals(self._journals, journal, check) if take_over else check)

    async def _claim_and_work(self, key: RunKey, waiter: Waiter) -> OfferResult:
        if self.draining:
            return OfferResult(False, self._journals.clock.now())
        async with self._claims.slot(waiter, CLAIM_SECONDS):
            journal = await self._open(key, trust_cache=True)
            run = journal.state.find_run(key.run_id)
            to_isolate = run if run is not None and self._quarantine.must_isolate(run) else None
            attempt = None if to_isolate else await self._claim(journal, key)
        if attempt is not None:
            await self._attempt(attempt)
        elif to_isolate is not None:
            await self._attempt_in_isolation(journal, key, to_isolate, waiter)
        return await journal.update(partial(self._offer_result, key.run_id))

    async def _attempt_in_isolation(self, journal: Journal, key: RunKey, run: Run, waiter: Waiter) -> None:
        def quarantine(tx: Transaction) -> None:
            if self._is_due(key.run_id, tx):
                crashes = retries.count(tx.run.failed_attempts, "crash")
                why = f"it is quarantined: its server died {crashes} times while running it, and it is the likely cause"
                _retry_or_give_up(tx, None, pb.Failure(cause=pb.FAILURE_CAUSE_WORKER_LOST, message=why))

        if await self._quarantine.keeps_crashing(run):
            await journal.update(await with_child_totals(self._journals, journal, quarantine))
        elif not self.draining:
            async with self._quarantine.isolate(journal, run, waiter):
                if attempt := await self._claim(journal, key):
                    await self._attempt(attempt)

    def _is_due(self, run_id: str, tx: Transaction) -> bool:
        run = tx.state.run
        if run is None or run.id != run_id or self.draining:
            return False
        return run.info.state == pb.RUN_STATE_READY or (run.due_at() or float("inf")) <= tx.now

    async def _claim(self, journal: Journal, key: RunKey) -> Attempt | None:
        def start_attempt(tx: Transaction) -> Run | None:
            if not self._is_due(key.run_id, tx):
                return None
            tx.add(pb.Event(attempt_started=pb.AttemptStarted(attempt=tx.run.receipt.attempts + 1)))
            return tx.run

        run = await journal.update(start_attempt)
        if run is None:
            return None
        self._unclaimed.discard(key)
        return Attempt(journal, run)

    def _offer_result(self, run_id: str, tx: Transaction) -> OfferResult:
        if (run := tx.state.find_run(run_id)) is None:
            return OfferResult(ended=True)
        return OfferResult(False, tx.now if run.info.state == pb.RUN_STATE_READY else run.due_at())

    async def _attempt(self, attempt: Attempt) -> None:
        attempt.draining = self.draining
        self._live.add(attempt)
        readers.read_for(attempt.turn_taker, self._services.file_readers)
        try:
            with self._services.telemetry.attempt(attempt.tenant, attempt.info, attempt.plan.trace_context):
                await attempt.write(await with_child_totals(self._journals, attempt.journal, await self._work(attempt)))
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
        except DailyQuotaSpent as spent:
            return partial(end_run, ending=failed(pb.STOP_REASON_BUDGET_EXCEEDED, str(spent)))
        except EndsRun as error:
            return partial(end_run, ending=Ending(error.reason, pb.Failure(cause=error.cause, message=str(error))))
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
        return partial(self._lose_worker, orderly=True)

    def _fail(self, error: ModelError, tx: Transaction) -> None:
        retry = retries.Retry(self._settings, tx.run.failed_attempts, error.retry_after, error.recovers_in)
        failure = pb.Failure(cause=error.cause, message=str(error), rate_limited=isinstance(error, RateLimited))
        _retry_or_give_up(tx, retry.wait_after(failure), failure)

    def _lose_worker(self, tx: Transaction, *, orderly: bool) -> None:
        if started := tx.run.open_model_call:
            with suppress(Refused):  # Its provider has left the config.
                model = self._services.models.resolve(started.model)
                close_model_call(tx, estimates.of_lost_call(model, tx.run.plan, tx.state.history))
        why = f"the server that was running it {'shut down' if orderly else 'stopped'}"
        failure = pb.Failure(cause=pb.FAILURE_CAUSE_WORKER_LOST, message=why, orderly_shutdown=orderly)
        wait = retries.Retry(self._settings, tx.run.failed_attempts).wait_after(failure)
        if wait is None:
            failure.message += f", and it has lost {self._settings.max_lost_workers} workers without making progress"
        _retry_or_give_up(tx, wait, failure)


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
