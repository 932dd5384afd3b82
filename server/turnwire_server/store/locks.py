"""The locks that keep a write which is made beside a log from outliving its session or its user."""

from turnwire_server.store.databases.base import Connection
from turnwire_server.util.errors import not_found


async def lock_session(connection: Connection, session_id: str) -> str:
    """Makes the session's deletion wait for this transaction, or refuses if it is gone. Returns its conversation."""
    sql = "UPDATE sessions SET sequence = sequence WHERE session_id = $1 AND info IS NOT NULL RETURNING conversation_id"
    if not (rows := await connection.execute(sql, session_id)):
        raise not_found("session", session_id, "session_id")
    return str(rows[0][0])


async def lock_user(connection: Connection, tenant: str, user_key: str) -> None:
    """Whatever writes, copies or erases one user's memory, credentials or own tools takes turns."""
    await connection.lock([f"memory\0{tenant}\0{user_key}".encode()])
