"""What the store needs of a SQL database. Statements are written once, for both, with `$1` placeholders."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from typing import Any, Literal, Protocol, TypeVar

from turnwire_server.store.databases.bus import Bus

IDS_PER_STATEMENT = 500
Row = Sequence[Any]
Query = Callable[..., Awaitable[Sequence[Row]]]
"""A database's `query`, or a transaction's `execute`."""
Result = TypeVar("Result")


def placeholders(count: int, after: int = 0) -> str:
    """Such as `$3, $4`, for a statement that already has `after` values."""
    return ", ".join(f"${after + number + 1}" for number in range(count))


async def for_ids(run: Query, sql: str, ids: Collection[str], *values: object) -> list[Row]:
    """Runs a query or statement in which `?` stands for any number of ids. They go in order, as locks must."""
    ordered = sorted(ids)
    rows: list[Row] = []
    for start in range(0, len(ordered), IDS_PER_STATEMENT):
        some = ordered[start : start + IDS_PER_STATEMENT]
        rows += await run(sql.replace("?", placeholders(len(some), after=len(values))), *values, *some)
    return rows


async def batches(run: Query, sql: str, *values: object, after: Row) -> AsyncIterator[Sequence[Row]]:
    """Repeats a query that has a LIMIT. Its last placeholders take `after`, then the first columns of the last row."""
    while rows := await run(sql, *values, *after):
        yield rows
        after = rows[-1][: len(after)]


class Connection(Protocol):
    """An open transaction."""

    has_rivals: bool
    """Other transactions may write meanwhile, so `lock` matters."""

    async def execute(self, sql: str, *values: object) -> Sequence[Row]:
        """Run one statement inside the transaction, and return its rows."""

    async def execute_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        """Run one statement for each row of values."""

    async def lock(self, names: Collection[bytes]) -> None:
        """Wait until no other transaction holds any of these names, and hold them until this one ends."""

    async def announce(self, session_id: str, sequence: int) -> None:
        """Tell other processes, on commit, that a session has grown."""


class Database(Protocol):
    """SQLite or PostgreSQL. Every method raises `StoreUnavailable` when the database fails."""

    dialect: Literal["sqlite", "postgresql"]
    writes_at_once: int
    """How many transactions keep it busy. More would only queue in the order of arrival, and delay queries."""
    failed_writes: int = 0
    """How many transactions the database has failed since it was opened."""
    bus: Bus | None = None
    """To the other replicas, if this kind of database can carry one."""

    async def transact(
        self, work: Callable[[Connection], Awaitable[Result]], *, bulky: bool = False, patient: bool = False
    ) -> Result:
        """Run `work` atomically, and return once it is on disk. An exception from it undoes it.

        `work` awaits nothing but its connection. It may be undone and run again, and must lock a row
        (by writing it) before it relies on what it read. `bulky` work is kept off the event loop.
        `patient` work, such as a migration, has no deadline.
        """

    async def query(self, sql: str, *values: object) -> Sequence[Row]:
        """Read what has been committed."""

    async def execute(self, sql: str, *values: object) -> Sequence[Row]:
        """Run one statement as a transaction of its own, and return its rows."""
        return await self.transact(lambda connection: connection.execute(sql, *values))

    async def reclaim_space(self) -> None:
        """Give the space of deleted rows back, as far as that can be done without holding up other work."""

    async def rewrite(self) -> None:
        """Leave no byte of a deleted row in the files, if they are Turnwire's own. Other writes wait meanwhile."""

    async def close(self) -> None: ...

    def foreign_appends(self) -> AsyncIterator[tuple[str, int] | None]:
        """What other processes announce, as (session id, sequence). None means that any session may have grown."""
