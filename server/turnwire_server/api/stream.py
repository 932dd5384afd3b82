"""Empty frames on idle streams. Proxies end a stream that carries no data, whatever its HTTP/2 pings."""

import asyncio
from contextlib import suppress
from typing import Any, Self

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

FIRST_BEAT_SECONDS = 1.0


class Heartbeat:
    """A handler's stream, which also gets an empty response after each `seconds` of silence.

    The heartbeat begins with the handler's first frame, so that a stream's ack always comes first. A stream that
    only the server writes to has no ack: there it begins once the request is accepted, and its first beat comes
    early. Otherwise a client whose idle streams a proxy keeps cutting would never hear from the server, and give up.
    """

    def __init__(self, stream: Any, method: MethodDescriptor, seconds: float) -> None:
        self._stream = stream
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

    async def read(self) -> Any:
        return await self._stream.read()

    async def send_initial_metadata(self, initial_metadata: tuple[()], /) -> None:
        await self._stream.send_initial_metadata(initial_metadata)
        if not self._method.client_streaming:
            self._restart_timer(min(self._seconds, FIRST_BEAT_SECONDS))

    async def write(self, message: Any, /) -> None:
        async with self._writing:
            await self._stream.write(message)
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
                        await self._stream.write(GetMessageClass(self._method.output_type)())
                        self._restart_timer(self._seconds)
