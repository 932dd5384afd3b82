"""What a changed agent would have done, by the gates as they stood before each run."""

import pytest

from tests.support.clock import ManualClock
from tests.support.drafts import rule
from tests.support.rehearsals import PRICES, assert_same, draft, gist, open_shop, step, swap
from turnwire import v1 as pb

LOOK, FIVE, SIX = step("look", order=1), step(cents=5), step(cents=6)
CHANGES = {
    swap(FIVE, ""): ["different", 'dropped pay {"cents": 5}'],
    swap(FIVE, step(cents=7)): ["diverged", 'changed pay {"cents": 5} {"cents": 7}', 'not reached pay {"cents": 6}'],
    swap(SIX, SIX + step(cents=7) + step(cents=8)): ["diverged", 'added pay {"cents": 7}'],
    swap(LOOK, step("look", order=2)): ["diverged", 'not reached pay {"cents": 5}', 'not reached pay {"cents": 6}'],
    swap(FIVE + SIX, SIX + FIVE): ["same"],
}


async def test_writes_are_added_dropped_changed_or_not_reached(serve, model):
    client = (await serve(PRICES)).client
    await open_shop(client, model)
    real = await client.ask(LOOK + FIVE + SIX, agent="support")
    cases = [(await client.rehearse(await draft(client, each))).cases[0] for each in CHANGES]
    assert [gist(each) for each in cases] == list(CHANGES.values())
    assert [each.reason for each in cases[1::2]] == ['a new write: pay {"cents": 7}', 'a new read: look {"order": 2}']
    case = cases[0]
    assert (case.run_id, case.agent_version, case.input) == (real.run_id, 1, LOOK + FIVE + SIX)
    sides = [(each.steps, each.writes, float(each.cost_usd), each.answer) for each in (case.real, case.rehearsed)]
    assert sides == [(4, 2, 0.04, real.text), (3, 1, 0.03, real.text)]


async def test_a_tool_that_the_draft_takes_away_is_dropped_and_one_that_it_adds_is_not_held_to_the_published(
    client, model
):
    await open_shop(client, model)
    await client.ask(FIVE, agent="support")
    without = await draft(client, allowed_tools=["look"])
    await client.publish_agent("support", 2)
    assert gist((await client.rehearse(without)).cases[0]) == ["different", 'dropped pay {"cents": 5}']
    assert gist((await client.rehearse("support@1")).cases[0]) == ["same"]


async def test_the_candidate_plays_its_part_wherever_it_is_reached(client, model):
    await open_shop(client, model)
    await client.put_agent("triage", handoffs=["support"], sub_agents=["support"], builtin_tools=["ask_user"])
    await client.put_agent("support", toolsets=["shop"], handoffs=["triage"])
    away, back = (step("hand_off", agent=name, note="") for name in ("triage", "support"))
    waiting = await client.ask(step("ask_user", question="Why?"), agent="triage")
    await client.ask("An aside.", agent="support", session_id=waiting.session_id, on_busy="aside")
    await client.resolve_call(waiting.session_id, waiting.pending_calls[0].call_id, "Because.")
    await client.wait(waiting)
    await client.ask(away + back + FIVE, agent="support")
    await client.ask(back + FIVE, agent=pb.Agent(handoffs=["support"]))
    for text in (back + FIVE, step("delegate", agent="support", task=FIVE)):
        await client.rate_run((await client.ask(text, agent="triage")).run_id, -1)
    candidate = await draft(client, swap(": 5", ": 6"), handoffs=["triage"])
    changed = ["diverged", 'changed pay {"cents": 5} {"cents": 6}']
    assert [gist(each) for each in (await client.rehearse(candidate)).cases] == [changed] * 4
    assert [gist(each) for each in (await client.rehearse("support", rated="down")).cases] == [["same"]] * 2


async def test_rules_read_the_history_before_the_run_and_not_what_came_after(serve, model):
    seen = rule('results("look").exists(r, r.args.order == args.order)', name="seen")
    client = (await serve(seen + rule("args.cents < 6", name="small", otherwise="ask"))).client
    await open_shop(client, model)
    first = await client.ask(LOOK, agent="support")
    steps = step(cents=5, order=1) + step("look", order=2) + step(cents=5, order=2)
    await client.ask(steps, agent="support", session_id=first.session_id)
    await assert_same(client, model, runs=2)
    hasty = (await client.rehearse(await draft(client, swap(step("look", order=2), "")))).cases[1]
    assert gist(hasty) == ["different", 'dropped pay {"cents": 5, "order": 2}']
    assert (hasty.real.broken_rules, hasty.rehearsed.broken_rules) == ([], ["seen"])
    large = (await client.rehearse(await draft(client, swap('"cents": 5', '"cents": 6')))).cases[1]
    assert (large.rehearsed.approvals, large.rehearsed.broken_rules) == (["pay"], ["small"])


async def test_a_write_that_an_approver_denied_is_added_if_nobody_would_be_asked(serve, model):
    service = await serve(rule(None, tier="always_confirm"))
    await open_shop(service.client, model)
    waiting = await service.client.ask(FIVE, agent="support")
    await service.client.deny(waiting.pending_approvals[0].approval_id)
    await service.client.wait(waiting)
    await service.stop()
    [case] = (await (await serve()).client.rehearse("support")).cases
    assert (gist(case), case.real.approvals, case.rehearsed.approvals) == (
        ["diverged", 'added pay {"cents": 5}'],
        ["pay"],
        [],
    )


class TestOnEitherDatabase:
    @pytest.fixture
    def db(self, request, tmp_path):
        return request.getfixturevalue("postgres_url") if request.param == "postgresql" else tmp_path / "turnwire.db"

    @pytest.mark.parametrize("db", ["sqlite", pytest.param("postgresql", marks=pytest.mark.fleet)], indirect=True)
    async def test_only_an_earlier_effect_makes_a_write_a_repeat(self, serve, model):
        client = (await serve(clock=ManualClock())).client
        await open_shop(client, model, once_per=["order"])
        for order in (1, 2, 3):
            await client.ask(step(cents=order, order=order), agent="support")
        await assert_same(client, model, runs=3)
        cases = (await client.rehearse(await draft(client, swap('"order": ', '"order": 2, "_i": ')))).cases
        assert [each.rehearsed.approvals for each in cases] == [["pay"], [], []]


async def test_the_same_users_earlier_effect_asks_as_it_did(client, model):
    await open_shop(client, model, reconcile=lambda cents, order=0: None)
    await client.ask(FIVE, agent="support", user_key="ann")
    waiting = await client.ask(FIVE, agent="support", user_key="ann")
    await client.deny(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    assert [each.rehearsed.approvals for each in (await assert_same(client, model, runs=2)).cases] == [["pay"], []]


async def test_an_earlier_effect_of_another_branch_is_quoted_to_a_repeat(client, model):
    await open_shop(client, model)
    first = await client.ask("Hello.", agent="support")
    fork = await client.fork_session(first.session_id)
    await client.ask(FIVE, agent="support", session_id=first.session_id)
    await client.ask(SIX, agent="support", session_id=fork.session_id)
    case = (await client.rehearse(await draft(client, swap(": 6", ": 5")))).cases[0]
    assert gist(case) == ["different", 'dropped pay {"cents": 6}']
    assert case.rehearsed.answer.endswith("has already succeeded. It gave:\npaid 5, as call 1")


async def test_a_daily_limit_has_what_was_spent_that_day_before_the_run(serve, model):
    clock = ManualClock(20_000 * 86400)
    client = (await serve(rule(None, limit='{argument = "cents", per_day = 30}'), clock=clock)).client
    await open_shop(client, model)
    for cents, seconds in ((20, 86400), (13, 1), (9, 1), (8, 86400)):
        await client.ask(step(cents=cents), agent="support")
        clock.advance(seconds)
    await assert_same(client, model, runs=4)
    cases = (await client.rehearse(await draft(client, swap(": 9", ": 17") + "\n" + swap(": 8", ": 9")))).cases
    assert [each.rehearsed.broken_rules for each in cases] == [["limit"], [], [], []]


async def test_a_start_that_the_candidate_would_refuse_is_incomplete(client, model):
    await open_shop(client, model)
    await client.ask(FIVE, agent="support", max_steps=20)
    [case] = (await client.rehearse(await draft(client, max_steps=10))).cases
    assert case.outcome == pb.REHEARSAL_OUTCOME_INCOMPLETE
    assert case.reason.startswith("the candidate would refuse its start: agent.max_steps")
