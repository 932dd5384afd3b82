"""Each user's credentials for MCP servers, and their sign-ins that are under way. Every value is encrypted."""

from collections.abc import Sequence
from operator import methodcaller
from typing import NamedTuple

import orjson

from turnwire_server.store.databases.base import Connection, Database, Query
from turnwire_server.store.encryption import Keyring
from turnwire_server.store.locks import lock_user
from turnwire_server.util.clock import Clock
from turnwire_server.util.errors import conflict

_CREDENTIAL = "credential"
_OF_ACCOUNT = "tenant = $1 AND user_key = $2 AND server = $3"
_THE_ROW = f"{_OF_ACCOUNT} AND name = $4"
_RESEALED_AT_ONCE = 500
WRONG_KEY = (
    "encryption_key: the database has credentials that another key encrypted. Give that key too, as in "
    "encryption_key = [NEW, OLD]. If it is lost, run the SQL `DELETE FROM credentials`, and users will sign in again"
)


class Account(NamedTuple):
    """One user at one MCP server."""

    tenant: str
    user_key: str
    server: str


class Credential(NamedTuple):
    """What an account's calls carry."""

    sign_in_id: str
    """New each time that the user signs in, since the server may then see somebody else."""
    token: str | None
    """None after a sign-in, whose tokens the MCP SDK keeps among the account's other values."""


class Credentials:
    """The table `credentials`, which holds a few named values for each account."""

    def __init__(self, database: Database, keyring: Keyring, clock: Clock) -> None:
        self.keyring = keyring
        self._database = database
        self._clock = clock
        self._has_wrong_key = False

    async def current(self, account: Account) -> Credential | None:
        stored = await self.get(account, _CREDENTIAL)
        return Credential(*orjson.loads(stored)) if stored else None

    async def set_token(self, account: Account, token: str) -> None:
        async def work(connection: Connection) -> None:
            await lock_user(connection, account.tenant, account.user_key)
            await connection.execute(f"DELETE FROM credentials WHERE {_OF_ACCOUNT}", *account)
            await self._insert(connection, account, _CREDENTIAL, orjson.dumps(["", token]).decode(), None)

        await self._database.transact(work)

    async def note_sign_in(self, account: Account, sign_in_id: str) -> None:
        await self.put(account, _CREDENTIAL, orjson.dumps([sign_in_id, None]).decode())

    async def delete(self, account: Account) -> None:
        await self._database.execute(f"DELETE FROM credentials WHERE {_OF_ACCOUNT}", *account)

    async def get(self, account: Account, name: str) -> str | None:
        return await self._read(self._database.query, account, name)

    async def put(self, account: Account, name: str, value: str) -> None:
        async def work(connection: Connection) -> None:
            await lock_user(connection, account.tenant, account.user_key)
            await self._replace(connection, account, name, value, None)

        await self._database.transact(work)

    async def compare_and_set(
        self, account: Account, name: str, expected: str | None, value: str | None, seconds: float | None
    ) -> bool:
        """Replicas take turns by this, so that only one spends a refresh token. A `value` of None deletes."""

        async def work(connection: Connection) -> bool:
            await lock_user(connection, account.tenant, account.user_key)
            if is_as_expected := await self._read(connection.execute, account, name) == expected:
                await self._replace(connection, account, name, value, seconds)
            return is_as_expected

        return await self._database.transact(work)

    async def check_keys(self) -> str:
        """What is wrong, if any credential has a key that this server lacks. Then it adds none with its own."""
        stored = await self._database.query("SELECT DISTINCT key_id FROM credentials")
        self._has_wrong_key = any(key_id not in self.keyring.ids for (key_id,) in stored)
        return WRONG_KEY if self._has_wrong_key else ""

    async def reseal(self) -> None:
        """Encrypts with the first key all that another has, so that the others can be dropped."""
        columns = "SELECT tenant, user_key, server, name, sealed FROM credentials"
        update = f"UPDATE credentials SET sealed = $6, key_id = $7 WHERE {_THE_ROW} AND sealed = $5"
        newest, *older = self.keyring.ids
        for key_id in older:
            while rows := await self._database.query(f"{columns} WHERE key_id = $1 LIMIT {_RESEALED_AT_ONCE}", key_id):
                new = [(*row, self.keyring.seal(row[:4], self._unsealed(row[:4], row[4])), newest) for row in rows]
                await self._database.transact(methodcaller("execute_many", update, new))

    async def _read(self, run: Query, account: Account, name: str) -> str | None:
        sql = f"SELECT sealed FROM credentials WHERE {_THE_ROW} AND (expires_at IS NULL OR expires_at > $5)"
        rows = await run(sql, *account, name, self._clock.now())
        return self._unsealed((*account, name), rows[0][0]) if rows else None

    def _unsealed(self, place: Sequence[str], sealed: bytes) -> str:
        if (text := self.keyring.unseal(list(place), sealed)) is None:
            raise conflict("WRONG_ENCRYPTION_KEY", "this server's encryption_key cannot decrypt the user's credential")
        return text

    async def _replace(
        self, connection: Connection, account: Account, name: str, value: str | None, seconds: float | None
    ) -> None:
        """The caller holds the user's lock."""
        sql = f"DELETE FROM credentials WHERE {_OF_ACCOUNT} AND (name = $4 OR expires_at <= $5) RETURNING name"
        was_there = (name,) in map(tuple, await connection.execute(sql, *account, name, self._clock.now()))
        # A sign-in is for a session's run. With none left the user has been erased, and must stay so.
        sql = "SELECT 1 FROM sessions WHERE tenant = $1 AND user_key = $2 AND info IS NOT NULL LIMIT 1"
        if value is not None and (was_there or await connection.execute(sql, account.tenant, account.user_key)):
            await self._insert(connection, account, name, value, seconds)

    async def _insert(
        self, connection: Connection, account: Account, name: str, value: str, seconds: float | None
    ) -> None:
        if self._has_wrong_key:
            raise conflict("WRONG_ENCRYPTION_KEY", WRONG_KEY)
        await connection.execute(
            "INSERT INTO credentials (tenant, user_key, server, name, sealed, key_id, expires_at) "
            "VALUES ($1, $2, $3, $4, $5, $6, $7)",
            *(*account, name, self.keyring.seal([*account, name], value), self.keyring.ids[0]),
            None if seconds is None else self._clock.now() + seconds,
        )


async def forget_user(connection: Connection, tenant: str, user_key: str) -> None:
    await connection.execute("DELETE FROM credentials WHERE tenant = $1 AND user_key = $2", tenant, user_key)
