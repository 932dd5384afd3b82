"""Refuses a call whose tool its stored agent had when the run was planned, and has lost since."""

from contextlib import suppress
from functools import partial

import orjson

from turnwire import v1 as pb
from turnwire_server.policy.named_agents import of_stored
from turnwire_server.policy.settings import Policies
from turnwire_server.session.bound_tools import DELEGATE, HAND_OFF, above_ceiling
from turnwire_server.session.record_pb2 import BoundTool, Plan
from turnwire_server.session.transaction import AgentCheck, Denial
from turnwire_server.util.errors import Refused


def checks(policies: Policies, tenant: str, plan: Plan, tool: BoundTool, call: pb.ToolStarted) -> list[AgentCheck]:
    """A named sub-agent's calls also need a parent that may still delegate to it, and at their tier."""
    reached = orjson.loads(call.arguments_json).get("agent") if tool.source in (DELEGATE, HAND_OFF) else None
    needs = [(plan.stored, tool, reached)]
    if plan.stored_parent.name:
        delegation = BoundTool(definition=pb.ToolDefinition(name=DELEGATE, tier=tool.definition.tier), source=DELEGATE)
        needs.append((plan.stored_parent, delegation, plan.agent.name))
    return [
        AgentCheck(stored.name, stored.published_version, partial(_judge, policies, tenant, needed, other))
        for stored, needed, other in needs
        if stored.name
    ]


def _judge(
    policies: Policies, tenant: str, tool: BoundTool, reached: object, published: pb.AgentVersion | None
) -> Denial | None:
    """`reached` is the other agent that the call names, if any."""
    if published is None:
        return Denial("agent", "the agent has been archived")
    with suppress(Refused):
        named = of_stored(policies, tenant, published, published.version)
        agent = named.definition
        is_linked = reached is None or reached in (agent.handoffs if tool.source == HAND_OFF else agent.sub_agents)
        if named.gives(tool) and is_linked and not above_ceiling(agent, tool.definition):
            return None
    return Denial("agent", f"{published.name}@{published.version}, which is now published, does not allow this")
