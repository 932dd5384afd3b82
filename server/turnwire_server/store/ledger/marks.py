"""Marks: the digests by which an effect is found. They stand for its arguments, and for its `once_per` keys."""

import hmac
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import combinations
from typing import NamedTuple

import orjson

from turnwire_server.session.record_pb2 import OnceKey
from turnwire_server.store.databases.base import Connection, Query

MARK_BYTES = 16


class KeyMark(NamedTuple):
    """A key, as the ledger keeps it."""

    of_values: bytes
    """Lists go by this, since whoever asks about order 7 need not know what each tool calls it."""
    exact: bytes
    """Of its paths with their values."""


class KeyMarks(NamedTuple):
    """What lets a key be found, also after its tool has gained or lost a path."""

    whole: KeyMark
    stored: list[KeyMark]
    """The whole, and its parts."""
    of_other_paths: list[KeyMark]
    """Each part as a whole key, and the whole as a part. No part is sought as one, since a shop's name is in many."""


@dataclass(slots=True)
class Scope:
    """A session that uses the ledger, and the open transaction in which it does."""

    connection: Connection
    tenant: str
    session_id: str
    conversation_id: str
    user_key: str
    # A claim has the marks of the lookup just before it.
    _last_call: tuple[tuple[str, Collection[bytes]], tuple[list[bytes], list[bytes]]] | None = None
    _last_keys: tuple[Sequence[OnceKey], list[KeyMarks]] | None = None

    def marks(self, tool_id: str, digests: Collection[bytes]) -> tuple[list[bytes], list[bytes]]:
        """Those of a call within its conversation, and those for its user. No user key is no user."""
        if self._last_call and self._last_call[0] == (tool_id, digests):
            return self._last_call[1]
        conversation = f"{self.conversation_id}\0{tool_id}\0".encode()
        in_conversation = [sha256(conversation + each).digest()[:MARK_BYTES] for each in digests]
        user = f"\0{self.tenant}\0{self.user_key}\0{tool_id}\0".encode()
        of_user = [sha256(user + each).digest()[:MARK_BYTES] for each in digests] if self.user_key else []
        self._last_call = ((tool_id, digests), (in_conversation, of_user))
        return in_conversation, of_user

    async def key_marks(self, keys: Sequence[OnceKey]) -> list[KeyMarks]:
        if self._last_keys and self._last_keys[0] == keys:
            return self._last_keys[1]
        while (secret := await key_secret(self.connection.execute, self.tenant)) is None:
            sql = "INSERT INTO key_secrets (tenant, secret) VALUES ($1, $2) ON CONFLICT DO NOTHING"
            await self.connection.execute(sql, self.tenant, secrets.token_bytes(32))
        marks = [_marks_of(secret, list(zip(key.paths, key.values, strict=True))) for key in keys]
        self._last_keys = (keys, marks)
        return marks


def _marks_of(secret: bytes, pairs: Sequence[tuple[str, str]]) -> KeyMarks:
    def as_whole(some: Sequence[tuple[str, str]]) -> KeyMark:
        return KeyMark(keyed_digest(secret, (value for _, value in some)), keyed_digest(secret, some))

    def as_part(mark: KeyMark) -> KeyMark:
        return KeyMark(mark.exact, mark.exact)

    sizes = {1, len(pairs) - 1} - {0, len(pairs)}
    whole, parts = as_whole(pairs), [as_whole(some) for size in sizes for some in combinations(pairs, size)]
    return KeyMarks(whole, [whole, *map(as_part, parts)], [*parts, as_part(whole)])


async def key_secret(query: Query, tenant: str) -> bytes | None:
    """What a tenant's keys are digested with. It has none until its first key."""
    rows = await query("SELECT secret FROM key_secrets WHERE tenant = $1", tenant)
    return bytes(rows[0][0]) if rows else None


def keyed_digest(secret: bytes, parts: Iterable[str] | Iterable[tuple[str, str]]) -> bytes:
    return hmac.digest(secret, orjson.dumps(sorted(parts)), "sha256")[:MARK_BYTES]


def paths_of(keys: Sequence[OnceKey]) -> str:
    """The same for two calls whose keys can be compared."""
    return "\n".join(sorted({"\t".join(sorted(key.paths)) for key in keys})) if keys else ""
