import asyncio
import time

from turnwire_server.util.clock import Clock


class ManualClock(Clock):
    """Time stands still until the test moves it."""

    def __init__(self, now=None):
        self._now = float(int(time.time())) if now is None else now
        self._alarms = []

    def now(self):
        return self._now

    def advance(self, seconds):
        self._now += seconds
        for until, event in self._alarms:
            if until <= self._now:
                event.set()

    async def wait(self, event: asyncio.Event, until):
        if until is None:
            await event.wait()
        elif until > self._now:
            self._alarms.append(alarm := (until, event))
            try:
                await event.wait()
            finally:
                self._alarms.remove(alarm)
        else:
            await asyncio.sleep(0)
