"""Fills in, from the logs of formats 1 and 2, when runs ended, what became of dead letters, and the search of calls."""

from collections.abc import AsyncIterator
from contextlib import suppress

from google.protobuf.message import DecodeError

from turnwire import v1 as pb
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import Record, Records
from turnwire_server.session.run_states import IllegalEvent
from turnwire_server.session.state import SessionState
from turnwire_server.store import runs, shared_content
from turnwire_server.store.databases.base import Connection, batches
from turnwire_server.store.reports import run_lists, search


async def from_old_logs(connection: Connection) -> None:
    sql = "SELECT session_id, tenant, user_key FROM sessions WHERE session_id > $1 ORDER BY 1 LIMIT 500"
    async for sessions in batches(connection.execute, sql, after=[""]):
        for session_id, tenant, user_key in sessions:
            with suppress(DecodeError):  # The ledger's migration has warned of it.
                async for record in _records(connection, session_id):
                    await _date_and_link(connection, record.event)
                    if entry := search.entry_of_call(record.event, _entry_id(session_id, record.event)):
                        await search.index(connection, tenant, user_key, session_id, [entry])
    sql = "SELECT DISTINCT session_id, tenant FROM runs WHERE state = $1"
    for session_id, tenant in await connection.execute(sql, pb.RUN_STATE_DEAD_LETTER):
        with suppress(DecodeError, IllegalEvent, LookupError):  # A damaged session cannot be continued.
            state = SessionState()
            async for record in _records(connection, session_id):
                if record.HasField("plan"):
                    await shared_content.put_back(connection.execute, tenant, session_id, record)
                fold(state, record)
            await runs.mark_retryable(connection, SessionState(), state)


async def _records(connection: Connection, session_id: str) -> AsyncIterator[Record]:
    sql = "SELECT sequence, records FROM session_log WHERE session_id = $1 AND sequence > $2 ORDER BY 1 LIMIT 100"
    async for rows in batches(connection.execute, sql, session_id, after=[0]):
        for _, stored in rows:
            for record in Records.FromString(stored).records:
                yield record


async def _date_and_link(connection: Connection, event: pb.Event) -> None:
    if event.HasField("run_ended"):
        key = run_lists.end_key(event.run_id, event.time.ToMicroseconds())
        await connection.execute("UPDATE runs SET end_key = $2 WHERE run_id = $1", event.run_id, key)
    elif dead_id := event.run_started.retry_of_run_id:
        await connection.execute("UPDATE runs SET retried_as = $2 WHERE run_id = $1", dead_id, event.run_id)


def _entry_id(session_id: str, event: pb.Event) -> str:
    """It sorts among the others as if `new_id` had made it at the event's time."""
    return f"said_{event.time.ToNanoseconds() // 250:014x}{event.sequence:010x}{session_id}"
