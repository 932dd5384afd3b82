"""The log: append a transaction if nobody else came first, and read records after a cursor."""

from collections.abc import AsyncIterator, Collection, Iterator
from typing import NamedTuple

from turnwire_server.errors import Refused, not_found
from turnwire_server.session.record_pb2 import Record, Records
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import (
    activity,
    audit,
    calls,
    limits,
    request_ids,
    run_lists,
    runs,
    search,
    session_keys,
    shared_content,
    usage,
)
from turnwire_server.store.databases.base import Connection, Database

PAGE_ROWS = 100
PAGE_BYTES = 1 << 20
ROW_BYTES = 64 << 10


class SessionRef(NamedTuple):
    """Names a session. Every read gives the tenant too, so that no tenant can reach another's."""

    tenant: str
    session_id: str

    def missing(self) -> Refused:
        return not_found("session", self.session_id, "session_id")


class SequenceConflict(Exception):
    """The session is no longer at the sequence that the change was decided on."""


class Log:
    """The sessions' append-only logs, and the tables that are kept in step with them."""

    def __init__(self, database: Database, lease_seconds: float, metered_tenants: Collection[str] = ()) -> None:
        self.database = database
        self.lease_seconds = lease_seconds
        self._metered_tenants = metered_tenants

    async def append(self, key: SessionRef, after: int, tx: Transaction, records: bytes) -> None:
        """Write the records, and all that derives from them, in one transaction.

        The fence is part of the state that was folded up to `after`, so comparing sequences also checks the fence.
        """
        created = {session_id: first.appended.SerializeToString() for session_id, first in tx.created.items()}

        async def write(connection: Connection) -> None:
            await self._write(connection, key, after, tx, records)
            for session_id, first in tx.created.items():
                await self._write(connection, SessionRef(key.tenant, session_id), 0, first, created[session_id])

        await self.database.transact(write, bulky=len(records) + sum(map(len, created.values())) > PAGE_BYTES)

    async def read(self, key: SessionRef, after: int, page_bytes: int = PAGE_BYTES) -> list[Record]:
        """A page of records, bounded by bytes. Empty at the end."""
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
                if record.definitions_digest or record.file_digests:
                    try:
                        put_back += await shared_content.put_back(self.database, *key, record)
                    except LookupError:
                        raise key.missing() from None
                    if put_back >= page_bytes:
                        return page
        return page

    async def records(self, key: SessionRef, after: int = 0) -> AsyncIterator[Record]:
        """Every record after a sequence, oldest first."""
        while page := await self.read(key, after):
            for record in page:
                yield record
            after = page[-1].event.sequence

    async def _write(
        self, connection: Connection, key: SessionRef, after: int, tx: Transaction, records: bytes
    ) -> None:
        last = after + len(tx.events)
        if not await self._advance(connection, key, after, last, tx):
            raise SequenceConflict
        if tx.request is not None:
            await request_ids.remember(connection, key.tenant, tx.request, tx.now)
        if tx.session_key:
            await session_keys.hold(connection, key.session_id, tx.session_key)
        stored = tx.appended
        size = len(records)
        if taken_out := shared_content.take_out(tx.appended, size):
            stored, parts = taken_out
            records = stored.SerializeToString()
            await shared_content.save(connection, *key, parts, tx.now)
        sql = "INSERT INTO session_log (session_id, sequence, records) VALUES ($1, $2, $3)"
        for sequence, row in _rows(stored) if len(records) > 4 * ROW_BYTES else [(last, records)]:
            await connection.execute(sql, key.session_id, sequence, row)
        await self._derive(connection, key, tx)
        await search.index(connection, key.session_id, tx, size)
        await connection.announce(key.session_id, last)

    async def _advance(self, connection: Connection, key: SessionRef, after: int, last: int, tx: Transaction) -> bool:
        """Moves a session's sequence on, or creates the session. False if another writer came first."""
        state = tx.state
        idle_since = None if state.run or state.queue or state.unknown_calls else tx.now
        if (new := tx.new_session) is None:
            sql = (
                "UPDATE sessions SET sequence = $3, idle_since = CASE WHEN parent_id = '' "
                "THEN CAST($4 AS DOUBLE PRECISION) END WHERE session_id = $1 AND sequence = $2 RETURNING 1"
            )
            return bool(await connection.execute(sql, key.session_id, after, last, idle_since))
        sql = (
            "INSERT INTO sessions (session_id, tenant, user_key, parent_id, sequence, info, idle_since) "
            "VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING RETURNING 1"
        )
        values = (key.session_id, key.tenant, new.user_key, new.parent_session_id, last, new.SerializeToString())
        return bool(await connection.execute(sql, *values, None if new.parent_session_id else idle_since))

    async def _derive(self, connection: Connection, key: SessionRef, tx: Transaction) -> None:
        """Updates the tables that follow from the new records, and checks the tenant's limits."""
        await activity.write(connection, key.tenant, key.session_id, tx)
        for run in tx.changed_runs.values():
            await runs.save(connection, key.tenant, run, tx.now + self.lease_seconds)
            if run.info.metadata and tx.committed.find_run(run.id) is None:
                await run_lists.index_metadata(connection, [(key.tenant, run.info)])
        await calls.update(connection, key.session_id, tx.committed, tx.state)
        if tx.max_live_runs is not None:
            await limits.check_live_runs(connection, key.tenant, tx.max_live_runs)
        if tx.limit_checks:
            await limits.check_and_debit(connection, key.tenant, tx.limit_checks, tx.now)
        for entry in tx.audit_entries:
            await audit.write(connection, key.tenant, entry, tx.now)
        for kind, event in tx.events:
            match kind:
                case "model_call_ended" if key.tenant in self._metered_tenants and event.model_call_ended.cost_usd:
                    await limits.spend(connection, key.tenant, event.model_call_ended.cost_usd, tx.now)
                case "approval_requested" | "approval_decided":
                    await runs.save_approval(connection, key.tenant, event)
                case "forked" if event.forked.from_session_id == key.session_id:
                    await session_keys.release(connection, key.session_id)
                case "run_started" if event.run_started.retry_of_run_id:
                    await runs.close_dead_letter(connection, key.tenant, event.run_started.retry_of_run_id)
        # Last, since other sessions wait for its rows from here until the commit.
        await usage.add(connection, key.tenant, key.session_id, tx)


def _rows(appended: Records) -> Iterator[tuple[int, bytes]]:
    """A large append as several rows, each under its last sequence, so that reading a page never reads it all."""
    row: list[bytes] = []
    size = 0
    for record in appended.records:
        row.append(Records(records=[record]).SerializeToString())
        size += len(row[-1])
        if size >= ROW_BYTES or record.event.sequence == appended.records[-1].event.sequence:
            yield record.event.sequence, b"".join(row)
            row = []
            size = 0
