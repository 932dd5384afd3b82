"""Resolves the agent of a start: what a start may override in a named agent, and what its tenant's policy caps."""

import json
from collections.abc import Iterable, Sequence
from copy import copy
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Final, NamedTuple

from turnwire import v1 as pb
from turnwire_server.policy.rules import matches, tier_named
from turnwire_server.policy.settings import AgentSettings, BudgetSettings, Policies, TenantPolicy
from turnwire_server.policy.validation import BUDGET_FIELDS
from turnwire_server.session.bound_tools import BUILTIN, DEFERRED, DELEGATE, HAND_OFF, HOST, MCP, comes_unasked, risk
from turnwire_server.session.record_pb2 import BoundTool, StoredAgent
from turnwire_server.util.errors import forbidden

DEFAULT_MAX_STEPS = 90
_SCANS = ("off", "warn", "block")
LINKS = ("handoffs", "sub_agents")
"""The lists that name other agents."""
_NARROWED_LISTS = ("builtin_tools", "mcp_servers", *LINKS)
_REPLACED_LISTS = ("fallback_models", "pinned_tools", *_NARROWED_LISTS)
"""A start that gives one of these replaces the named agent's. It gives [""] for none."""
_MODEL_FIELDS: Final = (
    "model",
    "fallback_models",
    "auxiliary_model",
    "temperature",
    "max_output_tokens",
    "reasoning_effort",
)


class NamedAgent(NamedTuple):
    """An agent of the config or of the store, before a start's overrides."""

    definition: pb.Agent
    settings: AgentSettings
    """For what only the config may say. A stored agent has those of the agent that it extends."""
    version: int = 0
    allowed_sets: Sequence[Sequence[str]] = ()
    """Its own tools must be in each that is not empty."""
    overrides: pb.Agent = pb.Agent()
    """What a stored agent changes in the one that it extends."""
    stored: StoredAgent | None = None
    takes_over: bool = False
    """The start was made for another agent, so what this one does not accept of it is left out, and not refused."""

    def lists(self, tool: BoundTool) -> bool:
        """Whether the tool comes from its definition."""
        agent, name = self.definition, tool.definition.name
        if tool.source in (HOST, MCP):
            return tool.origin in (agent.toolsets if tool.source == HOST else agent.mcp_servers)
        if tool.source == DEFERRED and tool.origin != BUILTIN:
            return any(each.name == name for each in agent.deferred_tools)
        return name in agent.builtin_tools or name in self.implied_tools()

    def implied_tools(self) -> list[str]:
        """The built-ins that come with its other settings."""
        agent = self.definition
        causes = {HAND_OFF: agent.handoffs, DELEGATE: agent.sub_agents, "read_skill_file": self.settings.skills}
        return [name for name, cause in causes.items() if cause]

    def allows(self, tool: BoundTool) -> bool:
        """For a tool that it lists. To name other agents is to allow the tool that reaches them."""
        if tool.source == HAND_OFF or (tool.source == DELEGATE and self.definition.sub_agents):
            return True
        return all(is_in(each, tool) for each in self.allowed_sets) and not leaves_out(self.overrides, tool)

    def gives(self, tool: BoundTool) -> bool:
        """Whether a run that was planned earlier would still get this tool."""
        is_for_any_agent = comes_unasked(tool) and not tool.is_sign_in  # That goes with its server.
        return tool.is_callers_own or is_for_any_agent or (self.lists(tool) and self.allows(tool))

    def without(self, **entries: Sequence[str]) -> "NamedAgent":
        """A copy that lacks these entries of its definition's lists."""
        definition = copy(self.definition)
        for name, unwanted in entries.items():
            getattr(definition, name)[:] = [each for each in getattr(definition, name) if each not in unwanted]
        return self._replace(definition=definition)

    def after(self, scan_input: str, policies: Policies) -> "NamedAgent":
        """As it takes over from an agent with this `scan_input`, which goes on guarding the way in."""
        stricter = max(scan_input, self.settings.scan_input or policies.scan_input, key=_SCANS.index)
        return self._replace(settings=self.settings.model_copy(update={"scan_input": stricter}), takes_over=True)

    def without_callers_tools(self) -> "NamedAgent":
        """The hooks of the caller's toolsets still guard it."""
        return self._replace(settings=self.settings.model_copy(update={"caller_tools": False}))


INLINE = NamedAgent(pb.Agent(), AgentSettings())


def resolve(asked: pb.Agent, named: NamedAgent, policies: Policies, tenant: str) -> pb.Agent:
    """The agent with every default filled in. `asked` has passed `validation.agent`."""
    agent = narrowed(named, asked) if named.definition.name else copy(asked)
    drop_blanks(agent)
    agent.model = agent.model or policies.default_model or ""
    agent.auxiliary_model = agent.auxiliary_model or agent.model
    agent.max_steps = agent.max_steps or DEFAULT_MAX_STEPS
    agent.trace_intent = agent.trace_intent or not agent.HasField("trace_intent")
    apply_policy(agent, named.settings, policies.tenant(tenant))
    return agent


def drop_blanks(agent: pb.Agent) -> None:
    """Takes out the entries that stood for "none"."""
    for name in (*_REPLACED_LISTS, "toolsets"):
        getattr(agent, name)[:] = [entry for entry in getattr(agent, name) if entry]
    if pb.ToolDefinition() in agent.deferred_tools:
        agent.deferred_tools.remove(pb.ToolDefinition())


def is_in(allowed_set: Sequence[str], tool: BoundTool) -> bool:
    if tool.is_sign_in:  # Any of the tools that it stands for may be.
        return not allowed_set or any(allowed_set)
    return not allowed_set or any(matches(tool, pattern) for pattern in allowed_set)


def leaves_out(overrides: pb.Agent, tool: BoundTool) -> bool:
    """Whether they ask for none of an agent's own tools of this kind. Their toolsets' hooks still guard it."""
    if tool.source == DEFERRED and tool.origin != BUILTIN:
        return pb.ToolDefinition() in overrides.deferred_tools
    return tool.source == HOST and "" in overrides.toolsets and tool.origin not in overrides.toolsets


def limits_in(asked: pb.Agent) -> pb.Agent:
    """A start's agent without what was meant for that agent alone. An inline one's lists are its own."""
    limits = copy(asked)
    for name in ("instructions", "output_schema_json", "deferred_tools", *(() if asked.name else _NARROWED_LISTS)):
        limits.ClearField(name)  # type: ignore[arg-type]
    return limits


def fitted(asked: pb.Agent, named: NamedAgent) -> pb.Agent:
    """A start's overrides for an agent that takes over. Each limit holds, and the agent keeps its own model."""
    own, overrides = named.definition, copy(asked)
    for name in _NARROWED_LISTS:
        if given := getattr(overrides, name):
            given[:] = [entry for entry in given if entry in getattr(own, name)] or [""]
    if own.model:
        for field in _MODEL_FIELDS:
            overrides.ClearField(field)
    overrides.ClearField("tool_search")  # These two were chosen for other tools, and perhaps another model.
    overrides.ClearField("pinned_tools")
    if not overrides.ordered_writes:
        overrides.ClearField("ordered_writes")
    if own.HasField("risk_ceiling"):
        lower_ceiling(overrides, own.risk_ceiling)
    if overrides.max_steps:
        overrides.max_steps = min(overrides.max_steps, own.max_steps or DEFAULT_MAX_STEPS)
    tighten(overrides.budget, own.budget)
    return overrides


def permits(patterns: Iterable[str] | None, name: str) -> bool:
    """Whether a policy's list of patterns allows a name. With no list, it allows all."""
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)


def models_of(agent: pb.Agent) -> list[str]:
    """Every model that the agent may call, each once."""
    return list(dict.fromkeys([agent.model, *agent.fallback_models, agent.auxiliary_model]))


def from_settings(settings: AgentSettings) -> pb.Agent:
    """An agent in the config, as the protocol's message."""
    shared = set(pb.Agent.DESCRIPTOR.fields_by_name) - {"budget", "risk_ceiling", "interrupt_mode", "deferred_tools"}
    agent = pb.Agent(**settings.model_dump(include=shared), budget=_budget(settings.budget))
    agent.interrupt_mode = pb.InterruptMode.Value(f"INTERRUPT_MODE_{settings.interrupt_mode.upper()}")
    agent.deferred_tools.extend(tool.definition() for tool in settings.deferred_tools)
    if settings.risk_ceiling is not None:
        agent.risk_ceiling = tier_named(settings.risk_ceiling)
    if settings.output_schema is not None:
        agent.output_schema_json = json.dumps(settings.output_schema, default=str)
    return agent


def tighten(budget: pb.Budget, cap: pb.Budget) -> None:
    """Lowers each limit of `budget` to that of `cap`, in place."""
    for name in BUDGET_FIELDS:
        if cap.HasField(name) and (not budget.HasField(name) or _exceeds(budget, cap, name)):
            setattr(budget, name, getattr(cap, name))


def lower_ceiling(agent: pb.Agent, ceiling: pb.Tier.ValueType) -> None:
    """Sets the agent's risk ceiling, unless it already has a lower one."""
    agent.risk_ceiling = min(ceiling, agent.risk_ceiling, key=risk) if agent.HasField("risk_ceiling") else ceiling


def narrowed(base: NamedAgent, asked: pb.Agent) -> pb.Agent:
    """Applies overrides to a named agent, and refuses any that would let it do more."""
    named = copy(base.definition)
    own_name = named.name
    takes_tools = base.settings.caller_tools or base.takes_over

    def refuse(field: str) -> Exception:
        return forbidden(f"agent.{field}: an override can only narrow the agent {own_name!r}", f"agent.{field}")

    for name in _NARROWED_LISTS:
        if not set(getattr(asked, name)).issubset(["", *getattr(named, name)]):
            raise refuse(name)
    if not takes_tools and not set(asked.toolsets).issubset(["", *named.toolsets]):
        raise forbidden(f"the agent {own_name!r} takes no tools from its callers", "agent.toolsets")
    if not takes_tools and any(tool.name for tool in asked.deferred_tools):
        raise forbidden(f"the agent {own_name!r} takes no tools from its callers", "agent.deferred_tools")
    if named.ordered_writes and asked.HasField("ordered_writes") and not asked.ordered_writes:
        raise refuse("ordered_writes")
    both_have_ceilings = asked.HasField("risk_ceiling") and named.HasField("risk_ceiling")
    if both_have_ceilings and risk(asked.risk_ceiling) > risk(named.risk_ceiling):
        raise refuse("risk_ceiling")
    if asked.max_steps > (named.max_steps or DEFAULT_MAX_STEPS):
        raise refuse("max_steps")
    for cap in BUDGET_FIELDS:
        if asked.budget.HasField(cap) and named.budget.HasField(cap) and _exceeds(asked.budget, named.budget, cap):
            raise refuse(f"budget.{cap}")
    instructions = "\n\n".join(filter(None, (named.instructions, asked.instructions)))
    # The named agent's own allowed set is applied beside the caller's, when the tools are bound.
    named.ClearField("allowed_tools")
    for name in _REPLACED_LISTS:
        if getattr(asked, name):
            del getattr(named, name)[:]
    named.MergeFrom(asked)
    named.name = own_name
    named.instructions = instructions
    return named


def apply_policy(agent: pb.Agent, settings: AgentSettings, policy: TenantPolicy) -> None:
    """Refuses an agent that its tenant may not use, and caps its risk ceiling and budget."""
    for name in agent.mcp_servers:
        if not permits(policy.mcp_servers, name):
            raise forbidden(f"this tenant may not use the MCP server {name!r}", "agent.mcp_servers")
    if policy.workspaces is not None and settings.workspace is not None:
        workspace = settings.workspace.resolve()
        if not any(workspace.is_relative_to(root.resolve()) for root in policy.workspaces):
            raise forbidden(f"this tenant may not use the workspace of the agent {agent.name!r}", "agent.name")
    if policy.risk_ceiling is not None:
        lower_ceiling(agent, tier_named(policy.risk_ceiling))
    tighten(agent.budget, _budget(policy.budget))


def _exceeds(budget: pb.Budget, cap: pb.Budget, name: str) -> bool:
    return Decimal(getattr(budget, name)) > Decimal(getattr(cap, name))


def _budget(settings: BudgetSettings) -> pb.Budget:
    usd = None if settings.max_cost_usd is None else f"{settings.max_cost_usd:f}"
    return pb.Budget(max_tokens=settings.max_tokens, max_cost_usd=usd, max_seconds=settings.max_seconds)
