"""How long the console's pages take on a large store: python -m bench.console [RUNS [STEPS]]

One run of STEPS steps and one short one are really made. The short one's rows are then copied, with other ids, times,
users and endings, until the store has RUNS runs over 90 days. It exits with 1 if a page misses its target.
"""

import asyncio
import sqlite3
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx

from bench import rig
from tests.support.browser import chromium
from tests.support.servers import ServerProcess, write_config
from turnwire import Client
from turnwire import v1 as pb
from turnwire.testing import Call, Reply, ScriptedModel
from turnwire_server.session.record_pb2 import Record, Records
from turnwire_server.store.reports import run_lists, usage

DAYS = 90
USERS = 5000
REPEATS = 5
LIST_TARGET_MS = 200
RUN_TARGET_MS = 1000
CONFIG = '[models."scripted:m"]\ncontext_window = 10_000_000\ninput_price = 3\noutput_price = 15\n'


def lists(middle: str) -> list[str]:
    filters = ["", "time=day", "state=dead+letter", "stop=any+failure", "stop=refused", "agent=agent-3", "user=user-7"]
    filters += ["metadata=order=7", "metadata=channel=web", "agent=agent-3&stop=any+failure", f"page={middle}"]
    ended = ("stop=any+failure", "stop=completed", "stop=completed&agent=none", "state=ended&metadata=order=7")
    filters += [f"{each}&{when}" for each in ended for when in ("time=day", "from=2020-01-01")]
    filters += ["rated=down", "state=scheduled"]
    spending = [f"by={by}&days={days}" for days in (14, DAYS) for by in ("day", "model", "agent", "user")]
    pages = {"runs": filters, "sessions": ["", "user=user-7", "q=order", "q=nowhere"], "spending": spending}
    return ["/", "/console/health", *(f"/console/{name}?{each}" for name, queries in pages.items() for each in queries)]


async def make_runs(address: str, model: ScriptedModel, steps: int) -> tuple[pb.RunInfo, str]:
    """Returns the short run, and the long one's id."""
    calls = [Reply(f"Now sum {step}.", [Call("calculator", {"expression": f"{step} + 1"})]) for step in range(1, steps)]
    model.script = ["It is on its way.", *calls, "That was the last."]
    async with Client(address) as client:
        short = await client.ask("Where is my order?")
        long = await client.ask("Add up.", builtin_tools=["calculator"], max_steps=steps)
        assert long.receipt.steps == steps, long.receipt
        return await client.get_run(short.run_id), long.run_id


def copies(short: pb.RunInfo, count: int) -> list[pb.RunInfo]:
    runs = []
    for number in range(count):
        run = pb.RunInfo(name=f"agent-{number % 7}", user_key=f"user-{number % USERS}")
        run.MergeFrom(short)
        run.run_id = f"run_{number:024x}"
        run.session_id = f"ses_{number:024x}"
        run.create_time.seconds -= DAYS * 86400 * (count - number) // count
        run.metadata.update(order=str(number), channel=("web", "email")[number % 2])
        if number % 100 == 0:
            run.state = pb.RUN_STATE_DEAD_LETTER
            run.receipt.stop_reason = pb.STOP_REASON_DEAD_LETTER
        runs.append(run)
    return runs


class Writer:
    """A store's `Connection` with no sync and no thread, to fill it quickly."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    async def execute(self, sql: str, *values: object) -> list[tuple[object, ...]]:
        return self._connection.execute(sql.replace("$", "?"), values).fetchall()

    async def execute_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        self._connection.executemany(sql.replace("$", "?"), rows)


async def store(db: Path, runs: list[pb.RunInfo]) -> None:
    """Each copy's log has only its question and its model call. The store's own code derives the rest from that."""
    said = pb.Message(role=pb.ROLE_USER, content=[pb.Block(text="Where is my order?")])
    ended = pb.ModelCallEnded(usage=pb.Usage(input_tokens=1200, output_tokens=80), cost_usd="0.0048")
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("PRAGMA cache_size = -500000")
        for run in runs:
            events = [
                pb.Event(sequence=1, run_started=pb.RunInfo(name=run.name)),
                pb.Event(sequence=2, message_added=said),
                pb.Event(sequence=3, model_call_started=pb.ModelCallStarted(model=run.model)),
                pb.Event(sequence=4, model_call_ended=ended, time=run.create_time),
            ]
            session = pb.Session(session_id=run.session_id, title="Where is my order?", create_time=run.create_time)
            common = {"session_id": run.session_id, "tenant": "default", "user_key": run.user_key}
            log = Records(records=[Record(event=event) for event in events]).SerializeToString()
            listed = {"sort_key": run_lists.sort_key(run), "name": run.name, "stop_reason": run.receipt.stop_reason}
            listed["end_key"] = run_lists.end_key(run.run_id, run.create_time.ToMicroseconds())
            own = {"run_id": run.run_id, "parent_id": "", "state": run.state, "info": run.SerializeToString()}
            for table, row in {
                "sessions": common | {"parent_id": "", "sequence": 4, "info": session.SerializeToString()},
                "session_log": {"session_id": run.session_id, "sequence": 4, "records": log},
                "search_text": common
                | {"entry_id": f"said_{run.run_id}", "sequence": 2, "folded": "where is my order?"},
                "runs": common | listed | own,
            }.items():
                connection.execute(f"INSERT INTO {table} ({','.join(row)}) VALUES (:{', :'.join(row)})", row)
        await run_lists.index_metadata(Writer(connection), [("default", run) for run in runs])
        await usage.add_from_format_1(Writer(connection))


async def timed(name: str, target_ms: int, action: Callable[[], Awaitable[object]]) -> bool:
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        await action()
        times.append(1000 * (time.perf_counter() - began))
    median = statistics.median(times)
    print(f"{median:7.0f} {max(times):7.0f}  {name}{'  MISSED' if median > target_ms else ''}")
    return median <= target_ms


async def get(http: httpx.AsyncClient, address: str) -> None:
    (await http.get(address)).raise_for_status()


async def main(count: int = 100_000, steps: int = 1000) -> int:
    with rig.folder() as home, ScriptedModel() as model:
        db = home / "turnwire.db"
        server = ServerProcess(write_config(home, model, CONFIG), db, home / "server.log", http="127.0.0.1:0")
        async with server:
            short, long_id = await make_runs(server.address, model, steps)
        runs = copies(short, count)
        await store(db, runs)
        async with server, httpx.AsyncClient(base_url=f"http://{server.http_address}", trust_env=False) as http:
            print(f"{count:,} runs, {USERS:,} users, SQLite. Milliseconds, of {REPEATS} tries:\n median   worst")
            pages = lists(run_lists.sort_key(runs[count // 2]))
            met = [await timed(address, LIST_TARGET_MS, partial(get, http, address)) for address in pages]
            async with chromium() as browser:
                page = await browser.new_page()

                async def open_run() -> None:
                    await page.goto(f"http://{server.http_address}/console/runs/{long_id}")
                    await page.evaluate("new Promise(requestAnimationFrame)")

                met.append(await timed(f"a run of {steps:,} steps, opened in Chromium", RUN_TARGET_MS, open_run))
                assert await page.get_by_text("That was the last.").is_visible()
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*map(int, sys.argv[1:]))))
