"""The client's one Multiplex stream, which carries its runs, their commands and all else that waits for them."""

import asyncio
import itertools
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
from turnwire._wire import Metadata, Stream, Wire, path_of, response_type_of
from turnwire.errors import TurnwireError, client_closed

CARRIED = frozenset({pb.RunRequest, pb.SendRequest, pb.AskRequest, pb.InvokeRequest, pb.WatchRequest})
MAX_REQUEST_BYTES = 1 << 20
"""A larger request has an RPC of its own, since every abort would wait for its upload."""
FRAME_BYTES = 64 << 10
TELL_TAKEN_BYTES = 64 << 10
CHECK_SECONDS = 10
"""The server sends a frame at least this often."""
MAX_SILENT_CHECKS = 4
"""A proxy answers pings itself, so only silence shows that the server behind it has vanished."""
_ABOUT_A_TOKEN = {grpc.StatusCode[name] for name in ("UNAUTHENTICATED", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED")}
Spawn = Callable[[Coroutine[Any, Any, None], Context], asyncio.Task[None]]


class Multiplexer:
    """Begins RPCs on the newest stream, and opens one when there is none."""

    def __init__(self, spawn: Spawn, tracing: Tracing | None) -> None:
        self._spawn = spawn
        self._tracing = tracing
        self._newest: _SharedStream | None = None

    def begin(self, wire: Wire, request: Message, metadata: Metadata) -> Stream:
        shared = self._newest
        if shared is None or shared.is_retired:
            # In an empty context: the stream serves every run, and must not carry the first one's variables.
            shared = self._newest = Context().run(_SharedStream, wire, metadata, self._spawn)
        data = request.SerializeToString()
        if len(data) > MAX_REQUEST_BYTES:
            shared.large_rpcs.add(stream := wire.listen(request, metadata))
            return stream
        # A gateway may replace the stream's header, and cannot see these.
        own = None if metadata == shared.metadata else dict(metadata)
        begin = pb.BeginRpc(method=path_of(type(request)), request=data, metadata=own)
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

    def __init__(self, wire: Wire, metadata: Metadata, spawn: Spawn) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_retired = False
        """It takes no new RPC."""
        self.metadata = metadata
        self.large_rpcs = weakref.WeakSet[Stream]()
        """They keep it open: they may use up a connection's streams, and their commands need a way."""
        self._stream = wire.converse(pb.MultiplexRequest, metadata)
        self._ids = itertools.count(1)
        self._inboxes: dict[int, _Inbox] = {}
        self._unsent: list[pb.RequestPart] = []
        self._is_accepted = False
        self._was_used = False
        self._silent_checks = 0
        self._next_check = self.loop.call_later(CHECK_SECONDS, self._check)
        self._reader = spawn(self._read(), Context())
        # Not a `finally`, which a task that is cancelled before its first step never reaches.
        self._reader.add_done_callback(lambda _: self._end(client_closed()))

    def begin(self, begin: pb.BeginRpc, inbox: _Inbox) -> int:
        rpc_id = next(self._ids)
        self._inboxes[rpc_id] = inbox
        self._was_used = True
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

    def _check(self) -> None:
        """Ends a stream that is dead, or unused: that one would count against its user's limit, and never be freed."""
        self._next_check = self.loop.call_later(CHECK_SECONDS, self._check)
        self._silent_checks += 1
        if self._silent_checks > MAX_SILENT_CHECKS:
            self._end(_broken(f"the server sent nothing for {MAX_SILENT_CHECKS * CHECK_SECONDS:g} s"))
        elif not (self._inboxes or self._was_used or self.large_rpcs):
            self._end(_broken("it was unused"))
        elif self._is_accepted:
            self._flush()  # A proxy may end a stream whose client sends nothing.
        self._was_used = False

    async def _read(self) -> None:
        try:
            while (frame := await self._stream.read()) is not None:
                # A write that races with a refusal hides it (grpc#36066), so none comes before the first frame.
                if not self._is_accepted:
                    self._is_accepted = True
                    self._flush()
                self._silent_checks = 0
                self._receive(frame)
            self._end(_broken("it ended"))
        except (grpc.RpcError, TurnwireError) as failure:
            error = TurnwireError.from_rpc(failure)
            self._end(_too_old(error) if error.code is grpc.StatusCode.UNIMPLEMENTED else error)

    def _end(self, error: TurnwireError) -> None:
        self.is_retired = True
        self._next_check.cancel()
        self._reader.cancel()
        self._stream.cancel()
        self._unsent.clear()
        inboxes, self._inboxes = self._inboxes, {}
        for inbox in inboxes.values():
            is_others = error.code in _ABOUT_A_TOKEN and inbox.metadata != self.metadata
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


def _too_old(error: TurnwireError) -> TurnwireError:
    remedy = "upgrade the server before this SDK, and let any proxy pass that service on"
    return TurnwireError(f"the server has no turnwire.v1.MultiplexService: {remedy} ({error})", error.code)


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
