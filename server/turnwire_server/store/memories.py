"""What agents remember about a user, and the preferences that are proposed for it."""

from collections.abc import Collection, Mapping
from hashlib import sha256

from turnwire_server.store.databases.base import Connection, Database, Query, for_ids
from turnwire_server.store.locks import lock_session, lock_user
from turnwire_server.util.errors import conflict, over_limit

MAX_KEY_CHARACTERS = 64
MAX_TEXT_CHARACTERS = 1000
MAX_TOTAL_CHARACTERS = 8000
MAX_PROPOSALS = 200
VOTES_TO_PROMOTE = 3

_SCOPE = "tenant = $1 AND user_key = $2"
_PUT = """INSERT INTO memory_entries (tenant, user_key, name, content) VALUES ($1, $2, $3, $4)
    ON CONFLICT (tenant, user_key, name) DO UPDATE SET content = excluded.content"""
_WITH_ENOUGH_VOTES = f"""SELECT name, MIN(content) FROM memory_proposals WHERE {_SCOPE}
    GROUP BY name HAVING COUNT(*) >= {VOTES_TO_PROMOTE} ORDER BY MIN(ordinal)"""


class Memories:
    """The tables of memory and proposals. A write is safe to repeat, and one past a limit raises `Refused`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def read(self, tenant: str, user_key: str) -> dict[str, str]:
        return await _entries(self._database.query, tenant, user_key)

    async def save(self, tenant: str, user_key: str, session_id: str, key: str, text: str) -> str:
        """Add an entry or overwrite it, and return its key, which is made from the text if none is given."""
        text = _within(text, MAX_TEXT_CHARACTERS)
        key = _within(tidy_key(key), MAX_KEY_CHARACTERS) or _key_for(text)

        async def work(connection: Connection) -> bool:
            await lock_session(connection, session_id)
            await lock_user(connection, tenant, user_key)
            return await _put_if_room(connection, tenant, user_key, key, text)

        if not await self._database.transact(work):
            raise over_limit(f"memory is full at {MAX_TOTAL_CHARACTERS} characters; remove or shorten an entry first")
        return key

    async def remove(self, tenant: str, user_key: str, key: str) -> None:
        sql = f"DELETE FROM memory_entries WHERE {_SCOPE} AND name = $3"
        await self._database.execute(sql, tenant, user_key, tidy_key(key))

    async def propose(self, tenant: str, user_key: str, session_id: str, text: str) -> None:
        """Count this session's vote for a preference. Case, spacing and a closing full stop make no difference."""
        text = _within(text, MAX_TEXT_CHARACTERS)

        async def work(connection: Connection) -> None:
            await lock_session(connection, session_id)
            await lock_user(connection, tenant, user_key)
            [[newest]] = await connection.execute(
                f"SELECT COALESCE(MAX(ordinal), 0) FROM memory_proposals WHERE {_SCOPE}", tenant, user_key
            )
            await connection.execute(
                """INSERT INTO memory_proposals (tenant, user_key, name, session_id, content, ordinal)
                VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING""",
                *(tenant, user_key, _key_for(text), session_id, text, newest + 1),
            )
            await connection.execute(
                f"""DELETE FROM memory_proposals WHERE {_SCOPE} AND ordinal NOT IN
                (SELECT ordinal FROM memory_proposals WHERE {_SCOPE} ORDER BY ordinal DESC LIMIT {MAX_PROPOSALS})""",
                *(tenant, user_key),
            )

        await self._database.transact(work)

    async def proposed(self, tenant: str, user_key: str) -> list[str]:
        """The preferences that wait for more votes, oldest first."""
        sql = f"SELECT MIN(content) FROM memory_proposals WHERE {_SCOPE} GROUP BY name ORDER BY MAX(ordinal)"
        return [content for (content,) in await self._database.query(sql, tenant, user_key)]

    async def snapshot(self, tenant: str, user_key: str) -> str:
        """The user's memory as text for a prompt, with the proposals that have enough votes added first."""
        await self._promote_proposals(tenant, user_key)
        return render(await self.read(tenant, user_key))

    async def _promote_proposals(self, tenant: str, user_key: str) -> None:
        """Make entries of the preferences that have enough votes and room."""

        async def work(connection: Connection) -> None:
            await lock_user(connection, tenant, user_key)
            for name, content in await connection.execute(_WITH_ENOUGH_VOTES, tenant, user_key):
                if await _put_if_room(connection, tenant, user_key, name, content):
                    sql = f"DELETE FROM memory_proposals WHERE {_SCOPE} AND name = $3"
                    await connection.execute(sql, tenant, user_key, name)

        if await self._database.query(_WITH_ENOUGH_VOTES, tenant, user_key):
            await self._database.transact(work)


async def forget_user(connection: Connection, tenant: str, user_key: str) -> int:
    """Removes a user's entries and proposals, and returns how many entries there were."""
    await connection.execute(f"DELETE FROM memory_proposals WHERE {_SCOPE}", tenant, user_key)
    return len(await connection.execute(f"DELETE FROM memory_entries WHERE {_SCOPE} RETURNING 1", tenant, user_key))


def of_session(session_id: str) -> str:
    """What stands for the user key of a session that has none, and so has a memory of its own."""
    return f"\t{session_id}"


async def copy_to_fork(connection: Connection, tenant: str, original_id: str, fork_id: str) -> None:
    sql = f"INSERT INTO memory_entries SELECT tenant, $3, name, content FROM memory_entries WHERE {_SCOPE}"
    await connection.execute(sql, tenant, of_session(original_id), of_session(fork_id))


async def forget_sessions(connection: Connection, tenant: str, session_ids: Collection[str]) -> None:
    sql = "DELETE FROM memory_entries WHERE tenant = $1 AND user_key IN (?)"
    await for_ids(connection.execute, sql, list(map(of_session, session_ids)), tenant)


async def check_snapshot(connection: Connection, tenant: str, user_key: str, snapshot: str) -> None:
    """Refuses a new session whose prompt holds what has been erased, or changed, since it was read."""
    await lock_user(connection, tenant, user_key)
    if render(await _entries(connection.execute, tenant, user_key)) != snapshot:
        raise conflict("MEMORY_CHANGED", "the user's memory changed while the start was prepared")


def render(entries: Mapping[str, str]) -> str:
    return "\n".join(f"- {key}: {text}" for key, text in sorted(entries.items()))


def tidy_key(key: str) -> str:
    return _one_line(key).casefold()


async def _entries(query: Query, tenant: str, user_key: str) -> dict[str, str]:
    rows = await query(f"SELECT name, content FROM memory_entries WHERE {_SCOPE}", tenant, user_key)
    return {row[0]: row[1] for row in rows}


def _one_line(text: str) -> str:
    return " ".join(text.replace("\0", " ").split())


def _within(text: str, limit: int) -> str:
    if len(text := _one_line(text)) > limit:
        raise over_limit(f"{len(text)} characters are too many; the limit is {limit}")
    return text


def _key_for(text: str) -> str:
    """A key for an entry that was given none. Texts that differ only in case or a full stop share it."""
    return "note-" + sha256(text.casefold().rstrip(".。").encode()).hexdigest()[:10]


async def _put_if_room(connection: Connection, tenant: str, user_key: str, key: str, text: str) -> bool:
    """Writes an entry, unless that would take the user's memory past its limit. Returns whether it did."""
    entries = await _entries(connection.execute, tenant, user_key)
    if fits := len(render(entries | {key: text})) <= MAX_TOTAL_CHARACTERS:
        await connection.execute(_PUT, tenant, user_key, key, text)
    return fits
