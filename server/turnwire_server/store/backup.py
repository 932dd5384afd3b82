"""Writes one snapshot of a store that may be in use to a new SQLite file, with the hold engaged."""

import asyncio
import os
import sqlite3
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from turnwire_server.errors import ConfigError, StoreUnavailable
from turnwire_server.store import hold
from turnwire_server.store.copy import tables_of
from turnwire_server.store.databases.sqlite import LOCK_WAIT_SECONDS, SqliteDatabase
from turnwire_server.store.migrations import MIGRATIONS, stored_format
from turnwire_server.store.opening import connect_postgres, describe_database, open_database

ROWS_AT_ONCE = 100


async def back_up(address: str, target: Path) -> None:
    """The source is only read, and keeps its format. `target` appears only once it is whole."""
    if target.exists():
        raise ConfigError(f"{target} exists, and a backup replaces nothing; name a new file")
    if not target.parent.is_dir():
        raise ConfigError(f"{target.parent}: there is no such folder")
    began = datetime.now(UTC)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as folder:
        partial = Path(folder, "partial.db")
        try:
            if "://" in address:
                await _copy_postgres(address, partial)
            else:
                await asyncio.to_thread(_copy_sqlite, Path(address), partial)
            copy = SqliteDatabase(partial)
            try:
                await hold.engage(copy, f"this database is a backup from {began:%Y-%m-%d %H:%M:%S} UTC")
            finally:
                await copy.close()
        except (sqlite3.Error, StoreUnavailable) as error:
            raise ConfigError(f"the backup did not finish: {error}") from None
        with partial.open("r+b") as file:
            os.fsync(file)
        partial.rename(target)


def _copy_sqlite(path: Path, target: Path) -> None:
    if not path.is_file():
        raise ConfigError(f"there is no database at {path}")
    target.touch(mode=0o600)
    with closing(sqlite3.connect(path, LOCK_WAIT_SECONDS, isolation_level=None)) as source:
        if not source.execute("SELECT 1 FROM sqlite_master WHERE name = 'turnwire_format'").fetchall():
            raise ConfigError(f"{path} is not a Turnwire database")
        # It copies rows and not pages, so nothing that was deleted comes along.
        source.execute("VACUUM INTO ?", [str(target)])


async def _copy_postgres(url: str, target: Path) -> None:
    await (await open_database(str(target))).close()
    source = await connect_postgres(url)
    try:
        if not await stored_format(source):
            raise ConfigError(f"{describe_database(url)} is not a Turnwire database")
        async with source.connection(seconds=None) as connection:
            await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            await connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10min'")
            version = await connection.fetchval("SELECT max(version) FROM turnwire_format")
            if version != len(MIGRATIONS):
                await connection.execute("ROLLBACK")
                raise ConfigError(
                    f"the database has format version {version}, and this Turnwire copies {len(MIGRATIONS)}; "
                    "use pg_dump"
                )
            with closing(sqlite3.connect(target)) as copy, copy:
                for table in tables_of(copy):
                    columns = [column for _, column, *_ in copy.execute(f"PRAGMA table_info({table})")]
                    insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})"
                    cursor = await connection.cursor(f"SELECT {', '.join(columns)} FROM {table}")
                    while rows := await cursor.fetch(ROWS_AT_ONCE):
                        copy.executemany(insert, map(tuple, rows))
            await connection.execute("COMMIT")
    finally:
        await source.close()
