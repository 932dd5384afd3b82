"""The stream that a streaming RPC's handler is given, over gRPC or inside the server."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol, Self

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from turnwire_server.api import intake
from turnwire_server.api.end_user_view import EndUserView

FIRST_BEAT_SECONDS = 1.0
Context = grpc.aio.ServicerContext[Any, Any]
TakeFrame = Callable[[Any], Awaitable[bool | None]]
"""Is given each frame, and returns True if it wants no more."""


class Outlet(Protocol):
    """Where a stream's frames can go without waiting, while it has room."""

    def has_room(self) -> bool: ...

    def put(self, frame: Any) -> None: ...


class StopReading(Exception):
    """Ends the RPC's handler from inside its write."""


class Stream:
    """Gives a handler's frames to `take`, through an end user's `view`, and an empty one after `seconds` of silence.

    Proxies end a stream that carries no data, whatever its HTTP/2 pings.
    The heartbeat begins with the handler's first frame, so that a stream's ack always comes first. A stream that
    only the server writes to has no ack: there it begins once the request is accepted, and its first beat comes
    early. Otherwise a client whose idle streams a proxy keeps cutting would never hear from the server, and give up.
    """

    def __init__(
        self,
        take: TakeFrame,
        context: Context | None,
        view: EndUserView | None,
        method: MethodDescriptor,
        seconds: float,
        outlet: Outlet | None = None,
    ) -> None:
        self._take = take
        self._outlet = None if view else outlet  # A view may have to read the log.
        self._context = context
        self._view = view
        self._method = method
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._due_at = 0.0
        self._writing = asyncio.Lock()  # gRPC fails writes that overlap.
        self._task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._task is None:
            return
        try:
            if kind is not asyncio.CancelledError:
                await self._writing.acquire()  # The stream's status must not overlap a write either.
        finally:
            self._task.cancel()

    async def requests(self) -> AsyncIterator[bytes]:
        """Those after the first, until the client stops sending or goes away."""
        with suppress(grpc.aio.BaseError):
            while self._context and isinstance(frame := await self._context.read(), bytes):
                yield frame
                del frame  # It may be large, and the next may never come.

    async def accept(self) -> None:
        """Tell the client that its request is accepted. An HTTP route sends its own headers."""
        await intake.end()
        if self._context:
            await _seen_through(self._context.send_initial_metadata(()))
        if not self._method.client_streaming:
            self._restart_timer(min(self._seconds, FIRST_BEAT_SECONDS))

    async def write(self, message: Any) -> None:
        if self._task is None:
            await intake.end()
        if self._view:
            await self._view.filter(message)
        async with self._writing:
            taking = self._take(message)
            if await (_seen_through(taking) if self._context and self._task is None else taking):
                raise StopReading
            self._restart_timer(self._seconds)

    def can_write_now(self) -> bool:
        return self._outlet is not None and self._outlet.has_room() and not self._writing.locked()

    def write_now(self, previews: Any) -> None:
        """As `write`, for a frame of previews, and only if `can_write_now`."""
        assert self._outlet is not None
        self._outlet.put(previews)
        self._restart_timer(self._seconds)

    def _restart_timer(self, seconds: float) -> None:
        self._due_at = self._loop.time() + seconds
        self._task = self._task or self._loop.create_task(self._beat())

    async def _beat(self) -> None:
        # If the client has gone, the handler finds that out for itself.
        with suppress(grpc.aio.BaseError, OSError):
            while True:
                await asyncio.sleep(self._due_at - self._loop.time())
                async with self._writing:
                    if self._due_at <= self._loop.time():
                        await self._take(GetMessageClass(self._method.output_type)())
                        self._restart_timer(self._seconds)


async def _seen_through(sending: Awaitable[bool | None]) -> bool | None:
    """For what sends a call's headers. If an expiry cancelled it, gRPC would send them twice, and never the status."""
    task = asyncio.ensure_future(sending)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(grpc.aio.BaseError):
            await task
        raise
