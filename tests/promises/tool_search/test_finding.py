"""When a model searches for its tools, what it is shown, and what it finds."""

import json
import sys

import httpx
import pytest

from tests.support.events import of, replay
from tests.support.gating import Till, refused
from tests.support.many_tools import SEARCHING, described, find, found, registers, wrapped
from tests.support.mcp_servers import FOLDER
from tests.support.promises import check_session
from tests.support.servers import write_config
from tests.support.stores import rows_by_table
from turnwire import Client, Tier
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, ScriptedModel
from turnwire_server.store import snapshots

SMALL = '[models."scripted:small"]\nmax_tools = 5\n[models."scripted:short"]\ncontext_window = 2000\n'


def wide(name, count):
    arguments = json.dumps([str(FOLDER / "wide_server.py"), name, str(count)])
    return f"[mcp_servers.{name}]\ncommand = {json.dumps(sys.executable)}\nargs = {arguments}\n"


async def stored_bytes(db):
    rows = (row for rows in (await rows_by_table(db)).values() for row in rows)
    return sum(len(value) for row in rows for value in row if isinstance(value, bytes | str))


async def test_a_thousand_tools_add_little_to_a_request_or_to_the_store(serve, model, db, monkeypatch):
    monkeypatch.setattr(snapshots, "is_due", lambda state, _: state.run is None and state.last_run)
    service = await serve()
    client, sizes = service.client, []
    for count in (10, 1000):
        await client.host(f"set{count}", [*registers(count - 1), Till().tool]).start()
        options = {"toolsets": [f"set{count}"], "builtin_tools": ["delegate"], "tool_search": True}
        for _ in range(2):  # The first stores the definitions.
            before = await stored_bytes(db)
            model.script = [find("pay"), Call("delegate", {"task": "Pay."}), wrapped(), "Paid.", "Done.", "Again."]
            result = await client.ask("Pay.", **options)
            await client.ask("More.", session_id=(await client.fork_session(result.session_id)).session_id, **options)
        sizes.append(await stored_bytes(db) - before)
    assert sizes[1] - sizes[0] < 10_000, "for a run, its sub-agent, a run in its fork, and their snapshots together"
    assert len(model.requests[-6].raw) < 5000
    coverage = result.receipt.coverage
    assert coverage.tools_available == coverage.tools_invoked == ["delegate", "find_tools", "pay"]
    await service.restart()
    model.script = [wrapped("register_998_get_record"), Call("nothing"), "Read."]
    await client.ask("Read.", session_id=result.session_id, **options)
    ran, unknown = model.requests[-1].results[-2:]
    assert ran == "register_998_get_record ran" and "Search for one with find_tools." in unknown and len(unknown) < 200


@pytest.mark.parametrize("count", [70, pytest.param(2500, marks=pytest.mark.slow)])
async def test_two_mcp_servers_that_together_pass_the_limit_just_work(serve, model, count):
    client = (await serve(wide("git", count) + wide("jira", count))).client
    model.script = [find("jira 69"), wrapped("jira_69"), "Done.", "Fine."]
    result = await client.ask("go", mcp_servers=["git", "jira"])
    assert (found(model.requests[2].results[0])[0], model.requests[2].results[1]) == ("jira_69", "jira_69 ran")
    await client.ask("One server is enough.", mcp_servers=["git"], session_id=result.session_id)
    assert [each.tools for each in model.requests] == [SEARCHING] * 4
    assert len({json.dumps([each.system, each.body["tools"]]) for each in model.requests}) == 1


@pytest.mark.slow
async def test_more_tools_than_a_run_can_have_are_refused(serve):
    client = (await serve(wide("git", 5000) + wide("huge", 5001))).client
    with refused("RESOURCE_EXHAUSTED", "up to 5000 tools, and this one has 5001"):
        await client.ask("go", mcp_servers=["git"], builtin_tools=["todo"])
    assert "more than 5000 tools" in (await client.list_tools(mcp_servers=["huge"])).warnings[0]


async def test_the_fake_provider_refuses_too_many_tools():
    tools = [{"type": "function", "function": {"name": f"tool_{number}"}} for number in range(129)]
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "go"}], "tools": tools}
    with ScriptedModel() as model:
        async with httpx.AsyncClient(trust_env=False) as http:
            answer = await http.post(f"{model.base_url}/chat/completions", json=body)
    assert (answer.status_code, "maximum length 128" in answer.text) == (400, True)


async def test_it_comes_on_for_the_strictest_model_of_the_run(serve, model):
    client = (await serve(SMALL)).client
    model.script = lambda request: "Done."

    async def shown(count, **options):
        await client.ask("go", tools=registers(count), **options)
        return len(model.requests[-1].tools)

    assert [await shown(127), await shown(128), await shown(128, allowed_tools=["register_1_*"])] == [127, 3, 1]
    assert [await shown(count, fallback_models=["scripted:small"]) for count in (4, 5)] == [4, 3]
    assert [await shown(count, model="scripted:short") for count in (2, 12)] == [2, 3]
    assert await shown(6, model="scripted:small", tool_search=False) == 6
    [run] = [each async for each in client.list_runs()][:1]
    assert "scripted:small takes up to 5 tools" in of(await replay(client, run.session_id), "warning")[0].message
    with refused(
        "RESOURCE_EXHAUSTED", "leaves room for 2 that are pinned or built in, and not 6", "agent.pinned_tools"
    ):
        await shown(6, model="scripted:small", pinned_tools=["*"])


async def test_a_model_that_takes_them_all_is_not_told_every_name_in_an_error(serve, model):
    client = (await serve(api="anthropic")).client
    model.script = [Call("nothing"), "Done."]
    await client.ask("go", tools=registers(150))
    assert len(model.requests[1].tools) == 150 and "and 100 more." in model.requests[1].results[0]


async def test_pinned_tools_come_from_the_config_a_stored_agent_or_the_start(serve, model):
    agent = '[agents.shop]\ntool_search = true\npinned_tools = ["register_0_*"]\nbuiltin_tools = ["todo"]'
    client = (await serve(agent)).client
    model.script = lambda request: "Done."
    await client.put_agent("mine", extends="shop", pinned_tools=["register_1_*"])
    for options, pinned in [
        ({"agent": "shop"}, ["register_0_get_record"]),
        ({"agent": "mine"}, ["register_1_get_record"]),
        ({"agent": "mine", "pinned_tools": ["*2*"]}, ["register_2_get_record"]),
        ({"agent": "shop", "pinned_tools": []}, []),
    ]:
        await client.ask("go", tools=registers(3), **options)
        assert model.requests[-1].tools == ["find_tools", *pinned, "todo", "call_tool", "read_result"]


async def test_a_version_that_is_no_longer_published_still_searches_and_reads(client, model):
    for instructions in ("old", "new"):
        await client.put_agent("mine", instructions=instructions, tool_search=True)
    gate = Gate()
    model.script = [Reply(calls=[find("register")], hold=gate), Call("read_result", {"n": 1}), "Done."]
    run = await client.run("go", agent="mine", tools=registers(1))
    await gate.reached()
    await client.publish_agent("mine", 1)
    gate.open()
    assert (await run.result()).receipt.tools.ok == 2


async def test_a_search_finds_only_what_the_run_is_offered(serve, model, tmp_path):
    (skill := tmp_path / "skills/refunds/SKILL.md").parent.mkdir(parents=True)
    skill.write_text("---\ndescription: Pays back.\nallowed-tools: locked\n---\nBe sure.")
    agent = f'builtin_tools = ["activate_skill"]\nskills = ["{tmp_path}/skills"]\nhide_inactive_tools = true'
    client = (await serve(f"[agents.shop]\n{agent}")).client
    tools = [described(name, "Money.") for name in ("plain", "locked", "banned")]
    tools.append(described("risky", "Money.", tier=Tier.ALWAYS_CONFIRM))
    hidden = ("locked", "banned", "risky")
    model.script = [
        Reply(calls=[find("money"), *map(find, hidden), *map(wrapped, hidden)]),
        Call("activate_skill", {"name": "refunds"}),
        find("money"),
        "Done.",
    ]
    limits = {"allowed_tools": ["plain", "locked", "risky", "activate_skill"], "risk_ceiling": Tier.READ_ONLY}
    await client.ask("go", agent="shop", tools=tools, tool_search=True, pinned_tools=hidden, **limits)
    results = model.requests[-1].results
    assert list(map(found, results[:4])) == [["plain"], [], [], []] and found(results[-1]) == ["locked", "plain"]
    assert all("blocked" in each for each in results[4:7])
    assert [each.tools for each in model.requests] == [["activate_skill", *SEARCHING]] * 4


async def test_runs_that_share_many_tools_keep_their_own_limits_and_get_a_new_deploy(serve, model):
    service = await serve()
    client = service.client
    await client.host("shop", registers(100)).start()

    async def tiers(**options):
        return [each.tier for each in (await client.list_tools(toolsets=["shop"], **options)).tools]

    assert [len(await tiers(**each)) for each in ({}, {"allowed_tools": ["register_1?_*"]}, {})] == [100, 10, 100]
    write_config(service.config.parent, model, '[[tool_rules]]\nmatch = "register_*"\ntier = "always_confirm"')
    await service.restart()
    assert set(await tiers()) == {pb.TIER_ALWAYS_CONFIRM}
    async with Client(service.address) as other, other.host("shop", registers(101)):
        assert len(await tiers()) == 101


async def test_a_users_tools_keep_the_two_names(client, model):
    tools = [described("find_tools"), described("call_tool")]
    ours = [Call("turnwire_find_tools", {"query": "call"}), Call("turnwire_call_tool", {"name": "call_tool"})]
    model.script = [Reply(calls=[find("x"), wrapped("find_tools"), *ours]), "Done."] * 2
    await client.ask("go", tools=tools)
    await client.ask("go", tools=tools, tool_search=True)
    plain, searching = model.requests[1], model.requests[3]
    assert plain.results[:2] == searching.results[:2] == ["find_tools ran", "call_tool ran"]
    assert searching.tools == ["turnwire_find_tools", "turnwire_call_tool", "read_result"]
    assert (found(searching.results[2]), searching.results[3]) == (["call_tool"], "call_tool ran")


async def test_each_agent_of_a_hand_off_decides_for_itself_and_a_retry_still_searches(serve, model):
    agents = '[agents.triage]\nhandoffs = ["billing"]\n[agents.billing]\ntoolsets = ["shop"]\nmodel = "scripted:small"'
    client = (await serve(f"{SMALL}{agents}")).client
    await client.host("shop", registers(6)).start()
    model.script = [Call("hand_off", {"agent": "billing"}), Failure(401)]
    dead = await client.ask("go", agent="triage", tool_search=False)
    model.script = [find("register 5"), wrapped("register_5_get_record"), "Done."]
    retried = await (await client.attach((await client.retry_run(dead.run_id)).run_id)).result()
    assert (model.requests[0].tools, model.requests[-1].tools) == (["hand_off"], SEARCHING)
    assert retried.receipt.tools.ok == 2
    await check_session(client, dead.session_id)
    for step in (1, 2, 3):
        assert (await client.get_model_request(retried.run_id, step)).digest_check == pb.DIGEST_CHECK_MATCHES


async def test_a_list_of_tools_that_is_too_large_for_a_frame_comes_in_pages(client):
    await client.host("long", [described(f"tool_{number}", "word " * 200_000) for number in range(5)]).start()
    assert [each.name for each in (await client.list_tools(toolsets=["long"])).tools] == [f"tool_{n}" for n in range(5)]
