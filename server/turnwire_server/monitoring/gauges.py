"""The gauges, which say how things stand now in the database and in this server, and the page that shows them."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import NoReturn

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Meter, Observation
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from turnwire import v1 as pb
from turnwire_server.api.health import READINESS, SCHEDULER
from turnwire_server.monitoring.observed import Observed
from turnwire_server.store.reports import stats
from turnwire_server.telemetry import TENANT
from turnwire_server.util.errors import StoreUnavailable
from turnwire_server.util.wording import short_name

STATS_SECONDS = 5
STATS_DEADLINE_SECONDS = 5
LAG_PROBE_SECONDS = 0.25
_LAG_BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10]
_NO_STATS = stats.Stats({}, {}, {})


class Gauges:
    """A server's gauges. Exporters read them from their own threads, so the database's are counted beforehand."""

    def __init__(self, meter: Meter, observed: Observed) -> None:
        self._observed = observed
        self._stats = _NO_STATS

        def gauge(name: str, unit: str, read: Callable[[], Iterable[Observation]], description: str) -> None:
            meter.create_observable_gauge(name, [lambda _: read()], unit, description)

        def flag(name: str, read: Callable[[], bool], description: str) -> None:
            gauge(name, "", lambda: [Observation(int(read()))], description)

        gauge("turnwire.runs", "{run}", self._runs, "Live runs and dead letters in the whole database.")
        gauge("turnwire.waits", "{wait}", self._waits, "What waits for someone, in the whole database.")
        gauge("turnwire.wait.age", "s", self._wait_ages, "The age of the oldest wait, or 0 if there is none.")
        gauge("turnwire.kill_switches", "{switch}", self._kill_switches, "Engaged switches in the whole database.")
        gauge("turnwire.hosts", "{host}", self._hosts, "Tool hosts that are connected to this server.")
        gauge("turnwire.healthy", "", self._checks, "1 while a health check passes.")
        flag("turnwire.held", lambda: observed.hold.is_engaged, "1 while a restored store holds its runs.")
        flag("turnwire.reload.failed", observed.last_reload_failed, "1 if the latest reload was refused.")
        meter.create_observable_counter(
            "turnwire.credentials.refused",
            [lambda _: [Observation(observed.authenticator.refusals)]],
            "{request}",
            "Requests with missing or wrong credentials.",
        )
        self._lag = meter.create_histogram(
            "turnwire.event_loop.lag",
            "s",
            "How late the event loop runs a timer.",
            explicit_bucket_boundaries_advisory=_LAG_BUCKETS,
        )

    async def count(self) -> None:
        """While the database does not answer, its gauges are left out, so that old figures do not pass for new."""
        try:
            async with asyncio.timeout(STATS_DEADLINE_SECONDS):
                self._stats = await stats.collect(self._observed.journals.database, self._observed.tenants())
        except (StoreUnavailable, TimeoutError):
            self._stats = _NO_STATS

    async def measure_lag(self) -> NoReturn:
        while True:
            due = time.monotonic() + LAG_PROBE_SECONDS
            await asyncio.sleep(LAG_PROBE_SECONDS)
            self._lag.record(max(0, time.monotonic() - due))

    def _runs(self) -> Iterator[Observation]:
        for (tenant, state), count in self._stats.runs.items():
            yield Observation(count, {TENANT: tenant, "turnwire.run.state": short_name(pb.RunState, state)})

    def _waits(self) -> Iterator[Observation]:
        for (tenant, kind), waits in self._stats.waits.items():
            yield Observation(waits.waiting, {TENANT: tenant, "turnwire.wait.kind": kind})

    def _wait_ages(self) -> Iterator[Observation]:
        for (tenant, kind), waits in self._stats.waits.items():
            age = 0 if waits.oldest_time is None else max(0, time.time() - waits.oldest_time)
            yield Observation(age, {TENANT: tenant, "turnwire.wait.kind": kind})

    def _kill_switches(self) -> Iterator[Observation]:
        for tenant, count in self._stats.kill_switches.items():
            yield Observation(count, {TENANT: tenant})

    def _hosts(self) -> Iterator[Observation]:
        connected = Counter(connection.tenant for connection in self._observed.hosts)
        for tenant in connected.keys() | {tenant for tenant, _ in self._stats.runs}:
            yield Observation(connected[tenant], {TENANT: tenant})

    def _checks(self) -> Iterator[Observation]:
        for check in (READINESS, SCHEDULER):
            yield Observation(int(self._observed.health.passes(check)), {"turnwire.check": check})


def metrics_page(meters: MeterProvider, gauges: Gauges) -> Callable[[], Awaitable[bytes]]:
    """What renders the page that Prometheus scrapes. It shows the same instruments that any other exporter gets."""
    registry = CollectorRegistry()
    rendering = asyncio.Lock()
    ProcessCollector(registry=registry)
    reader = PrometheusMetricReader(disable_target_info=True, scope_info_enabled=False, registry=registry)
    meters.add_metric_reader(reader)

    async def render() -> bytes:
        async with rendering:
            await gauges.count()
            return await asyncio.to_thread(generate_latest, registry)

    return render
