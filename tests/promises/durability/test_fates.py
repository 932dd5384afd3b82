"""What becomes of a call whose host, server or patience is lost. `read` is idempotent, and `pay` is not."""

import pytest

from tests.support.events import of, results, statuses, until
from tests.support.faults import QUICK_STOP, Crash, at
from tests.support.promises import check_session
from turnwire import Client, Tier, ToolContext, TurnwireError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply

both_kinds = pytest.mark.parametrize("name", ["read", "pay"])
IMPATIENT = "[timeouts]\nhost_reconnect = 0.05\n"


async def calling(service, model, name, *later):
    model.script = lambda request: [Call(name), *later, "done"][request.step]
    return await service.client.run("go", toolsets=["bank"])


async def finished(service, run):
    await run.result()
    return await check_session(service.client, run.session_id, idempotent={"read"})


async def left_unknown(service, model, host, *later):
    """A run whose `pay` has lost its host."""
    run = await calling(service, model, "pay", *later)
    call = await host.next("call")
    await host.drop()
    assert (await until(run, "tool_ended")).result.status == pb.TOOL_STATUS_UNKNOWN
    return run, call


@both_kinds
async def test_a_call_that_was_not_dispatched_when_the_server_died_is_dispatched(
    serve, model, raw_host, clock, monkeypatch, name
):
    service = await serve(QUICK_STOP, clock=clock)
    await (host := await raw_host(service)).drop()
    crash = Crash(monkeypatch, at("tool_started"), after=True)
    run = await calling(service, model, name)
    await crash.recover(service, clock)
    await host.connect()
    await host.answer(await host.next("call"))
    events = await finished(service, run)
    assert (statuses(events), len(model.requests)) == (["ok"], 2)


@both_kinds
async def test_no_host_in_time_is_an_error(serve, model, raw_host, name):
    service = await serve("[timeouts]\nfind_host = 0.05")
    host = await raw_host(service)
    await host.send(unregister="bank")
    await host.next("toolset_ack")
    events = await finished(service, await calling(service, model, name))
    assert statuses(events) == ["error"] and not of(events, "tool_dispatched")
    assert text_of(results(events)[0].content).startswith("Not run: no host")


@both_kinds
@pytest.mark.parametrize("restart", [False, True], ids=["same server", "restarted"])
@pytest.mark.parametrize("holds", [True, False], ids=["holds it", "never got it"])
async def test_a_host_that_comes_back_is_sent_only_what_it_does_not_hold(serve, model, raw_host, name, restart, holds):
    service = await serve(QUICK_STOP)
    host = await raw_host(service)
    run = await calling(service, model, name)
    call = await host.next("call")
    if restart:
        await service.restart()
        await until(run, "retry_scheduled")
        await until(run, "attempt_started")
    await host.connect(held=[call.token] * holds)
    if not holds:
        assert await host.next("call") == call
    await host.answer(call)
    await host.ack_of(call)
    assert len(host.calls) == (1 if holds else 2)
    assert statuses(await finished(service, run)) == ["ok"]


async def test_an_idempotent_call_whose_host_is_lost_goes_to_another_under_the_same_id(serve, model, raw_host):
    service = await serve(IMPATIENT)
    first = await raw_host(service)
    run = await calling(service, model, "read")
    lost = await first.next("call")
    second = await raw_host(service, "second")
    await first.drop()
    again = await second.next("call")
    assert again.call_id == lost.call_id and again.token != lost.token
    await second.answer(again)
    assert statuses(await finished(service, run)) == ["ok"]


async def test_a_lost_call_that_a_gate_stops_is_not_said_never_to_have_run(serve, model, raw_host):
    service = await serve(IMPATIENT)
    first = await raw_host(service)
    run = await calling(service, model, "read")
    await first.next("call")
    second = await raw_host(service, "second")
    await service.client.set_kill_switch("read")
    await first.drop()
    [result] = results(await finished(service, run))
    assert (result.status, second.calls) == (pb.TOOL_STATUS_ERROR, [])
    assert "may have run" in text_of(result.content)


async def test_an_idempotent_call_is_sent_again_three_times_at_most(serve, model, raw_host):
    service = await serve(IMPATIENT)
    host = await raw_host(service, "0")
    run = await calling(service, model, "read")
    for number in range(1, 5):
        await host.next("call")
        lost, host = host, await raw_host(service, str(number))
        await lost.drop()
    events = await finished(service, run)
    assert statuses(events) == ["error"]
    assert [each.delivery for each in of(events, "tool_dispatched")] == [1, 2, 3, 4]


async def test_any_other_call_whose_host_is_lost_is_unknown_though_another_host_is_there(serve, model, raw_host):
    service = await serve(IMPATIENT)
    first = await raw_host(service)
    run = await calling(service, model, "pay")
    await first.next("call")
    await raw_host(service, "second")
    await first.drop()
    assert statuses(await finished(service, run)) == ["unknown"]
    assert "may or may not have taken effect" in model.requests[-1].results[0]


@pytest.mark.parametrize(("name", "status"), [("read", "timeout"), ("pay", "unknown")])
async def test_a_call_past_its_deadline(serve, model, raw_host, name, status):
    service = await serve(QUICK_STOP)
    host = await raw_host(service, timeout_seconds=0.05)
    run = await calling(service, model, name)
    assert (await host.next("call")).token == await host.next("cancel")
    assert statuses(await finished(service, run)) == [status]


@both_kinds
@pytest.mark.parametrize(("command", "status"), [("steer", "skipped"), ("abort", "aborted")])
async def test_a_call_cancelled_before_it_starts(serve, model, raw_host, name, command, status):
    service = await serve()
    host = await raw_host(service)
    await host.send(unregister="bank")
    await host.next("toolset_ack")
    run = await calling(service, model, name)
    await until(run, "tool_started")
    await getattr(run, command)("stop")
    events = await finished(service, run)
    assert statuses(events) == [status] and not of(events, "tool_dispatched")


async def test_a_call_that_never_reached_its_host_is_not_sent_after_an_abort(
    serve, model, raw_host, clock, monkeypatch
):
    service = await serve("[timeouts]\ndrain = 0.001\ncancel = 20", clock=clock)
    host = await raw_host(service)
    crash = Crash(monkeypatch, at("tool_dispatched"), after=True)
    run = await calling(service, model, "pay")
    await crash.recover(service, clock)
    await run.abort()
    await host.connect()
    assert statuses(await finished(service, run)) == ["aborted"]
    await service.stop()
    await host.held_after_goodbye(pb.Call())
    assert not host.calls


@pytest.mark.parametrize(
    ("name", "reply", "status"),
    [
        ("read", "result", "ok"),
        ("read", "cancelled", "aborted"),
        ("read", "silence", "aborted"),
        ("pay", "result", "ok"),
        ("pay", "cancelled", "unknown"),
        ("pay", "silence", "unknown"),
    ],
)
async def test_a_call_cancelled_after_it_starts(serve, model, raw_host, name, reply, status):
    service = await serve(f"[timeouts]\ncancel = {0.05 if reply == 'silence' else 20}")
    host = await raw_host(service)
    run = await calling(service, model, name)
    call = await host.next("call")
    await run.abort()
    assert await host.next("cancel") == call.token
    if reply == "result":
        await host.answer(call)
    elif reply == "cancelled":
        await host.send(results=[pb.CallResult(token=call.token, cancelled=True)])
    events = await finished(service, run)
    assert statuses(events) == [status]
    assert events[-1].run_ended.receipt.stop_reason == pb.STOP_REASON_ABORTED


async def test_a_cancelled_call_is_not_forgotten_before_its_result_is_stored(
    serve, model, raw_host, clock, monkeypatch
):
    service = await serve("[timeouts]\ndrain = 0.001\ncancel = 0.5", clock=clock)
    host = await raw_host(service, timeout_seconds=0.05)
    crash = Crash(monkeypatch, at("tool_ended"))
    run = await calling(service, model, "pay")
    call = await host.next("call")
    await host.next("cancel")
    await host.send(results=[cancelled := pb.CallResult(token=call.token, cancelled=True)])
    await crash.recover(service, clock)
    held = await host.held_after_goodbye(call)
    assert held, "the host was told to forget a call that the log shows as open, so it would be sent again"
    await host.connect(held)
    await host.send(results=[cancelled])
    assert statuses(await finished(service, run)) == ["unknown"]


async def test_only_an_approval_lifts_the_guard_after_an_unknown(serve, model, raw_host):
    service = await serve(IMPATIENT)
    run, _ = await left_unknown(service, model, await raw_host(service), Call("read"), Call("pay", {"try": 2}))
    host = await raw_host(service, "second")
    await host.answer(await host.next("call"))
    refused = await until(run, "approval_requested")
    assert (refused.tool_name, "unknown outcome" in refused.reason) == ("pay", True)
    await run.deny(refused.approval_id)
    await run.result()

    await service.restart()
    await host.connect()
    model.script = [Call("pay", {"try": 3}), Call("pay", {"try": 4}), "done"]
    run = await service.client.run("again", session_id=run.session_id, toolsets=["bank"])
    await run.approve((await until(run, "approval_requested")).approval_id)
    for _ in range(2):
        await host.answer(await host.next("call"))
    events = await finished(service, run)
    assert statuses(events) == ["unknown", "ok", "blocked", "ok", "ok"]
    assert len(of(events, "approval_requested")) == 2


async def test_a_late_result_passes_the_after_hook_of_its_own_run_and_becomes_one_note(serve, model, raw_host):
    service = await serve(IMPATIENT)
    host = await raw_host(service, after_hook=True)
    run, call = await left_unknown(service, model, host)
    await run.result()
    await host.connect(held=[call.token])
    for _ in range(2):
        await host.answer(call, "paid from card 4242")
    await host.ack_of(call, times=2)

    await service.restart()
    await host.connect()
    model.script = ["done"]
    run = await service.client.run("and now?", session_id=run.session_id)
    hook = await host.next("hook_call")
    assert (hook.call.call_id, text_of(hook.output.content)) == (call.call_id, "paid from card 4242")
    redacted = pb.ToolOutput(content=[pb.Block(text="paid from card ****")])
    await host.send(hook_reply=pb.HookReply(hook_id=hook.hook_id, output=redacted))
    events = await finished(service, run)
    assert statuses(events) == ["unknown"]
    assert [message.label for message in of(events, "message_added")].count("late_result") == 1
    assert b"paid from card ****" in model.requests[-1].raw
    assert not [event for event in events if b"card 4242" in event.SerializeToString()]

    assert [each.run_id for each in events if each.HasField("tool_returned")] == [call.run_id]
    assert [each async for each in service.client.list_calls()] == []


async def test_a_duplicate_result_is_acknowledged_and_dropped(serve, model, raw_host):
    service = await serve()
    host = await raw_host(service)
    run = await calling(service, model, "pay")
    await host.answer(call := await host.next("call"), "first")
    before = await finished(service, run)
    await host.answer(call, "second")
    await host.ack_of(call, times=2)
    assert await finished(service, run) == before
    assert model.requests[-1].results == ["first"]


async def test_a_result_that_comes_while_no_worker_is_live_is_kept(serve, model, raw_host, clock, monkeypatch):
    service = await serve(QUICK_STOP, clock=clock)
    host = await raw_host(service)
    run = await calling(service, model, "pay")
    call = await host.next("call")
    crash = Crash(monkeypatch, at("retry_scheduled"))
    await service.restart()
    assert crash.happened.is_set()
    await host.connect(held=[call.token])
    await host.answer(call, "paid")
    await host.ack_of(call)
    await host.drop()
    await until(run, "tool_returned")
    clock.advance(3600)
    assert statuses(await finished(service, run)) == ["ok"]
    assert model.requests[-1].results == ["paid"]


async def test_a_host_has_its_grace_however_long_the_server_was_away(serve, model, raw_host, clock):
    service = await serve(QUICK_STOP, clock=clock)
    host = await raw_host(service)
    run = await calling(service, model, "pay")
    call = await host.next("call")
    await service.stop()
    clock.advance(24 * 3600)
    await service.start()
    await until(run, "retry_scheduled")
    await until(run, "attempt_started")
    await host.connect(held=[call.token])
    await host.answer(call)
    assert statuses(await finished(service, run)) == ["ok"]


async def test_a_restarted_caller_takes_its_tools_back_if_they_are_the_same(serve, model):
    paid = []

    @tool(name="pay")
    async def other(euros: float) -> str:
        raise AssertionError

    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def pay(cents: int, context: ToolContext) -> str:
        paid.append((context.call_id, cents))
        return "paid"

    service = await serve()
    model.script = [Call("pay", {"cents": 5}), "done"]
    async with Client(service.address) as first:
        waiting = await first.ask("go", tools=[pay])
    await service.restart()
    async with Client(service.address) as second:
        with pytest.raises(TurnwireError, match="definition"):
            await second.attach(waiting.run_id, tools=[other])
        run = await second.attach(waiting.run_id, tools=[pay])
        [approval] = waiting.pending_approvals
        await run.approve(approval.approval_id)
        assert (await run.result()).text == "done"
    assert paid == [(approval.call_id, 5)]


async def test_a_lost_call_that_finds_no_other_host_may_have_run(serve, model, raw_host):
    service = await serve(IMPATIENT + "find_host = 0.05")
    host = await raw_host(service)
    run = await calling(service, model, "read")
    await host.next("call")
    await host.drop()
    [result] = results(await finished(service, run))
    assert "may have run" in text_of(result.content)


@pytest.mark.parametrize("answer", [{"cancelled": True}, {"outcome_unknown": {}}])
async def test_an_answer_with_no_output_that_comes_through_the_log_is_no_late_result(serve, model, raw_host, answer):
    service, other = await serve("[timeouts]\ncancel = 60"), await serve()
    host = await raw_host(service)
    run = await calling(service, model, "pay")
    call = await host.next("call")
    await run.steer("do not pay")
    await host.next("cancel")
    await (await raw_host(other)).send(results=[pb.CallResult(token=call.token, **answer)])
    events = await finished(service, run)
    assert statuses(events) == ["unknown"] and of(events, "tool_returned")
    assert "late_result" not in [message.label for message in of(events, "message_added")]


async def test_after_an_unknown_each_call_of_a_confirm_once_tool_is_asked_about(serve, model, raw_host):
    service = await serve(IMPATIENT)
    host = await raw_host(service, tier=pb.TIER_CONFIRM_ONCE)
    run = await calling(service, model, "pay", Reply(calls=[Call("pay", {"cents": 1}), Call("pay")]))
    await run.approve((await until(run, "approval_requested")).approval_id)
    await host.next("call")
    await host.drop()
    await until(run, "tool_ended")
    await until(run, "run_suspended")
    asked = {approval.arguments_json async for approval in service.client.list_approvals()}
    assert asked == {'{"cents": 1}', "{}"}


async def test_approving_one_call_does_not_let_the_next_of_its_step_past_the_guard(serve, model, raw_host):
    service, both = await serve(IMPATIENT), Reply(calls=[Call("pay", {"cents": 1}), Call("pay")])
    run, _ = await left_unknown(service, model, await raw_host(service, exclusive=True), both)
    host = await raw_host(service, "second", exclusive=True)
    await run.approve((await until(run, "approval_requested")).approval_id)
    await host.answer(await host.next("call"))
    await run.deny((await until(run, "approval_requested")).approval_id)
    assert statuses(await finished(service, run)) == ["unknown", "ok", "blocked"]


async def test_supplied_history_keeps_the_guard_of_an_unknown(serve, model, raw_host):
    service = await serve(IMPATIENT)
    run, _ = await left_unknown(service, model, await raw_host(service))
    history, model.script = (await run.result()).messages, [Call("pay")]
    [approval] = (await service.client.ask("again", history=history, toolsets=["bank"])).pending_approvals
    assert "unknown outcome" in approval.reason
