"""Checks a scenario against the tools that its agent really has, before any model is paid."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from grpc import StatusCode

from turnwire import Client, TurnwireError
from turnwire import v1 as pb
from turnwire.options import HostedOptions
from turnwire.tools import as_tool
from turnwire_server import schemas
from turnwire_server.evals.scenarios import Invocation, Scenario, unique_word
from turnwire_server.evals.trial import READ_MEMORY, Options
from turnwire_server.session.bound_tools import DELEGATE, HAND_OFF
from turnwire_server.util.errors import ConfigError

Offered = Mapping[str, pb.ToolDefinition]


async def prepare(client: Client, scenario: Scenario, shared: Options) -> tuple[Options, list[str]]:
    """The options of the scenario's runs, and warnings. Raises ConfigError if it cannot run."""
    options: Options = {"max_steps": scenario.max_steps, **shared}
    options["builtin_tools"] = [*(shared.get("builtin_tools") or ()), *scenario.tools] or shared.get("builtin_tools")
    try:
        listed = await list_tools(client, options)
    except TurnwireError as error:
        if error.field == "agent.builtin_tools":
            raise ConfigError(f"{scenario.where}: tools: {error.message}") from None
        if (error.code, error.field) != (StatusCode.PERMISSION_DENIED, "agent.max_steps"):
            raise
        return await prepare(client, scenario, {**shared, "max_steps": None})  # The named agent's limit is lower.
    hosted = [as_tool(each).definition for each in options.get("tools") or ()]
    offered = {tool.name: tool for tool in (*listed.tools, *hosted)}
    unknown = list(_unknown_names(scenario, {*offered, *await _of_other_agents(client, listed.tools)}))
    # With a source of tools down, a forbidden tool could not be tried, and its check would pass.
    problems = [*_impossible_calls(scenario.made_unique(unique_word()), offered), *(unknown if listed.warnings else ())]
    if problems:
        raise ConfigError("\n".join([f"{scenario.where}: {problems[0]}", *listed.warnings]))
    return options, [*listed.warnings, *(f"{scenario.where}: {each}" for each in unknown)]


async def list_tools(client: Client, options: Options) -> pb.ListToolsResponse:
    """The agent's tools on the server, which leaves out those that this process hosts."""
    agent: dict[str, Any] = {key: value for key, value in options.items() if key not in HostedOptions.__optional_keys__}
    return await client.list_tools(**agent)


async def _of_other_agents(client: Client, tools: Iterable[pb.ToolDefinition]) -> set[str]:
    """The names of the tools of each agent that these tools lead to. Its calls count as the run's."""
    names: set[str] = set()
    reached = list(_agents_named_by(tools))
    for agent in reached:
        theirs = (await client.list_tools(agent=agent)).tools
        names.update(tool.name for tool in theirs)
        reached += _agents_named_by(theirs).difference(reached)
    return names


def _agents_named_by(tools: Iterable[pb.ToolDefinition]) -> set[str]:
    links = (json.loads(tool.input_schema_json) for tool in tools if tool.name in (HAND_OFF, DELEGATE))
    return {name for schema in links for name in schema.get("properties", {}).get("agent", {}).get("enum", ())}


def _impossible_calls(scenario: Scenario, offered: Offered) -> Iterator[str]:
    """The problems with the scenario's own calls: a missing tool, or arguments that it would refuse."""
    expect = scenario.expect
    calls: list[tuple[str, Invocation]] = [("setup", step) for step in scenario.setup if step.tool]
    calls += [("expect.afterwards", call) for call in expect.afterwards]
    calls += [(f"expect.{key}", READ_MEMORY) for key in ("memory_contains", "memory_lacks") if getattr(expect, key)]
    for key, call in calls:
        if (tool := offered.get(call.tool)) is None:
            yield _no_such_tool(key, call.tool, offered)
        elif not tool.lenient and (problem := schemas.violations(tool.input_schema_json, call.arguments)):
            yield f"{key}: {call.tool}: {problem}"


def _unknown_names(scenario: Scenario, offered: Collection[str]) -> Iterator[str]:
    """The tools that the scenario's checks name and the agent lacks.

    As a rule these only warn: an agent that has lost a tool is a regression to report, and no fault of the file.
    """
    keys = ("tools_called", "tools_failed", "tools_forbidden")
    named = {"approve": scenario.approve} | {f"expect.{key}": getattr(scenario.expect, key) for key in keys}
    for key, names in named.items():
        for name in sorted(set(names).difference(offered)):
            yield _no_such_tool(key, name, offered)


def _no_such_tool(key: str, name: str, offered: Collection[str]) -> str:
    return f"{key}: the agent has no tool {name!r}; it has {', '.join(sorted(offered)) or 'none'}"
