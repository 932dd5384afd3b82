"""Users' accounts at `per_user` servers: whether one can sign in, the link that does it, and its way to the issuer."""

import asyncio
import base64
import importlib
import logging
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import orjson

from turnwire import v1 as pb
from turnwire_server.session.bound_tools import MCP
from turnwire_server.session.questions import LINK_SECONDS
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.store.credentials import Account, Credentials
from turnwire_server.tools.mcp.endpoint import Endpoint
from turnwire_server.tools.mcp.settings import McpServerSettings
from turnwire_server.tools.mcp.user import Unauthorized
from turnwire_server.tools.source import Asks, Unreachable
from turnwire_server.util.clock import Clock
from turnwire_server.util.errors import not_found
from turnwire_server.util.log_fields import log_fields

if TYPE_CHECKING:
    from turnwire_server.tools.mcp.oauth import SignIn

PATH = "/sign-in"
NO_SIGN_IN = "a sign-in needs http_listen, and public_url too unless that is on loopback"
CHALLENGE = "challenge"
"""The name under which an account keeps the server's last refusal, which says what to sign in for."""

logger = logging.getLogger(__name__)


class Ticket(NamedTuple):
    """What a link to sign in holds, encrypted. No link is stored."""

    account: Account
    question_id: str
    expires_at: float
    id: str


def stand_in(server: str) -> BoundTool:
    """The tool that a run has in place of those which the server lists only after a sign-in."""
    definition = pb.ToolDefinition(
        name=f"sign_in_to_{server}",
        description=f"Ask the user to sign in to {server}. Call this when you need it: you then get its tools.",
        input_schema_json='{"type":"object","properties":{}}',
        tier=pb.TIER_READ_ONLY,
        exclusive=True,
        label=f"Sign in to {server}",
    )
    return BoundTool(definition=definition, source=MCP, origin=server, is_sign_in=True, hides_tools=True)


class Accounts:
    """Users' sign-ins to the config's `per_user` servers. A config with none has no `Accounts`."""

    def __init__(self, servers: Mapping[str, McpServerSettings], credentials: Credentials, clock: Clock) -> None:
        self.credentials = credentials
        self.public_url = ""
        """Where browsers reach the HTTP port. Empty if they cannot."""
        self.servers = servers
        self._clock = clock

    async def sign_in(self, account: Account) -> "SignIn":
        if (settings := self.servers.get(account.server)) is None:
            raise not_found("MCP server", account.server, "server")
        module = await asyncio.to_thread(importlib.import_module, "turnwire_server.tools.mcp.oauth")
        sign_in: SignIn = module.SignIn(settings, account, self.credentials, f"{self.public_url}{PATH}/callback")
        return sign_in

    async def why_no_sign_in(self, endpoint: Endpoint, refusal: Unauthorized) -> Unreachable | None:
        """None if the user can mend the refusal by signing in."""
        assert endpoint.user is not None
        account, credential, _ = endpoint.user
        problem = "refused the user's credential" if credential else "has no credential for this user"
        if not endpoint.has_oauth:
            endpoint.has_oauth = await (await self.sign_in(account)).is_offered(refusal.challenge_json)
        if not endpoint.has_oauth:
            return Unreachable(f"{endpoint.label} {problem}; the application must give one with set_credential")
        if not self.public_url:
            logger.warning("a sign-in failed: %s", NO_SIGN_IN, extra=log_fields("sign_in_failed"))
            return Unreachable(f"{endpoint.label} {problem}, and {NO_SIGN_IN}")
        return None

    async def ask_to_sign_in(self, endpoint: Endpoint, refusal: Unauthorized) -> Asks | Unreachable:
        assert endpoint.user is not None
        if problem := await self.why_no_sign_in(endpoint, refusal):
            return problem
        if refusal.challenge_json:
            await self.credentials.put(endpoint.user.account, CHALLENGE, refusal.challenge_json)
        message = f"Sign in to {endpoint.name}{' again' if endpoint.user.credential else ''} to go on."
        return Asks({"": pb.Question(kind=pb.QUESTION_KIND_SIGN_IN, mcp_server=endpoint.name, message=message)})

    def link(self, tenant: str, call: pb.PendingCall) -> str:
        """In a query, since paths are traced."""
        account = Account(tenant, call.user_key, call.question.mcp_server)
        ticket = Ticket(account, call.call_id, self._clock.now() + LINK_SECONDS, secrets.token_hex(8))
        return f"{self.public_url}{PATH}?link={self.sealed(ticket, 'link')}"

    def sealed(self, ticket: Ticket, purpose: str) -> str:
        sealed = self.credentials.keyring.seal([purpose], orjson.dumps([list(ticket.account), *ticket[1:]]).decode())
        return base64.urlsafe_b64encode(sealed).decode().rstrip("=")

    def unsealed(self, text: str, purpose: str) -> Ticket | None:
        """None if it is not ours, or its time is over."""
        with suppress(ValueError):
            if opened := self.credentials.keyring.unseal([purpose], base64.urlsafe_b64decode(f"{text}==")):
                account, *rest = orjson.loads(opened)
                ticket = Ticket(Account(*account), *rest)
                return ticket if ticket.expires_at > self._clock.now() else None
        return None
