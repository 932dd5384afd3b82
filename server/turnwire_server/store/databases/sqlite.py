"""SQLite: one writer that commits many transactions with one sync, and a few readers on threads.

Statements take microseconds and run on the event loop. A writer thread would have to win the GIL back after
each one; this way only the sync leaves the loop.
"""

import asyncio
import sqlite3
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from turnwire_server.store.databases import sqlite_log, sqlite_space
from turnwire_server.store.databases.base import Connection, Database, Result, Row
from turnwire_server.util.errors import ConfigError, StoreUnavailable, conflict

LOCK_WAIT_SECONDS = 10
UPKEEP_WAIT_SECONDS = 0.2
FOREIGN_POLL_SECONDS = 0.1
MAX_GROUP = 64
TURNS_TO_JOIN = 6


@lru_cache(maxsize=512)
def _numbered(sql: str) -> str:
    """Turns PostgreSQL's placeholders, such as $1, into SQLite's."""
    return sql.replace("$", "?")


def _run(connection: sqlite3.Connection, sql: str, values: Sequence[object] = ()) -> list[Row]:
    return connection.execute(_numbered(sql), values).fetchall()


class Writer:
    """A `Connection` on SQLite. It runs statements on the event loop, or on `thread` if it has one."""

    has_rivals = False

    def __init__(self, connection: sqlite3.Connection, thread: ThreadPoolExecutor | None) -> None:
        self._connection = connection
        self._thread = thread

    async def execute(self, sql: str, *values: object) -> Sequence[Row]:
        if self._thread is None:
            return _run(self._connection, sql, values)
        return await asyncio.get_running_loop().run_in_executor(self._thread, _run, self._connection, sql, values)

    async def execute_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        if self._thread is None:
            self._connection.executemany(_numbered(sql), rows)
        else:
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(self._thread, self._connection.executemany, _numbered(sql), rows)

    async def lock(self, names: Collection[bytes]) -> None:
        """There is only one writer."""

    async def announce(self, session_id: str, sequence: int) -> None:
        """Other processes notice any commit by themselves."""


class _Job(NamedTuple):
    """A transaction that waits for the writer, and the future of its result."""

    work: Callable[[Connection], Awaitable[Any]]
    bulky: bool
    done: asyncio.Future[Any]

    def fail(self, error: Exception) -> None:
        if not self.done.cancelled():
            self.done.set_exception(error)


class SqliteDatabase(Database):
    """A `Database` in one SQLite file, which several processes may share."""

    dialect = "sqlite"
    writes_at_once = MAX_GROUP // 2

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Transcripts are private, and SQLite gives its side files this file's mode.
            if not path.exists():
                path.touch(mode=0o600)
            self._connection = sqlite_log.connect(path, LOCK_WAIT_SECONDS)
            if not path.stat().st_size:
                sqlite_space.make_shrinkable(self._connection)
            for pragma in (
                "journal_mode=WAL",
                "synchronous=FULL",
                "secure_delete=ON",
                "temp_store=MEMORY",
                "busy_timeout=0",
            ):
                self._connection.execute(f"PRAGMA {pragma}")
            self._log = sqlite_log.WriteAheadLog(path, UPKEEP_WAIT_SECONDS)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot open the database {path}: {error}") from None
        self._sync_thread = ThreadPoolExecutor(1, "sqlite-sync")
        self._inline = Writer(self._connection, None)
        self._threaded = Writer(self._connection, self._sync_thread)
        self._read_threads = ThreadPoolExecutor(4, "sqlite-read")
        self._readers: dict[int, sqlite3.Connection] = {}
        self._jobs: list[_Job] = []
        self._turn_to_write = asyncio.Lock()
        self._writing: asyncio.Task[None] | None = None
        self._foreign_version: int | None = None
        self._foreign_write = asyncio.Event()

    async def transact(
        self, work: Callable[[Connection], Awaitable[Result]], *, bulky: bool = False, patient: bool = False
    ) -> Result:
        done: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._jobs.append(_Job(work, bulky, done))
        if self._writing is None:
            self._writing = asyncio.create_task(self._write())
        return await done

    async def query(self, sql: str, *values: object) -> Sequence[Row]:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._read_threads, self._read, sql, values)
        except sqlite3.Error as error:
            raise StoreUnavailable(error) from error

    async def foreign_appends(self) -> AsyncIterator[None]:
        while True:
            await asyncio.sleep(FOREIGN_POLL_SECONDS)
            if self._writing is None:
                try:
                    self._look_for_foreign_writes()
                except sqlite3.Error as error:
                    raise StoreUnavailable(error) from error
            if self._foreign_write.is_set():
                self._foreign_write.clear()
                yield None

    async def reclaim_space(self) -> None:
        # What another process keeps from being done now is done the next time.
        with suppress(StoreUnavailable):
            while await self._between_commits(partial(self._keep_up, sqlite_space.shrink, UPKEEP_WAIT_SECONDS)):
                pass
            await self._between_commits(self._log.empty)

    async def rewrite(self) -> None:
        await self._between_commits(partial(self._keep_up, sqlite_space.rewrite, LOCK_WAIT_SECONDS))
        loop = asyncio.get_running_loop()
        deadline = loop.time() + LOCK_WAIT_SECONDS
        while not await self._between_commits(self._log.empty):
            if loop.time() > deadline:
                message = "the rows are erased, but a reader such as a backup keeps them in the -wal file; erase again"
                raise conflict("STORE_BUSY", message)
            await asyncio.sleep(UPKEEP_WAIT_SECONDS)

    async def close(self) -> None:
        if self._writing is not None:
            await self._writing
        self._read_threads.shutdown()
        self._sync_thread.shutdown()
        for connection in (*self._readers.values(), self._connection):
            connection.close()
        self._log.close()

    def _read(self, sql: str, values: Sequence[object]) -> list[Row]:
        thread = threading.get_ident()
        if thread not in self._readers:
            self._readers[thread] = sqlite_log.connect(self._path, LOCK_WAIT_SECONDS)
        return _run(self._readers[thread], sql, values)

    def _keep_up(self, upkeep: Callable[[sqlite3.Connection], Result], lock_seconds: float) -> Result:
        """Runs work that cannot be in a transaction, on a connection of its own."""
        with closing(sqlite_log.connect(self._path, lock_seconds)) as connection:
            connection.execute("PRAGMA secure_delete=ON")
            result = upkeep(connection)
        self._log.shorten()
        return result

    async def _between_commits(self, work: Callable[[], Result]) -> Result:
        """Runs blocking work while the writer waits."""
        try:
            async with self._turn_to_write:
                return await asyncio.get_running_loop().run_in_executor(self._sync_thread, work)
        except sqlite3.Error as error:
            raise StoreUnavailable(error) from error

    def _look_for_foreign_writes(self) -> None:
        [(version,)] = _run(self._connection, "PRAGMA data_version")
        if version != self._foreign_version:
            self._foreign_version = version
            self._foreign_write.set()

    async def _write(self) -> None:
        """Commits the waiting jobs, a group at a time, until none is left."""
        while self._jobs:
            await self._let_others_join()
            group = self._jobs[:MAX_GROUP]
            self._jobs = self._jobs[MAX_GROUP:]
            try:
                async with self._turn_to_write:
                    while group and not await self._commit(group):
                        self._connection.rollback()
            except sqlite3.Error as error:
                self.failed_writes += len(group)
                for job in group:
                    job.fail(StoreUnavailable(error))
                with suppress(sqlite3.Error):
                    self._connection.rollback()
            if self._log.is_long():
                await self._between_commits(self._log.shorten)
        self._writing = None

    async def _let_others_join(self) -> None:
        """Give the loop a few turns while jobs keep coming. Idle, that takes microseconds.

        Runs that share a sync also take their next step together, on warm caches and in shared frames.
        """
        waiting = 0
        while waiting < len(self._jobs) < MAX_GROUP:
            waiting = len(self._jobs)
            for _ in range(TURNS_TO_JOIN):
                await asyncio.sleep(0)

    async def _commit(self, group: list[_Job]) -> bool:
        """Runs a group of jobs and commits them together. Returns False if one failed and has left the group.

        The caller then rolls back and starts again. That is rare, and savepoints are not free.
        """
        await self._begin()
        self._look_for_foreign_writes()
        results = []
        for job in group:
            try:
                results.append(await job.work(self._threaded if job.bulky else self._inline))
            except sqlite3.Error:
                raise
            except Exception as error:
                if results:
                    # It may have failed on what is not yet committed, so it goes first in the next group.
                    self._jobs.insert(0, job)
                else:
                    job.fail(error)
                group.remove(job)
                return False
        await asyncio.get_running_loop().run_in_executor(self._sync_thread, self._connection.commit)
        for job, result in zip(group, results, strict=True):
            if not job.done.cancelled():
                job.done.set_result(result)
        return True

    async def _begin(self) -> None:
        """Take the write lock without blocking the loop while another process holds it."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + LOCK_WAIT_SECONDS
        while True:
            try:
                self._connection.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or loop.time() > deadline:
                    raise
            await asyncio.sleep(0.001)
