"""The gRPC interceptors that give each of Turnwire's RPCs a server span."""

from collections.abc import AsyncIterator, Awaitable, Callable
from inspect import iscoroutinefunction
from typing import Any

import grpc
from opentelemetry.instrumentation.grpc import aio_server_interceptor
from opentelemetry.trace import TracerProvider


def interceptors(tracers: TracerProvider) -> list[grpc.aio.ServerInterceptor]:
    def is_ours(details: grpc.HandlerCallDetails) -> bool:
        return details.method.startswith("/turnwire.")

    return [aio_server_interceptor(tracers, is_ours), _AsGenerators()]  # type: ignore[no-untyped-call]


class _AsGenerators(grpc.aio.ServerInterceptor):
    """OpenTelemetry's interceptor can only wrap a streaming handler that is a generator, and ours call `write`."""

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        shape = "stream_stream" if handler and handler.request_streaming else "unary_stream"
        if not iscoroutinefunction(behaviour := getattr(handler, shape, None)):
            return handler

        async def generator(request: object, context: object) -> AsyncIterator[object]:
            for response in await behaviour(request, context) or ():
                yield response

        return handler._replace(**{shape: generator})
