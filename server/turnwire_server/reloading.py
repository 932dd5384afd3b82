"""Gives a running server a new config: all that can be reloaded, or nothing if any of it is wrong."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.auth.certificates import Certificates, TlsFiles
from turnwire_server.config import Config
from turnwire_server.models.routing.catalog import Models
from turnwire_server.planning.planner import Planner
from turnwire_server.tools.hosts.directory import Directory
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.log_fields import log_fields

RELOADED = frozenset(
    {"principals", "jwt", "metrics", "tls"}
    | {"agents", "default_model", "scan_input", "redact", "tenants", "tool_rules", "retention"}
    | {"single_user", "end_user_limits"}
    | {"providers", "models"}
)
"""The top-level keys that a reload applies. The others are read once, at start."""
logger = logging.getLogger(__name__)


@dataclass
class LiveConfig:
    """The config in force, and the parts of a server that hold some of it."""

    config: Config
    authenticator: Authenticator
    certificates: Certificates | None
    models: Models
    planner: Planner
    hosts: Directory
    last_reload_failed: bool = False

    def reload(self, read_config: Callable[[], Config]) -> None:
        """Takes up the config as it is now, and logs what came of that."""
        self.last_reload_failed = True
        try:
            self._replace(read_config())
            self.last_reload_failed = False
        except ConfigError as error:
            logger.error("the old config stays: %s", error, extra=log_fields("reload_failed"))

    def _replace(self, new: Config) -> None:
        """Raises `ConfigError` having changed nothing. It never waits, so no request sees half of each config."""
        _check_protection_is_kept(self.config, new)
        differing = [key for key in Config.model_fields if getattr(new, key) != getattr(self.config, key)]
        config = self.config.model_copy(update={key: getattr(new, key) for key in RELOADED})
        new.load_workflows()  # They name agents, and a restart would refuse what does not fit.
        credentials = config.credentials()
        tls_files = TlsFiles(config.tls) if config.tls else None
        if tls_files:
            tls_files.check()
        self.models.configure(config.providers, config.models)  # The last step that can fail.

        self.config = config
        self.planner.policies = config
        self.hosts.use(config.sharing())
        if self.certificates and tls_files:
            self.certificates.use(tls_files)
        ended_requests = self.authenticator.use(credentials)

        changed = ",".join(key for key in differing if key in RELOADED)
        fields = log_fields("reloaded", changed=changed, ended_requests=ended_requests)
        logger.info("the config was reloaded", extra=fields)
        if keys := ",".join(key for key in differing if key not in RELOADED):
            logger.warning("these changes need a restart: %s", keys, extra=log_fields("restart_needed", keys=keys))


def _check_protection_is_kept(old: Config, new: Config) -> None:
    """A port's kind of TLS is fixed once it listens. And a file that is half written must not open the server."""
    if (old.tls is None) != (new.tls is None):
        raise ConfigError("tls: turning TLS on or off needs a restart")
    if old.tls and new.tls and (old.tls.client_ca is None) != (new.tls.client_ca is None):
        raise ConfigError("tls.client_ca: adding or removing it needs a restart")
    if (old.principals or old.jwt) and not (new.principals or new.jwt):
        raise ConfigError("with no [principals] and no [jwt] every caller would be let in, which needs a restart")
