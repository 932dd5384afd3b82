"""The client's one Multiplex stream, which carries its runs, their commands and all else that waits for them."""

import asyncio
import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from copy import copy
from typing import Any

import grpc
from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire._tracing import Tracing
from turnwire._wire import Metadata, Stream, TwoWayStream, Wire, path_of, response_type_of
from turnwire.errors import TurnwireError, client_closed

CARRIED = frozenset({pb.RunRequest, pb.SendRequest, pb.AskRequest, pb.InvokeRequest, pb.WatchRequest})
MAX_REQUEST_BYTES = 1 << 20
"""A larger request has an RPC of its own, since every abort would wait for its upload."""
FRAME_BYTES = 64 << 10
TELL_TAKEN_BYTES = 64 << 10
QUIET_SECONDS = 10
"""A proxy may end a stream whose client sends nothing."""
Spawn = Callable[[Coroutine[Any, Any, None], Context], object]


class Multiplexer:
    """Begins RPCs on the newest stream, and opens one when there is none."""

    def __init__(self, spawn: Spawn, tracing: Tracing | None) -> None:
        self._spawn = spawn
        self._tracing = tracing
        self._newest: _SharedStream | None = None

    def begin(self, wire: Wire, request: Message, metadata: Metadata) -> Stream:
        shared = self._newest
        if shared is None or shared.is_retired:
            shared = self._newest = _SharedStream(wire.converse(pb.MultiplexRequest, metadata), metadata)
            # In an empty context: the stream serves every run, and must not carry the first one's variables.
            self._spawn(shared.serve(), Context())
        data = request.SerializeToString()
        if len(data) > MAX_REQUEST_BYTES:
            return wire.listen(request, metadata)  # The shared stream is open first, so commands have their way.
        begin = pb.BeginRpc(method=path_of(type(request)), request=data, metadata=dict(metadata))
        inbox = _Inbox(metadata, self._tracing.begin_rpc(begin) if self._tracing else None)
        return _Rpc(shared, shared.begin(begin, inbox), inbox, response_type_of(type(request)).FromString)


class _Inbox:
    """The responses of one RPC that have not been read. The server sends only so many."""

    def __init__(self, metadata: Metadata, end_span: Callable[[TurnwireError | None], None] | None) -> None:
        self.metadata = metadata
        self.responses: deque[bytes] = deque()
        self.waiter: asyncio.Future[None] | None = None
        self.has_ended = False
        self.error: TurnwireError | None = None
        self._end_span = end_span

    def wake(self) -> None:
        if self.waiter is not None and not self.waiter.done():
            self.waiter.set_result(None)

    def end(self, error: TurnwireError | None) -> None:
        self.has_ended = True
        self.error = error
        self.wake()
        if self._end_span:
            self._end_span(error)


class _SharedStream:
    """One call of Multiplex, and the RPCs on it."""

    def __init__(self, stream: TwoWayStream, metadata: Metadata) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_retired = False
        """It takes no new RPC."""
        self._stream = stream
        self._metadata = metadata
        self._ids = itertools.count(1)
        self._inboxes: dict[int, _Inbox] = {}
        self._unsent: list[pb.RequestPart] = []
        self._is_accepted = False
        self._sent_at = time.monotonic()

    def begin(self, begin: pb.BeginRpc, inbox: _Inbox) -> int:
        rpc_id = next(self._ids)
        self._inboxes[rpc_id] = inbox
        self.send(pb.RequestPart(id=rpc_id, begin=begin))
        return rpc_id

    def cancel(self, rpc_id: int) -> None:
        if inbox := self._inboxes.pop(rpc_id, None):
            inbox.end(None)
            self.send(pb.RequestPart(id=rpc_id, cancel=True))

    def send(self, part: pb.RequestPart) -> None:
        """A frame costs far more than its bytes, so parts that come in one turn of the loop share one."""
        if self._is_accepted and not self._unsent:
            self.loop.call_soon(self._flush)
        self._unsent.append(part)

    def _flush(self) -> None:
        frame, size = pb.MultiplexRequest(), 0
        for part in self._unsent:
            if size > FRAME_BYTES:
                self._stream.outbox.put_nowait(frame)
                frame, size = pb.MultiplexRequest(), 0
            frame.parts.append(part)
            size += part.ByteSize() + 100  # Which also keeps a frame under its limit of parts.
        self._stream.outbox.put_nowait(frame)
        self._unsent.clear()
        self._sent_at = time.monotonic()

    async def serve(self) -> None:
        error = client_closed()
        try:
            while (frame := await self._stream.read()) is not None:
                # A write that races with a refusal hides it (grpc#36066), so none comes before the first frame.
                if not self._is_accepted or time.monotonic() - self._sent_at > QUIET_SECONDS:
                    self._is_accepted = True
                    self._flush()
                self._receive(frame)
            error = _broken("it ended")
        except (grpc.RpcError, TurnwireError) as failure:
            error = TurnwireError.from_rpc(failure)
        finally:
            self.is_retired = True
            self._stream.cancel()
            while self._inboxes:
                _, inbox = self._inboxes.popitem()
                is_others = error.reason not in ("", "CLIENT_CLOSED") and inbox.metadata != self._metadata
                inbox.end(_broken(f"its token was refused: {error}") if is_others else copy(error))

    def _receive(self, frame: pb.MultiplexResponse) -> None:
        for part in frame.parts[:]:
            if (inbox := self._inboxes.get(part.id)) is None:
                continue
            if not part.ended:
                inbox.responses.append(part.response)
                inbox.wake()
                continue
            if part.HasField("response"):
                inbox.responses.append(part.response)
            error = TurnwireError.from_refusal(part.error) if part.HasField("error") else None
            if error and part.HasField("retry_after_seconds"):
                error.retry_after = part.retry_after_seconds
            self.is_retired |= part.error.reason == "SHUTTING_DOWN"
            self._inboxes.pop(part.id).end(error)


def _broken(cause: str) -> TurnwireError:
    return TurnwireError(f"the shared stream broke: {cause}", grpc.StatusCode.UNAVAILABLE)


class _Rpc:
    """A `Stream` on the shared one."""

    def __init__(self, shared: _SharedStream, rpc_id: int, inbox: _Inbox, parse: Callable[[bytes], Any]) -> None:
        self._shared = shared
        self._id = rpc_id
        self._inbox = inbox
        self._parse = parse
        self._taken_bytes = 0
        self._on_drop = weakref.finalize(self, _cancel_soon, shared, rpc_id)  # For a watch that is dropped unclosed.

    async def read(self) -> Any:
        inbox = self._inbox
        while not inbox.responses:
            if inbox.error:
                raise inbox.error
            if inbox.has_ended:
                return None
            inbox.waiter = self._shared.loop.create_future()
            await inbox.waiter
        data = inbox.responses.popleft()
        self._taken_bytes += len(data)
        if self._taken_bytes >= TELL_TAKEN_BYTES and not inbox.has_ended:
            self._shared.send(pb.RequestPart(id=self._id, taken_bytes=self._taken_bytes))
            self._taken_bytes = 0
        return self._parse(data)

    def cancel(self) -> None:
        self._on_drop.detach()
        self._shared.cancel(self._id)


def _cancel_soon(shared: _SharedStream, rpc_id: int) -> None:
    with suppress(RuntimeError):  # The loop is closed.
        shared.loop.call_soon_threadsafe(shared.cancel, rpc_id)
