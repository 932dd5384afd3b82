"""Finds the earlier effects that bear on a write."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from turnwire import v1 as pb
from turnwire_server.session.bound_tools import names_of, own_name, tool_id
from turnwire_server.session.effects import DONE, IN_FLIGHT, MAX_SHOWN, UNKNOWN, Findings, Key, Lookup, Match, Relation
from turnwire_server.store.databases.base import Row, for_ids, placeholders
from turnwire_server.store.ledger import reading
from turnwire_server.store.ledger.marks import KeyMark, KeyMarks, Scope, paths_of
from turnwire_server.store.ledger.reading import COLUMNS, StoredEffect
from turnwire_server.store.reports.run_lists import sort_key_at
from turnwire_server.util.ids import derived_id

SAME_USER_SECONDS = 86400
_MARKED = "effect_marks JOIN effects USING (conversation_id, call_id, sort_key) WHERE state > 0"
_NEWEST_MARKED = (
    f"SELECT {COLUMNS} FROM {_MARKED} AND digest = $1 AND sort_key >= $2 ORDER BY sort_key DESC LIMIT {MAX_SHOWN}"
)
_OF_TOOL = (
    f"SELECT {COLUMNS} FROM effects WHERE conversation_id = $1 AND state > 0 "
    "AND (tool_id = $2 OR tool_id = '' AND tool_name IN ($3, $4))"
)
_UNSETTLED = f"{_OF_TOOL} AND state > {DONE} AND holds_tool = 1"
_UNKNOWN = f"{_UNSETTLED} AND state = {UNKNOWN}"
Found = dict[Relation, list[StoredEffect]]


async def lock(scope: Scope, lookups: Sequence[Lookup]) -> None:
    """Whoever would claim a rival effect waits from here until the commit. All at once, or two could deadlock."""
    names = []
    for lookup in lookups:
        key_marks = await scope.key_marks([key.once for key in lookup.keys]) if lookup.keys else []
        names += [*scope.marks(tool_id(lookup.tool), lookup.digests)[1], *(each.whole.of_values for each in key_marks)]
    if lookups:
        await scope.connection.lock([scope.conversation_id.encode(), *names])


async def correction(scope: Scope, lookup: Lookup, now: float) -> Findings | None:
    """What the ledger holds for a write, unless that is what its gate assumed."""
    found = await _find(scope, lookup, now)
    if not found and not lookup.assumed.matches:
        return None
    runs_as = scope.marks(tool_id(lookup.tool), lookup.digests)[0][0]
    matches = tuple(
        Match(relation, row.call_id, row.state, row.ran_as == runs_as)
        for relation, rows in found.items()
        for row in rows
    )
    identical = found.get(Relation.IDENTICAL)
    has_written_since = await _has_written_since(scope, identical[0]) if identical else False
    if (matches, has_written_since) == (lookup.assumed.matches, lookup.assumed.has_written_since):
        return None
    shown = {row.call_id: await _as_shown(scope, row) for rows in found.values() for row in rows[:MAX_SHOWN]}
    return Findings(matches, has_written_since, shown)


async def _find(scope: Scope, lookup: Lookup, now: float) -> Found:
    execute = scope.connection.execute
    identity = tool_id(lookup.tool)
    in_conversation, of_user = scope.marks(identity, lookup.digests)
    key_marks = await scope.key_marks([key.once for key in lookup.keys]) if lookup.keys else []
    found: Found = {}
    if rows := await _newest(scope, in_conversation, ""):
        found[Relation.IDENTICAL] = rows
    for key, marks in zip(lookup.keys, key_marks, strict=True):
        if rows := await _with_key(scope, lookup, key, marks, now):
            found.setdefault(Relation.SAME_KEY, []).extend(rows)
    if lookup.is_risky and (rows := await _newest(scope, of_user, sort_key_at(int((now - SAME_USER_SECONDS) * 1e6)))):
        found[Relation.SAME_USER] = [row for row in rows if row.conversation_id != scope.conversation_id]
    of_tool = (scope.conversation_id, identity, lookup.tool.definition.name, own_name(lookup.tool))
    if unsettled := await execute(_UNSETTLED if lookup.is_risky else _UNKNOWN, *of_tool):
        found[Relation.UNSETTLED] = _still_holding(unsettled, lookup)
    if call_ids := lookup.unseen_call_ids:
        unseen = await for_ids(execute, f"{_OF_TOOL} AND call_id IN (?)", call_ids, *of_tool)
        sub_agents = [derived_id("ses", each) for each in call_ids]
        # A workflow's agent step can have sub-agents of its own.
        sql = "SELECT session_id FROM sessions WHERE tenant = $1 AND parent_id IN (?)"
        sub_agents += [each for (each,) in await for_ids(execute, sql, sub_agents, scope.tenant)]
        unseen += await for_ids(execute, f"{_OF_TOOL} AND session_id IN (?)", sub_agents, *of_tool)
        found[Relation.UNSEEN] = _still_holding(unseen, lookup)
    return found


async def _newest(scope: Scope, marks: Sequence[bytes], earliest: str) -> list[StoredEffect]:
    rows: list[Row] = []
    for mark in marks:
        rows += await scope.connection.execute(_NEWEST_MARKED, mark, earliest)
    return _newest_first(rows) if rows else []


async def _with_key(scope: Scope, lookup: Lookup, key: Key, marks: KeyMarks, now: float) -> list[StoredEffect]:
    """Past the window, an effect holds its key until it is settled, or in its conversation if in doubt."""
    digests = [each.of_values for each in (marks.whole, *marks.of_other_paths)]
    sql = (
        f"SELECT digest, exact_key, {COLUMNS} FROM {_MARKED} AND digest IN ({placeholders(len(digests), after=2)}) "
        f"AND (created_at > $1 OR conversation_id = $2 AND state <> {DONE} "
        f"OR state IN ({IN_FLIGHT}, {UNKNOWN}))"
    )
    since = max(0.0, now - key.within_seconds)
    if not (rows := await scope.connection.execute(sql, since, scope.conversation_id, *digests)):
        return []
    declared = set(paths_of([each.once for each in lookup.keys]).splitlines())

    def is_of_its_tools(row: StoredEffect) -> bool:
        names = names_of(row.tool_id)
        return row.tool_id == tool_id(lookup.tool) or any(fnmatchcase(name, key.pattern) for name in names)

    def has_key(mark: KeyMark, row: StoredEffect) -> bool:
        """Exactly; or the tool's paths have changed since, by a new name or by one more or fewer."""
        had = set(row.key_paths.splitlines())
        have_changed = paths_of([key.once]) not in had and not had <= declared
        all_are_renamed = set(key.once.paths).isdisjoint(re.split("[\t\n]", row.key_paths))
        is_alike = all_are_renamed or mark.of_values == marks.whole.of_values or mark in marks.of_other_paths
        return mark == marks.whole or (have_changed and is_alike)

    same = [row[2:] for row in rows if has_key(KeyMark(*row[:2]), StoredEffect(*row[2:]))]
    return list(filter(is_of_its_tools, _newest_first(same)))


def _still_holding(rows: Iterable[Row], lookup: Lookup) -> list[StoredEffect]:
    """Less those that an approver has seen. With a key, an outcome that was not known holds only that key."""
    paths = paths_of([key.once for key in lookup.keys])
    return [
        row
        for row in _newest_first(rows)
        if row.call_id not in lookup.reviewed_ids
        and not (paths and row.key_paths == paths and (row.state > DONE or row.settled_by))
    ]


def _newest_first(rows: Iterable[Row]) -> list[StoredEffect]:
    return sorted({StoredEffect(*row) for row in rows}, key=lambda row: row.sort_key, reverse=True)


async def _has_written_since(scope: Scope, effect: StoredEffect) -> bool:
    sql = (
        "SELECT 1 FROM effects WHERE conversation_id = $1 AND sort_key > $2 AND tool_id <> $3 AND is_repeat = 0 "
        "AND state > 0 AND session_id IN (SELECT CAST($4 AS TEXT) UNION ALL "
        "SELECT session_id FROM sessions WHERE tenant = $5 AND parent_id = $4) LIMIT 1"
    )
    values = (scope.conversation_id, effect.sort_key, effect.tool_id, scope.session_id, scope.tenant)
    return bool(await scope.connection.execute(sql, *values))


async def _as_shown(scope: Scope, row: StoredEffect) -> pb.Effect:
    """It goes into this session's log, so another user's call stays a bare reference."""
    is_own = row.conversation_id == scope.conversation_id or row.user_key == scope.user_key != ""
    return await reading.read(scope.connection.execute, row) if is_own else row.reference()
