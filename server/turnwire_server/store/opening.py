"""Opens the database that an address names, and keeps it tidy."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from turnwire_server.clock import Clock
from turnwire_server.errors import ConfigError, StoreUnavailable
from turnwire_server.store import requests, toolsets
from turnwire_server.store.database import Connection, Database
from turnwire_server.store.migrations import migrate
from turnwire_server.store.sqlite import SqliteDatabase

TIDY_SECONDS = 3600


async def open_database(address: str) -> Database:
    database = SqliteDatabase(Path(address))
    try:
        await migrate(database)
    except (ConfigError, StoreUnavailable) as error:
        await database.close()
        raise ConfigError(f"cannot open {address}: {error}") from None
    return database


async def forget_old(database: Database, clock: Clock) -> NoReturn:
    async def forget(connection: Connection) -> None:
        await requests.forget_old(connection, clock.now())
        await toolsets.forget_old(connection, clock.now())

    while True:
        with suppress(StoreUnavailable):
            await database.transact(forget, bulky=True)
        await asyncio.sleep(TIDY_SECONDS)
