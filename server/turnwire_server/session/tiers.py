"""How tiers rank, and which of its tools a run is offered."""

from collections.abc import Collection

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import BoundTool, Plan

BY_RISK = (pb.TIER_READ_ONLY, pb.TIER_UNSPECIFIED, pb.TIER_CONFIRM_ONCE, pb.TIER_ALWAYS_CONFIRM, pb.TIER_MANUAL_ONLY)


def risk(tier: pb.Tier.ValueType) -> int:
    return BY_RISK.index(tier)


def above_ceiling(agent: pb.Agent, tool: pb.ToolDefinition) -> bool:
    return agent.HasField("risk_ceiling") and risk(tool.tier) > risk(agent.risk_ceiling)


def is_abortable(tool: pb.ToolDefinition) -> bool:
    return tool.abortable if tool.HasField("abortable") else tool.tier < pb.TIER_ALWAYS_CONFIRM


def is_locked(tool: BoundTool, active_skills: Collection[str]) -> bool:
    return bool(tool.skills) and not any(name in active_skills for name in tool.skills)


def offered(plan: Plan) -> list[pb.ToolDefinition]:
    return [
        each.definition for each in plan.tools if not (each.disallowed or above_ceiling(plan.agent, each.definition))
    ]
