"""What every worker of a server shares."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from turnwire import v1 as pb
from turnwire_server.calls.evidence_cache import EvidenceCache
from turnwire_server.context.compaction import CompactionSettings
from turnwire_server.live.feeds import Feeds
from turnwire_server.models.routing.catalog import Models
from turnwire_server.plugins import Plugins
from turnwire_server.policy.daily_quotas import DailyQuotas
from turnwire_server.policy.rules import ToolRule
from turnwire_server.policy.settings import Policies
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.state import Run
from turnwire_server.store.databases.base import Database
from turnwire_server.store.hold import Hold
from turnwire_server.store.log import Log
from turnwire_server.store.memories import Memories
from turnwire_server.telemetry import Telemetry
from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.settings import Timeouts
from turnwire_server.tools.source import Source
from turnwire_server.util.clock import Clock
from turnwire_server.util.fairness import Pool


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
    policies: Callable[[], Policies]
    """Those in force now."""
    kill_switches: Callable[[str], Awaitable[Sequence[pb.KillSwitch]]]
    """By tenant."""
    daily_quotas: DailyQuotas
    evidence: EvidenceCache
    log: Log
    database: Database
    hold: Hold
    file_readers: Pool
    sandboxes: Pool
    plan_with_tools: Callable[[str, Run, str], Awaitable[Plan]]
    """Takes a tenant, a run, and an MCP server that its user has since signed in to."""

    def tool_rules(self, tenant: str) -> Sequence[ToolRule]:
        return self.policies().rules_for(tenant)
