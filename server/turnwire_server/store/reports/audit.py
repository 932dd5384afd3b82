"""The audit table: each decision of a gate, an approver or an operator."""

from itertools import takewhile

from turnwire import v1 as pb
from turnwire_server.store.databases.base import Connection, Database, batches
from turnwire_server.store.paging import page
from turnwire_server.util.ids import new_id

ERASED_USER = "erased user"
_FREE_TEXT = ("asked", "approved", "edited", "denied")
"""The decisions whose reason a person or a hook may have written. So may any of these gates'."""
_GATES_OF_FREE_TEXT = ("gate:hook", "gate:aside")  # In format 2, the second quotes the first.


async def write(
    connection: Connection, tenant: str, entry: pb.AuditEntry, now: float, user_key: str = "", by_user: bool = False
) -> None:
    """`user_key` is that of the entry's session, and `by_user` says that the decision was that user's own."""
    entry.time.FromMicroseconds(int(now * 1e6))
    await connection.execute(
        "INSERT INTO audit_log (audit_id, tenant, run_id, info, user_key, by_user) VALUES ($1, $2, $3, $4, $5, $6)",
        *(new_id("aud"), tenant, entry.run_id, entry.SerializeToString(), user_key, int(by_user)),
    )


async def forget_user(connection: Connection, tenant: str, user_key: str) -> None:
    """Takes the user's name, and what was written about them, out of their entries. The decisions stay."""
    sql = (
        "SELECT audit_id, by_user, info FROM audit_log WHERE tenant = $1 AND user_key = $2 AND user_key <> '' "
        "AND audit_id > $3 ORDER BY audit_id LIMIT 500"
    )
    async for rows in batches(connection.execute, sql, tenant, user_key, after=[""]):
        await connection.execute_many(
            "UPDATE audit_log SET user_key = '', by_user = 0, info = $3 WHERE tenant = $1 AND audit_id = $2",
            [(tenant, audit_id, _without_user(info, user_key, by_user)) for audit_id, by_user, info in rows],
        )


def _without_user(stored: bytes, user_key: str, by_user: bool) -> bytes:
    entry = pb.AuditEntry.FromString(stored)
    if entry.decision in _FREE_TEXT or entry.decided_by in _GATES_OF_FREE_TEXT:
        entry.reason = ""
    if by_user:
        entry.decided_by = ERASED_USER
    if entry.approver == user_key:
        entry.approver = ERASED_USER
    return entry.SerializeToString()


async def add_users(connection: Connection) -> None:
    """Finds the user of each entry of an earlier format, which did not say whose decision a signed token's was.

    It is taken for the user's own unless the same subject decided for another user too, as staff do.
    """
    sql = (
        "SELECT audit_log.tenant, audit_id, runs.user_key, audit_log.info FROM audit_log LEFT JOIN runs USING (run_id) "
        "WHERE (audit_log.tenant, audit_id) > ($1, $2) AND run_id <> '' ORDER BY 1, 2 LIMIT 500"
    )
    update = "UPDATE audit_log SET user_key = $3, by_user = $4 WHERE tenant = $1 AND audit_id = $2"
    signed: dict[tuple[str, str], list[tuple[str, str | None]]] = {}
    async for rows in batches(connection.execute, sql, after=("", "")):
        await connection.execute_many(update, [(*row[:3], 0) for row in rows if row[2]])
        for tenant, audit_id, user_key, info in rows:
            if (principal := pb.AuditEntry.FromString(info).decided_by).startswith("jwt:"):
                signed.setdefault((tenant, principal.removeprefix("jwt:")), []).append((audit_id, user_key))
    for (tenant, subject), entries in signed.items():
        if len(users := {user_key for _, user_key in entries if user_key is not None}) <= 1:
            # Where every session is deleted, the subject is the best guess at the user key.
            user_key = users.pop() if users else subject
            await connection.execute_many(update, [(tenant, audit_id, user_key, 1) for audit_id, _ in entries])


async def list_entries(database: Database, tenant: str, request: pb.ListAuditRequest) -> pb.ListAuditResponse:
    where = {"tenant": tenant, "run_id": request.run_id or None}
    rows, token = await page(database, "audit_log", ("audit_id",), where, request.page_size, request.page_token)
    return pb.ListAuditResponse(entries=[pb.AuditEntry.FromString(info) for _, info in rows], next_page_token=token)


async def expire(connection: Connection, tenant: str, before: float, limit: int) -> int:
    """Remove the oldest entries from before a time, and count them."""
    sql = "SELECT audit_id, info FROM audit_log WHERE tenant = $1 ORDER BY audit_id LIMIT $2"
    rows = await connection.execute(sql, tenant, limit)
    old = list(takewhile(lambda row: pb.AuditEntry.FromString(row[1]).time.ToMicroseconds() < before * 1e6, rows))
    if old:
        await connection.execute("DELETE FROM audit_log WHERE tenant = $1 AND audit_id <= $2", tenant, old[-1][0])
    return len(old)
