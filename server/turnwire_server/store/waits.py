"""The tables of pending approvals, and of calls that wait or have an unknown outcome. Both are views of the log."""

from turnwire import v1 as pb
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import Records
from turnwire_server.session.state import SessionState
from turnwire_server.session.unread import said_since, with_words
from turnwire_server.store.credentials import Account
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.ledger import reading
from turnwire_server.store.paging import SESSION_OF_USER, page
from turnwire_server.util.errors import not_found


async def update(connection: Connection, session_id: str, before: SessionState, after: SessionState) -> None:
    """Write the difference that an append makes. What is mirrored on a parent is listed there."""
    old = _pending(before)
    new = _pending(after)
    for id_ in old.keys() - new.keys():
        if isinstance(old[id_], pb.Approval):
            await connection.execute("UPDATE approvals SET info = NULL WHERE approval_id = $1", id_)
        else:
            await connection.execute("DELETE FROM calls WHERE call_id = $1 AND session_id = $2", id_, session_id)
    for id_, request in new.items():
        if old.get(id_) == request or (after.last_run and after.last_run.traits.is_mirrored):
            continue
        if isinstance(request, pb.Approval):
            await connection.execute(
                "INSERT INTO approvals (approval_id, tenant, session_id, info) "
                "SELECT $1, tenant, session_id, $2 FROM sessions WHERE session_id = $3 "
                "ON CONFLICT (approval_id) DO UPDATE SET info = excluded.info",
                *(id_, request.SerializeToString(), session_id),
            )
        elif isinstance(request, pb.PendingCall):
            await save(connection, request)


def _pending(state: SessionState) -> dict[str, object]:
    waits = state.run.pending_waits() if state.run and state.run.waits else ()
    pending: dict[str, object] = {id_: call.info for id_, call in state.unknown_calls.items()}
    said = said_since(state) if waits else ()
    for wait in waits:
        request = wait.request
        pending[wait.id] = with_words(request, said) if said and isinstance(request, pb.Approval) else request
    return pending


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


async def sign_ins(database: Database, account: Account) -> list[pb.PendingCall]:
    """The open questions that this account's credential answers."""
    sql = f"SELECT info FROM calls WHERE tenant = $1 AND user_key = $2 AND state = {pb.CALL_STATE_WAITING}"
    calls = (pb.PendingCall.FromString(info) for (info,) in await database.query(sql, account.tenant, account.user_key))
    wanted = (pb.QUESTION_KIND_SIGN_IN, account.server)
    return [call for call in calls if (call.question.kind, call.question.mcp_server) == wanted]


async def list_approvals(database: Database, tenant: str, request: pb.ListApprovalsRequest) -> pb.ListApprovalsResponse:
    where = {"tenant": tenant, "session_id": request.session_id or None}
    where[SESSION_OF_USER] = request.user_key if request.HasField("user_key") else None
    rows, token = await page(database, "approvals", ("approval_id",), where, request.page_size, request.page_token)
    approvals = [pb.Approval.FromString(info) for _, info in rows]
    await reading.fill_in(database, approvals)
    return pb.ListApprovalsResponse(approvals=approvals, next_page_token=token)


async def session_of_approval(database: Database, tenant: str, approval_id: str) -> str:
    sql = "SELECT session_id FROM approvals WHERE approval_id = $1 AND tenant = $2"
    if not (rows := await database.query(sql, approval_id, tenant)):
        raise not_found("approval", approval_id, "decide.approval_id")
    return str(rows[0][0])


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
