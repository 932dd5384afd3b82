"""The Connect protocol (connectrpc.com/docs/protocol), for every unary and server-streaming RPC."""

import asyncio
import struct
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import orjson
from google.protobuf import json_format
from google.protobuf.message import Message
from grpc import StatusCode
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from turnwire_server.api.api import Api, Rpc
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.grpc.requests import parse
from turnwire_server.api.http.callers import caller_of, read_body
from turnwire_server.api.http.compression import names_gzip, unpacked
from turnwire_server.api.http.request_checks import checked_json, media_type, unsupported_media_type
from turnwire_server.api.http.responses import Write, error_json, streamed
from turnwire_server.policy.caller import Caller
from turnwire_server.util import long_work
from turnwire_server.util.errors import Refused, invalid

_ENVELOPE = struct.Struct(">BI")
"""What precedes each message of a stream: its flags and its length."""
_COMPRESSED = 1
_END_OF_STREAM = 2


def connect_routes(api: Api, authenticator: Authenticator) -> Iterator[Route]:
    """The routes `POST /turnwire.v1.SERVICE/METHOD`."""
    for rpc in api.rpcs:
        method = rpc.descriptor
        serve = _refuse if method.client_streaming else _stream if method.server_streaming else _unary
        yield Route(rpc.path, partial(serve, api, authenticator, rpc), methods=["POST"])
    yield Route("/{package}.{service}/{method}", _unknown, methods=["POST"])


async def _unary(api: Api, authenticator: Authenticator, rpc: Rpc, request: Request) -> Response:
    caller = await caller_of(request, authenticator)
    api.authorize(caller, rpc)
    kind = _accepted(request, "application/json", "application/proto")
    with api.open_request(caller):
        async with AsyncExitStack() as held, _deadline(request):
            response = await api.call(caller, await _read(api, caller, rpc, request, held), held)
    return Response(_encode(response, kind), media_type=kind)


async def _stream(api: Api, authenticator: Authenticator, rpc: Rpc, request: Request) -> ASGIApp:
    kind = _accepted(request, "application/connect+json", "application/connect+proto")

    async def produce(write: Write) -> None:
        def take(frame: Message) -> Awaitable[None]:
            return write(_enveloped(_encode(frame, kind)))

        # The protocol wants the status 200 even for a refusal, which then ends the stream.
        await write(b"")
        caller = await caller_of(request, authenticator)
        api.authorize(caller, rpc)
        with api.open_request(caller):
            async with AsyncExitStack() as held, _deadline(request):
                await api.stream(caller, await _read(api, caller, rpc, request, held), take, held=held)
            await write(_enveloped(b"{}", _END_OF_STREAM))

    def encode_error(error: Refused) -> bytes:
        return _enveloped(orjson.dumps({"error": error_json(error)}), _END_OF_STREAM)

    return streamed(produce, encode_error, {"content-type": kind})


async def _refuse(api: Api, authenticator: Authenticator, rpc: Rpc, request: Request) -> Response:
    await caller_of(request, authenticator)
    problem = f"{rpc.descriptor.name} streams both ways, which takes gRPC; over HTTP, use Send and Watch"
    raise Refused(StatusCode.UNIMPLEMENTED, "NEEDS_GRPC", problem)


async def _unknown(request: Request) -> Response:
    raise Refused(StatusCode.UNIMPLEMENTED, "UNKNOWN_RPC", f"this server has no RPC {request.scope['path'][:200]!r}")


def _accepted(request: Request, *kinds: str) -> str:
    if (kind := media_type(request.headers)) not in kinds:
        raise unsupported_media_type(kinds)
    return kind


async def _read(api: Api, caller: Caller, rpc: Rpc, request: Request, held: AsyncExitStack) -> Message:
    if rpc.descriptor.server_streaming:
        data = await api.intake.read_body(caller, await _only_message(request), None, held)
    else:
        data = await read_body(api, caller, request, held)
    return await _decode(rpc.request_type, data, media_type(request.headers))


async def _decode(request_type: type[Message], data: bytes, kind: str) -> Message:
    if kind.endswith("proto"):
        return await parse(request_type, data)
    try:
        text = checked_json(data).decode()
        if not text.lstrip().startswith("{"):
            raise invalid("request", "send a JSON object, such as {}")
        return await long_work.run(partial(json_format.Parse, text, request_type()))
    except (json_format.ParseError, UnicodeDecodeError) as error:
        raise invalid("request", " ".join(str(error)[:1000].split()).encode(errors="replace").decode()) from None


def _encode(message: Message, kind: str) -> bytes:
    return message.SerializeToString() if kind.endswith("proto") else orjson.dumps(json_format.MessageToDict(message))


def _enveloped(data: bytes, flags: int = 0) -> bytes:
    return _ENVELOPE.pack(flags, len(data)) + data


async def _only_message(request: Request) -> AsyncIterator[bytes]:
    """The pieces of the message in a streaming RPC's request."""
    allowed_flags = (0, _COMPRESSED) if names_gzip(request, "Connect-Content-Encoding") else (0,)
    advice = "send one message, after a zero byte (or 1, with Connect-Content-Encoding) and its length in four bytes"
    pieces = request.stream()
    start = b""
    while len(start) < _ENVELOPE.size and (piece := await anext(pieces, b"")):
        start += piece
    if len(start) < _ENVELOPE.size or start[0] not in allowed_flags:
        raise invalid("request", advice)
    flags, length = _ENVELOPE.unpack_from(start)

    async def message() -> AsyncIterator[bytes]:
        received = len(start) - _ENVELOPE.size
        yield start[_ENVELOPE.size :]
        async for piece in pieces:
            received += len(piece)
            yield piece
        if received != length:
            raise invalid("request", advice)

    return unpacked(message()) if flags else message()


@asynccontextmanager
async def _deadline(request: Request) -> AsyncIterator[None]:
    text = request.headers.get("connect-timeout-ms")
    if text is not None and not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise invalid("Connect-Timeout-Ms", "give a whole number of up to 10 digits")
    try:
        async with asyncio.timeout(None if text is None else int(text) / 1000) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise Refused(StatusCode.DEADLINE_EXCEEDED, "DEADLINE_EXCEEDED", f"the {text} ms have passed") from None
