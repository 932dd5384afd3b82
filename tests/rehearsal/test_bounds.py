"""Which runs a rehearsal takes, what it refuses, whom it serves, and what it spends."""

import asyncio
import gc
from datetime import UTC, datetime

import pytest

from tests.support.clock import ManualClock
from tests.support.gating import principal, refused
from tests.support.rehearsals import PRICES, draft, gist, open_shop, script, step, swap
from tests.support.stores import eventually
from turnwire import Client, SyncClient, Tier
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply
from turnwire_server.rehearsal import recording, running

pytestmark = pytest.mark.slow


async def usage_by(client, grouping):
    return {row.key: float(row.cost_usd) for row in (await client.get_usage(grouping)).rows}


async def test_it_takes_the_ended_runs_of_any_version_by_time_and_rating(serve, model):
    service = await serve(clock=(clock := ManualClock()))
    client = service.client
    await open_shop(client, model, tier=Tier.ALWAYS_CONFIRM)
    old = await client.ask("old", agent="support")
    clock.advance(100)
    await client.put_agent("support", toolsets=["shop"], sub_agents=[""])
    await client.rate_run((await client.ask("bad", agent="support")).run_id, -1)
    await client.rate_run((await client.ask("good", agent="support")).run_id, 1)
    waiting = await client.ask(step(cents=1), agent="support")
    await client.ask("an aside", agent="support", session_id=waiting.session_id, on_busy="aside")
    later = await client.start("never begun", agent="support", start_after=60)
    await client.send(pb.Command(run_id=later.run_id, abort={}))
    await client.ask("an inline agent's")

    async def chosen(**filters):
        return [(each.input, each.agent_version) for each in (await client.rehearse("support@1", **filters)).cases]

    progress = []
    assert await chosen(on_progress=progress.append) == [("good", 2), ("bad", 2), ("old", 1)]
    assert [(each.runs_done, each.runs) for each in progress] == [(0, 3), (1, 3), (2, 3), (3, 3), (3, 3)]
    assert await chosen(since=datetime.fromtimestamp(clock.now(), UTC)) == [("good", 2), ("bad", 2)]
    assert await chosen(rated="down") == [("bad", 2)]

    def rehearse_in_sync():
        with SyncClient(service.address) as blocking:
            return blocking.rehearse("support")

    report = await asyncio.to_thread(rehearse_in_sync)
    assert (report.agent, report.agent_version, report.cases[-1].run_id) == ("support", 2, old.run_id)


async def test_bad_input_is_refused_before_any_model_is_called(client, model, monkeypatch):
    await open_shop(client, model)
    with refused("NOT_FOUND", "no ended run of the agent 'support' is stored"):
        await client.rehearse("support")
    await client.ask("Hi.", agent="support")
    for agent, options, code, words in [
        ("", {}, "INVALID_ARGUMENT", "name the candidate"),
        ("suport", {}, "NOT_FOUND", "the agents are: support"),
        ("support@8", {}, "NOT_FOUND", "its published version is 1"),
        ("support", {"rated": "down"}, "NOT_FOUND", "fits the time and the rating"),
        ("support", {"rated": "bad"}, "INVALID_ARGUMENT", '"up" or "down"'),
        ("support", {"max_cost_usd": "NaN"}, "INVALID_ARGUMENT", "give a decimal"),
        ("support", {"max_cost_usd": 0}, "INVALID_ARGUMENT", "positive"),
        ("support", {"max_cost_usd": 1}, "INVALID_ARGUMENT", "needs a price for scripted:m"),
    ]:
        with refused(code, words):
            await client.rehearse(agent, **options)
    monkeypatch.setattr(running, "MAX_RUNS", 0)
    with refused("RESOURCE_EXHAUSTED", "choose a later time"):
        await client.rehearse("support")
    assert len(model.requests) == 1


async def test_it_needs_both_scopes_and_takes_only_its_tenants_runs(serve, model):
    config = principal("ann", "a") + principal("bob", "b") + principal("eve", "a", ["admin"]) + "[agents.support]\n"
    service = await serve(config + principal("ray", "a", ["read"]), token="ann")
    model.script = script
    await service.client.ask("Hi.", agent="support")
    assert len((await service.client.rehearse("support")).cases) == 1
    for token, code, words in [
        ("bob", "NOT_FOUND", "no ended"),
        ("eve", "PERMISSION_DENIED", "'read'"),
        ("ray", "PERMISSION_DENIED", "'admin'"),
    ]:
        async with Client(service.address, token=token) as client:
            with refused(code, words):
                await client.rehearse("support")


async def test_its_cost_is_the_tenants_and_stops_at_the_limit_or_the_quota(serve, model):
    clock = ManualClock()
    client = (await serve(PRICES + "[tenants.default]\nmax_daily_usd = 0.06\n", clock=clock)).client
    await open_shop(client, model)
    for cents in range(3):
        await client.ask(step(cents=cents), agent="support", user_key="ann")
    clock.advance(86400)
    limited = await client.rehearse("support", max_cost_usd=0.03)
    assert limited.stopped_because == "the rehearsal has spent its limit of 0.03 USD"
    assert [gist(each) for each in limited.cases] == [["same"], ["incomplete"]]
    assert await usage_by(client, "agent") == {"support": 0.06, "rehearsal of support": 0.03}
    assert await usage_by(client, "user") == {"ann": 0.06, "": 0.03}
    assert "daily quota of 0.06 USD" in (await client.rehearse("support")).stopped_because
    assert (list((await usage_by(client, "day")).values()), len(model.requests)) == ([0.06, 0.06], 12)
    with refused("RESOURCE_EXHAUSTED", "daily quota"):
        await client.rehearse("support")


async def test_a_limit_on_cost_lets_no_start_bring_a_model_with_no_price(serve, model):
    client = (await serve(PRICES)).client
    await open_shop(client, model)
    await client.ask("Hi.", agent="support", model="scripted:unpriced")
    [case] = (await client.rehearse("support", max_cost_usd=1)).cases
    assert ("needs a price for scripted:unpriced" in case.reason, len(model.requests)) == (True, 1)


async def test_two_run_at_once_beside_live_runs_and_one_stops_spending_when_its_caller_goes(serve, model):
    client = (await serve("[limits]\nmax_running_runs = 1\n" + PRICES)).client
    await open_shop(client, model)
    for _ in range(2):
        await client.ask("Hi.", agent="support")
    gates = [Gate(), Gate()]
    model.script = [*(Reply("Held.", hold=gate) for gate in gates), "Live.", "Second."]
    tasks = []
    for gate in gates:
        tasks.append(asyncio.create_task(client.rehearse("support")))
        await gate.reached()
    with refused("RESOURCE_EXHAUSTED", "rehearsals at once"):
        await client.rehearse("support")
    assert (await client.ask("Hi.")).text == "Live."
    tasks[0].cancel()
    await model.requests[2].closed()

    async def is_counted():
        return (await client.get_usage("agent")).total.unreported_cost_usd

    await eventually(is_counted)
    gates[1].open()
    assert [each.rehearsed.answer for each in (await tasks[1]).cases] == ["Held.", "Second."]
    assert len(model.requests) == 6


async def test_a_model_that_keeps_failing_stops_it(client, model):
    await open_shop(client, model)
    for _ in range(4):
        await client.ask("Hi.", agent="support")
    model.script = lambda request: Failure(404, "no such model")
    report = await client.rehearse("support")
    assert [gist(each) for each in report.cases] == [["incomplete"]] * 3
    assert report.stopped_because.startswith("3 runs in a row failed: ")


async def test_a_case_is_bounded_however_large_its_run(client, model, monkeypatch):
    await open_shop(client, model)
    calls = [Call("pay", {"cents": 100 + each, "order": 10**2500}) for each in range(110)]
    model.script = [Reply(calls=calls), "y" * 100_000, "y" * 100_000]
    await client.ask("z" * 100_000, agent="support")
    [case] = (await client.rehearse("support")).cases
    assert (case.real.writes, len(case.writes), case.ByteSize() < 250_000) == (110, 100, True)
    monkeypatch.setattr(recording, "MAX_BYTES", 0)
    assert "take over 0 MiB" in (await client.rehearse("support")).cases[0].reason


async def test_a_case_is_freed_when_it_ends_and_waits_for_no_collection(client, model):
    await open_shop(client, model, agent={"builtin_tools": ["delegate"]})
    for text in (step(cents=5), step(cents=6), step("delegate", task=step(cents=6))):
        await client.ask(text, agent="support")
    candidate = await draft(client, swap(": 5", ": 7"), builtin_tools=["delegate"])
    gc.collect()
    gc.disable()
    try:
        assert len((await client.rehearse(candidate)).cases) == 3
        assert not [each for each in gc.get_objects() if type(each) is recording.Recording]
    finally:
        gc.enable()


@pytest.mark.parametrize("steps_left", [0, 1])
async def test_what_is_erased_meanwhile_goes_to_no_model_and_is_left_out(client, model, steps_left):
    await open_shop(client, model)
    await client.ask(step(cents=0), agent="support", user_key="ann")
    await client.ask(step(cents=1), agent="support")
    last = await client.ask(step(cents=2) * steps_left + "Hi.", agent="support", user_key="ann")
    await client.ask(step(cents=4), agent="support", session_id=last.session_id)
    gate = Gate()
    model.script = lambda request: Reply("Held.", calls=script(request).calls, hold=gate)
    rehearsing = asyncio.create_task(client.rehearse("support"))
    await gate.reached()
    await client.erase_user("ann")
    model.requests.clear()
    gate.open()
    assert [each.input for each in (await rehearsing).cases] == [step(cents=1)]
    assert {each.messages[0].text for each in model.requests} == {step(cents=1)}
