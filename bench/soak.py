"""Kills, terminates and freezes busy servers and tool hosts, and checks that nothing is lost, repeated or stuck.

Run it from the repository's root: `python -m bench.soak`. It exits 1 if a promise was broken.
"""

import argparse
import asyncio
import itertools
import math
import random
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.soak_faults import Faults, any_of, executions, refunds
from scripts.fleet import Postgres, Temporal
from tests.support import promises
from tests.support.events import kind, of, replay, results
from tests.support.servers import ServerProcess, write_config
from turnwire import Client, Run, TurnwireError, text_of
from turnwire import v1 as pb
from turnwire.testing import Call, Reply, Request, ScriptedModel
from turnwire_server.util.wording import short_name

# Shorter than the longest freeze, so that frozen processes wake to find themselves given up.
IMPATIENT = "[timeouts]\nlease = 1\nhost_reconnect = 2\ntool_call = 2\ncancel = 0.3\n"
RIVALS = 3
"""How many runs, started one after another, try to refund each order."""
INTERRUPTIONS = {"steer": 2, "abort": 1, "": 7}
"""How often a run gets each, at one of its dispatches."""
HOSTS = 4
REPLICAS = 2
STUCK_SECONDS = 120


def steps_for(order_id: str) -> list[list[Call]]:
    """No two are identical, since the server would answer a repeat itself."""
    return [
        [Call("refund_order", {"order_id": order_id})],
        [Call("look"), Call("pay"), Call("pay", {"cents": 2})],
        [Call("refund", {"cents": 3})],
        [Call("pay", {"cents": 4})],
    ]


def script(request: Request) -> Reply:
    steps = steps_for(request.messages[0].text.split()[2])
    return Reply("Working on it.", steps[request.step] if request.step < len(steps) else (), delay=0.01)


@dataclass
class Heard:
    """All that the server told one run's caller."""

    session_id: str
    events: list[pb.Event] = field(default_factory=list)
    input_ids: list[str] = field(default_factory=list)


class Callers:
    """Starts runs, approves all their calls but an order's second refund, and steers or aborts some."""

    def __init__(self, client: Client, seed: int) -> None:
        self.runs: list[Heard] = []
        self._client = client
        self._random = random.Random(seed)
        self._numbers = itertools.count()

    async def keep_a_run_going(self, faults: Faults) -> None:
        while faults.going_on:
            order_id = str(next(self._numbers) // RIVALS)
            run = await self._client.run(f"Refund order {order_id} and settle the account.", toolsets=["bank"])
            self.runs.append(heard := Heard(run.session_id))
            [interruption] = self._random.choices(list(INTERRUPTIONS), list(INTERRUPTIONS.values()))
            dispatches_left = self._random.randint(1, sum(map(len, steps_for(order_id))))
            async for event in run:
                if event.sequence:
                    heard.events.append(event)
                dispatches_left -= kind(event) == "tool_dispatched"
                try:
                    if kind(event) == "tool_dispatched" and not dispatches_left:
                        await _interrupt(run, interruption, heard)
                    elif kind(event) == "approval_requested":
                        await _decide(run, event.approval_requested, heard)
                except TurnwireError as error:
                    if error.reason not in ("RUN_ENDED", "APPROVAL_SETTLED"):
                        raise


async def _decide(run: Run, approval: pb.Approval, heard: Heard) -> None:
    if approval.tool_name == "refund_order":  # It has no tier, so only the ledger asks about it.
        await run.deny(approval.approval_id)
    else:
        heard.input_ids.append((await run.follow_up("And confirm it.")).input_id)
        await run.approve(approval.approval_id)


async def _interrupt(run: Run, interruption: str, heard: Heard) -> None:
    if interruption == "steer":
        heard.input_ids.append((await run.steer("Be quick.")).input_id)
    elif interruption == "abort":
        await run.abort()


class Audit:
    """Compares what callers heard and what tools did with the log. Each count of `broken` should be 0."""

    def __init__(self, ledger: Path, orderly: bool) -> None:
        self.figures = Counter[str]()
        self.broken = Counter[str]()
        self._ledger = ledger
        self._orderly = orderly

    def add(self, heard: Heard, stored: list[pb.Event]) -> None:
        broken = self._check(heard, stored)
        self.broken.update(broken)
        if any(broken.values()):
            print(f"{heard.session_id}: {', '.join(name for name in broken if broken[name])}", file=sys.stderr)
            print("   ", " ".join(map(_summary, stored)), file=sys.stderr)

    def _check(self, heard: Heard, stored: list[pb.Event]) -> dict[str, int]:
        if not of(heard.events, "run_ended"):
            return {"runs stuck": 1}
        receipt = heard.events[-1].run_ended.receipt
        ran = executions(self._ledger, heard.session_id)
        ended = results(stored)
        told = [each for each in stored[: heard.events[-1].sequence] if each.run_id]
        effects = [ran[each.call_id] for each in ended if each.tool_name != "look" and ran[each.call_id]]
        settled = {each.input_id for each in of(stored, "input_applied") + of(stored, "input_discarded")}
        held = [each.cause for each in of(stored, "approval_requested") if each.tool_name == "refund_order"]
        self.figures.update(
            {
                "runs": 1,
                f"runs that ended {short_name(pb.StopReason, receipt.stop_reason)}": 1,
                "steers": sum(each.steer for each in of(stored, "input_queued")),
                "attempts cut short": len(of(stored, "retry_scheduled")),
                "events acknowledged": len(heard.events),
                "model calls": receipt.model_calls,
                "tool calls": receipt.tools.total,
                "non-idempotent calls run": len(effects),
                "calls handed back": len(of(stored, "tool_handed_back")),
                "calls that ended unknown": receipt.tools.unknown,
                "refunds held while a rival's was in flight or unknown": held.count(pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME),
                "refunds held after a rival's was done": held.count(pb.APPROVAL_CAUSE_REPEAT),
            }
        )
        broken = {
            "runs stuck": 0,
            "acknowledged events lost": sum(
                stored[each.sequence - 1 : each.sequence] != [each] for each in heard.events
            ),
            "events that a caller missed": len(told) - len(heard.events),
            "acknowledged inputs lost": len(set(heard.input_ids) - settled),
            "non-idempotent calls repeated": sum(effects) - len(effects),
            "calls skipped as repeats": sum(bool(each.result.repeat_of_call_id) for each in of(stored, "tool_ended")),
            "calls that ran and are said not to": sum(
                _denies_running(each) and ran[each.call_id] > 0 for each in ended
            ),
            "calls that are OK and never ran": sum(
                each.status == pb.TOOL_STATUS_OK and not ran[each.call_id] for each in ended
            ),
            "sessions that break another promise": int(not _keeps_promises(heard.session_id, stored)),
        }
        if self._orderly:
            broken["calls that failed or are unknown"] = (
                receipt.tools.error + receipt.tools.timeout + receipt.tools.unknown
            )
            broken["runs that failed"] = int(
                receipt.stop_reason not in (pb.STOP_REASON_COMPLETED, pb.STOP_REASON_ABORTED)
            )
        return broken


def _denies_running(result: pb.ToolResult) -> bool:
    return result.status in promises.NEVER_RAN or text_of(result.content).startswith("Not run")


def _summary(event: pb.Event) -> str:
    return (
        f"tool_ended({text_of(event.tool_ended.result.content)[:60]})" if kind(event) == "tool_ended" else kind(event)
    )


def _keeps_promises(session_id: str, events: list[pb.Event]) -> bool:
    try:
        promises.check(events, idempotent={"look"})
    except AssertionError as broken:
        print(f"{session_id}: {broken}", file=sys.stderr)
        return False
    return True


async def soak(folder: Path, model: ScriptedModel, db: str, settings: str, options: argparse.Namespace) -> bool:
    began = time.monotonic()
    log = folder / "server.log"
    ledger = folder / "ledger"
    ledger.mkdir()
    config = write_config(folder, model, settings)
    audit = Audit(ledger, options.orderly)
    async with AsyncExitStack() as running:
        servers = [ServerProcess(config, db, log) for _ in range(REPLICAS if options.fleet else 1)]
        for server in servers:
            await running.enter_async_context(server)
        # On a busy machine, a start can go unanswered through many short lives of the server.
        client = await running.enter_async_context(Client(any_of(servers), reconnect_timeout=math.inf))
        await client.list_kill_switches()
        faults = Faults(servers, ledger, options.faults, options.seed, options.orderly)
        running.push_async_callback(faults.stop_hosts)
        hosts = [await faults.start_host() for _ in range(HOSTS)]
        callers = Callers(client, options.seed)
        async with asyncio.TaskGroup() as group:
            calling = [group.create_task(callers.keep_a_run_going(faults)) for _ in range(options.runs)]
            await asyncio.gather(*map(faults.strike_host, hosts), *map(faults.strike_server, servers))
            print(f"the faults took {time.monotonic() - began:.0f} s; waiting for the runs", file=sys.stderr)
            _, stuck = await asyncio.wait(calling, timeout=STUCK_SECONDS)
            for task in stuck:
                task.cancel()
        for heard in callers.runs:
            audit.add(heard, await replay(client, heard.session_id))
        audit.broken["runs started twice"] = len([each async for each in client.list_runs()]) - len(callers.runs)
    paid = refunds(ledger)
    audit.figures["orders refunded"] = len(paid)
    audit.broken["orders refunded twice"] = sum(times > 1 for times in paid.values())
    audit.broken["model requests on no receipt"] = max(0, len(model.requests) - audit.figures["model calls"])
    audit.broken["requests that a provider would refuse"] = len(model.rejections)
    audit.broken["processes that exited badly"] = faults.bad_exits
    audit.broken["tracebacks in the servers' log"] = log.read_text().count("Traceback")
    where = f"{REPLICAS} replicas on PostgreSQL and Temporal" if options.fleet else "SQLite"
    print(f"{where}, {options.runs} runs at once, seed {options.seed}, {time.monotonic() - began:.0f} s")
    for name, count in (*sorted(faults.dealt.items()), *audit.figures.items(), *audit.broken.items()):
        print(f"{count:>9,}  {name}")
    if "Traceback" in (text := log.read_text()):
        print(text[text.index("Traceback") :][:10_000], file=sys.stderr)
    return not any(audit.broken.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=30, help="how many to keep going at once")
    parser.add_argument("--faults", type=int, default=100, help="how many signals to send in all")
    parser.add_argument("--fleet", action="store_true", help="use replicas on PostgreSQL and Temporal, and not SQLite")
    parser.add_argument("--orderly", action="store_true", help="only deploy, by SIGTERM; then no call may fail")
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults and their times")
    parser.add_argument("--limit", type=float, default=1800, help="seconds after which the soak fails")
    options = parser.parse_args()
    with ExitStack() as running:
        folder = Path(running.enter_context(TemporaryDirectory()))
        model = running.enter_context(ScriptedModel(script))
        db = str(folder / "turnwire.db")
        settings = "" if options.orderly else IMPATIENT
        if options.fleet:
            db = running.enter_context(Postgres()).url()
            settings += f'[temporal]\naddress = "{running.enter_context(Temporal()).address}"\n'
        try:
            kept = asyncio.run(asyncio.wait_for(soak(folder, model, db, settings, options), options.limit))
        except TimeoutError:
            sys.exit(f"the soak had not ended after {options.limit:g} s")
    sys.exit(not kept)


if __name__ == "__main__":
    main()
