"""The hold: while it is engaged, no run in the store gets a worker. A backup has it engaged.

A restored store does not know what happened after its backup, so its runs could repeat a payment.
"""

import logging
import math

from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.util.log_fields import log_fields

# It may exist before the migration that adds it, in a backup of format 1. It has at most one row.
CREATE_TABLE = "CREATE TABLE IF NOT EXISTS dispatch_hold (reason TEXT NOT NULL, released_at DOUBLE PRECISION)"
logger = logging.getLogger(__name__)


class Hold:
    """One server's view of the hold, as it was at the last refresh."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.until = 0.0
        """As `held_until` gives it."""

    @property
    def is_engaged(self) -> bool:
        return self.until == math.inf

    async def refresh(self) -> None:
        until = await held_until(self._database)
        if until == math.inf and not self.is_engaged:
            message = "runs are held, because %s; check them, and then use `turnwire hold release`"
            logger.warning(message, await reason(self._database), extra=log_fields("hold_engaged"))
        elif self.is_engaged and until != math.inf:
            logger.info("the hold is released, and runs go on", extra=log_fields("hold_released"))
        self.until = until


async def reason(database: Database) -> str:
    """Why the hold is engaged. Empty if it is not."""
    rows = await database.query("SELECT reason FROM dispatch_hold WHERE released_at IS NULL")
    return str(rows[0][0]) if rows else ""


async def held_until(database: Database) -> float:
    """When the hold was released: infinity while it is engaged, and 0 if it never was."""
    rows = await database.query("SELECT released_at FROM dispatch_hold")
    if not rows:
        return 0
    return math.inf if rows[0][0] is None else float(rows[0][0])


async def engage(database: Database, why: str) -> None:
    async def write(connection: Connection) -> None:
        await connection.execute(CREATE_TABLE)
        await connection.execute("DELETE FROM dispatch_hold")
        await connection.execute("INSERT INTO dispatch_hold (reason) VALUES ($1)", why)

    await database.transact(write)


async def release(database: Database, now: float) -> bool:
    """False if the hold was not engaged."""
    sql = "UPDATE dispatch_hold SET released_at = $1 WHERE released_at IS NULL RETURNING 1"
    return bool(await database.execute(sql, now))
