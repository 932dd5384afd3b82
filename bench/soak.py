"""Kills a busy server again and again, and checks that nothing acknowledged was lost and nothing was paid twice.

Run it from the repository's root: `python -m bench.soak`. It exits 1 if a promise was broken.
"""

import argparse
import asyncio
import math
import random
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import promises
from tests.support.events import kind, of, replay
from tests.support.servers import ServerProcess, write_config
from turnwire import Client, Tier, Tool, ToolContext, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply, Request, ScriptedModel

SETTINGS = "[timeouts]\nlease = 1"
UPTIME_SECONDS = (0.2, 4.0)
STEPS = ([Call("look"), Call("pay"), Call("pay", {"cents": 2})], [Call("refund", {"cents": 3})], [Call("pay")])


def script(request: Request) -> Reply:
    return Reply("Working on it.", STEPS[request.step] if request.step < len(STEPS) else (), delay=0.01)


@dataclass
class Heard:
    """All that the server told one run's caller."""

    session_id: str
    events: list[pb.Event] = field(default_factory=list)
    input_ids: list[str] = field(default_factory=list)


class Soak:
    def __init__(self, client: Client, seed: int) -> None:
        self.client = client
        self.seed = seed
        self.killing = True
        self.runs: list[Heard] = []
        self.ran: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        """By session: how often each (tool, call id) really ran."""

    def tools(self) -> list[Tool[..., object]]:
        delays = random.Random(self.seed)

        async def act(context: ToolContext, cents: int = 1) -> str:
            self.ran[context.session_id][context.tool_name, context.call_id] += 1
            await asyncio.sleep(delays.uniform(0, 0.5))
            return "ok"

        look = tool(name="look", tier=Tier.READ_ONLY)
        refund = tool(name="refund", tier=Tier.ALWAYS_CONFIRM)
        return [look(act), tool(name="pay")(act), refund(act)]

    async def keep_a_run_going(self) -> None:
        while self.killing:
            run = await self.client.run("Settle the account.", toolsets=["bank"])
            self.runs.append(heard := Heard(run.session_id))
            async for event in run:
                if event.sequence:
                    heard.events.append(event)
                if kind(event) == "approval_requested":
                    heard.input_ids.append((await run.follow_up("And confirm it.")).input_id)
                    await run.approve(event.approval_requested.approval_id)

    async def kill(self, server: ServerProcess, times: int) -> None:
        moments = random.Random(self.seed)
        for number in range(1, times + 1):
            await asyncio.sleep(moments.uniform(*UPTIME_SECONDS))
            await server.kill()
            print(f"kill {number} of {times}, {len(self.runs)} runs started", file=sys.stderr)
            await server.start()
        self.killing = False

    async def audit(self) -> tuple[Counter[str], Counter[str]]:
        """The figures, and the faults, which should all be 0."""
        figures = Counter[str]()
        faults = Counter[str]()
        for heard in self.runs:
            stored = await replay(self.client, heard.session_id)
            receipt = stored[-1].run_ended.receipt
            applied = {each.input_id for each in of(stored, "input_applied")}
            effects = [times for (name, _), times in self.ran[heard.session_id].items() if name != "look"]
            figures["runs"] += 1
            figures["runs completed"] += receipt.stop_reason == pb.STOP_REASON_COMPLETED
            figures["attempts cut short"] += len(of(stored, "retry_scheduled"))
            figures["events acknowledged"] += len(heard.events)
            figures["commands acknowledged"] += 2 * len(heard.input_ids)
            figures["model calls"] += receipt.model_calls
            figures["model calls with no usage"] += receipt.usage.unreported_calls
            figures["tool calls"] += receipt.tools.total
            figures["non-idempotent calls run"] += len(effects)
            figures["calls that ended unknown"] += receipt.tools.unknown
            faults["acknowledged events lost"] += sum(
                stored[event.sequence - 1 : event.sequence] != [event] for event in heard.events
            )
            faults["events that a caller missed"] += max(0, len(stored) - len(heard.events))
            faults["acknowledged inputs lost"] += len(set(heard.input_ids) - applied)
            faults["non-idempotent calls repeated"] += sum(effects) - len(effects)
            faults["sessions that break another promise"] += not _keeps_promises(heard.session_id, stored)
        faults["runs started twice"] = len([each async for each in self.client.list_runs()]) - len(self.runs)
        return figures, faults


def _keeps_promises(session_id: str, events: list[pb.Event]) -> bool:
    try:
        promises.check(events, idempotent={"look"})
    except AssertionError as broken:
        print(f"{session_id}: {broken}", file=sys.stderr)
        return False
    return True


async def soak(folder: Path, model: ScriptedModel, runs: int, kills: int, seed: int) -> bool:
    began = time.monotonic()
    log = folder / "server.log"
    async with (
        ServerProcess(write_config(folder, model, SETTINGS), folder / "turnwire.db", log) as server,
        # On a busy machine, a start can go unanswered through many short lives of the server.
        Client(server.address, reconnect_timeout=math.inf) as client,
    ):
        trial = Soak(client, seed)
        await client.host("bank", trial.tools()).start()
        await asyncio.gather(trial.kill(server, kills), *(trial.keep_a_run_going() for _ in range(runs)))
        figures, faults = await trial.audit()
    faults["model requests on no receipt"] = max(0, len(model.requests) - figures["model calls"])
    faults["requests that a provider would refuse"] = len(model.rejections)
    faults["tracebacks in the server's log"] = log.read_text().count("Traceback")
    print(f"{runs} concurrent runs, {kills} SIGKILLs, seed {seed}, {time.monotonic() - began:.0f} s")
    for name, count in (*figures.items(), *faults.items()):
        print(f"{count:>9,}  {name}")
    if faults.total():
        print(log.read_text()[-10_000:], file=sys.stderr)
    return not any(faults.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="how many to keep going at once")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1, help="chooses how long the server lives each time")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which the soak fails")
    options = parser.parse_args()
    with TemporaryDirectory() as folder, ScriptedModel(script) as model:
        trial = soak(Path(folder), model, options.runs, options.kills, options.seed)
        try:
            kept = asyncio.run(asyncio.wait_for(trial, options.limit))
        except TimeoutError:
            sys.exit(f"the runs had not all ended after {options.limit:g} s")
    sys.exit(not kept)


if __name__ == "__main__":
    main()
