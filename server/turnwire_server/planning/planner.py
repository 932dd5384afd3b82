"""Makes a run's plan: everything that it needs from config and from the outside, settled before it starts."""

import asyncio
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.context import prompt, skills
from turnwire_server.planning import inputs, linked_agents
from turnwire_server.planning.provider_tools import add_provider_tools
from turnwire_server.planning.tool_search import add_tool_search, remove_tool_search
from turnwire_server.planning.tools import ToolBinder, apply_rules
from turnwire_server.policy import agents, validation
from turnwire_server.policy.agents import NamedAgent
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.daily_quotas import DailyQuotaSpent
from turnwire_server.policy.named_agents import TenantAgents, of_stored
from turnwire_server.policy.settings import AgentSettings, Policies
from turnwire_server.policy.validation import ValidStart
from turnwire_server.redaction.settings import joined
from turnwire_server.session import result_reader
from turnwire_server.session.bound_tools import BUILTIN
from turnwire_server.session.content import copy_blocks, text_of
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.state import Run, SessionState, has_user, settings_name
from turnwire_server.skills.library import Broken, Skill, load_skills
from turnwire_server.util import long_work
from turnwire_server.util.errors import forbidden, invalid, over_limit

DEFAULT_MERGE_MS = 50
NO_USER = (
    "this session has no user key, so its memory and session_search reach no other session; "
    "give a user_key, or set single_user in the config"
)


class Planner:
    """Makes plans, from the config, the tool sources and the agent's files."""

    def __init__(self, policies: Policies, tool_binder: ToolBinder, services: Services) -> None:
        self.policies = policies
        self._tool_binder = tool_binder
        self._services = services

    async def for_agent(
        self,
        caller: Caller,
        start: ValidStart,
        user_key: str,
        state: SessionState,
        authored: str | None = None,
        redact: Sequence[str] = (),
        *,
        named: NamedAgent | None = None,
        by_model: bool = False,
    ) -> Plan:
        """The plan of an agent's run: resolves the agent, then its tools, then what the model is shown.

        `authored` is the part of the input that may name files, if the rest is only data. `redact` adds to the agent's.
        `named` is the start's agent, if that has been found. `by_model` says that a model wrote the input.
        """
        request = start.request
        named = named or await self.agents_of(caller.tenant).find(request.agent.name)
        settings = named.settings
        asked = agents.fitted(request.agent, named) if named.takes_over else request.agent
        agent = agents.resolve(asked, named, self.policies, caller.tenant)
        if caller.user_key is not None and not settings.end_users:
            raise forbidden(f"the agent {agent.name!r} is not for end users", "agent.name")
        await self.check_models(caller.tenant, agent, user_key, is_for_now=not request.HasField("later"))
        plan, library = await self._with_tools(caller, asked, agent, named, user_key)
        _keep_asked(plan, request.agent)
        if library and state.last_run is None:
            plan.warnings.extend(skills.warnings(library, [tool.definition.name for tool in plan.tools]))

        add_provider_tools(plan, settings.provider_tools, self._services.models)
        plan.redact[:] = joined(plan.redact, redact)
        plan.offers_again = True
        if plan.tools:  # A run with none may have a model that takes none.
            plan.result_reader = result_reader.free_name({t.definition.name for t in plan.tools if t.source != BUILTIN})
        plan.message_id = request.message_id
        plan.signals.update(request.signals)
        plan.merge_deltas_ms = request.merge_deltas_ms if request.HasField("merge_deltas_ms") else DEFAULT_MERGE_MS
        plan.replaces_skills = settings.route_skills_each_run
        plan.hide_inactive_tools = settings.hide_inactive_tools
        add_tool_search(plan, self._services.models, state)
        plan.review_memory = settings.review_memory and has_user(plan)  # A proposal needs three sessions.
        plan.memory_review_instructions = settings.memory_review_instructions
        plan.scan_input = settings.scan_input or self.policies.scan_input
        if "memory" in agent.builtin_tools:
            plan.memory = await self._memory(caller.tenant, user_key, state) if has_user(plan) else ""
        remembers = settings.review_memory or {"memory", "session_search"} & {*agent.builtin_tools}
        if remembers and not has_user(plan) and state.last_run is None:
            plan.warnings.append(NO_USER)
        plan.workspace = str(settings.workspace or "")
        add_context = partial(self._add_context, plan, caller.tenant, settings, library, start.input, by_model)
        await long_work.run(add_context, on_thread=bool(settings.workspace or library))
        examined = await inputs.examine(plan, self._services.models, start.input, authored)
        await long_work.run(partial(copy_blocks, examined.content, plan.input))
        plan.warnings.extend(examined.warnings)
        plan.blocked = examined.blocked
        return plan

    async def for_tools(
        self, caller: Caller, asked: pb.Agent, user_key: str = "", *, named: NamedAgent | None = None
    ) -> Plan:
        """The plan of a run that calls tools with no model."""
        validation.agent(asked)
        named = named or await self.agents_of(caller.tenant).find(asked.name)
        agent = agents.resolve(asked, named, self.policies, caller.tenant)
        plan, _ = await self._with_tools(caller, asked, agent, named, user_key)
        return plan

    async def with_tools_of(self, tenant: str, run: Run, server: str) -> Plan:
        """The run's plan with the tools and instructions of an MCP server that its user has since signed in to."""
        plan = copy(run.plan)
        del plan.warnings[:], plan.input[:]
        named = await self._named_in(tenant, plan)
        await self._tool_binder.bind_server(plan, server, Caller(tenant, ""), named, self.policies.rules_for(tenant))
        if plan.skill_folders:
            library, broken = await asyncio.to_thread(load_skills, list(plan.skill_folders))
            for tool in plan.tools:
                del tool.skills[:]
            await asyncio.to_thread(skills.lock, plan.tools, library, broken)
        if instructions := self._tool_binder.mcp_instructions(plan, tenant).get(server):
            plan.prompt.add(name="mcp", text=prompt.from_server(server, instructions, []))
        if run.info.kind == pb.RUN_KIND_AGENT:
            remove_tool_search(plan)
            add_tool_search(plan, self._services.models, SessionState(last_run=run))
        return plan

    def agents_of(self, tenant: str) -> TenantAgents:
        return TenantAgents(self._services.database, self.policies, tenant)

    async def check_stored(self, tenant: str, version: pb.AgentVersion, *, with_links: bool = True) -> None:
        """Refuses a stored agent that the tenant could not run. Its toolsets' hosts may come later."""
        agent = agents.resolve(pb.Agent(), of_stored(self.policies, tenant, version, 0), self.policies, tenant)
        self._tool_binder.check_mcp_names(agent.mcp_servers)
        if agent.model:
            await self.check_models(tenant, agent, is_for_now=False)
        tenant_agents = self.agents_of(tenant)
        for field in agents.LINKS if with_links else ():
            for name in filter(None, getattr(version.agent, field)):
                if name == version.name:
                    raise invalid(f"agent.{field}", "an agent cannot name itself")
                await tenant_agents.check_exists(name, f"agent.{field}")

    async def _named_in(self, tenant: str, plan: Plan) -> NamedAgent:
        version = f"@{plan.agent_version}" if plan.HasField("stored") else ""
        return await self.agents_of(tenant).find(plan.agent.name + version)

    async def apply_current_policy(self, tenant: str, plan: Plan) -> None:
        """Apply today's tiers and policy to an earlier run's plan: an operator may have tightened them since."""
        settings = self.policies.agents.get(settings_name(plan), AgentSettings())
        if plan.HasField("stored") or plan.agent.name in self.policies.agents:
            named = await self._named_in(tenant, plan)
            if named.definition.HasField("risk_ceiling"):
                agents.lower_ceiling(plan.agent, named.definition.risk_ceiling)
            for tool in plan.tools if plan.HasField("asked") else ():  # Format 2 does not say which were the caller's.
                tool.disallowed |= not named.gives(tool)
        agents.apply_policy(plan.agent, settings, self.policies.tenant(tenant))
        for tool in plan.tools:
            apply_rules(tool, self.policies.rules_for(tenant))
        plan.redact[:] = joined(plan.redact, self.policies.redact_for(settings_name(plan)))
        plan.provider_tools[:] = [name for name in plan.provider_tools if name in settings.provider_tools]
        await self.check_models(tenant, plan.agent, plan.user_key)

    async def check_models(self, tenant: str, agent: pb.Agent, user_key: str = "", *, is_for_now: bool = True) -> None:
        """Refuse models that cannot or may not be used, and any model once the daily quota is spent."""
        if not agent.model:
            raise invalid("agent.model", 'name a model as "provider:name", or set default_model in the config')
        policy = self.policies.tenant(tenant)
        models = self._services.models
        agent.model = models.resolve(agent.model).name
        agent.auxiliary_model = models.resolve(agent.auxiliary_model, "agent.auxiliary_model").name
        agent.fallback_models[:] = [
            models.resolve(name, "agent.fallback_models").name for name in agent.fallback_models
        ]
        try:
            if is_for_now:
                await self._services.daily_quotas.check(tenant, user_key)
        except DailyQuotaSpent as spent:
            raise over_limit(str(spent), "" if spent.is_users else "agent.budget") from None
        for name in agents.models_of(agent):
            if not agents.permits(policy.models, name):
                raise forbidden(f"this tenant may not use the model {name!r}", "agent.model")
            if not models.resolve(name).priced:
                problem = f"needs a price for {name}; give one in the server's config"
                if agent.budget.HasField("max_cost_usd"):
                    raise invalid("agent.budget.max_cost_usd", f"a limit on cost {problem}")
                if self._services.daily_quotas.apply_to(tenant, user_key):
                    raise invalid("agent.model", f"the daily quota {problem}")

    async def _with_tools(
        self, caller: Caller, asked: pb.Agent, agent: pb.Agent, named: NamedAgent, user_key: str
    ) -> tuple[Plan, Mapping[str, Skill]]:
        """A new plan that holds the agent, its tools and the locks on them; and the agent's skills."""
        plan = Plan(agent=agent, user_key=user_key, trace_context=self._services.telemetry.trace_context())
        plan.MergeFrom(Plan(agent_version=named.version, stored=named.stored))
        settings, tenant_agents = named.settings, self.agents_of(caller.tenant)
        plan.single_user = self.policies.single_user if settings.single_user is None else settings.single_user
        plan.for_end_user = bool(caller.end_user)
        plan.by_end_user = caller.user_key is not None
        plan.from_page = caller.end_user is not None
        plan.redact.extend(await tenant_agents.redact_of(named._replace(definition=agent)))
        library, broken = await _add_skills(plan, settings)
        has_skill_files = any(skill.has_files for skill in library.values())
        rules = self.policies.rules_for(caller.tenant)
        linking = await linked_agents.tools_for(plan, caller, tenant_agents)
        await self._tool_binder.bind(plan, asked, caller, named, rules, linking, has_skill_files=has_skill_files)
        if library or broken:
            plan.warnings.extend(await asyncio.to_thread(skills.lock, plan.tools, library, broken))
        return plan, library

    async def _memory(self, tenant: str, user_key: str, state: SessionState) -> str:
        """The user's memory for the prompt. A session keeps its own, for the cache, while all of it holds."""
        current = await self._services.memories.snapshot(tenant, user_key)
        if (earlier := state.last_run) is None or not earlier.plan.HasField("memory"):
            return current
        return earlier.plan.memory if set(earlier.plan.memory.splitlines()) <= set(current.splitlines()) else current

    def _add_context(
        self,
        plan: Plan,
        tenant: str,
        settings: AgentSettings,
        library: Mapping[str, Skill],
        content: Sequence[pb.Block],
        by_model: bool,
    ) -> None:
        """Routes skills by the input, and builds the prompt."""
        routable = {name: skill for name, skill in library.items() if not (by_model and skill.hidden_from_model)}
        plan.skills.extend(skills.route(routable, text_of(content, "\n"), plan.signals) if routable else ())
        blocks, problems = prompt.build_prompt(
            instructions=plan.agent.instructions,
            output_schema_json=plan.agent.output_schema_json,
            skills=library,
            mcp_instructions=self._tool_binder.mcp_instructions(plan, tenant),
            workspace=settings.workspace,
            memory=plan.memory,
        )
        plan.prompt.extend(blocks)
        plan.warnings.extend(problems)


def _keep_asked(plan: Plan, asked: pb.Agent) -> None:
    """An inline agent and a caller's tools can be large, so they are kept only if the run may plan another."""
    agent = plan.agent
    if agent.handoffs or agent.sub_agents or "schedule_turn" in agent.builtin_tools:
        plan.asked.CopyFrom(asked)
    elif asked.name:
        plan.asked.CopyFrom(asked)
        plan.asked.ClearField("deferred_tools")


async def _add_skills(plan: Plan, settings: AgentSettings) -> tuple[Mapping[str, Skill], Sequence[Broken]]:
    """Reads the agent's skills, and notes them in the plan. Returns them by name, and those that are left out."""
    if not settings.skills:
        return {}, ()
    plan.skill_folders.extend(map(str, settings.skills))
    library, broken = await asyncio.to_thread(load_skills, list(plan.skill_folders))
    plan.skill_names.extend(name for name, skill in library.items() if not skill.hidden_from_model)
    plan.warnings.extend(map(str, broken))
    return library, broken
