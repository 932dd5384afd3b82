"""`turnwire backup` and `turnwire hold`. Both work on the database itself, for all tenants, and need no server."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from turnwire_server.cli.terminal import note, show
from turnwire_server.config import load_config
from turnwire_server.errors import ConfigError, StoreUnavailable
from turnwire_server.settings import database_address
from turnwire_server.store import hold
from turnwire_server.store.backup import back_up
from turnwire_server.store.databases.base import Database
from turnwire_server.store.migrations import MIGRATIONS, stored_format
from turnwire_server.store.opening import connect_database, describe_database

hold_app = App(name="hold")
ConfigFile = Annotated[Path | None, Parameter(help="The config. The default is turnwire.toml, if it is here.")]
Db = Annotated[
    str | None, Parameter(metavar="PATH|URL", help="The database, or env:NAME. The default is the config's.")
]


async def backup(file: Path, /, *, config: ConfigFile = None, db: Db = None) -> None:
    """Copy the database to a SQLite file, while servers go on using it.

    Parameters
    ----------
    file
        A new file. A server that is started on it holds its runs until `turnwire hold release`.
    """
    address = _address(config, db)
    await back_up(address, file)
    _say_which(address)
    show(f"backed up to {file}")


@hold_app.default
@hold_app.command
async def status(*, config: ConfigFile = None, db: Db = None) -> None:
    """Say whether runs are held, and why. This is the default."""
    async with _opened(config, db) as database:
        why = await hold.reason(database)
    show(f"runs are held, because {why}" if why else "runs are not held")


@hold_app.command
async def engage(*, config: ConfigFile = None, db: Db = None) -> None:
    """Hold every run. Use it before you start a server on a database that was restored by other means."""
    async with _opened(config, db) as database:
        await hold.engage(database, "an operator engaged the hold")
    show("runs are held")


@hold_app.command
async def release(*, config: ConfigFile = None, db: Db = None) -> None:
    """Let runs go on. First abort those that may have gone further since the backup."""
    async with _opened(config, db) as database:
        released = await hold.release(database, time.time())
    if released:
        show("released: runs go on")
    else:
        note("Runs were not held.")


def _address(config: Path | None, db: str | None) -> str:
    address = database_address(db) if db else load_config(config).db
    if "://" not in address and not Path(address).exists():
        raise ConfigError(f"there is no database at {address}")
    return address


def _say_which(address: str) -> None:
    """It need not be the one that the servers use: TURNWIRE_SERVER is not read, and a restore leaves two."""
    note(f"Using {describe_database(address)}.")


@asynccontextmanager
async def _opened(config: Path | None, db: str | None) -> AsyncIterator[Database]:
    """It is not migrated, which would shut out the servers of an earlier release that may still be using it."""
    address = _address(config, db)
    database = await connect_database(address)
    try:
        version = await stored_format(database)
        if not version:
            raise ConfigError(f"{describe_database(address)} is not a Turnwire database")
        if version > len(MIGRATIONS):
            raise ConfigError(f"{describe_database(address)} has format version {version}; upgrade Turnwire")
        _say_which(address)
        if version == 1:
            await database.transact(lambda connection: connection.execute(hold.CREATE_TABLE))
        yield database
    except StoreUnavailable as error:
        raise ConfigError(str(error)) from None
    finally:
        await database.close()
