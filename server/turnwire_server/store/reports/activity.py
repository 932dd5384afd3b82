"""The activity table: for each tenant, the events that someone outside a run may have to act on.

An item is written with its event, and gets its position later, once it has been committed. So positions appear in
order however appends commit, a reader can never skip one, and no append waits on a shared row.
Positions keep up with the clock, so a restored store never gives out one that a reader has already passed.
"""

import re
import time
from collections import defaultdict, deque
from collections.abc import Collection
from functools import partial
from itertools import takewhile
from typing import Literal, NamedTuple, get_args
from zlib import crc32

from google.protobuf.message import Message
from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.session.state import SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.paging import MAX_PAGE_BYTES
from turnwire_server.util.errors import Refused, invalid
from turnwire_server.util.ids import new_id

ActivityType = Literal[
    "run_ended", "approval_requested", "approval_decided", "call_waiting", "call_unknown", "tool_returned", "run_rated"
]
TYPES: tuple[ActivityType, ...] = get_args(ActivityType)
MAX_FIELD_BYTES = 64 << 10
PAGE_ROWS = 100
NUMBERED_AT_ONCE = 200


class CursorExpired(Refused):
    """Items after a cursor have been removed by age."""

    def __init__(self) -> None:
        message = "activity after this cursor has expired; start again with no cursor, for all that is still kept"
        super().__init__(StatusCode.OUT_OF_RANGE, "CURSOR_EXPIRED", message, "cursor")


class Span(NamedTuple):
    """The positions that a tenant's stream covers."""

    expired_through: int = 0
    newest: int = 0


class Selection(NamedTuple):
    """Which items a reader wants."""

    tenant: str
    types: Collection[str] = ()
    """None given means all."""
    user_key: str | None = None

    def condition(self) -> tuple[str, list[object]]:
        """SQL on the table, and the values for its placeholders, which start at `$1`."""
        kinds = ", ".join(f"'{each}'" for each in TYPES if each in (self.types or TYPES))
        if self.user_key is None:
            return f"tenant = $1 AND kind IN ({kinds})", [self.tenant]
        return f"tenant = $1 AND kind IN ({kinds}) AND user_key = $2", [self.tenant, self.user_key]


class Page(NamedTuple):
    """Some items, and the position to go on from."""

    items: list[pb.Activity]
    position: int


def cursor_at(tenant: str, position: int) -> str:
    """A cursor carries a mark of its tenant, so that another tenant's is refused and not misread."""
    return f"{crc32(tenant.encode()):08x}-{position}"


def position_of(tenant: str, cursor: str) -> int:
    parts = re.fullmatch(r"[0-9a-f]{8}-([0-9]{1,18})", cursor)
    if parts is None or cursor != cursor_at(tenant, int(parts[1])):
        raise invalid("cursor", "it did not come from this tenant's activity")
    return int(parts[1])


def events_in(tx: Transaction) -> list[pb.Event]:
    """The events of a change that may be activity."""
    return [event for kind, event in tx.events if kind in TYPES]


async def write(connection: Connection, tenant: str, session_id: str, tx: Transaction) -> None:
    """Store the activity of a change to this session."""
    for event in events_in(tx):
        item = await _item_of_rating(connection, event) if event.HasField("run_rated") else _item_for(event, tx)
        if item is None:
            continue
        sql = "SELECT user_key, (SELECT session_key FROM session_keys WHERE session_id = $1) FROM sessions"
        [(user_key, session_key)] = await connection.execute(f"{sql} WHERE session_id = $1", item.session_id)
        item.activity_id = new_id("act")  # A restored store gives the same sequence to another event.
        item.user_key = user_key
        item.session_key = session_key or ""
        item.type = event.WhichOneof("kind") or ""
        item.event.CopyFrom(event)
        if item.event.call_waiting.question.url:
            item.event.call_waiting.question.ClearField("url")
        item.abridged = _drop_large_fields(getattr(item.event, item.type))
        await connection.execute(
            "INSERT INTO activity (session_id, sequence, tenant, user_key, kind, created_at, info) "
            "VALUES ($1, $2, $3, $4, $5, $6, $7)",
            *(session_id, event.sequence, tenant, user_key, item.type, tx.now, item.SerializeToString()),
        )


def _item_for(event: pb.Event, tx: Transaction) -> pb.Activity | None:
    """Whose activity an event is. None for a sub-agent's, which its parent repeats, and for a routine answer."""
    run = tx.changed_runs.get(event.run_id) or tx.state.find_run(event.run_id) or tx.state.last_run
    if run is not None and not run.traits.is_activity:
        return None
    if event.HasField("tool_returned"):
        return _item_of_call(event.tool_returned.call_id, tx.committed)
    if call_id := event.call_waiting.call_id or event.call_unknown.call_id:
        # Its result may have come first, and then there is nothing to act on.
        return _item_of_call(call_id, tx.state)
    assert run is not None
    return _item_of_run(run.info)


async def _item_of_rating(connection: Connection, event: pb.Event) -> pb.Activity:
    """Its run has ended, and so is no longer in the session's state."""
    [(info,)] = await connection.execute("SELECT info FROM runs WHERE run_id = $1", event.run_id)
    return _item_of_run(pb.RunInfo.FromString(info))


def _item_of_run(run: pb.RunInfo) -> pb.Activity:
    return pb.Activity(session_id=run.aside_of_session_id or run.session_id, run_id=run.run_id, metadata=run.metadata)


def _item_of_call(call_id: str, state: SessionState) -> pb.Activity | None:
    """None unless the call waits, or has an unknown outcome, in this state."""
    waits = (wait.request for wait in state.run.pending_waits()) if state.run else ()
    unknown = (call.info for call in state.unknown_calls.values())
    calls = (each for each in (*waits, *unknown) if isinstance(each, pb.PendingCall) and each.call_id == call_id)
    return next(
        (pb.Activity(session_id=each.session_id, run_id=each.run_id, metadata=each.metadata) for each in calls), None
    )


def _drop_large_fields(body: Message) -> bool:
    """Left out whole, since arguments that are cut short could be taken for the real ones."""
    texts = {field.name: value for field, value in body.ListFields() if isinstance(value, str)}
    large = [name for name, text in texts.items() if len(text.encode()) > MAX_FIELD_BYTES]
    for name in large:
        body.ClearField(name)
    return bool(large)


async def number_new(database: Database) -> None:
    """Give a position to every item that was committed before this call."""
    waiting = await database.query(
        "SELECT tenant, max(created_at) FROM activity WHERE position IS NULL GROUP BY tenant"
    )
    for tenant, until in waiting:
        while await database.transact(partial(_number_some, tenant, until)):
            pass


async def _number_some(tenant: str, until: float, connection: Connection) -> bool:
    """Returns whether there may be more. The lock on the tenant's row makes replicas take turns."""
    [(newest,)] = await connection.execute(
        "INSERT INTO activity_positions (tenant, expired_through, newest) VALUES ($1, 0, 0) "
        "ON CONFLICT (tenant) DO UPDATE SET newest = activity_positions.newest RETURNING newest",
        tenant,
    )
    rows = await connection.execute(
        "SELECT session_id, sequence FROM activity WHERE position IS NULL AND session_id IN "
        "(SELECT session_id FROM activity WHERE position IS NULL AND tenant = $1 AND created_at <= $2 "
        "ORDER BY created_at LIMIT $3) ORDER BY created_at",
        *(tenant, until, NUMBERED_AT_ONCE),
    )
    # Replicas' clocks differ, so time orders only the sessions, and each session's items follow their sequences.
    sequences: dict[str, deque[int]] = defaultdict(deque)
    for session_id, sequence in sorted(map(tuple, rows)):
        sequences[session_id].append(sequence)
    first = max(newest + 1, time.time_ns() // 1000)
    for position, (session_id, _) in enumerate(rows, first):
        sql = "UPDATE activity SET position = $3 WHERE session_id = $1 AND sequence = $2"
        await connection.execute(sql, session_id, sequences[session_id].popleft(), position)
    if rows:
        sql = "UPDATE activity_positions SET newest = $2 WHERE tenant = $1"
        await connection.execute(sql, tenant, first + len(rows) - 1)
    return len(rows) >= NUMBERED_AT_ONCE


async def span_of(database: Database, tenant: str) -> Span:
    rows = await database.query("SELECT expired_through, newest FROM activity_positions WHERE tenant = $1", tenant)
    return Span(*rows[0]) if rows else Span()


async def newest_positions(database: Database) -> dict[str, int]:
    """By tenant."""
    return {row[0]: row[1] for row in await database.query("SELECT tenant, newest FROM activity_positions")}


async def read(database: Database, selection: Selection, after: int, through: int) -> Page:
    """The first items between two positions, bounded by count and by bytes."""
    condition, values = selection.condition()
    between = f"position > ${len(values) + 1} AND position <= ${len(values) + 2}"
    sql = f"SELECT position, info FROM activity WHERE {condition} AND {between} ORDER BY position LIMIT {PAGE_ROWS}"
    rows = await database.query(sql, *values, after, through)
    # Checked after the read, which an expiry may have overtaken.
    if after < (await span_of(database, selection.tenant)).expired_through:
        raise CursorExpired
    items: list[pb.Activity] = []
    size = 0
    for position, stored in rows:
        items.append(pb.Activity.FromString(stored))
        items[-1].cursor = cursor_at(selection.tenant, position)
        size += len(stored)
        if size >= MAX_PAGE_BYTES or len(items) == PAGE_ROWS:
            return Page(items, position)
    return Page(items, through)


async def is_stored(database: Database, tenant: str, position: int) -> bool:
    """False once the item at this position has been erased, or has expired."""
    return bool(await database.query("SELECT 1 FROM activity WHERE tenant = $1 AND position = $2", tenant, position))


async def backlog(database: Database, selection: Selection, after: int) -> tuple[int, float | None]:
    """How many items come after a position, and when the oldest of them was written."""
    condition, values = selection.condition()
    sql = f"SELECT count(*), min(created_at) FROM activity WHERE {condition} AND position > ${len(values) + 1}"
    [(count, oldest)] = await database.query(sql, *values, after)
    return count, oldest


async def expire(connection: Connection, tenant: str, before: float, limit: int) -> int:
    """Remove the oldest items from before a time, and count them. A cursor that would miss one is then refused."""
    sql = "SELECT position, created_at FROM activity WHERE tenant = $1 AND position IS NOT NULL ORDER BY 1 LIMIT $2"
    old = list(takewhile(lambda row: row[1] < before, await connection.execute(sql, tenant, limit)))
    if old:
        through = old[-1][0]
        sql = "UPDATE activity_positions SET expired_through = $2 WHERE tenant = $1 AND expired_through < $2"
        await connection.execute(sql, tenant, through)
        await connection.execute("DELETE FROM activity WHERE tenant = $1 AND position <= $2", tenant, through)
    return len(old)
