"""The tools by which a model reaches other agents: `hand_off` and `delegate`."""

from collections.abc import Mapping

import orjson

from turnwire import v1 as pb
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.named_agents import TenantAgents
from turnwire_server.session.bound_tools import DELEGATE, HAND_OFF
from turnwire_server.session.record_pb2 import BoundTool, Plan
from turnwire_server.tools.builtins.definition import define
from turnwire_server.util.errors import Refused, StoreUnavailable, forbidden

MAX_LINE_LENGTH = 300
MAX_NOTE_LENGTH = 4000

_TASK = {"type": "string", "pattern": "\\S", "description": "All that the sub-agent needs to know."}
_COPY = "has your other tools and none of this conversation"


async def tools_for(plan: Plan, caller: Caller, tenant_agents: TenantAgents) -> list[BoundTool]:
    """An agent that cannot be used is left out with a warning, unless the start itself defined the list."""

    async def described(field: str) -> dict[str, str]:
        lines = {}
        for name in getattr(plan.agent, field):
            try:
                named = await tenant_agents.find(name)
                if caller.user_key is not None and not named.settings.end_users:
                    raise forbidden(f"the agent {name!r} is not for end users")
                lines[name] = named.definition.description.strip().partition("\n")[0].strip()[:MAX_LINE_LENGTH]
            except StoreUnavailable:
                raise
            except Refused as refusal:
                if not plan.agent.name:
                    raise refusal.about(f"agent.{field}") from None
                plan.warnings.append(f"{field}: {name!r} is left out, since {refusal}")
        return lines

    tools = []
    may_copy = DELEGATE in plan.agent.builtin_tools
    if (sub_agents := await described("sub_agents")) or may_copy:
        tools.append(BoundTool(definition=_delegate(sub_agents, may_copy), source=DELEGATE))
    if handoffs := await described("handoffs"):
        tools.append(BoundTool(definition=_hand_off(handoffs), source=HAND_OFF))
    return tools


def _delegate(sub_agents: Mapping[str, str], may_copy: bool) -> pb.ToolDefinition:
    properties: dict[str, object] = {"task": _TASK}
    has = _COPY
    if sub_agents:
        properties["agent"] = {"type": "string", "enum": list(sub_agents)}
        has = "has its own tools and none of this conversation"
    text = f"Give a self-contained task to a sub-agent that {has}. It returns the sub-agent's answer."
    if sub_agents:
        text += _choices(sub_agents) + (f"\nWith no agent named, the sub-agent {_COPY}." if may_copy else "")
    schema = {"type": "object", "properties": properties, "required": ["task"] if may_copy else ["task", "agent"]}
    return pb.ToolDefinition(
        name=DELEGATE, description=text, input_schema_json=orjson.dumps(schema).decode(), idempotent=True
    )


def _hand_off(handoffs: Mapping[str, str]) -> pb.ToolDefinition:
    return define(
        HAND_OFF,
        f"Give this conversation to another agent, which answers the user from now on.{_choices(handoffs)}",
        {
            "agent": {"type": "string", "enum": list(handoffs)},
            "note": {"type": "string", "maxLength": MAX_NOTE_LENGTH, "description": "What that agent should know."},
        },
        ["agent"],
        intent="Hand off to {agent}",
        exclusive=True,
    )


def _choices(lines: Mapping[str, str]) -> str:
    return " The agents:" + "".join(f"\n- {name}: {line}" if line else f"\n- {name}" for name, line in lines.items())
