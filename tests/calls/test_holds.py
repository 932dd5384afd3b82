"""An unknown outcome holds its tool until that very outcome is dealt with, whoever makes the repeat."""

import asyncio
from itertools import count

import pytest

from tests.calls.test_unknown_outcomes import PAY, bank, is_held, pays
from tests.support.clock import ManualClock
from tests.support.events import replay, statuses, until
from tests.support.faults import RawHost
from tests.support.promises import check_session
from turnwire import Deferred, ToolOutput
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply
from turnwire_server.calls.ordering import CallScheduler
from turnwire_server.runs.sub_agents import SubAgents

DELEGATE = Call("delegate", {"task": "pay"})


async def test_a_hosts_late_answer_withdraws_the_repeat_that_waits_for_approval(serve, model):
    service = await serve("[timeouts]\ntool_call = 0.05\ncancel = 0.01")
    client, host = service.client, await RawHost(service.address).connect()
    model.script = [PAY, PAY, "It was paid."]
    waiting = await client.ask("go", toolsets=["bank"])
    call = await host.next("call")
    await host.answer(call, "payment 77")
    await host.ack_of(call)
    assert [each async for each in client.list_calls()] == []
    assert (await client.wait(waiting)).text == "It was paid."
    assert "payment 77" in model.requests[-1].last_text
    assert statuses(await check_session(client, waiting.session_id)) == ["unknown", "skipped"]
    await host.drop()


async def test_an_approval_does_not_cover_an_unknown_outcome_that_came_after_it_was_asked(client, model):
    pay, model.script = bank(2), [pays(1), Reply(calls=[pays(2), pays(3)]), "Done."]
    waiting = await client.ask("go", tools=[pay])
    for approval in list(waiting.pending_approvals):
        await client.approve(approval.approval_id)
        waiting = await client.wait(waiting)
    [again] = waiting.pending_approvals
    assert (again.call_id, again.cause) == (approval.call_id, pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME)
    assert [each.call_id for each in again.earlier_effects] == pay.paid[::-1]
    await client.approve(again.approval_id)
    assert ((await client.wait(waiting)).text, len(pay.paid)) == ("Done.", 3)


async def test_a_workflows_step_gets_the_result_that_reconcile_found(serve, tmp_path):
    (tmp_path / "flow.toml").write_text("""
        toolsets = ["bank"]
        output = "${first.text}"
        steps = [
          { id = "first", tool = "pay", continue_on_error = true },
          { id = "again", tool = "pay", if = "first.status != 'ok'" },
        ]
    """)
    client, pay = (await serve('workflows = ["flow.toml"]')).client, bank(reconcile=lambda _: "payment 77")
    await client.host("bank", [pay]).start()
    ended = await until(await client.start_workflow("flow"), "run_ended")
    assert (ended.output_json, len(pay.paid)) == ('"payment 77"', 1)


async def test_a_sub_agent_stays_held_while_its_siblings_call_is_unknown(client, model):
    pay = bank(2)
    both_sent = asyncio.Event()
    amounts = count()

    async def wait_for_the_other(context, output):
        if len(pay.paid) == 2:
            both_sent.set()
        await both_sent.wait()

    def script(request):
        if "delegate" in request.tools:
            return "Done." if request.step else Reply(calls=[DELEGATE, DELEGATE])
        return pays(next(amounts)) if request.step < 3 else "Paid."

    model.script = script
    run = await client.run("go", tools=[pay], builtin_tools=["delegate"], after_tool=wait_for_the_other)
    while len((await until(run, "run_suspended")).approval_ids) < 2:
        pass
    await run.resolve_call(pay.paid[0], ToolOutput("declined", is_error=True))
    while len((await until(run, "run_suspended")).approval_ids) < 2:
        pass
    assert len(pay.paid) == 2


async def test_a_dead_letter_holds_what_its_sub_agent_may_have_been_calling(serve, model, monkeypatch, caplog):
    client, paying = (await serve("[retries]\ndeliveries = 1\n[timeouts]\ncancel = 0.01")).client, asyncio.Event()

    async def pay():
        paying.set()
        await asyncio.Event().wait()

    model.script = [DELEGATE, PAY]
    await client.host("bank", [pay]).start()
    run = await client.run("go", toolsets=["bank"], builtin_tools=["delegate"])
    await paying.wait()
    advance = CallScheduler.advance
    with monkeypatch.context() as patch:
        patch.setattr(
            CallScheduler, "advance", lambda self, tx: 1 / 0 if tx.run.id == run.run_id else advance(self, tx)
        )
        await run.append_message("this wakes the worker")
        assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER
    caplog.clear()
    assert await is_held(client, run.session_id, bank(0))


@pytest.mark.parametrize("stop", ["steer", "abort"])
async def test_a_result_reaches_the_parent_of_a_sub_agent_that_is_stopped_before_it_can_report(client, model, stop):
    async def pay():
        return Deferred()

    gate = Gate()
    model.script = [DELEGATE, PAY, Reply("It is paid.", hold=gate), "Noted.", "Noted."]
    run = await client.run("go", tools=[pay], builtin_tools=["delegate"])
    call = await until(run, "call_waiting")
    await run.resolve_call(call.call_id, "payment 77")
    await gate.reached()
    await getattr(run, stop)("wait")
    await run.result()
    await client.ask("and?", session_id=run.session_id)
    assert model.requests[-1].raw.count(b"payment 77") == 1
    assert [each async for each in client.list_calls()] == []
    assert statuses(await replay(client, run.session_id)) == ["aborted"]


async def test_a_result_reaches_the_parent_of_a_sub_agent_that_gave_up_first(serve, model, monkeypatch):
    async def pay():
        return Deferred(timeout=1)

    async def slow_execute(self, delivery):
        await child_ended.wait()
        return await execute(self, delivery)

    clock, child_ended, execute = ManualClock(), asyncio.Event(), SubAgents.execute
    client = (await serve(clock=clock)).client
    model.script = [DELEGATE, PAY, "No word from the bank.", "Noted."]
    run = await client.run("go", tools=[pay], builtin_tools=["delegate"])
    call = await until(run, "call_waiting")
    await until(run, "run_waiting")
    monkeypatch.setattr(SubAgents, "execute", slow_execute)
    await run.resolve_call(call.call_id, "payment 77")
    clock.advance(1)
    await (await client.attach(call.child_run_id)).result()
    child_ended.set()
    await run.result()
    assert "payment 77" in model.requests[-1].last_text


@pytest.mark.parametrize(("instance", "delegated"), [("first", False), ("first", True), ("another", False)])
async def test_only_the_host_that_had_an_unknown_call_can_say_that_it_never_began(serve, model, instance, delegated):
    service = await serve("[timeouts]\ntool_call = 0.05\ncancel = 0.01")
    client, host = service.client, await RawHost(service.address).connect()
    model.script = [*[DELEGATE] * delegated, PAY, "Unsure.", "Unsure.", "Noted."]
    session_id = (await client.ask("go", toolsets=["bank"], builtin_tools=["delegate"])).session_id
    call = await host.next("call")
    await host.drop()
    host = await RawHost(service.address, instance).connect(held=[call.token])
    await host.send(results=[pb.CallResult(token=call.token, cancelled=True, not_started=True)])
    await host.ack_of(call)
    await host.drop()
    await client.ask("and?", session_id=session_id)
    assert ("failed:" in model.requests[-1].last_text) == (instance == "first")
    assert await is_held(client, session_id, bank(0)) == (instance != "first")
