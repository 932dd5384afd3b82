"""The SDK's three transports, set up so that a failure can be noticed and explained."""

import asyncio
import json
import logging
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCRequest

from turnwire import library_logs
from turnwire_server.schemas import digits
from turnwire_server.tools.mcp import parser
from turnwire_server.tools.mcp.pause import RateLimitPause
from turnwire_server.tools.mcp.settings import McpServerSettings

MAX_EVENT_BYTES = 48 << 20
"""The longest result, as text and again as structured content."""

log = logging.getLogger(__name__)

# The SDK logs tracebacks for faults that we report in words. It makes the second logger only for a sign-in.
for noisy in ("mcp", "mcp.client.oauth", "client"):
    library_logs.quiet(noisy, logging.CRITICAL)

parser.install()


@dataclass(eq=False)
class Exchange:
    """What is known of one call, beyond what the SDK tells of its failure."""

    began: bool = False
    """The server has reported progress, asked a question in flight, or answered an earlier round of this delivery."""
    was_taken: bool = False
    """Its request got a status of success, so a later failure is in reading the answer."""
    declined_form: bool = False
    """It is an approved call, and its server asked for more values."""
    status: "HttpStatus | None" = None
    """The error status that its latest request got."""


exchange: ContextVar[Exchange] = ContextVar("exchange")
"""The SDK sends each request in the context of the task that made it."""


class HttpStatus(httpx2.RequestError):
    """An error status, in answer to a message that was posted."""

    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"HTTP {response.status_code} {response.reason_phrase}", request=response.request)
        self.response = response


def never_ran(cause: BaseException | None) -> bool:
    """Whether this failure proves that the server did not take the call. A GET only resumes one that it took."""
    refused = isinstance(cause, HttpStatus) and cause.response.is_client_error and status_of(cause) != 408
    unsent = refused or isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
    return unsent and isinstance(cause, httpx2.RequestError) and cause.request.method == "POST"


@asynccontextmanager
async def http(settings: McpServerSettings, auth: httpx2.Auth | None, pause: RateLimitPause) -> AsyncIterator[Any]:
    async with (
        _HttpClient(settings, auth, pause) as client,
        streamable_http_client(
            settings.full_url, http_client=client, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
        ) as (incoming, outgoing),
    ):
        yield incoming, _Outgoing(outgoing)


@asynccontextmanager
async def sse(
    settings: McpServerSettings,
    auth: httpx2.Auth | None,
    pause: RateLimitPause,
    on_end: Callable[[], None],
    on_failure: Callable[[Exception], None],
) -> AsyncIterator[Any]:
    """The old transport. The SDK tells nobody of a message that it could not send, so `on_failure` does."""

    def new_client(*_: object, **__: object) -> httpx2.AsyncClient:
        return _HttpClient(settings, auth, pause, on_failure)

    transport = sse_client(settings.full_url, httpx_client_factory=new_client, max_sse_event_size=MAX_EVENT_BYTES)
    async with transport as (incoming, outgoing):
        yield _Watched(incoming, on_end), _Outgoing(outgoing)


class _HttpClient(httpx2.AsyncClient):
    """Raises `HttpStatus` where the SDK would drop the status, and pass off a gateway's timeout as the tool's error."""

    def __init__(
        self,
        settings: McpServerSettings,
        auth: httpx2.Auth | None,
        pause: RateLimitPause,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        super().__init__(
            headers={name: value.get_secret_value().strip() for name, value in settings.headers.items()},
            auth=auth,
            # The loop sets each call's deadline, and bounds how many there are.
            timeout=httpx2.Timeout(None, connect=settings.connect_timeout_seconds),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        )
        self._pause = pause
        self._on_failure = on_failure

    def build_request(self, method: str, url: httpx2.URL | str, **options: Any) -> httpx2.Request:
        message = options.get("json")
        if not isinstance(message, dict) or message.get("method") != "tools/call":
            return super().build_request(method, url, **options)
        # The newest protocol repeats some arguments in headers.
        headers = {name: value.removeprefix(digits.MARK) for name, value in (options.get("headers") or {}).items()}
        options["headers"] = {"content-type": "application/json", **headers}
        options["content"] = digits.unmarked(json.dumps(options.pop("json"), ensure_ascii=False, separators=(",", ":")))
        options["extensions"] = {**(options.get("extensions") or {}), "exchange": exchange.get()}
        return super().build_request(method, url, **options)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        call: Exchange = request.extensions.get("exchange") or Exchange()
        call.status = None
        try:
            response = await super().send(request, **options)
            call.was_taken = response.is_success
            if response.status_code == 429:
                self._pause.extend(response.headers)
            if response.is_error and request.method == "POST":
                call.status = HttpStatus(response)
                # The old transport reads no answer from a POST, whatever its body.
                if self._on_failure or await _is_transport_error(response):
                    await response.aclose()
                    raise call.status
        except httpx2.RequestError as error:
            if self._on_failure and request.method == "POST":
                self._on_failure(error)
            raise
        return response


async def _is_transport_error(response: httpx2.Response) -> bool:
    request = response.request
    # Older servers refuse the version probe in any way they like, and the SDK then tries the older handshake.
    if request.headers.get("mcp-method") == "server/discover":
        return response.status_code == 429
    # Only servers without sessions give a call's own error an error status.
    return MCP_SESSION_ID in request.headers or b'"jsonrpc"' not in await response.aread()


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind a failure, if it has one."""
    if isinstance(error, HttpStatus | httpx2.HTTPStatusError):
        return error.response.status_code
    return status_of(error.__cause__) if error else None


@asynccontextmanager
async def stdio(
    command: str, settings: McpServerSettings, stderr: deque[str], on_exit: Callable[[], None]
) -> AsyncIterator[Any]:
    """Start the server. The last lines of its stderr are kept in `stderr`, and never reach our terminal."""
    parameters = StdioServerParameters(
        command=os.path.expanduser(command),
        args=list(settings.args),
        env={name: value.get_secret_value() for name, value in settings.env.items()},
        cwd=settings.cwd,
    )
    if settings.cwd and not settings.cwd.is_dir():
        raise NotADirectoryError(f"its cwd, {settings.cwd}, is not a folder")
    read_end, write_end = os.pipe()

    def drain() -> None:
        with open(read_end, encoding="utf-8", errors="replace") as pipe:
            while line := pipe.readline(4096):
                if line := settings.redact(line.strip()):
                    stderr.append(line)
                    log.debug("%s: %r", command, line)

    reader = threading.Thread(target=drain, daemon=True)
    reader.start()
    try:
        with open(write_end, "w") as errlog:
            async with stdio_client(parameters, errlog) as (incoming, outgoing):
                yield _Watched(incoming, on_exit), _Outgoing(outgoing)
    finally:
        await asyncio.to_thread(reader.join, 0.5)


class _Watched:
    """A stream of messages that tells when it ends. The SDK itself tells only the next call."""

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._on_end = on_end

    async def __aiter__(self) -> AsyncIterator[Any]:
        async for message in self._stream:
            yield message
        self._on_end()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stream.aclose()


class _Outgoing:
    """A stream of messages to the server, which keeps the digits of a call's numbers."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def send(self, item: SessionMessage) -> None:
        request = item.message
        if isinstance(request, JSONRPCRequest) and request.method == "tools/call":
            item = replace(item, message=_ExactRequest.model_construct(request.model_fields_set, **dict(request)))
        await self._stream.send(item)

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class _ExactRequest(JSONRPCRequest):
    """Over stdio a message writes itself. Over HTTP, `_HttpClient` does."""

    def model_dump_json(self, **options: Any) -> str:
        return digits.unmarked(super().model_dump_json(**options))
