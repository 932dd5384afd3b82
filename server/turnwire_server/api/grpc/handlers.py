"""Serves the API's handlers over gRPC, and turns their refusals into statuses."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf import message_factory
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

from turnwire_server.api.api import Api, Rpc
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.grpc import multiplex
from turnwire_server.api.grpc.requests import caller_of, parse
from turnwire_server.api.refusals import FAULTS, as_refused, error_info, refusal_of, resend_after
from turnwire_server.api.stream import Context
from turnwire_server.policy.caller import Caller, Scope
from turnwire_server.util.errors import Refused

Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])
FIRST_FRAME_SECONDS = 120


def needs(*any_of: Scope) -> Callable[[Method], Method]:
    """Marks an RPC's handler with the scopes of which its caller must have one.

    A handler takes the caller, then the request, or the first of them, and then a `Stream` if it writes one.
    """

    def mark(method: Method) -> Method:
        vars(method)["scopes"] = any_of
        return method

    return mark


async def _first_frame(context: Context) -> bytes:
    """Reads a call's first request. It is empty if the client has sent none."""
    try:
        async with asyncio.timeout(FIRST_FRAME_SECONDS):
            return await context.read() or b""
    except TimeoutError:
        problem = f"no first frame came within {FIRST_FRAME_SECONDS:g} s"
        raise Refused(grpc.StatusCode.DEADLINE_EXCEEDED, "NO_FIRST_FRAME", problem) from None


def serve(
    server: grpc.aio.Server, api: Api, authenticator: Authenticator, multiplexer: multiplex.Multiplexer
) -> list[str]:
    """Adds every RPC of the API to the server, and returns the services' full names."""
    services: dict[str, dict[str, Any]] = {}
    answers = [(rpc.descriptor, _answering(api, rpc, authenticator)) for rpc in api.rpcs]
    for method, answer in (*answers, (multiplex.METHOD, multiplexer.serve)):
        handlers = services.setdefault(method.containing_service.full_name, {})
        # On the wire one request is a stream of one, and so gRPC reads none before its caller is known and has room.
        kind: Any = (
            grpc.stream_stream_rpc_method_handler if method.server_streaming else grpc.stream_unary_rpc_method_handler
        )
        handlers[method.name] = kind(
            _with_statuses(answer),
            response_serializer=message_factory.GetMessageClass(method.output_type).SerializeToString,
        )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*each) for each in services.items()])
    return list(services)


def _answering(api: Api, rpc: Rpc, authenticator: Authenticator) -> Callable[[Context], Awaitable[Any]]:
    async def read(caller: Caller, context: Context, held: AsyncExitStack) -> Message:
        async with authenticator.until_revoked(caller):
            frame = await api.intake.read_frame(caller, partial(_first_frame, context), held)
        return await parse(rpc.request_type, frame)

    async def answer(context: Context) -> Any:
        caller = await caller_of(context, authenticator)
        api.authorize(caller, rpc)
        with (
            api.open_request(caller),
            api.open_two_way_stream(caller) if rpc.descriptor.client_streaming else nullcontext(),
        ):
            async with AsyncExitStack() as held:
                if rpc.descriptor.server_streaming:
                    return await api.stream(caller, await read(caller, context, held), context.write, context, held)
                return await api.call(caller, await read(caller, context, held), held)

    return answer


def _with_statuses(answer: Callable[[Context], Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    async def handle(_: object, context: Context) -> Any:
        try:
            return await answer(context)
        except grpc.aio.BaseError:
            return None  # The client has gone.
        except FAULTS as fault:
            error = as_refused(fault)
        refusal = refusal_of(error)
        status = status_pb2.Status(code=refusal.code, message=refusal.message)
        status.details.add().Pack(error_info(error))
        if (retry_after := resend_after(error)) is not None:
            status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": retry_after}))
        # The plain trailers are for clients that have no google.rpc messages.
        trailers = {"turnwire-reason": error.reason, "turnwire-field": error.field}
        trailers["turnwire-retry-after"] = str(retry_after or "")
        rich = ("grpc-status-details-bin", status.SerializeToString())
        await context.abort(error.code, refusal.message, (rich, *(each for each in trailers.items() if each[1])))
        return None

    return handle
