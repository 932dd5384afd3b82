import asyncio
import json
from contextlib import AsyncExitStack, aclosing
from types import SimpleNamespace

import pytest

from tests.support.mcp_servers import everything_server, filesystem_server, official_servers  # noqa: F401
from tests.tools.mcp.bank import bank  # noqa: F401
from turnwire import v1 as pb
from turnwire_server.session.calls import Call
from turnwire_server.tools.mcp.settings import McpServerSettings
from turnwire_server.tools.mcp.source import McpSource
from turnwire_server.tools.source import Answered, Delivery
from turnwire_server.util.fairness import Customer

CUSTOMER = Customer("tenant")


class Driver:
    """Uses a source as the loop does."""

    def __init__(self, servers):
        self.names = list(servers)
        self.source = McpSource({name: McpServerSettings(**settings) for name, settings in servers.items()})
        self.progress = asyncio.Queue()
        self.interrupted = asyncio.get_running_loop().create_future()

    async def list(self):
        tools, self.warnings = await self.source.tools(CUSTOMER, self.names)
        self.tools = {tool.definition.name: tool for tool in tools}
        return self

    async def call(self, tool_name, resumed=False, arguments_json=None, **arguments):
        """The tool's output, or else the outcome that says why there is none."""
        tool = self.tools[tool_name]
        executor = await self.source.find_executor(CUSTOMER, tool, False, self.progress.put_nowait)
        if not isinstance(executor, str):
            return executor
        call = pb.Call(tool_name=tool_name, arguments_json=arguments_json or json.dumps(arguments))
        attempt = SimpleNamespace(customer=CUSTOMER, run=SimpleNamespace(calls={"": Call(pb.ToolCall())}))
        delivery = Delivery(attempt, tool, call, executor, resumed, self.interrupted, self.progress.put_nowait)
        outcome = await self.source.execute(delivery)
        return outcome.output if isinstance(outcome, Answered) else outcome

    async def text(self, tool_name, **arguments):
        output = await self.call(tool_name, **arguments)
        assert not output.is_error, output
        return "".join(block.text for block in output.content)

    async def start(self, tool_name, **arguments):
        """A call that has reported progress, and so is known to be running."""
        call = asyncio.create_task(self.call(tool_name, **arguments))
        self.first_progress = await self.progress.get()
        return call

    async def aclose(self):
        await self.source.close()


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        async def connect(**servers):
            return await (await stack.enter_async_context(aclosing(Driver(servers)))).list()

        yield connect
