"""MCP servers as a source of tools."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from turnwire import v1 as pb
from turnwire_server.schemas import digits
from turnwire_server.session.bound_tools import MCP, is_idempotent, own_name
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.store.credentials import Account
from turnwire_server.tools.mcp.accounts import Accounts, stand_in
from turnwire_server.tools.mcp.endpoint import Endpoint
from turnwire_server.tools.mcp.pool import UserEndpoints
from turnwire_server.tools.mcp.settings import McpServerSettings
from turnwire_server.tools.mcp.user import Unauthorized, User
from turnwire_server.tools.source import (
    Answered,
    Asks,
    Delivery,
    HandedBack,
    Lost,
    Outcome,
    Source,
    Stopped,
    Unreachable,
    Unsure,
    text_answer,
)
from turnwire_server.util.errors import Refused
from turnwire_server.util.fairness import Customer

if TYPE_CHECKING:
    from turnwire_server.tools.mcp.connection import Connection

MAX_LIMITED_DISPATCHES = 3
"""A call waits out a rate limit until it has been sent this often."""
Listed = tuple[list[BoundTool], list[str]]
Result = TypeVar("Result")


class McpSource(Source):
    """The source that lists the tools of MCP servers, and executes their calls."""

    can_resume = False
    asks_questions = True

    def __init__(
        self,
        servers: Mapping[str, McpServerSettings],
        accounts: Accounts | None = None,
        login_serves: Callable[[str, str], bool] = lambda tenant, server: True,
    ) -> None:
        self.servers = servers
        self._accounts = accounts
        self._login_serves = login_serves
        self._alive: set[Connection] = set()
        self._shared = {
            name: Endpoint(name, each, self._alive, None) for name, each in servers.items() if not each.per_user
        }
        self._per_user = UserEndpoints(self._new_endpoint)

    async def tools(self, customer: Customer, names: Sequence[str]) -> Listed:
        """These servers' tools, and a warning for each server that cannot be had and each tool that is malformed."""
        tools_at = partial(self._tools_at, customer)
        found = await asyncio.gather(*(self._at_endpoint(customer, name, tools_at) for name in dict.fromkeys(names)))
        listed = [([], [each.why]) if isinstance(each, Unreachable) else each for each in found]
        return [tool for tools, _ in listed for tool in tools], [each for _, warnings in listed for each in warnings]

    def is_per_user(self, name: str) -> bool:
        return name in self.servers and self.servers[name].per_user

    def withheld(self, name: str) -> list[str]:
        """Why sound tools of a connected server are left out. Nothing is amiss, so runs are not warned."""
        connection = self._shared[name].connection
        return _left_out(name, connection.listing.withheld) if connection else []

    def instructions(self, customer: Customer, name: str) -> str:
        """What a connected server wants a model to know about its tools."""
        connection = (endpoint := self._known_endpoint(customer, name)) and endpoint.connection
        return connection.instructions if connection and self.servers[name].use_instructions else ""

    def describe(self) -> list[pb.McpServerStatus]:
        """How each server that all runs share stands. It connects to none."""
        return [
            pb.McpServerStatus(name=name, connected=True, tool_count=len(each.connection.listing.tools))
            if each.connection
            else pb.McpServerStatus(name=name, error=each.failure.why if isinstance(each.failure, Unreachable) else "")
            for name, each in sorted(self._shared.items())
        ]

    def executor(self, customer: Customer, tool: BoundTool, pinned: bool) -> str | None:
        endpoint = self._known_endpoint(customer, tool.origin)
        if tool.is_sign_in:
            return tool.origin
        if not endpoint or endpoint.pause.seconds_left or (endpoint.user and not endpoint.user.credential):
            return None
        return tool.origin if endpoint.connection and not _change_in(endpoint.connection, tool, pinned) else None

    async def find_executor(
        self, customer: Customer, tool: BoundTool, pinned: bool, progress: Callable[[str], None]
    ) -> str | Asks | Unreachable:
        async def find(endpoint: Endpoint) -> str | Asks | Unreachable:
            await endpoint.wait_out_pause(progress)
            if endpoint.pause.seconds_left:
                return endpoint.rate_limited()
            connection = await self._connect(customer, endpoint, tool, pinned)
            return connection if isinstance(connection, Asks | Unreachable) else tool.origin

        return await self._at_endpoint(customer, tool.origin, find)

    async def execute(self, delivery: Delivery) -> Outcome:
        server = delivery.tool.origin
        if delivery.tool.is_sign_in:
            return text_answer(f"The user is signed in to {server}, and you now have its tools.")
        if delivery.resumed:
            return Lost(f"the connection to MCP server {server!r} ended with an earlier attempt")
        try:
            arguments = digits.marked(delivery.call.arguments_json or "{}")
        except ValueError as error:
            return text_answer(f"The arguments are not valid JSON: {error}", is_error=True)
        return await self._at_endpoint(delivery.attempt.customer, server, partial(self._deliver, delivery, arguments))

    async def close(self) -> None:
        """Disconnect, and wait until every process that was started has ended."""
        for connection in self._alive:
            connection.close("Turnwire is shutting down")
        for endpoint in self._shared.values():
            endpoint.retire()
        self._per_user.close()
        if self._alive:
            await asyncio.wait([connection.task for connection in self._alive])

    async def _tools_at(self, customer: Customer, endpoint: Endpoint) -> Listed | Unreachable:
        name = endpoint.name
        await endpoint.prepare()
        if connection := endpoint.connection:
            if refusal := self._unserved(customer, endpoint, connection):
                return refusal
            settings = endpoint.settings
            bound = partial(
                BoundTool, source=MCP, origin=name, gets_call_id=settings.send_identity, per_user=settings.per_user
            )
            tools = [bound(definition=each, origin_name=each.name) for each in connection.listing.tools.values()]
            return tools, _left_out(name, connection.listing.malformed)
        if isinstance(failure := endpoint.why_unavailable(), Unreachable):
            return failure
        assert self._accounts is not None
        return await self._accounts.why_no_sign_in(endpoint, failure) or ([stand_in(name)], [])

    async def _deliver(self, delivery: Delivery, arguments: Any, endpoint: Endpoint) -> Outcome:
        outcome = await self._send(endpoint, delivery, arguments)
        # An HTTP server that has restarted shows it only by refusing a call, which is then safe to repeat.
        if isinstance(outcome, Unreachable):
            outcome = await self._send(endpoint, delivery, arguments)
        if isinstance(outcome, HandedBack) and delivery.dispatches >= MAX_LIMITED_DISPATCHES:
            return endpoint.rate_limited()
        return outcome

    async def _send(self, endpoint: Endpoint, delivery: Delivery, arguments: Any) -> Outcome:
        tool = delivery.tool
        # It may be a newer connection than the one that was found, to a server that has been upgraded.
        connection = await self._connect(delivery.attempt.customer, endpoint, tool, bool(delivery.logged.approval))
        if isinstance(connection, Asks | Unreachable):
            return connection
        call = connection.call(delivery, arguments)
        # MCP gives a cancelled call no answer, so cancel only where the outcome does not matter.
        ends: list[asyncio.Future[Any]] = [call, delivery.interrupted] if is_idempotent(tool.definition) else [call]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                return Stopped()
        finally:
            call.cancel()
        if call.cancelled():
            return Lost(f"{endpoint.label} was disconnected during the call")
        match outcome := call.result():
            case Unauthorized():
                return await self._sign_in(endpoint, outcome)
            case Unsure(output) if is_idempotent(tool.definition):
                return Answered(output)
        return outcome

    async def _connect(
        self, customer: Customer, endpoint: Endpoint, tool: BoundTool, pinned: bool
    ) -> "Connection | Asks | Unreachable":
        """For a call, which is never sent to a user's server without that user's credential."""
        connection = await endpoint.connect()
        if isinstance(connection, Unreachable):
            return connection
        if isinstance(connection, Unauthorized):
            return await self._sign_in(endpoint, connection)
        if endpoint.user and not endpoint.user.credential:
            return await self._sign_in(endpoint, Unauthorized())
        if refusal := self._unserved(customer, endpoint, connection):
            return refusal
        change = "" if tool.is_sign_in else _change_in(connection, tool, pinned)
        return Unreachable(f"{endpoint.label} {change} {own_name(tool)!r}") if change else connection

    async def _sign_in(self, endpoint: Endpoint, refusal: Unauthorized) -> Asks | Unreachable:
        assert self._accounts is not None
        return await self._accounts.ask_to_sign_in(endpoint, refusal)

    def _unserved(self, customer: Customer, endpoint: Endpoint, connection: "Connection") -> Unreachable | None:
        if not connection.uses_login or self._login_serves(customer.tenant, endpoint.name):
            return None
        advice = f"name it in the mcp_servers of [tenants.{customer.tenant}], or set per_user"
        return Unreachable(f"{endpoint.label} has one person's login, which does not serve this tenant; {advice}")

    async def _at_endpoint(
        self, customer: Customer, name: str, work: Callable[[Endpoint], Awaitable[Result]]
    ) -> Result | Unreachable:
        if name in self._shared:
            return await work(self._shared[name])
        if name not in self.servers or not self._accounts:
            return Unreachable(f"MCP server {name!r} is not in this server's config")
        if not customer.user:
            return Unreachable(f"MCP server {name!r} takes each user's own credential, and this run has no user_key")
        account, credentials = Account(*customer, name), self._accounts.credentials
        try:
            # It is read each time, since any replica may have replaced or erased it.
            credential = await credentials.current(account)
            while True:
                with self._per_user.use(User(account, credential, credentials)) as endpoint:
                    done = await work(endpoint)
                refused = credential
                if not _is_sign_in(done) or (credential := await credentials.current(account)) == refused:
                    return done
        except Refused as problem:
            return Unreachable(f"MCP server {name!r} cannot be used: {problem}")

    def _known_endpoint(self, customer: Customer, name: str) -> Endpoint | None:
        return self._shared.get(name) or self._per_user.find(Account(*customer, name))

    def _new_endpoint(self, user: User) -> Endpoint:
        return Endpoint(user.account.server, self.servers[user.account.server], self._alive, user)


def _is_sign_in(outcome: object) -> bool:
    return isinstance(outcome, Asks) and any(
        each.kind == pb.QUESTION_KIND_SIGN_IN for each in outcome.questions.values()
    )


def _change_in(connection: "Connection", tool: BoundTool, pinned: bool) -> str:
    """What has become of the tool since its run was planned, if that keeps a call from it."""
    if (offered := connection.listing.tools.get(own_name(tool))) is None:
        return "no longer offers"
    has_changed = offered.input_schema_json != tool.definition.input_schema_json
    return "has changed the schema of" if pinned and has_changed else ""


def _left_out(server: str, reasons: Mapping[str, str]) -> list[str]:
    return [f"MCP server {server!r}: {name[:200]!r} is left out: {reason}" for name, reason in reasons.items()]
