"""Reads sessions, their messages and their blobs."""

from collections.abc import AsyncIterator

from turnwire import v1 as pb
from turnwire_server.session.blobs import blob_data, for_readers, queued_input
from turnwire_server.session.content import message_of
from turnwire_server.session.record_pb2 import Record
from turnwire_server.store.databases.base import Database, batches, for_ids
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.store.paging import MAX_PAGE_BYTES, bad_page_token, number_in, page, page_size
from turnwire_server.util.errors import not_found

DELETED = -1
"""The sequence of a session that was deleted."""
_WRITTEN_SINCE = "tenant = $1 AND info IS NOT NULL AND (idle_at IS NULL OR idle_at >= $2)"


def from_row(sequence: int, stored: bytes) -> pb.Session:
    session = pb.Session.FromString(stored)
    session.last_sequence = sequence
    return session


async def get(database: Database, key: SessionRef) -> pb.Session:
    sql = "SELECT sequence, info FROM sessions WHERE tenant = $1 AND session_id = $2 AND info IS NOT NULL"
    if not (rows := await database.query(sql, *key)):
        raise key.missing()
    return from_row(*rows[0])


async def tenant_of(database: Database, session_id: str) -> str | None:
    rows = await database.query("SELECT tenant FROM sessions WHERE session_id = $1 AND info IS NOT NULL", session_id)
    return str(rows[0][0]) if rows else None


async def conversation_id(database: Database, key: SessionRef) -> str:
    """The id of the session that this one comes from, through any forks, sub-agents and asides."""
    sql = "SELECT conversation_id FROM sessions WHERE tenant = $1 AND session_id = $2"
    if not (rows := await database.query(sql, *key)):
        raise key.missing()
    return str(rows[0][0])


async def heads(database: Database, session_ids: list[str]) -> dict[str, int]:
    """The newest sequence of each session, or DELETED."""
    sql = "SELECT session_id, sequence FROM sessions WHERE session_id IN (?)"
    rows = await for_ids(database.query, sql, session_ids)
    return {row[0]: row[1] for row in rows}


async def list_sessions(database: Database, tenant: str, request: pb.ListSessionsRequest) -> pb.ListSessionsResponse:
    where = {"tenant": tenant, "parent_id": "", "user_key": request.user_key if request.HasField("user_key") else None}
    table = "sessions"
    if request.session_key:
        table = "sessions JOIN session_keys USING (tenant, user_key, session_id)"
        where["session_key"] = request.session_key
    columns = ("session_id", "sequence")
    rows, token = await page(database, table, columns, where, request.page_size, request.page_token)
    return pb.ListSessionsResponse(sessions=[from_row(*row[1:]) for row in rows], next_page_token=token)


async def count_written_since(database: Database, tenant: str, time: float) -> int:
    return int((await database.query(f"SELECT count(*) FROM sessions WHERE {_WRITTEN_SINCE}", tenant, time))[0][0])


async def written_since(database: Database, tenant: str, time: float) -> AsyncIterator[pb.Session]:
    """Every session that may have been written since then: those with no parent, oldest first, and then the others."""
    sql = (
        f"SELECT parent_id, session_id, sequence, info FROM sessions WHERE {_WRITTEN_SINCE} "
        "AND (parent_id, session_id) > ($3, $4) ORDER BY parent_id, session_id LIMIT 100"
    )
    async for rows in batches(database.query, sql, tenant, time, after=("", "")):
        for row in rows:
            yield from_row(*row[2:])


class MessagePage:
    """Collects a first page of messages from events."""

    def __init__(self, size: int = 0) -> None:
        self.response = pb.ListMessagesResponse()
        self._size = page_size(size)
        self._bytes = 0

    def add(self, event: pb.Event) -> bool:
        """Adds the event's message, if it has one. Returns False once the page is full."""
        messages = self.response.messages
        if (message := message_of(event)) and not self.response.next_page_token:
            self._bytes += message.ByteSize()
            if messages and (len(messages) == self._size or self._bytes > MAX_PAGE_BYTES):
                self.response.next_page_token = str(event.sequence - 1)
            else:
                messages.append(message)
        return not self.response.next_page_token


async def list_messages(
    log: Log, key: SessionRef, request: pb.ListMessagesRequest, after: int
) -> pb.ListMessagesResponse:
    if request.page_token:
        after = number_in(request.page_token, bad_page_token())
    messages = MessagePage(request.page_size)
    async for record in log.records(key, after):
        event = record.event
        if request.run_id not in ("", event.run_id):
            continue
        if not messages.add(for_readers(event)) or (request.run_id and event.HasField("run_ended")):
            break
    return messages.response


async def get_blob(log: Log, key: SessionRef, blob_id: str) -> bytes:
    record = await record_of_blob(log, key, blob_id)
    return blob_in(queued_input(record) if record.plan.input else record.event, blob_id)


def blob_in(event: pb.Event, blob_id: str) -> bytes:
    """The content that a blob stands for. Its id is the event's sequence, a dot and the block's index."""
    missing = not_found("blob", blob_id, "blob_id")
    index = number_in(blob_id.partition(".")[2], missing)
    if data := blob_data(event, index):
        return data
    raise missing


async def record_of_blob(log: Log, key: SessionRef, blob_id: str) -> Record:
    missing = not_found("blob", blob_id, "blob_id")
    sequence = number_in(blob_id.partition(".")[0], missing)
    for record in await log.read(key, sequence - 1):
        if record.event.sequence == sequence:
            return record
    raise missing
