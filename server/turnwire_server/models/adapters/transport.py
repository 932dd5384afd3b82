"""One streamed HTTP exchange, within its deadlines."""

import asyncio
from contextlib import suppress
from functools import cached_property

import aiohttp
import httpx
from httpx_aiohttp import HttpxAiohttpClient
from httpx_aiohttp.transport import AiohttpResponseStream

from turnwire import v1 as pb
from turnwire_server.clock import Clock
from turnwire_server.models.adapters.stream_parser import StreamParser
from turnwire_server.models.errors import classify_response
from turnwire_server.models.interface import ModelError, Reply
from turnwire_server.models.settings import ProviderSettings

MAX_ERROR_BYTES = 64 << 10
LINGER_SECONDS = 1
"""How long a body may stay open after its last event. Reading it to the end keeps the connection."""
_REOPENINGS = 3
_BROKEN = (httpx.TransportError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_HEADERS = {
    "content-type": "application/json",
    "accept": "text/event-stream",
    "accept-encoding": "identity",
    "user-agent": "turnwire",
}


class Client(HttpxAiohttpClient):
    def __init__(self) -> None:
        super().__init__(limits=httpx.Limits(max_connections=None, keepalive_expiry=60))

    def transport_for(self, url: httpx.URL) -> httpx.AsyncBaseTransport:
        """Direct or by proxy. `send` would add cookies, auth flows and a wrapper around every read."""
        return self._transport_for_url(url)


class Connections:
    """The one pool of connections. It is made when first needed, since loading certificates is slow."""

    @cached_property
    def client(self) -> Client:
        try:
            return Client()
        except (ValueError, OSError, httpx.InvalidURL) as error:
            problem = f"the proxy or certificate variables cannot be used ({type(error).__name__})"
            raise ModelError(pb.FAILURE_CAUSE_INVALID_REQUEST, problem) from None

    async def close(self) -> None:
        if client := vars(self).pop("client", None):
            await client.aclose()


class Endpoint:
    def __init__(self, connections: Connections, settings: ProviderSettings, clock: Clock) -> None:
        self._base = httpx.URL(settings.base_url or "")
        self._headers = {name: value.get_secret_value() for name, value in settings.headers.items()}
        self._extensions = {"timeout": {"connect": settings.connect_seconds}}
        self._connections = connections
        self._settings = settings
        self._clock = clock
        self._kept_alive = 0

    def url(self, path: str) -> httpx.URL:
        """`base_url` with the path added before its query, unless it already ends so."""
        base_path = self._base.raw_path.decode().partition("?")[0]
        return self._base.copy_with(path=base_path.rstrip("/").removesuffix(path) + path)

    def headers(self, credentials: dict[str, str]) -> httpx.Headers:
        headers = httpx.Headers(_HEADERS | credentials | self._headers)
        if "anthropic-beta" in credentials.keys() & self._headers.keys():
            headers["anthropic-beta"] += f",{credentials['anthropic-beta']}"
        return headers

    async def exchange(self, url: httpx.URL, headers: httpx.Headers, body: bytes, parser: StreamParser) -> Reply:
        """The caller sets the deadline for the whole reply."""
        # Given a stream, httpx leaves the headers alone, and aiohttp adds Host and Content-Length.
        stream = httpx.ByteStream(body)
        request = httpx.Request("POST", url, headers=headers, stream=stream, extensions=self._extensions)
        request.read()
        try:
            async with asyncio.timeout(None) as deadline:
                watchdog = _Watchdog(deadline, self._settings.idle_seconds, parser)
                try:
                    await self._read(await self._open(request), parser, watchdog)
                finally:
                    watchdog.stop()
        except _BROKEN as error:
            if not parser.done:
                raise self._broken(error, deadline.expired()) from None
        return parser.finish()

    async def _open(self, request: httpx.Request) -> httpx.Response:
        transport = self._connections.client.transport_for(request.url)
        reopenings = min(self._kept_alive, _REOPENINGS)
        while True:
            self._kept_alive = max(self._kept_alive - 1, 0)
            try:
                return await transport.handle_async_request(request)
            except httpx.ConnectError as error:
                # An idle connection that the other end has dropped looks alive until it is used.
                if not reopenings or isinstance(error.__cause__, aiohttp.ClientConnectorError):
                    raise
                reopenings -= 1

    async def _read(self, response: httpx.Response, parser: StreamParser, watchdog: "_Watchdog") -> None:
        stream = response.stream
        assert isinstance(stream, AiohttpResponseStream)
        # The stream's own iterator wraps each read in two more layers, a tenth of the cost of a paced reply.
        content = stream._aiohttp_response.content
        receive = content.readany
        # Otherwise aiohttp restarts its parser for each buffered event, a tenth of the cost of a step.
        content._low_water_chunks = 2
        try:
            if response.status_code >= 300:
                self._kept_alive += 1
                raise await self._refusal(response, stream)
            size = 0
            now = watchdog.now
            while chunk := await receive():
                if parser.done:
                    continue
                parser.feed(chunk)
                if parser.done:
                    watchdog.expire_in(LINGER_SECONDS)
                elif parser.size != size or parser.is_thinking:
                    size = parser.size
                    watchdog.heard_at = now()
            self._kept_alive += 1
        finally:
            await stream.aclose()

    async def _refusal(self, response: httpx.Response, stream: httpx.AsyncByteStream) -> ModelError:
        body = b""
        with suppress(*_BROKEN):  # The status says enough if the body never comes.
            async with asyncio.timeout(min(self._settings.connect_seconds, self._settings.idle_seconds / 2)):
                async for chunk in stream:
                    if len(body := body + chunk) > MAX_ERROR_BYTES:
                        break
        error = classify_response(response.status_code, response.headers, body, self._clock.now())
        if response.status_code == 400 and not body and self._settings.quirks.bare_400_is_overflow:
            error.cause = pb.FAILURE_CAUSE_CONTEXT_OVERFLOW
        return error

    def _broken(self, error: Exception, silent: bool) -> ModelError:
        place = self._base.netloc.decode()
        if silent:
            return ModelError(
                pb.FAILURE_CAUSE_TIMEOUT, f"{place} sent no content for {self._settings.idle_seconds:g} s"
            )
        if isinstance(error, httpx.TimeoutException):
            return ModelError(
                pb.FAILURE_CAUSE_TIMEOUT, f"no connection to {place} in {self._settings.connect_seconds:g} s"
            )
        if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
            return ModelError(pb.FAILURE_CAUSE_BAD_RESPONSE, f"{place} did not answer in HTTP: {error.message}")
        cause = error.__cause__.os_error if isinstance(error.__cause__, aiohttp.ClientConnectorError) else error
        return ModelError(pb.FAILURE_CAUSE_TRANSPORT, f"the connection to {place} failed: {cause}")


class _Watchdog:
    """Expires a deadline after a silence. A read only notes the time, which is far cheaper than moving a timer."""

    def __init__(self, deadline: asyncio.Timeout, idle_seconds: float, parser: StreamParser) -> None:
        self._parser = parser
        self._loop = asyncio.get_running_loop()
        self._deadline = deadline
        self._idle_seconds = idle_seconds
        self._timer = self._loop.call_later(idle_seconds, self._check)
        self.now = self._loop.time
        self.heard_at = self.now()

    def expire_in(self, seconds: float) -> None:
        self.stop()
        if not self._deadline.expired():
            self._deadline.reschedule(self.now() + seconds)

    def stop(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        if self._parser.is_thinking and not self._parser.pings_while_thinking:
            self.heard_at = self.now()
        if (left := self.heard_at + self._idle_seconds - self.now()) > 0.001:
            self._timer = self._loop.call_later(left, self._check)
        else:
            self.expire_in(0)
