"""The flags that say what runs, which `run` and `chat` share."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Annotated, Unpack

from cyclopts import Parameter

from turnwire import Client, Run, RunOptions, TurnwireError
from turnwire.content import Input
from turnwire_server.cli.connecting import McpConfig, Target, connect, mcp_server_names

_FLAGS = {"agent.model": "--model", "agent.builtin_tools": "--tools", "agent.instructions": "--instructions"}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class AgentFlags:
    model: Annotated[str | None, Parameter(metavar="PROVIDER:NAME")] = None
    """The default is the agent's, or the config's `default_model`."""
    agent: Annotated[str | None, Parameter(metavar="NAME")] = None
    """An agent in the config."""
    instructions: Annotated[str | None, Parameter(metavar="TEXT")] = None
    """The system prompt."""
    tools: Annotated[list[str] | None, Parameter(metavar="NAME,NAME")] = None
    """Any of calculator, todo, memory, session_search, delegate and activate_skill."""
    session: Annotated[str | None, Parameter(metavar="ID")] = None
    """A session to go on with."""
    mcp_config: McpConfig = None

    def connect(self, target: Target) -> AbstractAsyncContextManager[Client]:
        return connect(target, mcp_config=self.mcp_config, agent=self.agent, create=not self.session)

    async def start(self, client: Client, content: Input | None, **options: Unpack[RunOptions]) -> Run:
        chosen = RunOptions(model=self.model, agent=self.agent, instructions=self.instructions, session_id=self.session)
        if self.tools:
            chosen["builtin_tools"] = [name for names in self.tools for name in names.replace(",", " ").split()]
        if not self.agent:
            chosen["mcp_servers"] = mcp_server_names(self.mcp_config)
        try:
            return await client.run(content, **chosen | options)
        except TurnwireError as error:
            if flag := _FLAGS.get(error.field):
                error.message = error.message.replace(f"{error.field}:", f"{flag}:", 1)
            raise


DEFAULT_AGENT = AgentFlags()
