"""Temporal's workflows, which hold only ids and timers. Activities make every decision, from the log.

Running workflows replay this code, so a change to what it schedules needs `workflow.patched`.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

OFFER = "deliver"  # Temporal's histories store this name.
KEEP_TIME = "keep_time"
UNTIL_IT_WORKS = RetryPolicy(initial_interval=timedelta(seconds=0.1), maximum_interval=timedelta(seconds=2))
"""This is for dead replicas and an absent database. The retries of a run are `scheduling.retries`' to decide."""


@dataclass
class RunIds:
    """Names a run in Temporal's history, which stores these field names."""

    tenant: str
    session_id: str
    run_id: str


@workflow.defn(name="turnwire-run")
class RunWorkflow:
    """Offers a run to workers until it has ended. Between offers it waits, and holds no worker."""

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, ids: RunIds, lease_seconds: float) -> None:
        while not workflow.info().is_continue_as_new_suggested():
            self._woken = False
            wait = await workflow.execute_activity(
                OFFER,
                ids,
                heartbeat_timeout=timedelta(seconds=lease_seconds),
                start_to_close_timeout=timedelta(days=365),
                retry_policy=UNTIL_IT_WORKS,
            )
            if wait is None:
                return
            if wait > 0:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=wait)
        workflow.continue_as_new(args=[ids, lease_seconds])


@workflow.defn(name="turnwire-schedule")
class ScheduleWorkflow:
    """Keeps one cron schedule, until a replica no longer knows its name."""

    @workflow.run
    async def run(self, name: str, fired: float) -> None:
        while not workflow.info().is_continue_as_new_suggested():
            ticked = await workflow.execute_activity(
                KEEP_TIME,
                args=[name, fired],
                start_to_close_timeout=timedelta(seconds=45),
                retry_policy=UNTIL_IT_WORKS,
            )
            if ticked is None:
                return
            fired, wait = ticked
            if wait > 0:
                await workflow.sleep(wait)
        workflow.continue_as_new(args=[name, fired])
