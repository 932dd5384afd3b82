"""The names of the tools that a tenant's runs can have, as far as the server knows without starting one."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

from turnwire_server.policy import agents
from turnwire_server.policy.named_agents import TenantAgents
from turnwire_server.policy.settings import BuiltinName, Policies
from turnwire_server.session.bound_tools import HAND_OFF
from turnwire_server.store import toolsets
from turnwire_server.store.databases.base import Database
from turnwire_server.tools.hosts.directory import Directory
from turnwire_server.tools.mcp.source import McpSource
from turnwire_server.util.fairness import Customer
from turnwire_server.workflows.files import Workflow, agent_of

MCP_WAIT_SECONDS = 5


@dataclass(frozen=True)
class KnownTools:
    """Gathers names from the config, the workflows, the hosts and the MCP servers."""

    database: Database
    hosts: Directory
    mcp: McpSource
    workflows: Collection[Workflow]

    async def names(self, policies: Policies, tenant: str) -> tuple[set[str], list[str]]:
        """The names, and the MCP servers whose tools could not be listed."""
        names = {*await _of_agents(TenantAgents(self.database, policies, tenant)), *self._of_workflows(tenant)}
        names.update((await toolsets.tool_names(self.database, tenant)).get(tenant, ()))
        shared = await self.hosts.sharing.shared_with(self.database, tenant)
        # In a deploy, a host may still serve a version that is no longer the stored one.
        served = (each for host in self.hosts for each in self.hosts.toolsets_for(host, tenant).values())
        names.update(tool.name for each in (*shared.values(), *served) for tool in each.toolset.tools)

        permitted = policies.tenant(tenant).mcp_servers
        servers = [each.name for each in self.mcp.describe() if agents.permits(permitted, each.name)]
        with suppress(TimeoutError):
            await asyncio.wait_for(self.mcp.tools(Customer(tenant), servers), MCP_WAIT_SECONDS)
        connected = [each.name for each in self.mcp.describe() if each.connected and each.name in servers]
        from_mcp, _ = await self.mcp.tools(Customer(tenant), connected)
        counts = Counter([*names, *(tool.origin_name for tool in from_mcp)])
        renamed = {f"{tool.origin}_{tool.origin_name}" for tool in from_mcp if counts[tool.origin_name] > 1}
        return counts.keys() | renamed, [name for name in servers if name not in connected]

    def _of_workflows(self, tenant: str) -> Iterator[str]:
        for workflow in (each for each in self.workflows if each.tenant == tenant):
            yield from workflow.builtin_tools
            for step in workflow.steps:
                if step.tool is not None:
                    yield step.tool
                elif step.agent is not None:
                    agent = agent_of(step)
                    yield from (step.tool_name, *agent.builtin_tools, *(tool.name for tool in agent.deferred_tools))


async def _of_agents(tenant_agents: TenantAgents) -> set[str]:
    may_define = tenant_agents.policies.tenant(tenant_agents.tenant).inline_agents
    names: set[str] = {*get_args(BuiltinName), HAND_OFF} if may_define else set()
    async for named in tenant_agents.published():
        agent = named.definition
        names.update(agent.builtin_tools, named.settings.provider_tools, (tool.name for tool in agent.deferred_tools))
        names.update(named.implied_tools())
    return names
