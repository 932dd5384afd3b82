"""An MCP server as one user reaches it, or as all runs do. It is connected when first needed, and again once lost."""

import asyncio
import importlib
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from turnwire_server.tools.mcp.pause import RateLimitPause
from turnwire_server.tools.mcp.settings import McpServerSettings
from turnwire_server.tools.mcp.user import Unauthorized, User
from turnwire_server.tools.source import Unreachable

if TYPE_CHECKING:
    from turnwire_server.tools.mcp.connection import Connection

# While a server is broken, one new run in each period tries it again, and waits only briefly.
RETRY_PERIOD_SECONDS = 10.0
RETRY_WAIT_SECONDS = 3.0
MAX_PAUSE_SECONDS = 30.0
"""A call waits out a rate limit that is this short."""


class Endpoint:
    """The latest connection, with the failure and the rate limit that outlast it."""

    def __init__(self, name: str, settings: McpServerSettings, alive: "set[Connection]", user: User | None) -> None:
        self.name = name
        self.settings = settings
        self.user = user
        self.label = f"MCP server {name!r} ({settings.address})"
        self.pause = RateLimitPause()
        self.failure: Unreachable | Unauthorized | None = None
        self.has_oauth = settings.oauth is not None
        """Whether the server is known to have a sign-in."""
        self._alive = alive
        self._latest: Connection | None = None
        self._retry_time = 0.0
        self._is_retired = False

    @property
    def connection(self) -> "Connection | None":
        return self._latest if self._latest and self._latest.is_open else None

    async def prepare(self) -> None:
        """For a new run: connect, or freshen the list of tools, but wait only briefly for a server that has failed."""
        timeout = None
        if not self.connection and 0 < (seconds := self.pause.seconds_left) <= RETRY_WAIT_SECONDS:
            await asyncio.sleep(seconds)  # Or the run would go without the server's tools.
            self._retry_time = 0
        if connection := self.connection:
            timeout = RETRY_WAIT_SECONDS
        elif self.failure is not None:
            if time.monotonic() < self._retry_time:
                return
            self._retry_time = time.monotonic() + RETRY_PERIOD_SECONDS
            timeout = RETRY_WAIT_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await (connection.refresh() if connection else self.connect())

    async def wait_out_pause(self, progress: Callable[[str], None]) -> None:
        while 0 < (seconds := self.pause.seconds_left) <= MAX_PAUSE_SECONDS:
            progress(f"Waiting {math.ceil(seconds)} s for the rate limit of MCP server {self.name!r}")
            await asyncio.sleep(seconds)

    async def connect(self) -> "Connection | Unreachable | Unauthorized":
        if connection := self.connection:
            return connection
        # The SDK takes a second or more to import: not at start-up, and not on the event loop.
        module = await asyncio.to_thread(importlib.import_module, "turnwire_server.tools.mcp.connection")
        if self.pause.seconds_left or self._is_retired:
            return self.why_unavailable()
        connection = self._latest
        if connection is None or (connection.settled.done() and not connection.is_open):
            started: Connection = module.Connection(self.name, self.label, self.settings, self.pause, self.user)
            connection = self._latest = started
            self._alive.add(started)
            started.task.add_done_callback(lambda _: self._alive.discard(started))
            started.settled.add_done_callback(lambda settled: self._note_outcome(settled.result()))
        await asyncio.shield(connection.settled)
        return connection if connection.is_open else self.why_unavailable()

    def retire(self) -> None:
        """Connect no more, and disconnect once the calls in flight have ended."""
        self._is_retired = True
        if self._latest:
            self._latest.retire()

    def why_unavailable(self) -> Unreachable | Unauthorized:
        if self.pause.seconds_left:
            return self.rate_limited()
        return Unreachable(f"{self.label} is not connected") if self.failure is None else self.failure

    def rate_limited(self) -> Unreachable:
        seconds = math.ceil(self.pause.seconds_left)
        return Unreachable(f"{self.label} has a rate limit, and asks for a wait of {seconds} s")

    def _note_outcome(self, failure: Unreachable | Unauthorized | None) -> None:
        self.failure = failure
        self._retry_time = time.monotonic() + RETRY_PERIOD_SECONDS
