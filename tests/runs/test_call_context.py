"""What tools and hooks are told of the run that calls them."""

from turnwire import OutcomeUnknown, Tier, ToolContext, tool
from turnwire.testing import Call

SKILL = "---\ndescription: Handles refunds.\nallowed-tools: refund\n---\nBe kind.\n"


async def test_tools_and_plugins_are_told_what_is_allowed_and_active_at_each_call(plugged, model, tmp_path):
    (tmp_path / "refunds").mkdir()
    (tmp_path / "refunds/SKILL.md").write_text(SKILL)
    seen = []

    def note(call, *_):
        if call.tool_name == "look":
            seen.append((call.tenant, call.agent, list(call.allowed_tools), list(call.active_skills)))

    @tool(tier=Tier.READ_ONLY)
    async def look(context: ToolContext) -> int:
        note(context)
        return len(seen)

    async def other() -> None: ...

    tools = [look, tool(other, name="refund"), tool(other, name="unlisted")]
    tools.append(tool(other, name="risky", tier=Tier.ALWAYS_CONFIRM))
    agent = """[agents.clerk]
        toolsets = ["shop"]
        skills = ["refunds"]
        builtin_tools = ["activate_skill"]
        allowed_tools = ["look", "refund", "risky", "activate_skill"]
        risk_ceiling = "confirm_once"
    """
    client = await plugged(agent, before_tool=note, after_tool=note)
    model.script = [Call("look", {}), Call("activate_skill", {"name": "refunds"}), Call("look", {}), "done"]
    async with client.host("shop", tools):
        await client.ask("go", agent="clerk")
    before = ("default", "clerk", ["activate_skill", "look"], [])
    after = ("default", "clerk", ["activate_skill", "look", "refund"], ["refunds"])
    assert seen == [before] * 3 + [after] * 3


async def test_a_late_results_hook_is_told_of_its_own_run_and_not_of_a_later_ones_tools(serve, model):
    client, seen = (await serve('[agents.clerk]\ntoolsets = ["shop"]\n')).client, []

    async def pay() -> str:
        raise OutcomeUnknown("the line broke")

    def after(call, _):
        seen.append((call.tenant, call.agent, call.allowed_tools))

    model.script = [Call("pay", {}), "unsure", "done"]
    async with client.host("shop", [pay], after_tool=after):
        first = await client.ask("go", agent="clerk")
        [unknown] = [call async for call in client.list_calls()]
        await client.resolve_call(first.session_id, unknown.call_id, "paid")
        await client.ask("and?", session_id=first.session_id, builtin_tools=["calculator"])
    assert seen == [("default", "clerk", ["pay"]), ("default", "clerk", [])]
