"""Toolsets' definitions and owners, kept so that a run can start while its host is away or on another server."""

from collections.abc import Collection

from turnwire import v1 as pb
from turnwire_server.errors import conflict, forbidden
from turnwire_server.store.databases.base import Connection, Database

PRIVATE_KEPT_SECONDS = 30 * 86400


async def register(
    database: Database, tenant: str, principal: str, toolset: pb.Toolset, owners: Collection[str] | None, now: float
) -> None:
    """Store a toolset if the principal may have its name. `owners` are those that config names, if it does."""
    taken = forbidden(f"the toolset name {toolset.name!r} belongs to another principal", "register.name")
    if owners is not None and principal not in owners:
        raise taken
    expires_at = now + PRIVATE_KEPT_SECONDS if toolset.private else None
    values = (tenant, toolset.name, principal, toolset.SerializeToString(), expires_at)

    async def write(connection: Connection) -> None:
        [(owner, stored)] = await connection.execute(
            "INSERT INTO registered_toolsets (tenant, name, owner, info, expires_at) "
            "VALUES ($1, $2, $3, $4, $5) ON CONFLICT (tenant, name) "
            "DO UPDATE SET expires_at = excluded.expires_at RETURNING owner, info",
            *values,
        )
        if owner != principal and owners is None:
            raise taken
        earlier = pb.Toolset.FromString(stored)
        if earlier != toolset or owner != principal:
            if earlier.private or toolset.private:
                raise conflict("TOOLSET_DIFFERS", f"the private toolset {toolset.name!r} has other definitions")
            sql = "UPDATE registered_toolsets SET owner = $3, info = $4 WHERE tenant = $1 AND name = $2"
            await connection.execute(sql, *values[:4])

    await database.transact(write)


async def get(database: Database, tenant: str, name: str) -> tuple[str, pb.Toolset] | None:
    """A toolset's owner and definition."""
    sql = "SELECT owner, info FROM registered_toolsets WHERE tenant = $1 AND name = $2"
    rows = await database.query(sql, tenant, name)
    return (rows[0][0], pb.Toolset.FromString(rows[0][1])) if rows else None


async def forget_old(connection: Connection, now: float) -> None:
    await connection.execute("DELETE FROM registered_toolsets WHERE expires_at < $1", now)
