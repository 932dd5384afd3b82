"""Rate limits are waits, and one run's trouble with a key is no other run's."""

import asyncio

import pytest

from tests.promises.durability.test_retries import dead_letters, sit_out, waits
from tests.support.events import of, replay, until
from tests.support.faults import QUICK_STOP
from tests.support.promises import check_session
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, Usage
from turnwire_server.models.keys import pacing
from turnwire_server.runs.agent import AgentWorker
from turnwire_server.scheduling import quarantine
from turnwire_server.util.fairness import Waiter


def limited_to(model, requests):
    """A second provider on the same fake, with `max_concurrent_requests`."""
    return f'[providers.limited]\nbase_url = "{model.base_url}"\nmax_concurrent_requests = {requests}\n'


@pytest.mark.slow
async def test_rate_limits_use_up_no_delivery(serve, model, clock):
    service = await serve("[retries]\njitter = 0", clock=clock)
    model.script = [*[Failure(429, retry_after=7)] * 6, *[Failure(503)] * 4, "done"]
    events = await sit_out(service, await service.client.run("go"), clock)
    assert waits(events) == [*[7] * 6, 30, 120, 300, 708]
    assert [each.error.rate_limited for each in of(events, "retry_scheduled")] == [True] * 6 + [False] * 4
    assert events[-1].run_ended.text == "done"


async def test_a_provider_that_always_refuses_ends_in_a_dead_letter_within_the_budget(serve, model, clock):
    service = await serve("[retries]\nmax_capacity_seconds = 100", clock=clock)
    model.script = lambda request: Failure(429)
    events = await sit_out(service, await service.client.run("go"), clock)
    receipt = events[-1].run_ended.receipt
    assert waits(events) == [1, 2, 4, 8, 16, 30, 30]
    assert (receipt.stop_reason, receipt.error.rate_limited) == (pb.STOP_REASON_DEAD_LETTER, True)


async def test_runs_that_queue_for_a_provider_that_is_down_are_given_up_too(serve, model):
    client = (await serve("[retries]\nmax_capacity_seconds = 0.5")).client
    model.script = lambda request: Failure(429, retry_after=0.1)
    results = await asyncio.gather(*(client.ask("go") for _ in range(20)))
    assert {each.receipt.stop_reason for each in results} == {pb.STOP_REASON_DEAD_LETTER}
    assert len(model.requests) < 2 * len(results)


async def test_the_pace_is_what_the_provider_accepted_and_the_oldest_go_first(monkeypatch):
    monkeypatch.setattr(pacing, "WINDOW_SECONDS", 3600)
    pacer = pacing.Pacer()
    for _ in range(5):
        pacer.count_request()
    pacer.refused(1)
    pacer.refused(1)
    waiting = {age: asyncio.create_task(pacer.wait(Waiter("acme", age))) for age in (5, 2, 4, 1, 3)}
    await asyncio.sleep(0)
    assert not any(each.done() for each in waiting.values())

    pacer._sent.clear()  # The next window.
    pacer.cooldown_is_over()
    waiting[6] = asyncio.create_task(pacer.wait(Waiter("acme", 6)))
    await asyncio.wait([waiting[3]])
    assert sorted(age for age, each in waiting.items() if each.done()) == [1, 2, 3]
    pacer.refused(60)
    await asyncio.gather(*waiting.values())


async def test_a_provider_gets_no_more_requests_at_once_than_its_limit_and_a_waiting_run_can_stop(serve, model):
    client, gate = (await serve(limited_to(model, 1))).client, Gate()
    model.script = lambda request: Reply("ok", hold=gate)
    runs = []
    for number in range(5):
        runs.append(await client.run(f"run {number}", model="limited:m"))
        await until(runs[-1], "step_started")
    await gate.reached()
    await runs[1].abort()
    await runs[2].pause()
    stopped = [(await run.result()).receipt for run in runs[1:3]]
    assert [each.stop_reason for each in stopped] == [pb.STOP_REASON_ABORTED, pb.STOP_REASON_PAUSED]
    assert [each.model_calls for each in stopped] == [0, 0]
    assert len(model.requests) == 1
    gate.open()
    for run in runs:
        await run.result()
        await check_session(client, run.session_id)
    assert [request.last_text for request in model.requests] == ["run 0", "run 3", "run 4"]


@pytest.mark.parametrize("fluke", [Failure(401), Failure(403), Failure(429, code="insufficient_quota")])
async def test_one_refusal_of_the_key_costs_no_other_run(client, model, fluke):
    model.script = [fluke, fluke, "fine"]
    dead = [await client.ask("go") for _ in range(2)]
    assert [(each.receipt.stop_reason, each.receipt.model_calls) for each in dead] == [
        (pb.STOP_REASON_DEAD_LETTER, 1)
    ] * 2
    assert (await client.ask("go")).text == "fine"


async def test_dead_letters_are_retried_in_bulk_by_cause(client, model):
    model.script = [Failure(404), Failure(400), Failure(400), "moved on", Failure(400)]
    missing, invalid, left_behind = [await client.ask("go") for _ in range(3)]
    await client.ask("next", session_id=left_behind.session_id)
    retried, refused = await client.retry_dead_letters("invalid_request")
    assert (retried.dead_run_id, refused.dead_run_id) == (invalid.run_id, left_behind.run_id)
    assert (refused.run_id, refused.error.reason) == ("", "CANNOT_RETRY")
    await (await client.attach(retried.run_id)).result()
    assert await dead_letters(client) == [retried.run_id, left_behind.run_id, missing.run_id]

    model.script = lambda request: "mended"
    again = [each.run_id for each in await client.retry_dead_letters() if each.run_id]
    assert [(await (await client.attach(run_id)).result()).text for run_id in again] == ["mended"] * 2
    with pytest.raises(ValueError, match="capacity"):
        await client.retry_dead_letters("busy")


async def test_an_unexpected_exception_in_a_worker_is_retried(serve, model, clock, monkeypatch, caplog):
    work, faults = AgentWorker.work, [KeyError(), OSError()]

    async def faulty(worker):
        if faults:
            raise faults.pop()
        await work(worker)

    monkeypatch.setattr(AgentWorker, "work", faulty)
    service, model.script = await serve("[retries]\njitter = 0", clock=clock), ["done"]
    events = await sit_out(service, await service.client.run("go"), clock)
    assert (waits(events), events[-1].run_ended.text) == ([5, 10], "done")
    assert "KeyError" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("limits", ["", "[retries]\ndeliveries = 1\nmax_lost_workers = 1"])
async def test_orderly_deploys_count_towards_nothing(serve, model, limits):
    service = await serve(QUICK_STOP + limits)
    gates = [Gate() for _ in range(6)]
    model.script = [*(Reply("thinking", hold=gate) for gate in gates), "done"]
    run = await service.client.run("go")
    for gate in gates:
        await gate.reached()
        await service.restart()
    assert (await run.result()).text == "done"
    assert waits(await replay(service.client, run.session_id)) == [0] * 6


async def test_a_deploy_while_a_run_is_isolated_is_not_held_against_it(serve, model, clock, monkeypatch):
    monkeypatch.setattr(quarantine, "CRASHES_BEFORE_ISOLATION", 0)
    monkeypatch.setattr(quarantine, "MAX_CRASHES_IN_ISOLATION", 1)
    service, gate = await serve(QUICK_STOP, clock=clock), Gate()
    model.script = [Reply("thinking", hold=gate), "done"]
    run = await service.client.run("go")
    await gate.reached()
    await service.restart()
    assert (await run.result()).text == "done"


async def test_overlapping_runs_pass_the_daily_quota_by_one_model_call_each_at_most(serve, model):
    prices = '[models."scripted:m"]\ninput_price = 1000\noutput_price = 0\n'
    client, gate = (await serve(f"{prices}[tenants.default]\nmax_daily_usd = 1")).client, Gate()
    model.script = lambda request: Reply(
        calls=[Call("calculator", {"expression": f"{len(request.messages)}+1"})], usage=Usage(100, 1), hold=gate
    )
    runs = [await client.run("go", builtin_tools=["calculator"]) for _ in range(4)]
    gate.open()
    receipts = [(await run.result()).receipt for run in runs]
    assert {each.stop_reason for each in receipts} == {pb.STOP_REASON_BUDGET_EXCEEDED}
    assert 10 <= len(model.requests) < 10 + len(runs)
