"""A run's tools: where each runs, what identifies it, how its tier ranks, and whether the run is offered it."""

from collections.abc import Collection, Container, Iterable, Mapping

from turnwire import v1 as pb
from turnwire_server.session import result_reader
from turnwire_server.session.record_pb2 import BoundTool, Plan

HOST = "host"
MCP = "mcp"
BUILTIN = "builtin"
DELEGATE = "delegate"
HAND_OFF = "hand_off"
DEFERRED = "deferred"
"""A tool with no host: its calls wait until someone supplies their results."""
CALL_TOOL = "call_tool"
FIND_TOOLS = "find_tools"
"""The origin of the built-in that searches a run's tools. Its name too, unless another tool has that."""
BY_RISK = (pb.TIER_READ_ONLY, pb.TIER_UNSPECIFIED, pb.TIER_CONFIRM_ONCE, pb.TIER_ALWAYS_CONFIRM, pb.TIER_MANUAL_ONLY)
_READERS = {name: BoundTool(definition=result_reader.definition(name), source=BUILTIN) for name in result_reader.NAMES}


def callable_tools(plan: Plan) -> dict[str, BoundTool]:
    """A plan's tools by name. The reader of results is in no allowed set: it shows only what the model was given."""
    tools = {tool.definition.name: tool for tool in plan.tools}
    if name := plan.result_reader:
        tools[name] = _READERS[name]
    return tools


def tool_id(tool: BoundTool) -> str:
    """A tool's identity, which is the same in every run of a tenant, whatever it is called there.

    An MCP tool is renamed when its name is shared. A toolset does not count, since a private one's name is random.
    """
    server = tool.origin if tool.source == MCP else ""
    return "\t".join([tool.source, server, own_name(tool)])


def own_name(tool: BoundTool) -> str:
    return tool.origin_name or tool.definition.name


def names_of(identity: str) -> list[str]:
    """What a run may call the tool with this `tool_id`."""
    _, server, name = identity.split("\t", 2)
    return [name, f"{server}_{name}"] if server else [name]


def is_write(tool: BoundTool) -> bool:
    """Whether its calls are effects."""
    definition = tool.definition
    if tool.from_end_user:
        return False
    if definition.once_per or tool.has_rules_key:
        return True
    if definition.tier == pb.TIER_READ_ONLY or definition.repeatable or tool.only_reads:
        return False
    if tool.source == MCP:
        # With no call id to go by, idempotent can only mean that a repeat is harmless.
        return tool.gets_call_id or not definition.idempotent
    return tool.source == HOST or (tool.source == DEFERRED and tool.origin != BUILTIN)


def risk(tier: pb.Tier.ValueType) -> int:
    return BY_RISK.index(tier)


def above_ceiling(agent: pb.Agent, tool: pb.ToolDefinition) -> bool:
    return agent.HasField("risk_ceiling") and risk(tool.tier) > risk(agent.risk_ceiling)


def delegating_names(tools: Mapping[str, BoundTool]) -> set[str]:
    """The names of the tools whose calls are sub-agents."""
    return {name for name, tool in tools.items() if tool.source == DELEGATE}


def needs_model(tool: BoundTool) -> bool:
    """Whether it acts on the conversation itself. Only an agent that has one can call it."""
    return tool.source in (DELEGATE, HAND_OFF) or (tool.source == BUILTIN and tool.definition.name == "schedule_turn")


def is_built_in(tool: BoundTool) -> bool:
    source = tool.source
    return source in (BUILTIN, DELEGATE, HAND_OFF) or (source == DEFERRED and tool.origin == BUILTIN)


def wrapper_name(plan: Plan, tools: Container[str]) -> str:
    """What `call_tool` is called in this run. Even with no search, it may be in history that came from elsewhere."""
    return plan.tool_search.wrapper.name or ("" if CALL_TOOL in tools else CALL_TOOL)


def comes_unasked(tool: BoundTool) -> bool:
    """Whether a run may get it though no agent names it."""
    return is_finder(tool) or tool.is_sign_in or (tool.source == BUILTIN and tool.definition.name in _READERS)


def is_finder(tool: BoundTool) -> bool:
    return tool.origin == FIND_TOOLS and tool.source == BUILTIN


def is_idempotent(tool: pb.ToolDefinition) -> bool:
    return tool.idempotent or tool.tier == pb.TIER_READ_ONLY


def is_abortable(tool: pb.ToolDefinition) -> bool:
    return tool.abortable if tool.HasField("abortable") else tool.tier < pb.TIER_ALWAYS_CONFIRM


def is_locked(tool: BoundTool, active_skills: Collection[str]) -> bool:
    return bool(tool.skills) and not any(name in active_skills for name in tool.skills)


def hidden_tools(plan: Plan, active_skills: Collection[str]) -> list[str]:
    """The tools that the model is not told of until a skill of theirs is active."""
    if not plan.hide_inactive_tools:
        return []
    return [tool.definition.name for tool in plan.tools if is_locked(tool, active_skills)]


def usable_names(plan: Plan, active_skills: Collection[str]) -> list[str]:
    """The tools that the run is offered and no skill locks, sorted."""
    return sorted(tool.definition.name for tool in offered_tools(plan) if not is_locked(tool, active_skills))


def offered(plan: Plan) -> list[pb.ToolDefinition]:
    return [tool.definition for tool in offered_tools(plan)]


def offered_tools(plan: Plan, among: Iterable[BoundTool] | None = None) -> list[BoundTool]:
    agent = plan.agent
    allowed = [tool for tool in (plan.tools if among is None else among) if not tool.disallowed]
    if not agent.HasField("risk_ceiling"):
        return allowed
    return [tool for tool in allowed if not above_ceiling(agent, tool.definition)]


def listed(plan: Plan, tools: Mapping[str, BoundTool], also: Iterable[str] = ()) -> list[pb.ToolDefinition]:
    """The offered tools. With tool search, only those that the model need not search for, and those in `also`."""
    if not plan.HasField("tool_search"):
        return offered(plan)
    named = (tools.get(name) for name in sorted({*plan.tool_search.listed_names, *also}))
    return [tool.definition for tool in offered_tools(plan, filter(None, named))]
