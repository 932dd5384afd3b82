"""Doctor's checks of the config, the database, Temporal, MCP servers and tool rules. None changes anything."""

import asyncio
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from turnwire_server.api.auth.certificates import TlsFiles
from turnwire_server.api.grpc.listener import is_loopback
from turnwire_server.app import Server
from turnwire_server.cli.doctor.findings import Finding
from turnwire_server.config import Config
from turnwire_server.context import skills
from turnwire_server.plugins import Plugins
from turnwire_server.policy.caller import DEFAULT_TENANT
from turnwire_server.policy.near_misses import near_misses
from turnwire_server.skills.library import load_skills
from turnwire_server.store import toolsets
from turnwire_server.store.address import DatabaseAddress
from turnwire_server.store.credentials import Credentials
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.databases.sqlite import SqliteDatabase
from turnwire_server.store.migrations import FORMAT, stored_format
from turnwire_server.store.opening import open_store
from turnwire_server.tools.mcp.accounts import NO_SIGN_IN
from turnwire_server.tools.mcp.source import McpSource
from turnwire_server.util.clock import Clock
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.fairness import Customer
from turnwire_server.util.wording import count

if TYPE_CHECKING:
    from turnwire_server.store.databases.postgres import PostgresDatabase

WAIT_SECONDS = 20
NOTIFICATION_SECONDS = 5
POOLER_ADVICE = "Connect directly, or through a pooler in session mode."


class _Hosted(NamedTuple):
    """What hosts have registered."""

    tool_names: dict[str, set[str]]
    """By the tenant that they serve."""
    findings: list[Finding]


def config_problems(error: ConfigError) -> list[Finding]:
    return [Finding("problem", "config", line) for line in str(error).splitlines()]


def check_config(config: Config) -> list[Finding]:
    """What `serve` would refuse at its start, and what would fail only once an agent runs."""
    loaders: list[Callable[[], object]] = [
        lambda: Server(config),
        lambda: Plugins(config.plugins, config.timeouts.hook, config.folder),
        config.credentials,
    ]
    if tls := config.tls:
        loaders.append(lambda: TlsFiles(tls).check())
    findings = list(_check_agents(config))
    for load in loaders:
        try:
            load()
        except ConfigError as error:
            findings += config_problems(error)
    return findings or [Finding("ok", "config", f"it is valid, with {count(len(config.agents), 'agent')}")]


def _check_agents(config: Config) -> Iterator[Finding]:
    for name, agent in config.agents.items():
        subject = f"agent {name}"
        for server in agent.mcp_servers:
            if server not in config.mcp_servers:
                advice = f"Add [mcp_servers.{server}], or pass the --mcp-config that the server is given."
                yield Finding("problem", subject, f"there is no MCP server named {server!r}", advice)
        if agent.workspace is not None and not agent.workspace.is_dir():
            yield Finding("problem", subject, f"its workspace, {agent.workspace}, is not a folder")
        library, problems = load_skills([str(folder) for folder in agent.skills])
        for problem in problems:
            yield Finding("problem", subject, f"a skill is broken: {problem}")
        for warning in skills.warnings(library, agent.builtin_tools):
            yield Finding("warning", subject, warning)


async def check_services(config: Config, address: DatabaseAddress) -> list[Finding]:
    (database, hosted), (mcp, mcp_tools) = await asyncio.gather(
        _check_database(config, address), _check_mcp_servers(config)
    )
    rules = _check_rules(config, mcp_tools, hosted.tool_names)
    return [database, *await _check_temporal(config), *mcp, *hosted.findings, *rules]


async def _check_database(config: Config, address: DatabaseAddress) -> tuple[Finding, _Hosted]:
    nothing = _Hosted({}, [])
    try:
        if address.file and not address.file.exists():
            return _check_new_file(address.file), nothing
        async with asyncio.timeout(WAIT_SECONDS), open_store(address, oldest=0) as database:
            with suppress(_Undo):
                await database.transact(_try_writing)
            if not isinstance(database, SqliteDatabase) and not await _carries_notifications(database):
                detail = f"{address} delivers no notifications, which replicas need"
                return Finding("problem", "database", detail, POOLER_ADVICE), nothing
            if 0 < (version := await stored_format(database)) < FORMAT:
                advice = "Stop older servers, and then `turnwire serve` or `turnwire migrate` migrates it."
                return Finding("warning", "database", f"{address} has the older format {version}", advice), nothing
            credentials = Credentials(database, config.keyring(), Clock())
            if version and config.per_user_servers() and (problem := await credentials.check_keys()):
                return Finding("problem", "database", problem), nothing
            hosted = await _read_toolsets(config, database) if version else nothing
            return Finding("ok", "database", f"{address} can be read and written"), hosted
    except (ConfigError, OSError) as error:
        advice = "Check `db` in the config, and that the database is up and this user may write to it."
        if "prepared statement" in str(error):  # A pooler gave the statement to another connection.
            advice = POOLER_ADVICE
        return Finding("problem", "database", str(error) or f"no answer within {WAIT_SECONDS} s", advice), nothing


async def _read_toolsets(config: Config, database: Database) -> _Hosted:
    hosted, sharing = _Hosted(await toolsets.tool_names(database), []), config.sharing()
    for tenant in sorted({*config.known_tenants(), *hosted.tool_names}):
        if shared := await sharing.shared_with(database, tenant):
            names = hosted.tool_names.setdefault(tenant, set())
            names.update(tool.name for each in shared.values() for tool in each.toolset.tools)
            served = ", ".join(f"{name} from {shared[name].principal}" for name in sorted(shared))
            hosted.findings.append(Finding("ok", f"tenant {tenant}", f"it is served {served}"))
    return hosted


def _check_new_file(path: Path) -> Finding:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if folder.is_dir() and os.access(folder, os.W_OK | os.X_OK):
        return Finding("ok", "database", f"{path} will be created")
    detail = f"{path} cannot be created, since {folder} is not a folder that this user may write to"
    return Finding("problem", "database", detail, "Set `db` in the config to another path.")


class _Undo(Exception):
    """Rolls back the test write."""


async def _try_writing(connection: Connection) -> None:
    await connection.execute("CREATE TABLE IF NOT EXISTS turnwire_format (version INTEGER NOT NULL)")
    await connection.execute("INSERT INTO turnwire_format (version) VALUES (0)")
    raise _Undo


async def _carries_notifications(database: "PostgresDatabase") -> bool:
    """A pooler in transaction mode takes a LISTEN, and then passes nothing on."""
    heard = asyncio.Event()

    def hear(*_: object) -> None:
        heard.set()

    async with database.connection(WAIT_SECONDS) as listener, database.connection(WAIT_SECONDS) as sender:
        await listener.add_listener("turnwire_doctor", hear)
        await sender.execute("NOTIFY turnwire_doctor")
        with suppress(TimeoutError):
            await asyncio.wait_for(heard.wait(), NOTIFICATION_SECONDS)
        was_heard = heard.is_set()  # The next statement could be handed the connection that has it.
        await listener.remove_listener("turnwire_doctor", hear)
    return was_heard


async def _check_temporal(config: Config) -> list[Finding]:
    if config.temporal is None:
        return []
    try:
        from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

        from turnwire_server.scheduling.temporal.connecting import RPC_TIMEOUT, connect, load_tls
    except ModuleNotFoundError as error:
        return [Finding("problem", "Temporal", f"it needs {error.name}", "Install Turnwire with its extra, `fleet`.")]
    address, namespace = config.temporal.address, config.temporal.namespace
    try:
        client = await connect(config.temporal, load_tls(config.temporal))
        request = DescribeNamespaceRequest(namespace=namespace)
        await client.workflow_service.describe_namespace(request, timeout=RPC_TIMEOUT)
    except Exception as error:  # Its SDK has no one type for a failure to connect.
        detail = f"{address}: {str(error) or 'it did not answer'}"
        return [Finding("problem", "Temporal", detail, "Start it, or correct [temporal] in the config.")]
    return [Finding("ok", "Temporal", f"{address} has the namespace {namespace!r}")]


async def _check_mcp_servers(config: Config) -> tuple[list[Finding], set[str]]:
    """A finding for each server, and the names of their tools."""
    tool_names: set[str] = set()
    source = McpSource(config.mcp_servers)

    async def check(name: str) -> Finding:
        subject = f"MCP server {name}"
        if config.mcp_servers[name].per_user:
            if config.http_listen and (config.public_url or is_loopback(config.http_listen)):
                return Finding("ok", subject, "it takes each user's own credential, so it was not tried")
            return Finding("warning", subject, f"users can have only tokens that you set, since {NO_SIGN_IN}")
        tools, failures = await source.tools(Customer(DEFAULT_TENANT), [name])
        tool_names.update(tool.definition.name for tool in tools)
        if not any(each.connected for each in source.describe() if each.name == name):
            return Finding("problem", subject, failures[0], f"Check its command or URL in mcp_servers.{name}.")
        detail = "; ".join([f"it offers {count(len(tools), 'tool')}", *failures, *source.withheld(name)])
        return Finding("ok" if tools and not failures else "warning", subject, detail)

    try:
        return await asyncio.gather(*map(check, config.mcp_servers)), tool_names
    finally:
        await source.close()


def _check_rules(config: Config, mcp_tools: Collection[str], hosted: dict[str, set[str]]) -> Iterator[Finding]:
    """Checks the tool rules against the tools that can be known without starting a run."""
    shared = set(mcp_tools)
    for agent in config.agents.values():
        shared.update(agent.builtin_tools, (tool.name for tool in agent.deferred_tools))
    warnings = (
        warning
        for tenant in sorted({DEFAULT_TENANT, *config.tenants, *hosted})
        for warning in near_misses(config.rules_for(tenant), sorted(shared | hosted.get(tenant, set())), typos=True)
    )
    for warning in dict.fromkeys(warnings):
        yield Finding("warning", "tool rules", warning)
