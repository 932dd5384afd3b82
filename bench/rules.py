"""What rules cost, at the gate and in a backtest: python -m bench.rules [gate | short | long]

It exits 1 if a rule adds 0.3 ms among 16 runs or doubles by call 1,000, or a backtest takes a minute or 200 MB.
"""

import asyncio
import json
import os
import random
import re
import sqlite3
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from functools import wraps
from itertools import count, islice, product
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import Any
from unittest.mock import patch

import uvloop

from bench import rig
from tests.support.servers import Service, write_config
from turnwire import Client, Tier, tool
from turnwire.testing import Call, Request, ScriptedModel
from turnwire_server.calls.evidence_cache import EvidenceCache
from turnwire_server.calls.ordering import CallScheduler
from turnwire_server.session.record_pb2 import Records

RULES = """
[[tool_rules]]
name = "refund-what-was-paid"
match = "refund"
require = "results('look_up_order').exists(r, r.args.order_id == args.order_id && args.cents <= r.json.paid_cents)"
[[tool_rules]]
name = "known-recipients"
match = "send_email"
require = "args.to.all(to, user_said(to) || returned(to, 'search_contacts', 'email'))"
otherwise = "ask"
"""
ALL_FAIL = '[[tool_rules]]\nmatch = "*"\nrequire = "false"'
LOOKUPS = 5
ROUNDS = 15
AT_ONCE = 16
SHAPES = {"16 runs at once": (AT_ONCE, 10), "with a user's message for each call": (AT_ONCE, 1), "a lone run": (1, 10)}
"""How many sessions work at once, and how many calls a run makes."""
STORED_CALLS = 100_000
MOST_ADDED_MS, MOST_GROWTH, MOST_SECONDS, MOST_MEGABYTES = 0.3, 2, 60, 200
WORDS = re.findall(r"[a-z]+", (rig.HERE.parent / "docs/concepts.md").read_text())
ID = re.compile(rb"((?:ses|run|call)_[0-9a-f]{19})[0-9a-f]{5}")


async def look_up_order(order_id: str) -> dict[str, object]:
    items = [{"sku": f"SKU-{each}", "title": "Walnut desk lamp", "quantity": 1, "cents": 4500} for each in range(5)]
    address = {"name": "Ann Lee", "street": "12 Mill Lane", "city": "Leeds", "postcode": "LS1 4AB"}
    return {"order_id": order_id, "status": "delivered", "paid_cents": 22_500, "items": items, "ship_to": address}


async def search_contacts(query: str) -> list[dict[str, str]]:
    return [{"name": f"Person {each}", "email": f"{query}{each}@example.com", "team": "Sales"} for each in range(5)]


async def refund(order_id: str, cents: int) -> str:
    return "Refunded."


async def send_email(to: list[str], subject: str, body: str) -> str:
    return "Sent."


TOOLS = [tool(look_up_order, tier=Tier.READ_ONLY), tool(search_contacts, tier=Tier.READ_ONLY), refund, send_email]


def call_of(turn: int) -> Call:
    """The look-ups come first. An email goes to an address that the user has just typed, and to one never typed."""
    if turn < LOOKUPS:
        return Call("search_contacts", {"query": "abc"[turn // 2]}) if turn % 2 else Call("look_up_order", order(turn))
    if turn % 2:
        return Call("refund", order(LOOKUPS - 1) | {"cents": turn})
    return Call("send_email", {"to": [f"ann{turn}@shop.com", "b3@example.com"], "subject": "Hi", "body": words(turn)})


def order(turn: int) -> dict[str, object]:
    return {"order_id": f"A-{turn}"}


def words(turn: int) -> str:
    return f"Turn {turn}, for ann{turn}@shop.com: " + " ".join(random.Random(turn).choices(WORDS, k=50))


class Shop:
    """A server whose model makes the calls that each session is given."""

    def __init__(self, service: Service, model: ScriptedModel) -> None:
        self.service, self.client, self._model = service, service.client, model
        self._calls: dict[str, list[Call]] = {}
        self._names = count()
        model.script = self._reply

    def _reply(self, request: Request) -> Call | str:
        named = re.search(r"Desk \d+", request.system)
        calls = self._calls[named[0]] if named and request.tools and not request.tools_forbidden else []
        return calls.pop(0) if calls else "Done."

    async def run(self, session_id: str, turns: Sequence[int]) -> str:
        """One message of the user's, and a step for each of these calls."""
        self._calls[name := f"Desk {next(self._names)}"] = list(map(call_of, turns))
        said = words(turns[0]) + "".join(f" ann{turn}@shop.com" for turn in turns[1:])
        result = await self.client.ask(said, session_id=session_id, toolsets=["shop"], instructions=name)
        assert result.receipt.tools.ok == len(turns), result.receipt
        self._model.requests.clear()
        return result.session_id


@asynccontextmanager
async def open_shop(home: Path, rules: str = "") -> AsyncIterator[Shop]:
    """Its small window keeps long sessions quick to play. Rules read what was compacted all the same."""
    with ScriptedModel() as model:
        settings = '[models."scripted:m"]\ncontext_window = 8000\ninput_price = 0\noutput_price = 0'
        async with (
            Service(write_config(home, model, rules + settings), home / "turnwire.db") as service,
            service.client.host("shop", TOOLS),
        ):
            yield Shop(service, model)


class Stopwatch:
    """The CPU of the places where a rule adds work: following commits, and ordering and gating a step's calls."""

    def __init__(self, stack: ExitStack) -> None:
        self.seconds = 0.0
        self.log_reads: list[float] = []
        for owner, name in ((EvidenceCache, "__call__"), (CallScheduler, "advance")):
            stack.enter_context(patch.object(owner, name, self._timed(getattr(owner, name))))
        catch_up = EvidenceCache.catch_up

        async def timed_read(*arguments: Any) -> Any:
            began = time.process_time()
            evidence = await catch_up(*arguments)
            self.log_reads.append(time.process_time() - began)
            return evidence

        stack.enter_context(patch.object(EvidenceCache, "catch_up", timed_read))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*arguments: Any) -> Any:
            began = time.thread_time()
            try:
                return function(*arguments)
            finally:
                self.seconds += time.thread_time() - began

        return timed


async def gate() -> bool:
    """A server with the rules and one without take turns, and so do the two ages of session."""
    costs: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    turns = count(1000)
    async with AsyncExitStack() as stack:
        watch = Stopwatch(stack.enter_context(ExitStack()))
        shops = [
            await stack.enter_async_context(open_shop(stack.enter_context(rig.folder()), each)) for each in (RULES, "")
        ]

        async def play(shop: Shop, session_id: str, calls: Sequence[int], calls_a_run: int) -> str:
            for at in range(0, len(calls), calls_a_run):
                session_id = await shop.run(session_id, calls[at : at + calls_a_run])
            return session_id

        async def cost_ms(shop: Shop, session_ids: Sequence[str], calls_a_run: int) -> float:
            watch.seconds = 0
            await asyncio.gather(*(play(shop, each, list(islice(turns, 10)), calls_a_run) for each in session_ids))
            return 1000 * watch.seconds / (10 * len(session_ids))

        first, old = {}, {}
        for shop in shops:
            first[shop] = session_id = await play(shop, "", range(1000), 1)
            old[shop] = [(await shop.client.fork_session(session_id)).session_id for _ in range(AT_ONCE)]
            for each in old[shop]:
                await shop.run(each, [next(turns)])
        for _, (shape, (at_once, calls_a_run)) in product(range(ROUNDS), SHAPES.items()):
            new = {shop: [await shop.run("", range(LOOKUPS)) for _ in range(at_once)] for shop in shops}
            for age, session_ids in ((10, new), (1000, old)):
                ruled, plain = [await cost_ms(shop, session_ids[shop][:at_once], calls_a_run) for shop in shops]
                costs[shape, age].append(ruled - plain)
        shop = shops[0]
        cold = [new[shop][0], first[shop]]
        await shop.service.restart()
        for session_id in cold:
            await shop.run(session_id, [next(turns)])
    print(f"Milliseconds of CPU that a rule adds to a call: medians of {ROUNDS} rounds")
    is_met = True
    for shape in SHAPES:
        early, late = median(costs[shape, 10]), median(costs[shape, 1000])
        print(f"  {shape:36}{early:.2f} at call 10, {late:.2f} at call 1,000 ({late / early:.1f}x)")
        is_met &= late <= MOST_GROWTH * early
    print("  once, in a session opened cold: {:.0f} and {:.0f}".format(*(1000 * each for each in watch.log_reads[-2:])))
    return is_met and median(costs[next(iter(SHAPES)), 10]) < MOST_ADDED_MS


async def fill(home: Path, calls_each: int) -> None:
    """Plays one real session, and stores copies of its turns under new ids."""
    async with open_shop(home) as shop:
        session_id, ends = "", [0]
        for turn in range(LOOKUPS + 2):
            session_id = await shop.run(session_id, [turn])
            ends.append((await shop.client.get_session(session_id)).last_sequence)
    with closing(sqlite3.connect(home / "turnwire.db")) as db, db:
        rows = db.execute("SELECT sequence, records FROM session_log ORDER BY sequence").fetchall()
        [(info,)] = db.execute("SELECT info FROM sessions")
        db.executescript("DELETE FROM session_log; DELETE FROM sessions")
        turns = [
            [stored for sequence, stored in rows if ends[at] < sequence <= ends[at + 1]] for at in range(len(ends) - 1)
        ]
        for session in range(STORED_CALLS // calls_each):
            new_id = f"{session_id[:-5]}{session:05x}"
            copies = copied(turns, session * calls_each, calls_each, new_id)
            db.executemany("INSERT INTO session_log VALUES (?, ?, ?)", copies)
            columns = "session_id, tenant, user_key, parent_id, sequence, info"
            sql = f"INSERT INTO sessions ({columns}) VALUES (?, 'default', '', '', 1, ?)"
            db.execute(sql, (new_id, info.replace(session_id.encode(), new_id.encode())))


def copied(
    turns: Sequence[Sequence[bytes]], first: int, calls: int, session_id: str
) -> Iterator[tuple[str, int, bytes]]:
    sequences = count(1)
    for turn in range(calls):
        for stored in turns[turn if turn < LOOKUPS else LOOKUPS + (turn - LOOKUPS) % 2]:
            records = Records.FromString(ID.sub(rb"\g<1>%05x" % (first + turn), stored))
            for record in records.records:
                event = record.event
                event.sequence = next(sequences)
                if event.HasField("run_started"):
                    event.run_started.session_id = session_id
                elif event.tool_started.tool_name == "send_email":
                    event.tool_started.arguments_json = call_of(turn).arguments_json
                elif event.message_added.content and event.message_added.content[0].text.startswith("Turn"):
                    event.message_added.content[0].text = words(turn)
            yield session_id, event.sequence, records.SerializeToString()


async def command(home: Path, draft: str, *flags: str) -> tuple[str, bool]:
    """The whole command, from its start to its last line of JSON."""
    (home / "draft.toml").write_text(draft)
    arguments = ["-m", "turnwire_server", "rules", "backtest", str(home / "draft.toml"), "--json", *flags]
    # Its own high-water mark, since that of `wait4` begins at this process's size.
    program = "import atexit, runpy, sys; atexit.register(lambda: sys.stderr.write(open('/proc/self/status').read()));"
    arguments[:2] = ["-c", program + "runpy.run_module('turnwire_server', run_name='__main__')"]
    began, cpu = time.perf_counter(), sum(os.times()[2:4])
    with (home / "report.json").open("w") as out:
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=out, stderr=-1)
        said = (await process.communicate())[1].decode()
    seconds, cpu = time.perf_counter() - began, sum(os.times()[2:4]) - cpu
    assert process.returncode == 0, said
    megabytes = int(said.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    report = json.loads((home / "report.json").read_text())
    assert report["calls"] == STORED_CALLS
    judged, failed = (
        sum(rule["judged"] for rule in report["rules"]),
        sum(len(rule["failed"]) for rule in report["rules"]),
    )
    told = f"{judged:,} judged and {failed:,} failed in {seconds:.0f} s, {cpu:.0f} s of CPU and {megabytes:.0f} MB"
    return told, seconds < MOST_SECONDS and megabytes < MOST_MEGABYTES


async def short_runs(client: Client) -> str:
    seconds = [1000 * each for each in (await rig.converse(client, 200, 1)).run_seconds]
    return f"median {median(seconds):.1f} ms, p99 {quantiles(seconds, n=100)[98]:.1f} ms, mean {fmean(seconds):.1f} ms"


async def backtest(calls_each: int) -> bool:
    print(f"A backtest of {STORED_CALLS // calls_each:,} sessions with {calls_each:,} calls each")
    is_met = True
    with rig.folder() as home:
        await fill(home, calls_each)
        for name, draft in (("the two rules", RULES), ("a rule that all fail", ALL_FAIL)):
            told, is_within = await command(home, draft, "--db", str(home / "turnwire.db"))
            print(f"  {name}: {told}")
            is_met &= is_within
        with rig.model_server("--steps", "2") as url, rig.turnwire(home, bench=url) as server:
            async with Client(server.address) as client:
                await short_runs(client)
                print(f"  two-step runs, alone: {await short_runs(client)}")
                begun = asyncio.Event()
                testing = asyncio.create_task(client.backtest_rules(RULES, on_progress=lambda _: begun.set()))
                await begun.wait()
                print(f"  and beside a backtest: {await short_runs(client)}")
                assert testing.cancel(), "the backtest ended first"
    return is_met


def main(names: Sequence[str]) -> bool:
    measures = {"gate": gate, "short": lambda: backtest(10), "long": lambda: backtest(25_000)}
    met = [uvloop.run(measures[name]()) for name in names or measures]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
