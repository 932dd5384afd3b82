"""Tenants' own agents: versions that never change, and which of them is published."""

from collections.abc import Sequence
from copy import copy

from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.store.databases.base import Connection, Database, Query, Row, placeholders
from turnwire_server.store.paging import bad_page_token, how_many_fit, number_in, page_size
from turnwire_server.store.reports import audit
from turnwire_server.util.errors import Refused, not_found, over_limit

MAX_AGENTS = 1000
MAX_VERSIONS = 100_000

_COLUMNS = "latest, published, archived, draft, info"
_VERSIONS = "agents JOIN agent_versions USING (tenant, name) WHERE tenant = $1"
_IS_CURRENT = "version = CASE WHEN published = 0 THEN latest ELSE published END"


def _described(row: Row) -> pb.AgentVersion:
    latest, published, archived, draft, info = row
    version = pb.AgentVersion.FromString(info)
    version.latest_version = latest
    version.published = version.version == published
    version.archived = bool(archived)
    version.draft = bool(draft)
    return version


async def find(query: Query, tenant: str, name: str, number: int = 0) -> tuple[pb.AgentVersion, int] | None:
    """A version, and the number of the published one. With no `number`: that one or, if none is, the newest."""
    which = "version = $3" if number else _IS_CURRENT
    sql = f"SELECT {_COLUMNS} FROM {_VERSIONS} AND name = $2 AND {which}"
    rows = await query(sql, tenant, name, *filter(None, [number]))
    return (_described(rows[0]), rows[0][1]) if rows else None


async def get(query: Query, tenant: str, name: str, number: int = 0) -> pb.AgentVersion:
    if found := await find(query, tenant, name, number):
        return found[0]
    if number and (found := await find(query, tenant, name)):
        raise not_found("agent", f"{name}@{number}", "version", f"its versions go up to {found[0].latest_version}")
    raise not_found("agent", name, "name", "the tenant has stored none of that name")


async def published_number(connection: Connection, tenant: str, name: str) -> int | None:
    """None if the agent is archived."""
    sql = "SELECT published FROM agents WHERE tenant = $1 AND name = $2 AND archived = 0"
    return next((int(number) for (number,) in await connection.execute(sql, tenant, name)), None)


async def published_names(database: Database, tenant: str, limit: int) -> list[str]:
    sql = "SELECT name FROM agents WHERE tenant = $1 AND published > 0 ORDER BY name LIMIT $2"
    return [name for (name,) in await database.query(sql, tenant, limit)]


async def list_current(database: Database, tenant: str, after_name: str) -> tuple[list[pb.AgentVersion], bool]:
    """A page of the agents that are not archived, each as `find` gives it; and whether more follow."""
    rest = f"AND name > $2 AND archived = 0 AND {_IS_CURRENT} ORDER BY name"
    return await _page(database, rest, (tenant, after_name), page_size(0))


async def list_versions(
    database: Database, tenant: str, request: pb.ListAgentVersionsRequest
) -> pb.ListAgentVersionsResponse:
    before = min(number_in(request.page_token or "0", bad_page_token()), MAX_VERSIONS) or MAX_VERSIONS + 1
    await get(database.query, tenant, request.name)
    rest = "AND name = $2 AND version < $3 ORDER BY version DESC"
    versions, has_more = await _page(database, rest, (tenant, request.name, before), page_size(request.page_size))
    return pb.ListAgentVersionsResponse(
        versions=versions, next_page_token=str(versions[-1].version) if has_more else ""
    )


async def _page(
    database: Database, rest: str, values: Sequence[object], size: int
) -> tuple[list[pb.AgentVersion], bool]:
    sizes = await database.query(f"SELECT length(info) FROM {_VERSIONS} {rest} LIMIT {size + 1}", *values)
    count = how_many_fit([length for (length,) in sizes[:size]])
    rows = await database.query(f"SELECT {_COLUMNS} FROM {_VERSIONS} {rest} LIMIT {count}", *values)
    return [_described(row) for row in rows], bool(rows) and len(sizes) > count


async def put(database: Database, tenant: str, request: pb.PutAgentRequest, new: pb.AgentVersion) -> pb.AgentVersion:
    """Stores `new` under the next number, unless the request has been granted before."""
    name = request.name

    async def write(connection: Connection) -> pb.AgentVersion:
        latest = await _lock(connection, tenant, name)
        sql = "SELECT version FROM agent_versions WHERE tenant = $1 AND name = $2 AND request_id = $3"
        for (number,) in await connection.execute(sql, tenant, name, request.request_id) if request.request_id else ():
            return _as_repeat(await get(connection.execute, tenant, name, number), new)
        if request.HasField("expected_version") and request.expected_version != latest:
            problem = f"expected_version is {request.expected_version}, and the newest version of {name!r} is {latest}"
            raise Refused(StatusCode.ABORTED, "STALE_VERSION", f"{problem}; read it again", "expected_version")
        if latest >= MAX_VERSIONS:
            raise over_limit(f"an agent has up to {MAX_VERSIONS:,} versions", "name")
        version = copy(new)
        version.version = latest + 1
        await connection.execute(
            "INSERT INTO agent_versions (tenant, name, version, request_id, info) VALUES ($1, $2, $3, $4, $5)",
            *(tenant, name, version.version, request.request_id, version.SerializeToString()),
        )
        sql = "UPDATE agents SET latest = $3 WHERE tenant = $1 AND name = $2"
        await connection.execute(sql, tenant, name, version.version)
        if not request.draft:
            await _publish(connection, tenant, name, version.version, new.principal, new.create_time.ToSeconds())
        await _check_count(connection, tenant)
        return await get(connection.execute, tenant, name, version.version)

    return await database.transact(write)


async def publish(
    database: Database, tenant: str, request: pb.PublishAgentRequest, by: str, now: float
) -> pb.AgentVersion:
    name, number = request.name, request.version

    async def write(connection: Connection) -> pb.AgentVersion:
        if request.HasField("expected_published_version"):
            await _lock(connection, tenant, name)
            published = await published_number(connection, tenant, name) or 0
            if published not in (request.expected_published_version, number):
                found = f"version {published}" if published else "no version"
                problem = f"{name!r} has changed, and {found} is now published; look again"
                raise Refused(StatusCode.ABORTED, "STALE_VERSION", problem, "expected_published_version")
        await _publish(connection, tenant, name, number, by, now)
        await _check_count(connection, tenant)
        return await get(connection.execute, tenant, name, number)

    return await database.transact(write)


async def archive(database: Database, tenant: str, name: str, by: str, now: float) -> None:
    async def write(connection: Connection) -> None:
        await get(connection.execute, tenant, name)
        sql = "UPDATE agents SET published = 0, archived = 1 WHERE tenant = $1 AND name = $2 AND archived = 0"
        if await connection.execute(f"{sql} RETURNING 1", tenant, name):
            await audit.write(connection, tenant, pb.AuditEntry(decision="archived", decided_by=by, reason=name), now)

    await database.transact(write)


async def copy_current(source: Database, target: Database, tenant: str, reference: str) -> None:
    """Gives an empty store the version of each agent that `find` gives, and one such as "support@3"."""
    agents = await source.query(
        "SELECT tenant, name, latest, published, archived FROM agents WHERE tenant = $1", tenant
    )
    versions = await source.query(
        f"SELECT tenant, name, version, request_id, draft, info FROM {_VERSIONS} "
        f"AND ({_IS_CURRENT} OR name || '@' || version = $2)",
        *(tenant, reference),
    )

    async def write(connection: Connection) -> None:
        for table, rows in {"agents": agents, "agent_versions": versions}.items():
            for row in rows:
                await connection.execute(f"INSERT INTO {table} VALUES ({placeholders(len(row))})", *row)

    await target.transact(write)


async def _lock(connection: Connection, tenant: str, name: str) -> int:
    """Makes other writers of the agent wait, and gives its newest version."""
    [(latest,)] = await connection.execute(
        "INSERT INTO agents (tenant, name, latest, published, archived) VALUES ($1, $2, 0, 0, 0) "
        "ON CONFLICT (tenant, name) DO UPDATE SET latest = agents.latest RETURNING latest",
        *(tenant, name),
    )
    return int(latest)


async def _publish(connection: Connection, tenant: str, name: str, number: int, by: str, now: float) -> None:
    sql = "UPDATE agents SET published = $3, archived = 0 WHERE tenant = $1 AND name = $2 AND published <> $3"
    if await connection.execute(f"{sql} RETURNING 1", tenant, name, number):
        sql = "UPDATE agent_versions SET draft = 0 WHERE tenant = $1 AND name = $2 AND version = $3"
        await connection.execute(sql, tenant, name, number)
        entry = pb.AuditEntry(decision="published", decided_by=by, reason=f"{name}@{number}")
        await audit.write(connection, tenant, entry, now)


async def _check_count(connection: Connection, tenant: str) -> None:
    [(count,)] = await connection.execute("SELECT count(*) FROM agents WHERE tenant = $1 AND archived = 0", tenant)
    if count > MAX_AGENTS:
        raise over_limit(f"a tenant stores up to {MAX_AGENTS:,} agents; archive one", "name")


def _as_repeat(first: pb.AgentVersion, new: pb.AgentVersion) -> pb.AgentVersion:
    if (first.agent, first.extends, first.end_users) != (new.agent, new.extends, new.end_users):
        message = f"this request_id stored version {first.version}, which has other content"
        raise Refused(StatusCode.ALREADY_EXISTS, "REQUEST_ID_REUSED", message, "request_id")
    return first
