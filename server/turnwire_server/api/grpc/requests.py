"""What is read from a gRPC call: who makes it, and its requests."""

from functools import partial
from typing import TypeVar, cast

from google.protobuf.message import DecodeError, Message

from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.stream import Context
from turnwire_server.policy.allowances import LARGE_BYTES
from turnwire_server.policy.caller import Caller
from turnwire_server.util import long_work
from turnwire_server.util.errors import invalid

Request = TypeVar("Request", bound=Message)


async def caller_of(context: Context, authenticator: Authenticator, authorization: str | None = None) -> Caller:
    """`authorization` takes the place of the call's own header."""
    if authorization is None:
        headers = (value for key, value in context.invocation_metadata() or () if key == "authorization")
        authorization = cast(str | None, next(headers, None))
    return await authenticator.caller(authorization, context.peer_identities() or (), context.peer())


async def parse(kind: type[Request], data: bytes) -> Request:
    """Decodes a request. gRPC would do so before the credentials are checked, and fail as UNKNOWN with a traceback."""
    try:
        if len(data) <= LARGE_BYTES:
            return kind.FromString(data)
        return await long_work.run(partial(kind.FromString, data))
    except DecodeError:
        raise invalid("request", f"it is not a {kind.DESCRIPTOR.full_name}, or has text that is not UTF-8") from None
