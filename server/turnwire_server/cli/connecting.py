"""How a command reaches the service: at `--server`, or through a server inside its own process."""

import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from turnwire import Client, Tls
from turnwire_server.cli import logs
from turnwire_server.cli.store_flags import McpConfig, StoreFlags, say_which
from turnwire_server.cli.terminal import complain, note, show
from turnwire_server.util.errors import ConfigError

if TYPE_CHECKING:
    from turnwire_server.config import Config
    from turnwire_server.telemetry import Telemetry

_REMOTE = Group("To use a running server", sort_key=1)
_LOCAL = Group("Without --server", sort_key=2)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RemoteTarget:
    """The flags that reach a running server."""

    server: Annotated[str | None, Parameter(group=_REMOTE, env_var="TURNWIRE_SERVER", metavar="HOST:PORT")] = None
    """Its address."""
    token: Annotated[str | None, Parameter(group=_REMOTE, env_var="TURNWIRE_TOKEN")] = None
    """A bearer token."""
    token_file: Annotated[Path | None, Parameter(group=_REMOTE)] = None
    """A file with the token, in place of --token. It is read again for each request and each reconnection."""
    tls: Annotated[bool, Parameter(group=_REMOTE, show_default=False)] = False
    """Use TLS. The next three imply it."""
    tls_ca: Annotated[Path | None, Parameter(group=_REMOTE)] = None
    """The authority to trust, in place of the public ones."""
    tls_cert: Annotated[Path | None, Parameter(group=_REMOTE)] = None
    """A client certificate."""
    tls_key: Annotated[Path | None, Parameter(group=_REMOTE)] = None
    """Its private key."""


@Parameter(name="*", group=_LOCAL)
@dataclass(frozen=True, kw_only=True)
class Target(StoreFlags, RemoteTarget):
    """A command takes these flags with the parameter `target: Target = EMBEDDED`."""

    tenant: str | None = None
    """The tenant to act on, if the config has several."""

    def flags(self) -> list[str]:
        """For a command that we suggest. They leave out what may be secret: the token, and a database's URL."""
        given = {"--server": self.server, "--config": self.config, "--db": self.db and self.address().flag}
        given |= {"--tenant": self.tenant, "--token-file": self.token_file}
        given |= {"--tls-ca": self.tls_ca, "--tls-cert": self.tls_cert, "--tls-key": self.tls_key}
        return [str(part) for pair in given.items() if pair[1] for part in pair] + ["--tls"] * self.tls


EMBEDDED = Target()
UNSERVED = "The run goes on once `turnwire serve` is running on this database, or a local client asks for it."
LocalMcpConfig = Annotated[McpConfig, Parameter(group=_LOCAL)]


@asynccontextmanager
async def connect(
    target: Target,
    *,
    mcp_config: Path | None = None,
    agent: str | None = None,
    create: bool = False,
    read_only: bool = False,
) -> AsyncIterator[Client]:
    """`mcp_config` and `agent` are as for `load`. Only a command that starts new work may `create` a store.

    One that is `read_only` needs none of the config's secrets, and its own server writes nothing unasked.
    """
    if target.server:
        if target.tenant:
            raise ConfigError("--tenant does not go with --server or TURNWIRE_SERVER; your credentials give the tenant")
        for flag, value in {"--config": target.config, "--db": target.db, "--mcp-config": mcp_config}.items():
            if value:
                raise ConfigError(f"{flag} does not go with --server or TURNWIRE_SERVER; give it to `turnwire serve`")
        async with remote(target.server, target) as client:
            yield client
        return
    token_flag = target.token and target.token != os.environ.get("TURNWIRE_TOKEN")
    if token_flag or any((target.token_file, target.tls, target.tls_ca, target.tls_cert, target.tls_key)):
        raise ConfigError("--token and the TLS flags need --server")
    from turnwire_server.store.opening import check_store

    config = store_config(target) if read_only else load(target.config, mcp_config, agent)
    tenant = tenant_of(config, target.tenant)
    address = target.address(config)
    if not create:
        await check_store(address)
        say_which(address)
    if agent in config.agents and config.agents[agent].toolsets and address.file:
        complain(f"the agent {agent!r} has hosted tools, which only `turnwire serve` can reach; name it with --server")
    # Whoever types the command is the one user of the sessions that it starts.
    config = config.model_copy(update={"single_user": True})
    async with embedded(config, target.db, tenant, read_only=read_only) as client:
        yield client


def confirm(done: str, target: Target) -> None:
    """Says that a waiting run has been given its answer, and whether a server will now act on that."""
    show(done)
    if not target.server:
        note(UNSERVED)


def tenant_of(config: "Config", asked: str | None) -> str:
    from turnwire_server.app import choose_tenant

    return choose_tenant(config, asked, "--tenant")


def load(
    path: Path | None,
    mcp_config: Path | None = None,
    agent: str | None = None,
    *,
    warn: Callable[[str], None] = complain,
) -> "Config":
    """The config with the servers of an `mcpServers` file added, to it and to the named `agent`."""
    from turnwire_server.config import load_config

    config = load_config(path)
    if mcp_config is None:
        return config
    from turnwire_server.tools.mcp.editor_file import load_mcp_file

    loaded = load_mcp_file(mcp_config)
    for warning in loaded.warnings:
        warn(warning)
    servers = loaded.servers
    agents = dict(config.agents)
    if agent in agents:
        agents[agent] = agents[agent].model_copy(update={"mcp_servers": [*agents[agent].mcp_servers, *servers]})
    return config.with_mcp_servers(servers, mcp_config).model_copy(update={"agents": agents})


def store_config(target: Target) -> "Config":
    """Only what the config says of its database and its tenants, with a token of no use for each principal."""
    from turnwire_server.config import DEFAULT_FILE, Config
    from turnwire_server.util.settings import read_toml, validate

    file = target.config or DEFAULT_FILE
    given = read_toml(file) if target.config or file.is_file() else {}
    kept = {key: given[key] for key in ("principals", *(() if target.db else ("db",))) if key in given}
    for principal in kept["principals"].values() if isinstance(kept.get("principals"), dict) else ():
        if isinstance(principal, dict):
            principal |= {"token": secrets.token_urlsafe(), "tokens": [], "certificate": None}
    return validate(Config, kept, str(file), file.parent)


def mcp_server_names(mcp_config: Path | None) -> list[str]:
    """For the `mcp_servers` of an inline agent."""
    if mcp_config is None:
        return []
    from turnwire_server.tools.mcp.editor_file import load_mcp_file

    return list(load_mcp_file(mcp_config).servers)


@asynccontextmanager
async def embedded(
    config: "Config",
    db: str | Path | None = None,
    tenant: str = "default",
    telemetry: "Telemetry | None" = None,
    *,
    read_only: bool = False,
) -> AsyncIterator[Client]:
    """A client of a server in this process, which executes only the runs that this client asks for.

    A process sets up telemetry only once, so a command that starts several servers passes its own.
    """
    from turnwire_server.app import Server
    from turnwire_server.telemetry import from_environment

    logs.for_people(config)
    with closing(telemetry or from_environment()) as telemetry:
        async with (
            Server(config, db=db, embedded=True, read_only=read_only, tenant=tenant, telemetry=telemetry) as server,
            Client(server.address, token=server.token) as client,
        ):
            yield client


def remote(address: str, target: RemoteTarget) -> Client:
    """A client of a running server."""
    if address.startswith(("http://", "https://")):
        raise ConfigError("write --server as HOST:PORT, with no http:// or https://; --tls turns on TLS")
    files = (target.tls_ca, target.tls_cert, target.tls_key)
    try:
        tls = Tls(*files) if target.tls or any(files) else None
        if tls:
            tls.credentials()  # The client would read the files only at its first request.
        return Client(address, token=target.token_file.read_text if target.token_file else target.token, tls=tls)
    except ValueError as error:
        raise ConfigError(str(error)) from None
