"""The owner of a server's background tasks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from turnwire_server.util.errors import Refused

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class Tasks:
    """A set of background tasks that are closed together."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def shielded(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Wait for work that goes on even if the waiter is cancelled."""
        return await asyncio.shield(self.spawn(work))

    async def close(self, grace: float = 0) -> None:
        if self._tasks and grace:
            await asyncio.wait(self._tasks, timeout=grace)
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, Refused):
            logger.error("a background task failed", exc_info=error)


async def every(seconds: float, chore: Callable[[], Awaitable[None]], *outages: type[Exception]) -> NoReturn:
    """Does a chore for ever. It passes over `outages`, which the health check reports."""
    while True:
        with suppress(*outages):
            await chore()
        await asyncio.sleep(seconds)
