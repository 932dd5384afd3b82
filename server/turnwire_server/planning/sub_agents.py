"""Makes the plan of the sub-agent that the `delegate` tool starts."""

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.planning.planner import Planner
from turnwire_server.planning.replanning import plan_again
from turnwire_server.policy import agents
from turnwire_server.session.bound_tools import needs_model
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.state import SessionState
from turnwire_server.tools.source import Delivery

CHILD_STEPS = 50


async def for_delegation(planner: Planner, delivery: Delivery) -> Plan:
    """The plan for the `delegate` tool's child, which has no children, hand-offs or later turns of its own."""
    arguments = schemas.parse(delivery.call.arguments_json)
    parent = delivery.attempt
    task = pb.Block(text=arguments["task"])
    if arguments.get("agent") not in list(parent.plan.agent.sub_agents):
        return _copy_of_parent(delivery, task)
    named = await planner.agents_of(parent.tenant).find(arguments["agent"])
    own = named.definition
    named = named.without(builtin_tools=["delegate", "schedule_turn"], handoffs=own.handoffs, sub_agents=own.sub_agents)
    named = named.without_callers_tools()._replace(takes_over=True)
    asked = agents.limits_in(parent.plan.asked)
    agents.tighten(asked.budget, parent.plan.agent.budget)  # So that a model with no price is refused.
    plan = await plan_again(planner, parent.tenant, parent.run, SessionState(), asked, named, [task], by_model=True)
    plan.ClearField("asked")
    plan.message_id = ""
    plan.review_memory = False
    if parent.plan.HasField("stored"):
        plan.stored_parent.CopyFrom(parent.plan.stored)
    return plan


def _copy_of_parent(delivery: Delivery, task: pb.Block) -> Plan:
    parent = delivery.attempt.plan
    plan = Plan()
    plan.CopyFrom(parent)
    del plan.tools[:], plan.prompt[:], plan.input[:], plan.warnings[:]
    plan.tools.extend(tool for tool in parent.tools if not needs_model(tool))
    plan.prompt.extend(block for block in parent.prompt if block.name != "output")
    plan.message_id = plan.scheduling_call_id = ""
    plan.ClearField("asked")
    plan.input.append(task)
    plan.skills[:] = delivery.attempt.state.skills
    plan.review_memory = False
    plan.agent.max_steps = min(CHILD_STEPS, parent.agent.max_steps)
    plan.agent.ClearField("output_schema_json")
    return plan
