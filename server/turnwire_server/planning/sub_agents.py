"""Makes the plan of the sub-agent that the `delegate` tool starts."""

from turnwire_server import schemas
from turnwire_server.session.bound_tools import DELEGATE
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.tools.source import Delivery

CHILD_STEPS = 50


async def copy_of_parent(delivery: Delivery) -> Plan:
    """The plan for the `delegate` tool's child: its parent's agent, on a new task, with no children of its own."""
    parent = delivery.attempt.plan
    plan = Plan()
    plan.CopyFrom(parent)
    del plan.tools[:], plan.prompt[:], plan.input[:], plan.warnings[:]
    plan.tools.extend(tool for tool in parent.tools if tool.source != DELEGATE)
    plan.prompt.extend(block for block in parent.prompt if block.name != "output")
    plan.message_id = ""
    plan.input.add(text=schemas.parse(delivery.call.arguments_json)["task"])
    plan.skills[:] = delivery.attempt.state.skills
    plan.review_memory = False
    plan.agent.max_steps = min(CHILD_STEPS, parent.agent.max_steps)
    plan.agent.ClearField("output_schema_json")
    return plan
