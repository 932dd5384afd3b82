"""What every worker of a server shares."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from turnwire import v1 as pb
from turnwire_server.clock import Clock
from turnwire_server.context.compaction import CompactionSettings
from turnwire_server.loop.daily_quotas import DailyQuotas
from turnwire_server.models.catalog import Models
from turnwire_server.plugins import Plugins
from turnwire_server.store.live.feeds import Feeds
from turnwire_server.store.memories import Memories
from turnwire_server.telemetry import Telemetry
from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.settings import Timeouts, ToolRule
from turnwire_server.tools.source import Source


@dataclass(frozen=True, slots=True)
class Services:
    """The parts of the server and the settings that a worker uses."""

    models: Models
    sources: Mapping[str, Source]
    hosts: Hosts
    plugins: Plugins
    feeds: Feeds
    memories: Memories
    telemetry: Telemetry
    clock: Clock
    timeouts: Timeouts
    compaction: CompactionSettings
    tool_rules: Callable[[str], Sequence[ToolRule]]
    """By tenant."""
    kill_switches: Callable[[str], Awaitable[Sequence[pb.KillSwitch]]]
    """By tenant."""
    daily_quotas: DailyQuotas
