"""Counts of all that is unfinished, for every tenant. No query reads a run that has ended."""

from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session import run_states
from turnwire_server.store.databases.base import Database
from turnwire_server.util.ids import time_of

_OPEN_STATES = sorted({*run_states.LIVE, run_states.SCHEDULED, pb.RUN_STATE_DEAD_LETTER})
_CALL_KINDS = {pb.CALL_STATE_WAITING: "result", pb.CALL_STATE_UNKNOWN: "unknown_outcome"}
# It steps from each tenant to the next in an index, where DISTINCT would read every run.
_TENANTS = """WITH RECURSIVE tenants (found) AS (
    SELECT min(tenant) FROM runs UNION ALL
    SELECT (SELECT min(tenant) FROM runs WHERE tenant > found) FROM tenants WHERE found IS NOT NULL)"""


class Waits(NamedTuple):
    """A tenant's waits of one kind."""

    waiting: int = 0
    oldest_time: float | None = None


class Stats(NamedTuple):
    """Every tenant that is known or has a run is in each, with zeros if it has nothing open."""

    runs: dict[tuple[str, pb.RunState.ValueType], int]
    """By tenant and state."""
    waits: dict[tuple[str, str], Waits]
    """By tenant and kind: `approval`, `result` or `unknown_outcome`."""
    kill_switches: dict[str, int]
    """By tenant."""


async def collect(database: Database, known_tenants: set[str]) -> Stats:
    states = ", ".join(map(str, _OPEN_STATES))
    rows = await database.query(
        f"{_TENANTS} SELECT found, state, count(state) FROM tenants "
        f"LEFT JOIN runs ON tenant = found AND state IN ({states}) WHERE found IS NOT NULL GROUP BY found, state"
    )
    tenants = known_tenants | {tenant for tenant, _, _ in rows}
    runs = {(tenant, state): 0 for tenant in tenants for state in _OPEN_STATES}
    runs |= {(tenant, state): count for tenant, state, count in rows if count}

    waits = {(tenant, kind): Waits() for tenant in tenants for kind in ("approval", *_CALL_KINDS.values())}
    sql = "SELECT tenant, count(*), min(approval_id) FROM approvals WHERE info IS NOT NULL GROUP BY tenant"
    for tenant, count, oldest_id in await database.query(sql):
        waits[tenant, "approval"] = Waits(count, time_of(oldest_id))
    for tenant, state, count, oldest in await database.query(
        "SELECT kinds.tenant, kinds.state, total, info FROM (SELECT tenant, state, count(*) AS total, "
        "min(call_id) AS oldest_id FROM calls GROUP BY tenant, state) AS kinds JOIN calls ON call_id = oldest_id"
    ):
        began = pb.PendingCall.FromString(oldest).create_time
        waits[tenant, _CALL_KINDS[state]] = Waits(count, began.ToMilliseconds() / 1000)
    engaged = await database.query("SELECT tenant, count(*) FROM switches GROUP BY tenant")
    return Stats(runs, waits, dict.fromkeys(tenants, 0) | {row[0]: row[1] for row in engaged})
