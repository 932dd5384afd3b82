"""Daily totals of what model calls used. They outlive their sessions, and each call is in them once.

`usage_totals` has every call. `usage_by_user` has those of sessions with a user key again, so a user is forgotten by
deleting rows, and the spending that has no user is the difference between the two tables.
"""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from decimal import MAX_PREC, Context, Decimal
from math import ceil
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import Records
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.databases.base import Connection, Database, Row, placeholders
from turnwire_server.store.paging import bad_page_token, number_in, page_size
from turnwire_server.store.reports import ratings
from turnwire_server.store.reports.failing_models import KEEP_LATEST, Latest
from turnwire_server.util.clock import utc_day
from turnwire_server.util.errors import invalid

STRIPES = 16
"""A total is split over this many rows, so that on PostgreSQL a tenant's runs do not all wait for one row's lock."""
_EPOCH = date(1970, 1, 1)
_EXACT = Context(prec=MAX_PREC)
_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
_USAGE = (*_TOKENS, "unreported_calls", "web_searches")
# SQLite can add only integers exactly, so a cost is three of them: units of 10^-6, 10^-15 and 10^-24 dollars.
_COST = ("usd_e6", "usd_e15", "usd_e24")
_COUNTS = ("model_calls", "unpriced_calls", *_USAGE, *_COST, "unreported_usd_e9")
_SUMS = ", ".join(f"sum({column})" for column in _COUNTS)
_COST_ORDER = "sum(usd_e6) + sum(usd_e15) / 1e9 + sum(usd_e24) / 1e18 DESC"
_AGENT_VERSION = "CASE WHEN agent_version = 0 THEN agent ELSE agent || '@' || agent_version END"
_KEY_COLUMNS = {
    pb.USAGE_GROUPING_UNSPECIFIED: "day",
    pb.USAGE_GROUPING_DAY: "day",
    pb.USAGE_GROUPING_MODEL: "model",
    pb.USAGE_GROUPING_AGENT: "agent",
    pb.USAGE_GROUPING_USER: "user_key",
    pb.USAGE_GROUPING_AGENT_VERSION: _AGENT_VERSION,
}


def _upsert(table: str, last_key: str, others: Sequence[str] = (), updates: Sequence[str] = ()) -> str:
    """`updates` say what becomes of the `others`, which are columns that are not added up."""
    keys = ("tenant", "day", last_key, "model", "agent", "agent_version")
    columns = (*keys, *_COUNTS, *others)
    additions = (f"{column} = {table}.{column} + excluded.{column}" for column in _COUNTS)
    return (
        f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({placeholders(len(columns))}) "
        f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {', '.join((*additions, *updates))}"
    )


_ADD_TO_TOTALS = _upsert("usage_totals", "stripe", Latest._fields, KEEP_LATEST)
_ADD_TO_USER = _upsert("usage_by_user", "user_key")


class _Key(NamedTuple):
    """What one total is kept for. `day` counts from 1970, in UTC."""

    tenant: str
    day: int
    user_key: str
    model: str
    agent: str
    agent_version: int


class _Tally:
    """Adds up the model calls in stretches of sessions' logs, until it is saved."""

    def __init__(self, live: Run | None = None) -> None:
        """`live` is the run that was under way before the first event. A hand-off ends its attempt's appends."""
        self._agent = ratings.agents_of(live.info)[-1] if live else ("", 0)
        self._model = live.open_model_call.model if live and live.open_model_call else ""
        self._counts: dict[_Key, list[int]] = defaultdict(lambda: [0] * len(_COUNTS))
        self._latest: dict[_Key, Latest] = defaultdict(Latest)

    def add(self, tenant: str, user_key: str, events: Iterable[tuple[str | None, pb.Event]]) -> None:
        """Each event comes after its kind."""
        for kind, event in events:
            match kind:
                case "run_started":
                    self._agent = ratings.agents_of(event.run_started)[-1]
                case "model_call_started":
                    self._model = event.model_call_started.model
                case "model_call_ended":
                    key = _Key(tenant, utc_day(event.time.seconds), user_key, self._model, *self._agent)
                    self._latest[key] = self._latest[key].after(event)
                    counts = self._counts[key]
                    for at, count in enumerate(_counts_of(event.model_call_ended)):
                        counts[at] += count

    async def save(self, connection: Connection, session_id: str = "") -> None:
        stripe = zlib.crc32(session_id.encode()) % STRIPES
        for key, counts in self._counts.items():
            await connection.execute(
                _ADD_TO_TOTALS, key.tenant, key.day, stripe, *key[3:], *counts, *self._latest.pop(key)
            )
            if key.user_key:
                await connection.execute(_ADD_TO_USER, *key, *counts)
        self._counts.clear()


async def add(connection: Connection, tenant: str, session_id: str, tx: Transaction) -> None:
    """Counts the model calls that an append ends."""
    if (run := tx.committed.run) and any(kind == "model_call_ended" for kind, _ in tx.events):
        tally = _Tally(run)
        tally.add(tenant, run.plan.user_key, tx.events)
        await tally.save(connection, session_id)


def _counts_of(call: pb.ModelCallEnded) -> list[int]:
    """In the order of `_COUNTS`."""
    reported = call.HasField("usage")
    usage = call.usage if reported else pb.Usage(unreported_calls=1)
    larger, e24 = divmod(round(Decimal(call.cost_usd or 0).scaleb(24, _EXACT)), 10**9)
    unpriced = int(reported and not call.HasField("cost_usd"))
    estimated = ceil(Decimal(cost).scaleb(9)) if (cost := call.unreported.cost_usd) else 0
    return [1, unpriced, *(getattr(usage, name) for name in _USAGE), *divmod(larger, 10**9), e24, estimated]


async def spent_today(database: Database, tenant: str, user_key: str, now: float) -> Decimal:
    """In dollars, estimates included: the user's spending in the UTC day of `now`, or with no key the tenant's."""
    rows = "usage_by_user WHERE user_key = $3 AND" if user_key else "usage_totals WHERE"
    sql = f"SELECT {_SUMS} FROM {rows} tenant = $1 AND day = $2"
    [sums] = await database.query(sql, tenant, utc_day(now), *filter(None, [user_key]))
    row = pb.UsageRow() if sums[0] is None else _row("", sums)
    return Decimal(row.cost_usd or 0) + Decimal(row.unreported_cost_usd or 0)


async def forget_user(connection: Connection, tenant: str, user_key: str) -> None:
    """What the user spent stays in the totals, as spending with no user."""
    await connection.execute("DELETE FROM usage_by_user WHERE tenant = $1 AND user_key = $2", tenant, user_key)


async def days_of_user(database: Database, tenant: str, user_key: str) -> list[pb.UsageRow]:
    sql = f"SELECT day, {_SUMS} FROM usage_by_user WHERE tenant = $1 AND user_key = $2 GROUP BY day ORDER BY day"
    rows = await database.query(sql, tenant, user_key)
    return [_row((_EPOCH + timedelta(day)).isoformat(), sums) for day, *sums in rows]


async def add_from_format_1(connection: Connection) -> None:
    """Counts the model calls in a store that was written before these tables existed."""
    sql = (
        "SELECT session_id, session_log.sequence, tenant, user_key, records FROM session_log JOIN sessions "
        "USING (session_id) WHERE (session_id, session_log.sequence) > ($1, $2) ORDER BY 1, 2 LIMIT 500"
    )
    tally = _Tally()
    after: Row = ("", 0)
    while rows := await connection.execute(sql, after[0], after[1]):
        after = rows[-1]
        for _, _, tenant, user_key, records in rows:
            events = [record.event for record in Records.FromString(records).records]
            tally.add(tenant, user_key, [(event.WhichOneof("kind"), event) for event in events])
        await tally.save(connection)


async def report(database: Database, tenant: str, request: pb.GetUsageRequest) -> pb.GetUsageResponse:
    """A page of rows, the newest day or the greatest cost first, and the total of all pages."""
    if (column := _KEY_COLUMNS.get(request.group_by)) is None:
        raise invalid("group_by", f"{request.group_by} is not a known value")
    size = page_size(request.page_size)
    offset = number_in(request.page_token or "0", bad_page_token())
    first = _day(request.first_day, "first_day", date.min)
    last = _day(request.last_day, "last_day", date.max)
    if first > last:
        raise invalid("last_day", "it is before first_day")
    where = "tenant = $1 AND day BETWEEN $2 AND $3" + (" AND user_key = $4" if request.user_key else "")
    values = (tenant, first, last, *filter(None, [request.user_key]))
    table = "usage_by_user" if request.user_key else "usage_totals"
    if shows_ratings := column in ("agent", _AGENT_VERSION):
        table = _with_rated_agents(table, where)
    [total] = await database.query(f"SELECT {_SUMS} FROM {table} WHERE {where}", *values)
    if total[0] is None:
        return pb.GetUsageResponse()

    grouped = "usage_by_user" if column == "user_key" else table
    order = "day DESC" if column == "day" else f"{_COST_ORDER}, {column}"
    in_order = f"GROUP BY {column} ORDER BY {order}"
    # The page's keys are chosen by their cost alone, since sorting every user's other counts would take longest.
    keys = f"SELECT {column} FROM {grouped} WHERE {where} {in_order} LIMIT {size + 1} OFFSET {offset}"
    sql = f"SELECT {column}, {_SUMS} FROM {grouped} WHERE {where} AND {column} IN ({keys}) {in_order}"
    response = pb.GetUsageResponse(total=_row("", total))
    if grouped == table or offset:
        rows = await database.query(sql, *values)
    else:
        # Both read every user's rows, so they run side by side.
        rows, unowned = await asyncio.gather(database.query(sql, *values), _with_no_user(database, where, values))
        if unowned[0]:
            response.rows.append(_row("", unowned))
    for key, *counts in rows[:size]:
        name = (_EPOCH + timedelta(key)).isoformat() if column == "day" else key
        response.rows.append(_row(name, counts))
    response.next_page_token = str(offset + size) if len(rows) > size else ""
    if shows_ratings:
        await ratings.fill_in(database, response.rows, column, where, values)
        await ratings.fill_in(database, [response.total], "''", where, values)
    return response


def _with_rated_agents(table: str, where: str) -> str:
    """Adds rows of zeros, since an agent may have a rating and no model call in the same days."""
    keys = "tenant, day, agent, agent_version" + (", user_key" if table == "usage_by_user" else "")
    zeros = f"SELECT DISTINCT {keys}{', 0' * len(_COUNTS)} FROM run_scores WHERE {where}"
    return f"(SELECT {keys}, {', '.join(_COUNTS)} FROM {table} UNION ALL {zeros}) AS used"


async def _with_no_user(database: Database, where: str, values: Sequence[object]) -> Row:
    """One statement reads both tables, so that a call which ends meanwhile is in both or in neither."""
    negated = ", ".join(f"-sum({column})" for column in _COUNTS)
    [difference] = await database.query(
        f"WITH both_tables ({', '.join(_COUNTS)}) AS (SELECT {_SUMS} FROM usage_totals WHERE {where} "
        f"UNION ALL SELECT {negated} FROM usage_by_user WHERE {where}) SELECT {_SUMS} FROM both_tables",
        *values,
    )
    return difference


def _row(key: str, sums: Row) -> pb.UsageRow:
    counts = dict(zip(_COUNTS, map(int, sums), strict=True))
    units = counts["usd_e6"] * 10**18 + counts["usd_e15"] * 10**9 + counts["usd_e24"]
    row = pb.UsageRow(key=key, model_calls=counts["model_calls"], unpriced_calls=counts["unpriced_calls"])
    row.cost_usd = f"{Decimal(units).scaleb(-24, _EXACT).normalize(_EXACT):f}"
    if estimated := counts["unreported_usd_e9"]:
        row.unreported_cost_usd = f"{Decimal(estimated).scaleb(-9).normalize():f}"
    for name in _USAGE:
        setattr(row.usage, name, counts[name])
    return row


def _day(text: str, field: str, default: date) -> int:
    try:
        return ((date.fromisoformat(text) if text else default) - _EPOCH).days
    except ValueError:
        raise invalid(field, "write a day as YYYY-MM-DD") from None
