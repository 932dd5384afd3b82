"""Plans a rehearsal's agents for the real run's caller, who is no longer there."""

from collections.abc import Mapping, Sequence
from copy import copy

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.planning.planner import Planner
from turnwire_server.planning.replanning import as_successor, follows_inline_agent, plan_again
from turnwire_server.planning.tools import ToolBinder
from turnwire_server.policy.agents import NamedAgent
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.named_agents import TenantAgents
from turnwire_server.redaction.content import Redaction
from turnwire_server.rehearsal.recording import Recording
from turnwire_server.rehearsal.replay import redacted
from turnwire_server.rehearsal.spending import Meter
from turnwire_server.session.bound_tools import BUILTIN, DEFERRED, HOST, MCP, own_name
from turnwire_server.session.record_pb2 import BoundTool, Plan
from turnwire_server.session.state import SessionState, agent_name
from turnwire_server.skills.library import Skill
from turnwire_server.store.note_pb2 import Registration, Seek
from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.mcp.source import McpSource
from turnwire_server.util.fairness import Customer


class NoHosts(Hosts):
    """Knows toolsets' definitions, and reaches no host. A hook call gets an answer that changes nothing."""

    def __init__(self, hosts: Hosts, real: Recording) -> None:
        self.directory = hosts.directory  # The binder asks it who hosts a toolset.
        self._registered = hosts.version_for_new_runs
        self._real = real.as_started

    async def version_for_new_runs(self, tenant: str, toolset: str) -> Registration | None:
        """The caller's own toolsets are as the real run had them."""
        if not (own := [tool for tool in _callers_own(self._real.plan, HOST) if tool.origin == toolset]):
            return await self._registered(tenant, toolset)
        recorded = pb.Toolset(name=toolset, private=bool(own[0].owner), tools=map(_as_declared, own))
        return Registration(toolset=recorded, principal=self._real.info.principal)

    async def is_there(self, tenant: str, seek: Seek) -> bool:
        return False

    async def ask(self, tenant: str, about: BoundTool, hook_call: pb.HookCall) -> pb.HookReply:
        return pb.HookReply()


class NoAccounts(McpSource):
    """Uses no user's credential: a `per_user` server has the tools that the real run came to have."""

    def __init__(self, mcp: McpSource, real: Recording) -> None:
        self.servers = mcp.servers
        self._mcp = mcp
        had = (*real.as_started.plan.tools, *real.run.plan.tools, *(call.tool for call in real.calls.values()))
        self._had = {(tool.origin, own_name(tool)): tool for tool in had if tool.source == MCP}

    async def tools(self, customer: Customer, names: Sequence[str]) -> tuple[list[BoundTool], list[str]]:
        per_user = [name for name in names if self.is_per_user(name)]
        tools, warnings = await self._mcp.tools(customer, [name for name in names if name not in per_user])
        return tools + [_as_listed(tool) for tool in self._had.values() if tool.origin in per_user], warnings

    def instructions(self, customer: Customer, name: str) -> str:
        return self._mcp.instructions(Customer(customer.tenant), name)


class RehearsalPlanner(Planner):
    """Plans as if the candidate were published, wherever in a run its name comes up."""

    def __init__(
        self, services: Services, binder: ToolBinder, candidate: NamedAgent, real: Recording, meter: Meter
    ) -> None:
        super().__init__(services.policies(), binder, services)
        self._candidate = candidate
        self._real = real
        self._meter = meter

    def agents_of(self, tenant: str) -> TenantAgents:
        found = {self._candidate.definition.name: self._candidate}
        return TenantAgents(self._services.database, self.policies, tenant, found)

    async def for_start(self, tenant: str) -> Plan:
        run, name, tenant_agents = self._real.as_started, self._real.as_started.info.name, self.agents_of(tenant)
        asked, named = copy(run.plan.asked), await tenant_agents.find(name)
        if follows_inline_agent(run.plan):
            asked, named = as_successor(asked, named)
        else:
            asked.name = asked.name or name
            named = named._replace(takes_over=agent_name(asked.name) != name)
        asked.allowed_tools[:] = run.plan.agent.allowed_tools  # A plan of format 2 has them only there.
        own_toolsets = {tool.origin for tool in _callers_own(run.plan, HOST)}
        asked.toolsets.extend(sorted(own_toolsets.difference(asked.toolsets)))
        if not asked.deferred_tools:
            asked.deferred_tools.extend(map(_as_declared, _callers_own(run.plan, DEFERRED)))
        content = await redacted(Redaction(await tenant_agents.redact_of(named)), self._real.input)
        by_model = bool(run.plan.scheduling_call_id)
        plan = await plan_again(self, tenant, run, self._real.before, asked, named, content, by_model=by_model)
        plan.scheduling_call_id = run.plan.scheduling_call_id
        return plan

    async def check_models(self, tenant: str, agent: pb.Agent, user_key: str = "", *, is_for_now: bool = True) -> None:
        await super().check_models(tenant, agent, is_for_now=False)  # The meter asks the quota before each request.
        self._meter.check_prices(agent)

    async def _with_tools(
        self, caller: Caller, asked: pb.Agent, agent: pb.Agent, named: NamedAgent, user_key: str
    ) -> tuple[Plan, Mapping[str, Skill]]:
        """A candidate's calls are not held to the version that is published."""
        return await super()._with_tools(caller, asked, agent, named._replace(stored=None), user_key)

    async def _memory(self, tenant: str, user_key: str, state: SessionState) -> str:
        """Today's may hold what the real run saved."""
        return self._real.as_started.plan.memory or self._real.run.plan.memory


def _callers_own(plan: Plan, source: str) -> list[BoundTool]:
    brought = (tool for tool in plan.tools if tool.is_callers_own or tool.brought_by_request)
    return [tool for tool in brought if tool.source == source and tool.origin != BUILTIN]


def _as_declared(tool: BoundTool) -> pb.ToolDefinition:
    definition = copy(tool.definition)
    definition.tier = pb.TIER_READ_ONLY if tool.only_reads else definition.tier
    return definition


def _as_listed(tool: BoundTool) -> BoundTool:
    kept = ("source", "origin", "origin_name", "gets_call_id", "is_sign_in", "per_user")
    listed = BoundTool(definition=_as_declared(tool), **{name: getattr(tool, name) for name in kept})
    listed.definition.name = own_name(tool)
    return listed
