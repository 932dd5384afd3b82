"""PostgreSQL: a pool for transactions and queries, and one more connection that carries the bus."""

import asyncio
import logging
import secrets
import ssl
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from hashlib import sha256
from typing import Any, NoReturn, Self

import asyncpg

from turnwire_server.store.databases import postgres_url
from turnwire_server.store.databases.base import Connection, Database, Result, Row
from turnwire_server.store.databases.bus import Bus
from turnwire_server.store.databases.postgres_url import PostgresUrl
from turnwire_server.store.note_pb2 import Grown, Note, Notes
from turnwire_server.util.errors import ConfigError, StoreUnavailable
from turnwire_server.util.tasks import Tasks

POOL_SIZE = 12
CLOSE_SECONDS = 5
WAIT_SECONDS = 15
BULKY_WAIT_SECONDS = 300
POLL_SECONDS = 1
RECONNECT_SECONDS = 0.5
MAX_UNREAD_NOTES = 100_000
PIECE_LENGTH = 7900
"""A notification holds under 8,000 bytes."""
SETTINGS = {
    "default_transaction_isolation": "read committed",
    # A replica that freezes or vanishes must not keep its locks, nor hold up the queue of notifications.
    "idle_in_transaction_session_timeout": "5s",
    "tcp_user_timeout": "20s",
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
}
_CONFIGURE = (
    # Only `remote_apply` is more durable than what is asked for, and a role or a database may have it.
    "SELECT set_config(name, CASE WHEN name = 'synchronous_commit' AND current_setting('synchronous_commit') "
    "= 'remote_apply' THEN 'remote_apply' ELSE value END, false) "
    "FROM unnest($1::text[], $2::text[]) AS settings (name, value)"
)
_FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
logger = logging.getLogger(__name__)


def _unavailable(error: Exception) -> StoreUnavailable:
    if isinstance(error, TimeoutError):
        return StoreUnavailable("it did not answer in time")
    # Later lines can quote a row.
    return StoreUnavailable(str(error).partition("\n")[0])


def storable(values: Sequence[object]) -> list[object]:
    """Replaces NUL, which PostgreSQL's text cannot hold. No id has the replacement, so a lookup finds nothing."""
    return [value.replace("\0", "\ufffd") if isinstance(value, str) else value for value in values]


async def _leave_as_is(connection: object) -> None:
    """Nothing here changes a session's settings, so the pool's reset would be a wasted round trip."""


async def _connect(url: PostgresUrl, *_: object, **options: Any) -> "asyncpg.Connection[Any]":
    """Settings are made by a statement, since a pooler refuses those in the first message that it does not know."""
    connection: asyncpg.Connection[Any] = await asyncpg.connect(url.for_driver, timeout=url.connect_seconds, **options)
    settings = {"application_name": "turnwire"} | url.settings | SETTINGS
    try:
        await connection.execute(_CONFIGURE, list(settings), list(settings.values()), timeout=url.connect_seconds)
    except BaseException:
        connection.terminate()
        raise
    return connection


async def _secret_channel(connection: "asyncpg.Connection[Any]") -> str:
    """Any role that can connect may listen and notify, but only on a channel whose name it knows."""
    sql = "INSERT INTO key_secrets (tenant, secret) VALUES ('', $1) ON CONFLICT DO NOTHING"
    await connection.execute(sql, secrets.token_bytes(32))
    secret = await connection.fetchval("SELECT secret FROM key_secrets WHERE tenant = ''")
    return f"turnwire_{sha256(secret).hexdigest()[:32]}"


class _Transaction:
    """A `Connection` on PostgreSQL. It keeps its announcements until after the commit."""

    has_rivals = True

    def __init__(self, connection: "asyncpg.pool.PoolConnectionProxy[Any]") -> None:
        self._connection = connection
        self.grown: list[Grown] = []

    async def execute(self, sql: str, *values: object) -> Sequence[Row]:
        return await self._connection.fetch(sql, *storable(values))

    async def execute_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        await self._connection.executemany(sql, map(storable, rows))

    async def lock(self, names: Collection[bytes]) -> None:
        # In one order, so that two transactions cannot deadlock.
        numbers = sorted({int.from_bytes(sha256(name).digest()[:8], signed=True) for name in names})
        await self._connection.execute("SELECT pg_advisory_xact_lock(number) FROM unnest($1::bigint[]) number", numbers)

    async def announce(self, session_id: str, sequence: int) -> None:
        # Sent after the commit: transactions that notify take turns to sync, where others share one.
        self.grown.append(Grown(session_id=session_id, sequence=sequence))


class PostgresDatabase(Database):
    """A `Database` on PostgreSQL, which replicas share."""

    dialect = "postgresql"
    writes_at_once = POOL_SIZE - 2

    def __init__(self, url: PostgresUrl, pool: "asyncpg.Pool[Any]") -> None:
        self._url = url
        self._pool = pool
        self.bus: Bus = Bus()
        self._own_pid = 0
        self._pieces: list[str] = []
        self._unread: deque[Note] = deque(maxlen=MAX_UNREAD_NOTES)
        self._arrived = asyncio.Event()
        self._tasks = Tasks()
        self._carrier: asyncio.Task[NoReturn] | None = None

    @classmethod
    async def connect(cls, address: str) -> Self:
        try:
            url = postgres_url.parse(address)
            pool = await asyncpg.create_pool(
                min_size=0, max_size=POOL_SIZE, connect=partial(_connect, url), reset=_leave_as_is
            )
            await pool.execute("SELECT 1", timeout=url.connect_seconds)
        except ssl.SSLError as error:
            raise ConfigError(f"cannot connect to PostgreSQL over TLS: {error}") from None
        except (ValueError, OverflowError, IndexError) as error:
            if str(error).startswith("root certificate"):
                advice = "add sslrootcert=system to the URL, or sslrootcert=PATH for a private authority"
                raise ConfigError(f"cannot connect to PostgreSQL: {str(error).splitlines()[0]}; {advice}") from None
            for name in ("sslmode", "sslnegotiation", "target_session_attrs", "gsslib"):
                if isinstance(error, asyncpg.ClientConfigurationError) and name in str(error):
                    raise ConfigError(f"PostgreSQL's driver cannot honour this {name}") from None
            # The error would quote a part of the URL, which may be the password.
            raise ConfigError(
                "cannot read the PostgreSQL URL; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
                "with any special characters percent-encoded"
            ) from None
        except _FAILURES as error:
            raise ConfigError(f"cannot connect to PostgreSQL: {_unavailable(error)}") from None
        return cls(url, pool)

    async def transact(
        self, work: Callable[[Connection], Awaitable[Result]], *, bulky: bool = False, patient: bool = False
    ) -> Result:
        async with self.connection(None if patient else BULKY_WAIT_SECONDS if bulky else WAIT_SECONDS) as connection:
            while True:
                transaction = _Transaction(connection)
                await connection.execute("BEGIN")
                try:
                    result = await work(transaction)
                    break
                except asyncpg.DeadlockDetectedError:
                    await connection.execute("ROLLBACK")
                    # Let the winner take the locks.
                    await asyncio.sleep(0.05)
                except _FAILURES:
                    self.failed_writes += 1
                    raise
                except Exception:
                    await connection.execute("ROLLBACK")
                    raise
            await connection.execute("COMMIT")
        for grown in transaction.grown:
            self.bus.send(Note(grown=grown))
        return result

    async def query(self, sql: str, *values: object) -> Sequence[Row]:
        async with self.connection(WAIT_SECONDS) as connection:
            return await connection.fetch(sql, *storable(values))

    @asynccontextmanager
    async def connection(self, seconds: float | None) -> AsyncIterator["asyncpg.pool.PoolConnectionProxy[Any]"]:
        """A connection of the pool, for at most `seconds`. A failure becomes `StoreUnavailable`."""
        try:
            async with asyncio.timeout(seconds), self._pool.acquire() as connection:
                try:
                    yield connection
                except (*_FAILURES, asyncio.CancelledError):
                    # Tidying up would mean waiting for a server that may be gone. Closing rolls back.
                    with suppress(asyncpg.InterfaceError):
                        connection.terminate()
                    raise
        except _FAILURES as error:
            raise _unavailable(error) from None

    async def foreign_appends(self) -> AsyncIterator[tuple[str, int] | None]:
        """Yields what other replicas announce, and None at each poll in case an announcement was lost.

        Other notes go to their handlers from here, so that they keep their order with the appends.
        """
        self._carrier = self._carrier or self._tasks.spawn(self._carry_notes())
        loop = asyncio.get_running_loop()
        poll_at = 0.0
        while True:
            if loop.time() >= poll_at:
                yield None
                poll_at = loop.time() + POLL_SECONDS
            self._arrived.clear()
            while self._unread:
                note = self._unread.popleft()
                if note.HasField("grown"):
                    yield note.grown.session_id, note.grown.sequence
                elif handle := self.bus.handlers.get(note.WhichOneof("kind") or ""):
                    handle(note)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(poll_at):
                    await self._arrived.wait()

    async def reclaim_space(self) -> None:
        """Autovacuum does this."""

    async def rewrite(self) -> None:
        """PostgreSQL's files are its own."""

    async def close(self) -> None:
        await self._tasks.close()
        with suppress(*_FAILURES):
            await asyncio.wait_for(self._pool.close(), CLOSE_SECONDS)

    async def _carry_notes(self) -> NoReturn:
        """Keeps one connection open for the bus, and opens another whenever it is lost."""
        while True:
            try:
                connection = await _connect(self._url, command_timeout=WAIT_SECONDS)
                try:
                    self._pieces.clear()
                    # A pooler makes up the process id that it gives the driver.
                    self._own_pid = await connection.fetchval("SELECT pg_backend_pid()")
                    channel = await _secret_channel(connection)
                    await connection.add_listener(channel, self._hear)
                    await self._send_notes(connection, channel)
                finally:
                    connection.terminate()
            except _FAILURES as error:
                logger.debug("cannot reach other replicas: %s", _unavailable(error))
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _send_notes(self, connection: "asyncpg.Connection[Any]", channel: str) -> NoReturn:
        """Sends the bus's notes as notifications, for as long as the connection lasts.

        The notifications of one statement arrive together, so a batch of any size can go in numbered pieces. With
        nothing to send, the statement still shows whether the connection is alive.
        """
        while True:
            text = ""
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    text = b64encode(await self.bus.take_unsent()).decode()
            pieces = [text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH)]
            numbered = [f"{len(pieces) - number} {piece}" for number, piece in enumerate(pieces, 1)]
            await connection.execute("SELECT pg_notify($1, piece) FROM unnest($2::text[]) piece", channel, numbered)
            self.bus.batches_carried += 1

    def _hear(self, connection: Any, sender: int, channel: str, payload: object) -> None:
        """Joins the pieces of another replica's batch, and queues its notes."""
        if connection.is_closed() or sender == self._own_pid:
            return
        left, _, piece = str(payload).partition(" ")
        self._pieces.append(piece)
        if left == "0":
            text = "".join(self._pieces)
            self._pieces = []
            self._unread.extend(Notes.FromString(b64decode(text)).notes)
            self._arrived.set()
