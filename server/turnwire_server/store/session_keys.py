"""Session keys: callers' own names for sessions, each unique within a tenant and a user key."""

from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.util.errors import Refused


class KeyMoved(Refused):
    """Between a look-up and a write, the key came to name another session."""

    def __init__(self) -> None:
        super().__init__(StatusCode.ABORTED, "SESSION_KEY_MOVED", "the session key now names another session")


async def find(database: Database, tenant: str, user_key: str, session_key: str) -> str:
    """The id of the session that has this key, or nothing."""
    sql = "SELECT session_id FROM session_keys WHERE tenant = $1 AND user_key = $2 AND session_key = $3"
    rows = await database.query(sql, tenant, user_key, session_key)
    return str(rows[0][0]) if rows else ""


async def claim(connection: Connection, session_id: str, session_key: str) -> None:
    """Give the key to this session if it is free, and keep it from moving until the commit."""
    [(holder,)] = await connection.execute(
        "INSERT INTO session_keys (tenant, user_key, session_key, session_id) "
        "SELECT tenant, user_key, $2, session_id FROM sessions WHERE session_id = $1 "
        "ON CONFLICT (tenant, session_key, user_key) DO UPDATE SET session_id = session_keys.session_id "
        "RETURNING session_id",
        *(session_id, session_key),
    )
    if holder != session_id:
        raise KeyMoved


async def release(connection: Connection, session_id: str) -> None:
    """Take a session's key from it."""
    if not await connection.execute("DELETE FROM session_keys WHERE session_id = $1 RETURNING 1", session_id):
        raise KeyMoved
    [(stored,)] = await connection.execute("SELECT info FROM sessions WHERE session_id = $1", session_id)
    session = pb.Session.FromString(stored)
    session.session_key = ""
    sql = "UPDATE sessions SET info = $2 WHERE session_id = $1"
    await connection.execute(sql, session_id, session.SerializeToString())
