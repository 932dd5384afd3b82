"""Copies a SQLite store into an empty PostgreSQL database: one snapshot, in one transaction."""

import sqlite3
from contextlib import closing
from typing import TYPE_CHECKING, cast

from turnwire_server.store.address import DatabaseAddress
from turnwire_server.store.opening import check_store, open_store
from turnwire_server.util.errors import ConfigError

if TYPE_CHECKING:
    from turnwire_server.store.databases.postgres import PostgresDatabase


async def copy_store(source: DatabaseAddress, target: DatabaseAddress) -> dict[str, int]:
    """Copies every table, and returns how many rows each had. The source is left with the hold engaged."""
    if not source.file or target.file:
        raise ConfigError("name the SQLite file first, and then the PostgreSQL database's URL")
    await check_store(source)
    try:
        with closing(sqlite3.connect(source.file, timeout=1, isolation_level=None)) as connection:
            # This fails if any server has the file open, and keeps one from opening it meanwhile.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("BEGIN EXCLUSIVE")
            async with open_store(target, create=True) as database:
                counts = await _copy(connection, cast("PostgresDatabase", database))
            _engage_hold(connection)
            return counts
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise ConfigError(f"{source} is in use, and its runs would go on in both places; stop its server") from None
        raise ConfigError(f"cannot use {source}: {error}") from None


def _engage_hold(source: sqlite3.Connection) -> None:
    """A server that is started on the old file by mistake must not make its runs' calls a second time."""
    source.execute("DELETE FROM dispatch_hold WHERE released_at IS NOT NULL")
    sql = "INSERT INTO dispatch_hold (reason) SELECT ? WHERE NOT EXISTS (SELECT 1 FROM dispatch_hold)"
    source.execute(sql, ["they may have gone on in a copy that `turnwire copy-db` made"])
    source.commit()


def tables_of(store: sqlite3.Connection) -> list[str]:
    """The names of the tables that hold a store's data."""
    ours = "type = 'table' AND name NOT LIKE 'sqlite%' AND name <> 'turnwire_format'"
    return [name for (name,) in store.execute(f"SELECT name FROM sqlite_master WHERE {ours}")]


async def _copy(source: sqlite3.Connection, target: "PostgresDatabase") -> dict[str, int]:
    from turnwire_server.store.databases.postgres import storable

    tables = tables_of(source)
    counts = {}
    async with target.connection(seconds=None) as connection:
        await connection.execute("BEGIN; SET LOCAL lock_timeout = '10s'")
        await connection.execute(f"LOCK TABLE {', '.join(tables)} IN EXCLUSIVE MODE")
        for name in tables:
            if await connection.fetch(f"SELECT 1 FROM {name} LIMIT 1"):
                await connection.execute("ROLLBACK")
                raise ConfigError(f"the PostgreSQL database is not empty (its table {name} has rows); give a new one")
        for name in tables:
            rows = source.execute(f"SELECT * FROM {name}")
            status = await connection.copy_records_to_table(name, records=map(storable, rows))
            counts[name] = int(status.removeprefix("COPY "))
        await connection.execute("COMMIT")
    return counts
