"""The log: append a transaction if nobody else came first, and read records after a cursor."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import Record, Records
from turnwire_server.session.state import SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import limits, memories, request_ids, runs, session_keys, shared_content, waits
from turnwire_server.store.databases.base import Connection, Database, Row
from turnwire_server.store.ledger import writing
from turnwire_server.store.ledger.marks import Scope
from turnwire_server.store.locks import lock_session
from turnwire_server.store.reports import activity, audit, ratings, run_lists, search, usage
from turnwire_server.util.errors import Refused, not_found
from turnwire_server.util.fairness import FairSemaphore, Waiter

PAGE_ROWS = 100
PAGE_BYTES = 1 << 20
ROW_BYTES = 64 << 10
PAUSED_BYTES_A_SECOND = 256 << 20
MAX_PAUSE_SECONDS = 0.1
"""Short, since the session is locked meanwhile."""
SLOT_SECONDS = 1
"""An append that takes longer waits for a lock or for a database that is away, and no longer keeps others out."""


class SessionRef(NamedTuple):
    """Names a session. Every read gives the tenant too, so that no tenant can reach another's."""

    tenant: str
    session_id: str

    def missing(self) -> Refused:
        return not_found("session", self.session_id, "session_id")


class SequenceConflict(Exception):
    """The session is no longer at the sequence that the change was decided on."""


class _Encoded(NamedTuple):
    """An append as the tables take it. It is made before the write, during which other writers may have to wait."""

    size: int
    rows: Sequence[tuple[int, bytes | memoryview]]
    parts: shared_content.Parts | None
    searched: list[search.Entry]


class Log:
    """The sessions' append-only logs, and the tables that are kept in step with them."""

    def __init__(self, database: Database, lease_seconds: float) -> None:
        self.database = database
        self.lease_seconds = lease_seconds
        self._slots = FairSemaphore(database.writes_at_once)

    async def append(self, key: SessionRef, after: int, tx: Transaction) -> int:
        """Write the records, and all that derives from them, in one transaction. Returns the records' size in bytes.

        The fence is part of the state that was folded up to `after`, so comparing sequences also checks the fence.
        Tenants take turns. All work on a run goes through here, so this shares out the event loop too.
        """
        appends = [(key, after, tx, await _encoded(tx))]
        for session_id, first in tx.created.items():
            appends.append((SessionRef(key.tenant, session_id), 0, first, await _encoded(first)))

        async def write(connection: Connection) -> None:
            for append in appends:
                await self._write(connection, *append)
            if tx.users_run_limit is not None:
                await runs.check_live_of_user(connection, *key, *tx.users_run_limit)

        sizes = [encoded.size for *_, encoded in appends]
        async with self._slots.slot(Waiter(key.tenant), SLOT_SECONDS):
            await self.database.transact(write, bulky=sum(sizes) > PAGE_BYTES)
        return sizes[0]

    async def read(
        self, key: SessionRef, after: int, page_bytes: int = PAGE_BYTES, plans: bool = True, *, whole: bool = True
    ) -> list[Record]:
        """A page of records, bounded by bytes. Empty at the end.

        One who needs no `plans` is spared their tools. One who only folds needs no long result `whole`.
        """
        sizes = await self.database.query(
            "SELECT sequence, length(records) FROM session_log WHERE session_id = $1 AND sequence > $2 "
            "ORDER BY sequence LIMIT $3",
            *(key.session_id, after, PAGE_ROWS),
        )
        last = after
        total = 0
        for sequence, size in sizes:
            if total < page_bytes:
                last = sequence
                total = total + size
        if last == after:
            return []
        rows = await self.database.query(
            "SELECT records FROM session_log WHERE session_id = $1 AND sequence > $2 AND sequence <= $3 "
            "ORDER BY sequence",
            *(key.session_id, after, last),
        )
        page: list[Record] = []
        put_back = 0
        for (row,) in rows:
            for record in Records.FromString(row).records:
                if record.event.sequence <= after:
                    continue
                page.append(record)
                if not plans:
                    shared_content.forgo_tools(record)
                if shared_content.lacks_parts(record):
                    try:
                        put_back += await shared_content.put_back(self.database.query, *key, record, whole=whole)
                    except LookupError:
                        raise key.missing() from None
                    if put_back >= page_bytes:
                        return page
        return page

    async def records(self, key: SessionRef, after: int = 0, *, whole: bool = True) -> AsyncIterator[Record]:
        """Every record after a sequence, oldest first."""
        while page := await self.read(key, after, whole=whole):
            for record in page:
                yield record
            after = page[-1].event.sequence

    async def _write(
        self, connection: Connection, key: SessionRef, after: int, tx: Transaction, encoded: _Encoded
    ) -> None:
        last = after + len(tx.events)
        if not (advanced := await self._advance(connection, key, after, last, tx)):
            raise SequenceConflict
        [(user_key, parent_id, conversation_id)] = advanced
        if tx.new_session is not None:
            await _carry_memory(connection, key.tenant, tx.new_session, tx.state)
        if tx.request is not None:
            await request_ids.remember(connection, key.tenant, tx.request, tx.now)
        if tx.session_key:
            await session_keys.claim(connection, key.session_id, tx.session_key)
        if encoded.parts is not None:
            await shared_content.save(connection, *key, conversation_id, encoded.parts, tx.now)
        sql = "INSERT INTO session_log (session_id, sequence, records) VALUES ($1, $2, $3)"
        await connection.execute_many(sql, [(key.session_id, *row) for row in encoded.rows])
        if tx.ledger:
            # Before the limits, since a call that turns out to be a repeat spends nothing.
            await writing.apply(Scope(connection, *key, conversation_id, user_key), tx.ledger, tx.now)
        await self._derive(connection, key, user_key, tx)
        # A child session's messages pass between models, but its calls are as real as its parent's.
        if searched := [entry for entry in encoded.searched if entry.is_call or not parent_id]:
            await search.index(connection, key.tenant, user_key, key.session_id, searched)
        await connection.announce(key.session_id, last)

    async def _advance(
        self, connection: Connection, key: SessionRef, after: int, last: int, tx: Transaction
    ) -> Sequence[Row]:
        """Moves a session on, or creates it. Gives its user, parent and conversation, unless another came first."""
        state = tx.state
        idle_at = None if state.run or state.queue or state.scheduled or state.unknown_calls else tx.now
        if (new := tx.new_session) is None:
            sql = (
                "UPDATE sessions SET sequence = $3, idle_at = CASE WHEN parent_id = '' "
                "THEN CAST($4 AS DOUBLE PRECISION) END WHERE session_id = $1 AND sequence = $2 "
                "RETURNING user_key, parent_id, conversation_id"
            )
            return await connection.execute(sql, key.session_id, after, last, idle_at)
        sql = (
            "INSERT INTO sessions (session_id, tenant, user_key, parent_id, sequence, info, idle_at, conversation_id) "
            "VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING "
            "RETURNING user_key, parent_id, conversation_id"
        )
        values = (key.session_id, key.tenant, new.user_key, new.parent_session_id, last, new.SerializeToString())
        origin_id = new.forked_from_session_id or new.parent_session_id
        conversation_id = await lock_session(connection, origin_id) if origin_id else key.session_id
        return await connection.execute(sql, *values, None if new.parent_session_id else idle_at, conversation_id)

    async def _derive(self, connection: Connection, key: SessionRef, user_key: str, tx: Transaction) -> None:
        """Updates the tables that follow from the new records, and checks the tenant's limits."""
        await activity.write(connection, key.tenant, key.session_id, tx)
        for run in tx.changed_runs.values():
            await runs.save(connection, key.tenant, run, tx.now, self.lease_seconds)
            if run.info.metadata and tx.committed.find_run(run.id) is None:
                await run_lists.index_metadata(connection, [(key.tenant, run.info)])
        await runs.mark_retryable(connection, tx.committed, tx.state)
        await waits.update(connection, key.session_id, tx.committed, tx.state)
        for call_id, late in tx.state.late_results.items():
            if late is not tx.committed.late_results.get(call_id):
                await runs.add_settlement(connection, late)
        if tx.max_live_runs is not None:
            await limits.check_live_runs(connection, key.tenant, tx.max_live_runs)
        if tx.limit_checks:
            await limits.check_and_debit(connection, key.tenant, tx.limit_checks, tx.now)
        for entry in tx.audit_entries:
            await audit.write(connection, key.tenant, entry, tx.now, user_key, entry.decided_by == tx.end_user)
        for kind, event in tx.events:
            match kind:
                case "forked" if event.forked.from_session_id == key.session_id:
                    await session_keys.release(connection, key.session_id)
                case "run_started" if event.run_started.retry_of_run_id:
                    await runs.close_dead_letter(
                        connection, key.tenant, event.run_started.retry_of_run_id, event.run_id
                    )
                case "run_rated":
                    await ratings.save(connection, key.tenant, user_key, event.run_id, event.run_rated)
        # Last, since other sessions wait for its rows from here until the commit.
        await usage.add(connection, key.tenant, key.session_id, tx)


async def _carry_memory(connection: Connection, tenant: str, session: pb.Session, state: SessionState) -> None:
    """What a new session takes of a memory."""
    if session.forked_from_session_id:
        await memories.copy_to_fork(connection, tenant, session.forked_from_session_id, session.session_id)
    elif not session.parent_session_id and (run := state.run or state.last_run) and run.plan.memory:
        await memories.check_snapshot(connection, tenant, session.user_key, run.plan.memory)


async def _encoded(tx: Transaction) -> _Encoded:
    records = tx.appended.SerializeToString()
    if len(records) <= PAGE_BYTES:
        return _encode(tx, records)
    # Making, encoding and writing it each hold up other runs, and without pauses one run would meet all three.
    pause = min(len(records) / PAUSED_BYTES_A_SECOND, MAX_PAUSE_SECONDS)
    await asyncio.sleep(pause)
    encoded = await asyncio.to_thread(_encode, tx, records)
    await asyncio.sleep(pause)
    return encoded


def _encode(tx: Transaction, records: bytes) -> _Encoded:
    size = len(records)
    stored, parts = shared_content.take_out(tx.appended, size) or (tx.appended, None)
    if parts is not None:
        records = stored.SerializeToString()
    rows = list(_rows(stored, records)) if len(records) > 4 * ROW_BYTES else [(tx.state.sequence, records)]
    return _Encoded(size, rows, parts, search.entries(tx, size))


def _rows(appended: Records, serialized: bytes) -> Iterator[tuple[int, memoryview]]:
    """A large append as several rows, each under its last sequence, so that reading a page never reads it all."""
    start = end = 0
    for record in appended.records:
        end = _end_of_record(serialized, end)
        if end - start >= ROW_BYTES or end == len(serialized):
            yield record.event.sequence, memoryview(serialized)[start:end]
            start = end


def _end_of_record(serialized: bytes, start: int) -> int:
    """On the wire it is a tag, its size as a varint, and its fields. `ByteSize` would serialize it again."""
    first = last = start + 1
    while serialized[last] & 0x80:
        last += 1
    return last + 1 + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(serialized[first : last + 1]))
