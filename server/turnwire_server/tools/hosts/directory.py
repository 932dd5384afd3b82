"""Which hosts are connected to this server, and what each serves."""

import asyncio
from collections.abc import Iterator

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.store.note_pb2 import Registration, Seek
from turnwire_server.tools.hosts.connection import HostConnection
from turnwire_server.tools.hosts.sharing import Sharing

PASSED_OVER_SECONDS = 1


class Directory:
    """The open Host streams, by instance and by toolset."""

    def __init__(self, sharing: Sharing) -> None:
        self.sharing = sharing
        self._connections: dict[tuple[str, str], HostConnection] = {}
        self._serving: dict[tuple[str, str], list[HostConnection]] = {}
        self._passed_over: set[HostConnection] = set()
        self._changed = asyncio.Event()

    def __iter__(self) -> Iterator[HostConnection]:
        return iter(list(self._connections.values()))

    def connection(self, tenant: str, executor: str) -> HostConnection | None:
        return self._connections.get((tenant, executor))

    def use(self, sharing: Sharing) -> None:
        self.sharing = sharing
        self._announce()

    def may_send(self, connection: HostConnection, tenant: str, toolset: str) -> bool:
        """Whether a host may be sent this tenant's calls of a toolset."""
        host_tenant = connection.tenant
        return host_tenant == tenant or self.sharing.serves(host_tenant, connection.principal, tenant, toolset)

    def toolsets_for(self, connection: HostConnection, tenant: str) -> dict[str, Registration]:
        """Those of a host's toolsets that serve this tenant."""
        if connection.tenant == tenant:
            return connection.registrations
        if connection.principal not in self.sharing.sharers:
            return {}
        named = ((name, each) for name, each in connection.registrations.items() if not each.toolset.private)
        return {name: each for name, each in named if self.may_send(connection, tenant, name)}

    def describe(self, tenant: str) -> list[pb.ConnectedHost]:
        served = ((each, self.toolsets_for(each, tenant)) for each in self)
        return [each.describe(tenant, toolsets) for each, toolsets in served if toolsets or each.tenant == tenant]

    def serving(self, tenant: str, toolset: str, owner: str = "") -> list[HostConnection]:
        """The latest deploy comes first."""
        connections = [each for each in self._serving.get((tenant, toolset), ()) if owner in ("", each.principal)]
        return sorted(connections, key=lambda each: -each.registrations[toolset].revision)

    def versions(self, tenant: str, toolset: str) -> list[Registration]:
        """The latest deploy comes first."""
        return [connection.registrations[toolset] for connection in self.serving(tenant, toolset)]

    def least_busy(self, tenant: str, tool: BoundTool, pinned: bool) -> HostConnection | None:
        """Of the hosts that take calls made for this tool's schema."""
        connections = self._serving.get((tool.host_tenant or tenant, tool.origin), ())
        free = (each for each in connections if each not in self._passed_over)
        fitting = (each for each in free if self.may_send(each, tenant, tool.origin) and each.takes(tool, pinned))
        return min(fitting, key=lambda connection: len(connection.held), default=None)

    def find(self, tenant: str, seek: Seek) -> HostConnection | None:
        """A host for a call, or for a hook call."""
        if not seek.hook:
            return self.least_busy(tenant, seek.tool, seek.pinned)
        tool = seek.tool
        host_tenant = tool.host_tenant or tenant
        serving = self.serving(host_tenant, tool.origin, tool.owner)
        hosts = [each for each in serving if self.may_send(each, tenant, tool.origin) and each.answers(seek.hook, tool)]
        fitting = [each for each in hosts if not tool.HasField("definition") or each.understands(tool)]
        if seek.hook == pb.HOOK_KIND_AFTER_TOOL and not (hosts or tool.owner):
            finishing = (each for each in self if each.tenant == host_tenant and tool.origin in each.finishing)
            return next((each for each in finishing if self.may_send(each, tenant, tool.origin)), None)
        # A call that has run cannot wait for a host of its own version, which may be gone for good.
        has_run = seek.hook in (pb.HOOK_KIND_AFTER_TOOL, pb.HOOK_KIND_RECONCILE)
        return next(iter(fitting + hosts if has_run else fitting), None)

    async def changed(self) -> None:
        """Wait until some host can take more than it could."""
        await self._changed.wait()

    def add(self, connection: HostConnection) -> None:
        if earlier := self.connection(connection.tenant, connection.executor):
            self.remove(earlier)
        self._connections[connection.tenant, connection.executor] = connection

    def remove(self, connection: HostConnection) -> None:
        if self.connection(connection.tenant, connection.executor) is connection:
            del self._connections[connection.tenant, connection.executor]
        self.withdraw_all(connection)
        connection.close()

    def offer(self, connection: HostConnection, registration: Registration) -> None:
        name = registration.toolset.name
        self.withdraw(connection, name)
        if not connection.closed:
            connection.register(registration)
            self._serving.setdefault((connection.tenant, name), []).append(connection)
            self._announce()

    def withdraw(self, connection: HostConnection, name: str) -> None:
        if connection.unregister(name):
            connections = self._serving[connection.tenant, name]
            connections.remove(connection)
            if not connections:
                del self._serving[connection.tenant, name]

    def withdraw_all(self, connection: HostConnection) -> None:
        for name in list(connection.registrations):
            self.withdraw(connection, name)

    def pass_over(self, connection: HostConnection) -> None:
        """Give a host no calls for a moment. One that declines calls is the least busy, and would get them all."""

        def restore() -> None:
            self._passed_over.discard(connection)
            self._announce()

        self._passed_over.add(connection)
        asyncio.get_running_loop().call_later(PASSED_OVER_SECONDS, restore)

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
