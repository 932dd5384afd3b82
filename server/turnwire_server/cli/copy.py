"""`turnwire copy-db`: moves a SQLite store to PostgreSQL."""

from pathlib import Path

from cyclopts import App

from turnwire_server.cli.terminal import show
from turnwire_server.settings import database_address
from turnwire_server.store.copy import copy_store

app = App(name="copy-db")


@app.default
async def copy_db(sqlite_path: Path, postgres_url: str, /) -> None:
    """Copy a SQLite store into an empty PostgreSQL database. Stop the server first.

    Parameters
    ----------
    sqlite_path
        The store to copy. It is not changed.
    postgres_url
        postgresql://USER@HOST/DATABASE, or env:NAME for a variable that holds it.
    """
    counts = await copy_store(sqlite_path, database_address(postgres_url))
    show(f"Copied {counts['sessions']} sessions and {counts['runs']} runs ({sum(counts.values())} rows in all).")
