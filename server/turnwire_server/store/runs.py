"""The table of runs, which is derived from the log, and the leases that schedulers keep there."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session import call_messages, receipt, run_states
from turnwire_server.session.content import clip, text_of
from turnwire_server.session.state import LateResult, Run, SessionState
from turnwire_server.store.databases.base import Connection, Database, for_ids, placeholders
from turnwire_server.store.reports.run_lists import DESCRIBING, described, end_key, sort_key, sort_key_at
from turnwire_server.util.errors import conflict, not_found, over_limit

MAX_SETTLEMENT_BYTES = 1024
IS_LIVE = f"state IN ({', '.join(map(str, sorted(run_states.LIVE)))})"
"""An SQL condition on the table of runs."""
_HAS_BEGUN = f"state <> {run_states.SCHEDULED}"
LEASED = (pb.RUN_STATE_READY, pb.RUN_STATE_RUNNING)
"""The server that put a run in one of these states has it until its lease ends."""
BOUND_KEY = "turnwire.local"
"""In the metadata of a run that may use tools in the process of the embedded server that admitted it."""
_BOUND_DIGEST = b"bound"
"""Lists a bound run in the index of metadata. It is shorter than any real digest."""
_IS_BOUND = (
    "EXISTS (SELECT 1 FROM run_metadata WHERE run_metadata.tenant = runs.tenant AND pair_digest = $3 "
    "AND run_metadata.sort_key = runs.sort_key)"
)


class RunKey(NamedTuple):
    """Names a run, with what a scheduler needs to open its session."""

    tenant: str
    session_id: str
    run_id: str


class Standing(NamedTuple):
    """A live run, and when it next needs a worker."""

    key: RunKey
    parent_run_id: str
    state: pb.RunState.ValueType
    wake_at: float | None


def is_bound(run: Run) -> bool:
    """Whether only an embedded server with its tools may work on it. Any server may stop a run, or review one."""
    info = run.info
    needs_tools = run.abort is None and info.kind != pb.RUN_KIND_MEMORY_REVIEW and info.state in run_states.LIVE
    return needs_tools and BOUND_KEY in info.metadata


async def save(connection: Connection, tenant: str, run: Run, now: float, lease_seconds: float) -> None:
    """Writes a run's row, with the time at which it next needs a worker."""
    info = run.info
    await connection.execute(
        "INSERT INTO runs (run_id, tenant, session_id, parent_id, sort_key, name, state, stop_reason, wake_at, "
        "info, end_key, user_key) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, "
        "(SELECT user_key FROM sessions WHERE session_id = $3)) ON CONFLICT (run_id) DO UPDATE SET "
        "session_id = excluded.session_id, name = excluded.name, "
        "state = excluded.state, stop_reason = excluded.stop_reason, wake_at = excluded.wake_at, "
        "info = excluded.info, end_key = coalesce(runs.end_key, excluded.end_key)",
        *(run.id, tenant, info.session_id, info.parent_run_id, sort_key(info), info.name),
        *(info.state, info.receipt.stop_reason or None),
        *(now + lease_seconds if info.state in LEASED else run.due_at(), info.SerializeToString()),
        end_key(run.id, int(now * 1e6)) if info.HasField("receipt") else None,
    )
    if is_bound(run):
        sql = "INSERT INTO run_metadata (tenant, pair_digest, sort_key, session_id) VALUES ($1, $2, $3, $4)"
        await connection.execute(
            f"{sql} ON CONFLICT DO NOTHING", tenant, _BOUND_DIGEST, sort_key(info), info.session_id
        )
    elif BOUND_KEY in info.metadata:
        sql = "DELETE FROM run_metadata WHERE tenant = $1 AND pair_digest = $2 AND sort_key = $3"
        await connection.execute(sql, tenant, _BOUND_DIGEST, sort_key(info))


async def add_settlement(connection: Connection, late: LateResult) -> None:
    """Adds it to the receipts of the runs that have ended with the call unknown. A live run's fold does its own."""
    settlement = call_messages.settlement(late)
    if late.answer.has_no_plugin_hook and not any(hook.after for hook in late.call.hooks):
        settlement.text = clip(text_of(late.answer.returned.output.content, "\n"), MAX_SETTLEMENT_BYTES)
    sql = f"UPDATE runs SET info = info WHERE run_id IN ($1, $2) AND NOT {IS_LIVE} RETURNING info"
    for (stored,) in await connection.execute(sql, late.call.info.run_id, late.call.info.child_run_id):
        info = pb.RunInfo.FromString(stored)
        receipt.add_settlement(info.receipt, settlement)
        await connection.execute("UPDATE runs SET info = $2 WHERE run_id = $1", info.run_id, info.SerializeToString())


async def live_sessions(database: Database, before: float) -> list[tuple[str, str]]:
    """The tenant and id of each session with a run that was accepted before this time, and has begun and not ended."""
    sql = f"SELECT DISTINCT tenant, session_id FROM runs WHERE wake_at IS NOT NULL AND {_HAS_BEGUN} AND sort_key < $1"
    return [(row[0], row[1]) for row in await database.query(sql, sort_key_at(int(min(before, 1e10) * 1e6)))]


async def close_dead_letter(connection: Connection, tenant: str, run_id: str, retried_as: str = "") -> None:
    """Takes a dead letter off the list. Refuses if it is not on it."""
    sql = "UPDATE runs SET state = $3, retried_as = $5 WHERE run_id = $1 AND tenant = $2 AND state = $4 RETURNING 1"
    if not await connection.execute(sql, run_id, tenant, pb.RUN_STATE_ENDED, pb.RUN_STATE_DEAD_LETTER, retried_as):
        raise conflict("NOT_A_DEAD_LETTER", f"run {run_id} is not a dead letter, or was already retried or dismissed")


def retryable_id(state: SessionState) -> str:
    """The dead letter that a retry could continue, or "" if there is none or the session has moved on."""
    last = state.last_run
    is_stuck = state.awaits_model and not state.has_lost_key
    return last.id if last and is_stuck and last.info.state == pb.RUN_STATE_DEAD_LETTER else ""


async def mark_retryable(connection: Connection, before: SessionState, after: SessionState) -> None:
    if (old := retryable_id(before)) != (new := retryable_id(after)):
        sql = "UPDATE runs SET can_retry = CASE WHEN run_id = $2 THEN 1 ELSE 0 END WHERE run_id IN ($1, $2)"
        await connection.execute(sql, old, new)


async def get(database: Database, tenant: str, run_id: str) -> pb.RunInfo:
    sql = f"SELECT {', '.join(DESCRIBING)}, info FROM runs WHERE run_id = $1 AND tenant = $2"
    if not (rows := await database.query(sql, run_id, tenant)):
        raise not_found("run", run_id, "run_id")
    return described(*rows[0])


async def ids_in(database: Database, session_id: str) -> set[str]:
    return {run_id for (run_id,) in await database.query("SELECT run_id FROM runs WHERE session_id = $1", session_id)}


async def names_in(database: Database, session_id: str) -> set[str]:
    """The agents, workflows and invoked tools that have run in a session. An inline agent's name is empty."""
    rows = await database.query("SELECT info FROM runs WHERE session_id = $1", session_id)
    infos = [pb.RunInfo.FromString(info) for (info,) in rows]
    handed_to = {each.to_agent for info in infos for each in info.hand_offs}
    return handed_to | {info.name for info in infos if info.kind != pb.RUN_KIND_COMPACT}


async def count_ready(database: Database, tenant: str) -> int:
    """How many of the tenant's runs wait for a worker."""
    sql = "SELECT count(*) FROM runs WHERE tenant = $1 AND state = $2"
    [(count,)] = await database.query(sql, tenant, pb.RUN_STATE_READY)
    return int(count)


async def check_live_of_user(connection: Connection, tenant: str, session_id: str, principal: str, limit: int) -> None:
    """Refuses an append that has taken an end user past their limit. Asides count, and what a run starts does not."""
    [(user_key,)] = await connection.execute("SELECT user_key FROM sessions WHERE session_id = $1", session_id)
    await connection.lock([f"runs\0{tenant}\0{user_key}".encode()])
    sql = f"SELECT info FROM runs WHERE tenant = $1 AND user_key = $2 AND {IS_LIVE}"
    live = [pb.RunInfo.FromString(info) for (info,) in await connection.execute(sql, tenant, user_key)]
    if sum(run.principal == principal and run.source != pb.RUN_SOURCE_DELEGATION for run in live) > limit:
        raise over_limit(f"this user already has their limit of {limit} runs that have not ended; stop one, or wait")


async def soonest(database: Database, before: float, limit: int = 1000) -> list[tuple[RunKey, float]]:
    """Runs that have begun, are not bound, and will need a worker before this time, and when."""
    return await _due(database, f"{_HAS_BEGUN} AND NOT {_IS_BOUND}", before, limit, _BOUND_DIGEST)


async def live_in(database: Database, session_ids: Collection[str]) -> list[Standing]:
    sql = (
        f"SELECT tenant, session_id, run_id, parent_id, state, wake_at FROM runs WHERE session_id IN (?) AND {IS_LIVE}"
    )
    return [Standing(RunKey(*row[:3]), *row[3:]) for row in await for_ids(database.query, sql, session_ids)]


async def soonest_later_starts(
    database: Database, before: float, but_for_tenants: Sequence[str], limit: int
) -> list[tuple[RunKey, float]]:
    others = f" AND tenant NOT IN ({placeholders(len(but_for_tenants), after=2)})" if but_for_tenants else ""
    return await _due(database, f"state = {run_states.SCHEDULED}{others}", before, limit, *but_for_tenants)


async def _due(database: Database, which: str, *values: object) -> list[tuple[RunKey, float]]:
    sql = f"SELECT tenant, session_id, run_id, wake_at FROM runs WHERE wake_at < $1 AND {which}"
    rows = await database.query(f"{sql} ORDER BY wake_at LIMIT $2", *values)
    return [(RunKey(*key), due_at) for *key, due_at in rows]


async def leased_among(database: Database, run_ids: Collection[str]) -> set[str]:
    sql = "SELECT run_id FROM runs WHERE state IN ($1, $2) AND run_id IN (?)"
    return {run_id for (run_id,) in await for_ids(database.query, sql, run_ids, *LEASED)}


async def lease(database: Database, keys: Sequence[RunKey], now: float, lease_end: float) -> list[RunKey]:
    """Take those of the runs that are still due. Of two servers that try, one gets each."""
    sql = "UPDATE runs SET wake_at = $3 WHERE run_id = $1 AND wake_at <= $2 RETURNING 1"

    async def take(connection: Connection) -> list[RunKey]:
        return [key for key in sorted(keys) if await connection.execute(sql, key.run_id, now, lease_end)]

    return await database.transact(take)


async def renew(database: Database, keys: Collection[RunKey], lease_end: float) -> None:
    """Extends the leases of the runs that this server has."""
    ids = [key.run_id for key in keys]
    sql = "UPDATE runs SET wake_at = $1 WHERE state IN ($2, $3) AND run_id IN (?)"
    await database.transact(lambda connection: for_ids(connection.execute, sql, ids, lease_end, *LEASED))


async def release(database: Database, keys: Collection[RunKey], now: float) -> None:
    """End the leases on runs that no worker has begun, so that another server takes them at once."""
    ids = [key.run_id for key in keys]
    sql = "UPDATE runs SET wake_at = $1 WHERE state = $2 AND run_id IN (?)"
    await database.transact(lambda connection: for_ids(connection.execute, sql, ids, now, pb.RUN_STATE_READY))


async def crashes_in_isolation(database: Database, run_id: str) -> int:
    """How many of the run's attempts in isolation, in a row, were begun and never ended."""
    return sum(
        count for (count,) in await database.query("SELECT crashes_in_isolation FROM runs WHERE run_id = $1", run_id)
    )


async def begin_isolation(database: Database, run_id: str) -> None:
    sql = "UPDATE runs SET crashes_in_isolation = crashes_in_isolation + 1 WHERE run_id = $1"
    await database.execute(sql, run_id)


async def clear_isolations(database: Database, run_id: str) -> None:
    sql = "UPDATE runs SET crashes_in_isolation = 0 WHERE run_id = $1"
    await database.execute(sql, run_id)


async def set_owning_stream(database: Database, run_id: str, stream_id: str) -> None:
    """Note the one stream whose loss aborts the run."""
    sql = "UPDATE runs SET owning_stream_id = $2 WHERE run_id = $1"
    await database.execute(sql, run_id, stream_id)


async def is_owning_stream(database: Database, run_id: str, stream_id: str) -> bool:
    sql = "SELECT 1 FROM runs WHERE run_id = $1 AND owning_stream_id = $2"
    return bool(await database.query(sql, run_id, stream_id))
