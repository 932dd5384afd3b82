"""What a server shows to its gauges."""

from collections.abc import Callable
from dataclasses import dataclass

from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.health import Health
from turnwire_server.live.journal import Journals
from turnwire_server.store.hold import Hold
from turnwire_server.tools.hosts.directory import Directory


@dataclass(frozen=True)
class Observed:
    """The parts of a server that are monitored."""

    journals: Journals
    hosts: Directory
    health: Health
    hold: Hold
    authenticator: Authenticator
    tenants: Callable[[], set[str]]
    last_reload_failed: Callable[[], bool]
