"""Passes a Multiplex stream through the proxy, so that a case sees each RPC on it as if it had its own."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from turnwire import v1 as pb
from turnwire_server.conformance.exchange import Exchange
from turnwire_server.util.tasks import Tasks


class SharedRelay:
    """A case that cuts one RPC as a proxy would cuts the whole `stream`, since no proxy sees what is on it."""

    def __init__(
        self,
        stream: Exchange,
        begin: Callable[[pb.BeginRpc], Awaitable[tuple[MethodDescriptor, Exchange]]],
        passes: Callable[[Message, Exchange], Awaitable[bool]],
        tasks: Tasks,
    ) -> None:
        self._stream = stream
        self._begin = begin
        self._passes = passes
        self._tasks = tasks
        self._to_server: asyncio.Queue[pb.RequestPart] = asyncio.Queue()
        self._from_server: dict[int, asyncio.Queue[pb.ResponsePart]] = {}
        self.exchanges: dict[int, Exchange] = {}

    async def pass_requests(self, context: Any, upstream: Any) -> None:
        self._tasks.spawn(self._write(upstream))
        with suppress(grpc.aio.BaseError):
            while isinstance(frame := await context.read(), Message):
                for part in frame.parts:  # type: ignore[attr-defined]
                    if part.HasField("begin"):
                        method, self.exchanges[part.id] = await self._begin(part.begin)
                        self._from_server[part.id] = asyncio.Queue()
                        self._tasks.spawn(self._filter(part, method, self.exchanges[part.id]))
                        self._tasks.spawn(self._deliver(part.id, self.exchanges[part.id]))
                    else:
                        self.exchanges[part.id].ended |= part.cancel
                        self._to_server.put_nowait(part)

    async def take(self, frame: Any) -> None:
        if not frame.parts:
            self._stream.send(frame)
        for part in frame.parts:
            self._from_server[part.id].put_nowait(part)

    async def _write(self, upstream: Any) -> None:
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The other direction reports it.
            while True:
                await upstream.write(pb.MultiplexRequest(parts=[await self._to_server.get()]))

    async def _filter(self, first: pb.RequestPart, method: MethodDescriptor, exchange: Exchange) -> None:
        exchange.requests.append(request := GetMessageClass(method.input_type).FromString(first.begin.request))
        if not await self._passes(request, exchange):
            return
        first.begin.request = request.SerializeToString()
        self._to_server.put_nowait(first)
        while not exchange.ended:
            part = await self._from_server[first.id].get()
            if part.HasField("response"):
                if await self._passes(frame := GetMessageClass(method.output_type).FromString(part.response), exchange):
                    exchange.send(frame)
                else:
                    self._to_server.put_nowait(pb.RequestPart(id=first.id, taken_bytes=len(part.response)))
            if part.ended and not exchange.ended:
                exchange.end_with(part.error)

    async def _deliver(self, rpc_id: int, exchange: Exchange) -> None:
        while not isinstance(item := await exchange.outbox.get(), pb.Refusal):
            self._stream.send(
                pb.MultiplexResponse(parts=[pb.ResponsePart(id=rpc_id, response=item.SerializeToString())])
            )
        if item.code and not item.reason:
            self._stream.end_with(item)
        else:
            end = pb.ResponsePart(id=rpc_id, ended=True, error=item if item.code else None)
            self._stream.send(pb.MultiplexResponse(parts=[end]))
            self._to_server.put_nowait(pb.RequestPart(id=rpc_id, cancel=True))
