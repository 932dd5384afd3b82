"""One timer for all that waits for the same tick, so that it happens in one turn of the loop."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol


class LazyReader(Protocol):
    """A stream that is read only on ticks."""

    def catch_up(self) -> None:
        """Passes on all that has come."""

    def pause(self) -> None:
        """Leaves what comes in the socket, the stream's end too, until `resume`."""

    def resume(self) -> None: ...


class _Tick(NamedTuple):
    """The callbacks of one tick."""

    before: list[Callable[[], None]]
    at: dict[Callable[[], None], None]


class Ticker:
    """Ticks fall on the multiples of their period. There is a timer only while something waits."""

    def __init__(self) -> None:
        self._next: dict[int, _Tick] = {}

    def call_at_next(self, period_ms: int, callback: Callable[[], None]) -> None:
        (self._next.get(period_ms) or self._schedule(period_ms)).at[callback] = None

    def cancel(self, callback: Callable[[], None]) -> None:
        """Takes back a `call_at_next`, unless its tick has begun."""
        for tick in self._next.values():
            tick.at.pop(callback, None)

    def call_before_next(self, period_ms: int, callback: Callable[[], None]) -> None:
        """The loop polls its sockets between this and the tick."""
        (self._next.get(period_ms) or self._schedule(period_ms)).before.append(callback)

    def _schedule(self, period_ms: int) -> _Tick:
        loop = asyncio.get_running_loop()
        delay_ms = period_ms and period_ms - round(loop.time() * 1000) % period_ms
        loop.call_later(delay_ms / 1000, self._begin, period_ms)
        tick = self._next[period_ms] = _Tick([], {})
        return tick

    def _begin(self, period_ms: int) -> None:
        tick = self._next.pop(period_ms)
        _call_all(tick.before)
        loop = asyncio.get_running_loop()
        if tick.before:
            loop.call_soon(loop.call_soon, _call_all, tick.at)
        else:
            _call_all(tick.at)


def _call_all(callbacks: Iterable[Callable[[], None]]) -> None:
    for callback in callbacks:
        try:
            callback()
        except Exception as error:
            asyncio.get_running_loop().call_exception_handler({"message": "a tick failed", "exception": error})
