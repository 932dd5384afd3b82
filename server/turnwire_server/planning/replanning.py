"""Says which agent has a conversation, and plans anew for a caller who has gone: at a hand-off, or a later start."""

from copy import copy

from turnwire import v1 as pb
from turnwire_server.planning import inputs
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import agents
from turnwire_server.policy.agents import NamedAgent
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.named_agents import TenantAgents
from turnwire_server.policy.validation import ValidStart
from turnwire_server.redaction.settings import joined
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.state import Run, SessionState, agent_name
from turnwire_server.util.errors import forbidden


async def agent_for(
    tenant_agents: TenantAgents, caller: Caller, reference: str, state: SessionState
) -> tuple[NamedAgent, list[str]]:
    """The agent that a start gets, and its `redact`. If the one that was handed the session is gone, it comes back."""
    if caller.user_key is not None and "@" in reference and reference not in tenant_agents.policies.agents:
        raise forbidden("an end user's token runs only an agent's published version", "agent.name")
    name = state.handed_to.get(agent_name(reference))
    holder = await tenant_agents.if_usable(name) if name else None
    if holder is None or (caller.user_key is not None and not holder.settings.end_users):
        named = await tenant_agents.find(reference)
        return named, await tenant_agents.redact_of(named)
    policies = tenant_agents.policies
    first = await (tenant_agents.find if "@" in reference else tenant_agents.if_usable)(reference) or holder
    redact = joined(await tenant_agents.redact_of(first), await tenant_agents.redact_of(holder))
    return holder.after(first.settings.scan_input or policies.scan_input, policies), redact


async def for_hand_off(planner: Planner, tenant: str, run: Run, state: SessionState, name: str) -> Plan:
    """A plan with the other agent's instructions, model and tools, within the caller's limits and the run's budget."""
    earlier = run.plan
    named = (await planner.agents_of(tenant).find(name)).after(earlier.scan_input, planner.policies)
    asked, named = as_successor(earlier.asked, named)
    if run.traits.is_child:
        named = named.without(builtin_tools=["schedule_turn"])
    agents.tighten(asked.budget, earlier.agent.budget)
    # The user's words choose its skills, and must pass its scanner.
    said = next((each.content for each in reversed(state.history) if each.role == pb.ROLE_USER), ())
    queued = [block for each in state.inputs.values() for block in each.content]
    plan = await plan_again(planner, tenant, run, state, asked, named, [*said, *queued])
    if plan.blocked:
        raise forbidden(plan.blocked)
    del plan.input[:]
    plan.asked.CopyFrom(earlier.asked)
    plan.agent.max_steps = min(run.receipt.steps + plan.agent.max_steps, asked.max_steps or 2**31 - 2)
    plan.review_memory &= not run.traits.is_child
    plan.root_session_id = earlier.root_session_id
    return plan


async def for_later_start(planner: Planner, tenant: str, run: Run, state: SessionState) -> Plan:
    """The plan of a later start whose time has come. It goes to the agent that has the conversation by then."""
    stored, tenant_agents = run.plan, planner.agents_of(tenant)
    caller = caller_of(tenant, run)
    asked = stored.asked
    named, _ = await agent_for(tenant_agents, caller, asked.name or stored.agent.name, state)
    if follows_inline_agent(stored):
        asked, named = as_successor(asked, named)
    by_model = bool(stored.scheduling_call_id)
    authored = "" if by_model else inputs.authored_by(caller)
    plan = await plan_again(planner, tenant, run, state, asked, named, list(stored.input), authored, by_model=by_model)
    plan.asked.CopyFrom(stored.asked)  # While it is queued, a fork may take it and plan it again.
    plan.scheduling_call_id = stored.scheduling_call_id
    return plan


def follows_inline_agent(plan: Plan) -> bool:
    """Whether its start had an inline agent, which has since handed off to a named one."""
    return plan.HasField("asked") and not plan.asked.name and bool(plan.agent.name)


def as_successor(asked: pb.Agent, named: NamedAgent) -> tuple[pb.Agent, NamedAgent]:
    """An inline agent's instructions and tools are its own, and do not pass on."""
    named = named._replace(takes_over=True)
    if asked.name:
        return copy(asked), named
    limits = agents.limits_in(asked)
    if asked.output_schema_json:
        limits.output_schema_json = asked.output_schema_json  # The caller parses the answer, whoever gives it.
    return limits, named.without_callers_tools()


async def plan_again(
    planner: Planner,
    tenant: str,
    run: Run,
    state: SessionState,
    asked: pb.Agent,
    named: NamedAgent,
    content: list[pb.Block],
    authored: str | None = "",
    *,
    by_model: bool = False,
) -> Plan:
    """A plan for whoever started `run`, who is no longer there to ask."""
    earlier = run.plan
    request = pb.Start(agent=asked, signals=earlier.signals, merge_deltas_ms=earlier.merge_deltas_ms)
    request.message_id = earlier.message_id
    start = ValidStart(request, content, [], pb.Session())
    plan = await planner.for_agent(
        caller_of(tenant, run), start, earlier.user_key, state, authored, earlier.redact, named=named, by_model=by_model
    )
    plan.unattended = earlier.unattended
    plan.withholds_grants = earlier.withholds_grants
    plan.trace_context.clear()
    plan.trace_context.update(earlier.trace_context)
    return plan


def caller_of(tenant: str, run: Run) -> Caller:
    plan = run.plan
    end_user = (plan.user_key if plan.for_end_user else "") if plan.from_page else None
    user_key = plan.user_key if plan.by_end_user else None
    return Caller(tenant, run.info.principal, frozenset(), user_key, end_user=end_user)
