"""The RPCs that keep one user's credentials, and export and erase their data."""

import re
from collections.abc import Callable

from turnwire import v1 as pb
from turnwire_server.admin.erasure import Eraser
from turnwire_server.admin.export import export_user
from turnwire_server.api.grpc.handlers import needs
from turnwire_server.api.stream import Stream
from turnwire_server.commands import answers
from turnwire_server.live.journal import Journals
from turnwire_server.policy import agents, validation
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.settings import Policies
from turnwire_server.store.credentials import Account
from turnwire_server.tools.mcp.accounts import Accounts
from turnwire_server.util.errors import forbidden, invalid, not_found

_TOKEN = re.compile(r"[!-~]{1,16384}")


class UserService:
    """The handlers of `turnwire.v1.UserService`."""

    def __init__(
        self, journals: Journals, eraser: Eraser, accounts: Accounts | None, policies: Callable[[], Policies]
    ) -> None:
        self._journals = journals
        self._eraser = eraser
        self._accounts = accounts
        self._policies = policies

    @needs("read")
    async def ExportUser(self, caller: Caller, request: pb.ExportUserRequest, stream: Stream) -> None:
        _check(request.user_key)
        async for frame in export_user(self._journals.log, caller.tenant, request.user_key):
            await stream.write(frame)

    @needs("admin")
    async def EraseUser(self, caller: Caller, request: pb.EraseUserRequest) -> pb.EraseUserResponse:
        _check(request.user_key)
        return await self._eraser.erase_user(caller.tenant, request, caller.principal)

    @needs("run")
    async def SetCredential(self, caller: Caller, request: pb.SetCredentialRequest) -> pb.SetCredentialResponse:
        accounts, account = self._account(caller, request)
        if not agents.permits(self._policies().tenant(caller.tenant).mcp_servers, request.server):
            raise forbidden(f"this tenant may not use the MCP server {request.server!r}", "server")
        if not _TOKEN.fullmatch(token := request.token.strip()):
            raise invalid("token", 'give up to 16 KiB of printable ASCII with no spaces, without "Bearer "')
        await accounts.credentials.set_token(account, token)
        await answers.answer_sign_ins(self._journals, account, caller.principal, pb.ToolOutput())
        return pb.SetCredentialResponse()

    @needs("run")
    async def DeleteCredential(
        self, caller: Caller, request: pb.DeleteCredentialRequest
    ) -> pb.DeleteCredentialResponse:
        accounts, account = self._account(caller, request)
        await (await accounts.sign_in(account)).revoke()
        await accounts.credentials.delete(account)
        return pb.DeleteCredentialResponse()

    def _account(
        self, caller: Caller, request: pb.SetCredentialRequest | pb.DeleteCredentialRequest
    ) -> tuple[Accounts, Account]:
        _check(request.user_key)
        if self._accounts is None or request.server not in self._accounts.servers:
            raise not_found("MCP server", request.server, "server", "name one that has per_user in the config")
        return self._accounts, Account(caller.tenant, request.user_key, request.server)


def _check(user_key: str) -> None:
    """The empty key would match every session that has no user."""
    if not validation.label(user_key, "user_key"):
        raise invalid("user_key", "name the user")
