"""Opens the database that an address names."""

import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from turnwire_server.store.address import DatabaseAddress
from turnwire_server.store.databases.sqlite import SqliteDatabase
from turnwire_server.store.migrations import FORMAT, migrate, stored_format
from turnwire_server.util.errors import ConfigError, StoreUnavailable

if TYPE_CHECKING:
    from turnwire_server.store.databases.postgres import PostgresDatabase


@asynccontextmanager
async def open_store(
    address: DatabaseAddress, *, create: bool = False, upgrade: bool = False, oldest: int = FORMAT
) -> AsyncIterator["SqliteDatabase | PostgresDatabase"]:
    """Refuses a store whose format is before `oldest` or after today's. An empty database has format 0.

    Only if asked does it `create` a store where there is none, and then also `upgrade` one of an older format.
    """
    if not create and address.file and not address.file.exists():
        raise ConfigError(f"there is no database at {address}")
    database = await connect_database(address)
    try:
        if create:
            await migrate(database, only_if_empty=not upgrade)
        _check_format(address, await stored_format(database), oldest)
        yield database
    except StoreUnavailable as error:
        raise ConfigError(f"cannot use {address}: {error}") from None
    finally:
        await database.close()


async def check_store(address: DatabaseAddress) -> None:
    """Refuses unless there is a store of today's format."""
    async with open_store(address):
        pass


async def connect_database(address: DatabaseAddress) -> "SqliteDatabase | PostgresDatabase":
    if address.file:
        return SqliteDatabase(address.file)
    try:
        from turnwire_server.store.databases.postgres import PostgresDatabase
    except ModuleNotFoundError as error:
        raise ConfigError(f"PostgreSQL needs {error.name}; install Turnwire with its extra, `fleet`") from None
    return await PostgresDatabase.connect(address.url)


def _check_format(address: DatabaseAddress, found: int, oldest: int) -> None:
    if found > FORMAT:
        raise ConfigError(f"{address} has format version {found}, which is newer than {FORMAT}; upgrade Turnwire")
    if 0 < found < oldest:
        command = shlex.join(["turnwire", "migrate", "--db", address.flag])
        raise ConfigError(f"{address} has the older format {found}; stop any server that uses it, and run `{command}`")
    if found < oldest:
        raise ConfigError(f"{address} is not a Turnwire database")
