"""The RPCs that export and erase one user's data."""

from turnwire import v1 as pb
from turnwire_server.admin.erasure import Eraser
from turnwire_server.admin.export import export_user
from turnwire_server.api.grpc.handlers import needs
from turnwire_server.api.stream import Stream
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller
from turnwire_server.store.log import Log
from turnwire_server.util.errors import invalid


class UserService:
    """The handlers of `turnwire.v1.UserService`."""

    def __init__(self, log: Log, eraser: Eraser) -> None:
        self._log = log
        self._eraser = eraser

    @needs("read")
    async def ExportUser(self, caller: Caller, request: pb.ExportUserRequest, stream: Stream) -> None:
        _check(request.user_key)
        async for frame in export_user(self._log, caller.tenant, request.user_key):
            await stream.write(frame)

    @needs("admin")
    async def EraseUser(self, caller: Caller, request: pb.EraseUserRequest) -> pb.EraseUserResponse:
        _check(request.user_key)
        return await self._eraser.erase_user(caller.tenant, request, caller.principal)


def _check(user_key: str) -> None:
    """The empty key would match every session that has no user."""
    if not validation.label(user_key, "user_key"):
        raise invalid("user_key", "name the user")
