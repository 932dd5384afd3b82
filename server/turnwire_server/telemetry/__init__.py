"""Traces and metrics: the interface that the server reports to, and the choice of whether to export."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import grpc

from turnwire import v1 as pb


def _ignore(*_: object) -> None:
    pass


class Telemetry:
    """Telemetry that is switched off: it makes no span and imports nothing of OpenTelemetry.

    `GenAiTelemetry` is the subclass that records.
    """

    def interceptors(self) -> Sequence[grpc.aio.ServerInterceptor]:
        return ()

    def http_request(self, method: str, path: str, headers: Mapping[str, str]) -> AbstractContextManager[object]:
        """The server's span for a request, in the trace that its headers name."""
        return nullcontext()

    def trace_context(self) -> Mapping[str, str]:
        """The current span, in a form that can be stored or sent."""
        return {}

    def attempt(self, run: pb.RunInfo, parent: Mapping[str, str]) -> AbstractContextManager[object]:
        """The span of one attempt of a run, under the stored trace context `parent`."""
        return nullcontext()

    def model_call(
        self, run: pb.RunInfo, model: str, newest_input: Sequence[pb.Block]
    ) -> AbstractContextManager[Callable[[pb.ModelCallEnded, Sequence[pb.Block]], None]]:
        """The span of one request to a model. It gives a function to report the call's end and its reply to."""
        return nullcontext(_ignore)

    def tool_call(
        self, call: pb.ToolStarted
    ) -> AbstractContextManager[Callable[[pb.ToolStatus.ValueType, Sequence[pb.Block]], None]]:
        """The span of one call of a tool. It gives a function to report the call's status and output to."""
        return nullcontext(_ignore)

    def committed(self, events: Iterable[pb.Event]) -> None:
        """Counts the retries and run endings among events that have just been stored."""

    async def count_runs(self, census: Callable[[], Awaitable[Mapping[pb.RunState.ValueType, int]]]) -> None:
        """Keep reporting how many runs are in each state."""

    def close(self) -> None:
        """Export what is left. It may block."""


def exporters(signal: str) -> list[str]:
    """The exporters that the standard variables choose for "TRACES" or "METRICS"."""
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    addressed = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    chosen = os.environ.get(f"OTEL_{signal}_EXPORTER") or ("otlp" if addressed else "none")
    return [name for each in chosen.split(",") if (name := each.strip()) != "none"]


def from_environment() -> Telemetry:
    """Telemetry as the standard OTEL_ variables ask for it. With none of them, it is off."""
    if not (exporters("TRACES") or exporters("METRICS")):
        return Telemetry()
    from turnwire_server.telemetry.exporting import start_exporting

    return start_exporting()
