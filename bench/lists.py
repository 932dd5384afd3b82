"""What a list costs in a store with ten times the sessions: python -m bench.lists

The stores are filled as in console.py. Pages are short, so that the time is that of finding a page, not of sending it.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from statistics import median

from bench import console, rig
from tests.support.servers import ServerProcess, write_config
from turnwire import Client
from turnwire import v1 as pb
from turnwire.testing import ScriptedModel

SIZES = (10_000, 100_000)
ROUNDS = 5
REQUESTS = 100
PAGE_SIZE = 2
Listing = Callable[[Client], Awaitable[object]]


def runs(**filters: object) -> Listing:
    return lambda client: client.stubs.agent.ListRuns(pb.ListRunsRequest(page_size=PAGE_SIZE, **filters))


def sessions(**filters: object) -> Listing:
    return lambda client: client.stubs.session.ListSessions(pb.ListSessionsRequest(page_size=PAGE_SIZE, **filters))


LISTS = {
    "runs": runs(),
    "dead letters": runs(state=pb.RUN_STATE_DEAD_LETTER),
    "runs of a user": runs(user_key="user-7"),
    "runs by metadata": runs(metadata={"order": "7"}),
    "sessions": sessions(),
    "sessions of a user": sessions(user_key="user-7"),
}


async def client_of_store(size: int, model: ScriptedModel, stack: AsyncExitStack) -> Client:
    home = stack.enter_context(rig.folder())
    server = ServerProcess(write_config(home, model, console.CONFIG), home / "turnwire.db", home / "server.log")
    async with server:
        short, _ = await console.make_runs(server.address, model, steps=2)
    await console.store(home / "turnwire.db", console.copies(short, size))
    await stack.enter_async_context(server)
    return await stack.enter_async_context(Client(server.address))


async def milliseconds(listing: Listing, client: Client) -> float:
    began = time.perf_counter()
    for _ in range(REQUESTS):
        await listing(client)
    return 1000 * (time.perf_counter() - began) / REQUESTS


async def main() -> None:
    async with AsyncExitStack() as stack:
        model = stack.enter_context(ScriptedModel())
        clients = {size: await client_of_store(size, model, stack) for size in SIZES}
        for name, listing in LISTS.items():
            times = defaultdict(list)
            for _ in range(ROUNDS):
                for size, client in clients.items():
                    times[size].append(await milliseconds(listing, client))
            small, large = (median(times[size]) for size in SIZES)
            print(f"{name:20}{small:6.2f} ms at {SIZES[0]:,}, {large:6.2f} ms at {SIZES[1]:,} ({large / small:.2f}x)")


if __name__ == "__main__":
    asyncio.run(main())
