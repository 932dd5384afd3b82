"""A database in memory, which is all that a rehearsed run can write to."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from turnwire_server.store.databases.base import Connection, Database, Result, Row
from turnwire_server.store.databases.sqlite import Writer


class ScratchDatabase(Database):
    """Empty, or a copy of `template`. Its statements run on the event loop, so no two transactions overlap."""

    dialect = "sqlite"
    writes_at_once = 1

    def __init__(self, template: "ScratchDatabase | None" = None) -> None:
        self._connection = sqlite3.connect(":memory:", isolation_level=None)
        self._writer = Writer(self._connection, None)
        if template is not None:
            template._connection.backup(self._connection)

    async def transact(
        self, work: Callable[[Connection], Awaitable[Result]], *, bulky: bool = False, patient: bool = False
    ) -> Result:
        await asyncio.sleep(0)
        with self._connection:
            self._connection.execute("BEGIN")
            return await work(self._writer)

    async def query(self, sql: str, *values: object) -> Sequence[Row]:
        await asyncio.sleep(0)
        return await self._writer.execute(sql, *values)

    async def reclaim_space(self) -> None:
        """It has no files."""

    async def rewrite(self) -> None:
        """It has no files."""

    async def close(self) -> None:
        self._connection.close()

    def foreign_appends(self) -> AsyncIterator[None]:
        raise NotImplementedError("no other process can reach it")
