"""The webhooks table: how far each has been delivered, and which server has the lease to deliver it."""

import math
from typing import NamedTuple

from turnwire_server.store.databases.base import Database


class Progress(NamedTuple):
    """How a webhook's deliveries stand."""

    position: int
    failures: int = 0
    last_error: str = ""


async def register(database: Database, webhook_id: str, position: int) -> None:
    """Have a new webhook start at this position. A known one keeps its own."""
    sql = (
        "INSERT INTO webhooks (webhook_id, position, failures, last_error, leased_by, lease_end) "
        "VALUES ($1, $2, 0, '', '', 0) ON CONFLICT DO NOTHING"
    )
    await database.execute(sql, webhook_id, position)


async def progress(database: Database, webhook_id: str) -> Progress:
    sql = "SELECT position, failures, last_error FROM webhooks WHERE webhook_id = $1"
    [row] = await database.query(sql, webhook_id)
    return Progress(*row)


async def save(database: Database, webhook_id: str, server_id: str, reached: Progress) -> bool:
    """False if another server has taken the lease."""
    sql = (
        "UPDATE webhooks SET position = $3, failures = $4, last_error = $5 "
        "WHERE webhook_id = $1 AND leased_by = $2 RETURNING 1"
    )
    return bool(await database.execute(sql, webhook_id, server_id, *reached))


async def suspend(database: Database, webhook_id: str, server_id: str, reached: Progress, until: float) -> None:
    """Pass the lease to nobody, so that no server sends until then. One that is suspended for ever is disabled."""
    sql = (
        "UPDATE webhooks SET position = $3, failures = $4, last_error = $5, leased_by = '', lease_end = $6 "
        "WHERE webhook_id = $1 AND leased_by = $2"
    )
    await database.execute(sql, webhook_id, server_id, *reached, until)


async def is_disabled(database: Database, webhook_id: str) -> bool:
    [(lease_end,)] = await database.query("SELECT lease_end FROM webhooks WHERE webhook_id = $1", webhook_id)
    return math.isinf(lease_end)


async def resume(database: Database, webhook_id: str) -> None:
    sql = (
        "UPDATE webhooks SET lease_end = 0, failures = 0, last_error = '' "
        "WHERE webhook_id = $1 AND leased_by = '' AND lease_end > 0"
    )
    await database.execute(sql, webhook_id)


async def lease(database: Database, webhook_id: str, server_id: str, now: float, lease_end: float) -> bool:
    """Take or renew the lease. False while another server has it."""
    sql = (
        "UPDATE webhooks SET leased_by = $2, lease_end = $4 "
        "WHERE webhook_id = $1 AND (leased_by = $2 OR lease_end <= $3) RETURNING 1"
    )
    return bool(await database.execute(sql, webhook_id, server_id, now, lease_end))


async def release(database: Database, server_id: str) -> None:
    """Give up a server's leases, so that the next server need not wait for them to end."""
    sql = "UPDATE webhooks SET leased_by = '', lease_end = 0 WHERE leased_by = $1"
    await database.execute(sql, server_id)
