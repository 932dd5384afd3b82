"""Whether this server is ready for work, as gRPC's health service and HTTP's `/readyz` both report it."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from grpc_health.v1.health import aio as grpc_health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.util.errors import Refused

LIVENESS = "liveness"
"""Serving for as long as the server answers at all."""
READINESS = "readiness"
"""Serving while the server can write to its database. The empty name and each service's name say the same."""
SCHEDULER = "scheduler"
"""Serving while the scheduler answers. Readiness does not depend on it, since live runs and approvals go on."""

CHECK_SECONDS = 1
ANSWER_SECONDS = 10
RECOVERY_BYTES = 1 << 20
logger = logging.getLogger(__name__)


class Health:
    """Keeps checking the database and the scheduler, and publishes what it finds."""

    def __init__(self, database: Database, check_scheduler: Callable[[], Awaitable[None]]) -> None:
        self.servicer = grpc_health.HealthServicer()
        self._database = database
        self._check_scheduler = check_scheduler
        self._names = {LIVENESS: [LIVENESS], READINESS: [READINESS, ""], SCHEDULER: [SCHEDULER]}
        self._failing: set[str] = set()
        self._failed_writes_seen = 0

    def is_ready(self) -> bool:
        return self.passes(READINESS)

    def passes(self, check: str) -> bool:
        return check not in self._failing

    async def start(self, services: Sequence[str]) -> None:
        """Report everything as serving: the server has just written to its database, in migrating it."""
        self._names[READINESS] += services
        for check in self._names:
            await self._publish(check)

    async def watch(self) -> None:
        """Each check has its own task, so that a scheduler that hangs does not delay news of the database."""
        async with asyncio.TaskGroup() as checks:
            checks.create_task(self._repeat(READINESS, self._try_writing))
            checks.create_task(self._repeat(SCHEDULER, self._check_scheduler))

    async def _repeat(self, check: str, run_check: Callable[[], Awaitable[None]]) -> NoReturn:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            problem = await _problem_with(run_check)
            if problem and check not in self._failing:
                logger.warning("the %s check fails: %s", check, problem)
                self._failing.add(check)
                await self._publish(check)
            elif not problem and check in self._failing:
                logger.warning("the %s check passes again", check)
                self._failing.remove(check)
                await self._publish(check)

    async def _publish(self, check: str) -> None:
        status = HealthCheckResponse.NOT_SERVING if check in self._failing else HealthCheckResponse.SERVING
        for name in self._names[check]:
            await self.servicer.set(name, status)

    async def _try_writing(self) -> None:
        """A full disk can still have room for one small row, so once any write has failed, the row is a large one."""
        failed_writes = self._database.failed_writes
        filler = os.urandom(RECOVERY_BYTES if failed_writes > self._failed_writes_seen else 1)

        async def write(connection: Connection) -> None:
            # No row is ever committed, so replicas never wait for each other's locks.
            await connection.execute("INSERT INTO health_probe (filler) VALUES ($1)", filler)
            await connection.execute("DELETE FROM health_probe WHERE length(filler) > 0")

        await self._database.transact(write)
        self._failed_writes_seen = failed_writes


async def _problem_with(run_check: Callable[[], Awaitable[None]]) -> str:
    """Empty if the check passes."""
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await run_check()
    except Refused as error:
        return str(error)
    except TimeoutError:
        return f"there was no answer within {ANSWER_SECONDS} s"
    return ""
