"""The delays between retries, and dead letters, on a clock that only the test moves."""

import json

import grpc
import pytest

from tests.support.events import of, replay, until
from tests.support.faults import LEASE, Crash, at
from tests.support.promises import check_session
from turnwire import TurnwireError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, Usage
from turnwire_server.scheduling.retries import Retries

EXACT = "[retries]\njitter = 0\n"
CUT = Reply("half a", fault="cut")


def waits(events):
    return [
        (event.retry_scheduled.retry_time.ToMilliseconds() - event.time.ToMilliseconds()) / 1000
        for event in events
        if event.HasField("retry_scheduled")
    ]


async def sit_out(service, run, clock, restart=False):
    """Move the clock through each wait, first to just short of its end. Returns the session's events."""
    due = 0
    async for event in run:
        if event.HasField("attempt_started"):
            assert event.time.ToMilliseconds() >= due, "an attempt began before its wait was over"
        elif event.HasField("retry_scheduled"):
            due = event.retry_scheduled.retry_time.ToMilliseconds()
            clock.advance(max(0, due / 1000 - clock.now() - 0.125))
            if restart:
                await service.restart()
            await service.client.get_run(run.run_id)
            clock.advance(max(0, due / 1000 - clock.now()))
    return await check_session(service.client, run.session_id)


async def dead_letters(client):
    return [run.run_id async for run in client.list_runs(state="dead_letter")]


@pytest.mark.parametrize(
    ("answers", "settings", "expected", "cause"),
    [
        ([Failure(503)] * 5, "", [30, 120, 300, 750], "CAPACITY"),
        ([Failure(429)] * 4, "deliveries = 1\nmax_capacity_seconds = 10", [1, 2, 4], "CAPACITY"),
        ([CUT] * 5, "", [5, 10, 20, 40], "TRANSPORT"),
        ([CUT] * 8, "deliveries = 8", [5, 10, 20, 40, 80, 120, 120], "TRANSPORT"),
        ([CUT, Failure(503), CUT, Failure(503), CUT], "", [5, 30, 10, 120], "TRANSPORT"),
        ([Failure(429, retry_after=7), *[Failure(503)] * 5], "deliveries = 5", [7, 30, 120, 300, 743], "CAPACITY"),
        ([Failure(429, retry_after=500)] * 3, "", [500, 500], "CAPACITY"),
        ([Failure(429, retry_after=3600)], "", [], "CAPACITY"),
        ([Failure(401)], "", [], "AUTH"),
        ([Failure(429, code="insufficient_quota")], "", [], "QUOTA"),
        ([Failure(404)], "", [], "NOT_FOUND"),
        ([Failure(400)], "", [], "INVALID_REQUEST"),
    ],
)
@pytest.mark.slow
async def test_each_failure_waits_longer_each_time_until_a_dead_letter(
    serve, model, clock, answers, settings, expected, cause
):
    service = await serve(EXACT + settings, clock=clock)
    model.script = answers
    events = await sit_out(service, await service.client.run("go"), clock)
    receipt = events[-1].run_ended.receipt
    assert waits(events) == expected
    assert receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER
    assert pb.FailureCause.Name(receipt.error.cause) == f"FAILURE_CAUSE_{cause}"
    assert receipt.attempts == receipt.model_calls == len(model.requests) == len(answers)


@pytest.mark.parametrize(("failure", "expected"), [(Failure(503), [30, 120, 300, 750]), (CUT, [5, 10, 20, 40])])
async def test_waits_and_the_budget_survive_restarts(serve, model, clock, failure, expected):
    service = await serve(EXACT, clock=clock)
    model.script = lambda request: failure
    events = await sit_out(service, await service.client.run("go"), clock, restart=True)
    assert (waits(events), len(model.requests)) == (expected, 5)


@pytest.mark.parametrize("written", [(), ("deliveries",), ("capacity_waits",), ("max_lost_workers",)])
async def test_seven_429s_are_waited_out_whether_or_not_a_default_is_written(serve, model, clock, written):
    lines = [f"{key} = {json.dumps(getattr(Retries(), key))}" for key in written]
    service = await serve(EXACT + "\n".join(lines), clock=clock)
    model.script = [*[Failure(429)] * 7, "done"]
    events = await sit_out(service, await service.client.run("go"), clock)
    assert (waits(events), events[-1].run_ended.text) == ([1, 2, 4, 8, 16, 30, 30], "done")


async def test_jitter_only_lengthens_a_wait_and_keeps_within_the_total(serve, model, clock):
    service = await serve(clock=clock)
    model.script = lambda request: Failure(503)
    run = await service.client.run("go")
    async for event in run:
        if event.HasField("retry_scheduled"):
            clock.advance(1000)
    found = waits(await replay(service.client, run.session_id))
    assert all(delay <= wait <= delay * 1.1 for delay, wait in zip([30, 120, 300], found, strict=False))
    assert found[:3] != [30, 120, 300] and sum(found) == pytest.approx(1200, abs=0.01)


async def test_progress_resets_the_delay_and_the_receipt_keeps_every_attempt(serve, model, clock):
    service = await serve(EXACT, clock=clock)
    step = Reply(calls=[Call("calculator", {"expression": "1+1"})], usage=Usage(100, 1))
    model.script = [*[CUT] * 4, step, *[CUT] * 4, Reply("2", usage=Usage(200, 2))]
    events = await sit_out(service, await service.client.run("go", builtin_tools=["calculator"]), clock)
    receipt = events[-1].run_ended.receipt
    assert waits(events) == [5, 10, 20, 40] * 2
    assert (receipt.stop_reason, receipt.attempts) == (pb.STOP_REASON_COMPLETED, 9)
    assert (receipt.usage.input_tokens, receipt.usage.unreported_calls) == (300, 8)


async def test_a_run_waits_for_a_resting_pool_without_asking_it(serve, model, clock):
    service = await serve(EXACT, clock=clock)
    model.script = [Failure(429, retry_after=200), "one", "two"]
    first = await service.client.run("go")
    await until(first, "retry_scheduled")
    clock.advance(50)
    second = await service.client.run("go")
    await until(second, "retry_scheduled")
    assert (waits(await replay(service.client, second.session_id)), len(model.requests)) == ([150], 1)
    clock.advance(150)
    assert {(await run.result()).text for run in (first, second)} == {"one", "two"}


async def test_lost_workers_back_off_outside_the_budget_up_to_their_own_cap(serve, model, clock, monkeypatch):
    service = await serve(f"{EXACT}deliveries = 2\nmax_lost_workers = 4", clock=clock)
    gates = [Gate() for _ in range(4)]
    model.script = [Reply("thinking", hold=gate) for gate in gates]
    run = await service.client.run("go")
    for gate in gates:
        await gate.reached()
        crash = Crash(monkeypatch, at("model_call_ended"))
        gate.open()
        await crash.recover(service, clock, away=2 * LEASE)
        if gate is not gates[-1]:
            await until(run, "retry_scheduled")
            clock.advance(1)
    receipt = (await run.result()).receipt
    assert waits(await check_session(service.client, run.session_id)) == [0, 0.25, 0.5]
    assert (receipt.stop_reason, receipt.error.cause) == (pb.STOP_REASON_DEAD_LETTER, pb.FAILURE_CAUSE_WORKER_LOST)
    assert "lost 4 workers" in receipt.error.message
    assert receipt.usage.unreported_calls == 4


@pytest.mark.parametrize(("command", "reason"), [("abort", pb.STOP_REASON_ABORTED), ("pause", pb.STOP_REASON_PAUSED)])
async def test_a_wait_ends_when_the_run_is_stopped(serve, model, clock, command, reason):
    service = await serve(clock=clock)
    model.script = [Failure(503)]
    run = await service.client.run("go")
    await until(run, "retry_scheduled")
    await service.restart()
    await getattr(run, command)()
    assert ((await run.result()).receipt.stop_reason, len(model.requests)) == (reason, 1)
    await check_session(service.client, run.session_id)


async def test_an_operator_ends_a_wait_and_a_steer_survives_it(serve, model, clock):
    service = await serve(clock=clock)
    model.script = [Failure(429, retry_after=600), Failure(429, retry_after=500), "done"]
    run = await service.client.run("go")
    await until(run, "retry_scheduled")
    await run.steer("in French")
    await service.restart()
    assert (await service.client.retry_run(run.run_id)).run_id == run.run_id
    await until(run, "model_call_ended")
    await until(run, "retry_scheduled")
    await service.client.retry_run(run.run_id)
    assert (await run.result()).text == "done"
    assert model.requests[-1].last_text.count("in French") == 1
    await check_session(service.client, run.session_id)


async def test_a_dead_letter_is_retried_once_as_a_linked_run_that_repeats_nothing(serve, model):
    paid = []

    @tool
    async def pay() -> str:
        paid.append(1)
        return "paid"

    service = await serve()
    client = service.client
    model.script = [Call("pay"), Failure(400, "no such parameter"), "done"]
    dead = await client.ask("go", tools=[pay])
    [notice] = [message for message in dead.messages if message.label == "dead_letter"]
    assert notice.role == pb.ROLE_APP and "no such parameter" in text_of(notice.content)
    await service.restart()
    assert await dead_letters(client) == [dead.run_id]

    retried = await client.attach((await client.retry_run(dead.run_id)).run_id)
    assert (await retried.result()).text == "done"
    info = await client.get_run(retried.run_id)
    assert (info.retry_of_run_id, info.session_id) == (dead.run_id, dead.session_id)
    assert (paid, await dead_letters(client)) == ([1], [])
    assert model.requests[-1].messages == model.requests[-2].messages
    with pytest.raises(TurnwireError) as again:
        await client.retry_run(dead.run_id)
    assert again.value.reason == "NOT_A_DEAD_LETTER"
    assert len(of(await check_session(client, dead.session_id), "run_ended")) == 2


async def test_a_session_goes_on_after_a_dead_letter_which_can_then_only_be_dismissed(client, model):
    model.script = [Failure(400), "fine"]
    dead = await client.ask("go")
    assert (await client.ask("again", session_id=dead.session_id)).text == "fine"
    with pytest.raises(TurnwireError, match="moved on"):
        await client.retry_run(dead.run_id)
    await client.dismiss_run(dead.run_id)
    assert await dead_letters(client) == []
    assert (await client.get_run(dead.run_id)).receipt == dead.receipt
    with pytest.raises(TurnwireError) as again:
        await client.dismiss_run(dead.run_id)
    assert again.value.code == grpc.StatusCode.FAILED_PRECONDITION


async def test_a_retry_gets_the_steer_that_its_dead_letter_discarded(serve, model):
    client, gate = (await serve("[retries]\ndeliveries = 1")).client, Gate()
    model.script = [Reply("half a", hold=gate, fault="cut")]
    run = await client.run("Refund")
    await gate.reached()
    await run.steer("Do not refund")
    gate.open()
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER

    model.script = ["I will not."]
    await (await client.attach((await client.retry_run(run.run_id)).run_id)).result()
    assert "Do not refund" in model.requests[-1].last_text
    await check_session(client, run.session_id)


async def test_a_wait_ends_with_the_time_budget(serve, model, clock):
    service, model.script = await serve(EXACT, clock=clock), [Failure(503)]
    events = await sit_out(service, await service.client.run("go", max_seconds=8), clock)
    assert (waits(events), events[-1].run_ended.receipt.stop_reason) == ([8], pb.STOP_REASON_BUDGET_EXCEEDED)
