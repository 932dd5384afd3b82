"""Which calls a backtest judges, and what it says of their approvals."""

import asyncio
import json
from datetime import UTC, datetime

from tests.support.clock import ManualClock
from tests.support.drafts import calling, failed_cents, rule
from tests.support.gating import Till
from turnwire import NeedsApproval, SyncClient, Tier, tool
from turnwire import v1 as pb

SMALL = rule("args.cents < 100")


async def look_up(cents: int) -> dict:
    return {"cents": cents}


LOOK_UP = tool(look_up, tier=Tier.READ_ONLY)


async def test_each_rule_has_its_calls_and_why_they_failed(serve):
    service = await serve(rule(None, limit="{ argument = 'cents', per_call = 1000 }"))
    said = calling(cents=5) + calling(cents=500) + calling(cents=5000)
    result = await service.client.ask(said, tools=[Till().tool])
    draft = rule(None, tier="always_confirm") + rule("args.cents < 100", "PAY", name="small", otherwise="log")
    draft += rule("args.cent < 100") + rule("true", "refund")
    report = await service.client.backtest_rules(draft)
    assert [(each.name, each.place, each.otherwise, each.judged) for each in report.rules] == [
        ("small", "tool_rules.1", "log", 2),
        ("pay", "tool_rules.2", "block", 2),
        ("refund", "tool_rules.3", "block", 0),
    ]
    assert (failed_cents(report), failed_cents(report, 1), report.calls) == ([500], [5, 500], 2)
    [failure] = report.rules[0].failed
    assert (failure.call.session_id, failure.call.run_id, failure.error) == (result.session_id, result.run_id, "")
    assert {each.error for each in report.rules[1].failed} == {"there is no key 'cent'"}

    def by_sync_client():
        with SyncClient(service.address) as client:
            return client.backtest_rules(draft, on_progress=progress.append)

    progress = []
    assert await asyncio.to_thread(by_sync_client) == report
    assert [(each.sessions_read, each.sessions) for each in (progress[0], progress[-1])] == [(0, 1), (1, 1)]


async def test_calls_that_ran_together_are_judged_as_if_they_had_taken_turns(client):
    await client.ask(calling(cents=1) + calling(cents=2) + calling(cents=3), tools=[Till().tool])
    assert failed_cents(await client.backtest_rules(rule("size(results('pay')) < 2"))) == [3]


async def test_since_chooses_calls_and_not_their_history(serve):
    clock = ManualClock()
    client, tools = (await serve(clock=clock)).client, [LOOK_UP, Till().tool]
    await client.ask(calling(cents=1), tools=tools)
    first = await client.ask(calling(cents=2) + calling("look_up", cents=3), tools=tools)
    clock.advance(60)
    await client.ask(calling(cents=3) + calling(cents=4), tools=tools, session_id=first.session_id)
    draft, progress = rule("returned(args.cents, 'look_up')"), []
    since = datetime.fromtimestamp(clock.now(), UTC)
    report = await client.backtest_rules(draft, since=since, on_progress=progress.append)
    assert (report.rules[0].judged, failed_cents(report), progress[-1].sessions) == (2, [4], 1)
    assert failed_cents(await client.backtest_rules(draft)) == [1, 2, 4]


async def test_an_agent_has_its_sub_agents_calls_and_a_workflow_those_of_its_steps(serve, tmp_path):
    step = f"{{ id = 'b', agent = 'clerk', prompt = '{calling(cents=5).strip()}' }}"
    steps = f"steps = [{{ id = 'a', tool = 'pay', args = {{ cents = 4 }} }}, {step}]"
    (tmp_path / "payout.toml").write_text(f"toolsets = ['shop']\n{steps}")
    agents = "[agents.clerk]\ntoolsets = ['shop']\nbuiltin_tools = ['delegate']\n[agents.boss]\ntoolsets = ['shop']"
    client = (await serve(f"workflows = ['payout.toml']\n{agents}")).client
    await client.host("shop", [Till().tool]).start()
    await client.ask(calling(cents=1) + calling("delegate", task=calling(cents=2)), agent="clerk")
    await client.ask(calling(cents=3), agent="boss")
    await (await client.start_workflow("payout")).result()
    await client.invoke("pay", {"cents": 6}, toolsets=["shop"])
    for agent, cents in {"clerk": [1, 2, 5], "boss": [3], "payout": [4, 5], "": [1, 2, 3, 4, 5, 6], "x": []}.items():
        assert failed_cents(await client.backtest_rules(rule("false"), agent=agent)) == cents, agent


async def test_what_the_draft_would_have_spared_and_let_through(client):
    def ask_about_13(call):
        return NeedsApproval("unlucky") if call.arguments["cents"] == 13 else None

    tools = [Till(name, tier=Tier.ALWAYS_CONFIRM).tool for name in ("pay", "wire")]
    await client.host("shop", tools, before_tool=ask_about_13).start()
    session_id = ""

    async def decide(verb, name="pay", arguments=None, **given):
        nonlocal session_id
        result = await client.ask(calling(name, **given), toolsets=["shop"], session_id=session_id)
        [approval], session_id = result.pending_approvals, result.session_id
        await verb(approval.approval_id, "why", approver="Ann", **({"arguments": arguments} if arguments else {}))
        await client.wait(result)
        return approval.cause

    for cents in (10, 50, 500):
        await decide(client.approve, cents=cents)
    for cents in (20, 600):
        await decide(client.deny, cents=cents)
    await decide(client.approve, cents=30, arguments={"cents": 700})
    for verb in (client.deny, client.approve):
        await decide(verb, "wire", cents=1)
        assert await decide(verb, cents=13) == pb.APPROVAL_CAUSE_HOOK
        assert await decide(verb, cents=10, _again=True) == pb.APPROVAL_CAUSE_REPEAT

    async def outcome(draft):
        report = await client.backtest_rules(draft)
        assert report.approvals_given == 7
        return report.approvals_spared, [
            json.loads(each.call.arguments_excerpt)["cents"] for each in report.let_through
        ]

    report = await client.backtest_rules(SMALL)
    assert (report.rules[0].judged, failed_cents(report)) == (10, [500, 600, 700])
    denied, edited = (each.decision for each in report.let_through)
    assert (denied.verdict, denied.approver, denied.reason) == (pb.VERDICT_DENIED, "Ann", "why")
    assert edited.arguments_json == '{"cents":700}'
    assert await outcome(SMALL) == await outcome(rule("args.cents < 100", otherwise="ask")) == (2, [20, 30])
    assert await outcome(rule("args.cents < 100", otherwise="log")) == (3, [20, 600, 30])
    assert await outcome(SMALL + rule(None, tier="always_confirm")) == (0, [])
    assert await outcome(SMALL + rule(None, tier="confirm_once")) == (1, [20, 30])
    for cap in ("ask_above", "per_call"):
        assert await outcome(SMALL + rule(None, limit=f"{{ argument = 'cents', {cap} = 25 }}")) == (1, [20])


async def test_a_draft_that_loosens_a_rule_lists_the_calls_that_the_rule_blocked(serve):
    client = (await serve(SMALL + rule(None, limit="{ argument = 'cents', per_call = 1000 }"))).client
    await client.ask(
        calling(cents=5) + calling(cents=200) + calling(cents=900) + calling(cents=5000), tools=[Till().tool]
    )

    async def unblocked(draft):
        report = await client.backtest_rules(draft)
        assert report.calls == 1
        return [json.loads(each.arguments_excerpt)["cents"] for each in report.unblocked]

    assert await unblocked(rule("true")) == await unblocked(rule("false", otherwise="log")) == [200, 900]
    assert await unblocked(rule("args.cents < 500", otherwise="ask")) == [200]
    assert await unblocked(rule("false", match="other")) == [200, 900]
    assert await unblocked(SMALL) == []
