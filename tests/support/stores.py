"""Looks into a store from outside its server."""

import asyncio
import subprocess
from contextlib import asynccontextmanager

from turnwire_server.store.address import DatabaseAddress
from turnwire_server.store.migrations import migrate
from turnwire_server.store.opening import connect_database

TABLE_NAMES = {
    "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'",
    "postgresql": "SELECT tablename FROM pg_tables WHERE schemaname = 'public'",
}

address_of = DatabaseAddress.from_argument


async def open_database(db):
    """With today's tables. The caller closes it."""
    database = await connect_database(address_of(db))
    await migrate(database)
    return database


@asynccontextmanager
async def opened(db):
    database = await connect_database(address_of(db))
    try:
        yield database
    finally:
        await database.close()


async def rows_by_table(db):
    async with opened(db) as database:
        names = [name for (name,) in await database.query(TABLE_NAMES[database.dialect])]
        return {name: [tuple(row) for row in await database.query(f"SELECT * FROM {name}")] for name in names}


def file_bytes(db):
    """Of a SQLite store and its side files. Another process reads them, since a close here would drop our locks."""
    return subprocess.run(["cat", *db.parent.glob(f"{db.name}*")], capture_output=True, check=True).stdout


async def eventually(check):
    """Waits for work that announces nothing, such as a sweep."""
    async with asyncio.timeout(60):
        while not await check():
            await asyncio.sleep(0.02)
