"""The spans of requests, and those of runs by OpenTelemetry's GenAI conventions."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

import grpc
import orjson
from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.instrumentation.grpc import aio_server_interceptor, filters
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Span, SpanKind, StatusCode

from turnwire import v1 as pb
from turnwire_server.telemetry import TENANT, ReportModelCall, ResponseNames, Telemetry, model_attributes
from turnwire_server.util.wording import short_name

_USAGE_ATTRIBUTES = {
    "gen_ai.usage.input_tokens": "input_tokens",
    "gen_ai.usage.output_tokens": "output_tokens",
    "gen_ai.usage.cache_read.input_tokens": "cache_read_tokens",
    "gen_ai.usage.cache_write.input_tokens": "cache_write_tokens",
    "gen_ai.usage.cache_creation.input_tokens": "cache_write_tokens",  # Its earlier name, which backends still read.
    "gen_ai.usage.reasoning.output_tokens": "reasoning_tokens",
}
_FINISH_REASONS = {
    pb.MODEL_STOP_END: "stop",
    pb.MODEL_STOP_PAUSED: "stop",
    pb.MODEL_STOP_TOOL_USE: "tool_call",
    pb.MODEL_STOP_LENGTH: "length",
    pb.MODEL_STOP_REFUSAL: "content_filter",
}
MAX_RESULT_LENGTH = 100_000
"""A collector refuses a batch of spans that is too large."""
_FAILED = (pb.STOP_REASON_MODEL_ERROR, pb.STOP_REASON_FAILED, pb.STOP_REASON_DEAD_LETTER)


class GenAiTelemetry(Telemetry):
    """Records spans. What users, models, tools and providers said is left out unless `record_content` is set."""

    is_tracing = True

    def __init__(
        self, tracers: TracerProvider, meters: MeterProvider | None = None, *, record_content: bool = False
    ) -> None:
        super().__init__(meters)
        self._flushes.append(tracers.force_flush)
        self._tracers = tracers
        self._record_content = record_content
        self._tracer = tracers.get_tracer("turnwire")
        self._attempts: dict[str, Span] = {}
        """The open spans of attempts, by run id."""

    def interceptors(self) -> Sequence[grpc.aio.ServerInterceptor]:
        # A Multiplex stream serves many traces, and belongs to none.
        ours = filters.all_of(filters.service_prefix("turnwire."), filters.negate(filters.method_name("Multiplex")))
        return [aio_server_interceptor(self._tracers, ours), _AsGenerators()]  # type: ignore[no-untyped-call]

    def rpc(self, path: str, metadata: Mapping[str, str]) -> AbstractContextManager[object]:
        _, service, method = path.split("/")
        attributes = {"rpc.system": "grpc", "rpc.service": service, "rpc.method": method}
        parent = propagate.extract(metadata, Context())
        return self._tracer.start_as_current_span(path, parent, SpanKind.SERVER, attributes)

    def http_request(self, method: str, path: str, headers: Mapping[str, str]) -> AbstractContextManager[object]:
        attributes = {"http.request.method": method, "url.path": path}
        parent = propagate.extract(headers, Context())
        return self._tracer.start_as_current_span(method, parent, SpanKind.SERVER, attributes)

    def trace_context(self) -> Mapping[str, str]:
        carrier: dict[str, str] = {}
        propagate.inject(carrier)
        return carrier

    @contextmanager
    def attempt(self, tenant: str, run: pb.RunInfo, parent: Mapping[str, str]) -> Iterator[Span]:
        operation = "invoke_workflow" if run.kind == pb.RUN_KIND_WORKFLOW else "invoke_agent"
        attributes = {"gen_ai.conversation.id": run.session_id, "turnwire.run.id": run.run_id, TENANT: tenant}
        attributes |= {"gen_ai.agent.name": run.name} if run.name else {}
        with self._span(operation, run.name, attributes, parent=_stored_context(parent)) as span:
            self._attempts[run.run_id] = span
            try:
                yield span
            finally:
                if self._attempts.get(run.run_id) is span:
                    del self._attempts[run.run_id]

    @contextmanager
    def model_call(self, run: pb.RunInfo, model: str, newest_input: Sequence[pb.Block]) -> Iterator[ReportModelCall]:
        def report(ended: pb.ModelCallEnded, response: ResponseNames, reply: Sequence[pb.Block]) -> None:
            finish_reason = _FINISH_REASONS.get(ended.stop, "error")
            span.set_attribute("gen_ai.response.finish_reasons", [finish_reason])
            span.set_attribute("turnwire.model.stop", short_name(pb.ModelStop, ended.stop))
            named = {"gen_ai.response.id": response.response_id, "gen_ai.response.model": response.response_model}
            span.set_attributes({key: name for key, name in named.items() if name})
            if ended.HasField("error"):
                self._fail(span, short_name(pb.FailureCause, ended.error.cause), ended.error.message)
            if ended.HasField("usage"):
                span.set_attributes({key: getattr(ended.usage, field) for key, field in _USAGE_ATTRIBUTES.items()})
            if ended.cost_usd:
                span.set_attribute("turnwire.cost_usd", ended.cost_usd)
            if self._record_content:
                span.set_attribute("gen_ai.input.messages", _as_messages("user", newest_input))
                span.set_attribute(
                    "gen_ai.output.messages", _as_messages("assistant", reply, finish_reason=finish_reason)
                )

        attributes = model_attributes(model) | {"gen_ai.conversation.id": run.session_id}
        with self._span("chat", attributes["gen_ai.request.model"], attributes, SpanKind.CLIENT) as span:
            yield report

    @contextmanager
    def tool_call(
        self, call: pb.ToolStarted
    ) -> Iterator[Callable[[pb.ToolStatus.ValueType, Sequence[pb.Block]], None]]:
        with self._tool_span(call) as span:
            if self._record_content:
                span.set_attribute("gen_ai.tool.call.arguments", call.arguments_json)
                span.set_attribute("turnwire.tool.intent", call.intent)
            yield partial(self._report_result, span)

    def call_not_sent(self, run: pb.RunInfo, parent: Mapping[str, str], result: pb.ToolResult) -> None:
        attempt = self._attempts.get(run.run_id)
        with self._tool_span(
            result, trace.set_span_in_context(attempt) if attempt else _stored_context(parent)
        ) as span:
            self._report_result(span, result.status, result.content)

    def attempt_failed(self, run: pb.RunInfo, failure: pb.Failure) -> None:
        if failure.cause and not failure.orderly_shutdown and (span := self._attempts.get(run.run_id)):
            self._fail(span, short_name(pb.FailureCause, failure.cause), failure.message)

    def run_ended(self, tenant: str, run: pb.RunInfo, parent: Mapping[str, str]) -> None:
        receipt = run.receipt
        reason = short_name(pb.StopReason, receipt.stop_reason)
        attempt = self._attempts.get(run.run_id)
        with nullcontext(attempt) if attempt else self.attempt(tenant, run, parent) as span:
            span.set_attribute("turnwire.stop_reason", reason)
            if receipt.stop_reason in _FAILED:
                cause = short_name(pb.FailureCause, receipt.error.cause) if receipt.error.cause else reason
                self._fail(span, cause, receipt.error.message)

    def _tool_span(
        self, call: pb.ToolStarted | pb.ToolResult, parent: Context | None = None
    ) -> AbstractContextManager[Span]:
        attributes = {"gen_ai.tool.name": call.tool_name, "gen_ai.tool.call.id": call.call_id}
        return self._span("execute_tool", call.tool_name, attributes | {"gen_ai.tool.type": "function"}, parent=parent)

    def _report_result(self, span: Span, status: pb.ToolStatus.ValueType, output: Sequence[pb.Block]) -> None:
        word = short_name(pb.ToolStatus, status)
        span.set_attribute("turnwire.tool.status", word)
        if status not in (pb.TOOL_STATUS_OK, pb.TOOL_STATUS_SKIPPED):
            self._fail(span, word)
        if self._record_content:
            text = "".join(block.text[:MAX_RESULT_LENGTH] for block in output)
            span.set_attribute("gen_ai.tool.call.result", text[:MAX_RESULT_LENGTH])

    def _fail(self, span: Span, error_type: str, message: str = "") -> None:
        """A provider's message may quote the prompt, so it counts as content."""
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR, message if self._record_content else None)

    def _span(
        self,
        operation: str,
        subject: str,
        attributes: Mapping[str, str],
        kind: SpanKind = SpanKind.INTERNAL,
        parent: Context | None = None,
    ) -> AbstractContextManager[Span]:
        # An exception's text may quote a prompt, so errors are reported by cause instead.
        return self._tracer.start_as_current_span(
            f"{operation} {subject}".strip(),
            parent,
            kind,
            {"gen_ai.operation.name": operation, **attributes},
            record_exception=False,
            set_status_on_exception=False,
        )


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


def _stored_context(carrier: Mapping[str, str]) -> Context:
    return propagate.extract(dict(carrier), Context())


def _as_messages(role: str, blocks: Sequence[pb.Block], **fields: str) -> str:
    """Content in the JSON form that the conventions give to messages."""
    parts = []
    for block in blocks:
        call = block.tool_call
        result = block.tool_result
        if block.text:
            parts.append({"type": "text", "content": block.text})
        elif block.HasField("tool_call"):
            parts.append({"type": "tool_call", "name": call.tool_name, "arguments": call.arguments_json})
        elif block.HasField("tool_result"):
            response = "".join(each.text for each in result.content)
            parts.append({"type": "tool_call_response", "id": result.call_id, "response": response})
    return orjson.dumps([{"role": role, "parts": parts, **fields}]).decode()
