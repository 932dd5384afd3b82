"""Erases sessions and users. Each transaction takes whole sessions with their descendants, so a crash splits none."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.live.journal import Journals
from turnwire_server.plugins import Plugins
from turnwire_server.store import memories, request_ids
from turnwire_server.store.databases.base import Connection, Row, for_ids
from turnwire_server.store.log import SessionRef
from turnwire_server.store.reports import audit, usage
from turnwire_server.store.runs import IS_LIVE
from turnwire_server.store.sessions import DELETED
from turnwire_server.util.errors import conflict

SESSION_TABLES = (
    "session_log",
    "session_files",
    "definition_uses",
    "snapshots",
    "session_keys",
    "search_text",
    "runs",
    "run_metadata",
    "approvals",
    "calls",
    "activity",
    "memory_proposals",
)
"""The tables whose rows go with their session."""
SESSIONS_AT_ONCE = 25


class Erased(NamedTuple):
    """What one transaction erased."""

    roots: list[pb.Session]
    """The sessions that were asked for."""
    session_ids: list[str]
    """Their ids, and their descendants'."""


class Eraser:
    """Removes data from the store and from every server's memory, and tells plugins of each session that goes."""

    def __init__(self, journals: Journals, plugins: Plugins) -> None:
        self._journals = journals
        self._database = journals.database
        self._clock = journals.clock
        self._plugins = plugins

    async def delete_session(self, key: SessionRef) -> None:
        """Erase one session. Refuses while it has a live run."""
        if not await self._erase(key.tenant, [key.session_id]):
            raise key.missing()
        await self._database.reclaim_space()

    async def expire_sessions(self, tenant: str, session_ids: Sequence[str], idle_before: float) -> int:
        """Erase those of the sessions that have been idle since before a time. Returns how many sessions went."""
        return await self._erase(tenant, session_ids, idle_before)

    async def erase_user(self, tenant: str, request: pb.EraseUserRequest, principal: str) -> pb.EraseUserResponse:
        """Erase all that is stored under a user key. A repeat finishes what a crash has left."""
        user = (tenant, request.user_key)
        sql = f"SELECT info FROM runs WHERE tenant = $1 AND user_key = $2 AND {IS_LIVE}"
        _refuse_if_busy(await self._database.query(sql, *user))
        response = pb.EraseUserResponse()
        # Sessions at the top come first, and take their descendants with them.
        sql = "SELECT session_id FROM sessions WHERE tenant = $1 AND user_key = $2 AND info IS NOT NULL"
        while rows := await self._database.query(f"{sql} ORDER BY parent_id LIMIT {SESSIONS_AT_ONCE}", *user):
            response.sessions += await self._erase(tenant, [session_id for (session_id,) in rows])

        async def erase_the_rest(connection: Connection) -> int:
            await usage.forget_user(connection, *user)
            await request_ids.forget_user(connection, *user)
            entry = pb.AuditEntry(decision="erased", decided_by=principal, reason=f"sessions: {response.sessions}")
            await audit.write(connection, tenant, entry, self._clock.now())
            return await memories.forget_user(connection, *user)

        response.memories = await self._database.transact(erase_the_rest, bulky=True)
        await (self._database.reclaim_space() if request.skip_rewrite else self._database.rewrite())
        return response

    async def _erase(self, tenant: str, root_ids: Sequence[str], idle_before: float | None = None) -> int:
        work = partial(_erase_trees, tenant, root_ids, idle_before, self._clock.now())

        async def erase_and_tell() -> int:
            erased = await self._database.transact(work, bulky=True)
            for session_id in erased.session_ids:
                self._journals.note_new_sequence(session_id, DELETED)
            for session in erased.roots:
                if not session.parent_session_id:
                    await self._plugins.observe("on_session_end", session)
            return len(erased.session_ids)

        return await self._journals.shielded(erase_and_tell())


async def _erase_trees(
    tenant: str, root_ids: Sequence[str], idle_before: float | None, now: float, connection: Connection
) -> Erased:
    """A live run refuses the whole erasure. With `idle_before`, it only keeps its own tree."""
    # Writing the rows first makes any append that races with this one wait, and then fail.
    lock = "UPDATE sessions SET sequence = sequence WHERE tenant = $1 AND info IS NOT NULL"
    sql = f"{lock} AND session_id IN (?) RETURNING session_id, sequence, info, idle_at"
    roots = {}
    for session_id, sequence, info, idle_at in await for_ids(connection.execute, sql, root_ids, tenant):
        if idle_before is None or (idle_at is not None and idle_at < idle_before):
            roots[session_id] = pb.Session.FromString(info)
            roots[session_id].last_sequence = sequence
    root_of = {session_id: session_id for session_id in roots}
    parent_ids = list(roots)
    sql = f"{lock} AND parent_id IN (?) RETURNING session_id, parent_id"
    while children := await for_ids(connection.execute, sql, parent_ids, tenant):
        root_of |= {session_id: root_of[parent_id] for session_id, parent_id in children}
        parent_ids = [session_id for session_id, _ in children]

    live = await for_ids(connection.execute, f"SELECT info FROM runs WHERE session_id IN (?) AND {IS_LIVE}", root_of)
    if idle_before is None:
        _refuse_if_busy(live)
    else:
        for (info,) in live:
            roots.pop(root_of[pb.RunInfo.FromString(info).session_id], None)
    session_ids = [session_id for session_id, root_id in root_of.items() if root_id in roots]
    await _purge(connection, session_ids, now)
    return Erased(list(roots.values()), session_ids)


async def _purge(connection: Connection, session_ids: Collection[str], now: float) -> None:
    """Each session keeps an empty row, from which other servers learn that it has gone."""
    sql = "UPDATE sessions SET sequence = $1, info = NULL, user_key = '', idle_at = $2 WHERE session_id IN (?)"
    await for_ids(connection.execute, sql, session_ids, DELETED, now)
    for table in SESSION_TABLES:
        await for_ids(connection.execute, f"DELETE FROM {table} WHERE session_id IN (?)", session_ids)
    for session_id in session_ids:
        await connection.announce(session_id, DELETED)


def _refuse_if_busy(live_runs: Sequence[Row]) -> None:
    """A memory review does not count, since no caller knows of it."""
    for (info,) in live_runs:
        if (run := pb.RunInfo.FromString(info)).kind != pb.RUN_KIND_MEMORY_REVIEW:
            raise conflict("SESSION_BUSY", f"run {run.run_id} has not ended; abort it first")
