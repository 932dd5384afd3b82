"""Builds OpenTelemetry's providers from the standard variables."""

import os
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from turnwire_server.errors import ConfigError
from turnwire_server.telemetry import exporters
from turnwire_server.telemetry.gen_ai import GenAiTelemetry


def start_exporting() -> GenAiTelemetry:
    resource = Resource.create({"service.name": "turnwire"}).merge(OTELResourceDetector().detect())
    readers = [PeriodicExportingMetricReader(each) for each in _load("METRICS")]
    tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
    for each in _load("TRACES"):
        tracers.add_span_processor(BatchSpanProcessor(each))
    # So that a command with an embedded server traces its own side too.
    trace.set_tracer_provider(tracers)
    wanted = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "").lower()
    content = wanted in ("true", "span_only", "span_and_event")
    meters = MeterProvider(readers, resource, shutdown_on_exit=False)
    return GenAiTelemetry(tracers, meters, record_content=content)


def _load(signal: str) -> list[Any]:
    """Creates the chosen exporters for "TRACES" or "METRICS"."""
    protocol = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = "otlp_proto_http" if protocol == "http/protobuf" else "otlp_proto_grpc"
    installed = entry_points(group=f"opentelemetry_{signal.lower()}_exporter")
    names = [otlp if name == "otlp" else name for name in exporters(signal)]
    if missing := set(names) - installed.names:
        known = ", ".join(sorted(installed.names))
        raise ConfigError(f"OTEL_{signal}_EXPORTER: {min(missing)!r} is not installed; these are: {known}")
    return [installed[name].load()() for name in names]
