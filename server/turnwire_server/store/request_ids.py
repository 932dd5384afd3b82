"""Request ids: the first answer is stored with the change that it acknowledges."""

from collections.abc import Callable

from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.session.transaction import AnsweredRequest
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.util.errors import Refused

KEPT_SECONDS = 24 * 3600


def space_of_user(user_key: str) -> str:
    """The prefix of an end user's request ids, without which one user's id would get another's answer."""
    return f"user/{user_key.encode().hex()}"


def _taken() -> Refused:
    message = "this request_id was already used for a different request"
    return Refused(StatusCode.ALREADY_EXISTS, "REQUEST_ID_REUSED", message, "request_id")


async def remember(connection: Connection, tenant: str, request: AnsweredRequest, now: float) -> None:
    """Stores a request's id and answer. Refuses if the id is taken, which undoes the change that it came with."""
    sql = (
        "INSERT INTO requests (tenant, request_id, digest, ack, created_at) "
        "VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING RETURNING 1"
    )
    if not await connection.execute(sql, tenant, request.id, request.digest, request.ack.SerializeToString(), now):
        raise _taken()


async def first_answer(
    database: Database, tenant: str, request_id: str, is_same: Callable[[bytes], bool]
) -> pb.Ack | None:
    """The answer that this request was given before, if any. Refuses if its id was used for another."""
    sql = "SELECT digest, ack FROM requests WHERE tenant = $1 AND request_id = $2"
    for first_digest, ack in await database.query(sql, tenant, request_id):
        if not is_same(first_digest):
            raise _taken()
        return pb.Ack.FromString(ack)
    return None


async def forget_old(connection: Connection, now: float) -> None:
    await connection.execute("DELETE FROM requests WHERE created_at < $1", now - KEPT_SECONDS)


async def forget_user(connection: Connection, tenant: str, user_key: str) -> None:
    """Removes the ids that an end user's token sent, since they are stored under the user key."""
    space = space_of_user(user_key)
    sql = "DELETE FROM requests WHERE tenant = $1 AND request_id >= $2 AND request_id < $3"
    await connection.execute(sql, tenant, f"{space}:", f"{space};")
