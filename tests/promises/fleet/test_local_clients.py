"""Workers with servers of their own share PostgreSQL with a replica on Temporal."""

import signal

import pytest

from tests.promises.durability import test_local_clients as on_sqlite

pytestmark = pytest.mark.fleet


async def test_a_killed_workers_jobs_are_finished_by_their_next_deliveries(serve, on_temporal, model, db, tmp_path):
    async def replica(extra):
        return await serve(extra + on_temporal)

    check = on_sqlite.test_a_job_that_is_delivered_again_finishes_its_run
    await check(signal.SIGKILL, replica, model, db, tmp_path)
