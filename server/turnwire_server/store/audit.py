"""The audit table: each decision of a gate, an approver or an operator."""

from turnwire import v1 as pb
from turnwire_server.ids import new_id
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.paging import page


async def write(connection: Connection, tenant: str, entry: pb.AuditEntry, now: float) -> None:
    entry.time.FromMicroseconds(int(now * 1e6))
    values = (new_id("aud"), tenant, entry.run_id, entry.SerializeToString())
    await connection.execute("INSERT INTO audit_log (entry_id, tenant, run_id, info) VALUES ($1, $2, $3, $4)", *values)


async def list_entries(database: Database, tenant: str, request: pb.ListAuditRequest) -> pb.ListAuditResponse:
    where = {"tenant": tenant, "run_id": request.run_id or None}
    rows, token = await page(database, "audit_log", ("entry_id",), where, request.page_size, request.page_token)
    return pb.ListAuditResponse(entries=[pb.AuditEntry.FromString(info) for _, info in rows], next_page_token=token)
