"""Fills the ledger from the logs of formats 1 and 2, which had none."""

import logging

from google.protobuf.message import DecodeError

from turnwire import v1 as pb
from turnwire_server.session import effects
from turnwire_server.session.content import seconds_of
from turnwire_server.session.fold import fold
from turnwire_server.session.fold.old_guards import stand_in_id
from turnwire_server.session.record_pb2 import Records
from turnwire_server.session.run_states import IllegalEvent
from turnwire_server.session.state import SessionState
from turnwire_server.store import shared_content
from turnwire_server.store.databases.base import Connection, batches
from turnwire_server.store.ledger import writing
from turnwire_server.store.ledger.marks import Scope

logger = logging.getLogger(__name__)


async def fill_ledger(connection: Connection) -> None:
    await _join_conversations(connection)
    # Newest first, so that a sub-agent's effects are there when its parent settles them.
    sql = (
        "SELECT session_id, tenant, conversation_id, user_key FROM sessions WHERE info IS NOT NULL AND session_id < $1 "
        "ORDER BY session_id DESC LIMIT 500"
    )
    async for sessions in batches(connection.execute, sql, after=["~"]):
        for session_id, tenant, conversation_id, user_key in sessions:
            try:
                await _replay(Scope(connection, tenant, session_id, conversation_id, user_key))
            except (DecodeError, IllegalEvent, LookupError) as damage:
                logger.warning("session %s is damaged, so the ledger lacks its later effects: %s", session_id, damage)


async def _join_conversations(connection: Connection) -> None:
    origins = {}
    sql = "SELECT session_id, info FROM sessions WHERE info IS NOT NULL AND session_id > $1 ORDER BY 1 LIMIT 1000"
    async for rows in batches(connection.execute, sql, after=[""]):
        for session_id, info in rows:
            session = pb.Session.FromString(info)
            if origin := session.forked_from_session_id or session.parent_session_id:
                origins[session_id] = origin

    def first_of(session_id: str) -> str:
        while session_id in origins:
            session_id = origins[session_id]
        return session_id

    sql = "UPDATE sessions SET conversation_id = $2 WHERE session_id = $1"
    await connection.execute_many(sql, [(each, first_of(each)) for each in origins])


async def _replay(scope: Scope) -> None:
    state = SessionState()
    query = scope.connection.execute
    sql = (
        "SELECT sequence, records FROM session_log WHERE session_id = $1 AND sequence > $2 ORDER BY sequence LIMIT 100"
    )
    async for rows in batches(query, sql, scope.session_id, after=[0]):
        for _, stored in rows:
            entries: list[effects.Entry] = []
            for record in Records.FromString(stored).records:
                if record.HasField("plan"):
                    await shared_content.put_back(query, scope.tenant, scope.session_id, record)
                fold(state, record)
                if (kind := record.event.WhichOneof("kind")) in effects.EVENT_KINDS:
                    entries += effects.entries_of(state, record, kind or "")
                time = seconds_of(record.event)
                entries += [
                    effects.Claim(stand_in_id(name), "", name, time, state=effects.UNKNOWN)
                    for name in record.guarded_tools
                ]
            await writing.apply(scope, entries, 0)
