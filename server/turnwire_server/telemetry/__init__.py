"""Traces and metrics: the interface that the server reports to, and the choice of whether to export."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from threading import Thread
from typing import TYPE_CHECKING, Protocol

import grpc

from turnwire import v1 as pb

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics import MeterProvider

FLUSH_SECONDS = 2
TENANT = "turnwire.tenant"
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "bedrock-mantle": "aws.bedrock",
    "bedrock-openai": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "vertex-gemini": "gcp.vertex_ai",
    "xai": "x_ai",
}
"""The presets that the GenAI conventions know by another name."""


class ResponseNames(Protocol):
    """What a provider calls its response, and the model that gave it. Either may be empty."""

    response_id: str
    response_model: str


ReportModelCall = Callable[[pb.ModelCallEnded, ResponseNames, Sequence[pb.Block]], None]


def model_attributes(model: str) -> dict[str, str]:
    """How the GenAI conventions describe a request to "provider:name"."""
    provider, _, name = model.partition(":")
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider),
        "gen_ai.request.model": name,
    }


def _ignore(*_: object) -> None:
    pass


class Telemetry:
    """Telemetry that makes no span, and imports nothing of OpenTelemetry. `GenAiTelemetry` is the one that traces."""

    is_tracing = False

    def __init__(self, meters: "MeterProvider | None" = None) -> None:
        self.meters = meters
        """Where metrics are exported, if they are. `monitoring` has the instruments."""
        self._flushes: list[Callable[[], object]] = [meters.force_flush] if meters else []

    def interceptors(self) -> Sequence[grpc.aio.ServerInterceptor]:
        return ()

    def rpc(self, path: str, metadata: Mapping[str, str]) -> AbstractContextManager[object]:
        """The server's span for an RPC on a Multiplex stream, in the trace that its metadata names."""
        return nullcontext()

    def http_request(self, method: str, path: str, headers: Mapping[str, str]) -> AbstractContextManager[object]:
        """The server's span for a request, in the trace that its headers name."""
        return nullcontext()

    def trace_context(self) -> Mapping[str, str]:
        """The current span, in a form that can be stored or sent."""
        return {}

    def attempt(self, tenant: str, run: pb.RunInfo, parent: Mapping[str, str]) -> AbstractContextManager[object]:
        """The span of one attempt of a run, under the stored trace context `parent`."""
        return nullcontext()

    def model_call(
        self, run: pb.RunInfo, model: str, newest_input: Sequence[pb.Block]
    ) -> AbstractContextManager[ReportModelCall]:
        """The span of one request to a model. It gives a function to report how the call ended."""
        return nullcontext(_ignore)

    def tool_call(
        self, call: pb.ToolStarted
    ) -> AbstractContextManager[Callable[[pb.ToolStatus.ValueType, Sequence[pb.Block]], None]]:
        """The span of one call of a tool. It gives a function to report the call's status and output to."""
        return nullcontext(_ignore)

    def call_not_sent(self, run: pb.RunInfo, parent: Mapping[str, str], result: pb.ToolResult) -> None:
        """Makes the span of a call that was blocked, skipped or invalid."""

    def attempt_failed(self, run: pb.RunInfo, failure: pb.Failure) -> None:
        """Marks the span of an attempt that will be made again."""

    def run_ended(self, tenant: str, run: pb.RunInfo, parent: Mapping[str, str]) -> None:
        """Puts the stop reason on the last attempt's span, or on a span of its own if no attempt ended the run."""

    def close(self) -> None:
        """Export what is left. It may block."""
        # The exporters heed no deadline while they retry a collector that is down.
        threads = [Thread(target=flush, daemon=True) for flush in self._flushes]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(FLUSH_SECONDS)


def exporters(signal: str) -> list[str]:
    """The exporters that the standard variables choose for "TRACES" or "METRICS"."""
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    addressed = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    chosen = os.environ.get(f"OTEL_{signal}_EXPORTER") or ("otlp" if addressed else "none")
    return [name for each in chosen.split(",") if (name := each.strip()) != "none"]


def from_environment(*, serving: bool = False) -> Telemetry:
    """Telemetry as the standard OTEL_ variables ask for it. With none of them, it is off.

    Only a process that is `serving` opens an exporter's port, which a command beside it would find taken.
    """
    if not (exporters("TRACES") or exporters("METRICS")):
        return Telemetry()
    from turnwire_server.telemetry.exporting import start_exporting

    return start_exporting(serving)
