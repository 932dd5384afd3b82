"""The agent that runs: a named definition, the overrides that narrow it, and its tenant's policy."""

import json
import re
from collections.abc import Iterable
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Final, get_args

from turnwire import v1 as pb
from turnwire_server.admission import validation
from turnwire_server.admission.settings import AgentSettings, BudgetSettings, BuiltinName, Policies, TenantPolicy
from turnwire_server.errors import forbidden, invalid, not_found, over_limit
from turnwire_server.session.tiers import risk
from turnwire_server.tools import schemas
from turnwire_server.tools.definitions import MAX_TOOLS
from turnwire_server.tools.settings import tier_named

DEFAULT_MAX_STEPS = 90
MAX_INSTRUCTIONS_BYTES = 1 << 20
_INLINE = AgentSettings()
_BUDGETS: Final = ("max_tokens", "max_cost_usd", "max_seconds")
_LISTS = ("fallback_models", "builtin_tools", "mcp_servers", "toolsets", "allowed_tools")
_DOLLARS = re.compile(r"[0-9]{1,12}(\.[0-9]{1,20})?")


def define(asked: pb.Agent, policies: Policies, tenant: str) -> tuple[pb.Agent, AgentSettings]:
    """The agent with every default filled in, and the config behind it."""
    policy = policies.tenant(tenant)
    check(asked)
    if not asked.name:
        if not policy.inline_agents:
            raise forbidden("this tenant may run only the agents in the server's config", "agent.name")
        settings = _INLINE
        agent = pb.Agent()
        agent.CopyFrom(asked)
    elif asked.name in policies.agents and permits(policy.agents, asked.name):
        settings = policies.agents[asked.name]
        agent = _narrowed(from_settings(settings), asked, settings)
    else:
        names = ", ".join(name for name in sorted(policies.agents) if permits(policy.agents, name))
        raise not_found("agent", asked.name, "agent.name", f"the agents are: {names or 'none'}")
    agent.model = agent.model or policies.default_model or ""
    agent.auxiliary_model = agent.auxiliary_model or agent.model
    agent.max_steps = agent.max_steps or DEFAULT_MAX_STEPS
    agent.trace_intent = agent.trace_intent or not agent.HasField("trace_intent")
    apply_policy(agent, settings, policy)
    return agent, settings


def permits(patterns: Iterable[str] | None, name: str) -> bool:
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)


def models_of(agent: pb.Agent) -> list[str]:
    return list(dict.fromkeys([agent.model, *agent.fallback_models, agent.auxiliary_model]))


def from_settings(settings: AgentSettings) -> pb.Agent:
    shared = set(pb.Agent.DESCRIPTOR.fields_by_name) - {"budget", "risk_ceiling", "interrupt_mode"}
    agent = pb.Agent(**settings.model_dump(include=shared), budget=_budget(settings.budget))
    agent.interrupt_mode = pb.InterruptMode.Value(f"INTERRUPT_MODE_{settings.interrupt_mode.upper()}")
    if settings.risk_ceiling is not None:
        agent.risk_ceiling = tier_named(settings.risk_ceiling)
    if settings.output_schema is not None:
        agent.output_schema_json = json.dumps(settings.output_schema, default=str)
    return agent


def tighten(budget: pb.Budget, cap: pb.Budget) -> None:
    for name in _BUDGETS:
        if cap.HasField(name) and (not budget.HasField(name) or _exceeds(budget, cap, name)):
            setattr(budget, name, getattr(cap, name))


def lower_ceiling(agent: pb.Agent, ceiling: pb.Tier.ValueType) -> None:
    agent.risk_ceiling = min(ceiling, agent.risk_ceiling, key=risk) if agent.HasField("risk_ceiling") else ceiling


def check(agent: pb.Agent) -> None:
    for name in _LISTS:
        if len(getattr(agent, name)) > MAX_TOOLS:
            raise over_limit(f"agent.{name} has over {MAX_TOOLS} entries", f"agent.{name}")
        for entry in getattr(agent, name):
            validation.label(entry, f"agent.{name}", 400)
    for name in ("model", "auxiliary_model"):
        validation.label(getattr(agent, name), f"agent.{name}", 400)
    validation.label(agent.instructions, "agent.instructions", MAX_INSTRUCTIONS_BYTES)
    validation.label(agent.reasoning_effort, "agent.reasoning_effort")
    for name in agent.builtin_tools:
        if name not in get_args(BuiltinName):
            hint = f"they are {', '.join(get_args(BuiltinName))}"
            raise not_found("builtin tool", name, "agent.builtin_tools", hint)
    validation.known(pb.Tier, agent.risk_ceiling, "agent.risk_ceiling")
    validation.known(pb.InterruptMode, agent.interrupt_mode, "agent.interrupt_mode")
    if agent.budget.HasField("max_cost_usd") and not _DOLLARS.fullmatch(agent.budget.max_cost_usd):
        raise invalid("agent.budget.max_cost_usd", 'give a decimal such as "0.25"')
    for holder, prefix, names in ((agent, "", ("max_steps", "max_output_tokens")), (agent.budget, "budget.", _BUDGETS)):
        for field, value in holder.ListFields():
            if field.name in names and not 0 < float(value) < 1e18:
                raise invalid(f"agent.{prefix}{field.name}", "it must be a positive number")
    if not 0 <= agent.temperature <= 2:
        raise invalid("agent.temperature", "it must be from 0 to 2")
    try:
        schemas.compiled(agent.output_schema_json)
    except ValueError as error:
        raise invalid("agent.output_schema_json", f"the schema is not valid: {error}") from None


def _narrowed(named: pb.Agent, asked: pb.Agent, settings: AgentSettings) -> pb.Agent:
    def refuse(field: str) -> Exception:
        return forbidden(f"agent.{field}: an override can only narrow the agent {asked.name!r}", f"agent.{field}")

    for name in ("builtin_tools", "mcp_servers"):
        if not set(getattr(asked, name)).issubset(getattr(named, name)):
            raise refuse(name)
    if not settings.caller_tools and not set(asked.toolsets).issubset(named.toolsets):
        raise forbidden(f"the agent {asked.name!r} takes no tools from its callers", "agent.toolsets")
    both_have_ceilings = asked.HasField("risk_ceiling") and named.HasField("risk_ceiling")
    if both_have_ceilings and risk(asked.risk_ceiling) > risk(named.risk_ceiling):
        raise refuse("risk_ceiling")
    if asked.max_steps > (named.max_steps or DEFAULT_MAX_STEPS):
        raise refuse("max_steps")
    for cap in _BUDGETS:
        if asked.budget.HasField(cap) and named.budget.HasField(cap) and _exceeds(asked.budget, named.budget, cap):
            raise refuse(f"budget.{cap}")
    instructions = "\n\n".join(filter(None, (named.instructions, asked.instructions)))
    # The named agent's own allowed set is applied beside the caller's, when the tools are bound.
    named.ClearField("allowed_tools")
    for name in ("fallback_models", "builtin_tools", "mcp_servers"):
        if getattr(asked, name):
            del getattr(named, name)[:]
    named.MergeFrom(asked)
    named.instructions = instructions
    return named


def apply_policy(agent: pb.Agent, settings: AgentSettings, policy: TenantPolicy) -> None:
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
