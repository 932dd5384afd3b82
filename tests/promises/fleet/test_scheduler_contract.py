"""What every scheduler does."""

import asyncio

import pytest

from tests.support.events import of, replay, statuses, until
from tests.support.promises import check_session
from turnwire import Client, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply


@pytest.fixture
def db(request, scheduler, tmp_path):
    return request.getfixturevalue("postgres_url") if scheduler else tmp_path / "turnwire.db"


@tool(tier=Tier.ALWAYS_CONFIRM)
async def refund() -> str:
    return "paid"


@pytest.mark.slow
async def test_queued_runs_take_turns_with_one_attempt_each_however_long(serve, model, scheduler):
    client, gate = (await serve(f"[timeouts]\nlease = 2\n{scheduler}")).client, Gate()
    model.script = [Reply("first", hold=gate), "second"]
    first = await client.run("one")
    second = await client.run("two", session_id=first.session_id, on_busy="queue")
    await gate.reached()
    await asyncio.sleep(2.5)  # Past the lease, which is what is tested.
    gate.open()
    results = [await first.result(), await second.result()]
    assert [(each.text, each.receipt.attempts) for each in results] == [("first", 1), ("second", 1)]
    await check_session(client, first.session_id)


async def test_the_retry_policy_sets_the_waits_and_ends_in_a_dead_letter(serve, model, scheduler):
    client = (await serve(f"[retries]\ndeliveries = 3\ncapacity_waits = [0.2, 0.4]\njitter = 0\n{scheduler}")).client
    model.script = lambda request: Failure(529)
    result = await client.ask("go")
    assert (result.receipt.stop_reason, result.receipt.attempts) == (pb.STOP_REASON_DEAD_LETTER, 3)
    events = await replay(client, result.session_id)
    starts = [event.time.ToMilliseconds() for event in events if event.HasField("attempt_started")]
    assert starts[1] - starts[0] >= 199
    assert starts[2] - starts[1] >= 399

    model.script = ["recovered"]
    assert (await (await client.attach((await client.retry_run(result.run_id)).run_id)).result()).text == "recovered"


async def test_a_long_wait_is_cut_short_by_a_retry_or_an_abort(serve, model, scheduler):
    client = (await serve(f"[retries]\ncapacity_waits = [500]\n{scheduler}")).client
    model.script = lambda request: Failure(529)
    run = await client.run("go")
    await until(run, "retry_scheduled")
    await client.retry_run(run.run_id)
    await until(run, "attempt_started")
    await until(run, "retry_scheduled")
    await run.abort()
    receipt = (await run.result()).receipt
    assert (receipt.stop_reason, receipt.attempts) == (pb.STOP_REASON_ABORTED, 2)


async def test_an_approval_expires_with_nobody_acting(serve, model, scheduler):
    client = (await serve(f"[timeouts]\napproval = 0.3\n{scheduler}")).client
    model.script = [Call("refund", {}), "gave up"]
    run = await client.run("go", tools=[refund])
    await run.result()
    [decided] = of(await check_session(client, run.session_id), "approval_decided")
    assert decided.verdict == pb.VERDICT_EXPIRED


async def test_a_waiting_run_holds_no_worker_and_survives_a_restart(serve, model, scheduler):
    service = await serve(f"[limits]\nmax_running_runs = 1\n{scheduler}")
    model.script = [Call("refund", {}), "meanwhile", "done"]
    run = await service.client.run("go", tools=[refund])
    asked = await until(run, "approval_requested")
    await service.restart()
    assert (await service.client.ask("another")).text == "meanwhile"
    await run.approve(asked.approval_id)
    assert (await run.result()).text == "done"
    assert statuses(await check_session(service.client, run.session_id)) == ["ok"]


async def test_a_draining_server_hands_its_run_to_another(serve, model, scheduler):
    config, gate = f"[timeouts]\ndrain = 0.1\n{scheduler}", Gate()
    model.script = [Reply("cut", hold=gate), "done"]
    first = await serve(config)
    ack = await first.client.start("go")
    await gate.reached()
    second = await serve(config)
    await first.stop()
    result = await (await second.client.attach(ack.run_id)).result()
    assert (result.text, result.receipt.attempts) == ("done", 2)


async def test_a_run_whose_wake_was_lost_is_still_delivered(serve, model, scheduler, monkeypatch):
    monkeypatch.setattr("turnwire_server.scheduling.after_commit.AfterCommit.__call__", lambda *_: None)
    model.script = ["done"]
    assert (await (await serve(f"[timeouts]\nlease = 1\n{scheduler}")).client.ask("go")).text == "done"


async def test_parents_wait_for_children_that_run_on_any_server(serve, model, scheduler):
    def script(request):
        if "delegate" not in request.tools:
            return "42"
        return " ".join(request.results) or Reply(calls=[Call("delegate", {"task": f"part {n}"}) for n in range(2)])

    model.script = script
    clients = [(await serve(scheduler)).client for _ in range(2)]
    results = await asyncio.gather(*(clients[n % 2].ask("go", builtin_tools=["delegate"]) for n in range(4)))
    assert [result.text for result in results] == ["42 42"] * 4


@pytest.mark.slow
async def test_each_tick_fires_once_on_two_servers(serve, scheduler, tmp_path):
    steps = '[[steps]]\nid = "a"\ntool = "calculator"\nargs = { expression = "1+1" }'
    (tmp_path / "sum.toml").write_text(f'cron = "* * * * * *"\nbuiltin_tools = ["calculator"]\n{steps}')
    services = [await serve(f'workflows = ["sum.toml"]\n{scheduler}') for _ in range(2)]
    async with Client(services[0].address) as client:
        while len(ended := [run async for run in client.list_runs(state="ended")]) < 3:
            await asyncio.sleep(0.1)
    assert len({run.metadata["tick"] for run in ended}) == len(ended)
    assert {run.receipt.stop_reason for run in ended} == {pb.STOP_REASON_COMPLETED}
