"""Reads out what is stored under a user key."""

from collections.abc import AsyncIterator

from turnwire import v1 as pb
from turnwire_server.session.blobs import for_readers, queued_input
from turnwire_server.store.databases.base import batches
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.store.memories import Memories
from turnwire_server.store.reports import usage
from turnwire_server.store.sessions import from_row

_SESSIONS = (
    "SELECT session_id, sequence, info FROM sessions WHERE tenant = $1 AND user_key = $2 AND info IS NOT NULL "
    "AND session_id > $3 ORDER BY session_id LIMIT 100"
)
_ACTIVITY = "SELECT sequence, info FROM activity WHERE session_id = $1 AND sequence > $2 ORDER BY sequence LIMIT 100"


async def export_user(log: Log, tenant: str, user_key: str) -> AsyncIterator[pb.ExportUserResponse]:
    """Sessions come oldest first, each with its events and its activity. It is not one snapshot."""
    database = log.database
    async for sessions in batches(database.query, _SESSIONS, tenant, user_key, after=[""]):
        for session_id, sequence, info in sessions:
            yield pb.ExportUserResponse(session=from_row(sequence, info))
            async for event in _events(log, SessionRef(tenant, session_id)):
                yield pb.ExportUserResponse(event=event)
            async for items in batches(database.query, _ACTIVITY, session_id, after=[0]):
                for _, item in items:
                    yield pb.ExportUserResponse(activity=pb.Activity.FromString(item))
    for key, text in sorted((await Memories(database).read(tenant, user_key)).items()):
        yield pb.ExportUserResponse(memory=pb.Memory(key=key, text=text))
    for text in await Memories(database).proposed(tenant, user_key):
        yield pb.ExportUserResponse(proposed_memory=pb.Memory(text=text))
    for row in await usage.days_of_user(database, tenant, user_key):
        yield pb.ExportUserResponse(usage=row)


async def _events(log: Log, session: SessionRef) -> AsyncIterator[pb.Event]:
    """The session's events, and then the input of each queued or scheduled run that has not begun."""
    unread: dict[str, pb.Event] = {}
    async for record in log.records(session):
        event = record.event
        yield for_readers(event)
        if record.plan.input:
            unread[event.run_id] = for_readers(queued_input(record))
        elif event.HasField("run_started"):
            unread.pop(event.run_id, None)
    for event in unread.values():
        yield event
