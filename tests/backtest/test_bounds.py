"""What a backtest refuses, whom it serves, and how it ends."""

import asyncio

import pytest

from tests.support.drafts import calling, failed_cents, rule
from tests.support.gating import Till, principal, refused
from turnwire import Client, Tier
from turnwire import v1 as pb
from turnwire_server.backtest import running, spare_time
from turnwire_server.store.log import Log

NEVER = rule("false")
MISTAKES = {
    NEVER + rule("arg.cents < 1", name="cap"): "tool_rules.1: rule 'cap': require: `arg.cents < 1`: 'arg' is unknown",
    rule("true", name="cap", otherwise="deny"): "tool_rules.0.otherwise: Input should be 'block', 'ask' or 'log' (rule",
    rule("1 +", heading="tenants.default.tool_rules"): "tenants.default.tool_rules.0: rule 'pay': require",
    rule("true", requires="x"): "tool_rules.0.requires: unknown key",
    NEVER + rule("true", heading="tool_rule"): "tool_rule: unknown key",
    NEVER + rule("true", heading="agents.a.tool_rules"): "agents.a.tool_rules: unknown key",
    NEVER + rule("true", heading="tenants.default.rules"): "tenants.default.rules: unknown key",
    "[tool_rules]\nmatch = 'pay'": "begin each rule with [[tool_rules]]",
    rule("true", name="東" * 200, otherwise="x") * 50: "tool_rules.0.otherwise",
    "tool_rules = [1]": "tool_rules.0: Input should be",
    "tenants = 1": "tenants: it must be a table",
    "[[tool_rules]\n": "line 1",
    "a = " + "[" * 5000: "recursion",
    "": "no rule has `require`",
    rule(None, tier="always_confirm"): "no rule has `require`",
    rule("true", heading="tenants.other.tool_rules"): "no rule for the tenant 'default' has `require`",
}


async def test_a_draft_with_a_mistake_is_refused(client):
    for draft, words in MISTAKES.items():
        with refused("INVALID_ARGUMENT", words, "draft_toml"):
            await client.backtest_rules(draft)
    for draft, words in {NEVER * 1001: "1,000 rules", NEVER + "#" * 2**20: "1 MiB"}.items():
        with refused("RESOURCE_EXHAUSTED", words, "draft_toml"):
            await client.backtest_rules(draft)


async def test_it_needs_both_scopes_and_takes_only_its_tenants_calls_and_rules(serve):
    config = principal("ann", "a") + principal("bob", "b", ["admin", "read"]) + principal("eve", "a", ["admin"])
    service = await serve(config, token="ann")
    await service.client.invoke("pay", {"cents": 5}, tools=[Till().tool])
    draft = config + "[providers.x]\napi_keys = ['env:NOT_SET']\n" + rule("true", name="all")
    draft += "".join(rule("false", heading=f"tenants.{each}.tool_rules", name=each) for each in "ab")
    for token, expected in {"ann": [("all", 1), ("a", 1)], "bob": [("all", 0), ("b", 0)]}.items():
        async with Client(service.address, token=token) as client:
            assert [(each.name, each.judged) for each in (await client.backtest_rules(draft)).rules] == expected
    async with Client(service.address, token="eve") as client:
        with refused("PERMISSION_DENIED", "'read'"):
            await client.backtest_rules(draft)


async def test_a_long_report_comes_in_bounded_frames(client, monkeypatch):
    monkeypatch.setattr(running, "FRAME_CALLS", 4)
    monkeypatch.setattr("turnwire_server.backtest.report.MAX_EXCERPTS", 2)
    await client.ask("".join(calling(cents=each) for each in range(10)), tools=[Till().tool])
    frames = [each async for each in client.stubs.admin.BacktestRules(pb.BacktestRulesRequest(draft_toml=NEVER * 2))]
    assert max(sum(len(each.failed) for each in frame.report.rules) for frame in frames) <= 4
    for each in (await client.backtest_rules(NEVER * 2)).rules:
        assert (each.judged, len({failure.call.call_id for failure in each.failed})) == (10, 10)
        assert sum(bool(failure.call.arguments_excerpt) for failure in each.failed) == 2


class HeldReads:
    """Holds each read of a session's log from its start, until it is cancelled or `go` is set."""

    def __init__(self, monkeypatch):
        self.begun, self.cancelled, self.go = asyncio.Queue(), asyncio.Queue(), asyncio.Event()
        read = Log.read

        async def held(log, key, *rest, **options):
            if not self.go.is_set():
                self.begun.put_nowait(key)
                try:
                    await self.go.wait()
                except asyncio.CancelledError:
                    self.cancelled.put_nowait(key)
                    raise
            return await read(log, key, *rest, **options)

        monkeypatch.setattr(Log, "read", held)


@pytest.mark.parametrize(("limit", "next_token"), [(4, "ann"), (2, "bob")])
async def test_few_run_at_once_and_one_ends_when_its_caller_goes(serve, monkeypatch, limit, next_token):
    service = await serve(principal("ann", "a") + principal("bob", "b"), token="ann")
    await service.client.invoke("pay", {"cents": 5}, tools=[Till().tool])
    monkeypatch.setattr(spare_time, "MAX_AT_ONCE", limit)
    reads = HeldReads(monkeypatch)
    first, second = (asyncio.create_task(service.client.backtest_rules(NEVER)) for _ in range(2))
    for _ in range(2):
        await reads.begun.get()
    async with Client(service.address, token=next_token) as other:
        with refused("RESOURCE_EXHAUSTED", "backtests at once"):
            await other.backtest_rules(NEVER)
        first.cancel()
        await reads.cancelled.get()
        reads.go.set()
        assert (await other.backtest_rules(NEVER)).calls == (next_token == "ann")
    assert failed_cents(await second) == [5]


async def test_a_session_that_is_erased_meanwhile_is_left_out(client, monkeypatch):
    await client.host("shop", [Till(tier=Tier.ALWAYS_CONFIRM).tool, Till("look", tier=Tier.READ_ONLY).tool]).start()
    waiting = await client.ask(calling(cents=1), toolsets=["shop"])
    await client.ask(calling("look", cents=2), toolsets=["shop"], session_id=waiting.session_id, on_busy="aside")
    await client.send(pb.Command(run_id=waiting.run_id, abort={}))
    await client.wait(waiting)
    await client.ask(calling("look", cents=3), toolsets=["shop"])
    assert failed_cents(await client.backtest_rules(rule("false", "*"))) == [1, 3, 2]
    read = Log.read

    async def erase_after_one_page(log, key, *rest, **options):
        monkeypatch.setattr(Log, "read", read)
        page = await read(log, key, *rest, **options)
        await client.delete_session(key.session_id)
        return page

    monkeypatch.setattr(Log, "read", erase_after_one_page)
    assert failed_cents(await client.backtest_rules(rule("false", "look"))) == [3]
