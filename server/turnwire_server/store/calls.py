"""The table of calls that wait for a result or have an unknown outcome, which is derived from the log."""

from turnwire import v1 as pb
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import Records
from turnwire_server.session.state import SessionState
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.paging import page


async def update(connection: Connection, session_id: str, before: SessionState, after: SessionState) -> None:
    """Write the difference that an append makes. A sub-agent's calls are listed by the session at the top."""
    old = before.pending_calls()
    new = after.pending_calls()
    for call_id in old.keys() - new.keys():
        await connection.execute("DELETE FROM calls WHERE call_id = $1 AND session_id = $2", call_id, session_id)
    for call_id, call in new.items():
        if call is not old.get(call_id) and not (after.last_run and after.last_run.info.parent_run_id):
            await save(connection, call.info)


async def save(connection: Connection, call: pb.PendingCall) -> None:
    await connection.execute(
        "INSERT INTO calls (call_id, tenant, session_id, user_key, state, info) "
        "SELECT $1, tenant, session_id, user_key, $2, $3 FROM sessions WHERE session_id = $4 ON CONFLICT (call_id) "
        "DO UPDATE SET session_id = excluded.session_id, state = excluded.state, info = excluded.info",
        *(call.call_id, call.state, call.SerializeToString(), call.session_id),
    )


async def list_calls(database: Database, tenant: str, request: pb.ListCallsRequest) -> pb.ListCallsResponse:
    where = {"tenant": tenant, "session_id": request.session_id or None, "state": request.state or None}
    where["user_key"] = request.user_key if request.HasField("user_key") else None
    rows, token = await page(database, "calls", ("call_id",), where, request.page_size, request.page_token)
    return pb.ListCallsResponse(calls=[pb.PendingCall.FromString(info) for _, info in rows], next_page_token=token)


async def add_from_format_1(connection: Connection) -> None:
    """List the unknown outcomes in a store that was written before this table existed."""
    session_ids: set[str] = set()
    after = ""
    sql = "SELECT run_id, session_id, info FROM runs WHERE run_id > $1 ORDER BY run_id LIMIT 1000"
    while rows := await connection.execute(sql, after):
        after = rows[-1][0]
        for _, session_id, info in rows:
            run = pb.RunInfo.FromString(info)
            if run.receipt.tools.unknown or not run.HasField("receipt"):
                session_ids.add(session_id)
    for session_id in sorted(session_ids):
        state = SessionState()
        sql = "SELECT records FROM session_log WHERE session_id = $1 AND sequence > $2 ORDER BY sequence LIMIT 100"
        while rows := await connection.execute(sql, session_id, state.sequence):
            for (records,) in rows:
                for record in Records.FromString(records).records:
                    fold(state, record)
        for call in state.unknown_calls.values():
            await save(connection, call.info)
