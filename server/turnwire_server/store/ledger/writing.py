"""Writes an append's entries to the ledger, and refuses the append if its gates did not know of earlier effects."""

from collections.abc import Collection, Sequence

from turnwire_server.session.effects import DONE, FAILED, UNKNOWN, Claim, Entry, Findings, Lookup, ResultShown, Update
from turnwire_server.store.databases.base import Connection, for_ids
from turnwire_server.store.ledger import lookups
from turnwire_server.store.ledger.marks import Scope, paths_of
from turnwire_server.store.reports.run_lists import sort_key_at
from turnwire_server.util.ids import new_id

_THE_EFFECT = "WHERE conversation_id = $1 AND call_id = $2"


class Misinformed(Exception):
    """The gates of an append assumed what the ledger does not bear out. `findings` has the truth, by call id."""

    def __init__(self, findings: dict[str, Findings]) -> None:
        self.findings = findings


async def apply(scope: Scope, entries: Sequence[Entry], now: float) -> None:
    """It raises `Misinformed` with all the wrong lookups, so that the change is seldom made again more than once."""
    corrections: dict[str, Findings] = {}
    if scope.connection.has_rivals:
        await lookups.lock(scope, [entry for entry in entries if isinstance(entry, Lookup)])
    for entry in entries:
        match entry:
            case Lookup():
                if (findings := await lookups.correction(scope, entry, now)) is not None:
                    corrections[entry.call_id] = findings
            case Claim() if entry.call_id not in corrections:
                await _claim(scope, entry)
            case Update():
                await _update(scope, entry)
            case ResultShown(call_id, result_at):
                sql = f"UPDATE effects SET result_session_id = $3, result_at = $4 {_THE_EFFECT}"
                await scope.connection.execute(sql, scope.conversation_id, call_id, scope.session_id, result_at)
    if corrections:
        raise Misinformed(corrections)


async def _claim(scope: Scope, claim: Claim) -> None:
    # The effects of one append share a time, and the new id keeps them in order.
    effect = (scope.conversation_id, claim.call_id, sort_key_at(int(claim.time * 1e6)) + new_id("")[1:])
    in_conversation, of_user = scope.marks(claim.tool_id, claim.digests)
    await scope.connection.execute(
        "INSERT INTO effects (conversation_id, call_id, sort_key, tenant, session_id, user_key, run_id, tool_id, "
        "tool_name, key_paths, created_at, state, holds_tool, is_repeat, arguments_at, ran_as) "
        "VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16) ON CONFLICT DO NOTHING",
        *(*effect, scope.tenant, scope.session_id, scope.user_key, claim.run_id, claim.tool_id, claim.tool_name),
        *(paths_of(claim.keys), claim.time, claim.state, int(claim.holds_tool), int(claim.is_repeat)),
        *(claim.arguments_at, in_conversation[0] if in_conversation else None),
    )
    rows: list[Sequence[object]] = [(*effect, mark, None) for mark in in_conversation + of_user]
    if claim.keys:
        rows += [
            (*effect, *mark) for mark in {mark for marks in await scope.key_marks(claim.keys) for mark in marks.stored}
        ]
    sql = "INSERT INTO effect_marks (conversation_id, call_id, sort_key, digest, exact_key) VALUES ($1, $2, $3, $4, $5)"
    await scope.connection.execute_many(sql, rows)


async def _update(scope: Scope, update: Update) -> None:
    execute = scope.connection.execute
    effect = (scope.conversation_id, update.call_id)
    if update.settled_by:
        # The row stays even after a failure, since the tool's host may yet say otherwise.
        sql = (
            f"UPDATE effects SET state = $3, holds_tool = $4, settled_by = $5, result_at = 0 {_THE_EFFECT} "
            f"AND (state = {UNKNOWN} OR settled_by <> '' AND state <> $3)"
        )
        await execute(sql, *effect, update.state, int(update.holds_tool), update.settled_by)
    elif update.state == FAILED:
        await execute(f"DELETE FROM effects {_THE_EFFECT}", *effect)
        await execute(f"DELETE FROM effect_marks {_THE_EFFECT}", *effect)
    else:
        sql = f"UPDATE effects SET state = $3, holds_tool = $4, result_session_id = $5, result_at = $6 {_THE_EFFECT}"
        sql += f" AND state <> {DONE}" if update.is_resend else ""
        await execute(sql, *effect, update.state, int(update.holds_tool), scope.session_id, update.result_at)


async def forget(connection: Connection, deleted_session_ids: Collection[str]) -> None:
    """Remove the effects of each conversation whose last sessions these were. One with a key leaves that behind."""
    sql = "SELECT DISTINCT conversation_id FROM sessions WHERE session_id IN (?)"
    ids = {each for (each,) in await for_ids(connection.execute, sql, deleted_session_ids)}
    await connection.lock([each.encode() for each in ids])
    sql = "SELECT DISTINCT conversation_id FROM sessions WHERE info IS NOT NULL AND conversation_id IN (?)"
    ended = ids.difference(each for (each,) in await for_ids(connection.execute, sql, ids))
    its_effect = "effects WHERE (conversation_id, call_id) = (effect_marks.conversation_id, effect_marks.call_id)"
    for sql in (
        "DELETE FROM effects WHERE (key_paths = '' OR state = 0)",
        f"DELETE FROM effect_marks WHERE (exact_key IS NULL OR NOT EXISTS (SELECT 1 FROM {its_effect}))",
        "UPDATE effects SET user_key = '', ran_as = NULL, arguments_at = 0, result_at = 0 WHERE state > 0",
    ):
        await for_ids(connection.execute, f"{sql} AND conversation_id IN (?)", ended)
