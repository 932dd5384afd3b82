"""One connection to one MCP server, from its start to its end.

The SDK cancels the task that entered it when its transport fails, so it lives in a task of its own. Callers only
wait on that task and on their calls' tasks, and never see those cancellations.
"""

import asyncio
import logging
import math
import shlex
import time
from collections import deque
from contextlib import AsyncExitStack
from contextvars import Context
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
import httpx2
from mcp import Client, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import ValidationError

from turnwire import v1 as pb
from turnwire_server.session.bound_tools import own_name
from turnwire_server.tools.mcp import convert, elicitation, listing, oauth, parser, refusals, transports
from turnwire_server.tools.mcp.pause import RateLimitPause
from turnwire_server.tools.mcp.questions import FORM_DECLINED, Questions, SentBack
from turnwire_server.tools.mcp.settings import McpServerSettings
from turnwire_server.tools.mcp.tokens import SentTokens
from turnwire_server.tools.mcp.user import Unauthorized, User
from turnwire_server.tools.source import Answered, Delivery, HandedBack, Lost, Outcome, Unreachable, Unsure, text_answer
from turnwire_server.util import long_work
from turnwire_server.util.retry_after import retry_after_in

RELIST_RETRY_SECONDS = 10.0
_CLIENT_INFO = types.Implementation(name="turnwire", version=version("turnwire"))

log = logging.getLogger(__name__)


class Connection:
    """A session with one MCP server, and the tools and instructions that it has listed."""

    def __init__(
        self, name: str, label: str, settings: McpServerSettings, pause: RateLimitPause, user: User | None
    ) -> None:
        self.listing = listing.ToolListing()
        self.instructions = ""
        self.uses_login = False
        """It acts as whoever ran `turnwire mcp login`."""
        self.settled: asyncio.Future[Unreachable | Unauthorized | None] = asyncio.get_running_loop().create_future()
        """Why it could not be opened, or None once it has opened."""
        self._name = name
        self._label = label
        self._settings = settings
        self._pause = pause
        self._user = user
        self._tokens = SentTokens()
        self._questions = Questions(name, settings, self._tokens.mask)
        self._client: Client | None = None
        self._retired = False
        self._tools_changed = False
        self._relisted: asyncio.Event | None = None
        self._calls: set[asyncio.Task[Outcome | Unauthorized]] = set()
        self._stderr: deque[str] = deque(maxlen=20)
        self._wake = asyncio.Event()
        self._scope = anyio.CancelScope()
        # It serves every run, so it must not carry the trace of the one that happened to start it.
        self.task = asyncio.create_task(self._run(), name=self._label, context=Context())

    @property
    def is_open(self) -> bool:
        return self._client is not None and not self._retired

    def call(self, delivery: Delivery, arguments: Any) -> asyncio.Task[Outcome | Unauthorized]:
        """Cancelling the task tells the server to stop."""
        exchange = transports.Exchange()
        task = asyncio.create_task(self._call(delivery, arguments, exchange))
        self._questions.follow(exchange, delivery, task)
        self._calls.add(task)
        task.add_done_callback(self._forget)
        return task

    async def refresh(self) -> None:
        """List the tools again if the list has outlived its `ttlMs`. Only the first to notice waits for that."""
        if time.monotonic() >= self.listing.fresh_until and not self._pause.seconds_left:
            self.listing.fresh_until = math.inf
            self._relisted = asyncio.Event()
            self._wake.set()
            await self._relisted.wait()

    def retire(self) -> None:
        """Take no more calls. Those in flight may still be answered."""
        self._retired = True
        self._wake.set()

    def close(self, cause: str) -> None:
        self._settle(cause)
        self._retired = True
        self._scope.cancel()
        if self._relisted:
            self._relisted.set()

    async def _run(self) -> None:
        timeout = self._settings.connect_timeout_seconds
        deadline = asyncio.get_running_loop().call_later(timeout, self.close, f"no answer within {timeout:g} s")
        try:
            with self._scope:
                async with AsyncExitStack() as stack:
                    client = await self._handshake(stack)
                    await self._list_tools(client)
                    deadline.cancel()
                    self.instructions = (client.instructions or "").strip()
                    self._client = client
                    self._settle("")
                    await self._serve(client)
        except Exception as error:
            if self._client:
                log.warning("%s was disconnected: %s", self._label, self._explain(error))
            if (refusal := self._as_unauthorized(_root(error))) is not None and not self.settled.done():
                self.settled.set_result(refusal)
            self._settle(self._explain(error))
        finally:
            deadline.cancel()
            self.close("the connection closed")
            for call in self._calls:
                call.cancel()

    async def _handshake(self, stack: AsyncExitStack) -> Client:
        settings = self._settings
        if settings.url:
            return await self._handshake_over_http(stack)
        process = partial(transports.stdio, str(settings.command), settings, self._stderr, self.retire)
        try:
            # The SDK would first probe for the newest protocol, which makes some older servers exit or hang.
            return await stack.enter_async_context(self._new_client(process(), mode="legacy"))
        except Exception as error:
            if type(_root(error)) is not MCPError:
                raise
        return await stack.enter_async_context(self._new_client(process()))

    async def _handshake_over_http(self, stack: AsyncExitStack) -> Client:
        auth = await oauth.authentication(self._settings, self._user)
        self.uses_login = self._user is None and self._settings.can_log_in and auth is not None
        auth = auth and self._tokens.watch(auth)
        refusal = None
        if self._settings.transport != "sse":
            try:
                return await stack.enter_async_context(
                    self._new_client(transports.http(self._settings, auth, self._pause))
                )
            except Exception as error:
                # This is how a server that has only the old transport answers.
                if transports.status_of(_root(error)) not in (400, 404, 405):
                    raise
                refusal = error
        try:
            transport = transports.sse(
                self._settings, auth, self._pause, self.retire, lambda error: self.close(self._explain(error))
            )
            return await stack.enter_async_context(self._new_client(transport, mode="legacy"))
        except Exception as error:
            if refusal and transports.status_of(_root(error)) != 401:
                raise refusal from None
            raise

    def _new_client(self, transport: Any, **options: Any) -> Client:
        # A result that breaks its output schema is still the only record of what the tool did.
        return Client(
            transport,
            client_info=_CLIENT_INFO,
            message_handler=self._notified,
            middleware=[listing.sift, self._questions.intercept, self._tokens.mask_results],
            elicitation_callback=self._questions.elicit,
            elicitation_capabilities=elicitation.capabilities(self._questions.knows_user),
            cache=None,
            validate_tool_results=False,
            **options,
        )

    async def _serve(self, client: Client) -> None:
        while self._calls or not self._retired:
            await self._wake.wait()
            self._wake.clear()
            if (self._tools_changed or self._relisted) and not self._retired:
                await self._list_again(client)
        # Saying goodbye to an HTTP server has a deadline only when cancelled.
        self._scope.cancel()

    async def _list_tools(self, client: Client) -> None:
        self._tools_changed = False
        self.listing = await listing.read(client, self._settings)

    async def _list_again(self, client: Client) -> None:
        is_known_to_be_wrong = self._tools_changed
        self.listing.fresh_until = math.inf
        try:
            with anyio.fail_after(self._settings.connect_timeout_seconds):
                await self._list_tools(client)
        except (MCPError, OAuthError, ValueError, TimeoutError):
            self.listing.fresh_until = time.monotonic() + RELIST_RETRY_SECONDS
            if is_known_to_be_wrong:
                self.retire()
        if self._relisted:
            self._relisted.set()
            self._relisted = None

    async def _notified(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._tools_changed = True
            self._wake.set()

    async def _call(self, delivery: Delivery, arguments: Any, exchange: transports.Exchange) -> Outcome | Unauthorized:
        name = own_name(delivery.tool)
        transports.exchange.set(exchange)

        async def report(progress: float, total: float | None, message: str | None) -> None:
            exchange.began = True
            delivery.progress(self._tokens.mask(convert.progress(progress, total, message)))

        if self._client is None or self._retired:
            return Unreachable(f"{self._label} is not connected")
        try:
            result = await self._client.call_tool(
                name,
                arguments,
                progress_callback=report,
                input_responses={key: elicitation.response(each) for key, each in delivery.answers.by_key.items()}
                or None,
                request_state=delivery.answers.state,
                meta=_identity(delivery) if self._settings.send_identity else None,
            )
            output = await long_work.run(partial(convert.output, result), on_thread=convert.is_large(result))
            if exchange.declined_form:
                output.content.add(text=FORM_DECLINED)
            return Answered(output)
        except SentBack as sent_back:
            return sent_back.asks
        except asyncio.CancelledError:
            # Over the old transport, an error status ends the connection and its calls with it.
            if exchange.status and self._retired:
                return self._failure(name, exchange.status, exchange)
            raise
        except Exception as error:
            if visits := refusals.visits_in(error):
                return await refusals.after_visits(visits, self._label, self._questions, delivery)
            return self._failure(name, error, exchange)

    def _failure(self, name: str, error: Exception, exchange: transports.Exchange) -> Outcome | Unauthorized:
        """Only a refusal shows that the tool did not run. A proxy may give any other error after it has."""
        broke = isinstance(error, OAuthError | transports.HttpStatus) or _is_disconnection(error)
        cause = self._explain((broke and exchange.status) or error)
        text = f"{self._label}: {cause}"
        if exchange.status:
            refused = transports.never_ran(exchange.status)
        else:
            refused = (isinstance(error, OAuthError) and not exchange.was_taken) or transports.never_ran(
                error.__cause__
            )
        is_limited = transports.status_of(exchange.status) == 429
        if broke and not is_limited:
            self.retire()
        if not exchange.began:
            if refused and (refusal := self._as_unauthorized(error)) is not None:
                return refusal
            if refused and is_limited and exchange.status:
                headers = exchange.status.response.headers
                says_when = retry_after_in(headers, time.time()) or headers.get("retry-after") == "0"
                return HandedBack() if says_when else text_answer(text, is_error=True)
            if (refused or not exchange.status) and parser.calls_it_a_bad_request(error):
                return refusals.outcome_of(error, name, text)
            if refused and broke:
                return Unreachable(f"{self._label} did not take the call: {cause}")
            if refused:
                return text_answer(text, is_error=True)
        if broke and not exchange.status:
            return Lost(f"{self._label} was lost during the call: {cause}")
        return Unsure(pb.ToolOutput(content=[pb.Block(text=text)], is_error=True, in_doubt=True))

    def _as_unauthorized(self, error: BaseException) -> Unauthorized | None:
        if self._user is None or not isinstance(error, AuthorizationRequiredError):
            return None
        return Unauthorized(error.challenge.model_dump_json() if error.challenge else "")

    def _forget(self, call: asyncio.Task[Outcome | Unauthorized]) -> None:
        self._calls.discard(call)
        self._wake.set()
        if not call.cancelled():
            call.exception()  # Its caller may have left.

    def _settle(self, cause: str) -> None:
        if not self.settled.done():
            stderr_tail = " | ".join(self._stderr.copy())[-1000:]
            wrote = f"; it wrote {stderr_tail!r}" if stderr_tail else ""
            self.settled.set_result(Unreachable(f"{self._label} is unavailable: {cause}{wrote}") if cause else None)

    def _explain(self, error: BaseException) -> str:
        return str(self._tokens.mask(self._cause_of(error)))

    def _cause_of(self, error: BaseException) -> str:
        match error := _root(error):
            case AuthorizationRequiredError():
                return self._settings.redact(oauth.explain(error)) + self._login_advice()
            case OAuthError():
                return self._settings.redact(oauth.explain(error))
            case ConnectionClosedError() if self._settings.command:
                return "the process exited"
            case ConnectionClosedError() if error.__cause__:
                error = error.__cause__
            case httpx2.HTTPStatusError():
                error = transports.HttpStatus(error.response)
            case FileNotFoundError() if self._settings.command:
                return "the command was not found"
            case ValidationError():
                problem = error.errors()[0]
                return f"its answer is malformed: {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        advice = self._login_advice() if transports.status_of(error) == 401 else ""
        return self._settings.redact(str(error) or type(error).__name__) + advice

    def _login_advice(self) -> str:
        return f"; run `turnwire mcp login {shlex.quote(self._name)}`" if self._settings.can_log_in else ""


def _identity(delivery: Delivery) -> Any:
    call, tenant = delivery.call, delivery.attempt.tenant
    return {"io.turnwire/tenant": tenant, "io.turnwire/user_key": call.user_key, "io.turnwire/call_id": call.call_id}


def _root(error: BaseException) -> BaseException:
    return _root(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _is_disconnection(error: Exception) -> bool:
    # Servers also use the code of a closed connection, -32000, for errors of their own.
    return isinstance(error, ConnectionClosedError) or (
        isinstance(error, MCPError) and error.message.startswith(("Connection closed", "SSE stream failed"))
    )
