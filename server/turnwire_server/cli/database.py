"""`turnwire backup`, `copy-db`, `migrate` and `hold`: they work on the database itself, and need no server."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from cyclopts import App

from turnwire_server.admin.backup import back_up
from turnwire_server.admin.copy import copy_store
from turnwire_server.cli.store_flags import DEFAULT_STORE, StoreFlags, say_which
from turnwire_server.cli.terminal import note, show
from turnwire_server.store import hold, migrations
from turnwire_server.store.address import DatabaseAddress
from turnwire_server.store.databases.base import Database
from turnwire_server.store.opening import open_store
from turnwire_server.util.errors import ConfigError

FIRST_FORMAT_WITH_HOLD = 2
"""A restored store must be held before any server starts on it, so `hold` does not wait for a migration."""
hold_app = App(name="hold")


async def backup(file: Path, /, *, store: StoreFlags = DEFAULT_STORE) -> None:
    """Copy the database to a SQLite file, while servers go on using it.

    Parameters
    ----------
    file
        A new file. A server that is started on it holds its runs until `turnwire hold release`.
    """
    address = _address(store)
    await back_up(address, file)
    say_which(address)
    show(f"backed up to {file}")


async def copy_db(sqlite_path: str, postgres_url: str, /) -> None:
    """Copy a SQLite database into an empty PostgreSQL database. Stop the server first.

    Parameters
    ----------
    sqlite_path
        The file to copy. Its runs are held afterwards, so that they go on in only one place.
    postgres_url
        postgresql://USER@HOST/DATABASE, or env:NAME for a variable that holds it.
    """
    target = DatabaseAddress.from_argument(postgres_url)
    counts = await copy_store(DatabaseAddress.from_argument(sqlite_path), target)
    show(f"Copied {counts['sessions']} sessions and {counts['runs']} runs ({sum(counts.values())} rows in all).")
    note(f"The runs in {sqlite_path} are held, so that they go on only in the copy.")
    async with open_store(target) as copy:
        if why := await hold.reason(copy):
            note(f"The copy's runs are held too, because {why}. Check them, and then use `turnwire hold release`.")


async def migrate(*, store: StoreFlags = DEFAULT_STORE) -> None:
    """Bring the database up to this release's format. Earlier releases then cannot use it, so back it up first."""
    async with _opened(store, oldest=1) as database:
        await migrations.migrate(database)
    show(f"the database has format {migrations.FORMAT}")


@hold_app.default
@hold_app.command
async def status(*, store: StoreFlags = DEFAULT_STORE) -> None:
    """Say whether runs are held, and why. This is the default."""
    async with _opened(store, FIRST_FORMAT_WITH_HOLD) as database:
        why = await hold.reason(database)
    show(f"runs are held, because {why}" if why else "runs are not held")


@hold_app.command
async def engage(*, store: StoreFlags = DEFAULT_STORE) -> None:
    """Hold every run. Use it before you start a server on a database that was restored by other means."""
    async with _opened(store, FIRST_FORMAT_WITH_HOLD) as database:
        await hold.engage(database, "an operator engaged the hold")
    show("runs are held")


@hold_app.command
async def release(*, store: StoreFlags = DEFAULT_STORE) -> None:
    """Let runs go on. First abort those that may have gone further since the backup."""
    async with _opened(store, FIRST_FORMAT_WITH_HOLD) as database:
        released = await hold.release(database, time.time())
    if released:
        show("released: runs go on")
    else:
        note("Runs were not held.")


@asynccontextmanager
async def _opened(store: StoreFlags, oldest: int) -> AsyncIterator[Database]:
    address = _address(store)
    async with open_store(address, oldest=oldest) as database:
        say_which(address)
        yield database


def _address(store: StoreFlags) -> DatabaseAddress:
    if os.environ.get("TURNWIRE_SERVER") and not (store.db or store.config):
        raise ConfigError("this command works on a database, not through TURNWIRE_SERVER; name it by --db or --config")
    return store.address()
