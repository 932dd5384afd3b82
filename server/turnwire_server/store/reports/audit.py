"""The audit table: each decision of a gate, an approver or an operator."""

from itertools import takewhile

from turnwire import v1 as pb
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.paging import page
from turnwire_server.util.ids import new_id


async def write(connection: Connection, tenant: str, entry: pb.AuditEntry, now: float) -> None:
    entry.time.FromMicroseconds(int(now * 1e6))
    values = (new_id("aud"), tenant, entry.run_id, entry.SerializeToString())
    await connection.execute("INSERT INTO audit_log (audit_id, tenant, run_id, info) VALUES ($1, $2, $3, $4)", *values)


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
