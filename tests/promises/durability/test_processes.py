"""Real processes: killed, frozen, terminated and denied their disk."""

import asyncio
import resource
import signal
import sqlite3
import sys
from contextlib import asynccontextmanager, closing
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.events import kind, of, replay, statuses, until
from tests.support.promises import check_session
from turnwire import Client, TurnwireError
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply, Usage

pytestmark = pytest.mark.slow


SHORT_LEASE = "[timeouts]\nlease = 0.4\n"


@asynccontextmanager
async def refund_host(address, ledger):
    script = Path(__file__).with_name("refund_host.py")
    process = await asyncio.create_subprocess_exec(sys.executable, script, address, ledger, stdout=-1)
    try:
        assert await process.stdout.readline() == b"ready\n"
        yield process
    finally:
        process.kill()
        await process.wait()


async def test_a_refund_is_paid_once_though_server_and_host_are_killed(spawn, model, tmp_path):
    ledger = sqlite3.connect(path := tmp_path / "ledger.db")
    ledger.execute("CREATE TABLE payments (call_id, cents)")
    refund = Reply(calls=[Call("refund", {"cents": 1250})], usage=Usage(100, 10))
    model.script = [refund, refund, Reply("Please check the ledger.", usage=Usage(300, 5))]
    # Once a session, so that only the unknown outcome can be what holds the second try.
    server = await spawn(f'{SHORT_LEASE}host_reconnect = 0.3\n[[tool_rules]]\nmatch = "refund"\ntier = "confirm_once"')
    seen = []
    async with refund_host(server.address, path) as host:
        async with Client(server.address) as caller:
            ack = await caller.start("Refund order 7", toolsets=["bank"])
            async with caller.watch(ack.session_id) as watch:
                await until(watch, "run_suspended", seen)
        await server.kill()
        await server.start()
        async with Client(server.address) as approver:
            [first] = [each async for each in approver.list_approvals()]
            await approver.approve(first.approval_id)
        assert await host.stdout.readline() == b"paid\n"

    async with Client(server.address) as client, client.watch(ack.session_id, watch.cursor) as watch:
        assert (await until(watch, "tool_ended", seen)).result.status == pb.TOOL_STATUS_UNKNOWN
        second = await until(watch, "approval_requested", seen)
        assert second.call_id != first.call_id and "unknown outcome" in second.reason
        await until(watch, "run_suspended", seen)
        await client.deny(second.approval_id, "it was paid")
        receipt = (await until(watch, "run_ended", seen)).receipt
        assert [event for event in seen if event.sequence] == await check_session(client, ack.session_id)
    with closing(ledger):
        assert ledger.execute("SELECT * FROM payments").fetchall() == [(first.call_id, 1250)]
    assert receipt.stop_reason == pb.STOP_REASON_COMPLETED
    assert (receipt.steps, receipt.model_calls, len(model.requests)) == (3, 3, 3)
    assert (receipt.usage.input_tokens, receipt.usage.output_tokens, receipt.usage.unreported_calls) == (500, 25, 0)
    assert (receipt.tools.total, receipt.tools.unknown, receipt.tools.blocked) == (2, 1, 1)
    assert "Traceback" not in server.log.read_text()


async def test_a_hard_kill_leaves_no_call_unanswered_and_no_model_call_uncounted(spawn, serve, model, raw_host):
    server, gate = await spawn(f"{SHORT_LEASE}host_reconnect = 0.1"), Gate()
    model.script = [Call("pay"), Reply("half", hold=gate), "done", "done"]
    host = await raw_host(server)
    async with Client(server.address) as client:
        paying = await client.start("pay", toolsets=["bank"])
        await host.next("call")
        talking = await client.start("talk")
        await gate.reached()
    await server.kill()
    client = (await serve("[timeouts]\nhost_reconnect = 0.1")).client
    paid, talked = [(await (await client.attach(ack.run_id)).result()).receipt for ack in (paying, talking)]
    assert paid.stop_reason == talked.stop_reason == pb.STOP_REASON_COMPLETED
    assert statuses(await check_session(client, paying.session_id)) == ["unknown"]
    assert (talked.attempts, talked.model_calls, talked.usage.unreported_calls) == (2, 2, 1)


async def test_a_frozen_server_that_wakes_after_a_takeover_writes_and_runs_nothing(spawn, serve, model, raw_host, db):
    frozen, stale, fresh = await spawn(SHORT_LEASE), Gate(), Gate()
    model.script = [Reply("stale", [Call("pay")], hold=stale), Reply("fresh", hold=fresh)]
    host = await raw_host(frozen)
    async with Client(frozen.address) as its_client:
        run = await its_client.run("go", toolsets=["bank"])
        await stale.reached()
        # Frozen while it held SQLite's write lock, it would hold up every other writer instead.
        with closing(sqlite3.connect(db, timeout=30)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            frozen.process.send_signal(signal.SIGSTOP)
        client = (await serve()).client
        await fresh.reached()
        stale.open()
        before = await replay(client, run.session_id)
        frozen.process.send_signal(signal.SIGCONT)
        await until(run, "retry_scheduled")
    assert await frozen.kill(signal.SIGTERM) == 0
    await host.held_after_goodbye(pb.Call())
    assert (await replay(client, run.session_id), host.calls) == (before, [])
    fresh.open()
    assert (await (await client.attach(run.run_id)).result()).text == "fresh"
    await check_session(client, run.session_id)
    assert "Traceback" not in frozen.log.read_text()


async def test_sigterm_lets_a_step_finish_and_is_no_disconnect(spawn, serve, model, raw_host):
    server = await spawn("[timeouts]\ndisconnect = 0.001")
    model.script = [Call("pay"), "done"]
    host = await raw_host(server)
    start = pb.Start(input=[pb.Block(text="go")], agent=pb.Agent(toolsets=["bank"]))
    start.on_disconnect = pb.ON_DISCONNECT_ABORT
    seen = []
    async with Client(server.address, reconnect_timeout=0) as client:
        stream = client.stubs.agent.Run(iter([pb.RunRequest(start=start)]))
        call = await host.next("call")
        # gRPC may hold a call that races its shutdown until the drain ends, so first wait for its GOAWAY.
        async with grpc.aio.insecure_channel(server.address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            await health.read()
            server.process.terminate()
            assert (await health.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
            await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
        with pytest.raises(TurnwireError):
            await client.get_run(call.run_id)
        await host.answer(call, "paid")
        with pytest.raises(grpc.aio.AioRpcError) as ended:
            async for frame in stream:
                seen += frame.events
    assert ended.value.code() == grpc.StatusCode.UNAVAILABLE
    assert await host.held_after_goodbye(call) == []
    assert await server.process.wait() == 0
    assert [kind(event) for event in seen[-3:]] == ["tool_ended", "step_ended", "retry_scheduled"]
    assert len(model.requests) == 1

    client = (await serve()).client
    assert (await (await client.attach(call.run_id)).result()).text == "done"
    assert statuses(await check_session(client, call.session_id)) == ["ok"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
async def test_a_full_disk_acknowledges_nothing_and_the_server_recovers(spawn, model, raw_host):
    server = await spawn(SHORT_LEASE)
    model.script = [Call("pay"), "done", "and again"]
    host = await raw_host(server)
    async with Client(server.address, reconnect_timeout=0) as client:
        run = await client.run("go", toolsets=["bank"])
        call = await host.next("call")
        before = await replay(client, run.session_id)
        # Room for its own few lines of log, and none for the database.
        unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (16_000, unlimited[1]))
        await host.answer(call, "paid")
        for request in (client.start("another"), run.steer("lost")):
            with pytest.raises(TurnwireError) as refused:
                await request
            assert (refused.value.code, refused.value.reason) == (grpc.StatusCode.UNAVAILABLE, "STORE_UNAVAILABLE")
        await host.send(unregister="other")
        await host.next("toolset_ack")
        assert (await replay(client, run.session_id), host.acked) == (before, [])

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
        await host.ack_of(call)
        assert (await run.result()).text == "done"
        assert (await client.ask("more", session_id=run.session_id)).text == "and again"
        events = await check_session(client, run.session_id)
        assert (statuses(events), of(events, "input_queued"), len(host.calls)) == (["ok"], [], 1)
        assert len([each async for each in client.list_sessions()]) == 1
    assert "Traceback" not in server.log.read_text()
