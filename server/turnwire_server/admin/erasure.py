"""Erases sessions and users. Each transaction takes whole sessions with their descendants, so a crash splits none."""

from collections.abc import Collection, Sequence
from functools import partial

from turnwire import v1 as pb
from turnwire_server.live.journal import Journals
from turnwire_server.plugins import Plugins
from turnwire_server.store import credentials, memories, request_ids, shared_content
from turnwire_server.store.databases.base import Connection, Row, for_ids
from turnwire_server.store.ledger import writing
from turnwire_server.store.locks import lock_user
from turnwire_server.store.log import SessionRef
from turnwire_server.store.reports import audit, usage
from turnwire_server.store.runs import IS_LIVE
from turnwire_server.store.sessions import DELETED, from_row
from turnwire_server.util.errors import conflict

SESSION_TABLES = (
    "session_log",
    "definition_uses",
    "snapshots",
    "session_keys",
    "search_text",
    "runs",
    "run_metadata",
    "run_scores",
    "approvals",
    "calls",
    "activity",
    "memory_proposals",
)
"""The tables whose rows go with their session."""
SESSIONS_AT_ONCE = 25
_SESSIONS_OF_USER = (
    "SELECT session_id FROM sessions WHERE tenant = $1 AND user_key = $2 AND info IS NOT NULL "
    "ORDER BY parent_id LIMIT $3"
)
"""Those at the top come first, and take their descendants with them."""


class Eraser:
    """Removes data from the store and from every server's memory, and tells plugins of each session that goes."""

    def __init__(self, journals: Journals, plugins: Plugins) -> None:
        self._journals = journals
        self._database = journals.database
        self._clock = journals.clock
        self._plugins = plugins

    async def delete_session(self, key: SessionRef) -> None:
        """Erase one session. Refuses while it has a live run."""
        if not await self.erase_sessions(key.tenant, [key.session_id]):
            raise key.missing()
        await self._database.reclaim_space()

    async def erase_user(self, tenant: str, request: pb.EraseUserRequest, principal: str) -> pb.EraseUserResponse:
        """Erase all that is stored under a user key. A repeat finishes what a crash has left."""
        user = (tenant, request.user_key)
        sql = f"SELECT info FROM runs WHERE tenant = $1 AND user_key = $2 AND {IS_LIVE}"
        _refuse_if_busy(await self._database.query(sql, *user))
        response = pb.EraseUserResponse()

        async def erase_the_rest(connection: Connection) -> int | None:
            """None while the user has a session. Any that comes after this holds nothing from before."""
            await lock_user(connection, *user)
            if await connection.execute(_SESSIONS_OF_USER, *user, 1):
                return None
            await credentials.forget_user(connection, *user)
            await shared_content.forget_user(connection, *user)
            await usage.forget_user(connection, *user)
            await request_ids.forget_user(connection, *user)
            await audit.forget_user(connection, *user)
            entry = pb.AuditEntry(decision="erased", decided_by=principal, reason=f"sessions: {response.sessions}")
            await audit.write(connection, tenant, entry, self._clock.now())
            return await memories.forget_user(connection, *user)

        while (entries := await self._database.transact(erase_the_rest, bulky=True)) is None:
            while rows := await self._database.query(_SESSIONS_OF_USER, *user, SESSIONS_AT_ONCE):
                response.sessions += await self.erase_sessions(tenant, [session_id for (session_id,) in rows])
        response.memories = entries
        await (self._database.reclaim_space() if request.skip_rewrite else self._database.rewrite())
        return response

    async def erase_sessions(self, tenant: str, root_ids: Sequence[str], idle_before: float | None = None) -> int:
        """Erase the sessions, or those of them that have been idle since before a time. Returns how many went."""
        work = partial(_erase_trees, tenant, root_ids, idle_before, self._clock.now())

        async def erase_and_tell() -> int:
            erased = await self._database.transact(work, bulky=True)
            for session in erased:
                self._journals.note_new_sequence(session.session_id, DELETED)
            for session in erased:
                if not session.parent_session_id:
                    await self._plugins.observe("on_session_end", session)
            return len(erased)

        return await self._journals.tasks.shielded(erase_and_tell())


async def _erase_trees(
    tenant: str, root_ids: Sequence[str], idle_before: float | None, now: float, connection: Connection
) -> list[pb.Session]:
    """A live run refuses the whole erasure. With `idle_before`, it only keeps its own tree."""
    # Writing the rows first makes any append that races with this one wait, and then fail.
    lock = "UPDATE sessions SET sequence = sequence WHERE tenant = $1 AND info IS NOT NULL"
    sql = f"{lock} AND session_id IN (?) RETURNING session_id, sequence, info, idle_at"
    sessions = {}
    for session_id, sequence, info, idle_at in await for_ids(connection.execute, sql, root_ids, tenant):
        if idle_before is None or (idle_at is not None and idle_at < idle_before):
            sessions[session_id] = from_row(sequence, info)
    root_of = {session_id: session_id for session_id in sessions}
    parent_ids = list(sessions)
    sql = f"{lock} AND parent_id IN (?) RETURNING session_id, parent_id, sequence, info"
    while children := await for_ids(connection.execute, sql, parent_ids, tenant):
        for session_id, parent_id, sequence, info in children:
            sessions[session_id] = from_row(sequence, info)
            root_of[session_id] = root_of[parent_id]
        parent_ids = [session_id for session_id, *_ in children]

    live = await for_ids(connection.execute, f"SELECT info FROM runs WHERE session_id IN (?) AND {IS_LIVE}", root_of)
    if idle_before is not None:
        kept = {root_of[pb.RunInfo.FromString(info).session_id] for (info,) in live}
        sessions = {session_id: each for session_id, each in sessions.items() if root_of[session_id] not in kept}
    else:
        _refuse_if_busy(live)
    await _purge(connection, tenant, sessions, now)
    return list(sessions.values())


async def _purge(connection: Connection, tenant: str, session_ids: Collection[str], now: float) -> None:
    """Each session keeps an empty row, from which other servers learn that it has gone."""
    sql = "UPDATE sessions SET sequence = $1, info = NULL, user_key = '', idle_at = $2 WHERE session_id IN (?)"
    await for_ids(connection.execute, sql, session_ids, DELETED, now)
    for table in SESSION_TABLES:
        await for_ids(connection.execute, f"DELETE FROM {table} WHERE session_id IN (?)", session_ids)
    await shared_content.forget_files(connection, session_ids)
    await memories.forget_sessions(connection, tenant, session_ids)
    await writing.forget(connection, session_ids)
    for session_id in session_ids:
        await connection.announce(session_id, DELETED)


def _refuse_if_busy(live_runs: Sequence[Row]) -> None:
    """A memory review does not count, since no caller knows of it."""
    for (info,) in live_runs:
        if (run := pb.RunInfo.FromString(info)).kind != pb.RUN_KIND_MEMORY_REVIEW:
            raise conflict("SESSION_BUSY", f"run {run.run_id} has not ended; abort it first")
