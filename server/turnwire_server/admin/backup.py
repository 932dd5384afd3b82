"""Writes one snapshot of a store that may be in use to a new SQLite file, with the hold engaged."""

import os
import sqlite3
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from turnwire_server.admin.copy import tables_of
from turnwire_server.store import hold
from turnwire_server.store.address import DatabaseAddress
from turnwire_server.store.databases.sqlite import SqliteDatabase
from turnwire_server.store.migrations import migrate
from turnwire_server.store.opening import open_store
from turnwire_server.util.errors import ConfigError, StoreUnavailable

if TYPE_CHECKING:
    from turnwire_server.store.databases.postgres import PostgresDatabase

ROWS_AT_ONCE = 100


async def back_up(address: DatabaseAddress, target: Path) -> None:
    """The source is only read, and the copy has its format. `target` appears only once it is whole."""
    if target.exists():
        raise ConfigError(f"{target} exists, and a backup replaces nothing; name a new file")
    if not target.parent.is_dir():
        raise ConfigError(f"{target.parent}: there is no such folder")
    began = datetime.now(UTC)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as folder:
        partial = Path(folder, "partial.db")
        partial.touch(mode=0o600)
        async with open_store(address, oldest=1) as source:
            try:
                if isinstance(source, SqliteDatabase):
                    # It copies rows and not pages, so nothing that was deleted comes along.
                    await source.query("VACUUM INTO $1", str(partial))
                else:
                    await _copy_postgres(source, partial)
                async with open_store(DatabaseAddress(partial), oldest=1) as copy:
                    await hold.engage(copy, f"this database is a backup from {began:%Y-%m-%d %H:%M:%S} UTC")
            except (sqlite3.Error, StoreUnavailable) as error:
                raise ConfigError(f"the backup did not finish: {error}") from None
        with partial.open("r+b") as file:
            os.fsync(file)
        partial.rename(target)


async def _copy_postgres(source: "PostgresDatabase", target: Path) -> None:
    async with source.connection(seconds=None) as connection:
        await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        await connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10min'")
        async with open_store(DatabaseAddress(target), oldest=0) as empty:
            await migrate(empty, to=await connection.fetchval("SELECT max(version) FROM turnwire_format"))
        with closing(sqlite3.connect(target)) as copy, copy:
            for table in tables_of(copy):
                columns = [column for _, column, *_ in copy.execute(f"PRAGMA table_info({table})")]
                insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})"
                cursor = await connection.cursor(f"SELECT {', '.join(columns)} FROM {table}")
                while rows := await cursor.fetch(ROWS_AT_ONCE):
                    copy.executemany(insert, map(tuple, rows))
        await connection.execute("COMMIT")
