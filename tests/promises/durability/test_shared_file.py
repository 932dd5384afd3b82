"""Two servers on one SQLite file."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from tests.support.events import of, statuses, until
from tests.support.faults import LEASE, QUICK_STOP
from tests.support.promises import check_session
from turnwire import Client, ToolContext, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply
from turnwire_server.app import Server
from turnwire_server.config import load_config
from turnwire_server.util.errors import ConfigError


def query(db, sql):
    with closing(sqlite3.connect(db)) as connection, connection:
        return connection.execute(sql).fetchall()


async def test_requests_sent_to_both_servers_run_once(serve, model, db):
    paid = []

    @tool
    async def pay(context: ToolContext) -> str:
        paid.append(context.run_id)
        return "paid"

    clients = [(await serve()).client for _ in range(2)]
    for client in clients:
        await client.host("bank", [pay]).start()
    model.script = lambda request: "done" if request.step else Call("pay")
    asks = (client.ask("go", toolsets=["bank"], request_id=str(n)) for n in range(20) for client in clients)
    answers = await asyncio.gather(*asks)
    assert sorted(paid) == sorted({answer.run_id for answer in answers}) and len(paid) == 20
    for answer in answers[::2]:
        assert statuses(await check_session(clients[1], answer.session_id)) == ["ok"]
    assert query(db, "PRAGMA integrity_check") == [("ok",)]


async def test_a_run_is_watched_steered_and_aborted_through_the_other_server(serve, model):
    here, there = [(await serve()).client for _ in range(2)]
    gate = Gate()
    model.script = [Reply("first", hold=gate), Reply("second", hold=Gate())]
    ack = await here.start("go")
    await gate.reached()
    run, seen = await there.attach(ack.run_id), []
    await until(run, "model_call_started", seen)
    with pytest.raises(TurnwireError, match="is live"):
        await there.start("me too", session_id=ack.session_id)
    await run.steer("turn left")
    gate.open()
    await until(run, "model_call_started", seen)
    await run.abort()
    assert (await until(run, "run_ended", seen)).receipt.stop_reason == pb.STOP_REASON_ABORTED
    events = await check_session(here, ack.session_id)
    assert [event for event in seen if event.sequence] == events
    assert len(of(events, "input_applied")) == len(of(events, "attempt_started")) == 1


async def test_a_lease_is_renewed_through_a_three_minute_tool(serve, model, raw_host, clock, db):
    here, _ = await serve(clock=clock), await serve(clock=clock)
    host = await raw_host(here)
    model.script = [Call("pay"), "done"]
    run = await here.client.run("go", toolsets=["bank"])
    call = await host.next("call")
    for _ in range(180 // (LEASE - 1)):
        clock.advance(LEASE - 1)
        while query(db, "SELECT wake_at FROM runs") != [(clock.now() + LEASE,)]:
            await asyncio.sleep(0.002)
    await host.answer(call)
    receipt = (await run.result()).receipt
    assert (receipt.attempts, receipt.tools.ok) == (1, 1)


async def test_an_embedded_server_executes_only_its_own_runs(serve, model, clock, db):
    service = await serve(QUICK_STOP, clock=clock)
    gate = Gate()
    model.script = [Reply("theirs", hold=gate), "mine", "theirs"]
    theirs = await service.client.run("theirs")
    await gate.reached()
    await service.stop()
    async with (
        Server(load_config(service.config), db=db, embedded=True, clock=clock) as server,
        Client(server.address, token=server.token) as client,
    ):
        clock.advance(3600)
        assert (await client.ask("mine")).text == "mine"
        assert (await client.get_run(theirs.run_id)).state == pb.RUN_STATE_AWAITING_RETRY
    await service.start()
    assert (await theirs.result()).receipt.attempts == 2


async def test_a_newer_format_is_refused_and_left_alone(serve, db):
    service = await serve()
    await service.stop()
    query(db, "INSERT INTO turnwire_format VALUES (999)")
    before = db.read_bytes()
    with pytest.raises(ConfigError, match=r"format version 999.*upgrade Turnwire"):
        await service.start()
    assert db.read_bytes() == before
