"""The SDK's three transports, set up so that a failure can be noticed and explained."""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Self

import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from turnwire_server.tools.mcp import broken_text
from turnwire_server.tools.mcp.settings import McpServerSettings

MAX_EVENT_BYTES = 32 << 20

log = logging.getLogger(__name__)

# The SDK logs tracebacks for faults that we report in words, and its HTTP client logs URLs, which may hold keys.
for noisy in ("mcp", "client", "httpx2"):
    logging.getLogger(noisy).setLevel(logging.CRITICAL)

broken_text.tolerate()


class HttpStatus(httpx2.RequestError):
    """An error status that is not a tool's own answer."""

    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"HTTP {response.status_code} {response.reason_phrase}", request=response.request)
        self.response = response


def never_ran(cause: BaseException | None) -> bool:
    """Whether this failure proves that the server did not take the call. A GET only resumes one that it took."""
    refused = isinstance(cause, HttpStatus) and cause.response.is_client_error and status_of(cause) != 408
    unsent = refused or isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
    return unsent and isinstance(cause, httpx2.RequestError) and cause.request.method == "POST"


@asynccontextmanager
async def http(settings: McpServerSettings, auth: httpx2.Auth | None) -> AsyncIterator[Any]:
    async with (
        _HttpClient(settings, auth) as client,
        streamable_http_client(
            settings.full_url, http_client=client, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


@asynccontextmanager
async def sse(
    settings: McpServerSettings,
    auth: httpx2.Auth | None,
    on_end: Callable[[], None],
    on_failure: Callable[[Exception], None],
) -> AsyncIterator[Any]:
    """The old transport. The SDK tells nobody of a message that it could not send, so `on_failure` does."""

    def new_client(*_: object, **__: object) -> httpx2.AsyncClient:
        return _HttpClient(settings, auth, on_failure)

    transport = sse_client(settings.full_url, httpx_client_factory=new_client, max_sse_event_size=MAX_EVENT_BYTES)
    async with transport as (incoming, outgoing):
        yield _Watched(incoming, on_end), outgoing


class _HttpClient(httpx2.AsyncClient):
    """Raises `HttpStatus` where the SDK would drop the status, and pass off a gateway's timeout as the tool's error."""

    def __init__(
        self,
        settings: McpServerSettings,
        auth: httpx2.Auth | None,
        on_failure: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        super().__init__(
            headers={name: value.get_secret_value().strip() for name, value in settings.headers.items()},
            auth=auth,
            # The loop sets each call's deadline, and bounds how many there are.
            timeout=httpx2.Timeout(None, connect=settings.connect_timeout_seconds),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        )
        self._on_failure = on_failure

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            response = await super().send(request, **options)
            if await _is_transport_error(response):
                await response.aclose()
                raise HttpStatus(response)
        except httpx2.RequestError as error:
            if request.method == "POST":
                self._on_failure(error)
            raise
        return response


async def _is_transport_error(response: httpx2.Response) -> bool:
    request = response.request
    # Older servers refuse the version probe in any way they like, and the SDK then tries the older handshake.
    if not response.is_error or request.method != "POST" or request.headers.get("mcp-method") == "server/discover":
        return False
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
                yield _Watched(incoming, on_exit), outgoing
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
