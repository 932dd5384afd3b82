"""In each SDK, a list that is given empty means none, and one that is left out keeps a named agent's own."""

import pytest

from tests.languages.sdks import BUILDERS
from tests.support.mcp_servers import as_toml, odd_server
from turnwire.testing import Failure
from turnwire_server.conformance.adapter import Adapter, SdkClient

pytestmark = [pytest.mark.languages, pytest.mark.timeout(600)]

AGENT = """
[agents.full]
builtin_tools = ["calculator"]
mcp_servers = ["odd"]
toolsets = ["shelf"]
fallback_models = ["scripted:spare"]
deferred_tools = [{ name = "locate", description = "Find the user." }]
handoffs = ["other"]
sub_agents = ["other"]

[agents.other]
"""
TOOLS = {
    "builtin_tools": "calculator",
    "toolsets": "stock",
    "deferred_tools": "locate",
    "handoffs": "hand_off",
    "sub_agents": "delegate",
}


def stock(): ...


@pytest.mark.parametrize("language", BUILDERS)
async def test_an_empty_list_means_none(sdk, language, serve, model):
    command = sdk(language).adapter
    model.script = lambda request: Failure(404) if request.model == "gone" else " ".join(["tools:", *request.tools])
    service = await serve(AGENT + as_toml(odd=odd_server()))
    async with Adapter(command) as adapter, service.client.host("shelf", [stock]):
        client = SdkClient(adapter, "shop")
        await client.do("connect", address=service.address)

        async def offered(*empty, agent="full", model="scripted:m", tools=False):
            answer = await client.do("ask", input="Hi", agent=agent, model=model, toolsets=[], tools=tools, empty=empty)
            return set(answer["text"].split())

        everything = await offered()
        not_from_mcp = {"tools:", "calculator", "stock", "locate", "hand_off", "delegate"}
        assert everything > not_from_mcp
        assert await offered("mcp_servers") == not_from_mcp
        for name, tool in TOOLS.items():
            assert await offered(name) == everything - {tool}
        assert await offered("allowed_tools") == await offered("allowed_tools", agent="", tools=True) == {"tools:"}
        assert {"pay", "stock"} & await offered("toolsets", tools=True) == {"pay"}
        assert await offered(model="scripted:gone") == everything
        assert await offered("fallback_models", model="scripted:gone") == set()
        lists = ("mcp_servers", "fallback_models", *TOOLS)
        assert await offered(*lists, agent="") == {"tools:"}

        async def stored(*empty, extends="full", **options):
            await client.do("put_agent", text="mine", agent=extends, empty=empty)
            return await offered(agent="mine", **options)

        assert await stored(model="scripted:gone") == everything
        assert await stored("mcp_servers") == not_from_mcp
        for name, tool in TOOLS.items():
            assert await stored(name) == everything - {tool}
        assert await stored("fallback_models", model="scripted:gone") == set()
        assert await stored("allowed_tools", "handoffs", "sub_agents") == {"tools:"}
        assert await stored(*lists, extends="") == {"tools:"}
