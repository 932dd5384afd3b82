import asyncio
import sqlite3
from contextlib import closing
from datetime import datetime

import grpc
import pytest

from tests.support.clock import ManualClock
from tests.support.events import until
from turnwire import Client, TurnwireError
from turnwire import v1 as pb
from turnwire_server.workflows.schedule import next_tick

SUM = """builtin_tools = ["calculator"]
output = "${sum.text}"
steps = [{ id = "sum", tool = "calculator", args = { expression = "1+1" } }]
"""
NIGHTLY = f'cron = "30 2 * * *"\ntime_zone = "Europe/Berlin"\n{SUM}'
CLOSE = 'steps = [{ id = "close", tool = "close_account" }]'


def at(moment):
    return datetime.fromisoformat(f"{moment}Z").timestamp()


class Time(ManualClock):
    def __init__(self, now):
        super().__init__(now)
        self._schedules_sleep_until = {}

    async def wait(self, event, until):
        task = asyncio.current_task()
        if task.get_coro().__name__ == "_keep_time":
            self._schedules_sleep_until[task] = until
        try:
            await super().wait(event, until)
        finally:
            self._schedules_sleep_until.pop(task, None)

    async def go_to(self, moment, schedules=1):
        self.advance(at(moment) - self.now())
        await self.settled(schedules)

    async def settled(self, schedules=1):
        """Until each schedule has done what is due, and sleeps."""
        async with asyncio.timeout(30):
            while sum(until > self.now() for until in self._schedules_sleep_until.values()) < schedules:
                await asyncio.sleep(0.005)


async def ticks(client):
    return sorted([run.metadata["tick"][:16] async for run in client.list_runs()])


async def newest_result(client):
    return await (await client.attach((await anext(client.list_runs())).run_id)).result()


async def test_a_tick_fires_once_across_restarts_and_the_hour_that_repeats(serve, write):
    clock = Time(at("2026-10-25T00:00"))
    service = await serve(write(nightly=NIGHTLY), clock=clock)
    assert (await service.client.list_workflows())[0].next_time.seconds == at("2026-10-25T00:30")
    await clock.go_to("2026-10-25T00:30")
    assert (await newest_result(service.client)).output == "2"
    for moment in ("2026-10-25T00:31", "2026-10-25T01:25", "2026-10-25T01:30"):
        await clock.go_to(moment)
        await service.restart()
        await clock.settled()
    await clock.go_to("2026-10-26T01:30")
    assert await ticks(service.client) == ["2026-10-25T00:30", "2026-10-26T01:30"]
    run = await anext(service.client.list_runs())
    assert (run.source, run.kind, run.principal) == (pb.RUN_SOURCE_SCHEDULE, pb.RUN_KIND_WORKFLOW, "trigger:cron")


async def test_a_time_that_the_clocks_skip_fires_right_after_the_change(serve, write):
    clock = Time(at("2027-03-28T00:00"))
    service = await serve(write(nightly=NIGHTLY), clock=clock)
    for moment in ("2027-03-28T00:30", "2027-03-28T01:00", "2027-03-28T01:30", "2027-03-29T00:30"):
        await clock.go_to(moment)
    assert await ticks(service.client) == ["2027-03-28T01:00", "2027-03-29T00:30"]


def test_a_wildcard_hour_follows_real_time_through_the_hour_that_repeats():
    assert next_tick("30 * * * *", "Europe/Berlin", at("2026-10-25T00:30")) == at("2026-10-25T01:30")


@pytest.mark.parametrize("restarts", [True, False])
async def test_ticks_that_are_too_old_become_one_failed_run(serve, write, restarts):
    clock = Time(at("2027-01-04T01:00"))
    service = await serve(write(nightly=NIGHTLY), clock=clock)
    await clock.go_to("2027-01-04T01:30")
    await (await service.client.start_workflow("nightly")).result()
    if restarts:
        await service.stop()
    clock.advance(at("2027-01-06T01:41") - clock.now())
    if restarts:
        await service.start()
    await clock.settled()
    receipt = (await newest_result(service.client)).receipt
    assert receipt.stop_reason == pb.STOP_REASON_FAILED
    assert "ticks from 2027-01-05T01:30:00+00:00 to 2027-01-06T01:31:00+00:00 were missed" in receipt.error.message
    clock.advance(3600)
    await service.restart()
    await clock.settled()
    await clock.go_to("2027-01-07T01:30")
    runs = [run.metadata.get("tick", "by hand")[:10] async for run in service.client.list_runs()]
    assert runs == ["2027-01-07", "2027-01-05", "by hand", "2027-01-04"]


@pytest.mark.slow
async def test_a_later_start_of_an_agent_with_the_workflows_name_is_not_taken_for_a_tick(serve, write):
    clock = Time(at("2027-01-04T01:00"))
    service = await serve(f"{write(nightly=NIGHTLY)}\n[agents.nightly]", clock=clock)
    await service.client.start("Remind me.", agent="nightly", start_after=86400)
    await service.restart()
    await clock.go_to("2027-01-04T01:30")
    assert [run.metadata.get("tick") async for run in service.client.list_runs()] == ["2027-01-04T01:30:00+00:00", None]


async def test_a_tick_that_a_later_one_replaces_is_logged(serve, write, caplog):
    clock = Time(at("2027-01-04T06:00"))
    client = (await serve(write(often=f'cron = "0,2,4 7 * * *"\n{SUM}'), clock=clock)).client
    for moment in ("2027-01-04T06:01", "2027-01-04T07:05"):
        await clock.go_to(moment)
    assert await ticks(client) == ["2027-01-04T07:04"]
    assert "ticks from 2027-01-04T07:00:00+00:00 to 2027-01-04T07:03:59+00:00 were missed" in caplog.text


@pytest.mark.parametrize(("back", "fired"), [("07:09", ["2027-01-04T07:04"]), ("07:15", [])])
async def test_of_missed_ticks_only_the_latest_fires_and_only_if_recent(serve, write, back, fired):
    clock = Time(at("2027-01-04T06:00"))
    service = await serve(write(often=f'cron = "0,2,4 7 * * *"\n{SUM}'), clock=clock)
    await service.stop()
    clock.advance(at(f"2027-01-04T{back}") - clock.now())
    await service.start()
    await clock.settled()
    assert await ticks(service.client) == fired


async def test_two_servers_fire_a_tick_once_and_a_caller_cannot_take_its_id(serve, write):
    clock, config = Time(at("2027-01-04T01:00")), write(nightly=NIGHTLY)
    first, _ = await serve(config, clock=clock), await serve(config, clock=clock)
    for request_id in ("2027-01-04T01:30:00+00:00", "tick/nightly:2027-01-04T01:30:00+00:00"):
        await (await first.client.start_workflow("nightly", request_id=request_id)).result()
    await clock.go_to("2027-01-04T01:30", schedules=2)
    assert [run.source async for run in first.client.list_runs()].count(pb.RUN_SOURCE_SCHEDULE) == 1


async def test_a_tick_that_cannot_be_stored_is_tried_again(serve, write, db, caplog):
    clock = Time(at("2027-01-04T01:00"))
    client = (await serve(write(nightly=NIGHTLY), clock=clock)).client
    with closing(sqlite3.connect(db, isolation_level=None)) as database:
        database.execute("CREATE TRIGGER broken BEFORE INSERT ON runs BEGIN SELECT RAISE(ABORT, 'disk full'); END")
        clock.advance(1800)
        while "will be tried again" not in caplog.text:
            await asyncio.sleep(0.005)
        assert await ticks(client) == []
        database.execute("DROP TRIGGER broken")
    await clock.go_to("2027-01-04T01:31")
    assert await ticks(client) == ["2027-01-04T01:30"]


async def test_a_manual_only_step_is_blocked_when_scheduled_and_asks_when_started_by_hand(start, bank):
    clock = Time(at("2027-01-04T06:00"))
    client = (await start(f'cron = "0 7 * * *"\n{CLOSE}', clock=clock)).client
    await clock.go_to("2027-01-04T07:00")
    assert "step 'close' ended with status blocked" in (await newest_result(client)).receipt.error.message
    assert not bank.calls
    run = await client.start_workflow("flow")
    await run.approve((await until(run, "approval_requested")).approval_id)
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_COMPLETED
    assert bank.calls == {"close_account": [True]}


async def test_runs_overlap_up_to_the_quota_and_a_refused_tick_is_a_failed_run(start):
    clock = Time(at("2027-01-04T06:30"))
    flow = 'cron = "0 * * * *"\nsteps = [{ id = "pay", tool = "refund", args = { cents = 5 } }]'
    service = await start(flow, "[tenants.default]\nmax_concurrent_runs = 2", clock=clock)
    for hour in ("07", "08"):
        await clock.go_to(f"2027-01-04T{hour}:00")
        await until(await service.client.attach((await anext(service.client.list_runs())).run_id), "run_suspended")
    await clock.go_to("2027-01-04T09:00")
    await service.restart()
    await clock.settled()
    receipt = (await newest_result(service.client)).receipt
    assert receipt.stop_reason == pb.STOP_REASON_FAILED and "could not start" in receipt.error.message
    assert len(await ticks(service.client)) == 3


async def test_an_event_starts_each_listener_once(serve, write, bank):
    on = 'events = ["paid"]\n'
    client = (await serve(write(a=f'{on}toolsets = ["bank"]\n{CLOSE}', b=on + SUM, deaf=SUM))).client
    with pytest.raises(TurnwireError, match="a did not start, though b did: there is no toolset 'bank'"):
        await client.emit("paid", request_id="e1")
    async with client.host("bank", bank.tools):
        acks = await client.emit("paid", request_id="e1")
        assert await client.emit("paid", request_id="e1") == acks
        assert "blocked" in (await (await client.attach(acks[0].run_id)).result()).receipt.error.message
    runs = sorted([(run.name, run.source, run.metadata["event"]) async for run in client.list_runs()])
    assert runs == [("a", pb.RUN_SOURCE_EVENT, "paid"), ("b", pb.RUN_SOURCE_EVENT, "paid")]
    assert await client.emit("unheard") == []


async def test_request_ids_and_bad_input(serve, write):
    client = (await serve(write(sum=SUM))).client
    first = await client.start_workflow("sum", request_id="r")
    assert (await client.start_workflow("sum", request_id="r")).run_id == first.run_id
    with pytest.raises(TurnwireError, match="already used"):
        await client.start_workflow("sum", {"other": 1}, request_id="r")
    with pytest.raises(TurnwireError, match="no workflow 'sun'; the workflows are: sum"):
        await client.start_workflow("sun")
    causes = {"[]": "JSON object", "{": "not valid JSON", '{"n": 1e999}': "not valid JSON", " " * 2**21: "1 MiB"}
    for text, cause in causes.items():
        with pytest.raises(grpc.aio.AioRpcError, match=cause):
            await client.stubs.workflow.StartWorkflow(pb.StartWorkflowRequest(name="sum", input_json=text))
    assert len([run async for run in client.list_runs()]) == 1


async def test_a_tenant_sees_and_starts_only_its_own(serve, write):
    principals = "".join(
        f'[principals.{name}]\ntenant = "{name}"\ntoken = "{name * 12}"\nscopes = ["run", "read"]\n'
        for name in ("acme", "zeta")
    )
    service = await serve(write(sum=f'tenant = "acme"\nevents = ["go"]\n{SUM}') + principals, token="acme" * 12)
    async with Client(service.address, token="zeta" * 12) as other:
        assert (await other.list_workflows(), await other.emit("go")) == ([], [])
        with pytest.raises(TurnwireError, match="the workflows are: none"):
            await other.start_workflow("sum")
    assert [each.name for each in await service.client.list_workflows()] == ["sum"]
    assert len(await service.client.emit("go")) == 1
