"""Two customers' chats and a scheduled workflow race to refund one order, on two replicas, while a host is killed.

`RACES=100 pytest -m fleet -s tests/promises/fleet/test_races.py` runs more of them, and prints how they went.
"""

import asyncio
import json
import os
import random
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest

from tests.support.events import kind, until
from tests.support.gating import principal
from tests.support.web import ANY_PORT, JWT, http_client, signed
from turnwire import Client, Tier, ToolContext, ToolOutput, tool
from turnwire import v1 as pb
from turnwire.testing import Call

RACES = int(os.environ.get("RACES", "9"))
pytestmark = [pytest.mark.fleet, pytest.mark.timeout(60 + 20 * RACES)]

MOMENTS = ("before", "during", "after")
RACERS = ("ann", "bob", "workflow")
CONFIG = f"""workflows = ["sweep.toml"]
[timeouts]
host_reconnect = 1
[agents.help]
toolsets = ["shop"]
{JWT}{principal("shop")}"""
SWEEP = """cron = "* * * * * *"
toolsets = ["desk", "shop"]

[[steps]]
id = "next"
tool = "next_order"

[[steps]]
id = "pay"
if = "next.json.order_id > 0"
tool = "refund"
args = { order_id = "${next.json.order_id}", reason = "overdue" }
"""


def script(request):
    """Each chat gives its own reason, and the order's id as text, so only the key is common to the three calls."""
    _, asked, words = request.last_text.rpartition("Please refund ")
    if not asked:
        return "I have done what I can."
    order_id, reason = words.split()[:2]
    return Call("refund", {"order_id": order_id, "reason": reason})


class Bank:
    """It pays whatever it is asked to. Only it knows how far a payment has got, so it is what kills the host."""

    def __init__(self):
        self.payments = Counter()
        self.kill_at = {}
        self.killed = asyncio.Queue()

    async def serve(self, reader, writer):
        pid, order_id = map(int, (await reader.readline()).split())
        moment = self.kill_at.pop(order_id, None)
        if moment != "before":
            self.payments[order_id] += 1
        if moment in ("after", None):
            writer.write(b"Paid.\n")
            await reader.read()  # The host hangs up as its tool returns, so the kill races with its report.
        if moment:
            os.kill(pid, signal.SIGKILL)
            self.killed.put_nowait(pid)
        writer.close()


class Shop:
    """Two replicas with a host each, and the shop's staff."""

    def __init__(self, replicas, stack):
        self.replicas, self.bank, self._stack = replicas, Bank(), stack
        self.refused = Counter()
        self._hosts = {}
        self._overdue = asyncio.Queue()

    async def open(self):
        teller = await self._stack.enter_async_context(await asyncio.start_server(self.bank.serve, "127.0.0.1", 0))
        self._bank_port = teller.sockets[0].getsockname()[1]
        self.clients = [Client(each.address, token="shop") for each in self.replicas]
        for client in self.clients:
            await self._stack.enter_async_context(client)
        await asyncio.gather(*map(self._start_host, self.replicas))
        await self.clients[0].host("desk", [self.next_order]).start()

    @tool(tier=Tier.READ_ONLY)
    async def next_order(self, context: ToolContext) -> dict:
        if self._overdue.empty():
            return {"order_id": 0}
        order_id, taken_by = self._overdue.get_nowait()
        assert context.source == pb.RUN_SOURCE_SCHEDULE
        taken_by.set_result(context.run_id)
        return {"order_id": order_id}

    async def race(self, order_id, turns, latecomer=None):
        """All three ask. Routine approvals are given together, but a latecomer's only once the host is dead."""
        self._overdue.put_nowait((order_id, tick := asyncio.Future()))
        run_ids = {"workflow": await tick}
        run_ids["ann"], run_ids["bob"] = await asyncio.gather(
            self._chat(self.replicas[0], "ann", order_id), self._chat(self.replicas[1], "bob", order_id)
        )
        clients = dict(zip(RACERS, [*self.clients, self.clients[order_id % 2]], strict=True))
        runs = {name: await clients[name].attach(run_ids[name]) for name in turns}
        first_asked = {name: await until(run, "approval_requested") for name, run in runs.items()}
        has_died = asyncio.Event()

        async def see_through(name):
            if name == latecomer:
                await has_died.wait()
            await self._decide(runs[name], first_asked[name])
            async for event in runs[name]:
                if kind(event) == "approval_requested":
                    await self._decide(runs[name], event.approval_requested)

        async with asyncio.TaskGroup() as group:
            if order_id in self.bank.kill_at:
                group.create_task(self._replace_dead_host(has_died))
            for name in turns:
                group.create_task(see_through(name))

    async def settle(self, order_id):
        """Someone looks each unknown call up in the bank's books."""
        outcome = "Paid." if self.bank.payments[order_id] else ToolOutput("The bank never had it.", is_error=True)
        for call in [each async for each in self.clients[1].list_calls(state="unknown")]:
            await self.clients[1].resolve_call(call.session_id, call.call_id, outcome)

    async def _decide(self, run, approval):
        if approval.cause == pb.APPROVAL_CAUSE_TIER:
            await run.approve(approval.approval_id)
        else:
            self.refused[pb.ApprovalCause.Name(approval.cause)] += 1
            await run.deny(approval.approval_id)

    async def _chat(self, replica, user, order_id):
        """Returns its run's id, once that waits for the approver."""
        parts = [{"type": "text", "text": f"Please refund {order_id} {user}-asked"}]
        body = {"id": f"order-{order_id}", "messages": [{"id": os.urandom(4).hex(), "role": "user", "parts": parts}]}
        async with http_client(replica, signed(user)) as http:
            stream = (await http.post("/chat/help", json=body)).raise_for_status().text
        return json.loads(stream.partition("data: ")[2].partition("\n")[0])["messageId"]

    async def _start_host(self, replica):
        program = ("-m", "tests.promises.fleet.refund_host", replica.address, str(self._bank_port))
        host = await asyncio.create_subprocess_exec(sys.executable, *program, stdout=-1, cwd=Path(__file__).parents[3])
        self._stack.push_async_callback(end, host)
        self._hosts[host.pid] = host, replica
        assert await host.stdout.readline() == b"ready\n"

    async def _replace_dead_host(self, has_died):
        host, replica = self._hosts.pop(await self.bank.killed.get())
        assert await host.wait() == -signal.SIGKILL
        has_died.set()
        await self._start_host(replica)


async def end(process):
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()


@pytest.fixture
async def shop(spawn, model, on_temporal, tmp_path):
    model.script = script
    (tmp_path / "sweep.toml").write_text(SWEEP)
    replicas = await asyncio.gather(*(spawn(CONFIG + on_temporal, http=ANY_PORT) for _ in range(2)))
    async with AsyncExitStack() as stack:
        await (opened := Shop(replicas, stack)).open()
        yield opened


async def test_an_order_is_paid_once_whoever_wins_and_whenever_its_host_dies(shop):
    chance, stories = random.Random(1), Counter()
    moments = [MOMENTS[number % 3] for number in range(RACES)]
    chance.shuffle(moments)

    async def effects(order_id):
        return [each async for each in shop.clients[0].list_effects(key=order_id)]

    for order_id, moment in enumerate(moments, 1):
        turns = chance.sample(RACERS, 3)
        shop.bank.kill_at[order_id] = moment
        await shop.race(order_id, turns, latecomer=chance.choice([None, turns[-1]]))
        assert shop.bank.payments[order_id] == (moment != "before"), f"order {order_id}, killed {moment} paying"
        [won] = await effects(order_id)
        assert won.state == pb.EFFECT_STATE_UNKNOWN or (moment, won.state) == ("after", pb.EFFECT_STATE_DONE)
        stories.update([f"{won.user_key or 'workflow'} won", f"killed {moment}: {pb.EffectState.Name(won.state)}"])

        # Once the truth is known they all try again, which must pay only if the bank never had the first.
        await shop.settle(order_id)
        await shop.race(order_id, turns)
        assert [each.state for each in await effects(order_id)] == [pb.EFFECT_STATE_DONE]

    assert shop.bank.payments == dict.fromkeys(range(1, RACES + 1), 1)
    assert "Traceback" not in shop.replicas[0].log.read_text()
    print(f"{RACES} orders, {shop.bank.payments.total()} payments", dict(sorted(stories.items())), shop.refused)
