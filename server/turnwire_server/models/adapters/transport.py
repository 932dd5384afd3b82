"""One streamed HTTP exchange, within its deadlines."""

import asyncio
from contextlib import suppress
from functools import cached_property, partial

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from turnwire import v1 as pb
from turnwire_server.models.adapters.body import BodyReader
from turnwire_server.models.adapters.connections import Connections, proxy_for
from turnwire_server.models.adapters.stream_parser import StreamParser
from turnwire_server.models.errors import classify_response
from turnwire_server.models.interface import ModelError, Reply
from turnwire_server.models.settings import ProviderSettings
from turnwire_server.util.clock import Clock

Headers = CIMultiDict[str]

MAX_ERROR_BYTES = 64 << 10
LINGER_SECONDS = 1
"""How long a body may stay open after its last event. Reading it to the end keeps the connection."""
_REOPENINGS = 3
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_HEADERS = {
    "content-type": "application/json",
    "accept": "text/event-stream",
    "accept-encoding": "identity",
    "user-agent": "turnwire",
}


class Endpoint:
    """A provider's address, with the headers and deadlines that its settings give every request."""

    def __init__(self, connections: Connections, settings: ProviderSettings, clock: Clock) -> None:
        self._base = URL(settings.base_url or "")
        self._headers = {name: value.get_secret_value() for name, value in settings.headers.items()}
        self._timeout = aiohttp.ClientTimeout(connect=settings.connect_seconds, sock_connect=settings.connect_seconds)
        self._connections = connections
        self._settings = settings
        self._clock = clock
        self._kept_alive = 0

    def url(self, path: str) -> URL:
        """`base_url` with the path added before its query, unless it already ends so."""
        whole_path = self._base.raw_path.rstrip("/").removesuffix(path) + path
        return self._base.with_path(whole_path, encoded=True, keep_query=True)

    def headers(self, credentials: dict[str, str]) -> Headers:
        headers = Headers(_HEADERS | credentials | self._headers)
        if "anthropic-beta" in credentials.keys() & self._headers.keys():
            headers["anthropic-beta"] += f",{credentials['anthropic-beta']}"
        return headers

    async def exchange(self, url: URL, headers: Headers, body: bytes, parser: StreamParser) -> Reply:
        """The caller sets the deadline for the whole reply."""
        try:
            async with asyncio.timeout(None) as deadline:
                watchdog = _Watchdog(deadline, self._settings.idle_seconds, parser)
                try:
                    async with await self._open(url, headers, body) as response:
                        del body  # It holds the whole history, and the reply may take minutes.
                        if response.status >= 300:
                            self._kept_alive += 1
                            raise await self._refusal(response)
                        source, take = self._connections.socket_of(response), partial(_feed, parser, watchdog)
                        await BodyReader(response.content, source, take, parser.listener).read()
                        self._kept_alive += 1
                finally:
                    watchdog.stop()
        except _BROKEN as error:
            if not parser.done:
                raise self._broken(error, deadline.expired()) from None
        return parser.finish()

    @cached_property
    def _proxy(self) -> URL | None:
        return proxy_for(self._base)

    async def _open(self, url: URL, headers: Headers, body: bytes) -> aiohttp.ClientResponse:
        reopenings = min(self._kept_alive, _REOPENINGS)
        while True:
            self._kept_alive = max(self._kept_alive - 1, 0)
            try:
                return await self._connections.session.post(
                    url, headers=headers, data=body, allow_redirects=False, proxy=self._proxy, timeout=self._timeout
                )
            except aiohttp.ClientConnectionError as error:
                # An idle connection that the other end has dropped looks alive until it is used.
                if not reopenings or isinstance(error, aiohttp.ClientConnectorError | TimeoutError):
                    raise
                reopenings -= 1

    async def _refusal(self, response: aiohttp.ClientResponse) -> ModelError:
        body = b""
        with suppress(*_BROKEN):  # The status says enough if the body never comes.
            async with asyncio.timeout(min(self._settings.connect_seconds, self._settings.idle_seconds / 2)):
                while len(body) <= MAX_ERROR_BYTES and (chunk := await response.content.read(MAX_ERROR_BYTES)):
                    body += chunk
        error = classify_response(response.status, response.headers, body, self._clock.now())
        if response.status == 400 and not body and self._settings.quirks.bare_400_is_overflow:
            error.cause = pb.FAILURE_CAUSE_CONTEXT_OVERFLOW
        return error

    def _broken(self, error: Exception, silent: bool) -> ModelError:
        place = self._base.host_port_subcomponent
        if silent:
            return ModelError(
                pb.FAILURE_CAUSE_TIMEOUT, f"{place} sent no content for {self._settings.idle_seconds:g} s"
            )
        if isinstance(error, aiohttp.ServerTimeoutError):
            return ModelError(
                pb.FAILURE_CAUSE_TIMEOUT, f"no connection to {place} in {self._settings.connect_seconds:g} s"
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return ModelError(pb.FAILURE_CAUSE_TRANSPORT, f"the proxy refused to reach {place}: {error.status}")
        if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
            return ModelError(pb.FAILURE_CAUSE_BAD_RESPONSE, f"{place} did not answer in HTTP: {error.message}")
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        return ModelError(pb.FAILURE_CAUSE_TRANSPORT, f"the connection to {place} failed: {cause}")


def _feed(parser: StreamParser, watchdog: "_Watchdog", chunk: bytes) -> bool:
    """Returns whether more of the reply is to come."""
    if parser.done:
        return False
    size = parser.size
    parser.feed(chunk)
    if parser.done:
        watchdog.expire_in(LINGER_SECONDS)
        return False
    if parser.size != size or parser.is_thinking:
        watchdog.heard_at = watchdog.now()
    return True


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
