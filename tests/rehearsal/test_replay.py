"""Under the same agent, a rehearsal is the real run again, whatever happened to that."""

import pytest

from tests.support.clock import ManualClock
from tests.support.drafts import rule
from tests.support.gating import Till
from tests.support.rehearsals import assert_same, draft, gist, open_shop, script, step, swap
from turnwire import Deny, NeedsApproval, Tier
from turnwire import v1 as pb
from turnwire.testing import Failure, Gate, Reply
from turnwire_server.planning import planner

pytestmark = pytest.mark.slow


async def test_results_of_every_kind_come_in_order_of_occurrence(client, model):
    await open_shop(client, model)
    looks = step("look", order=1) + step("look", order=1, _i="again") + step("look", order="x") + step("nothing")
    first = await client.ask(looks + step(cents=5) + step(cents=5) + step(cents=5, _again=True), agent="support")
    await client.ask(step(cents=13) + step(cents=14) + step(cents=15), agent="support", session_id=first.session_id)
    report = await assert_same(client, model, runs=2)
    assert [(each.real.writes, each.real.approvals) for each in report.cases] == [(2, []), (3, [])]


async def test_arguments_match_in_any_spelling(client, model):
    await open_shop(client, model)
    await client.ask(step(cents=5, order=1), agent="support")
    candidate = await draft(client, swap('{"cents": 5, "order": 1}', '{"_i": "why", "order":1, "cents":5.0}'))
    assert [gist(each) for each in (await client.rehearse(candidate)).cases] == [["same"]]


async def test_approvers_and_hooks_say_what_they_said(client, model):
    def before(call):
        cents = call.arguments["cents"]
        if cents == 1:
            return Deny("too little")
        return {2: {"cents": 20}, 3: NeedsApproval("look at this")}.get(cents)

    shop = await open_shop(client, model, host={"before_tool": before}, tier=Tier.CONFIRM_ONCE)
    result = await client.ask("".join(step(cents=each) for each in (1, 7, 8, 2, 3)), agent="support")
    for decide, options in [(client.deny, {}), (client.approve, {"arguments": {"cents": 80}}), (client.approve, {})]:
        await decide(result.pending_approvals[0].approval_id, "because", **options)
        result = await client.wait(result)
    await client.ask(step(cents=9), agent="support", session_id=result.session_id)
    assert [cents for _, cents in shop.calls] == [80, 20, 3, 9]
    report = await assert_same(client, model, runs=2)
    assert [each.rehearsed.approvals for each in report.cases] == [["pay"] * 3, []]


async def test_a_kill_switch_counts_as_it_stood(client, model):
    await open_shop(client, model)
    await client.set_kill_switch("pay")
    await client.ask(step(cents=1), agent="support")
    await client.set_kill_switch("pay", engaged=False)
    await client.ask(step(cents=2), agent="support")
    await client.set_kill_switch("pay")
    await assert_same(client, model, runs=2)


async def test_steers_follow_ups_and_an_abort_come_at_their_steps(client, model):
    await open_shop(client, model, tier=Tier.ALWAYS_CONFIRM)
    waiting = await client.ask(step("look", order=1) + step(cents=1), agent="support")
    for command in ({"follow_up": step(cents=3)}, {"steer": step("look", order=2)}):
        [(kind, text)] = command.items()
        await client.send(pb.Command(run_id=waiting.run_id, **{kind: {"content": [{"text": text}]}}))
    assert (await client.wait(waiting)).pending_approvals[0].arguments_json == '{"cents": 3}'
    await client.send(pb.Command(run_id=waiting.run_id, abort={}))
    await client.wait(waiting)
    [case] = (await assert_same(client, model, runs=1)).cases
    assert (case.rehearsed.steps, case.rehearsed.stop_reason) == (5, pb.STOP_REASON_ABORTED)


async def test_a_reply_that_an_abort_cut_short_is_not_finished(client, model):
    await open_shop(client, model)
    gate = Gate()
    model.script = lambda request: Reply("I will pay.", calls=script(request).calls, hold=gate)
    run = await client.run(step(cents=1), agent="support")
    await anext(event async for event in run if event.text_delta.text)
    await run.abort()
    await run.result()
    gate.open()
    assert [gist(each) for each in (await client.rehearse("support")).cases] == [["same"]]


@pytest.mark.parametrize("command", [{"abort": {}}, {"steer": {"content": [{"text": step("look", order=2)}]}}])
async def test_a_sub_agent_stops_where_it_was_stopped(client, model, command):
    await open_shop(client, model, agent={"builtin_tools": ["delegate"]}, tier=Tier.ALWAYS_CONFIRM)
    waiting = await client.ask(step("delegate", task=step(cents=1) + step(cents=2)), agent="support")
    await client.send(pb.Command(run_id=waiting.run_id, **command))
    await client.wait(waiting)
    await assert_same(client, model, runs=1)


async def test_time_runs_out_where_it_did_unless_the_candidate_has_more(serve, model):
    client = (await serve(clock=(clock := ManualClock()))).client
    slow = {"after_tool": lambda call, result: clock.advance(20)}
    await open_shop(client, model, host=slow, agent={"max_seconds": 10})
    await client.ask(step("look", order=1) + step(cents=1), agent="support")
    [case] = (await assert_same(client, model, runs=1)).cases
    assert case.real.stop_reason == pb.STOP_REASON_BUDGET_EXCEEDED
    [case] = (await client.rehearse(await draft(client, max_seconds=60))).cases
    assert gist(case) == ["diverged", 'added pay {"cents": 1}']


async def test_a_steer_skips_the_calls_that_it_skipped_and_a_queued_run_has_its_turn(client, model):
    await open_shop(client, model)
    gate = Gate()
    model.script = lambda request: (
        Reply(calls=script(request).calls, hold=gate) if not request.step else script(request)
    )
    run = await client.run(step(cents=1), agent="support")
    await gate.reached()
    await run.steer("Stop.")
    queued = await client.run(step(cents=2), agent="support", session_id=run.session_id, on_busy="queue")
    gate.open()
    await queued.result()
    assert [each.real.writes for each in (await assert_same(client, model, runs=2)).cases] == [0, 1]


async def test_what_the_user_said_in_an_aside_is_told_and_counts_for_rules(serve, model):
    client = (await serve(rule('args.cents == 1 || user_said("77")'))).client
    await open_shop(client, model, tier=Tier.CONFIRM_ONCE)
    waiting = await client.ask(step(cents=1), agent="support")
    await client.ask("Make the next 77.", agent="support", session_id=waiting.session_id, on_busy="aside")
    model.requests.pop()
    await client.approve(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    await client.ask(step(cents=77), agent="support", session_id=waiting.session_id)
    assert [each.real.writes for each in (await assert_same(client, model, runs=2)).cases] == [1, 1]


async def test_a_late_result_is_told_as_the_hooks_left_it(client, model):
    await open_shop(client, model, host={"after_tool": lambda call, result: "[checked]"})
    first = await client.ask(step(cents=15), agent="support")
    [call] = [each async for each in client.list_calls(state="unknown")]
    await client.resolve_call(first.session_id, call.call_id, "a secret")
    await client.ask(step(cents=1), agent="support", session_id=first.session_id)
    await assert_same(client, model, runs=2)
    assert "[checked]" in str(model.requests[-1].raw) and "a secret" not in str(model.requests[-1].raw)


async def test_an_outcome_that_was_settled_since_is_still_unknown(client, model):
    await open_shop(client, model)
    first = await client.ask(step(cents=15), agent="support")
    waiting = await client.ask(step(cents=1), agent="support", session_id=first.session_id)
    await client.deny(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    [call] = [each async for each in client.list_calls(state="unknown")]
    await client.resolve_call(first.session_id, call.call_id, pb.ToolOutput(content=[{"text": "no"}], is_error=True))
    assert [each.rehearsed.approvals for each in (await assert_same(client, model, runs=2)).cases] == [[], ["pay"]]


async def test_a_message_that_was_queued_before_a_write_asks_for_no_second_one(client, model):
    await open_shop(client, model, tier=Tier.CONFIRM_ONCE)
    waiting = await client.ask(step(cents=1), agent="support")
    queued = await client.run(step(cents=1), agent="support", session_id=waiting.session_id, on_busy="queue")
    await client.approve(waiting.pending_approvals[0].approval_id)
    await queued.result()
    assert [each.real.writes for each in (await assert_same(client, model, runs=2)).cases] == [1, 0]


async def test_a_reconciled_call_is_settled_as_it_was(client, model):
    await open_shop(client, model, reconcile=lambda cents, order=0: "it was paid")
    await client.ask(step(cents=15) + step(cents=1), agent="support")
    await assert_same(client, model, runs=1)
    assert "it was paid" in str(model.requests[-1].raw)


async def test_a_dead_letter_gets_its_chance_and_its_retry_goes_on_from_the_history(client, model):
    await open_shop(client, model)
    model.script = lambda request: Failure(404) if request.results else script(request)
    dead = await client.ask(step(cents=1) + step(cents=2), agent="support")
    model.script = script
    await (await client.attach((await client.retry_run(dead.run_id)).run_id)).result()
    cases = (await client.rehearse("support")).cases
    assert [gist(each) for each in cases] == [["diverged", 'added pay {"cents": 2}'], ["same"]]


async def test_a_fork_has_its_history_and_its_recap(client, model):
    await open_shop(client, model)
    first = await client.ask(step("look", order=1), agent="support")
    through = (await client.get_session(first.session_id)).last_sequence
    await client.ask(step(cents=5), agent="support", session_id=first.session_id)
    fork = await client.fork_session(first.session_id, through_sequence=through)
    await client.ask(step(cents=5) + step("look", order=2), agent="support", session_id=fork.session_id)
    await assert_same(client, model, runs=3)
    assert any("were not undone" in str(each.raw) for each in model.requests[-7:])


async def test_a_run_after_a_compaction_has_the_summary(client, model):
    await open_shop(client, model)
    session_id = ""
    for cents in range(4):
        session_id = (
            await client.ask(step(cents=cents) + "x " * 4000, agent="support", session_id=session_id)
        ).session_id
    real = list(model.requests)
    model.script = lambda request: "The summary."
    await client.compact_session(session_id)
    model.script, model.requests[:] = script, real
    await client.ask(step(cents=0), agent="support", session_id=session_id)
    assert "The summary." in str(model.requests[-1].raw)
    await assert_same(client, model, runs=5)


async def test_the_callers_own_tools_overrides_metadata_and_signals_are_kept(serve, model):
    client = (await serve(rule('run.metadata.plan == "gold"', "tip"))).client
    shop = await open_shop(client, model)
    options = {"instructions": "Be brief.", "signals": {"mood": "calm"}, "allowed_tools": ["tip", "confirm"]}
    options |= {"metadata": {"plan": "gold"}, "deferred_tools": [pb.ToolDefinition(name="confirm")]}
    steps = step("tip", cents=1) + step(cents=2) + step("confirm")
    waiting = await client.ask(steps, agent="support", tools=[(till := Till("tip")).tool], **options)
    await client.resolve_call(waiting.session_id, waiting.pending_calls[0].call_id, "confirmed")
    await client.wait(waiting)
    await shop.host.stop()
    await assert_same(client, model, runs=1)
    assert (till.paid, shop.calls) == ([1], [])


async def test_a_retry_and_a_turn_that_follow_an_inline_agents_hand_off_are_the_named_agents(serve, model):
    clock = ManualClock()
    client = (await serve(clock=clock)).client
    await open_shop(client, model, agent={"builtin_tools": ["schedule_turn"]})
    model.script = lambda request: Failure(400) if "pay" in request.tools else script(request)
    steps = step("hand_off", agent="support", note="") + step("schedule_turn", when="1s", note="Check.")
    dead = await client.ask(steps, instructions="front", handoffs=["support"])
    model.script = script
    await (await client.attach((await client.retry_run(dead.run_id)).run_id)).result()
    [turn] = [each async for each in client.list_runs(state="scheduled")]
    clock.advance(1)
    await (await client.attach(turn.run_id)).result()
    assert [gist(each) for each in (await client.rehearse("support")).cases[1:]] == [["same"]] * 2


async def test_a_run_of_format_2_keeps_its_allowed_tools(client, model, monkeypatch):
    await open_shop(client, model)
    with monkeypatch.context() as as_in_format_2:
        as_in_format_2.setattr(planner, "_keep_asked", lambda plan, asked: None)
        await client.ask(step(cents=1), agent="support", allowed_tools=["look"])
    await assert_same(client, model, runs=1)


@pytest.mark.parametrize("named", [{}, {"agent": "clerk"}])
async def test_a_sub_agent_is_rehearsed_too_and_its_calls_count_with_the_runs(client, model, named):
    await client.put_agent("clerk", toolsets=["shop"])
    agent = {"builtin_tools": ["delegate"], "sub_agents": ["clerk"]}
    await open_shop(client, model, agent=agent, tier=Tier.ALWAYS_CONFIRM)
    waiting = await client.ask(step("delegate", task=step(cents=5), **named), agent="support")
    await client.approve(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    await assert_same(client, model, runs=1)
    [case] = (await client.rehearse(await draft(client, swap(": 5", ": 6"), **agent))).cases
    assert gist(case) == ["diverged", 'changed pay {"cents": 5} {"cents": 6}']


async def test_a_hand_off_is_followed_and_another_is_a_difference(client, model):
    for name in ("billing", "sales"):
        await client.put_agent(name, toolsets=["shop"])
    agent = {"handoffs": ["billing", "sales"]}
    await open_shop(client, model, agent=agent)
    first = await client.ask(step("hand_off", agent="billing", note="one") + step(cents=5), agent="support")
    await assert_same(client, model, runs=1)
    [noted] = (await client.rehearse(await draft(client, swap("one", "two"), **agent))).cases
    [other] = (await client.rehearse(await draft(client, swap("billing", "sales"), **agent))).cases
    arguments = '{"agent": "billing", "note": "one"}'
    assert gist(noted) == ["same"]
    assert gist(other) == ["different", f"changed hand_off {arguments} {arguments.replace('billing', 'sales')}"]
    del model.requests[3:]
    await client.ask(step(cents=6), agent="support", session_id=first.session_id)
    await assert_same(client, model, runs=2, agent="billing")


async def test_later_starts_and_scheduled_turns_are_rehearsed_and_schedule_nothing(serve, model):
    client = (await serve(clock=(clock := ManualClock()))).client
    await open_shop(client, model, agent={"builtin_tools": ["schedule_turn"]})
    await client.start(step("schedule_turn", when="1 hour", note="\n" + step(cents=5)), agent="support", start_after=60)
    for seconds in (60, 3600):
        [later] = [each async for each in client.list_runs(state="scheduled")]
        clock.advance(seconds)
        await (await client.attach(later.run_id)).result()
    report = await assert_same(client, model, runs=2)
    assert [each.real.writes for each in report.cases] == [1, 1]
    assert len([each async for each in client.list_runs()]) == 2
