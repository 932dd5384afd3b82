"""Keeps the work on a very large request from holding up other runs.

A loop over thousands of messages goes to a thread. One copy of a huge text holds the GIL wherever it runs, so all that
helps is a pause before the next, in which other runs can take whole steps.
"""

import asyncio
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

LONG_SECONDS = 0.05
MAX_PAUSE_SECONDS = 0.25
Result = TypeVar("Result")

_pause_ends: ContextVar[list[float] | None] = ContextVar("pause_ends", default=None)
"""Set by a task's first long work, and shared with the tasks that it starts, so that none works in another's pause."""


async def run(work: Callable[[], Result], *, on_thread: bool = False) -> Result:
    """Does the work, and gives way to other runs if it took long."""
    if (pause_ends := _pause_ends.get()) is not None:
        while (left := pause_ends[0] - time.monotonic()) > 0:
            await asyncio.sleep(left)
    began = time.monotonic()
    result = await asyncio.to_thread(work) if on_thread else work()
    if time.monotonic() - began > LONG_SECONDS:
        await give_way(began)
    return result


async def give_way(began: float) -> None:
    """Pauses after work that has held up other runs since `began`, by `time.monotonic`."""
    now = time.monotonic()
    seconds = min(2 * (now - began), MAX_PAUSE_SECONDS)
    _pause_ends.set(pause_ends := _pause_ends.get() or [0.0])
    pause_ends[0] = now + seconds
    await asyncio.sleep(seconds)
