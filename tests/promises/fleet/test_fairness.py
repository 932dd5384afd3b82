"""Under every scheduler: places for running runs, tenants' turns, the backlog, rate limits and quarantine."""

import asyncio
import os
import signal
import time
from collections import deque

import grpc
import pytest

from tests.promises.fleet.test_scheduler_contract import db  # noqa: F401
from turnwire import Client, TurnwireError
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply

TENANTS = "".join(
    f'[principals.{name}]\ntenant = "{name}"\nscopes = ["run", "read"]\ntoken = "{name}-token-0123456789"\n'
    for name in ("busy", "quiet")
)


async def results(client, acks):
    return [await (await client.attach(ack.run_id)).result() for ack in acks]


async def count(client, state):
    return len([run async for run in client.list_runs(state=state)])


async def test_of_50_starts_2_run_and_the_rest_wait(serve, model, scheduler):
    client, gate = (await serve(f"[limits]\nmax_running_runs = 2\n{scheduler}")).client, Gate()
    model.script = lambda request: Reply("ok", hold=gate)
    acks = await asyncio.gather(*(client.start("go") for _ in range(50)))
    while len(model.requests) < 2:
        await asyncio.sleep(0.01)
    assert (await count(client, "running"), await count(client, "ready"), len(model.requests)) == (2, 48, 2)
    waiting = await anext(client.list_runs(state="ready"))
    await client.send(pb.Command(run_id=waiting.run_id, abort=pb.Stop()))
    assert (await client.get_run(waiting.run_id)).receipt.stop_reason == pb.STOP_REASON_ABORTED
    gate.open()
    assert sorted(each.text for each in await results(client, acks)) == ["", *["ok"] * 49]


async def test_sub_agents_use_their_parents_place(serve, model, scheduler):
    def script(request):
        if "delegate" not in request.tools:
            return "42"
        return " ".join(request.results) or Reply(calls=[Call("delegate", {"task": f"part {n}"}) for n in range(2)])

    model.script = script
    client = (await serve(f"[limits]\nmax_running_runs = 1\n{scheduler}")).client
    answers = await asyncio.gather(*(client.ask("go", builtin_tools=["delegate"]) for _ in range(3)))
    assert [each.text for each in answers] == ["42 42"] * 3


async def test_another_tenants_run_is_served_in_its_turn(serve, model, scheduler):
    service = await serve(f"{TENANTS}[limits]\nmax_running_runs = 1\n{scheduler}", token="busy-token-0123456789")
    gate = Gate()
    model.script = lambda request: Reply("ok", hold=gate)
    acks = [await service.client.start("busy") for _ in range(20)]
    async with Client(service.address, token="quiet-token-0123456789") as quiet:
        run = await quiet.run("quiet")
        gate.open()
        await run.result()
    await results(service.client, acks)
    assert [request.last_text for request in model.requests].index("quiet") < 20


@pytest.mark.slow
async def test_past_the_backlog_a_start_is_told_when_to_come_back_and_the_sdk_does(serve, model, scheduler):
    limits = "[limits]\nmax_running_runs = 1\nmax_waiting_runs = 2\n"
    service, gate = await serve(f"{TENANTS}{limits}{scheduler}", token="busy-token-0123456789"), Gate()
    model.script = lambda request: Reply("ok", hold=gate)
    await service.client.start("go")
    await gate.reached()
    acks = [await service.client.start("go", request_id=f"start-{number}") for number in range(2)]
    patient = asyncio.create_task(service.client.run("go"))
    async with Client(service.address, token="busy-token-0123456789", reconnect_timeout=0.5) as hasty:
        with pytest.raises(TurnwireError) as refused:
            await hasty.ask("go")
        assert await hasty.start("go", request_id="start-1") == acks[1]
    error = refused.value
    assert (error.code, error.reason, error.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "BACKLOG_FULL", 1)
    async with Client(service.address, token="quiet-token-0123456789", reconnect_timeout=0.5) as quiet:
        await quiet.start("go")
    assert not patient.done()
    gate.open()
    assert (await (await patient).result()).text == "ok"


async def test_a_draining_server_hands_on_its_waiting_runs(serve, model, scheduler):
    lease = 3 if scheduler else 600  # Temporal holds a task that it gave to a stopping replica for as long as a lease.
    config, gate = f"[limits]\nmax_running_runs = 1\n[timeouts]\ndrain = 0.1\nlease = {lease}\n{scheduler}", Gate()
    model.script = [Reply("cut", hold=gate), *["done"] * 3]
    first = await serve(config)
    acks = [await first.client.start("go") for _ in range(3)]
    await gate.reached()
    await first.stop()
    assert [each.text for each in await results((await serve(config)).client, acks)] == ["done"] * 3


@pytest.mark.slow
async def test_every_run_gets_through_a_rate_limit(serve, model, scheduler):
    accepted = deque(maxlen=20)

    def twenty_a_second(request):
        if len(accepted) == 20 and time.monotonic() - accepted[0] < 1:
            return Failure(429, retry_after=1)
        accepted.append(time.monotonic())
        return "ok"

    model.script = twenty_a_second
    client = (await serve(scheduler)).client
    answers = await asyncio.gather(*(client.ask("go") for _ in range(50)))
    assert [each.text for each in answers] == ["ok"] * 50
    assert sum(each.receipt.model_calls for each in answers) == len(model.requests) <= 100


@pytest.mark.fleet
async def test_a_run_that_keeps_killing_its_server_is_quarantined_alone(spawn, model, scheduler):
    server, gate = await spawn(f"[timeouts]\nlease = 1\n{scheduler}"), Gate()
    kills = []

    def script(request):
        if request.last_text != "poison":
            return Reply("fine", hold=gate)
        kills.append(server.process.pid)
        os.kill(server.process.pid, signal.SIGKILL)
        return Reply("too late", hold=gate)

    async def restart_whenever_it_dies():
        while True:
            await server.process.wait()
            await server.start()

    model.script = script
    restarting = asyncio.create_task(restart_whenever_it_dies())
    try:
        async with Client(server.address) as client:
            bystanders = [await client.start("innocent")]
            await gate.reached()
            receipt = (await client.ask("poison")).receipt
            assert (receipt.stop_reason, receipt.error.cause) == (
                pb.STOP_REASON_DEAD_LETTER,
                pb.FAILURE_CAUSE_WORKER_LOST,
            )
            assert "quarantined" in receipt.error.message and len(kills) == 5
            gate.open()
            assert [each.text for each in await results(client, bystanders)] == ["fine"]
            assert await client.retry_dead_letters() == []
    finally:
        restarting.cancel()
