"""Which hosts are connected to this server, and what each serves."""

import asyncio
from collections.abc import Iterator

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.store.note_pb2 import Seek
from turnwire_server.tools.hosts.connection import HostConnection


class Directory:
    def __init__(self) -> None:
        self._connections: dict[tuple[str, str], HostConnection] = {}
        self._serving: dict[tuple[str, str], list[HostConnection]] = {}
        self._changed = asyncio.Event()

    def __iter__(self) -> Iterator[HostConnection]:
        return iter(list(self._connections.values()))

    def connection(self, tenant: str, executor: str) -> HostConnection | None:
        return self._connections.get((tenant, executor))

    def serving(self, tenant: str, toolset: str, owner: str = "") -> list[HostConnection]:
        """Oldest registration first."""
        return [
            connection for connection in self._serving.get((tenant, toolset), ()) if owner in ("", connection.principal)
        ]

    def least_busy(self, tenant: str, tool: BoundTool, pinned: bool) -> HostConnection | None:
        def fits(connection: HostConnection) -> bool:
            offered = connection.definition(tool.origin, tool.definition.name)
            return offered is not None and (
                not pinned or offered.input_schema_json == tool.definition.input_schema_json
            )

        connections = filter(fits, self.serving(tenant, tool.origin, tool.owner))
        return min(connections, key=lambda connection: len(connection.held), default=None)

    def find(self, tenant: str, seek: Seek) -> HostConnection | None:
        if seek.tool.HasField("definition"):
            return self.least_busy(tenant, seek.tool, seek.pinned)
        return next(reversed(self.serving(tenant, seek.tool.origin, seek.tool.owner)), None)

    async def changed(self) -> None:
        await self._changed.wait()

    def add(self, connection: HostConnection) -> None:
        if earlier := self.connection(connection.tenant, connection.executor):
            self.remove(earlier)
        self._connections[connection.tenant, connection.executor] = connection

    def remove(self, connection: HostConnection) -> None:
        if self.connection(connection.tenant, connection.executor) is connection:
            del self._connections[connection.tenant, connection.executor]
        for name in list(connection.toolsets):
            self.withdraw(connection, name)
        connection.close()

    def offer(self, connection: HostConnection, toolset: pb.Toolset) -> None:
        self.withdraw(connection, toolset.name)
        if not connection.closed:
            connection.toolsets[toolset.name] = toolset
            self._serving.setdefault((connection.tenant, toolset.name), []).append(connection)
            self._changed.set()
            self._changed.clear()

    def withdraw(self, connection: HostConnection, name: str) -> None:
        if connection.toolsets.pop(name, None) is not None:
            connections = self._serving[connection.tenant, name]
            connections.remove(connection)
            if not connections:
                del self._serving[connection.tenant, name]
