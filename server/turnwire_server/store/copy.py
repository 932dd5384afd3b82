"""Copies a SQLite store into an empty PostgreSQL database: one snapshot, in one transaction."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from turnwire_server.errors import ConfigError, StoreUnavailable
from turnwire_server.store.migrations import MIGRATIONS, migrate
from turnwire_server.store.opening import connect_postgres

if TYPE_CHECKING:
    from turnwire_server.store.databases.postgres import PostgresDatabase


async def copy_store(path: Path, url: str) -> dict[str, int]:
    """Copies every table, and returns how many rows each had. The source is only read."""
    if not path.is_file():
        raise ConfigError(f"{path}: there is no such file")
    try:
        with closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as source:
            # This fails if any server has the file open, and keeps one from opening it meanwhile.
            source.execute("PRAGMA locking_mode = EXCLUSIVE")
            source.execute("BEGIN EXCLUSIVE")
            _check(source, path)
            target = await connect_postgres(url)
            try:
                await migrate(target)
                return await _copy(source, target)
            finally:
                await target.close()
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise ConfigError(f"{path} is in use, and its runs would go on in both places; stop its server") from None
        raise ConfigError(f"{path}: cannot read it as a Turnwire database: {error}") from None
    except StoreUnavailable as error:
        raise ConfigError(f"the copy did not finish: {error}") from None


def _check(source: sqlite3.Connection, path: Path) -> None:
    """Refuses a source that is not in today's format."""
    [(version,)] = source.execute("SELECT coalesce(max(version), 0) FROM turnwire_format")
    if version != len(MIGRATIONS):
        remedy = "upgrade Turnwire" if version > len(MIGRATIONS) else "start and stop `turnwire serve` on it once"
        raise ConfigError(f"{path} has format version {version}, and this Turnwire copies {len(MIGRATIONS)}; {remedy}")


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
