"""Finds a tenant's agents by name, in the config or in the store."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field

from turnwire import v1 as pb
from turnwire_server.policy import agents
from turnwire_server.policy.agents import INLINE, LINKS, NamedAgent
from turnwire_server.policy.settings import Policies
from turnwire_server.redaction.settings import joined
from turnwire_server.session.record_pb2 import StoredAgent
from turnwire_server.session.state import agent_name
from turnwire_server.store import stored_agents
from turnwire_server.store.databases.base import Database
from turnwire_server.util.errors import Refused, StoreUnavailable, conflict, forbidden, not_found

STORED_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_VERSION = re.compile(r"[1-9][0-9]{0,9}")
_MAX_HINTED = 20


def of_config(policies: Policies, tenant: str, name: str) -> NamedAgent | None:
    """None also if the tenant may not run it."""
    if name not in policies.agents or not agents.permits(policies.tenant(tenant).agents, name):
        return None
    settings = policies.agents[name]
    definition = agents.from_settings(settings)
    definition.name = name
    return NamedAgent(definition, settings, settings.version, (settings.allowed_tools,))


def of_stored(policies: Policies, tenant: str, version: pb.AgentVersion, published: int) -> NamedAgent:
    """Refuses one that could do more than its tenant's callers could without it."""
    own = version.agent
    may_define = policies.tenant(tenant).inline_agents
    if not version.extends:
        if not may_define:
            raise forbidden("this tenant's stored agents must extend an agent in the server's config", "extends")
        base, definition = INLINE, copy(own)
    elif found := of_config(policies, tenant, version.extends):
        base, overrides = found, copy(own)
        if not may_define and not set(own.toolsets).issubset(["", *base.definition.toolsets]):
            raise forbidden(f"this tenant may not add toolsets to the agent {version.extends!r}", "agent.toolsets")
        if version.end_users and not base.settings.end_users:
            raise forbidden(f"the agent {version.extends!r} is not for end users", "end_users")
        # Whatever it names, the tenant could run anyway.
        for name in (name for name in LINKS if getattr(own, name)):
            getattr(base.definition, name)[:] = getattr(own, name)
        definition = agents.narrowed(base, overrides)
    else:
        raise not_found("agent", version.extends, "extends", "name one of the server's config that the tenant may run")
    definition.name = version.name
    agents.drop_blanks(definition)
    settings = base.settings.model_copy(update={"end_users": version.end_users})
    stored = StoredAgent(name=version.name, extends=version.extends, published_version=published)
    return NamedAgent(definition, settings, version.version, (*base.allowed_sets, own.allowed_tools), own, stored)


@dataclass
class TenantAgents:
    """One tenant's agents, for one request. It reads each from the store once."""

    database: Database
    policies: Policies
    tenant: str
    _found: dict[str, NamedAgent] = field(default_factory=dict)

    async def find(self, reference: str) -> NamedAgent:
        """By a name, which may end with `@` and a version. No name gives `INLINE`."""
        if not reference:
            if not self.policies.tenant(self.tenant).inline_agents:
                raise forbidden("this tenant may run only the agents in the server's config", "agent.name")
            return INLINE
        if reference not in self._found:
            self._found[reference] = of_config(self.policies, self.tenant, reference) or await self._look_up(reference)
        return self._found[reference]

    async def if_usable(self, reference: str) -> NamedAgent | None:
        try:
            return await self.find(reference)
        except StoreUnavailable:
            raise
        except Refused:
            return None

    async def check_exists(self, name: str, field: str) -> None:
        """For an agent that another names. It may have only drafts so far."""
        found = await stored_agents.find(self.database.query, self.tenant, name)
        try:
            await self.find(f"{name}@{found[0].version}" if found and name not in self.policies.agents else name)
        except StoreUnavailable:
            raise
        except Refused as refusal:
            raise refusal.about(field) from None

    async def redact_of(self, named: NamedAgent) -> list[str]:
        """A log holds all that its run's agents are given, so it takes the `redact` of each that this one can reach."""
        has_any = any(each.redact for each in self.policies.agents.values())
        reached = [named, *await self.reached_by(named.definition)] if has_any else [named]
        return joined(self.policies.redact, *(each.settings.redact for each in reached))

    async def reached_by(self, first: pb.Agent) -> list[NamedAgent]:
        """The agents that this one can hand off or delegate to, and those that they can."""
        reached: dict[str, NamedAgent] = {}
        unvisited = [first]
        while unvisited:
            definition = unvisited.pop()
            for name in (*definition.handoffs, *definition.sub_agents):
                if name and name not in reached and (found := await self.if_usable(name)):
                    reached[name] = found
                    unvisited.append(found.definition)
        return list(reached.values())

    async def page(self, token: str) -> pb.ListAgentsResponse:
        """The token is the last stored agent's name."""
        in_config = (of_config(self.policies, self.tenant, name) for name in sorted(self.policies.agents))
        listed = [self._summary(each.definition, each.version) for each in in_config if each and not token]
        versions, has_more = await stored_agents.list_current(self.database, self.tenant, token)
        for version in (each for each in versions if each.name not in self.policies.agents):
            definition = self._as_defined(version).definition
            listed.append(self._summary(definition, version.version if version.published else 0, stored=True))
        return pb.ListAgentsResponse(agents=listed, next_page_token=versions[-1].name if has_more else "")

    async def published(self) -> AsyncIterator[NamedAgent]:
        """Every agent that the tenant can start by its name."""
        for name in self.policies.agents:
            if named := of_config(self.policies, self.tenant, name):
                yield named
        after, has_more = "", True
        while has_more:
            versions, has_more = await stored_agents.list_current(self.database, self.tenant, after)
            for version in versions:
                after = version.name
                if version.published and version.name not in self.policies.agents:
                    yield self._as_defined(version)

    def _as_defined(self, version: pb.AgentVersion) -> NamedAgent:
        """One that no longer fits the config is still listed."""
        with suppress(Refused):
            return of_stored(self.policies, self.tenant, version, version.version)
        definition = copy(version.agent)
        definition.name = version.name
        return INLINE._replace(definition=definition)

    def _summary(self, definition: pb.Agent, version: int, *, stored: bool = False) -> pb.AgentSummary:
        return pb.AgentSummary(
            name=definition.name,
            model=definition.model or self.policies.default_model or "",
            toolsets=definition.toolsets,
            mcp_servers=definition.mcp_servers,
            version=version,
            description=definition.description,
            stored=stored,
        )

    async def _look_up(self, reference: str) -> NamedAgent:
        name = agent_name(reference)
        written = reference.removeprefix(name).removeprefix("@")
        number = int(written) if _VERSION.fullmatch(written) and int(written) < 2**31 else 0
        if name != reference and not number:
            raise not_found("agent", reference, "agent.name", 'write a version as in "support@3"')
        if named := of_config(self.policies, self.tenant, name):
            if named.version != number:
                raise not_found("agent", reference, "agent.name", f"the config has only version {named.version}")
            return named
        may_be_stored = STORED_NAME.fullmatch(name) and name not in self.policies.agents
        found = await stored_agents.find(self.database.query, self.tenant, name, number) if may_be_stored else None
        if found is None:
            raise await self._unknown(reference)
        version, published = found
        if version.archived:
            raise conflict("AGENT_ARCHIVED", f"the agent {name!r} is archived; publish a version to bring it back")
        if not (number or published):
            hint = f"it has only drafts; publish one, or name {name}@{version.version}"
            raise not_found("agent", name, "agent.name", hint)
        return of_stored(self.policies, self.tenant, version, published)

    async def _unknown(self, reference: str) -> Refused:
        if "@" in reference and (found := await self.if_usable(agent_name(reference))):
            return not_found("agent", reference, "agent.name", f"its published version is {found.version}")
        permitted = self.policies.tenant(self.tenant).agents
        names = [name for name in sorted(self.policies.agents) if agents.permits(permitted, name)]
        names += await stored_agents.published_names(self.database, self.tenant, _MAX_HINTED)
        return not_found("agent", reference, "agent.name", f"the agents are: {', '.join(names) or 'none'}")
