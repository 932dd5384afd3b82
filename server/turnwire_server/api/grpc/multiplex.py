"""The Multiplex stream: many RPCs of one client on one gRPC stream, each through the handler that it always has."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import grpc
from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.api.api import Api, Rpc
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.grpc.requests import caller_of, parse
from turnwire_server.api.refusals import FAULTS, as_refused, refusal_of, resend_after
from turnwire_server.api.stream import Context, Stream
from turnwire_server.policy.allowances import LARGE_BYTES
from turnwire_server.telemetry import Telemetry
from turnwire_server.util.errors import Refused, invalid, over_limit, shutting_down

METHOD = pb.MultiplexRequest.DESCRIPTOR.file.services_by_name["MultiplexService"].methods[0]
WINDOW_BYTES = 256 << 10
"""Of one RPC's responses that its caller has not taken. So one that is not read, or replays, holds up no other."""
FRAME_BYTES = 64 << 10
"""Responses share a frame up to this size, and a larger one goes alone."""
PART_BYTES = 16
"""About what a part adds to its response."""
MAX_REQUEST_FRAME_BYTES = 2 << 20
MAX_PARTS = 1000
MAX_OPEN_RPCS = 50_000
MAX_METADATA_ENTRIES = 200
MAX_METADATA_CHARACTERS = 32 << 10
MAX_SILENT_SECONDS = 10
"""Whatever the config's heartbeat, so that a caller can tell a dead stream by its silence."""


class Multiplexer:
    """Serves the Multiplex streams of one listener."""

    def __init__(self, api: Api, authenticator: Authenticator, telemetry: Telemetry) -> None:
        self.api = api
        self.authenticator = authenticator
        self.telemetry = telemetry
        self.rpcs = {rpc.path: rpc for rpc in api.rpcs if rpc.request_type is not pb.HostRequest}
        self.is_draining = False
        self._streams: set[_SharedStream] = set()

    async def serve(self, context: Context) -> None:
        caller = await caller_of(context, self.authenticator)
        shared = _SharedStream(self, context, bool(caller.end_user))
        heartbeat_seconds = min(self.api.heartbeat_seconds, MAX_SILENT_SECONDS)
        with self.api.open_two_way_stream(caller):
            async with (
                self.authenticator.until_revoked(caller),
                Stream(context.write, context, None, METHOD, heartbeat_seconds) as stream,
            ):
                self._streams.add(shared)
                try:
                    await shared.serve(stream)
                finally:
                    self._streams.remove(shared)

    def drain(self) -> None:
        """As gRPC does with a connection: no RPC begins, and each stream ends with its last."""
        self.is_draining = True
        for shared in self._streams:
            shared.outbox.changed.set()


class _Outbox:
    """The frames that wait for the stream. Responses that come in one turn of the loop share one."""

    def __init__(self) -> None:
        self.frames: deque[pb.MultiplexResponse] = deque()
        self.changed = asyncio.Event()
        self._has_room = asyncio.Event()
        self._last_size = 0
        self._line: OrderedDict[asyncio.Future[None], int] = OrderedDict()
        """The responses that wait for their turn, and their sizes."""

    @property
    def is_full(self) -> bool:
        return len(self.frames) > 1 or bool(self._line)

    async def turn(self, response: Message) -> None:
        self._line[turn := asyncio.get_running_loop().create_future()] = response.ByteSize() + PART_BYTES
        try:
            await turn
        finally:
            self._line.pop(turn, None)

    def call_next(self) -> bool:
        """Wakes one frame's worth of the line, if there is one. Waking all for each frame would be quadratic."""
        size = 0
        while self._line and size < FRAME_BYTES:
            turn, more = self._line.popitem(last=False)
            if not turn.cancelled():
                turn.set_result(None)
                size += more
        return size > 0

    async def room(self) -> None:
        """For the reader, which stays out of the line so that an abort does not wait behind responses."""
        while len(self.frames) > 1:
            self._has_room.clear()
            await self._has_room.wait()

    def add(self, rpc_id: int, response: bytes | None) -> pb.ResponsePart:
        return self._frame_for(len(response or b"") + PART_BYTES).parts.add(id=rpc_id, response=response)

    def refuse(self, rpc_id: int, error: Refused) -> None:
        end = pb.ResponsePart(id=rpc_id, ended=True, error=refusal_of(error), retry_after_seconds=resend_after(error))
        self._frame_for(end.ByteSize()).parts.append(end)

    def _frame_for(self, size: int) -> pb.MultiplexResponse:
        self._last_size += size
        if not self.frames or self._last_size > FRAME_BYTES:
            self.frames.append(pb.MultiplexResponse())
            self._last_size = size
            self.changed.set()
        return self.frames[-1]

    def take(self) -> pb.MultiplexResponse:
        self._has_room.set()
        return self.frames.popleft()


def _characters(metadata: Mapping[str, str]) -> int:
    return sum(len(key) + len(value) for key, value in metadata.items())


@dataclass(slots=True)
class _OpenRpc:
    """An RPC that has begun, and how far its caller is behind."""

    id: int
    outbox: _Outbox
    untaken_bytes: int = 0
    taken: asyncio.Event | None = None

    def has_room(self) -> bool:
        return self.untaken_bytes < WINDOW_BYTES and not self.outbox.is_full

    def put(self, frame: Message) -> None:
        data = frame.SerializeToString()
        self.untaken_bytes += len(data)
        self.outbox.add(self.id, data)

    async def write(self, frame: Message) -> None:
        while self.untaken_bytes >= WINDOW_BYTES:
            self.taken = asyncio.Event()
            await self.taken.wait()
        if self.outbox.is_full:
            await self.outbox.turn(frame)
        self.put(frame)


class _SharedStream:
    """One call of Multiplex. One task reads it, one writes it, and each RPC has its own."""

    def __init__(self, server: Multiplexer, context: Context, is_end_users: bool) -> None:
        self.outbox = _Outbox()
        self._server = server
        self._context = context
        self._is_end_users = is_end_users
        self._open: dict[int, tuple[_OpenRpc, asyncio.Task[None]]] = {}

    async def serve(self, stream: Stream) -> NoReturn:
        outbox = self.outbox
        await stream.write(pb.MultiplexResponse())
        reader = asyncio.create_task(self._read(stream))
        reader.add_done_callback(lambda _: outbox.changed.set())
        try:
            while not reader.done():
                if outbox.frames:
                    await stream.write(outbox.take())
                elif outbox.call_next():
                    await asyncio.sleep(0)
                elif self._server.is_draining and not self._open:
                    raise shutting_down()
                else:
                    outbox.changed.clear()
                    await outbox.changed.wait()
            reader.result()
            raise Refused(grpc.StatusCode.CANCELLED, "HALF_CLOSED", "keep your half of a Multiplex stream open")
        finally:
            reader.cancel()
            for _, task in self._open.values():
                task.cancel()

    async def _read(self, stream: Stream) -> None:
        async for data in stream.requests():
            if len(data) > MAX_REQUEST_FRAME_BYTES:
                raise over_limit("a Multiplex frame holds up to 2 MiB; give a larger request an RPC of its own")
            if len(parts := (await parse(pb.MultiplexRequest, data)).parts) > MAX_PARTS:
                raise over_limit(f"a Multiplex frame holds up to {MAX_PARTS} parts")
            for part in parts:
                self._act_on(part)
                if self._is_end_users:
                    await asyncio.sleep(0)  # Or a frame of begins, each with a token to check, holds up other runs.
            parts = part = data = None  # type: ignore[assignment]  # The next frame may never come.
            await self.outbox.room()

    def _act_on(self, part: pb.RequestPart) -> None:
        if part.HasField("begin"):
            if part.id in self._open:
                raise invalid("parts.id", f"RPC {part.id} has already begun")
            call, begin = _OpenRpc(part.id, self.outbox), part.begin
            try:
                rpc = self._accepted(begin)
            except Refused as refusal:
                self.outbox.refuse(call.id, refusal)
                return
            task = asyncio.create_task(self._answer(call, rpc, dict(begin.metadata), [begin.request]))
            task.add_done_callback(partial(self._forget, call.id))
            self._open[call.id] = call, task
        elif part.id in self._open:
            call, task = self._open[part.id]
            call.untaken_bytes = max(call.untaken_bytes - part.taken_bytes, 0)
            if part.cancel:
                task.cancel()
            elif call.taken:
                call.taken.set()

    def _forget(self, rpc_id: int, _: object) -> None:
        del self._open[rpc_id]
        self.outbox.changed.set()

    async def _answer(self, call: _OpenRpc, rpc: Rpc, metadata: Mapping[str, str], request: list[bytes]) -> None:
        """`request` is in a list so that it can be let go of: the RPC may last for days."""
        try:
            with self._server.telemetry.rpc(rpc.path, metadata):
                response = await self._make(call, rpc, metadata.get("authorization"), request)
            self.outbox.add(call.id, response).ended = True
        except FAULTS as fault:
            self.outbox.refuse(call.id, as_refused(fault))

    def _accepted(self, begin: pb.BeginRpc) -> Rpc:
        method, metadata = begin.method, begin.metadata
        if self._server.is_draining:
            raise shutting_down()
        if len(self._open) >= MAX_OPEN_RPCS:
            raise over_limit(f"a Multiplex stream carries up to {MAX_OPEN_RPCS} RPCs at once")
        if len(metadata) > MAX_METADATA_ENTRIES or _characters(metadata) > MAX_METADATA_CHARACTERS:
            raise over_limit(f"an RPC's metadata holds up to {MAX_METADATA_ENTRIES} entries and 32 KiB")
        if (rpc := self._server.rpcs.get(method)) is None:
            raise Refused(grpc.StatusCode.UNIMPLEMENTED, "UNKNOWN_RPC", f"Multiplex carries no RPC {method[:200]!r}")
        return rpc

    async def _make(self, call: _OpenRpc, rpc: Rpc, authorization: str | None, request: list[bytes]) -> bytes | None:
        """Returns a unary RPC's response."""
        api = self._server.api
        caller = await caller_of(self._context, self._server.authenticator, authorization)
        api.authorize(caller, rpc)
        with api.open_request(caller):
            async with AsyncExitStack() as held:
                if len(request[0]) > LARGE_BYTES:
                    await api.intake.wait_for_room(caller, len(request[0]), held)
                if rpc.descriptor.server_streaming:
                    await api.stream(caller, await parse(rpc.request_type, request.pop()), call.write, None, held, call)
                    return None
                response: Message = await api.call(caller, await parse(rpc.request_type, request.pop()), held)
            if self.outbox.is_full:
                await self.outbox.turn(response)
            return response.SerializeToString()
