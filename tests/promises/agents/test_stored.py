import asyncio

import pytest

from tests.promises.agents.conftest import on_both_stores
from tests.promises.test_reload import reload  # noqa: F401
from tests.support.events import replay, results, until
from tests.support.gating import Till, gate_of, principal, refused
from tests.support.web import JWT, signed
from turnwire import Client, Tier, TurnwireError
from turnwire import v1 as pb
from turnwire.testing import Failure

BASE = """
[agents.base]
instructions = "base"
builtin_tools = ["calculator", "todo"]
allowed_tools = ["calculator", "todo", "pay"]
risk_ceiling = "undeclared"
max_steps = 5
workspace = "."
redact = ["cards"]
"""
PAY = 'support: pay {"cents": 5}'


async def ran(client, agent, **options):
    result = await client.ask("hi", agent=agent, **options)
    run = await client.get_run(result.run_id)
    return result.text, run.name, run.agent_version


@on_both_stores
async def test_versions_drafts_rollback_and_archiving_hold_on_every_replica(serve):
    client, other = (await serve()).client, (await serve()).client
    assert (await client.put_agent("support", instructions="one", expected_version=0)).version == 1
    assert await ran(other, "support") == ("I am one", "support", 1)
    await client.put_agent("support", instructions="two", description="Helps.")
    draft = await client.put_agent("support", instructions="three", publish=False, expected_version=2)
    assert (draft.version, draft.published) == (3, False)
    assert await ran(other, "support") == ("I am two", "support", 2)
    assert await ran(other, "support@3") == ("I am three", "support", 3)
    assert [(each.version, each.description, each.stored) for each in await other.list_agents()] == [
        (2, "Helps.", True)
    ]

    await client.publish_agent("support", 1)
    assert await ran(other, "support") == ("I am one", "support", 1)
    current = await other.get_agent("support")
    assert (current.agent.instructions, current.latest_version) == ("one", 3)
    listed = [(each.version, each.published, each.draft) async for each in other.list_agent_versions("support")]
    assert listed == [(3, False, True), (2, False, False), (1, True, False)]

    await client.archive_agent("support")
    for name in ("support", "support@2"):
        with refused("FAILED_PRECONDITION", "is archived"):
            await other.ask("hi", agent=name)
    assert await other.list_agents() == []
    await client.publish_agent("support", 2)
    assert await ran(other, "support") == ("I am two", "support", 2)
    audited = [(each.decision, each.reason) async for each in client.list_audit()]
    assert audited[:3] == [("published", "support@2"), ("archived", "support"), ("published", "support@1")]

    editors = [each.put_agent("support", instructions="x", expected_version=3) for each in (client, other) * 3]
    outcomes = await asyncio.gather(*editors, return_exceptions=True)
    assert sorted(getattr(each, "reason", "stored") for each in outcomes) == [*["STALE_VERSION"] * 5, "stored"]
    twice = [await each.put_agent("support", expected_version=4, request_id="edit") for each in (client, other)]
    assert [each.version for each in twice] == [5, 5]
    with refused("ALREADY_EXISTS", "other content"):
        await client.put_agent("support", instructions="else", request_id="edit")


async def test_a_bad_definition_is_refused_and_changes_nothing(serve):
    policy = '[tenants.default]\nmodels = ["scripted:m"]\nmcp_servers = ["gone"]\nagents = ["base"]\n'
    client = (await serve(f"{BASE}[agents.other]\n{policy}")).client
    await client.put_agent("support", instructions="one")
    await client.put_agent("draft", publish=False)
    for code, words, options in [
        ("ABORTED", "the newest version of 'support' is 1", {"expected_version": 0}),
        ("PERMISSION_DENIED", "may not use the model", {"model": "scripted:large"}),
        ("PERMISSION_DENIED", "may not use the model", {"fallback_models": ["scripted:large"]}),
        ("PERMISSION_DENIED", "may not use the MCP server", {"mcp_servers": ["files"]}),
        ("NOT_FOUND", "no MCP server 'gone'", {"mcp_servers": ["gone"]}),
        ("NOT_FOUND", "no builtin tool", {"builtin_tools": ["shell"]}),
        ("NOT_FOUND", "agent.handoffs: there is no agent 'biling'", {"handoffs": ["biling"]}),
        ("NOT_FOUND", "agent.sub_agents: there is no agent 'other'", {"sub_agents": ["other"]}),
        ("INVALID_ARGUMENT", "cannot name itself", {"handoffs": ["support"]}),
        ("INVALID_ARGUMENT", "with no version", {"handoffs": ["draft@1"]}),
        ("INVALID_ARGUMENT", "give `extends`", {"agent": "base"}),
        ("NOT_FOUND", "no agent 'other'", {"extends": "other"}),
        ("NOT_FOUND", "no agent 'draft'", {"extends": "draft"}),
        ("PERMISSION_DENIED", "can only narrow the agent 'base'", {"extends": "base", "max_steps": 6}),
        ("PERMISSION_DENIED", "can only narrow", {"extends": "base", "risk_ceiling": Tier.ALWAYS_CONFIRM}),
        ("PERMISSION_DENIED", "can only narrow", {"extends": "base", "builtin_tools": ["memory"]}),
        ("RESOURCE_EXHAUSTED", "up to 1 MiB", {"instructions": "x" * (1 << 20)}),
    ]:
        with refused(code, words):
            await client.put_agent("support", **options)
    for name in ("base", "other"):
        with refused("FAILED_PRECONDITION", "belongs to an agent in the server's config"):
            await client.put_agent(name)
    for name in ("", "a@1", "a/b", "..", "a\0", "x" * 101):
        with refused("INVALID_ARGUMENT", field="name"):
            await client.put_agent(name)
    with refused("ABORTED"):
        await client.put_agent("new", expected_version=1)
    for version in (2, -1):
        with refused("NOT_FOUND", "its versions go up to 1"):
            await client.publish_agent("support", version)
    for name, words in [
        ("support@2", "its published version is 1"),
        ("support@latest", "write a version"),
        ("support@99999999999", "write a version"),
        ("draft", "only drafts"),
        ("new", "the agents are: base, support"),
    ]:
        with refused("NOT_FOUND", words):
            await client.ask("hi", agent=name)
    assert [each.version async for each in client.list_agent_versions("support")] == [1]
    assert [each.name for each in await client.list_agents()] == ["base", "draft", "support"]


async def test_an_extension_gets_its_bases_settings_and_keeps_its_bounds(serve, model, tmp_path):
    (tmp_path / "SOUL.md").write_text("Be kind.")
    client = (await serve(BASE)).client
    await client.host("shop", [Till().tool, Till("wire").tool]).start()
    await client.put_agent("support", extends="base", instructions="Acme's", toolsets=["shop"], builtin_tools=["todo"])
    result = await client.ask("4242 4242 4242 4242", agent="support")
    request = model.requests[-1]
    assert request.system.startswith("base\n\nAcme's") and "Be kind." in request.system
    assert request.tools == ["pay", "todo"]
    assert "4242 4242" not in str(await replay(client, result.session_id))
    with refused("PERMISSION_DENIED", "can only narrow the agent 'support'"):
        await client.ask("hi", agent="support", builtin_tools=["calculator"])

    for options in ({"extends": "base", "builtin_tools": []}, {"toolsets": ["shop"], "allowed_tools": []}):
        await client.put_agent("bare", **options)
        assert not (await client.list_tools(agent="bare")).tools
    assert 10**9 <= (version := (await ran(client, "base"))[2]) == (await client.list_agents())[0].version
    assert await ran(client, f"base@{version}") == ("I am base", "base", version)


async def test_a_tenant_with_no_inline_agents_can_only_narrow_the_configs(serve):
    client = (await serve(f"{BASE}[tenants.default]\ninline_agents = false\n")).client
    with refused("PERMISSION_DENIED", "must extend"):
        await client.put_agent("support")
    with refused("PERMISSION_DENIED", "may not add toolsets"):
        await client.put_agent("support", extends="base", toolsets=["shop"])
    await client.put_agent("support", extends="base", instructions="Acme's")
    assert await ran(client, "support") == ("I am base", "support", 1)


@on_both_stores
async def test_a_call_that_waited_runs_only_if_the_published_version_still_has_its_tool(serve, model):
    client, other, till = (await serve()).client, (await serve()).client, Till(tier=Tier.ALWAYS_CONFIRM)
    await client.host("shop", [till.tool]).start()
    for change, expected in [
        ({"toolsets": ["shop"], "instructions": "newer"}, "ok"),
        ({"toolsets": []}, "agent"),
        ({"toolsets": ["shop"], "allowed_tools": ["look*"]}, "agent"),
        ({"toolsets": ["shop"], "risk_ceiling": Tier.READ_ONLY}, "agent"),
        ({"publish": False}, "ok"),
        (None, "agent"),
    ]:
        first = await client.put_agent("support", instructions="support", toolsets=["shop"])
        run = await client.run(PAY, agent="support")
        [approval_id] = (await until(run, "run_suspended")).approval_ids
        await (other.archive_agent("support") if change is None else other.put_agent("support", **change))
        await client.approve(approval_id)
        assert (await run.result()).text == "I am support"
        assert [gate_of(each) for each in results(await replay(client, run.session_id))] == [expected], change
        assert (await client.get_run(run.run_id)).agent_version == first.version
    assert till.paid == [5, 5]


async def test_a_retry_and_a_sub_agent_lose_a_withdrawn_tool_too_and_a_draft_keeps_its_own(serve, model):
    client, till, script = (await serve()).client, Till(), model.script
    await client.host("shop", [till.tool]).start()
    await client.put_agent("support", instructions="support", toolsets=["shop"], builtin_tools=["delegate"])
    model.script = [Failure(400)] * 20
    dead = await client.ask('support: delegate {"task": "support: pay {}"}', agent="support")
    await client.put_agent("support", builtin_tools=["delegate"])
    model.script = script
    receipt = (await (await client.attach((await client.retry_run(dead.run_id)).run_id)).result()).receipt
    assert (receipt.tools_by_name["pay"].blocked, till.paid) == (1, [])
    await client.ask(PAY, agent="support@1")
    assert till.paid == [5]


async def test_an_end_user_gets_only_the_published_version_of_an_agent_that_is_for_them(serve):
    service = await serve(principal("shop") + JWT + "[agents.ops]\nend_users = false\n", token="shop")
    shop = service.client
    await shop.put_agent("support", instructions="one")
    await shop.put_agent("support", instructions="two", publish=False)
    await shop.put_agent("office", end_users=False)
    await shop.put_agent("audit", extends="ops")
    with refused("PERMISSION_DENIED", "not for end users"):
        await shop.put_agent("audit", extends="ops", end_users=True)
    async with Client(service.address, token=signed("ann")) as ann:
        assert await ran(ann, "support") == ("I am one", "support", 1)
        for name, words in [("support@2", "published version"), ("office", "not for"), ("audit", "not for")]:
            with refused("PERMISSION_DENIED", words):
                await ann.ask("hi", agent=name)


async def test_a_workflow_names_a_stored_agent_and_does_not_start_without_it(serve, tmp_path):
    (tmp_path / "w.toml").write_text('[[steps]]\nid = "a"\nagent = "support"\nprompt = "hi"\n')
    client = (await serve('workflows = ["w.toml"]\n')).client
    with pytest.raises(TurnwireError, match="step 'a' of 'w': there is no agent 'support'"):
        await client.start_workflow("w")
    await client.put_agent("support", instructions="one")
    assert (await (await client.start_workflow("w")).result()).receipt.stop_reason == pb.STOP_REASON_COMPLETED
    assert {(each.name, each.agent_version) async for each in client.list_runs()} == {("w", 0), ("support", 1)}


async def test_large_agents_are_listed_in_pages(client):
    for name in "abc":
        await client.put_agent(name, instructions="x" * 700_000)
        await client.put_agent("d", instructions=name * 700_000)
    assert [each.name for each in await client.list_agents()] == list("abcd")
    assert [each.agent.instructions[0] async for each in client.list_agent_versions("d")] == list("cba")


SUPPORT = '[agents.support]\ninstructions = "support"\ntoolsets = ["shop"]\n'


async def test_an_extension_is_held_to_a_rule_that_names_its_base(serve):
    rule = "[[tool_rules]]\nmatch = 'pay'\nrequire = \"run.agent != 'support' || args.cents < 5\"\n"
    client, till = (await serve(SUPPORT + rule)).client, Till()
    await client.host("shop", [till.tool]).start()
    await client.put_agent("acme", extends="support")
    result = await client.ask(PAY, agent="acme")
    assert (gate_of(results(await replay(client, result.session_id))[0]), till.paid) == ("rule", [])


@pytest.mark.parametrize("agent", ["support", "acme"])
@pytest.mark.parametrize(
    ("config", "paid"),
    [
        (SUPPORT, [5]),
        (SUPPORT + 'risk_ceiling = "read_only"\n', []),
        (SUPPORT.replace('"shop"', ""), []),
        (SUPPORT + "[tenants.default]\nagents = []\n", None),
    ],
    ids=["unchanged", "lower ceiling", "no toolset", "not the tenant's"],
)
async def test_a_retry_is_held_to_todays_config(serve, model, reload, agent, config, paid):  # noqa: F811
    service, till, script = await serve(SUPPORT), Till(), model.script
    client = service.client
    await client.host("shop", [till.tool]).start()
    await client.put_agent("acme", extends="support")
    model.script = lambda request: Failure(400)
    dead = await client.ask(PAY, agent=agent)
    model.script = script
    reload(service, config)
    if paid is None:
        with refused("NOT_FOUND", "support"):
            await client.retry_run(dead.run_id)
    else:
        await (await client.attach((await client.retry_run(dead.run_id)).run_id)).result()
        assert till.paid == paid
