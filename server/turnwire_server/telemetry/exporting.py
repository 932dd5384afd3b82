"""Builds OpenTelemetry's providers from the standard variables."""

import os
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from turnwire_server.telemetry import Telemetry, exporters
from turnwire_server.telemetry.gen_ai import GenAiTelemetry
from turnwire_server.util.errors import ConfigError


def start_exporting(serving: bool) -> Telemetry:
    resource = Resource.create({"service.name": "turnwire"}).merge(OTELResourceDetector().detect())
    readers = _metric_readers(serving)
    meters = MeterProvider(readers, resource, shutdown_on_exit=False) if readers else None
    if not exporters("TRACES"):
        return Telemetry(meters)
    tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in _load("TRACES"):
        tracers.add_span_processor(BatchSpanProcessor(exporter()))
    # So that a command with an embedded server traces its own side too.
    trace.set_tracer_provider(tracers)
    wanted = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "").lower()
    content = wanted in ("true", "span_only", "span_and_event")
    return GenAiTelemetry(tracers, meters, record_content=content)


def _metric_readers(serving: bool) -> list[MetricReader]:
    """Most exporters are pushed to. One that is pulled from, as Prometheus's is, is a reader itself."""
    readers: list[MetricReader] = []
    for exporter in _load("METRICS"):
        if not issubclass(exporter, MetricReader):
            readers.append(PeriodicExportingMetricReader(exporter()))
        elif serving:
            try:
                readers.append(exporter())
            except OSError as error:
                raise ConfigError(f"OTEL_METRICS_EXPORTER: the exporter cannot listen: {error.strerror}") from None
    return readers


def _load(signal: str) -> list[Any]:
    """The classes of the chosen exporters for "TRACES" or "METRICS"."""
    protocol = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = "otlp_proto_http" if protocol == "http/protobuf" else "otlp_proto_grpc"
    installed = entry_points(group=f"opentelemetry_{signal.lower()}_exporter")
    names = [otlp if name == "otlp" else name for name in exporters(signal)]
    if missing := set(names) - installed.names:
        known = ", ".join(sorted(installed.names))
        raise ConfigError(f"OTEL_{signal}_EXPORTER: {min(missing)!r} is not installed; these are: {known}")
    return [installed[name].load() for name in names]
