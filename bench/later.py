"""What later starts cost while they wait, and when many fall due at once: python -m bench.later [STARTS [DUE]].

Two servers are warmed alike, and one is then given the starts, each in a session of its own. Standard conversations
then run on each by turns, so that a machine which slows down slows both.
"""

import asyncio
import statistics
import sys
import time
from datetime import UTC, datetime, timedelta

from bench import rig
from turnwire import Client
from turnwire import v1 as pb

ROUNDS = 7
RUNS = 40
CONCURRENCY = 20
AT_ONCE = 64


async def store(client: Client, count: int, at: datetime) -> None:
    numbers = iter(range(count))

    async def work() -> None:
        for number in numbers:
            await client.start(
                "Ask whether the parcel came.", model="bench:bench", user_key=f"user-{number}", start_at=at
            )

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))


async def one_round(server: rig.Turnwire, client: Client) -> tuple[float, float]:
    """Milliseconds of the server's CPU for a step, and the median run's."""
    before = server.cpu_seconds()
    done = await rig.converse(client, RUNS, CONCURRENCY)
    return (server.cpu_seconds() - before) / done.steps * 1000, statistics.median(done.run_seconds) * 1000


async def idle_share(server: rig.Turnwire) -> float:
    before = server.cpu_seconds()
    await asyncio.sleep(10)
    return (server.cpu_seconds() - before) / 10


async def fall_due(server: rig.Turnwire, client: Client, count: int) -> None:
    at = datetime.now(UTC) + timedelta(seconds=5 + count / 300)
    await store(client, count, at)
    async with client.activity(from_now=True, types=["run_ended"]) as ends:
        for _ in range(count):
            ended = (await anext(ends)).event.run_ended
            assert ended.receipt.stop_reason != pb.STOP_REASON_FAILED, ended
    seconds = time.time() - at.timestamp()
    print(f"{count:,} that were due together ended within {seconds:.0f} s; peak {server.peak_megabytes():.0f} MB")


async def measure(plain: rig.Turnwire, loaded: rig.Turnwire, starts: int, due: int) -> None:
    next_month = datetime.now(UTC) + timedelta(days=30)
    async with Client(plain.address) as first, Client(loaded.address) as second:
        pairs = {"none": (plain, first), f"{starts:,}": (loaded, second)}
        for server, client in pairs.values():
            await one_round(server, client)
        before, began = loaded.megabytes(), time.perf_counter()
        await store(second, starts, next_month)
        rate = starts / (time.perf_counter() - began)
        print(
            f"{starts:,} stored, at {rate:.0f} a second; memory went from {before:.0f} to {loaded.megabytes():.0f} MB"
        )
        for state in ("ready", "running"):
            assert not [run async for run in second.list_runs(state=state)], "a later start has a worker"
        rounds = [[await one_round(*pair) for pair in pairs.values()] for _ in range(ROUNDS)]
        for (name, (server, _)), own in zip(pairs.items(), zip(*rounds, strict=True), strict=True):
            cpu, run = map(statistics.median, zip(*own, strict=True))
            print(
                f"With {name}: {cpu:.2f} ms of CPU a step, {run:.0f} ms a run, {await idle_share(server):.1%} idle CPU"
            )
        if due:
            await fall_due(loaded, second, due)


def main(starts: int = 100_000, due: int = 0) -> None:
    with (
        rig.model_server() as url,
        rig.folder() as one,
        rig.folder() as other,
        rig.turnwire(one, bench=url) as plain,
        rig.turnwire(other, bench=url) as loaded,
    ):
        asyncio.run(measure(plain, loaded, starts, due))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
