"""Wall time for everything that is stored or survives a restart, so that tests can supply their own."""

import asyncio
import time


class Clock:
    """Tells the time in seconds since the epoch, and waits until a time."""

    def now(self) -> float:
        return time.time()

    async def wait(self, event: asyncio.Event, until: float | None) -> None:
        """Wait for the event, and set it at this time if nothing else has."""
        alarm = None if until is None else asyncio.get_running_loop().call_later(until - self.now(), event.set)
        try:
            await event.wait()
        finally:
            if alarm is not None:
                alarm.cancel()


def utc_day(seconds: float) -> int:
    """The number of the day that daily limits and usage totals count this time in."""
    return int(seconds // 86400)
