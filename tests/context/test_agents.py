"""Skills, the scanner, the workspace, memory and search, through a real server."""

import pytest

from tests.support.events import of, replay, until
from turnwire import Client, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply
from turnwire_server.policy.caller import ALL_SCOPES


@pytest.fixture
def agent(tmp_path):
    for name, text in {
        "skills/refunds/SKILL.md": "---\ndescription: Pays back.\nkeywords: 환불\nallowed-tools: refund\n---\nBe sure.",
        "skills/broken/SKILL.md": "No front matter.",
        "work/SOUL.md": "Be kind.",
        "work/order.txt": "주문 42",
        "outside.txt": "PRIVATE",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    return f'[agents.shop]\nbuiltin_tools = ["activate_skill"]\nskills = ["{tmp_path}/skills"]\n'


def refund() -> str:
    """Refunds the order."""
    return "Refunded."


async def warnings_of(client, result):
    return [warning.message for warning in of(await replay(client, result.session_id), "warning")]


def results_of(result):
    return [block.tool_result for message in result.messages for block in message.content if block.tool_result.call_id]


async def test_a_routed_skill_is_active_from_the_first_step(serve, model, agent):
    model.script = [Call("refund"), "Done."]
    client = (await serve(agent)).client
    result = await client.ask("환불해 주세요", agent="shop", tools=[refund])
    [warning] = await warnings_of(client, result)
    first, second = model.requests
    assert "broken/SKILL.md: it must begin with YAML front matter" in warning
    assert "- refunds: Pays back." in first.system and "Be sure." not in first.system
    assert "Be sure." in first.last_text and second.results == ["Refunded."]


async def test_activation_unlocks_a_tool_and_keeps_the_cache(serve, model, agent):
    activations = [Call("activate_skill", {"name": name}) for name in ("refund", "refunds")]
    model.script = [Call("refund"), *activations, Call("refund"), "Done."]
    client = (await serve(agent)).client
    blocked, misnamed, _, paid = results_of(await client.ask("Money back.", agent="shop", tools=[refund]))
    assert (blocked.status, paid.status) == (pb.TOOL_STATUS_BLOCKED, pb.TOOL_STATUS_OK)
    assert "refunds" in blocked.content[0].text and "The skills are: refunds." in misnamed.content[0].text
    before, after = model.requests[2].body, model.requests[3].body
    assert after["tools"] == before["tools"] and after["messages"][: len(before["messages"])] == before["messages"]
    assert "Be sure." in model.requests[3].last_text


async def test_a_skill_that_breaks_in_mid_run_keeps_its_lock(serve, model, agent, tmp_path):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    def greet() -> str:
        return "Hello."

    model.script = [Call("greet"), Call("refund"), "Done."]
    client = (await serve(agent)).client
    run = await client.run("Hello", agent="shop", tools=[greet, refund])
    approval = await until(run, "approval_requested")
    await until(run, "run_suspended")
    (tmp_path / "skills/refunds/SKILL.md").write_text("---\nkeywords: [unclosed\n---\n")
    await run.approve(approval.approval_id)
    result = await run.result()
    assert [each.status for each in results_of(result)] == [pb.TOOL_STATUS_OK, pb.TOOL_STATUS_BLOCKED]
    assert "'refunds' can no longer be read" in (await warnings_of(client, result))[-1]


async def test_a_skill_too_long_for_the_window_is_cut_with_a_warning(serve, model, agent, tmp_path):
    skill = tmp_path / "skills/refunds/SKILL.md"
    skill.write_text(skill.read_text(encoding="utf-8") + " word" * 8000, encoding="utf-8")
    model.script, model.context_window = ["Yes."], 8000
    client = (await serve(agent)).client
    result = await client.ask("환불", agent="shop")
    assert result.text == "Yes." and "'refunds' is cut short" in (await warnings_of(client, result))[-1]


async def test_inactive_tools_can_be_hidden(serve, model, agent):
    model.script = [Call("activate_skill", {"name": "refunds"}), "Done."]
    client = (await serve(agent + "hide_inactive_tools = true")).client
    await client.ask("Money back.", agent="shop", tools=[refund])
    assert [request.tools for request in model.requests] == [["activate_skill"], ["activate_skill", "refund"]]


@pytest.mark.parametrize(("policy", "warned", "asked"), [("off", 0, 1), ("warn", 1, 1), ("block", 0, 0)])
async def test_scanner_policies(serve, model, policy, warned, asked):
    secret, model.script = "sk-" + "a1" * 20, ["Noted."]
    client = (await serve(f'[agents.shop]\nscan_input = "{policy}"')).client
    result = await client.ask(f"My key is {secret}", agent="shop")
    assert (len(await warnings_of(client, result)), len(model.requests)) == (warned, asked)
    if policy == "block":
        assert result.receipt.stop_reason == pb.STOP_REASON_BLOCKED and "API key" in result.receipt.error.message
        stored = await replay(client, result.session_id)
        assert secret[:10] not in str([stored, await client.get_session(result.session_id)])


async def test_the_workspace_gives_markdown_and_references(serve, model, agent, tmp_path):
    model.script = ["Read.", "Read."]
    text = "See @file:order.txt, @file:gone.txt and @file:../outside.txt"
    client = (await serve(f'[agents.shop]\nworkspace = "{tmp_path}/work"')).client
    gone, outside = await warnings_of(client, await client.ask(text, agent="shop"))
    await client.ask(text)
    with_workspace, without = model.requests
    assert gone == "@file:gone.txt: No such file or directory" and "outside the workspace" in outside
    assert "Be kind." in with_workspace.system and "주문 42" in with_workspace.last_text
    assert b"PRIVATE" not in with_workspace.raw and without.last_text == text


async def test_memory_reaches_the_users_next_session_only(serve, model):
    model.script = [Call("memory", {"action": "save", "key": "city", "text": "부산"}), *["OK."] * 4]
    client = (await serve()).client
    first = await client.ask("I live in Busan.", builtin_tools=["memory"], user_key="u1")
    await client.ask("Again.", builtin_tools=["memory"], session_id=first.session_id)
    for user_key in ("u1", "u2"):
        await client.ask("Where do I live?", builtin_tools=["memory"], user_key=user_key)
    assert ["- city: 부산" in request.system for request in model.requests] == [False, False, False, True, False]


@pytest.mark.parametrize("change", [{"action": "replace", "text": "Seoul"}, {"action": "remove"}])
async def test_a_memory_that_no_longer_holds_leaves_the_prompts_of_older_sessions(serve, model, change):
    client, options = (await serve()).client, {"builtin_tools": ["memory"], "user_key": "u1"}
    model.script = ["OK."] * 3
    await client.invoke("memory", {"action": "save", "key": "city", "text": "Busan"}, **options)
    old = await client.ask("Hello.", **options)
    for arguments in ({"action": "save", "key": "pet", "text": "a cat"}, {"key": "city", **change}):
        await client.invoke("memory", arguments, **options)
        await client.ask("Again.", session_id=old.session_id, **options)

    first, after_addition, after_change = (request.system for request in model.requests)
    assert "Busan" in first and after_addition == first
    assert "Busan" not in after_change and "a cat" in after_change
    assert ("Seoul" in after_change) == ("text" in change)


async def test_reviews_of_three_sessions_graduate_a_preference(serve, model):
    reviews = ["- Wants short answers", Failure(500), "- Wants short answers", "- wants short answers.", "NONE"]
    model.script = [answer for review in reviews for answer in ("OK.", review)]
    client = (await serve('[agents.shop]\nbuiltin_tools = ["memory"]\nreview_memory = true')).client
    for _ in reviews:
        result = await client.ask("Keep it short.", agent="shop", user_key="u1")
        assert (result.text, result.receipt.stop_reason) == ("OK.", pb.STOP_REASON_COMPLETED)
        review = await anext(client.list_runs())
        await (await client.attach(review.run_id)).result()
    assert ["short answers" in request.system for request in model.requests[::2]] == [False] * 4 + [True]


async def test_sub_agents_vote_with_their_parent_and_a_preference_graduates_before_the_next_run(client, model):
    propose = Call("memory", {"action": "propose", "text": "Likes tea"})

    def script(request):
        if request.results:
            return "Done."
        return Reply(calls=[Call("delegate", {"task": "vote"})] * 3) if request.last_text == "split" else propose

    async def memory_after(text):
        model.script = script
        first = await client.ask(text, builtin_tools=["memory", "delegate"], user_key="ann")
        model.script = [Call("memory", {"action": "read"}), "Done."]
        await client.ask("read", builtin_tools=["memory"], session_id=first.session_id)
        return model.requests[-1].results[-1]

    assert await memory_after("split") == await memory_after("vote") == "Memory is empty."
    assert "Likes tea" in await memory_after("vote")


async def test_the_calculator_and_the_limits_of_built_ins(serve):
    client = (await serve()).client

    async def invoke(tool, **arguments):
        result = (await client.invoke(tool, arguments, builtin_tools=[tool])).tool_result
        return result.content[0].text if result.status == pb.TOOL_STATUS_OK else f"error: {result.content[0].text}"

    assert await invoke("calculator", expression="19.99 * 3") == "59.97"
    assert "error: 2000 characters are too many" in await invoke("memory", action="save", text="x" * 2000)
    assert "error: The item 'a' needs a text" in await invoke("todo", todos=[{"id": "a"}])
    assert "error: query: give 1 to 16 words" in await invoke("session_search", query=" ")


async def test_search_is_literal_and_stays_in_its_scope(serve, model):
    model.script = lambda request: "OK."
    client = (await serve()).client
    korean = await client.ask("어제 환불요청서를 보냈어요", user_key="u1")
    odd = await client.ask('Try "a OR b" -- 100%_done* it\'s', user_key="u1")
    await client.ask("다른 사람의 환불요청", user_key="u2")
    for query, sessions in {
        "불요청": [korean],
        '"A or': [odd],
        "100%_done* it's --": [odd],
        "환불 OR Try": [],
        "환%서": [],
        "보냈*": [],
        "' OR 1=1 --": [],
    }.items():
        found = [hit.session_id async for hit in client.search_sessions(query, user_key="u1")]
        assert found == [each.session_id for each in sessions], query
    assert [hit async for hit in client.search_sessions("환불")] == []

    model.script = [Call("session_search", {"query": "환불"}), "Found."]
    await client.ask("환불 건을 찾아 줘", builtin_tools=["session_search"], user_key="u1")
    [line] = model.requests[-1].last_text.splitlines()
    assert "환불요청서" in line


async def test_search_and_memory_never_cross_a_tenant(serve, model):
    principals = "".join(
        f'[principals.{name}]\ntenant = "{name}"\ntoken = "{name * 32}"\nscopes = {sorted(ALL_SCOPES)}\n'
        for name in "ab"
    )
    service = await serve(principals, token="a" * 32)
    options = {"builtin_tools": ["memory", "session_search"], "user_key": "u1"}
    model.script = [Call("memory", {"action": "save", "text": "금고 번호"}), "OK."]
    await service.client.ask("금고를 열어 줘", **options)
    for token, sees in (("b", False), ("a", True)):
        model.script = [Call("session_search", {"query": "금고"}), "OK."]
        async with Client(service.address, token=token * 32) as client:
            await client.ask("Look.", **options)
            assert bool([hit async for hit in client.search_sessions("금고", user_key="u1")]) == sees
        assert ("금고" in model.requests[-1].system, "금고" in model.requests[-1].last_text) == (sees, sees)
