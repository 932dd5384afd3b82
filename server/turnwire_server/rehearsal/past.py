"""The store as it stood before a run: what a rehearsal reads of the real one, over a scratch one for its writes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import partial

from turnwire_server.context.recap import MAX_RELAYED
from turnwire_server.policy.gates import GatedCall
from turnwire_server.policy.rules import ToolRule, as_meant_for
from turnwire_server.rehearsal.recording import Recording, folded, unless_deleted
from turnwire_server.session.bound_tools import tool_id
from turnwire_server.session.content import seconds_of
from turnwire_server.session.effects import UNKNOWN, Lookup
from turnwire_server.session.record_pb2 import Record, Records
from turnwire_server.session.transaction import Debit, LimitCheck, Transaction
from turnwire_server.store import sessions
from turnwire_server.store.daily_totals import DailyTotals
from turnwire_server.store.databases.base import Connection, Database, Row, for_ids, placeholders
from turnwire_server.store.ledger.marks import Scope
from turnwire_server.store.ledger.reading import record_at
from turnwire_server.store.log import PAGE_BYTES, Log, SessionRef
from turnwire_server.store.passages import Conversations
from turnwire_server.store.reports.run_lists import sort_key_at
from turnwire_server.util.clock import utc_day


def _moment(seconds: float, id_: str) -> str:
    """A place in the ledger's order. Ids sort by time too, and settle a tie."""
    return sort_key_at(int(seconds * 1e6)) + id_.partition("_")[2]


Spent = Mapping[tuple[int, str, str, str], Sequence[tuple[str, Decimal]]]
"""By day, tool, its own name and argument: the moment and the amount of each debit."""


async def spending_since(
    reader: Conversations, database: Database, tenant: str, rules: Sequence[ToolRule], first_day: int
) -> Spent:
    """By today's rules. The store keeps only each day's total, so this reads the logs."""
    spent = defaultdict(list)

    async def read(session_id: str) -> None:
        async for state, record in folded(reader, session_id):
            call = state.run and state.run.calls.get(record.event.tool_dispatched.call_id)
            if state.run and call and call.dispatches == 1 and not call.sent_as:
                tool, time = state.run.tools[call.tool_name], seconds_of(record.event)
                gated = GatedCall(call.started, tool, state.run.plan, as_meant_for(tool, rules), ())
                amounts = {each.argument: each.amount for each in gated.limit_check(spend=True).debits}
                for argument, amount in amounts.items() if utc_day(time) >= first_day else ():
                    total = (utc_day(time), call.tool_name, tool.origin_name, argument)
                    spent[total].append((_moment(time, call.id), amount))

    if any(rule.limit and rule.limit.per_day is not None for rule in rules):
        async for session in sessions.written_since(database, tenant, first_day * 86400):
            with unless_deleted():
                await read(session.session_id)
    return spent


class PastLog(Log):
    """A scratch log that goes on from where a stored session stood before one of its runs."""

    def __init__(self, scratch: Database, real: Log, key: SessionRef, recording: Recording) -> None:
        super().__init__(scratch, real.lease_seconds)
        self._real = real
        self._key = key
        self._recording = recording
        self._cut = recording.before.sequence
        self._moment = _moment(recording.as_started.started_at, recording.as_started.id)
        self._conversation_id = ""
        self._stored_ids: set[str] = set()

    async def fill(self, spent: Spent) -> None:
        """Copies what every run may read: its conversation's sessions and effects, and the day's totals."""
        real, (tenant, session_id) = self._real.database, self._key
        self._conversation_id = await sessions.conversation_id(real, self._key)
        rows = await real.query(
            "SELECT * FROM sessions WHERE conversation_id = $1 AND info IS NOT NULL", self._conversation_id
        )
        self._stored_ids = {row[0] for row in rows}
        await self._insert("sessions", rows)
        await self.database.execute("UPDATE sessions SET sequence = $2 WHERE session_id = $1", session_id, self._cut)
        # Rules find an aside by its run.
        children = "SELECT session_id FROM sessions WHERE tenant = $1 AND parent_id = $2"
        await self._insert("runs", await real.query(f"SELECT * FROM runs WHERE session_id IN ({children})", *self._key))
        await self.database.execute("UPDATE runs SET wake_at = NULL")
        await self._insert("key_secrets", await real.query("SELECT * FROM key_secrets WHERE tenant = $1", tenant))
        await self._copy_effects("conversation_id = $4", self._conversation_id)
        still_unknown = f"UPDATE effects SET state = {UNKNOWN}, holds_tool = 1, settled_by = '' WHERE call_id IN (?)"
        unknown_ids = [each.call.call_id for each in self._recording.before.unknown_calls.values()]
        await for_ids(self.database.execute, still_unknown, unknown_ids)
        await self.database.transact(partial(self._debit, spent))

    async def read(
        self, key: SessionRef, after: int, page_bytes: int = PAGE_BYTES, plans: bool = True, *, whole: bool = True
    ) -> list[Record]:
        if key == self._key and after < self._cut:
            page = await self._real.read(key, after, page_bytes, whole=whole)
            return [each for each in page if each.event.sequence <= self._cut]
        if key != self._key and key.session_id in self._stored_ids:
            return await self._real.read(key, after, page_bytes, whole=whole)
        return await super().read(key, after, page_bytes, plans, whole=whole)

    async def append(self, key: SessionRef, after: int, tx: Transaction) -> int:
        """Other conversations' effects are too many to copy, so those that a write could repeat are fetched for it."""
        for lookup in (entry for entry in tx.ledger if isinstance(entry, Lookup)):
            for mark in await self._marks_of(lookup):
                marked = "SELECT conversation_id, call_id FROM effect_marks WHERE digest = $4"
                await self._copy_effects(f"(conversation_id, call_id) IN ({marked})", mark)
        return await super().append(key, after, tx)

    async def _marks_of(self, lookup: Lookup) -> list[bytes]:
        async def make(connection: Connection) -> list[bytes]:
            scope = Scope(connection, *self._key, self._conversation_id, self._recording.as_started.plan.user_key)
            in_conversation, of_user = scope.marks(tool_id(lookup.tool), lookup.digests)
            key_marks = await scope.key_marks([key.once for key in lookup.keys])
            return [
                *in_conversation,
                *of_user,
                *(mark.of_values for each in key_marks for mark in (each.whole, *each.of_other_paths)),
            ]

        return await self.database.transact(make)

    async def _copy_effects(self, condition: str, value: object) -> None:
        """With their marks, and with the arguments and results of as many as a gate or a recap can quote."""
        query = self._real.database.query
        earlier = f"{condition} AND CASE WHEN session_id = $1 THEN arguments_at <= $2 ELSE sort_key < $3 END"
        values = (self._key.session_id, self._cut, self._moment, value)
        if not (rows := await query(f"SELECT * FROM effects WHERE {earlier}", *values)):
            return
        await self._insert("effects", rows)
        effects = f"SELECT conversation_id, call_id FROM effects WHERE {earlier}"
        marks = await query(f"SELECT * FROM effect_marks WHERE (conversation_id, call_id) IN ({effects})", *values)
        await self._insert("effect_marks", marks)
        columns = "session_id, arguments_at, result_session_id, result_at"
        sql = f"SELECT {columns} FROM effects WHERE {earlier} ORDER BY sort_key DESC LIMIT {MAX_RELAYED}"
        for row in await query(sql, *values):
            for session_id, sequence in (row[:2], row[2:]):
                sql = "SELECT 1 FROM session_log WHERE session_id = $1 AND sequence = $2"
                is_later = session_id == self._key.session_id and sequence > self._cut
                if sequence and not is_later and not await self.database.query(sql, session_id, sequence):
                    stored = Records(records=[await record_at(query, session_id, sequence)]).SerializeToString()
                    await self._insert("session_log", [(session_id, sequence, stored)])

    async def _debit(self, spent: Spent, connection: Connection) -> None:
        today = utc_day(self._recording.as_started.started_at)
        totals = DailyTotals(connection, self._key.tenant, today)
        for (day, tool_name, origin_name, argument), debits in spent.items():
            if day == today:
                total = sum((amount for moment, amount in debits if moment < self._moment), Decimal())
                await totals.add(LimitCheck("", tool_name, (Debit(argument, total, "", total),), True, origin_name))

    async def _insert(self, table: str, rows: Sequence[Row]) -> None:
        if rows:
            sql = f"INSERT INTO {table} VALUES ({placeholders(len(rows[0]))}) ON CONFLICT DO NOTHING"
            await self.database.transact(lambda connection: connection.execute_many(sql, [tuple(row) for row in rows]))
