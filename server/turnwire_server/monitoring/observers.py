"""Attaches the log lines, spans and metrics to a server. OpenTelemetry is imported only if there are metrics."""

from collections.abc import Awaitable, Callable
from functools import partial

from turnwire_server.monitoring.commits import trace_commit
from turnwire_server.monitoring.observed import Observed
from turnwire_server.monitoring.run_log import log_commit
from turnwire_server.telemetry import Telemetry
from turnwire_server.util.tasks import Tasks, every

RenderMetrics = Callable[[], Awaitable[bytes]]


def observe(
    server: Observed, telemetry: Telemetry, background: Tasks, *, embedded: bool, scraped: bool
) -> RenderMetrics | None:
    """Returns what renders `/metrics`, if the server is to be `scraped`. An `embedded` one has no log and no gauges."""
    observers = server.journals.observers
    if not embedded:
        observers.append(log_commit)
    if telemetry.is_tracing:
        observers.append(partial(trace_commit, telemetry))
    if not (scraped or telemetry.meters):
        return None
    from opentelemetry.sdk.metrics import MeterProvider

    from turnwire_server.monitoring.counters import Counters
    from turnwire_server.monitoring.gauges import STATS_SECONDS, Gauges, metrics_page

    meters = telemetry.meters or MeterProvider(shutdown_on_exit=False)
    meter = meters.get_meter("turnwire")
    observers.append(Counters(meter))
    if embedded:
        return None
    gauges = Gauges(meter, server)
    background.spawn(gauges.measure_lag())
    if telemetry.meters:
        background.spawn(every(STATS_SECONDS, gauges.count))
    return metrics_page(meters, gauges) if scraped else None
