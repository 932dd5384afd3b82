"""Which principals' named toolsets serve other tenants than their own, and which of them a tenant's new runs get."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from turnwire_server.store import toolsets
from turnwire_server.store.databases.base import Database
from turnwire_server.store.note_pb2 import Registration


class Sharer(NamedTuple):
    """A principal that has `serves_tenants`."""

    tenant: str
    patterns: Sequence[str]


class Sharing(NamedTuple):
    """Who serves whom, by one config. A shared toolset and its hosts are listed under its own tenant only."""

    sharers: Mapping[str, Sharer]
    """By principal, in the config's order."""
    owners: Mapping[str, Mapping[str, Sequence[str]]]
    """Each tenant's `toolset_owners`."""

    def serves(self, host_tenant: str, principal: str, tenant: str, toolset: str = "") -> bool:
        """Whether a principal of `host_tenant` may be sent the calls of another tenant."""
        sharer = self.sharers.get(principal)
        if sharer is None or sharer.tenant != host_tenant or tenant == host_tenant:
            return False
        is_owner = principal in self._owners_of(tenant, toolset, otherwise=principal)
        return is_owner and any(fnmatchcase(tenant, pattern) for pattern in sharer.patterns)

    def host_tenants(self, tenant: str) -> list[str]:
        """The tenants whose toolsets may serve this one."""
        serving = (each.tenant for name, each in self.sharers.items() if self.serves(each.tenant, name, tenant))
        return list(dict.fromkeys(serving))

    async def stored_for(self, database: Database, tenant: str, name: str) -> list[Registration]:
        """The toolsets of this name that a tenant has. New runs get the first, and its own comes last."""
        host_tenants = self.host_tenants(tenant)
        stored = await toolsets.get(database, [*host_tenants, tenant], name)
        shared = [(each, stored[each]) for each in host_tenants if each in stored]
        return self._shared_with(tenant, shared) + ([stored[tenant]] if tenant in stored else [])

    async def shared_with(self, database: Database, tenant: str) -> dict[str, Registration]:
        """By name, the toolsets of other tenants that this one's new runs get."""
        named = [(each, one) for each in self.host_tenants(tenant) for one in await toolsets.named(database, each)]
        return {each.toolset.name: each for each in reversed(self._shared_with(tenant, named))}

    def _shared_with(self, tenant: str, stored: list[tuple[str, Registration]]) -> list[Registration]:
        shared = []
        for host_tenant, registration in stored:
            name = registration.toolset.name
            owners = self._owners_of(host_tenant, name, otherwise=registration.principal)
            if not registration.toolset.private and any(self.serves(host_tenant, p, tenant, name) for p in owners):
                registration.host_tenant = host_tenant
                shared.append(registration)
        return shared

    def _owners_of(self, tenant: str, toolset: str, otherwise: str) -> Sequence[str]:
        return self.owners.get(tenant, {}).get(toolset, [otherwise])
