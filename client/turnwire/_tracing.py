"""OpenTelemetry, for a program that has set it up. Any other program imports none of it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

import grpc

from turnwire import v1 as pb


class Tracing:
    """Traces RPCs, and gives each call of a tool a span under the server's."""

    @classmethod
    def detect(cls) -> "Tracing | None":
        # Nobody can have set a provider without importing this module.
        trace = sys.modules.get("opentelemetry.trace")
        if trace is None or isinstance(
            trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
        ):
            return None
        installed = find_spec("opentelemetry.instrumentation") and find_spec("opentelemetry.instrumentation.grpc")
        return cls() if installed else None

    def __init__(self) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.instrumentation import grpc as instrumentation

        self._tracer = trace.get_tracer("turnwire")
        self._extract = propagate.extract
        self._inject = propagate.inject
        self._trace = trace
        self._instrumentation: Any = instrumentation

    def aio_interceptors(self) -> list[Any]:
        """All but the bidirectional one: Host and Multiplex serve many traces, and belong to none."""
        every = self._instrumentation.aio_client_interceptors()
        return [each for each in every if not isinstance(each, grpc.aio.StreamStreamClientInterceptor)]

    def intercept(self, channel: grpc.Channel) -> Any:
        return self._instrumentation.intercept_channel(channel, self._instrumentation.client_interceptor())

    def begin_rpc(self, rpc: pb.BeginRpc) -> Callable[[Exception | None], None]:
        """Gives an RPC on the shared stream a span, and its context. Returns what ends the span."""
        _, service, method = rpc.method.split("/")
        attributes = {"rpc.system": "grpc", "rpc.service": service, "rpc.method": method}
        span = self._tracer.start_span(rpc.method, kind=self._trace.SpanKind.CLIENT, attributes=attributes)
        self._inject(rpc.metadata, self._trace.set_span_in_context(span))

        def end(error: Exception | None) -> None:
            if error:
                span.set_status(self._trace.StatusCode.ERROR, str(error))
            span.end()

        return end

    def tool_span(self, call: pb.Call) -> AbstractContextManager[object]:
        attributes = {"gen_ai.tool.name": call.tool_name, "gen_ai.tool.call.id": call.call_id}
        parent = self._extract(dict(call.trace_context))
        return self._tracer.start_as_current_span(f"tool {call.tool_name}", parent, attributes=attributes)
