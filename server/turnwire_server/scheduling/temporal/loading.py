"""Imports the Temporal scheduler only when a config asks for it, since its library is an optional extra."""

from turnwire_server.live.journal import Journals
from turnwire_server.scheduling.attempts import Attempts
from turnwire_server.scheduling.scheduler import Scheduler
from turnwire_server.scheduling.temporal.settings import TemporalSettings
from turnwire_server.scheduling.triggers import Triggers
from turnwire_server.util.errors import ConfigError


def temporal_scheduler(
    settings: TemporalSettings, journals: Journals, attempts: Attempts, triggers: Triggers
) -> Scheduler:
    """The scheduler for `[temporal]`, or a ConfigError that says what it needs."""
    if journals.database.dialect != "postgresql":
        raise ConfigError("[temporal] is for replicas, which share PostgreSQL; set db to a postgresql:// URL")
    try:
        from turnwire_server.scheduling.temporal.scheduler import TemporalScheduler
    except ModuleNotFoundError as error:
        raise ConfigError(f"[temporal] needs {error.name}; install Turnwire with its extra, `fleet`") from None
    return TemporalScheduler(settings, journals, attempts, triggers)
