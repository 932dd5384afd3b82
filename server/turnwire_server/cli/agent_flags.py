"""The flags that say what runs, which `run` and `chat` share."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from typing import Annotated, Unpack

from cyclopts import Group, Parameter
from cyclopts.validators import Number

from turnwire import Client, Run, RunOptions, TurnwireError
from turnwire.content import Input
from turnwire_server.cli.connecting import LocalMcpConfig, Target, connect, mcp_server_names

_FLAGS = {
    "agent.name": "--agent",
    "agent.model": "--model",
    "agent.builtin_tools": "--tools",
    "agent.pinned_tools": "--pinned-tools",
    "agent.instructions": "--instructions",
    "agent.max_steps": "--max-steps",
    "agent.budget.max_tokens": "--max-tokens",
    "agent.budget.max_cost_usd": "--max-cost-usd",
    "agent.budget.max_seconds": "--max-seconds",
    "user_key": "--user-key",
    "on_busy": "--on-busy",
    "start_after_seconds": "--start-after",
    "start_time": "--start-at",
}
"""For each field that the server may refuse, the flag to name in its place."""
_LIMITS = Group("Limits on each run", sort_key=0)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class AgentFlags:
    """A command takes these flags with the parameter `flags: AgentFlags = DEFAULT_AGENT`."""

    model: Annotated[str | None, Parameter(metavar="PROVIDER:NAME")] = None
    """The default is the agent's, or the config's `default_model`."""
    agent: Annotated[str | None, Parameter(metavar="NAME[@VERSION]")] = None
    """An agent in the config, or a stored one."""
    instructions: Annotated[str | None, Parameter(metavar="TEXT")] = None
    """The system prompt."""
    tools: Annotated[list[str] | None, Parameter(metavar="NAME,NAME")] = None
    """Any of calculator, todo, memory, session_search, ask_user, delegate, schedule_turn, read_result, run_code,
    activate_skill and read_skill_file."""
    tool_search: Annotated[bool | None, Parameter(negative="--no-tool-search")] = None
    """Have the model search for its tools. By default it does when they are too many for it."""
    pinned_tools: Annotated[list[str] | None, Parameter(metavar="PATTERN,PATTERN")] = None
    """The tools that the model is shown even then."""
    session: Annotated[str | None, Parameter(metavar="ID")] = None
    """A session to go on with."""
    max_steps: Annotated[int | None, Parameter(group=_LIMITS, metavar="N", validator=Number(gt=0, lt=2**31))] = None
    """Steps before the model is asked for a final answer. The default is the agent's, or 90."""
    max_tokens: Annotated[int | None, Parameter(group=_LIMITS, metavar="N", validator=Number(gt=0, lt=2**63))] = None
    """Input and output tokens together."""
    max_cost_usd: Annotated[str | None, Parameter(group=_LIMITS, metavar="DOLLARS")] = None
    """Model spending, such as 0.25. The model must have a known price."""
    max_seconds: Annotated[float | None, Parameter(group=_LIMITS, metavar="SECONDS")] = None
    """Running time, without waits for approval."""
    session_key: Annotated[str | None, Parameter(metavar="KEY")] = None
    """Your own name for the session. Its first use creates it."""
    user_key: Annotated[str | None, Parameter(metavar="KEY")] = None
    """The user whose session it is, with their memory and credentials."""
    mcp_config: LocalMcpConfig = None

    def connect(self, target: Target) -> AbstractAsyncContextManager[Client]:
        return connect(target, mcp_config=self.mcp_config, agent=self.agent, create=not self.session)

    async def start(self, client: Client, content: Input | None, **options: Unpack[RunOptions]) -> Run:
        with naming_flags():
            return await client.run(content, **self.options() | options)

    def options(self) -> RunOptions:
        chosen = RunOptions(
            model=self.model,
            agent=self.agent,
            instructions=self.instructions,
            session_id=self.session,
            session_key=self.session_key,
            user_key=self.user_key,
            max_steps=self.max_steps,
            max_tokens=self.max_tokens,
            max_cost_usd=self.max_cost_usd,
            max_seconds=self.max_seconds,
            builtin_tools=_names(self.tools),
            tool_search=self.tool_search,
            pinned_tools=_names(self.pinned_tools),
        )
        if not self.agent:
            chosen["mcp_servers"] = mcp_server_names(self.mcp_config)
        return chosen


def _names(given: list[str] | None) -> list[str] | None:
    return [name for names in given for name in names.replace(",", " ").split()] if given else None


@contextmanager
def naming_flags() -> Iterator[None]:
    """Has the refusal of a start name the flag that is at fault."""
    try:
        yield
    except TurnwireError as error:
        if flag := _FLAGS.get(error.field):
            error.message = error.message.replace(f"{error.field}:", f"{flag}:", 1)
        raise


DEFAULT_AGENT = AgentFlags()
