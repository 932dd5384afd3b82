"""Opens the database that an address names, and keeps it tidy."""

import asyncio
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from turnwire_server.clock import Clock
from turnwire_server.errors import ConfigError, StoreUnavailable
from turnwire_server.store import request_ids, shared_content, toolsets
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.databases.sqlite import SqliteDatabase
from turnwire_server.store.migrations import migrate

if TYPE_CHECKING:
    from turnwire_server.store.databases.postgres import PostgresDatabase

TIDY_SECONDS = 3600


async def connect_database(address: str) -> Database:
    """Connects, and leaves the database's format as it is."""
    if Path(address).name == ":memory:":
        raise ConfigError("the database cannot be in memory; give the path of a file, which may be a temporary one")
    is_url = "://" in address
    if not is_url and re.search(r"\b(host|dbname|password)\s*=", address):
        raise ConfigError("give PostgreSQL's address as a URL, postgresql://USER:PASSWORD@HOST:PORT/DATABASE")
    return await connect_postgres(address) if is_url else SqliteDatabase(Path(address))


async def open_database(address: str) -> Database:
    """Opens a SQLite file or a PostgreSQL URL, and migrates it to today's format."""
    database = await connect_database(address)
    try:
        await migrate(database)
    except (ConfigError, StoreUnavailable) as error:
        await database.close()
        # A URL may hold a password.
        raise ConfigError(
            f"cannot open {'the PostgreSQL database' if '://' in address else address}: {error}"
        ) from None
    return database


async def connect_postgres(url: str) -> "PostgresDatabase":
    if not url.startswith(("postgresql://", "postgres://")):
        raise ConfigError("a database's URL must begin with postgresql://; for SQLite, give the path of a file")
    try:
        from turnwire_server.store.databases.postgres import PostgresDatabase
    except ModuleNotFoundError as error:
        raise ConfigError(f"PostgreSQL needs {error.name}; install Turnwire with its extra, `fleet`") from None
    return await PostgresDatabase.connect(url)


async def forget_old(database: Database, clock: Clock) -> NoReturn:
    """Deletes expired request ids and toolsets, every hour, for ever."""

    async def forget(connection: Connection) -> None:
        await request_ids.forget_old(connection, clock.now())
        await toolsets.forget_old(connection, clock.now())
        await shared_content.forget_unused(connection, clock.now())

    while True:
        with suppress(StoreUnavailable):
            await database.transact(forget, bulky=True)
        await asyncio.sleep(TIDY_SECONDS)
