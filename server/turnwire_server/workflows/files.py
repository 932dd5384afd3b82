"""Reads workflow files, and checks them against the rest of the config."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.policy import agents, named_agents, validation
from turnwire_server.policy.caller import DEFAULT_TENANT
from turnwire_server.policy.rules import TierName
from turnwire_server.policy.settings import AgentSettings, BudgetSettings, BuiltinName, Patterns, Policies
from turnwire_server.tools import builtins
from turnwire_server.tools.deferred import ASK_USER
from turnwire_server.util.errors import ConfigError, Refused
from turnwire_server.util.settings import read_toml, validate
from turnwire_server.workflows import schedule, templates
from turnwire_server.workflows.steps import AGENT_PREFIX, Procedure, Step, at

_INLINE_KEYS = {*pb.Agent.DESCRIPTOR.fields_by_name, "output_schema"}
_BUILTINS = {**builtins.DEFINITIONS, ASK_USER.name: ASK_USER}


def _is_a_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,49}", name):
        raise ValueError("give up to 50 letters, digits and _ . -")
    return name


Name = Annotated[str, AfterValidator(_is_a_name)]


class Workflow(Procedure):
    """One workflow file: its steps, what triggers it, and the tools and limits of its runs."""

    name: Name
    description: str = ""
    tenant: str = DEFAULT_TENANT
    input: dict[str, JsonValue] = Field(default_factory=dict)
    """Defaults, for the keys that a start leaves out."""

    cron: Annotated[str, AfterValidator(schedule.check_cron)] | None = None
    time_zone: Annotated[str, AfterValidator(schedule.check_zone)] = "UTC"
    events: list[Name] = Field(default_factory=list)

    builtin_tools: list[BuiltinName] = Field(default_factory=list)
    mcp_servers: list[str] = Field(default_factory=list)
    toolsets: list[str] = Field(default_factory=list)
    allowed_tools: Patterns = Field(default_factory=list)
    risk_ceiling: TierName | Literal["undeclared"] | None = None
    budget: BudgetSettings = BudgetSettings()

    @model_validator(mode="after")
    def _input_is_json(self) -> Self:
        with at("input"):
            templates.as_json(self.input)
        return self

    def as_agent(self) -> pb.Agent:
        """Its tools and limits, in the form that every run is planned from."""
        given = self.model_dump(include=set(AgentSettings.model_fields), exclude_unset=True)
        return agents.from_settings(AgentSettings(**given))


def agent_of(step: Step) -> pb.Agent:
    """The agent of an agent step, given by name or as a table."""
    if isinstance(step.agent, str):
        return pb.Agent(name=step.agent)
    if not isinstance(step.agent, dict):
        raise ConfigError("agent: give a name or a table")
    settings = validate(AgentSettings, step.agent, "agent")
    if others := sorted(settings.model_fields_set - _INLINE_KEYS):
        raise ConfigError(f"agent: {others[0]}: only an agent in the config can have this; put it there, and name it")
    return agents.from_settings(settings)


def load(
    paths: Iterable[Path], policies: Policies, mcp_servers: Collection[str], tenants: Collection[str]
) -> dict[str, Workflow]:
    """Reads the workflows, by name. Raises one `ConfigError` for all the files that have a mistake."""
    workflows: dict[str, Workflow] = {}
    files_by_name: dict[str, Path] = {}
    problems = []
    for file in _files(paths):
        try:
            workflow = _read(file)
            with _within(str(file)):
                if files_by_name.setdefault(workflow.name, file) != file:
                    raise ConfigError(f"name: {files_by_name[workflow.name]} is also called {workflow.name!r}")
                if workflow.tenant not in tenants:
                    raise ConfigError(f"tenant: no principal belongs to {workflow.tenant!r}")
                _check(workflow, policies, mcp_servers)
            workflows[workflow.name] = workflow
        except ConfigError as problem:
            problems.append(str(problem))
    if problems:
        raise ConfigError("\n".join(problems))
    return dict(sorted(workflows.items()))


def _files(paths: Iterable[Path]) -> Iterable[Path]:
    """The files that the paths name or hold, each once."""
    found = (file for path in paths for file in (sorted(path.glob("[!.]*.toml")) if path.is_dir() else [path]))
    return {file.resolve(): file for file in found}.values()


def _read(file: Path) -> Workflow:
    data: dict[str, Any] = {"name": file.stem, **read_toml(file)}
    if isinstance(data.get("steps"), list):
        # One by one, so that a mistake is reported under its step's id.
        for number, step in enumerate(data["steps"], 1):
            label = step.get("id", number) if isinstance(step, dict) else number
            validate(Step, step, f"{file}: step {label!r}")
    return validate(Workflow, data, str(file))


def _check(workflow: Workflow, policies: Policies, mcp_servers: Collection[str]) -> None:
    """Refuses a workflow whose agents or tools the config does not provide."""

    def resolve(asked: pb.Agent) -> pb.Agent | None:
        """The operator writes workflows, so a ban on inline agents is not for them. None may be a stored agent."""
        validation.agent(asked)
        named = named_agents.of_config(policies, workflow.tenant, asked.name) if asked.name else agents.INLINE
        if named is None:
            if asked.name in policies.agents:
                raise ConfigError(f"agent: the tenant {workflow.tenant!r} may not run {asked.name!r}")
            return None
        if "schedule_turn" in asked.builtin_tools:
            raise ConfigError("builtin_tools: a workflow has no conversation for schedule_turn to come back to")
        agent = agents.resolve(asked, named, policies, workflow.tenant)
        for name in agent.mcp_servers:
            if name not in mcp_servers:
                raise ConfigError(f"mcp_servers: the config has no MCP server {name!r}")
        return agent

    resolve(workflow.as_agent())
    # What MCP servers and hosts offer is known only when a run starts.
    open_ended = workflow.mcp_servers or workflow.toolsets
    for step in workflow.steps:
        with _within(f"step {step.id!r}"):
            if step.agent is not None and (agent := resolve(agent_of(step))) and not agent.model:
                raise ConfigError("agent: give it a model, or set default_model in the config")
            if step.tool is None:
                continue
            delegates = step.tool == "delegate" and step.tool in workflow.builtin_tools
            if delegates or step.tool.startswith(AGENT_PREFIX):
                raise ConfigError("tool: to hand work to a model, write an agent step")
            if not open_ended and step.tool not in workflow.builtin_tools:
                raise ConfigError(f"tool: nothing in builtin_tools, mcp_servers or toolsets gives {step.tool!r}")
            if step.tool in workflow.builtin_tools and (problem := unusable(step, _BUILTINS[step.tool])):
                raise ConfigError(problem)


def unusable(step: Step, tool: pb.ToolDefinition) -> str:
    """Why no call of this step could be valid, whatever its expressions give. Empty if one could."""
    required = () if tool.lenient else schemas.parse(tool.input_schema_json or "{}").get("required", ())
    missing = [name for name in required if name not in step.args]
    return f"args: {tool.name} needs {', '.join(missing)}" if missing else ""


@contextmanager
def _within(place: str) -> Iterator[None]:
    """Puts `place` before each line of an error that is raised inside."""
    try:
        yield
    except (ConfigError, Refused) as error:
        raise ConfigError("\n".join(f"{place}: {line}" for line in str(error).splitlines())) from None
