"""Wall time for everything that is stored or survives a restart, so that tests can supply their own."""

import asyncio
import time


class Clock:
    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
