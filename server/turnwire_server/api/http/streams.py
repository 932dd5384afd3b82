"""Reads a server-streaming RPC from inside the server, for the routes that build on its frames."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from google.protobuf.message import Message

from turnwire_server.api.api import Api
from turnwire_server.policy.caller import Caller

TakeFrame = Callable[[Any], Awaitable[bool | None]]
"""Is given each frame, and returns True if it wants no more."""


async def read_stream(api: Api, caller: Caller, request: Message, take: TakeFrame) -> None:
    """Gives each frame to `take`, until the stream ends or `take` returns True."""
    with suppress(_StopReading):
        await api.call(caller, request, _Reader(take))


class _StopReading(Exception):
    """Ends the RPC's handler from inside its write."""


class _Reader:
    """The `ResponseStream` that the handler writes to."""

    def __init__(self, take: TakeFrame) -> None:
        self._take = take

    async def send_initial_metadata(self, _: tuple[()]) -> None:
        """A route sends its own headers."""

    async def write(self, frame: Message) -> None:
        if await self._take(frame):
            raise _StopReading
