"""Lets requests through at about the rate that a provider accepts, as learnt from its 429s."""

import asyncio
from collections import deque

from turnwire_server.util.fairness import FairQueue, Waiter

WINDOW_SECONDS = 1.05
"""A little over a second, so that jitter does not put two windows' requests into one of the provider's."""
SHORT_COOLDOWN_SECONDS = 5
PACED_WINDOWS = 16
"""After this many windows with no refusal, the allowance is too large to matter."""


class Pacer:
    """The pace of one key's requests for one model, on this server.

    There is no limit until the provider refuses a request. After the key's cooldown, each window may then hold as many
    requests as were accepted in the window before the refusal. That allowance grows, slowly and then fast, until the
    next refusal, so a fluke is soon forgotten.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sent: deque[float] = deque()
        """When the requests of the latest window were sent, but for those that were refused."""
        self._accepted_per_window = 0
        self._resumes_at = float("-inf")
        self._queue = FairQueue()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_pacing(self) -> bool:
        return self._timer is not None or self._windows_since_cooldown() < PACED_WINDOWS

    def windows_to_wait(self) -> float:
        """About how long a request would wait if it came now."""
        return len(self._queue) // self._allowance() + (not self._has_room()) if self.is_pacing else 0

    async def wait(self, waiter: Waiter) -> None:
        """Returns when a request may be sent, and counts it. Returns early if the key begins a long cooldown."""
        released = self._queue.join(waiter)
        self._let_through()
        await released

    def count_request(self) -> None:
        now = self._loop.time()
        while self._sent and self._sent[0] <= now - WINDOW_SECONDS:
            self._sent.popleft()
        self._sent.append(now)

    def refused(self, cooldown_seconds: float) -> None:
        """The provider has refused a request for its rate, and the key now cools down."""
        if self._sent:
            self._sent.pop()
        self._accepted_per_window = len(self._sent)
        if self._accepted_per_window and cooldown_seconds <= SHORT_COOLDOWN_SECONDS:
            self._resumes_at = self._loop.time() + cooldown_seconds + 0.01
        else:
            # The queue will not move soon. Its runs see the cooldown, and fall back or wait without a worker.
            self._resumes_at = self._loop.time() + cooldown_seconds
            self._queue.release_all()

    def cooldown_is_over(self) -> None:
        """The key pool has found the key usable, whether by its own clock or because an operator said so."""
        self._resumes_at = min(self._resumes_at, self._loop.time())

    def _windows_since_cooldown(self) -> float:
        return min((self._loop.time() - self._resumes_at) / WINDOW_SECONDS, PACED_WINDOWS)

    def _allowance(self) -> int:
        extra = (1 << int(max(0, self._windows_since_cooldown()))) // 4
        return max(1, self._accepted_per_window) + extra

    def _has_room(self) -> bool:
        now = self._loop.time()
        allowance = self._allowance()
        is_full = len(self._sent) >= allowance and self._sent[-allowance] > now - WINDOW_SECONDS
        return now >= self._resumes_at and not is_full

    def _let_through(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        while self._has_room() and self._queue.release_next():
            self.count_request()
        self._timer = self._loop.call_later(WINDOW_SECONDS / 100, self._let_through) if self._queue else None
