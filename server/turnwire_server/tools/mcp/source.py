"""MCP servers as a source of tools. Each is connected when it is first needed, and again after it is lost."""

import asyncio
import importlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from turnwire import v1 as pb
from turnwire_server.schemas import digits
from turnwire_server.session.bound_tools import MCP, is_idempotent, own_name
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.tools.mcp.pause import RateLimitPause
from turnwire_server.tools.mcp.settings import McpServerSettings
from turnwire_server.tools.source import (
    Answered,
    Delivery,
    HandedBack,
    Lost,
    Outcome,
    Source,
    Stopped,
    Unreachable,
    Unsure,
    text_answer,
)

if TYPE_CHECKING:
    from turnwire_server.tools.mcp.connection import Connection

# While a server is broken, one new run in each period tries it again, and waits only briefly.
RETRY_PERIOD_SECONDS = 10.0
RETRY_WAIT_SECONDS = 3.0
# A call waits out a rate limit that is this short, until it has been sent this often.
MAX_PAUSE_SECONDS = 30.0
MAX_LIMITED_DISPATCHES = 3


class McpSource(Source):
    """The source that lists the tools of MCP servers, and executes their calls."""

    can_resume = False

    def __init__(self, servers: Mapping[str, McpServerSettings]) -> None:
        self._servers = servers
        self._latest: dict[str, Connection] = {}
        self._alive: set[Connection] = set()
        self._failures: dict[str, str] = {}
        self._retry_times: dict[str, float] = {}
        self._pauses = defaultdict[str, RateLimitPause](RateLimitPause)
        self._closed = False

    async def tools(self, names: Sequence[str]) -> tuple[list[BoundTool], list[str]]:
        """These servers' tools, and a warning for each server that cannot be had and each tool that is malformed."""
        names = list(dict.fromkeys(names))
        await asyncio.gather(*(self._prepare(name) for name in names if name in self._servers))
        tools = []
        warnings = []
        for name in names:
            if connection := self._open_connection(name):
                for definition in connection.listing.tools.values():
                    tools.append(BoundTool(definition=definition, source=MCP, origin=name, origin_name=definition.name))
                warnings += _left_out(name, connection.listing.malformed)
            else:
                warnings.append(self._why_unavailable(name))
        return tools, warnings

    def withheld(self, name: str) -> list[str]:
        """Why sound tools of a connected server are left out. Nothing is amiss, so runs are not warned."""
        connection = self._open_connection(name)
        return _left_out(name, connection.listing.withheld) if connection else []

    def instructions(self, name: str) -> str:
        """What a connected server wants a model to know about its tools."""
        connection = self._open_connection(name)
        return connection.instructions if connection and self._servers[name].use_instructions else ""

    def describe(self) -> list[pb.McpServerStatus]:
        """How each server stands. It connects to none."""
        return [
            pb.McpServerStatus(name=name, connected=True, tool_count=len(connection.listing.tools))
            if (connection := self._open_connection(name))
            else pb.McpServerStatus(name=name, error=self._failures.get(name, ""))
            for name in sorted(self._servers)
        ]

    def executor(self, tenant: str, tool: BoundTool, pinned: bool) -> str | None:
        connection = None if self._pauses[tool.origin].seconds_left else self._open_connection(tool.origin)
        offered = connection.listing.tools.get(own_name(tool)) if connection else None
        if offered is None or (pinned and offered.input_schema_json != tool.definition.input_schema_json):
            return None
        return tool.origin

    async def find_executor(
        self, tenant: str, tool: BoundTool, pinned: bool, progress: Callable[[str], None]
    ) -> str | Unreachable:
        while seconds := self._pauses[tool.origin].seconds_left:
            if seconds > MAX_PAUSE_SECONDS:
                return self._rate_limited(tool.origin)
            progress(f"Waiting {math.ceil(seconds)} s for the rate limit of MCP server {tool.origin!r}")
            await asyncio.sleep(seconds)
        if isinstance(connection := await self._connect(tool.origin), Unreachable):
            return connection
        if executor := self.executor(tenant, tool, pinned):
            return executor
        change = "has changed the schema of" if own_name(tool) in connection.listing.tools else "no longer offers"
        return Unreachable(f"{self._label(tool.origin)} {change} {own_name(tool)!r}")

    async def execute(self, delivery: Delivery) -> Outcome:
        if delivery.resumed:
            return Lost(f"the connection to {self._label(delivery.tool.origin)} ended with an earlier attempt")
        try:
            arguments = digits.marked(delivery.call.arguments_json or "{}")
        except ValueError as error:
            return text_answer(f"The arguments are not valid JSON: {error}", is_error=True)
        outcome = await self._send(delivery, arguments)
        # An HTTP server that has restarted shows it only by refusing a call, which is then safe to repeat.
        if isinstance(outcome, Unreachable):
            outcome = await self._send(delivery, arguments)
        if isinstance(outcome, HandedBack) and delivery.dispatches >= MAX_LIMITED_DISPATCHES:
            return self._rate_limited(delivery.tool.origin)
        return outcome

    async def close(self) -> None:
        """Disconnect, and wait until every process that was started has ended."""
        self._closed = True
        for connection in self._alive:
            connection.close("Turnwire is shutting down")
        if self._alive:
            await asyncio.wait([connection.task for connection in self._alive])

    async def _send(self, delivery: Delivery, arguments: Any) -> Outcome:
        tool = delivery.tool
        if isinstance(connection := await self._connect(tool.origin), Unreachable):
            return connection
        call = connection.call(own_name(tool), arguments, delivery.progress)
        # MCP gives a cancelled call no answer, so cancel only where the outcome does not matter.
        ends: list[asyncio.Future[Any]] = [call, delivery.interrupted] if is_idempotent(tool.definition) else [call]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                return Stopped()
            if call.cancelled():
                return Lost(f"{self._label(tool.origin)} was disconnected during the call")
            if isinstance(outcome := call.result(), Unsure) and is_idempotent(tool.definition):
                return Answered(outcome.output)
            return outcome
        finally:
            call.cancel()

    async def _prepare(self, name: str) -> None:
        timeout = None
        if not self._open_connection(name) and 0 < (seconds := self._pauses[name].seconds_left) <= RETRY_WAIT_SECONDS:
            await asyncio.sleep(seconds)  # Or the run would go without the server's tools.
            self._retry_times[name] = 0
        if connection := self._open_connection(name):
            timeout = RETRY_WAIT_SECONDS
        elif name in self._failures:
            if time.monotonic() < self._retry_times[name]:
                return
            self._retry_times[name] = time.monotonic() + RETRY_PERIOD_SECONDS
            timeout = RETRY_WAIT_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await (connection.refresh() if connection else self._connect(name))

    async def _connect(self, name: str) -> "Connection | Unreachable":
        if connection := self._open_connection(name):
            return connection
        # The SDK takes a second or more to import: not at start-up, and not on the event loop.
        module = await asyncio.to_thread(importlib.import_module, "turnwire_server.tools.mcp.connection")
        if name not in self._servers or self._closed:
            return Unreachable(self._why_unavailable(name))
        if self._pauses[name].seconds_left:
            return self._rate_limited(name)
        connection = self._latest.get(name)
        if connection is None or (connection.settled.done() and not connection.is_open):
            started: Connection = module.Connection(name, self._label(name), self._servers[name], self._pauses[name])
            connection = self._latest[name] = started
            self._alive.add(started)
            started.task.add_done_callback(lambda _: self._alive.discard(started))
            started.settled.add_done_callback(lambda settled: self._note_outcome(name, settled.result()))
        await asyncio.shield(connection.settled)
        if not connection.is_open:
            return Unreachable(connection.settled.result() or self._why_unavailable(name))
        return connection

    def _note_outcome(self, name: str, failure: str) -> None:
        if failure:
            self._failures[name] = failure
            self._retry_times[name] = time.monotonic() + RETRY_PERIOD_SECONDS
        else:
            self._failures.pop(name, None)

    def _open_connection(self, name: str) -> "Connection | None":
        connection = self._latest.get(name)
        return connection if connection and connection.is_open else None

    def _why_unavailable(self, name: str) -> str:
        if name not in self._servers:
            return f"{self._label(name)} is not in this server's config"
        if self._pauses[name].seconds_left:
            return self._rate_limited(name).why
        return self._failures.get(name, f"{self._label(name)} is not connected")

    def _rate_limited(self, name: str) -> Unreachable:
        seconds = math.ceil(self._pauses[name].seconds_left)
        return Unreachable(f"{self._label(name)} has a rate limit, and asks for a wait of {seconds} s")

    def _label(self, name: str) -> str:
        settings = self._servers.get(name)
        return f"MCP server {name!r}" + (f" ({settings.address})" if settings else "")


def _left_out(server: str, reasons: Mapping[str, str]) -> list[str]:
    return [f"MCP server {server!r}: {name[:200]!r} is left out: {reason}" for name, reason in reasons.items()]
