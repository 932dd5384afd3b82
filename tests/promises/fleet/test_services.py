"""What is particular to PostgreSQL and to Temporal: their outages, locks and history."""

import asyncio
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

import asyncpg
import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from temporalio.client import Client as Temporal
from temporalio.service import RPCError, RPCStatusCode, ServiceClient

from tests.support.events import until
from tests.support.stores import open_database
from turnwire import Client, Tier, TurnwireError, tool
from turnwire.testing import Call, Failure, Gate, Reply
from turnwire_server.store import sessions
from turnwire_server.util.errors import ConfigError, StoreUnavailable

pytestmark = pytest.mark.fleet
Health = health_pb2.HealthCheckResponse


async def health_becomes(service, status, name=""):
    async with grpc.aio.insecure_channel(service.address) as channel:
        async for response in health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service=name)):
            if response.status == status:
                return


async def workflow_of(temporal, run_id):
    return (await Temporal.connect(temporal.address)).get_workflow_handle(run_id)


@asynccontextmanager
async def outage(program):
    await asyncio.to_thread(program.stop)
    try:
        yield
    finally:
        await asyncio.to_thread(program.start)


@contextmanager
def frozen(program):
    first = psutil.Process(program.process.pid)
    with ExitStack() as thaw:
        for process in (first, *first.children()):
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                thaw.callback(process.resume)
        yield


async def test_without_postgres_callers_are_refused_and_a_live_run_ends_later(serve, model, postgres, on_temporal):
    service, gate = await serve(f"[timeouts]\nlease = 2\n{on_temporal}"), Gate()
    model.script = lambda request: Reply("done", hold=gate)
    run = await service.client.run("go")
    await gate.reached()
    async with outage(postgres), Client(service.address, reconnect_timeout=0) as impatient:
        gate.open()
        with pytest.raises(TurnwireError) as refused:
            await impatient.start("more")
        assert (refused.value.code, refused.value.reason) == (grpc.StatusCode.UNAVAILABLE, "STORE_UNAVAILABLE")
        await health_becomes(service, Health.NOT_SERVING)
    await health_becomes(service, Health.SERVING)
    assert (await run.result()).text == "done"


async def test_an_outage_of_postgres_is_not_logged_anew_at_each_poll(serve, postgres, caplog, monkeypatch):
    def warnings(start):
        return sum(message.startswith(start) for message in caplog.messages)

    failed_polls, polled_thrice, heads = [], asyncio.Event(), sessions.heads

    async def counted(database, session_ids):
        try:
            return await heads(database, [*session_ids, "ses_none"])  # With no session, it would ask nothing.
        except StoreUnavailable as error:
            failed_polls.append(error)
            if len(failed_polls) == 3:
                polled_thrice.set()
            raise

    monkeypatch.setattr(sessions, "heads", counted)
    await serve()
    async with outage(postgres):
        await polled_thrice.wait()
        assert (warnings("cannot follow other servers"), warnings("cannot look for runs")) == (1, 1)


async def test_a_read_only_postgres_is_not_ready_but_alive(serve, postgres, postgres_url):
    async def make_read_only(setting):
        name = postgres_url.rpartition("/")[2].partition("?")[0]
        connection = await asyncpg.connect(postgres.url())
        await connection.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = {setting}")
        await connection.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1", name)
        await connection.close()

    service = await serve()
    await make_read_only("on")
    await health_becomes(service, Health.NOT_SERVING)
    assert [run async for run in service.client.list_runs()] == []
    await health_becomes(service, Health.NOT_SERVING)
    await health_becomes(service, Health.SERVING, "liveness")
    await make_read_only("off")
    await health_becomes(service, Health.SERVING)


async def test_a_stall_of_postgres_is_not_held_against_a_host_on_another_replica(serve, postgres):
    grace, called, back = 2, asyncio.Event(), asyncio.Event()

    async def pay() -> str:
        called.set()
        await back.wait()
        return "paid"

    here, there = [await serve(f"[timeouts]\nhost_reconnect = {grace}") for _ in range(2)]
    async with there.client.host("bank", [pay]):
        paying = asyncio.create_task(here.client.invoke("pay", toolsets=["bank"]))
        await called.wait()
        with frozen(postgres):
            await asyncio.sleep(grace + 1.5)  # The stall's length is what is tested.
        back.set()
        assert (await paying).text == "paid"


async def test_without_temporal_runs_go_on_and_only_those_past_the_direct_ones_wait(
    serve, model, temporal, on_temporal
):
    config, gate = f"[timeouts]\nlease = 2\n{on_temporal}max_direct_runs = 1", Gate()
    model.script = lambda request: Reply("done", hold=gate) if request.last_text == "long" else "late"
    service = await serve(config)
    live = await service.client.run("long")
    await gate.reached()
    async with outage(temporal):
        newcomer = await serve(config)
        accepted = await service.client.run("short")
        assert (await newcomer.client.ask("short")).text == "late"
        for replica in (service, newcomer):
            await health_becomes(replica, Health.NOT_SERVING, "scheduler")
            await health_becomes(replica, Health.SERVING)
        assert len(model.requests) == 2
    assert (await accepted.result()).text == "late"
    await health_becomes(newcomer, Health.SERVING, "scheduler")
    gate.open()
    result = await live.result()
    assert (result.text, result.receipt.attempts) == ("done", 1)


async def test_one_failed_call_to_temporal_is_no_outage(serve, on_temporal, caplog, monkeypatch):
    calls, checked_twice = [], asyncio.Event()
    check_health = ServiceClient.check_health

    async def cut_the_first(self, **options):
        calls.append(self)
        if len(calls) == 1:
            raise RPCError("operation was canceled", RPCStatusCode.CANCELLED, b"")
        if len(calls) == 3:
            checked_twice.set()
        return await check_health(self, **options)

    monkeypatch.setattr(ServiceClient, "check_health", cut_the_first)
    await serve(on_temporal)
    await checked_twice.wait()
    assert "operation was canceled" not in caplog.text


async def test_a_replica_whose_heartbeats_are_lost_keeps_its_run(serve, model, temporal, on_temporal, monkeypatch):
    monkeypatch.setattr("temporalio.activity.heartbeat", lambda: None)
    config, gate = f"[timeouts]\nlease = 2\n{on_temporal}max_direct_runs = 0", Gate()
    model.script = lambda request: Reply("done", hold=gate)
    first = await serve(config)
    run = await first.client.run("go")
    await gate.reached()
    await serve(config)
    workflow = await workflow_of(temporal, run.run_id)
    # A timer means that the other replica was given the run, and stood by.
    async for event in workflow.fetch_history_events(wait_new_event=True):
        if event.HasField("timer_started_event_attributes") or len(model.requests) > 1:
            break
    gate.open()
    assert (await run.result()).receipt.attempts == 1
    await workflow.result()


async def test_temporal_keeps_only_ids_and_no_activity_for_a_waiting_run(serve, model, temporal, on_temporal):
    client = (await serve(f"[retries]\ncapacity_waits = [0.1]\n{on_temporal}")).client
    model.script = [Failure(529, "secret"), Call("secret", {"text": "secret"}), "secret"]

    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def secret(text: str) -> str:
        return text

    run = await client.run("secret", tools=[secret], instructions="secret", metadata={"secret": "secret"})
    asked = await until(run, "approval_requested")
    workflow = await workflow_of(temporal, run.run_id)
    async for event in workflow.fetch_history_events(wait_new_event=True):
        if event.timer_started_event_attributes.start_to_fire_timeout.seconds > 3600:
            break
    assert not (await workflow.describe()).raw_description.pending_activities
    await run.approve(asked.approval_id, "secret")
    assert (await run.result()).text == "secret"
    await workflow.result()
    history = b"".join(event.SerializeToString() for event in (await workflow.fetch_history()).events)
    assert run.session_id.encode() in history
    assert b"secret" not in history


async def test_a_long_history_continues_as_new(serve, model, temporal, on_temporal, monkeypatch):
    monkeypatch.setattr(
        "temporalio.workflow.Info.is_continue_as_new_suggested", lambda info: info.get_current_history_length() > 8
    )
    client = (await serve(f"[retries]\ncapacity_waits = [0.1]\n{on_temporal}max_direct_runs = 0")).client
    model.script = [Failure(529), Failure(529), "done"]
    result = await client.ask("go")
    assert result.text == "done"
    [first, *_] = (await (await workflow_of(temporal, result.run_id)).fetch_history()).events
    assert first.workflow_execution_started_event_attributes.continued_execution_run_id


def put(pattern):
    return f"INSERT INTO switches VALUES ('t', '{pattern}', '') ON CONFLICT (tenant, pattern) DO UPDATE SET reason = ''"


async def test_a_deadlock_is_tried_again(db):
    database, both_hold, tries = await open_database(db), asyncio.Barrier(2), []

    def work(first, second):
        async def lock_both(connection):
            await connection.execute(put(first))
            tries.append(first)
            if len(tries) <= 2:
                await both_hold.wait()
            await connection.execute(put(second))

        return lock_both

    await asyncio.gather(database.transact(work("a", "b")), database.transact(work("b", "a")))
    assert len(tries) >= 3
    await database.close()


async def test_a_transaction_that_stalls_loses_its_locks(db):
    database, holding, thawed = await open_database(db), asyncio.Event(), asyncio.Event()

    async def stall(connection):
        await connection.execute(put("a"))
        await connection.execute(put("never"))
        holding.set()
        await thawed.wait()

    stalled = asyncio.create_task(database.transact(stall))
    await holding.wait()
    await database.transact(lambda connection: connection.execute(put("a")))
    thawed.set()
    with pytest.raises(StoreUnavailable):
        await stalled
    assert [tuple(row) for row in await database.query("SELECT pattern FROM switches")] == [("a",)]
    await database.close()


async def test_no_message_shows_the_password(postgres):
    for url, cause in (
        (postgres.url().replace(postgres.password, "hunter2"), "password authentication failed"),
        (postgres.url("absent").replace("postgresql", "postgres"), '"absent" does not exist'),
        (f"postgresql://turnwire:hunter2/x@127.0.0.1:{postgres.port}/postgres", "percent-encoded"),
        (f"postgresql://turnwire:hunter2@127.0.0.1:{postgres.port}/postgres?sslmode=typo", "this sslmode"),
        (f"host=127.0.0.1 port={postgres.port} password=hunter2", "as a URL"),
        (f"mysql://turnwire:hunter2@127.0.0.1:{postgres.port}/postgres", "must begin with postgresql://"),
    ):
        with pytest.raises(ConfigError, match=cause) as refused:
            await open_database(url)
        assert "hunter2" not in str(refused.value)
        assert postgres.password not in str(refused.value)
