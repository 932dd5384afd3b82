"""What the ledger of effects adds to a step, on the burst workload: python -m bench.effects [calls | cpu]

It exits 1 if a write adds more than 5% to a step's function calls, or a query scans the ledger.
"""

import argparse
import asyncio
import signal
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from statistics import median

import psutil
import uvloop

from bench import contenders, full_ledger, rig
from bench.fleet import cpu_seconds, process_of
from scripts.fleet import Postgres
from tests.support.stores import opened
from turnwire import Client, Tier, Tool, tool
from turnwire_server.store.ledger.reading import COLUMNS

RUNS = 64
CONCURRENCY = 16
MOST_ADDED = 0.05
STORED = 1_000_000
STORED_IN_CONVERSATION = 5000
TOOLS = {
    "read-only": tool(rig.lookup, tier=Tier.READ_ONLY),
    "write": tool(rig.lookup),
    "once_per write": tool(rig.lookup, once_per=["key"]),
}


class Server:
    """`turnwire serve` with its defaults, and a client."""

    def __init__(self, process: asyncio.subprocess.Process, client: Client, db: str) -> None:
        self.process, self.client, self.db = process, client, db

    async def converse(self, lookup: Tool[..., object], session_ids: Sequence[str] = ("",) * RUNS) -> None:
        options = [{"tools": [lookup], "user_key": "ann", "session_id": each} for each in session_ids]
        done = await rig.converse(self.client, RUNS, CONCURRENCY, options)
        assert done.steps == RUNS * rig.STEPS, "a call did not run"

    async def calls_per_step(self, lookup: Tool[..., object]) -> float:
        await self._calls_since_last_asked()
        await self.converse(lookup)
        return await self._calls_since_last_asked() / (RUNS * rig.STEPS)

    async def _calls_since_last_asked(self) -> int:
        assert self.process.stdout is not None
        self.process.send_signal(signal.SIGUSR1)
        return int(await self.process.stdout.readline())

    async def new_session(self) -> str:
        return (await self.client.ask("hello", model="short:bench", user_key="ann")).session_id

    async def cpu_ms_per_step(self, in_conversation: int, others: Sequence[psutil.Process]) -> float:
        """The runs are forks of one session, so they share its conversation."""
        session_id = await self.new_session()
        if in_conversation:
            async with opened(self.db) as database:
                await full_ledger.fill(database, in_conversation, session_id)
        forks = [(await self.client.fork_session(session_id)).session_id for _ in range(RUNS)]
        processes = [psutil.Process(self.process.pid), *others]
        before = sum(map(cpu_seconds, processes))
        await self.converse(TOOLS["once_per write"], forks)
        return 1000 * (sum(map(cpu_seconds, processes)) - before) / (RUNS * rig.STEPS)


@asynccontextmanager
async def serving(model_url: str, module: str, db: str = "", commit: str = "") -> AsyncIterator[Server]:
    environment = rig.environment()
    if commit:
        source = contenders.source_of(commit)
        environment["PYTHONPATH"] = f"{source}/server:{source}/client"
    with rig.folder() as home, rig.model_server("--steps", "1") as short_url:
        rig.write_config(home, bench=model_url, short=short_url)
        db = db or str(home / "turnwire.db")
        flags = ("--config", str(home / "turnwire.toml"), "--db", db, "--listen", "127.0.0.1:0", "--log-level", "error")
        command = (sys.executable, "-m", module, "serve", *flags)
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, env=environment)
        try:
            assert process.stdout is not None
            async with Client((await process.stdout.readline()).decode().split()[-1]) as client:
                server = Server(process, client, db)
                await server.converse(TOOLS["write"])
                yield server
        finally:
            process.kill()
            await process.wait()


def spread(rounds: Sequence[float], digits: int) -> str:
    return f"{median(rounds):,.{digits}f} ({min(rounds):,.{digits}f} to {max(rounds):,.{digits}f})"


async def calls(model_url: str, options: argparse.Namespace) -> bool:
    counts = defaultdict(list)
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(serving(model_url, "bench.profiled"))
        cases = {name: (server, lookup) for name, lookup in TOOLS.items()}
        if commit := options.against:
            older = await stack.enter_async_context(serving(model_url, "bench.profiled", commit=commit))
            cases[f"write at {commit}"] = (older, TOOLS["write"])
        for _ in range(options.rounds):
            for name, (each, lookup) in cases.items():
                counts[name].append(await each.calls_per_step(lookup))

    def added(name: str, base: str) -> float:
        """By one write: a run's last step makes no call."""
        return (median(counts[name]) / median(counts[base]) - 1) * rig.STEPS / (rig.STEPS - 1)

    bases = [name for name in cases if name not in ("write", "once_per write")]
    print(f"Function calls in a step: the median of {options.rounds} rounds, and their range")
    for name, rounds in counts.items():
        over = [f"{added(name, base):+.1%} over {base}" for base in bases if name not in bases]
        print(f"  {name:20}{spread(rounds, 0)}  {', '.join(over)}")
    return max(added("once_per write", "read-only"), *(added("write", base) for base in bases)) <= MOST_ADDED


async def cpu(model_url: str, options: argparse.Namespace) -> bool:
    costs = defaultdict(list)
    async with AsyncExitStack() as stack:
        dbs, others = ["", ""], []
        if options.postgres:
            postgres = stack.enter_context(Postgres())
            async with opened(postgres.url()) as database:
                for name in ("empty", "filled"):
                    await database.query(f"CREATE DATABASE {name}")
            dbs, others = [postgres.url("empty"), postgres.url("filled")], process_of(postgres)
        empty, full = [await stack.enter_async_context(serving(model_url, "turnwire_server", db)) for db in dbs]
        async with opened(full.db) as database:
            await full_ledger.fill(database, STORED)
            if options.postgres:  # Or this work would fall into the rounds.
                async with database.connection(seconds=None) as connection:
                    await connection.execute("VACUUM")
                    await connection.execute("CHECKPOINT")
            plans = await full_ledger.plans(database, await full.new_session())
        cases = {
            "a new store": (empty, 0),
            f"{STORED:,} effects stored": (full, 0),
            f"and {STORED_IN_CONVERSATION:,} in its conversation": (full, STORED_IN_CONVERSATION),
        }
        for _ in range(options.rounds):
            for name, (server, in_conversation) in cases.items():
                costs[name].append(await server.cpu_ms_per_step(in_conversation, others))
    print(
        f"Milliseconds of CPU for a step with a once_per write: the median of {options.rounds} rounds, and their range"
    )
    for name, rounds in costs.items():
        print(f"  {name:32}{spread(rounds, 2)}")
    scans = [sql for sql, plan in plans.items() if full_ledger.SCAN.search(plan)]
    print(f"Of {len(plans)} statements on the ledger, {len(scans)} scan a table")
    for sql in plans if options.plans else scans:
        print(f"\n{sql.replace(COLUMNS, '*')}\n{plans[sql]}")
    return not scans


def main(arguments: Sequence[str]) -> bool:
    measures = {"calls": calls, "cpu": cpu}
    parser = argparse.ArgumentParser(prog="python -m bench.effects", description=__doc__)
    parser.add_argument("only", nargs="?", choices=measures)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--against", metavar="COMMIT", help="also count the calls of this commit's server")
    parser.add_argument("--postgres", action="store_true", help="measure CPU on PostgreSQL, with the database's own")
    parser.add_argument("--plans", action="store_true", help="print every query's plan")
    options = parser.parse_args(arguments)
    with rig.model_server("--unique-keys") as url:
        met = [uvloop.run(measures[name](url, options)) for name in measures if options.only in (None, name)]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
