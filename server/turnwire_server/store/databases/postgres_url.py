"""Reads a PostgreSQL URL as hosting services print it. The driver knows only some of libpq's parameters."""

import configparser
import os
import ssl
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit

from turnwire_server.util.errors import ConfigError

CONNECT_SECONDS = 5
_FOR_THE_DRIVER = {
    *("host", "port", "dbname", "database", "user", "password", "passfile", "target_session_attrs"),
    *("sslmode", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslpassword", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "krbsrvname", "gsslib", "options"),
}
_FOR_OTHER_CLIENTS = {
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "load_balance_hosts"),
    *("sslcompression", "fallback_application_name", "client_encoding", "max_protocol_version"),
    *("connection_limit", "pool_timeout", "socket_timeout", "statement_cache_size", "supa"),
}
"""These tune another library's sockets or pool, and are ignored."""
_UNSUPPORTED_PROTECTIONS = ("channel_binding", "gssencmode")
"""The driver has neither. Where one is required, the server's certificate proves who it is instead."""
_ONLY_VALUES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_UNSUPPORTED_PROTECTIONS, ("disable", "prefer", "require")),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    "gssdelegation": ("0",),
    "min_protocol_version": ("3.0",),
    "replication": ("false", "off", "no", "0"),
    **dict.fromkeys(("require_auth", "requirepeer", "sslcrldir", "sslkeylogfile"), ()),
    **dict.fromkeys(("scram_client_key", "scram_server_key"), ()),
    **dict.fromkeys(("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"), ()),
}
"""The driver does not know these. Any other value is refused before a password is sent."""
_ALSO_IN_THE_ENVIRONMENT = (
    *("service", "servicefile", "host", "hostaddr", "sslmode", "sslrootcert", "sslcrl", "requiressl"),
    *_UNSUPPORTED_PROTECTIONS,
    *("require_auth", "requirepeer", "sslcertmode", "sslcrldir", "sslsni"),
)
"""Those that are acted on here. The driver reads the variables of its own parameters."""
_LESS_DURABLE = ("off", "false", "no", "0", "local", "remote_write")


class PostgresUrl(NamedTuple):
    """A URL, split by who must be told each part."""

    for_driver: str
    connect_seconds: float
    settings: dict[str, str]
    """Every other parameter, as a setting of the server."""


def parse(url: str) -> PostgresUrl:
    """Raises ValueError, whose text may quote the password, if the URL cannot be read."""
    given = _parameters(urlsplit(url))
    if given.pop("pgbouncer", "false") == "true":
        raise ConfigError(
            "pgbouncer=true marks a pooler in transaction mode, through which replicas cannot hear each other; "
            "use the direct URL, or that of a pooler in session mode without this parameter"
        )
    for name, values in _ONLY_VALUES.items():
        if name in given and given[name] not in values:
            advice = f"give {' or '.join(values)}" if values else "leave it out of the URL and the environment"
            raise ConfigError(f"PostgreSQL's driver cannot honour this {name}; {advice}")
    if "require" in map(given.get, _UNSUPPORTED_PROTECTIONS) and given.get("sslmode") != "verify-full":
        given = {"sslrootcert": "system"} | given | {"sslmode": "verify-full"}
    _translate_tls(given)
    _translate_hosts(given)
    if schema := given.pop("schema", ""):
        given["search_path"] = schema
    seconds = given.pop("connect_timeout", "0")
    if not seconds.isdecimal():
        raise ConfigError("connect_timeout in the PostgreSQL URL must be a whole number of seconds")
    query = urlencode({name: value for name, value in given.items() if name in _FOR_THE_DRIVER}, quote_via=quote)
    known = {*_FOR_THE_DRIVER, *_FOR_OTHER_CLIENTS, *_ONLY_VALUES}
    settings = {name.lower(): value for name, value in given.items() if name not in known}
    if settings.get("synchronous_commit", "off").lower() in _LESS_DURABLE:
        settings["synchronous_commit"] = "on"
    return PostgresUrl(f"postgresql://?{query}", int(seconds) or CONNECT_SECONDS, settings)


def _variable(name: str) -> str:
    return f"PG{name.replace('_', '').upper()}"


def _parameters(url: SplitResult) -> dict[str, str]:
    """In libpq's order: the query's, then those before it, the service's and the environment's."""
    hosts = [urlsplit(f"//{each}") for each in url.netloc.rpartition("@")[2].split(",")]
    address = {
        "user": url.username,
        "password": url.password,
        "dbname": url.path[1:],
        "host": ",".join(each.hostname or "" for each in hosts),
        "port": ",".join(str(each.port or 5432) for each in hosts) if any(each.port for each in hosts) else "",
    }
    given = {name: unquote(value) for name, value in address.items() if value}
    given |= parse_qsl(url.query, strict_parsing=True)
    inherited = {name: value for name in _ALSO_IN_THE_ENVIRONMENT if (value := os.environ.get(_variable(name)))}
    either = inherited | given
    if service := either.get("service"):
        inherited |= _service(service, Path(either.get("servicefile", "~/.pg_service.conf")).expanduser())
    return {name: value for name, value in (inherited | given).items() if name not in ("service", "servicefile")}


def _service(name: str, file: Path) -> dict[str, str]:
    """The driver would read it too, and pass over the parameters that it does not know."""
    services = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, KeyError):  # Their messages may quote a password.
        services.read(file)
        return dict(services[name])
    raise ConfigError(f"cannot read the PostgreSQL service {name!r} from {file}")


def _translate_tls(given: dict[str, str]) -> None:
    """Turns other clients' ways of asking for TLS into the driver's."""
    asked = (given.pop("ssl", "false") != "false", given.pop("requiressl", "0") != "0")
    if "sslrootcert" in given:
        given.setdefault("sslmode", "verify-full")  # Or any server of the same authority could stand in for this one.
    mode = given.get("sslmode", "prefer")
    if mode == "no-verify" or (any(asked) and mode in ("allow", "prefer")):
        given["sslmode"] = "require"
    if given.keys() & {"sslrootcert", "sslcrl"} and mode in ("allow", "prefer", "require"):
        given["sslmode"] = "verify-ca"  # Otherwise the driver may check nothing against them.
    if given.get("sslrootcert") == "system":
        if not (roots := ssl.get_default_verify_paths().cafile):
            raise ConfigError("sslrootcert=system: this system has no file of trusted roots; set SSL_CERT_FILE")
        given |= {"sslrootcert": roots, "sslmode": "verify-full"}


def _translate_hosts(given: dict[str, str]) -> None:
    if addresses := given.pop("hostaddr", ""):
        if given.get("sslmode") == "verify-full" and given.get("host", addresses) != addresses:
            raise ConfigError("PostgreSQL's driver cannot connect to hostaddr and verify host; give only one of them")
        given["host"] = addresses
    if hosts := given.get("host"):
        given["host"] = ",".join(map(_in_brackets_if_ipv6, hosts.split(",")))
        if "," in hosts:
            given.setdefault("target_session_attrs", "read-write")


def _in_brackets_if_ipv6(host: str) -> str:
    return f"[{host}]" if host.count(":") > 1 and not host.startswith(("[", "/")) else host
