"""A gRPC proxy that records every frame, and lets a case lose, change and add frames."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2

from turnwire import TurnwireError
from turnwire import v1 as pb
from turnwire_server.conformance.exchange import Exchange
from turnwire_server.conformance.server import ServerProcess
from turnwire_server.conformance.shared_relay import SharedRelay
from turnwire_server.conformance.verdicts import wait_for
from turnwire_server.util.tasks import Tasks

M = TypeVar("M", bound=Message)
Filter = Callable[[M, "Exchange"], Awaitable[bool]]
"""Sees a frame on its way, and may change it. The frame goes on only if this returns True."""

_serialize = methodcaller("SerializeToString")
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # A case must see a frame that is too large.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 250),
    ("grpc.so_reuseport", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)


class Proxy(grpc.GenericRpcHandler):
    """Passes every RPC on to the server, through the filters that a case has added."""

    def __init__(self, server: ServerProcess) -> None:
        self.exchanges: list[Exchange] = []
        self.on_call: Callable[[Exchange], None] = lambda exchange: None
        """Sees each call as it begins, and may end it."""
        self._server = server
        self._filters: list[tuple[type[Message], Filter[Any]]] = []
        self._frames: list[Message] = []
        self._changed = asyncio.Condition()
        self._listener = grpc.aio.server(handlers=[self], options=_OPTIONS)
        self.port = self._listener.add_insecure_port("127.0.0.1:0")

    async def start(self) -> None:
        await self._listener.start()

    async def stop(self) -> None:
        await self._listener.stop(None)

    def calls(self, method: str) -> list[Exchange]:
        """The calls of the RPC with this name, oldest first."""
        return [each for each in self.exchanges if each.method == method]

    def frames(self, kind: type[M]) -> list[M]:
        """Every frame of this type that has reached the proxy, whether or not it went on."""
        return [frame for frame in self._frames if isinstance(frame, kind)]

    async def until(self, what: str, find: Callable[[], Any]) -> Any:
        """Waits until `find`, which is asked after every call and frame, returns something true."""
        async with self._changed:
            return await wait_for(what, self._changed.wait_for(find))

    async def first(self, what: str, kind: type[M], matches: Callable[[M], object]) -> M:
        """Waits until a frame that matches has reached the proxy, and returns it."""
        await self.until(what, lambda: any(map(matches, self.frames(kind))))
        return next(filter(matches, self.frames(kind)))

    def add_filter(self, kind: type[M], function: Filter[M]) -> None:
        self._filters.append((kind, function))

    def lose(self, kind: type[M], matches: Callable[[M], object], *, cut: bool = True) -> asyncio.Future[M]:
        """Drops the next frame that matches, and if `cut` ends its call with UNAVAILABLE. The future gives it."""
        lost: asyncio.Future[M] = asyncio.get_running_loop().create_future()

        async def drop(frame: M, exchange: Exchange) -> bool:
            if lost.done() or not matches(frame):
                return True
            lost.set_result(frame)
            if cut:
                exchange.end()
            return False

        self.add_filter(kind, drop)
        return lost

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        try:
            method = _method_at(details.method)
        except KeyError:
            return None
        # On the wire, every shape of call is a stream both ways.
        return grpc.stream_stream_rpc_method_handler(
            partial(self._relay, method), GetMessageClass(method.input_type).FromString, _serialize
        )

    async def _record(self, exchange: Exchange) -> None:
        self.exchanges.append(exchange)
        self.on_call(exchange)
        async with self._changed:
            self._changed.notify_all()

    async def _relay(self, method: MethodDescriptor, _: object, context: Any) -> None:
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        exchange = Exchange(method.name, authorization)
        pumps = Tasks()
        shared = None
        if method.name == "Multiplex":
            shared = SharedRelay(exchange, partial(self._begin_shared, authorization), self._passes, pumps)
        else:
            await self._record(exchange)
        async with grpc.aio.insecure_channel(self._server.address, _OPTIONS) as channel:
            path = f"/{method.containing_service.full_name}/{method.name}"
            upstream = channel.stream_stream(path, _serialize, GetMessageClass(method.output_type).FromString)()
            pumps.spawn(
                shared.pass_requests(context, upstream) if shared else self._pass_requests(context, upstream, exchange)
            )
            pumps.spawn(_read_responses(upstream, exchange, shared.take if shared else partial(self._pass, exchange)))
            try:
                while not isinstance(item := await exchange.outbox.get(), pb.Refusal):
                    await context.write(item)
                _set_status(context, item)
            except grpc.aio.BaseError:
                pass  # The SDK has gone.
            finally:
                for each in (exchange, *(shared.exchanges.values() if shared else ())):
                    each.ended = True
                await pumps.close()

    async def _begin_shared(self, authorization: str, begin: pb.BeginRpc) -> tuple[MethodDescriptor, Exchange]:
        method = _method_at(begin.method)
        if "authorization" in begin.metadata:  # A protobuf map's `pop` gives "" in place of a default.
            authorization = begin.metadata.pop("authorization")
        await self._record(exchange := Exchange(method.name, authorization))
        return method, exchange

    async def _pass_requests(self, context: Any, upstream: Any, exchange: Exchange) -> None:
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The other direction reports it.
            while isinstance(frame := await context.read(), Message):
                exchange.requests.append(frame)
                if await self._passes(frame, exchange):
                    await upstream.write(frame)
            await upstream.done_writing()

    async def _pass(self, exchange: Exchange, frame: Message) -> None:
        if await self._passes(frame, exchange):
            exchange.send(frame)

    async def _passes(self, frame: Message, exchange: Exchange) -> bool:
        if exchange.ended:
            return False
        self._frames.append(frame)
        async with self._changed:
            self._changed.notify_all()
        for kind, function in self._filters:
            if isinstance(frame, kind) and not await function(frame, exchange):
                return False
        return True


def _method_at(path: str) -> MethodDescriptor:
    return descriptor_pool.Default().FindMethodByName(path.lstrip("/").replace("/", "."))


async def _read_responses(upstream: Any, exchange: Exchange, take: Callable[[Message], Awaitable[None]]) -> None:
    with suppress(grpc.RpcError):
        while isinstance(frame := await upstream.read(), Message):
            await take(frame)
    trailers = dict(await upstream.trailing_metadata() or ())
    status = pb.Refusal(code=(await upstream.code()).value[0], message=await upstream.details())
    status.reason, status.field = trailers.get("turnwire-reason", ""), trailers.get("turnwire-field", "")
    exchange.end_with(status)


def _set_status(context: Any, ending: pb.Refusal) -> None:
    context.set_code(TurnwireError.from_refusal(ending).code)
    context.set_details(ending.message)
    if ending.reason:
        status = status_pb2.Status(code=ending.code, message=ending.message)
        info = error_details_pb2.ErrorInfo(domain="turnwire", reason=ending.reason, metadata={"field": ending.field})
        status.details.add().Pack(info)
        plain = (("turnwire-reason", ending.reason), ("turnwire-field", ending.field))
        context.set_trailing_metadata((("grpc-status-details-bin", status.SerializeToString()), *plain))
