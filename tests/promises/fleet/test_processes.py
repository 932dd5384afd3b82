"""Replicas as real processes, on PostgreSQL and Temporal: killed, frozen and restarted."""

import asyncio
import json
import signal
import time
from collections import Counter
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.events import of, replay, statuses, until
from tests.support.logs import until_logged
from tests.support.promises import check_session
from tests.support.stores import eventually
from turnwire import Client, ToolContext, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply

pytestmark = pytest.mark.fleet


class Bank:
    """`pay` is not idempotent. It waits until `open` is set."""

    def __init__(self):
        self.received, self.called, self.open = [], asyncio.Event(), asyncio.Event()

        @tool
        async def pay(context: ToolContext) -> str:
            self.received.append(context.call_id)
            self.called.set()
            await self.open.wait()
            return "paid"

        self.tools = [pay]


@pytest.fixture
def replicas(spawn, on_temporal):
    async def start(count, extra="", with_temporal=True):
        return await asyncio.gather(*(spawn(f"{extra}\n{on_temporal * with_temporal}") for _ in range(count)))

    return start


def executing_first(replicas, model):
    """The replica that is executing is the one with a connection to the model."""

    def connections(replica):
        open_ones = psutil.Process(replica.process.pid).net_connections()
        return sum(bool(each.raddr) and each.raddr.port == urlsplit(model.base_url).port for each in open_ones)

    assert sorted(map(connections, replicas)) == [0] * (len(replicas) - 1) + [1]
    return sorted(replicas, key=connections, reverse=True)


def any_of(replicas):
    """An address that gRPC resolves to whichever replica answers."""
    return "ipv4:" + ",".join(replica.address for replica in replicas)


async def start_with(bank, replica):
    async with Client(replica.address) as client, client.host("bank", bank.tools):
        return await client.start("go", toolsets=["bank"])


@pytest.mark.parametrize("with_temporal", [True, False])
async def test_it_runs_on_a_is_steered_through_b_calls_a_host_on_c_and_outlives_a(replicas, model, with_temporal):
    bank, gate, three = Bank(), Gate(), await replicas(3, with_temporal=with_temporal)
    model.script = [Reply("thinking aloud", hold=gate), Call("pay", {}), "done"]
    ack = await start_with(bank, three[0])
    await gate.reached()
    a, b, c = executing_first(three, model)

    async with Client(b.address) as watcher, Client(c.address) as host, host.host("bank", bank.tools):
        run, seen = await watcher.attach(ack.run_id), []
        assert "thinking aloud".startswith((await until(run, "text_delta", seen)).text)
        await run.steer("pay now")
        gate.open()
        await bank.called.wait()
        assert model.requests[1].last_text.endswith("pay now")

        await a.kill()
        killed_at = time.monotonic()
        bank.open.set()
        seen += [event async for event in run]
        print(f"finished {time.monotonic() - killed_at:.1f} s after the kill")
        assert time.monotonic() - killed_at < 15
        events = await check_session(watcher, ack.session_id)
    assert [event for event in seen if event.sequence] == events
    [ended] = of(events, "run_ended")
    assert (ended.text, ended.receipt.attempts, statuses(events), len(bank.received)) == ("done", 2, ["ok"], 1)


@pytest.mark.parametrize("with_temporal", [True, False])
async def test_a_frozen_replica_that_wakes_after_takeover_writes_and_dispatches_nothing(replicas, model, with_temporal):
    bank, stale, current, two = Bank(), Gate(), Gate(), await replicas(2, "[timeouts]\nlease = 2", with_temporal)
    bank.open.set()
    model.script = [Reply("paying", calls=[Call("pay", {})], hold=stale), Reply("no need to pay", hold=current)]
    ack = await start_with(bank, two[0])
    await stale.reached()
    a, b = executing_first(two, model)

    async with Client(a.address) as host, host.host("bank", bank.tools), Client(b.address) as client:
        a.process.send_signal(signal.SIGSTOP)
        try:
            # All of its reply waits in its socket, and a host is at hand.
            stale.open()
            await current.reached()
            before = await replay(client, ack.session_id)
        finally:
            a.process.send_signal(signal.SIGCONT)
        await host.get_run(ack.run_id)
        # A drain waits for every attempt that the replica has.
        assert await a.kill(signal.SIGTERM) == 0
        assert await replay(client, ack.session_id) == before
        current.open()
        assert (await (await client.attach(ack.run_id)).result()).text == "no need to pay"
        assert of(await check_session(client, ack.session_id), "tool_dispatched") == []
        await host.close(grace=0)
    assert (bank.received, len(model.requests)) == ([], 2)


@pytest.mark.timeout(240)
async def test_fifty_runs_survive_a_rolling_restart_and_restarts_of_both_services(replicas, model, postgres, temporal):
    two, received = await replicas(2), []
    disruptions = [*two, postgres, temporal]
    arrived = [asyncio.Barrier(51) for _ in disruptions]
    model.script = lambda request: Call("pay", {"step": request.step}) if request.step < len(disruptions) else "done"

    @tool
    async def pay(step: int, context: ToolContext) -> str:
        received.append(context.call_id)
        await arrived[step].wait()
        # Results, and the steps that follow them, come before, during and after the disruption.
        await asyncio.sleep(received.index(context.call_id) % 50 / 25)
        return f"paid {step}"

    async with Client(any_of(two)) as client:
        runs = await asyncio.gather(*(client.run("go", tools=[pay]) for _ in range(50)))
        for victim, all_in_a_call in zip(disruptions, arrived, strict=True):
            await all_in_a_call.wait()
            print(time.strftime("%X"), "restarting", type(victim).__name__)
            if victim in two:
                assert await victim.kill(signal.SIGTERM) == 0
                await victim.start()
            else:
                # SIGQUIT makes PostgreSQL stop as in a crash.
                await asyncio.to_thread(victim.stop, signal.SIGQUIT if victim is postgres else signal.SIGKILL)
                await asyncio.to_thread(victim.start)
        results = await asyncio.gather(*(run.result() for run in runs))
        assert {(each.text, each.receipt.stop_reason) for each in results} == {("done", pb.STOP_REASON_COMPLETED)}
        outcomes = Counter()
        for run in runs:
            outcomes.update(statuses(await check_session(client, run.session_id)))
    assert len(set(received)) == len(received) == 200
    assert outcomes == {"ok": 200}
    assert "Traceback" not in two[0].log.read_text()


async def test_temporals_own_log_stays_off_stdout(spawn, on_temporal):
    replica = await spawn(f'{on_temporal}namespace = "misspelt"')  # The first line there must be the server's.

    async def has_said_why():
        return "Namespace misspelt" in replica.log.read_text()

    await eventually(has_said_why)
    await replica.kill(signal.SIGTERM)
    assert await replica.process.stdout.read() == b""
    assert all(json.loads(line)["level"] for line in replica.log.read_text().splitlines())


async def test_the_log_does_not_show_a_password_given_as_a_parameter(spawn, postgres, postgres_url):
    replica = await spawn()
    await until_logged(replica, "serving")  # A thread writes the log, so it can lag behind the line on stdout.
    await replica.kill()
    replica.db = f"{postgres_url.replace(f':{postgres.password}@', '@')}?password={postgres.password}"
    await replica.start()
    await until_logged(replica, "serving", count=2)
    log = replica.log.read_text()
    name = f"the PostgreSQL database {postgres_url.rpartition('/')[2]} on 127.0.0.1:{postgres.port} "
    assert log.count(name) == 2 and postgres.password not in log
