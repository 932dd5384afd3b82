"""The SDK's I/O: a grpc.aio channel or a sync one, behind one async interface. All else is written once, above it."""

import asyncio
import queue
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Protocol

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from turnwire import v1 as pb
from turnwire._tracing import Tracing
from turnwire.errors import client_closed

Metadata = tuple[tuple[str, str], ...]

# Each RPC has a request type of its own, so a request says where it goes.
_METHODS = {
    GetMessageClass(method.input_type): method
    for request in (
        *(pb.RunRequest, pb.HostRequest, pb.GetSessionRequest, pb.MultiplexRequest),
        *(pb.EmitEventRequest, pb.RetryRunRequest, pb.EraseUserRequest, pb.PutAgentRequest),
    )
    for service in request.DESCRIPTOR.file.services_by_name.values()
    for method in service.methods
}


def path_of(request: type[Message]) -> str:
    method = _METHODS[request]
    return f"/{method.containing_service.full_name}/{method.name}"


def response_type_of(request: type[Message]) -> type[Message]:
    return GetMessageClass(_METHODS[request].output_type)


class Stream(Protocol):
    """The responses of one streaming RPC."""

    async def read(self) -> Any:
        """The next response, or None after the last."""

    def cancel(self) -> None: ...


class TwoWayStream(Stream, Protocol):
    """A stream that also sends whatever is put in its `outbox`."""

    outbox: "asyncio.Queue[Message] | queue.SimpleQueue[Message | None]"


class Wire(Protocol):
    """A gRPC channel, as the rest of the SDK uses it."""

    def channel(self, *interceptors: object) -> Any:
        """The channel under it. An async one with interceptors is a new one."""

    async def unary(self, request: Message, metadata: Metadata, timeout: float | None) -> Any: ...

    def listen(self, request: Message, metadata: Metadata) -> Stream:
        """Sends one request, closes the sending half, and reads responses."""

    def converse(self, request: type[Message], metadata: Metadata) -> TwoWayStream: ...

    async def close(self) -> None: ...


class Authorized:
    """A channel for generated stubs, sync or async, whose calls carry the client's token."""

    def __init__(self, channel: Any, metadata: Callable[[], Metadata]) -> None:
        self._channel = channel
        self._metadata = metadata

    def __getattr__(self, shape: str) -> Callable[..., Any]:
        make = getattr(self._channel, shape)
        return lambda *args, **kwargs: partial(self._call, make(*args, **kwargs))

    def _call(self, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        return method(*args, **{"metadata": self._metadata(), **kwargs})


class _Methods:
    """A channel's RPCs, by their shapes and the types of their requests."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self._methods: dict[tuple[str, type[Message]], Any] = {}

    def get(self, shape: str, request: type[Message]) -> Any:
        if (shape, request) not in self._methods:
            path, parse = path_of(request), response_type_of(request).FromString
            self._methods[shape, request] = getattr(self.channel, shape)(path, request.SerializeToString, parse)
        return self._methods[shape, request]


class AsyncWire:
    """A `Wire` over a grpc.aio channel, which is opened when it is first used."""

    def __init__(self, open_channel: Callable[..., grpc.aio.Channel], tracing: Tracing | None) -> None:
        self._open_channel = open_channel
        self._tracers = tracing.aio_interceptors() if tracing else []
        self._opened: list[grpc.aio.Channel] = []

    @cached_property
    def _methods(self) -> _Methods:
        # Opened at first use, because it binds to the running loop.
        return _Methods(self._open())

    def _open(self, *interceptors: object) -> grpc.aio.Channel:
        self._opened.append(self._open_channel(interceptors=[*self._tracers, *interceptors]))
        return self._opened[-1]

    def channel(self, *interceptors: object) -> Any:
        return self._open(*interceptors) if interceptors else self._methods.channel

    async def unary(self, request: Message, metadata: Metadata, timeout: float | None) -> Any:
        method = self._methods.get("unary_unary", type(request))
        return await _unless_closed(method(request, metadata=metadata, timeout=timeout))

    def listen(self, request: Message, metadata: Metadata) -> Stream:
        # On the wire this is the same as a bidirectional call. But when a write to one of those races
        # with its refusal, grpc.aio replaces the server's status with INTERNAL (grpc#36066).
        return _AsyncStream(self._methods.get("unary_stream", type(request))(request, metadata=metadata))

    def converse(self, request: type[Message], metadata: Metadata) -> TwoWayStream:
        return _AsyncTwoWayStream(self._methods.get("stream_stream", request)(metadata=metadata))

    async def close(self) -> None:
        for channel in self._opened:
            await channel.close()
            # gRPC's own task for each cancelled call ends a moment later, and offers nothing to wait on.
            await asyncio.sleep(0.01)


def task_was_cancelled() -> bool:
    """Tells a cancellation of this task from a CancelledError that something it awaited let out."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def _unless_closed(pending: Awaitable[Any]) -> Any:
    """grpc.aio reports a closed channel as CancelledError, in a task that nobody cancelled."""
    try:
        return await pending
    except asyncio.CancelledError:
        if task_was_cancelled():
            raise
        raise client_closed() from None


class _AsyncStream:
    """A `Stream` over a grpc.aio call."""

    def __init__(self, call: Any) -> None:
        self._call = call

    async def read(self) -> Any:
        response = await _unless_closed(self._call.read())
        return response if isinstance(response, Message) else None

    def cancel(self) -> None:
        self._call.cancel()


class _AsyncTwoWayStream(_AsyncStream):
    """A `TwoWayStream` over a grpc.aio call, with a task that writes its outbox."""

    def __init__(self, call: Any) -> None:
        super().__init__(call)
        self.outbox: Any = asyncio.Queue()
        self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # The reader reports it.
            while True:
                await self._call.write(await self.outbox.get())

    def cancel(self) -> None:
        super().cancel()
        self._writer.cancel()


class SyncWire:
    """Waits on a sync channel in threads. grpc.aio does not take well to a second event loop in a process."""

    def __init__(self, channel: grpc.Channel, tracing: Tracing | None) -> None:
        self._untraced = _Methods(channel)
        self._methods = _Methods(tracing.intercept(channel)) if tracing else self._untraced

    def channel(self, *interceptors: object) -> Any:
        return self._methods.channel

    async def unary(self, request: Message, metadata: Metadata, timeout: float | None) -> Any:
        call = self._methods.get("unary_unary", type(request)).future(request, metadata=metadata, timeout=timeout)
        try:
            return await from_a_thread(call.result)
        finally:
            call.cancel()

    def listen(self, request: Message, metadata: Metadata) -> Stream:
        # Not unary_stream: OpenTelemetry wraps those in a generator, which cannot be cancelled.
        return _SyncStream(self._methods.get("stream_stream", type(request))(iter([request]), metadata=metadata))

    def converse(self, request: type[Message], metadata: Metadata) -> TwoWayStream:
        return _SyncTwoWayStream(partial(self._untraced.get("stream_stream", request), metadata=metadata))

    async def close(self) -> None:
        self._untraced.channel.close()


def from_a_thread(get: Callable[[], object]) -> asyncio.Future[Any]:
    """What a blocking function returns or raises."""
    answer = asyncio.get_running_loop().create_future()
    _in_thread(partial(_deliver, answer, get))
    return answer


def _in_thread(work: Callable[[], None]) -> None:
    # A daemon, unlike an executor's threads, so that a program which never closes its client can still exit.
    threading.Thread(target=work, name="turnwire-call", daemon=True).start()


def _deliver(future: asyncio.Future[Any], get: Callable[[], object]) -> None:
    """Blocks this thread on `get`, and hands its outcome to the future's loop."""
    try:
        settle = partial(future.set_result, get())
    except StopIteration as error:  # A future cannot hold one.
        settle = partial(future.set_exception, RuntimeError(repr(error)))
    except Exception as error:
        settle = partial(future.set_exception, error)
    with suppress(RuntimeError):  # The loop is closed, so nobody waits.
        future.get_loop().call_soon_threadsafe(lambda: future.done() or settle())


class _SyncStream:
    """A `Stream` over a blocking call, with a thread that reads it."""

    def __init__(self, call: Any) -> None:
        self._call = call
        reads = self._reads = queue.SimpleQueue[asyncio.Future[Any] | None]()

        def serve_reads() -> None:
            for future in iter(reads.get, None):
                _deliver(future, partial(next, call, None))

        _in_thread(serve_reads)
        # Also ends the thread, and with it the call, of a watch that is dropped unclosed.
        self._end_thread = weakref.finalize(self, reads.put, None)

    async def read(self) -> Any:
        future = asyncio.get_running_loop().create_future()
        self._reads.put(future)
        return await future

    def cancel(self) -> None:
        self._call.cancel()
        self._end_thread()


class _SyncTwoWayStream(_SyncStream):
    """A `TwoWayStream` over a blocking call, which gRPC feeds from the outbox."""

    def __init__(self, method: Callable[[Iterator[object]], Any]) -> None:
        self.outbox: Any = queue.SimpleQueue()
        super().__init__(method(iter(self.outbox.get, None)))

    def cancel(self) -> None:
        super().cancel()
        self.outbox.put(None)
