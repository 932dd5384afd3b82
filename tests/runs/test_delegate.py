import asyncio

import pytest

from tests.support.clock import ManualClock
from tests.support.events import of, replay, results, statuses, until
from tests.support.faults import QUICK_STOP, Crash, at
from turnwire import Client, Tier, TurnwireError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply, Usage
from turnwire_server.calls.ordering import CallScheduler


def family(child, parent=None):
    """The parent delegates once and then answers. `child` plays the sub-agent."""

    def script(request):
        if "delegate" not in request.tools:
            return child(request)
        if request.step:
            return f"The sub-agent says: {request.results[-1]}"
        return parent or Call("delegate", {"task": "do the work"})

    return script


def refunder():
    paid = []

    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def refund(cents: int) -> str:
        paid.append(cents)
        return "paid"

    return refund, paid


def refunds(request):
    return f"refund: {request.results[-1]}" if request.step else Call("refund", {"cents": 5})


async def test_the_receipt_includes_the_child(client, model):
    model.script = family(lambda request: Reply("42", usage=Usage(1000, 7)))
    result = await client.ask("go", builtin_tools=["delegate"])
    assert result.text == "The sub-agent says: 42"
    [ended] = of(await replay(client, result.session_id), "tool_ended")
    child = ended.child_run
    assert (child.parent_run_id, child.source) == (result.run_id, pb.RUN_SOURCE_DELEGATION)
    own = sum(each.usage.input_tokens for each in of(await replay(client, result.session_id), "model_call_ended"))
    assert result.receipt.usage.input_tokens == own + 1000
    assert (result.receipt.steps, result.receipt.model_calls) == (2, 3)
    assert [session.session_id async for session in client.list_sessions()] == [result.session_id]

    await client.delete_session(result.session_id)
    with pytest.raises(TurnwireError, match="no session"):
        await client.get_session(child.session_id)


@pytest.mark.parametrize("approve", [True, False])
async def test_a_childs_gated_tool_asks_on_the_parent_which_gives_up_its_worker(serve, model, approve):
    service, (refund, paid) = await serve(), refunder()
    model.script = family(refunds)
    run = await service.client.run("go", builtin_tools=["delegate"], tools=[refund])
    approval = await until(run, "approval_requested")
    await until(run, "run_suspended")
    assert (approval.run_id, approval.tool_name, paid) == (run.run_id, "refund", [])
    assert [each.approval_id async for each in service.client.list_approvals()] == [approval.approval_id]
    assert (await service.client.get_run(approval.child_run_id)).state == pb.RUN_STATE_AWAITING_APPROVAL

    await service.restart()
    await (run.approve if approve else run.deny)(approval.approval_id)
    result = await run.result()
    assert paid == ([5] if approve else [])
    assert ("paid" if approve else "approval was denied") in result.text
    assert result.receipt.tools_by_name["refund"].total == 1


async def test_aborting_the_parent_stops_the_child_first(client, model):
    gate = Gate()
    model.script = family(lambda request: Reply("thinking", hold=gate))
    run = await client.run("go", builtin_tools=["delegate"])
    await gate.reached()
    await run.abort()
    ended = await until(run, "tool_ended")
    assert ended.child_run.receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert ended.result.status == pb.TOOL_STATUS_ABORTED
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
    await model.requests[-1].closed()


async def test_aborting_a_suspended_parent_ends_the_child_and_its_approval(client, model):
    refund, paid = refunder()
    model.script = family(refunds)
    run = await client.run("go", builtin_tools=["delegate"], tools=[refund])
    approval = await until(run, "approval_requested")
    await until(run, "run_suspended")
    await run.abort()
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert (await client.get_run(approval.child_run_id)).receipt.stop_reason == pb.STOP_REASON_ABORTED
    with pytest.raises(TurnwireError, match="already decided or withdrawn"):
        await run.approve(approval.approval_id)
    assert paid == []


@pytest.mark.slow
async def test_a_crash_in_mid_delegation_rejoins_the_same_child(spawn, model):
    server = await spawn("[timeouts]\nlease = 0.5")
    entered, release, calls = asyncio.Event(), asyncio.Event(), []

    async def slow() -> str:
        calls.append(1)
        entered.set()
        await release.wait()
        return "slow result"

    model.script = family(lambda request: request.results[-1] if request.step else Call("slow", {}))
    async with Client(server.address) as client:
        run = await client.run("go", builtin_tools=["delegate"], tools=[slow])
        await entered.wait()
        await server.kill()
        await server.start()
        release.set()
        result = await run.result()
        assert result.text == "The sub-agent says: slow result"
        assert calls == [1]
        assert len([each async for each in client.list_runs()]) == 2
        assert result.receipt.attempts == 2


async def test_three_children_run_at_once(client, model):
    running, most, three = 0, 0, asyncio.Event()

    @tool(repeatable=True)
    async def work() -> str:
        nonlocal running, most
        running += 1
        most = max(most, running)
        if running == 3:
            three.set()
        await three.wait()
        running -= 1
        return "done"

    five = Reply(calls=[Call("delegate", {"task": f"task {n}"}) for n in range(5)])
    model.script = family(lambda request: "ok" if request.step else Call("work", {}), five)
    result = await client.ask("go", builtin_tools=["delegate"], tools=[work])
    events = await replay(client, result.session_id)
    assert statuses(events) == ["ok"] * 5
    assert most == 3
    first_end = next(event.sequence for event in events if event.HasField("tool_ended"))
    assert len(of(events[:first_end], "tool_dispatched")) == 3


async def test_a_child_draws_on_its_parents_budget_and_keeps_its_ceiling(client, model):
    refund, paid = refunder()
    model.script = family(lambda request: Reply(calls=[Call("refund", {"cents": request.step})], usage=Usage(600, 0)))
    options = {"risk_ceiling": Tier.CONFIRM_ONCE, "budget": pb.Budget(max_tokens=1000)}
    result = await client.ask("go", builtin_tools=["delegate"], tools=[refund], **options)
    assert result.receipt.stop_reason == pb.STOP_REASON_BUDGET_EXCEEDED
    assert "budget_exceeded" in text_of(results(await replay(client, result.session_id))[0].content)
    assert (result.receipt.tools_by_name["refund"].blocked, paid) == (2, [])


async def test_a_childs_unknown_outcome_guards_the_parent(serve, model):
    client = (await serve("[timeouts]\ncancel = 0.05")).client

    @tool(timeout=0.05, abortable=False)
    async def pay() -> str:
        await asyncio.Event().wait()

    def script(request):
        if "delegate" in request.tools:
            return Call("pay", {}) if request.step else Call("delegate", {"task": "pay"})
        return "unsure" if request.step else Call("pay", {})

    model.script = script
    result = await client.ask("go", builtin_tools=["delegate"], tools=[pay])
    [approval] = result.pending_approvals
    assert "unknown outcome" in approval.reason


@pytest.mark.parametrize("first_payer", ["parent", "sibling"])
async def test_an_unknown_outcome_holds_a_child_that_is_already_running(serve, model, first_payer):
    client = (await serve("[timeouts]\ncancel = 0.05")).client
    child_began, go_on, payments = asyncio.Event(), asyncio.Event(), []

    @tool(timeout=0.05, abortable=False)
    async def pay() -> str:
        payments.append(1)
        await asyncio.Event().wait()

    async def wait() -> str:
        child_began.set()
        await go_on.wait()
        return "now"

    def script(request):
        if "delegate" in request.tools:
            first = Call("pay", {}) if first_payer == "parent" else Call("delegate", {"task": "hurry"})
            return Reply(calls=[Call("delegate", {"task": "dawdle"}), first])
        if request.messages[0].text.startswith("hurry"):
            return "unsure" if request.step else Call("pay", {})
        return Call("pay" if request.step else "wait", {})

    model.script = script
    run = await client.run("go", builtin_tools=["delegate"], tools=[pay, wait])
    await child_began.wait()
    await until(run, "tool_ended")
    [child] = [each async for each in client.list_runs(state=pb.RUN_STATE_RUNNING) if each.parent_run_id]
    go_on.set()
    assert (await until(run, "approval_requested")).child_run_id == child.run_id
    assert payments == [1]


async def test_a_steer_stops_the_child_and_the_parent_goes_on(client, model):
    gate = Gate()
    model.script = family(lambda request: Reply("thinking", hold=gate))
    run = await client.run("go", builtin_tools=["delegate"])
    await gate.reached()
    await run.steer("never mind")
    result = await run.result()
    assert result.receipt.stop_reason == pb.STOP_REASON_COMPLETED
    assert statuses(await replay(client, run.session_id)) == ["aborted"]
    assert "never mind" in model.requests[-1].last_text


async def test_a_childs_approval_expires_into_a_denial(serve, model):
    clock, (refund, paid) = ManualClock(), refunder()
    client = (await serve(clock=clock)).client
    model.script = family(refunds)
    run = await client.run("go", builtin_tools=["delegate"], tools=[refund])
    await until(run, "run_suspended")
    clock.advance(24 * 3600)
    assert (await until(run, "approval_decided")).verdict == pb.VERDICT_EXPIRED
    assert "not given in time" in (await run.result()).text
    assert paid == []


async def test_a_child_meets_the_kill_switch_and_stops_at_fifty_steps(client, model):
    await client.set_kill_switch("calculator")
    model.script = family(lambda request: Call("calculator", {"expression": f"{request.step}+1"}))
    result = await client.ask("go", builtin_tools=["delegate", "calculator"])
    [ended] = of(await replay(client, result.session_id), "tool_ended")
    assert ended.child_run.receipt.stop_reason == pb.STOP_REASON_STEP_LIMIT
    assert result.receipt.tools_by_name["calculator"].blocked == 50


async def test_a_fault_in_the_parent_is_a_dead_letter_that_stops_its_child(serve, model, monkeypatch, caplog):
    client = (await serve("[retries]\ndeliveries = 1")).client
    gate = Gate()
    model.script = family(lambda request: Reply("thinking", hold=gate))
    run = await client.run("go", builtin_tools=["delegate"])
    await gate.reached()
    [child] = [each async for each in client.list_runs() if each.parent_run_id]
    monkeypatch.setattr(CallScheduler, "advance", lambda *_: 1 / 0)
    await run.append_message("this wakes the worker")
    error = (await run.result()).receipt.error
    assert (error.cause, "ZeroDivisionError" in error.message) == (pb.FAILURE_CAUSE_INTERNAL, True)
    assert (await (await client.attach(child.run_id)).result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
    caplog.clear()


@pytest.mark.parametrize("child_is", ["thinking", "waiting"])
async def test_a_dead_letters_receipt_includes_the_child_that_it_left(serve, model, monkeypatch, caplog, child_is):
    client, gate = (await serve("[retries]\ndeliveries = 1")).client, Gate()
    first = Reply(calls=[Call("calculator", {"expression": "1"})], usage=Usage(1000, 7))
    second = Reply("thinking", hold=gate) if child_is == "thinking" else Call("refund", {"cents": 5})
    model.script = family(lambda request: second if request.step else first)
    run = await client.run("go", builtin_tools=["delegate", "calculator"], tools=[refunder()[0]])
    await (gate.reached() if child_is == "thinking" else until(run, "run_suspended"))
    [child] = [each async for each in client.list_runs() if each.parent_run_id]
    advance = CallScheduler.advance
    monkeypatch.setattr(CallScheduler, "advance", lambda it, tx: 1 / 0 if tx.run.id == run.run_id else advance(it, tx))
    if child_is == "thinking":
        await run.append_message("this wakes the worker")
    else:
        await run.deny((await anext(client.list_approvals())).approval_id)
    receipt = (await run.result()).receipt
    childs = (await (await client.attach(child.run_id)).result()).receipt
    [own] = of(await replay(client, run.session_id), "model_call_ended")
    assert (receipt.stop_reason, receipt.model_calls) == (pb.STOP_REASON_DEAD_LETTER, 3)
    assert receipt.usage.input_tokens == own.usage.input_tokens + childs.usage.input_tokens
    assert receipt.usage.unreported_calls == childs.usage.unreported_calls == (child_is == "thinking")
    assert (await client.get_run(run.run_id)).receipt == receipt
    caplog.clear()


async def test_a_parent_that_is_given_up_at_a_takeover_counts_its_child(serve, model, monkeypatch):
    clock, gate = ManualClock(), Gate()
    service = await serve(f"{QUICK_STOP}[retries]\nmax_lost_workers = 1", clock=clock)
    first = Reply(calls=[Call("calculator", {"expression": "1"})], usage=Usage(1000, 7))
    model.script = family(lambda request: Reply("thinking", hold=gate) if request.step else first)
    run = await service.client.run("go", builtin_tools=["delegate", "calculator"])
    await gate.reached()
    crash = Crash(monkeypatch, at("retry_scheduled"))
    await service.stop()
    await crash.recover(service, clock)
    receipt = (await run.result()).receipt
    assert (receipt.stop_reason, receipt.model_calls) == (pb.STOP_REASON_DEAD_LETTER, 3)
    assert (receipt.usage.input_tokens > 1000, receipt.usage.unreported_calls) == (True, 1)
