"""What a fleet costs beside one server on SQLite: python -m bench.fleet

It needs PostgreSQL and Temporal, as `make fleet` does.
"""

import json
import os
import secrets
import statistics
import time
from contextlib import ExitStack, suppress

import asyncpg
import psutil
import uvloop

from bench import rig
from scripts.fleet import Postgres, Program, Temporal
from turnwire import Client

LONE_RUNS = 20
RUNS = 100
CONCURRENCY = 20


def cpu_seconds(root: psutil.Process) -> float:
    """With its children, living and dead: PostgreSQL has one for each connection."""
    total = 0.0
    for process in (root, *root.children()):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


async def lone_run(client: Client) -> tuple[float, float]:
    """Milliseconds from the start to the first text, and for each step after that."""
    began = time.perf_counter()
    first_text = 0.0
    async for event in await client.run("go", model="bench:bench", tools=[rig.lookup]):
        if not first_text and event.WhichOneof("kind") in ("text_delta", "model_call_ended"):
            first_text = time.perf_counter()
    return 1000 * (first_text - began), 1000 * (time.perf_counter() - first_text) / (rig.STEPS - 1)


async def drive(address: str, processes: dict[str, list[psutil.Process]]) -> dict[str, float]:
    async with Client(address) as client:
        await rig.converse(client, CONCURRENCY, CONCURRENCY)
        starts, steps = zip(*[await lone_run(client) for _ in range(LONE_RUNS)], strict=True)
        figures = {"first_text_ms": statistics.median(starts), "step_ms": statistics.mean(steps)}
        before = {name: sum(map(cpu_seconds, each)) for name, each in processes.items()}
        made = (await rig.converse(client, RUNS, CONCURRENCY)).steps
        for name, each in processes.items():
            figures[f"{name}_cpu_ms_per_step"] = 1000 * (sum(map(cpu_seconds, each)) - before[name]) / made
    return figures


async def writes_per_step(url: str, wal_before: int) -> dict[str, float]:
    """Read once the replicas have gone, since a connection reports its counts late."""
    connection = await asyncpg.connect(url)
    [totals] = await connection.fetch(
        """SELECT (SELECT count(*) FROM session_log) AS appends, sum(n_tup_ins + n_tup_upd + n_tup_del) AS rows_written,
        (pg_current_wal_lsn() - '0/0' - $1) / 1000 AS wal_kb, sum(pg_total_relation_size(relid)) / 1000 AS stored_kb
        FROM pg_stat_user_tables""",
        wal_before,
    )
    await connection.close()
    steps = (CONCURRENCY + LONE_RUNS + RUNS) * rig.STEPS
    return {f"{name}_per_step": float(total) / steps for name, total in totals.items()}


def process_of(program: Program) -> list[psutil.Process]:
    assert program.process is not None
    return [psutil.Process(program.process.pid)]


async def measure(model: str, postgres: Postgres | None, temporal: Temporal | None, replicas: int) -> dict[str, float]:
    with rig.folder() as home, ExitStack() as running:
        db = str(home / "turnwire.db")
        name = f"bench_{secrets.token_hex(4)}"
        processes = {}
        config = f'[providers.bench]\nbase_url = "{model}"\ncontext_window = 10_000_000\n'
        if postgres:
            connection = await asyncpg.connect(postgres.url())
            await connection.execute(f"CREATE DATABASE {name}")
            wal_before = await connection.fetchval("SELECT pg_current_wal_lsn() - '0/0'")
            await connection.close()
            db = postgres.url(name)
            processes["postgres"] = process_of(postgres)
        if temporal:
            config += f'[temporal]\naddress = "{temporal.address}"\ntask_queue = "{name}"\n'
            processes["temporal"] = process_of(temporal)
        (home / "turnwire.toml").write_text(config)
        flags = ("--config", str(home / "turnwire.toml"), "--db", db, "--listen", "127.0.0.1:0")
        servers = [
            running.enter_context(rig.started("-m", "turnwire_server", "serve", "--log-level", "warning", *flags))
            for _ in range(replicas)
        ]
        # It executes no run, so all of its work is hearing the first one's notifications.
        others = {"idle_replica": [process for process, _ in servers[1:]]} if replicas > 1 else {}
        figures = await drive(servers[0][1], {"turnwire": [servers[0][0]], **others, **processes})
    if postgres:
        figures |= await writes_per_step(db, wal_before)
    return figures


def main() -> None:
    with rig.model_server() as model, Postgres() as postgres, Temporal() as temporal:
        for name, services, replicas in (
            ("SQLite", (None, None), 1),
            ("PostgreSQL", (postgres, None), 1),
            ("PostgreSQL", (postgres, None), 2),
            ("PostgreSQL and Temporal", (postgres, temporal), 1),
            ("PostgreSQL and Temporal", (postgres, temporal), 2),
        ):
            load = os.getloadavg()[0]
            figures = {"load_before": load, **uvloop.run(measure(model, *services, replicas))}
            rounded = {key: round(value, 2) for key, value in figures.items()}
            print(json.dumps({"on": name, "replicas": replicas, **rounded}), flush=True)


if __name__ == "__main__":
    main()
