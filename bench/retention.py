"""The size of a SQLite store under steady load, with retention and without: python -m bench.retention [DAYS [RUNS]].

Each day is RUNS standard conversations, after which the server's clock jumps by 24 hours. At the end one user is
erased, which rewrites the file.
"""

import asyncio
import sys
import time
from pathlib import Path

from bench import rig
from turnwire import Client
from turnwire_server.admin.retention import DAY_SECONDS, SWEEP_SECONDS
from turnwire_server.app import Server
from turnwire_server.config import Config
from turnwire_server.util.clock import Clock

KEPT_DAYS = 5
CONCURRENCY = 20


class JumpingClock(Clock):
    """Real time, and the days that have been skipped."""

    def __init__(self) -> None:
        self._skipped = 0.0
        self._waits: set[asyncio.Event] = set()
        self._swept = asyncio.Event()

    def now(self) -> float:
        return time.time() + self._skipped

    async def wait(self, event: asyncio.Event, until: float | None) -> None:
        # Only retention waits this long here, and it does so once a sweep has ended.
        if until is not None and until - self.now() > SWEEP_SECONDS / 2:
            self._swept.set()
        self._waits.add(event)
        try:
            await super().wait(event, until)
        finally:
            self._waits.discard(event)

    async def skip_a_day(self) -> None:
        """Returns once the sweep that this brings on has ended."""
        self._skipped += DAY_SECONDS
        self._swept.clear()
        for event in self._waits:
            event.set()
        await self._swept.wait()


async def measure(home: Path, model_url: str, retention: dict[str, int], days: int, runs: int) -> list[float]:
    """Megabytes after each day."""
    provider = {"base_url": model_url, "context_window": 10_000_000}
    prices = {"bench:bench": {"input_price": 1, "output_price": 1}}
    config = Config.model_validate({"providers": {"bench": provider}, "models": prices, "retention": retention})
    clock = JumpingClock()
    sizes = []
    async with (
        Server(config, db=home / "turnwire.db", listen="127.0.0.1:0", clock=clock) as server,
        Client(server.address) as client,
    ):
        for _ in range(days):
            await rig.converse(client, runs, CONCURRENCY)
            await clock.skip_a_day()
            sizes.append(_megabytes(home))
        began = time.perf_counter()
        await client.erase_user("somebody")
        print(f"Erasing a user from {sizes[-1]:.1f} MB took {time.perf_counter() - began:.2f} s.")
    return sizes


def _megabytes(home: Path) -> float:
    return sum(file.stat().st_size for file in home.glob("turnwire.db*")) / 1e6


def main(days: int = 30, runs: int = 20) -> None:
    periods = dict.fromkeys(("sessions_days", "audit_days", "activity_days"), KEPT_DAYS)
    with rig.model_server() as url, rig.folder() as one, rig.folder() as other:
        kept = asyncio.run(measure(one, url, periods, days, runs))
        unlimited = asyncio.run(measure(other, url, {}, days, runs))
    print(f"| Day | Kept for {KEPT_DAYS} days, MB | No retention, MB |\n|---|---|---|")
    for day in range(days):
        if day == 0 or (day + 1) % KEPT_DAYS == 0:
            print(f"| {day + 1} | {kept[day]:.2f} | {unlimited[day]:.2f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
