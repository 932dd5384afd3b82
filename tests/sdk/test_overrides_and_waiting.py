"""Options that must not be ignored, and results that outlive their client."""

import pytest

from turnwire import Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure

CLERK = """
[mcp_servers.files]
command = "no-such-program"

[agents.clerk]
builtin_tools = ["calculator"]
mcp_servers = ["files"]
fallback_models = ["scripted:spare"]
"""


async def test_an_empty_list_takes_a_named_agents_own_away(serve, model):
    client = (await serve(CLERK)).client
    listed = await client.list_tools(agent="clerk", mcp_servers=[])
    assert ([each.name for each in listed.tools], listed.warnings) == (["calculator"], [])

    model.script = [Failure(404)]
    await client.ask("Hello", agent="clerk", builtin_tools=[], mcp_servers=[], fallback_models=[])
    assert [(request.model, request.tools) for request in model.requests] == [("m", [])]


@pytest.mark.parametrize("option", [{"intent": lambda order: f"Refund {order}"}, {"intent": 1}, {"preview": "text"}])
def test_an_option_of_the_wrong_kind_is_refused_by_name(option):
    def refund(order: str) -> None: ...

    with pytest.raises(TypeError, match=f"refund: {next(iter(option))} is"):
        tool(refund, **option)


@pytest.mark.parametrize("verb", ["ask", "invoke"])
async def test_a_new_client_waits_for_a_closed_ones_result_and_serves_its_tools(connect, server, model, verb):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def refund() -> str:
        return "refunded"

    model.script = lambda request: request.results[0] if request.results else Call("refund")
    first = connect(server.address)
    waiting = await getattr(first, verb)("refund", tools=[refund])
    await first.close()

    second = connect(server.address)
    await second.approve(waiting.pending_approvals[0].approval_id)
    result = await second.wait(waiting)
    assert (result.receipt.stop_reason, result.text) == (pb.STOP_REASON_COMPLETED, "refunded")
