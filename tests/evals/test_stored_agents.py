"""An eval's own server gets copies of the stored agents that it needs."""

import pytest

from tests.support.gating import principal
from turnwire.testing import Call

pytestmark = pytest.mark.slow

CONFIG = 'db = "turnwire.db"\n'
SUM = {"id": "s", "task": "Add.", "expect": {"tools_called": ["calculator"], "answer_contains": ["2"]}}


def script(request):
    if "hand_off" in request.tools:
        return Call("hand_off", {"agent": "billing"})
    if request.messages[-1].role == "tool" and request.last_text.endswith("2"):
        return request.last_text
    if "delegate" in request.tools:
        return Call("delegate", {"agent": "adder", "task": "Add."})
    return Call("calculator", {"expression": "1 + 1"}) if request.tools else "I cannot."


async def test_a_version_is_measured_with_the_agents_that_it_reaches(command, serve, model):
    model.script = script
    client = (await serve(CONFIG + principal("shop", "acme", ["admin", "read"]), token="shop")).client
    await client.put_agent("adder", builtin_tools=["calculator"])
    await client.put_agent("billing", sub_agents=["adder"])
    await client.put_agent("billing", publish=False)
    await client.put_agent("support")
    await client.put_agent("support", handoffs=["billing"], publish=False)
    for agent, rate in {"support": 0, "support@2": 1}.items():
        done = await command([SUM], "--agent", agent)
        assert (done.code, done.report["success_rate"]) == (0, rate), done.err
        assert ("has no tool 'calculator'" in done.err) == (rate == 0)
    assert [run async for run in client.list_runs()] == []
    elsewhere = await command([SUM], "--agent", "support", "--db", "other.db")
    assert (elsewhere.code, "There is no database at other.db" in elsewhere.err) == (2, True)
