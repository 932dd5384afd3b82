"""Makes the plans of a workflow's run and of its agent steps."""

import json
from functools import partial

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.planning.planner import Planner
from turnwire_server.planning.sub_agents import for_delegation
from turnwire_server.policy import agents, validation
from turnwire_server.policy.caller import Caller
from turnwire_server.redaction.content import Redaction
from turnwire_server.redaction.limits import TooSlow
from turnwire_server.redaction.settings import joined
from turnwire_server.schemas import digits
from turnwire_server.session.bound_tools import DELEGATE
from turnwire_server.session.record_pb2 import BoundTool, Plan
from turnwire_server.session.state import SessionState
from turnwire_server.tools.source import Delivery
from turnwire_server.util.errors import Refused, StoreUnavailable, invalid, not_found, over_limit
from turnwire_server.workflows import templates
from turnwire_server.workflows.files import Workflow, agent_of, unusable
from turnwire_server.workflows.steps import Procedure, Step

_TASK = '{"type":"object","properties":{"task":{"type":"string"}},"required":["task"]}'


def input_of(input_json: str) -> dict[str, object]:
    """Parses and checks the input that a workflow is started with."""
    if len(input_json.encode()) > templates.MAX_VALUE_BYTES:
        raise over_limit(f"input_json is over the limit of {templates.MAX_VALUE_BYTES >> 20} MiB", "input_json")
    try:
        given = digits.marked(input_json.strip() or "{}")
    except ValueError as error:
        raise invalid("input_json", f"it is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise invalid("input_json", "it must be a JSON object")
    return given


async def redact_of(planner: Planner, workflow: Workflow) -> list[str]:
    """Its log holds all that its agents are given, so it takes their `redact` too. Refuses if one is missing."""
    tenant_agents = planner.agents_of(workflow.tenant)
    redact = planner.policies.redact_for()
    for step in (step for step in workflow.steps if step.agent is not None):
        agent = agent_of(step)
        try:
            named = await tenant_agents.find(agent.name) if agent.name else agents.INLINE._replace(definition=agent)
        except StoreUnavailable:
            raise
        except Refused as refusal:
            raise Refused(
                refusal.code, refusal.reason, f"step {step.id!r} of {workflow.name!r}: {refusal}", "name"
            ) from None
        redact = joined(redact, await tenant_agents.redact_of(named))
    return redact


async def for_run(planner: Planner, caller: Caller, workflow: Workflow, given: dict[str, object]) -> Plan:
    """The plan of a workflow's run. A missing tool is refused here, so that no run stops halfway for it."""
    plan = await planner.for_tools(caller, workflow.as_agent(), named=agents.INLINE)
    tools = {tool.definition.name: tool.definition for tool in plan.tools if not tool.disallowed}
    for step in workflow.steps:
        if step.tool is None:
            continue
        if step.tool not in tools:
            needed = f"step {step.id!r} of {workflow.name!r} needs it"
            hint = "; ".join([needed, *plan.warnings, f"its tools are: {', '.join(tools)[:2000] or 'none'}"])
            raise not_found("tool", step.tool, "name", hint)
        if problem := unusable(step, tools[step.tool]):
            raise invalid("name", f"step {step.id!r} of {workflow.name!r}: {problem}")
    plan.tools.extend(_tool_for(step) for step in workflow.steps if step.agent is not None)
    plan.tools.sort(key=lambda tool: tool.definition.name)
    plan.redact[:] = await redact_of(planner, workflow)
    plan.workflow_json = workflow.for_plan()
    plan.input_json = digits.unmarked(json.dumps({**workflow.input, **given}, ensure_ascii=False))
    return plan


async def for_child(planner: Planner, delivery: Delivery) -> Plan:
    """The plan of any sub-agent: an agent step's, or else the `delegate` tool's."""
    parent = delivery.attempt
    if parent.info.kind != pb.RUN_KIND_WORKFLOW:
        return await for_delegation(planner, delivery)
    steps = Procedure.model_validate_json(parent.plan.workflow_json).steps
    step = next(step for step in steps if step.tool_name == delivery.tool.definition.name)
    start = pb.Start(agent=agent_of(step))
    tenant_agents = planner.agents_of(parent.tenant)
    named = await tenant_agents.find(start.agent.name) if start.agent.name else agents.INLINE
    # Nobody would come back to its session.
    named = named.without(builtin_tools=["schedule_turn"])
    redact = joined(parent.plan.redact, await tenant_agents.redact_of(named))
    start.input.add(text=schemas.parse(delivery.call.arguments_json)["task"])
    if redaction := Redaction(redact):
        try:
            start.input[0].text = await redaction.run(partial(redaction.text, start.input[0].text))
        except TooSlow as problem:
            raise over_limit(f"its prompt: {problem}") from None
    caller = Caller(parent.tenant, parent.info.principal)
    authored = templates.without_expressions(step.prompt)
    plan = await planner.for_agent(caller, validation.start(start), "", SessionState(), authored, redact, named=named)
    if parent.plan.agent.budget.HasField("max_cost_usd"):
        # A model with no price would spend past the workflow's limit unseen.
        agents.tighten(plan.agent.budget, parent.plan.agent.budget)
        await planner.check_models(parent.tenant, plan.agent)
    return plan


def _tool_for(step: Step) -> BoundTool:
    """The tool that an agent step is logged as a call of.

    It is read-only, since each call that its agent makes passes the gates itself, under the workflow's ceiling.
    """
    definition = pb.ToolDefinition(name=step.tool_name, input_schema_json=_TASK, tier=pb.TIER_READ_ONLY)
    return BoundTool(definition=definition, source=DELEGATE)
