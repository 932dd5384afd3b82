"""A rehearsal reaches nothing but models, and leaves nothing but what they cost."""

import pytest

from tests.support.drafts import rule
from tests.support.mcp_servers import as_toml, odd_server
from tests.support.rehearsals import assert_same, draft, gist, open_shop, script, step, swap
from tests.support.stores import eventually, rows_by_table
from turnwire import Tier
from turnwire import v1 as pb
from turnwire.testing import Reply, Search
from turnwire_server.plugins import Block

CARD = "4242 4242 4242 4242"
told = []


class Watcher:
    """A plugin with every hook that is not shown to a model."""

    def __getattr__(self, name):
        if name in ("transform_context", "convert_message", "before_model") or name.startswith("_"):
            raise AttributeError(name)

        async def hook(*_):
            told.append(name)

        return hook


class Guard:
    async def transform_context(self, run, messages):
        for block in (block for message in messages for block in message.content if block.text):
            block.text = block.text.replace("secret", "[hidden]")

    async def before_model(self, run, request):
        if "forbidden" in request.system[0]:
            raise Block("it is forbidden")


def plugins(name):
    return f'plugins = ["{__name__}:{name}"]\n'


async def test_no_host_hook_or_plugin_hears_of_it_and_only_the_usage_is_stored(serve, model, db):
    limit = rule(None, limit='{argument = "cents", per_day = 100}', once_per=["cents"])
    service = await serve(
        plugins("Watcher") + limit + '[agents.base]\ntoolsets = ["shop"]\nbuiltin_tools = ["memory", "schedule_turn"]\n'
    )
    client = service.client

    def tell(*_, **__):
        told.append("host")

    options = {
        "tier": Tier.ALWAYS_CONFIRM,
        "preview": lambda cents, order=0: tell() or "",
        "reconcile": lambda cents, order=0: tell(),
    }
    hooks = {"before_tool": tell, "after_tool": tell}
    shop = await open_shop(client, model, host=hooks, agent={"extends": "base"}, **options)
    remember = step("memory", action="save", key="k", text="the real run's")
    waiting = await client.ask(remember + step(cents=15) + step("look", order=1), agent="support", user_key="ann")
    await client.approve(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    changes = {
        swap("the real", "another"): "memory",
        swap(remember, step("schedule_turn", when="1 hour", note="x")): "schedule_turn",
        swap(": 15", ": 16"): "pay",
    }
    candidates = {await draft(client, change, extends="base"): name for change, name in changes.items()}

    async def has_been_told():
        return "on_run_end" in told

    async def stored():
        """Activity is given its positions in the background."""
        tables = await rows_by_table(db)
        return tables | {"activity": len(tables["activity"]), "activity_positions": None}

    await eventually(has_been_told)
    told.clear()
    shop.calls.clear()
    before = await stored()

    await assert_same(client, model, runs=1)
    for candidate, name in candidates.items():
        assert (await client.rehearse(candidate)).cases[0].reason.startswith(f"a new write: {name} ")
    after = await stored()
    changed = {name for name in after if after[name] != before[name]}
    assert changed == {"usage_totals"}
    assert (told, shop.calls) == ([], [])


async def test_what_guards_a_request_still_applies(serve, model):
    client = (await serve(plugins("Guard") + '[agents.careful]\ntoolsets = ["shop"]\nredact = ["cards"]\n')).client
    await open_shop(client, model, host={"after_tool": lambda call, result: f"paid with {CARD}"})
    await client.ask(f"A secret: {CARD}\n{step(cents=5)}", agent="support")
    assert str(model.requests[-1].raw).count(CARD) == 2
    assert gist((await client.rehearse(await draft(client, extends="careful"))).cases[0]) == ["same"]
    shown = str(model.requests[-1].raw)
    assert ("[hidden]" in shown, "secret" in shown, "paid with" in shown, "4242 4242" in shown) == (
        True,
        False,
        True,
        False,
    )
    requests = len(model.requests)
    [case] = (await client.rehearse(await draft(client, "forbidden"))).cases
    assert (case.rehearsed.stop_reason, len(model.requests)) == (pb.STOP_REASON_BLOCKED, requests)


async def test_a_provider_runs_no_tool(serve, model):
    client = (await serve('[agents.support]\nprovider_tools = ["web_search"]\n', api="anthropic")).client
    model.script = [Reply("Found.", searches=[Search("news")]), "Hello.", "Hello."]
    for _ in range(2):
        await client.ask("Hi.", agent="support")
    plain, searched = (await client.rehearse("support")).cases
    assert [each.provider_tools for each in model.requests] == [["web_search"], ["web_search"], []]
    assert (gist(plain), gist(searched), "its provider ran tools" in searched.reason) == (
        ["same"],
        ["incomplete"],
        True,
    )


async def test_no_memory_is_reviewed(serve, model):
    service = await serve("[agents.support]\n")
    model.script = lambda request: "Hello."
    await service.client.ask("Hi.", agent="support", user_key="ann")
    await service.stop()
    service = await serve("[agents.support]\nreview_memory = true\n")
    await assert_same(service.client, model, runs=1)


@pytest.mark.slow
async def test_an_mcp_server_gets_no_call(serve, model):
    client = (await serve(as_toml(odd=odd_server()) + '[agents.base]\nmcp_servers = ["odd"]\n')).client
    await client.put_agent("support", extends="base")
    model.script = script
    pid = (await client.ask(step("pid"), agent="support")).text
    [case] = (await client.rehearse(await draft(client, swap("pid", "die"), extends="base", toolsets=[]))).cases
    assert case.reason == "a new write: die {}"
    assert (await client.ask(step("pid"), agent="support")).text == pid
