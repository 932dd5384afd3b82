"""One timer for all that waits for the same tick, so that it happens in one turn of the loop."""

import asyncio
import logging
from collections.abc import Callable

logger = logging.getLogger(__name__)


class Ticker:
    """Ticks fall on the multiples of their period. There is a timer only while something waits."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[Callable[[], None]]] = {}

    def call_at_next(self, period_ms: int, callback: Callable[[], None]) -> None:
        if (waiting := self._waiting.get(period_ms)) is None:
            waiting = self._waiting[period_ms] = []
            loop = asyncio.get_running_loop()
            delay_ms = period_ms and period_ms - round(loop.time() * 1000) % period_ms
            loop.call_later(delay_ms / 1000, self._tick, period_ms)
        waiting.append(callback)

    def _tick(self, period_ms: int) -> None:
        for callback in self._waiting.pop(period_ms):
            try:
                callback()
            except Exception:
                logger.exception("a tick's callback failed")
