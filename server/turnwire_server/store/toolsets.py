"""Toolsets' definitions and owners, kept so that a run can start while its host is away or on another server."""

from collections.abc import Callable, Collection
from hashlib import sha256
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.store.databases.base import Connection, Database, for_ids
from turnwire_server.store.note_pb2 import Registration
from turnwire_server.util.errors import conflict, forbidden

KEPT_SECONDS = 30 * 86400
"""For a private toolset, and for the revision of a host instance, after it last registered."""


class Registrant(NamedTuple):
    """The host instance that registers a toolset."""

    tenant: str
    principal: str
    executor: str


async def register(
    database: Database,
    host: Registrant,
    toolset: pb.Toolset,
    owners: Collection[str] | None,
    can_stand_in: Callable[[pb.Toolset, pb.Toolset], bool],
    now: float,
) -> Registration:
    """Store a toolset if the principal may have its name. `owners` are those that config names, if it does.

    `can_stand_in(new, old)` says whether a private toolset may be served with other definitions than it began with.
    """
    taken = forbidden(f"the toolset name {toolset.name!r} belongs to another principal", "register.name")
    if owners is not None and host.principal not in owners:
        raise taken
    expires_at = now + KEPT_SECONDS if toolset.private else None
    registration = _registration(toolset, host.principal, 0)

    async def write(connection: Connection) -> None:
        [(owner, stored, revision)] = await connection.execute(
            "INSERT INTO hosted_toolsets (tenant, name, owner, info, expires_at) "
            "VALUES ($1, $2, $3, $4, $5) ON CONFLICT (tenant, name) "
            "DO UPDATE SET expires_at = excluded.expires_at RETURNING owner, info, revision",
            *(host.tenant, toolset.name, host.principal, toolset.SerializeToString(), expires_at),
        )
        if owner != host.principal and owners is None:
            raise taken
        earlier = pb.Toolset.FromString(stored)
        if earlier.private or toolset.private:
            if owner != host.principal or not can_stand_in(toolset, earlier):
                problem = "has other definitions: its tools' names, schemas and tiers, and its hooks, cannot change"
                raise conflict("TOOLSET_DIFFERS", f"the private toolset {toolset.name!r} {problem}")
            return
        registration.revision = await _revision_of(connection, host, registration, revision, now)
        if registration.revision > revision:
            await _replace(connection, host.tenant, revision, registration)

    await database.transact(write)
    return registration


async def get(database: Database, tenants: Collection[str], name: str) -> dict[str, Registration]:
    """By tenant, the version that new runs get, as long as some host serves it."""
    sql = "SELECT tenant, owner, info, revision FROM hosted_toolsets WHERE name = $1 AND tenant IN (?)"
    rows = await for_ids(database.query, sql, tenants, name)
    return {tenant: _registration(pb.Toolset.FromString(info), owner, rev) for tenant, owner, info, rev in rows}


async def named(database: Database, tenant: str) -> list[Registration]:
    """A tenant's toolsets that are not private."""
    sql = "SELECT owner, info, revision FROM hosted_toolsets WHERE tenant = $1 AND expires_at IS NULL"
    rows = await database.query(sql, tenant)
    return [_registration(pb.Toolset.FromString(info), owner, revision) for owner, info, revision in rows]


async def was_registered_lately(database: Database, tenant: str, name: str) -> bool:
    """Within `KEPT_SECONDS`. A named toolset itself is kept for good."""
    sql = "SELECT 1 FROM toolset_revisions WHERE tenant = $1 AND name = $2 LIMIT 1"
    return bool(await database.query(sql, tenant, name))


async def tool_names(database: Database, only_tenant: str = "") -> dict[str, set[str]]:
    """By tenant, the tools of the named toolsets and of the newest private ones, up to 1,000 toolsets in all."""
    names: dict[str, set[str]] = {}
    sql = "SELECT tenant, info FROM hosted_toolsets WHERE $1 IN ('', tenant) ORDER BY expires_at DESC NULLS FIRST"
    for tenant, info in await database.query(f"{sql} LIMIT 1000", only_tenant):
        names.setdefault(tenant, set()).update(tool.name for tool in pb.Toolset.FromString(info).tools)
    return names


async def replace(database: Database, tenant: str, stored: Registration, served: Registration) -> None:
    """Make `served` the version for new runs, unless a host has registered another since `stored` was read."""
    await database.transact(lambda connection: _replace(connection, tenant, stored.revision, served))


async def forget_old(connection: Connection, now: float) -> None:
    await connection.execute("DELETE FROM hosted_toolsets WHERE expires_at < $1", now)
    await connection.execute("DELETE FROM toolset_revisions WHERE expires_at < $1", now)


def _registration(toolset: pb.Toolset, principal: str, revision: int) -> Registration:
    digest = sha256(toolset.SerializeToString(deterministic=True)).digest()
    return Registration(toolset=toolset, principal=principal, revision=revision, digest=digest)


async def _revision_of(connection: Connection, host: Registrant, new: Registration, current: int, now: float) -> int:
    """A new instance or a new definition gets the next revision. A reconnect keeps its own, and so is no rollback."""
    toolset = (host.tenant, new.toolset.name)
    sql = "SELECT coalesce(max(revision), 0) FROM toolset_revisions WHERE tenant = $1 AND name = $2"
    [(latest,)] = await connection.execute(sql, *toolset)
    [(revision,)] = await connection.execute(
        "INSERT INTO toolset_revisions (tenant, name, executor, digest, revision, expires_at) "
        "VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (tenant, name, executor) DO UPDATE SET "
        "revision = CASE WHEN toolset_revisions.digest = excluded.digest "
        "THEN toolset_revisions.revision ELSE excluded.revision END, "
        "digest = excluded.digest, expires_at = excluded.expires_at RETURNING revision",
        *(*toolset, host.executor, new.digest, max(latest, current) + 1, now + KEPT_SECONDS),
    )
    return int(revision)


async def _replace(connection: Connection, tenant: str, revision: int, new: Registration) -> None:
    await connection.execute(
        "UPDATE hosted_toolsets SET owner = $4, info = $5, revision = $6 "
        "WHERE tenant = $1 AND name = $2 AND revision = $3",
        *(tenant, new.toolset.name, revision, new.principal, new.toolset.SerializeToString(), new.revision),
    )
