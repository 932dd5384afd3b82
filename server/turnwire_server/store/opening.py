"""Opens the database that an address names."""

import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from turnwire_server.errors import ConfigError, StoreUnavailable
from turnwire_server.store.databases.base import Database
from turnwire_server.store.databases.sqlite import SqliteDatabase
from turnwire_server.store.migrations import migrate

if TYPE_CHECKING:
    from turnwire_server.store.databases.postgres import PostgresDatabase


def describe_database(address: str) -> str:
    """A name with no password. Only for an address that has connected: in a malformed URL, any part may be one."""
    if "://" not in address:
        return address
    url = urlsplit(address)
    name, hosts = url.path.lstrip("/"), url.netloc.rpartition("@")[2]
    return " ".join(filter(None, ["the PostgreSQL database", name, hosts and f"on {hosts}"]))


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
