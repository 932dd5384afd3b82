"""A shop's orders and refunds in SQLite, and the two tools that an agent gets for them."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from turnwire import Tier, ToolContext, ToolError, tool

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (order_id INTEGER PRIMARY KEY, item TEXT NOT NULL, cents INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS refunds (call_id TEXT PRIMARY KEY, order_id INTEGER NOT NULL, cents INTEGER NOT NULL);
INSERT OR IGNORE INTO orders VALUES (7, 'blue teapot', 4250), (8, 'espresso machine', 64900);
"""


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        with closing(sqlite3.connect(path)) as db:
            db.executescript(SCHEMA)

    @tool(tier=Tier.READ_ONLY)
    def look_up_order(self, order_id: int) -> str:
        """Get an order's item, and how many cents of it can be refunded."""
        with self._transaction() as db:
            item, left = _refundable(db, order_id)
        return f"Order {order_id}: {item}. {left} cents can be refunded."

    def preview_refund(self, order_id: int, cents: int, context: ToolContext) -> str:
        with self._transaction() as db:
            item, left = _refundable(db, order_id)
        return f"Pay back ${cents / 100:.2f} of the ${left / 100:.2f} left on order {order_id} ({item})."

    def find_refund(self, context: ToolContext) -> str | None:
        """Asked when a refund's outcome is unknown, as when this process is killed just after it pays."""
        with self._transaction() as db:
            paid = db.execute("SELECT cents, order_id FROM refunds WHERE call_id = ?", [context.call_id]).fetchone()
        return f"Refunded {paid[0]} cents on order {paid[1]}." if paid else None

    @tool(once_per=["order_id"], preview=preview_refund, reconcile=find_refund)
    def refund(self, order_id: int, cents: int, context: ToolContext) -> str:
        """Refund part or all of an order."""
        with self._transaction() as db:
            if not db.execute("SELECT 1 FROM refunds WHERE call_id = ?", [context.call_id]).fetchone():
                _, left = _refundable(db, order_id)
                if not 0 < cents <= left:
                    raise ToolError(f"cannot refund {cents} cents: order {order_id} has {left} left")
                db.execute("INSERT INTO refunds VALUES (?, ?, ?)", [context.call_id, order_id, cents])
        return f"Refunded {cents} cents on order {order_id}."

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A connection for each call, since plain `def` tools run in threads."""
        with closing(sqlite3.connect(self._path)) as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db


def _refundable(db: sqlite3.Connection, order_id: int) -> tuple[str, int]:
    order = db.execute("SELECT item, cents FROM orders WHERE order_id = ?", [order_id]).fetchone()
    if order is None:
        raise ToolError(f"there is no order {order_id}")
    (paid,) = db.execute("SELECT coalesce(sum(cents), 0) FROM refunds WHERE order_id = ?", [order_id]).fetchone()
    return order[0], order[1] - paid
