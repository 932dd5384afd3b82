"""Spans and metrics by OpenTelemetry's GenAI conventions."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from threading import Thread

import grpc
import orjson
from opentelemetry import propagate
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Span, SpanKind, StatusCode

from turnwire import v1 as pb
from turnwire_server.errors import StoreUnavailable
from turnwire_server.telemetry import Telemetry, interception

FLUSH_SECONDS = 2
CENSUS_SECONDS = 5
_SECONDS = [0.01 * 2**power for power in range(16)]
_USAGE_ATTRIBUTES = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}


def _word(enum_name: str) -> str:
    """The "tool_use" of MODEL_STOP_TOOL_USE: every enum here has a prefix of two words."""
    return enum_name.split("_", 2)[2].lower()


class GenAiTelemetry(Telemetry):
    """Records spans and metrics. Prompts and results are left out unless `record_content` is set."""

    def __init__(self, tracers: TracerProvider, meters: MeterProvider, *, record_content: bool = False) -> None:
        self._tracers = tracers
        self._meters = meters
        self._record_content = record_content
        self._tracer = tracers.get_tracer("turnwire")
        meter = meters.get_meter("turnwire")
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", explicit_bucket_boundaries_advisory=[4**n for n in range(14)]
        )
        self._model_seconds, self._tool_seconds, self._run_seconds = (
            meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=_SECONDS)
            for name in ("gen_ai.client.operation.duration", "turnwire.tool.duration", "turnwire.run.duration")
        )
        self._cost = meter.create_counter("turnwire.cost", "{USD}")
        self._retries = meter.create_counter("turnwire.retries", "{retry}")
        self._dead_letters = meter.create_counter("turnwire.dead_letters", "{run}")
        self._runs = meter.create_gauge("turnwire.runs", "{run}")

    def interceptors(self) -> Sequence[grpc.aio.ServerInterceptor]:
        return interception.interceptors(self._tracers)

    def http_request(self, method: str, path: str, headers: Mapping[str, str]) -> AbstractContextManager[object]:
        attributes = {"http.request.method": method, "url.path": path}
        parent = propagate.extract(headers, Context())
        return self._tracer.start_as_current_span(method, parent, SpanKind.SERVER, attributes)

    def trace_context(self) -> Mapping[str, str]:
        carrier: dict[str, str] = {}
        propagate.inject(carrier)
        return carrier

    def attempt(self, run: pb.RunInfo, parent: Mapping[str, str]) -> AbstractContextManager[object]:
        operation = "invoke_workflow" if run.kind == pb.RUN_KIND_WORKFLOW else "invoke_agent"
        attributes = {"gen_ai.conversation.id": run.session_id, "turnwire.run.id": run.run_id}
        attributes |= {"gen_ai.agent.name": run.name} if run.name else {}
        return self._span(operation, run.name, attributes, parent=propagate.extract(dict(parent), Context()))

    @contextmanager
    def model_call(
        self, run: pb.RunInfo, model: str, newest_input: Sequence[pb.Block]
    ) -> Iterator[Callable[[pb.ModelCallEnded, Sequence[pb.Block]], None]]:
        provider, _, name = model.partition(":")
        labels = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": provider, "gen_ai.request.model": name}

        def report(ended: pb.ModelCallEnded, reply: Sequence[pb.Block]) -> None:
            span.set_attribute("gen_ai.response.finish_reasons", [_word(pb.ModelStop.Name(ended.stop))])
            if ended.HasField("error"):
                labels["error.type"] = _fail(span, pb.FailureCause.Name(ended.error.cause), ended.error.message)
            self._model_seconds.record(ended.latency_ms / 1000, labels)
            if ended.HasField("usage"):
                span.set_attributes({key: getattr(ended.usage, field) for field, key in _USAGE_ATTRIBUTES.items()})
                self._tokens.record(ended.usage.input_tokens, labels | {"gen_ai.token.type": "input"})
                self._tokens.record(ended.usage.output_tokens, labels | {"gen_ai.token.type": "output"})
            if ended.cost_usd:
                span.set_attribute("turnwire.cost_usd", ended.cost_usd)
                self._cost.add(float(ended.cost_usd), labels)
            if self._record_content:
                span.set_attribute("gen_ai.input.messages", _as_messages("user", newest_input))
                span.set_attribute("gen_ai.output.messages", _as_messages("assistant", reply))

        with self._span("chat", name, labels | {"gen_ai.conversation.id": run.session_id}, SpanKind.CLIENT) as span:
            yield report

    @contextmanager
    def tool_call(
        self, call: pb.ToolStarted
    ) -> Iterator[Callable[[pb.ToolStatus.ValueType, Sequence[pb.Block]], None]]:
        began = time.monotonic()
        labels = {"gen_ai.tool.name": call.tool_name}

        def report(status: pb.ToolStatus.ValueType, output: Sequence[pb.Block]) -> None:
            labels["turnwire.tool.status"] = _word(pb.ToolStatus.Name(status))
            span.set_attributes(labels)
            if status != pb.TOOL_STATUS_OK:
                _fail(span, pb.ToolStatus.Name(status))
            self._tool_seconds.record(time.monotonic() - began, labels)
            if self._record_content:
                span.set_attribute("gen_ai.tool.call.arguments", call.arguments_json)
                span.set_attribute("gen_ai.tool.call.result", "".join(block.text for block in output))

        attributes = labels | {"gen_ai.tool.call.id": call.call_id, "turnwire.tool.intent": call.intent}
        with self._span("execute_tool", call.tool_name, attributes) as span:
            yield report

    def committed(self, events: Iterable[pb.Event]) -> None:
        for event in events:
            if event.retry_scheduled.HasField("error"):
                self._retries.add(1, {"error.type": _word(pb.FailureCause.Name(event.retry_scheduled.error.cause))})
            elif event.HasField("run_ended"):
                receipt = event.run_ended.receipt
                reason = _word(pb.StopReason.Name(receipt.stop_reason))
                self._run_seconds.record(receipt.duration_ms / 1000, {"turnwire.stop_reason": reason})
                if receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER:
                    self._dead_letters.add(1, {"error.type": _word(pb.FailureCause.Name(receipt.error.cause))})

    async def count_runs(self, census: Callable[[], Awaitable[Mapping[pb.RunState.ValueType, int]]]) -> None:
        while True:
            with suppress(StoreUnavailable):
                for state, count in (await census()).items():
                    self._runs.set(count, {"turnwire.run.state": _word(pb.RunState.Name(state))})
            await asyncio.sleep(CENSUS_SECONDS)

    def close(self) -> None:
        # The exporters heed no deadline while they retry a collector that is down.
        flushes = [Thread(target=each.force_flush, daemon=True) for each in (self._tracers, self._meters)]
        for flush in flushes:
            flush.start()
        for flush in flushes:
            flush.join(FLUSH_SECONDS)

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


def _fail(span: Span, enum_name: str, message: str | None = None) -> str:
    """Marks a span as failed, and returns the error's type."""
    span.set_attribute("error.type", _word(enum_name))
    span.set_status(StatusCode.ERROR, message)
    return _word(enum_name)


def _as_messages(role: str, blocks: Sequence[pb.Block]) -> str:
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
    return orjson.dumps([{"role": role, "parts": parts}]).decode()
