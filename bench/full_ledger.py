"""Fills a ledger with made-up effects, and reads the plans of its queries."""

import re
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from turnwire import v1 as pb
from turnwire_server.session.bound_tools import HOST, tool_id
from turnwire_server.session.effects import DONE, UNKNOWN, Claim, Findings, Key, Lookup, Update
from turnwire_server.session.record_pb2 import BoundTool, OnceKey
from turnwire_server.store.databases.base import Connection, Database, Row
from turnwire_server.store.ledger import reading, writing
from turnwire_server.store.ledger.marks import Scope

TOOL = BoundTool(source=HOST, definition=pb.ToolDefinition(name="lookup"))
RANDOM_MARK = {"sqlite": "randomblob(16)", "postgresql": "uuid_send(gen_random_uuid())"}
SCAN = re.compile(r"(?:SCAN|Seq Scan on) (?:effects|effect_marks)\b")


async def fill(database: Database, count: int, conversation_id: str = "") -> None:
    """Effects of the benchmark's own tenant and tool, ten to a conversation unless they are all in this one.

    Each has a mark for its conversation, one for its user and one for a key. One in a hundred is unknown.
    """
    # As real ids do, these sort by age.
    number = "CAST(1000000000 + i AS TEXT)"
    conversation = f"'{conversation_id}'" if conversation_id else "'ses_00' || CAST(1000000000 + i / 10 AS TEXT)"
    names = f"{conversation}, 'call_00' || {number}, '00' || {number}"
    state = DONE if conversation_id else f"CASE WHEN i % 100 = 0 THEN {UNKNOWN} ELSE {DONE} END"
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
    mark = RANDOM_MARK[database.dialect]

    async def insert(connection: Connection) -> None:
        if database.dialect == "sqlite":
            await connection.execute("PRAGMA cache_size = -500000")
        await connection.execute(
            f"{numbers} INSERT INTO effects (conversation_id, call_id, sort_key, session_id, tenant, run_id, user_key, "
            "tool_id, tool_name, key_paths, created_at, state, holds_tool, is_repeat, arguments_at) "
            f"SELECT {names}, {conversation}, 'default', 'run_00' || {number}, 'user-' || (i % 5000), "
            f"'{tool_id(TOOL)}', 'lookup', 'key', i, {state}, CASE {state} WHEN {DONE} THEN 0 ELSE 1 END, 0, 0 FROM n"
        )
        for exact_key in ("NULL", "NULL", mark):
            await connection.execute(
                f"{numbers} INSERT INTO effect_marks (conversation_id, call_id, sort_key, digest, exact_key) "
                f"SELECT {names}, {mark}, {exact_key} FROM n"
            )
        if database.dialect == "postgresql":
            await connection.execute("ANALYZE effects, effect_marks")  # As autovacuum soon would.

    await database.transact(insert, bulky=True, patient=True)


class Explaining:
    """A `Connection` that notes the plan of each statement on the ledger's tables."""

    def __init__(self, connection: Connection, dialect: str) -> None:
        self.plans: dict[str, str] = {}
        self._connection = connection
        self._explain = "EXPLAIN QUERY PLAN" if dialect == "sqlite" else "EXPLAIN"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    async def execute(self, sql: str, *values: object) -> Sequence[Row]:
        if re.search(r"\beffect(s|_marks)\b", sql) and not sql.startswith("INSERT"):
            plan = await self._connection.execute(f"{self._explain} {sql}", *values)
            self.plans[sql] = "\n".join(row[-1] for row in plan)
        return await self._connection.execute(sql, *values)


async def plans(database: Database, session_id: str) -> dict[str, str]:
    """By statement: those of a write that matches in every way, of each list, and of this session's erasure."""
    keys = [OnceKey(paths=["key"], values=["7"])]
    lookup = Lookup("b", TOOL, [b"7"], [Key(keys[0], "", 60)], True, ["a"], (), Findings())
    claim = Claim("a", tool_id(TOOL), "lookup", 1e9, "run", [b"7"], keys)
    entries = [claim, Update("a", DONE), lookup, lookup._replace(is_risky=False)]
    filters: list[dict[str, Any]] = [{}, {"key": ["7"]}, {"session_id": session_id}]

    async def explain(connection: Connection) -> dict[str, str]:
        explaining = Explaining(connection, database.dialect)
        with suppress(writing.Misinformed):
            await writing.apply(Scope(explaining, "default", session_id, session_id, "ann"), entries, 1e9)
        reader: Any = SimpleNamespace(query=explaining.execute)
        for request in (each | more for each in filters for more in ({}, {"tool_name": "x"}, {"page_token": "x"})):
            await reading.list_effects(reader, "default", pb.ListEffectsRequest(**request))
        await reading.settled(reader, session_id, ["a"])
        await reading.out_of_view(reader, session_id, (), 1)
        await connection.execute("UPDATE sessions SET info = NULL WHERE session_id = $1", session_id)
        await writing.forget(explaining, [session_id])
        return explaining.plans

    return await database.transact(explain, bulky=True)
