"""The two ways to host tools: under a name, for any run, and privately, for the runs that bring them."""

import asyncio
import hashlib
import secrets
from collections.abc import Hashable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import grpc

from turnwire import v1 as pb
from turnwire._connection import Connection
from turnwire._host import ACK_SECONDS, Host
from turnwire._toolset import Toolset
from turnwire.errors import TurnwireError
from turnwire.options import HostedOptions

SPARE_TOOLSETS = 32
UNSHARED_PREFIX = "private-run-"
"""Names the toolset of a run with deps. It is the run's alone, so its calls go only to a process that has them."""


class HostedToolset:
    """A named toolset, served from the start of its `async with` block to the end."""

    def __init__(self, host: Host, toolset: Toolset) -> None:
        self._host = host
        self._toolset = toolset
        self._offered = False
        self.name = toolset.name

    async def start(self) -> None:
        """Returns once the server has accepted the toolset."""
        if self._toolset.withdrawn.is_set() and not self._toolset.error:
            raise RuntimeError(f"the toolset {self.name!r} was stopped; call `host` again for a new one")
        if not self._offered:
            self._offered = True
            self._host.offer(self._toolset)
        try:
            await self._host.accepted(self._toolset)
        except BaseException:
            self._host.withdraw(self._toolset)
            raise

    async def serve(self) -> None:
        """Serves, through any outage, until `stop` or the client's close. Raises if the server refuses the toolset."""
        if not self._offered:
            await self.start()
        await self._toolset.withdrawn.wait()
        if (error := self._toolset.error) and error.reason != "CLIENT_CLOSED":
            raise error

    async def stop(self) -> None:
        """Takes no more calls. Those that are running go on."""
        self._host.withdraw(self._toolset)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._toolset.withdrawn.wait(), ACK_SECONDS)

    async def drain(self, timeout: float | None = None) -> bool:
        """Takes no more calls, and waits until the server has the results of those that are running.

        Returns False if `timeout` seconds pass first. The calls then go on until the client closes.
        """
        return await self._host.drain(self._toolset, timeout)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.stop()


@dataclass
class PrivateToolset:
    """Tools that runs have brought with them, and the runs that still need them hosted."""

    toolset: Toolset
    hosted: HostedOptions
    """What it was made from."""
    leases: int = 0
    """The runs that are being started or followed."""
    detached: set[str] = field(default_factory=set)
    """The runs that were live when last seen. Only the server knows whether they still are."""

    @property
    def unused(self) -> bool:
        return not self.leases and not self.detached

    def give_deps(self, run_id: str, deps: object) -> None:
        if self.toolset.name.startswith(UNSHARED_PREFIX):
            self.toolset.deps = deps
        else:
            self.toolset.deps_by_run[run_id] = deps

    def options_for(self, run_id: str) -> HostedOptions:
        """What another client needs to serve this run."""
        return {**self.hosted, "deps": self.toolset.deps_by_run.get(run_id, self.toolset.deps)}

    def release(self, live_run_id: str = "") -> None:
        self.leases -= 1
        if live_run_id:
            self.detached.add(live_run_id)


@contextmanager
def starting(tools: PrivateToolset | None) -> Iterator[None]:
    """Gives the lease back if the start is refused. After any other failure a run may exist, and need the tools."""
    try:
        yield
    except TurnwireError as error:
        if tools and error.code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            tools.release()
        raise


def needing(tools: PrivateToolset | None) -> AbstractAsyncContextManager[None]:
    """For a wait on a run, which raises as soon as the server refuses to have the run's own tools served."""
    return tools.toolset.needed() if tools else nullcontext()


class PrivateToolsets:
    """One toolset for each distinct list of tools, kept while a run needs it and for a while after."""

    def __init__(self, connection: Connection, host: Host) -> None:
        self._connection = connection
        self._host = host
        self._kept: dict[Hashable, PrivateToolset] = {}
        """The least recently used comes first."""
        self._until_sweep = SPARE_TOOLSETS
        self._sweep: asyncio.Task[None] | None = None

    async def lease(
        self, hosted: HostedOptions, *, name: str = "", run_id: str = "", request: bytes = b""
    ) -> PrivateToolset:
        """A toolset for one run, once the server has accepted it.

        `name` and `run_id` take back that of a run that exists. `request` is given if it has an id of the caller's
        own, and so may be repeated.
        """
        tools = tuple(hosted.get("tools") or ())
        before = hosted.get("before_tool")
        after = hosted.get("after_tool")
        deps = hosted.get("deps")
        prefix = "private-" if deps is None else UNSHARED_PREFIX
        make = partial(Toolset, tools=tools, before_tool=before, after_tool=after, private=True)
        key: Hashable
        if name:
            key = next((key for key, kept in self._kept.items() if kept.toolset.name == name), name)
        elif request:
            # A repeat, even from a new process, must name the same toolset, and no other request may.
            definition = make("").definition.SerializeToString(deterministic=True)
            key = name = prefix + hashlib.sha256(definition + request).hexdigest()[:32]
        elif deps is not None:
            key = name = prefix + secrets.token_hex(16)
        else:
            key = tuple(each if isinstance(each, Hashable) else id(each) for each in (*tools, before, after))
        private = self._kept.pop(key, None)
        if private is None or private.toolset.error or (request and private.unused):
            if deps is None and name.startswith(UNSHARED_PREFIX):
                message = f"run {run_id} was started with `deps`, so give them again with its tools"
                raise TurnwireError(message, grpc.StatusCode.FAILED_PRECONDITION, "DEPS_MISSING", "deps")
            made_from = HostedOptions(tools=tools, before_tool=before, after_tool=after)
            private = PrivateToolset(make(name or prefix + secrets.token_hex(16)), made_from)
            self._host.offer(private.toolset)
        if deps is not None:
            private.give_deps(run_id, deps)
        self._kept[key] = private
        private.leases += 1
        self._until_sweep -= 1
        if self._until_sweep <= 0 and (not self._sweep or self._sweep.done()):
            self._sweep = self._connection.spawn(self._drop_unused())
        try:
            await self._host.accepted(private.toolset)
        except BaseException:
            private.release()
            raise
        return private

    def has(self, private: PrivateToolset | None) -> bool:
        """Whether it is this client's. Another's may live on another event loop."""
        return any(kept is private for kept in self._kept.values())

    async def _drop_unused(self) -> None:
        for private in list(self._kept.values()):
            for run_id in private.detached | private.toolset.deps_by_run.keys():
                if await self._has_ended(run_id):
                    private.detached.discard(run_id)
                    private.toolset.deps_by_run.pop(run_id, None)
        unused = [key for key, private in self._kept.items() if private.unused]
        for key in unused[:-SPARE_TOOLSETS]:
            self._host.withdraw(self._kept.pop(key).toolset)
        # Waiting for as many leases as there were questions keeps the cost to about one question a run.
        self._until_sweep = max(SPARE_TOOLSETS, sum(len(private.detached) for private in self._kept.values()))

    async def _has_ended(self, run_id: str) -> bool:
        try:
            answer = await self._connection.call(pb.GetRunRequest(run_id=run_id), pb.GetRunResponse)
        except TurnwireError as error:
            return error.code is grpc.StatusCode.NOT_FOUND
        return answer.run.HasField("receipt")
