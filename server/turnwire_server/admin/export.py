"""Reads out what is stored under a user key."""

from collections.abc import AsyncIterator

from turnwire import v1 as pb
from turnwire_server.session.blobs import for_readers
from turnwire_server.store.databases.base import Database
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.store.memories import Memories
from turnwire_server.store.reports import usage
from turnwire_server.store.sessions import from_row

PAGE_ROWS = 100


async def export_user(log: Log, tenant: str, user_key: str) -> AsyncIterator[pb.ExportUserResponse]:
    """Sessions come oldest first, each with its events and its activity. It is not one snapshot."""
    database = log.database
    async for session in _sessions(database, tenant, user_key):
        yield pb.ExportUserResponse(session=session)
        async for record in log.records(SessionRef(tenant, session.session_id)):
            yield pb.ExportUserResponse(event=for_readers(record.event))
        async for item in _activity(database, session.session_id):
            yield pb.ExportUserResponse(activity=item)
    for key, text in sorted((await Memories(database).read(tenant, user_key)).items()):
        yield pb.ExportUserResponse(memory=pb.Memory(key=key, text=text))
    for text in await Memories(database).proposed(tenant, user_key):
        yield pb.ExportUserResponse(proposed_memory=pb.Memory(text=text))
    for row in await usage.days_of_user(database, tenant, user_key):
        yield pb.ExportUserResponse(usage=row)


async def _sessions(database: Database, tenant: str, user_key: str) -> AsyncIterator[pb.Session]:
    sql = (
        "SELECT sequence, info FROM sessions WHERE tenant = $1 AND user_key = $2 AND info IS NOT NULL "
        f"AND session_id > $3 ORDER BY session_id LIMIT {PAGE_ROWS}"
    )
    after = ""
    while rows := await database.query(sql, tenant, user_key, after):
        for row in rows:
            session = from_row(*row)
            after = session.session_id
            yield session


async def _activity(database: Database, session_id: str) -> AsyncIterator[pb.Activity]:
    sql = f"SELECT sequence, info FROM activity WHERE session_id = $1 AND sequence > $2 ORDER BY 1 LIMIT {PAGE_ROWS}"
    after = 0
    while rows := await database.query(sql, session_id, after):
        after = rows[-1][0]
        for _, info in rows:
            yield pb.Activity.FromString(info)
