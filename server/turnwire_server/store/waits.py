"""The tables of pending approvals, and of calls that wait or have an unknown outcome. Both are views of the log."""

from collections.abc import Sequence

from turnwire import v1 as pb
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import Records
from turnwire_server.session.state import SessionState
from turnwire_server.session.unread import said_since, with_words
from turnwire_server.store import kill_switches
from turnwire_server.store.credentials import Account
from turnwire_server.store.databases.base import Connection, Database, Row
from turnwire_server.store.ledger import reading
from turnwire_server.store.paging import SESSION_OF_USER, page
from turnwire_server.util.errors import not_found
from turnwire_server.util.tool_patterns import covers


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
                "INSERT INTO approvals (approval_id, tenant, session_id, info, due_key) "
                "SELECT $1, tenant, session_id, $2, $4 FROM sessions WHERE session_id = $3 "
                "ON CONFLICT (approval_id) DO UPDATE SET info = excluded.info",
                *(id_, request.SerializeToString(), session_id, _due_key(request)),
            )
        elif isinstance(request, pb.PendingCall):
            await _save(connection, request)


def _pending(state: SessionState) -> dict[str, object]:
    waits = state.run.pending_waits() if state.run and state.run.waits else ()
    pending: dict[str, object] = {id_: call.info for id_, call in state.unknown_calls.items()}
    said = said_since(state) if waits else ()
    for wait in waits:
        request = wait.request
        pending[wait.id] = with_words(request, said) if said and isinstance(request, pb.Approval) else request
    return pending


def _due_key(request: pb.Approval | pb.PendingCall) -> str:
    """Sorts by when it expires. An unknown outcome never does, and goes by when it became one."""
    if isinstance(request, pb.Approval):
        time, id_ = request.expire_time, request.approval_id
    else:
        time = request.create_time if request.state == pb.CALL_STATE_UNKNOWN else request.expire_time
        id_ = request.call_id
    return f"due_{time.ToMilliseconds():015}_{id_}"


async def _save(connection: Connection, call: pb.PendingCall) -> None:
    await connection.execute(
        "INSERT INTO calls (call_id, tenant, session_id, user_key, state, info, due_key) "
        "SELECT $1, tenant, session_id, user_key, $2, $3, $5 FROM sessions WHERE session_id = $4 "
        "ON CONFLICT (call_id) DO UPDATE SET session_id = excluded.session_id, state = excluded.state, "
        "info = excluded.info, due_key = excluded.due_key",
        *(call.call_id, call.state, call.SerializeToString(), call.session_id, _due_key(call)),
    )


async def _page(
    database: Database,
    table: str,
    id_column: str,
    where: dict[str, object],
    request: pb.ListCallsRequest | pb.ListApprovalsRequest,
) -> tuple[Sequence[Row], str]:
    order = "due_key" if request.soonest_first else id_column
    size, token = request.page_size, request.page_token
    return await page(database, table, (order,), where, size, token, ascending=request.soonest_first)


async def list_calls(database: Database, tenant: str, request: pb.ListCallsRequest) -> pb.ListCallsResponse:
    where: dict[str, object] = {"tenant": tenant, "session_id": request.session_id or None}
    where |= {"state": request.state or None, "user_key": request.user_key if request.HasField("user_key") else None}
    rows, token = await _page(database, "calls", "call_id", where, request)
    return pb.ListCallsResponse(calls=[pb.PendingCall.FromString(info) for _, info in rows], next_page_token=token)


async def sign_ins(database: Database, account: Account) -> list[pb.PendingCall]:
    """The open questions that this account's credential answers."""
    sql = f"SELECT info FROM calls WHERE tenant = $1 AND user_key = $2 AND state = {pb.CALL_STATE_WAITING}"
    calls = (pb.PendingCall.FromString(info) for (info,) in await database.query(sql, account.tenant, account.user_key))
    wanted = (pb.QUESTION_KIND_SIGN_IN, account.server)
    return [call for call in calls if (call.question.kind, call.question.mcp_server) == wanted]


async def list_approvals(database: Database, tenant: str, request: pb.ListApprovalsRequest) -> pb.ListApprovalsResponse:
    where: dict[str, object] = {"tenant": tenant, "session_id": request.session_id or None}
    where[SESSION_OF_USER] = request.user_key if request.HasField("user_key") else None
    rows, token = await _page(database, "approvals", "approval_id", where, request)
    approvals = [pb.Approval.FromString(info) for _, info in rows]
    await reading.fill_in(database, approvals)
    switches = await kill_switches.list_switches(database, tenant) if approvals else []
    for approval in approvals:
        approval.switched_off = any(covers(switch.tool_pattern, approval.tool_name) for switch in switches)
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
            await _save(connection, call.info)


async def add_due_keys(connection: Connection) -> None:
    """For a store that was written before format 3."""
    for table, id_column, kind in (("approvals", "approval_id", pb.Approval), ("calls", "call_id", pb.PendingCall)):
        sql = f"SELECT {id_column}, info FROM {table} WHERE info IS NOT NULL AND due_key = '' LIMIT 1000"
        while rows := await connection.execute(sql):
            for id_, info in rows:
                key = _due_key(kind.FromString(info))
                await connection.execute(f"UPDATE {table} SET due_key = $1 WHERE {id_column} = $2", key, id_)
