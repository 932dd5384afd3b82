"""Keeps the work on a very large request from holding up other runs.

A loop over thousands of messages goes to a thread. One copy of a huge text holds the GIL wherever it runs, so all that
helps is a pause before the next, in which other runs can take whole steps. So never use it under a session's lock.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

LONG_CPU_SECONDS = 0.02
MAX_PAUSE_SECONDS = 0.25
Result = TypeVar("Result")


async def run(work: Callable[[], Result], *, on_thread: bool = False) -> Result:
    """Does the work, and then gives way to other runs if it took much CPU."""
    result, seconds = await asyncio.to_thread(_timed, work) if on_thread else _timed(work)
    if seconds > LONG_CPU_SECONDS:
        await asyncio.sleep(min(2 * seconds, MAX_PAUSE_SECONDS))
    return result


def _timed(work: Callable[[], Result]) -> tuple[Result, float]:
    began = time.thread_time()
    return work(), time.thread_time() - began
