"""The page that Prometheus scrapes. It shows the same instruments that any other exporter gets."""

import asyncio

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from turnwire_server.monitoring.gauges import Gauges


class MetricsPage:
    """The metrics in Prometheus's text format."""

    def __init__(self, meters: MeterProvider, gauges: Gauges) -> None:
        self._gauges = gauges
        self._registry = CollectorRegistry()
        self._rendering = asyncio.Lock()
        ProcessCollector(registry=self._registry)
        reader = PrometheusMetricReader(disable_target_info=True, scope_info_enabled=False, registry=self._registry)
        meters.add_metric_reader(reader)

    async def render(self) -> bytes:
        async with self._rendering:
            await self._gauges.count()
            return await asyncio.to_thread(generate_latest, self._registry)
