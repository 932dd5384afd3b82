"""Which hosts are connected to this server, and what each serves."""

import asyncio
from collections.abc import Iterator

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.store.note_pb2 import Seek
from turnwire_server.tools.hosts.connection import Link


class Directory:
    def __init__(self) -> None:
        self._links: dict[tuple[str, str], Link] = {}
        self._serving: dict[tuple[str, str], list[Link]] = {}
        self._changed = asyncio.Event()

    def __iter__(self) -> Iterator[Link]:
        return iter(list(self._links.values()))

    def link(self, tenant: str, executor: str) -> Link | None:
        return self._links.get((tenant, executor))

    def serving(self, tenant: str, toolset: str, owner: str = "") -> list[Link]:
        """Oldest registration first."""
        return [link for link in self._serving.get((tenant, toolset), ()) if owner in ("", link.principal)]

    def least_busy(self, tenant: str, tool: BoundTool, pinned: bool) -> Link | None:
        def fits(link: Link) -> bool:
            offered = link.definition(tool.origin, tool.definition.name)
            return offered is not None and (
                not pinned or offered.input_schema_json == tool.definition.input_schema_json
            )

        links = filter(fits, self.serving(tenant, tool.origin, tool.owner))
        return min(links, key=lambda link: len(link.held), default=None)

    def find(self, tenant: str, seek: Seek) -> Link | None:
        if seek.tool.HasField("definition"):
            return self.least_busy(tenant, seek.tool, seek.pinned)
        return next(reversed(self.serving(tenant, seek.tool.origin, seek.tool.owner)), None)

    async def changed(self) -> None:
        await self._changed.wait()

    def add(self, link: Link) -> None:
        if earlier := self.link(link.tenant, link.executor):
            self.remove(earlier)
        self._links[link.tenant, link.executor] = link

    def remove(self, link: Link) -> None:
        if self.link(link.tenant, link.executor) is link:
            del self._links[link.tenant, link.executor]
        for name in list(link.toolsets):
            self.withdraw(link, name)
        link.close()

    def offer(self, link: Link, toolset: pb.Toolset) -> None:
        self.withdraw(link, toolset.name)
        if not link.closed:
            link.toolsets[toolset.name] = toolset
            self._serving.setdefault((link.tenant, toolset.name), []).append(link)
            self._changed.set()
            self._changed.clear()

    def withdraw(self, link: Link, name: str) -> None:
        if link.toolsets.pop(name, None) is not None:
            links = self._serving[link.tenant, name]
            links.remove(link)
            if not links:
                del self._serving[link.tenant, name]
