"""Checks each HTTP request's host, origin, media type and size, since any page in a browser can reach this port."""

import asyncio
import ipaddress
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from grpc import StatusCode
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnwire_server.api.grpc.listener import split_address
from turnwire_server.api.http.responses import error_response
from turnwire_server.api.http.settings import HttpSettings
from turnwire_server.api.intake import MAX_REQUEST_BYTES
from turnwire_server.api.refusals import FAULTS, as_refused
from turnwire_server.util.errors import Refused, forbidden, over_limit, shutting_down

BODY_SECONDS = 120
STALL_SECONDS = 15
SLOWEST_BYTES_A_SECOND = 16 << 10
"""A body holds room that others may wait for, so it may fall only `STALL_SECONDS` behind this rate."""
MAX_VALUES = 200_000
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
MEDIA_TYPES = ("application/json", "application/proto", "application/connect+json", "application/connect+proto")
"""A browser sends none of these to another origin without asking it first."""
_DEFAULT_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}


def media_type(headers: Headers) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


def unsupported_media_type(accepted: Sequence[str]) -> Refused:
    problem = f"send the header Content-Type: {' or '.join(accepted)}"
    return Refused(StatusCode.INVALID_ARGUMENT, "UNSUPPORTED_MEDIA_TYPE", problem)


def checked_json(data: bytes) -> bytes:
    """The body less any BOM. Millions of tiny values fit in the limit on size, and would stall every run."""
    if data.count(b",") > MAX_VALUES:
        outside_strings = _STRING.sub(b"", data, count=2 * MAX_VALUES)
        if outside_strings.count(b",") > MAX_VALUES:
            problem = f"the request is over the limit of {MAX_VALUES:,} JSON values"
            raise Refused(StatusCode.RESOURCE_EXHAUSTED, "BODY_TOO_LARGE", problem)
    return data.removeprefix(b"\xef\xbb\xbf")


class RequestChecks:
    """Middleware that checks and bounds a request, answers a refusal, and cancels a route whose client has gone."""

    def __init__(self, app: ASGIApp, settings: HttpSettings, max_open_requests: int) -> None:
        self.draining = False
        self._app = app
        self._hosts = ["localhost", "*.localhost", *settings.allowed_hosts]
        if settings.http_listen:
            self._hosts.append(split_address(settings.http_listen)[0].lower())
        if settings.public_url:
            self._hosts.append(urlsplit(settings.public_url).hostname or "")
        self._origins = settings.cors_origins
        self._max_open_requests = max_open_requests
        self._open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(receive, send)
        self._open_requests += 1
        try:
            headers = Headers(scope=scope)
            self._check_source(headers)
            self._check_capacity()
            if scope["method"] not in ("GET", "HEAD"):
                _check_body(headers)
            await exchange.run(self._app, scope)
        except FAULTS as fault:
            error = as_refused(fault)
            if not exchange.responding:
                await error_response(error)(scope, receive, exchange.send)
        finally:
            self._open_requests -= 1

    def _check_source(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        # A page can point a name of its own at this machine, and so become the same origin. It cannot own an address.
        if not (_is_address(name) or any(fnmatchcase(name, pattern) for pattern in self._hosts)):
            raise forbidden(f"this server does not answer to the host {name[:200]!r}; add it to allowed_hosts")
        if (origin := headers.get("origin")) is not None:
            if origin.lower() not in (f"http://{host}", f"https://{host}", *self._origins):
                raise forbidden(f"pages at {origin[:200]!r} may not call this server; add the origin to cors_origins")
        elif (
            headers.get("sec-fetch-site") in ("cross-site", "same-site") and headers.get("sec-fetch-dest") != "document"
        ):
            raise forbidden("a page at another origin may link to this server, and not load from it")

    def _check_capacity(self) -> None:
        if self.draining:
            raise shutting_down()
        if self._open_requests > self._max_open_requests:
            raise over_limit(f"this server already has its limit of {self._max_open_requests} open HTTP requests")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _check_body(headers: Headers) -> None:
    if media_type(headers) not in MEDIA_TYPES:
        raise unsupported_media_type(MEDIA_TYPES)
    check_size(int(headers.get("content-length", 0)))


def check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        problem = f"the request is over the limit of {MAX_REQUEST_BYTES >> 20} MiB"
        raise Refused(StatusCode.RESOURCE_EXHAUSTED, "BODY_TOO_LARGE", problem)


class _Exchange:
    """One request and its response. It alone listens to the client, so that it hears a disconnect."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.responding = False
        self._receive = receive
        self._send = send
        self._pieces: asyncio.Queue[Message] = asyncio.Queue(1)
        self._size = 0
        self._seconds = 0.0
        """Spent waiting for the body. A wait for room does not count."""

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            async with asyncio.timeout(None) as connected:
                listening = asyncio.create_task(self._listen(connected))
                try:
                    await app(scope, self._next_piece, self.send)
                finally:
                    listening.cancel()
        except TimeoutError:
            if not connected.expired():
                raise

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.responding = True
            headers = MutableHeaders(scope=message)
            for name, value in _DEFAULT_HEADERS.items():
                headers.setdefault(name, value)
        await self._send(message)

    async def _listen(self, connected: asyncio.Timeout) -> None:
        while (message := await self._receive())["type"] == "http.request":
            await self._pieces.put(message)
        connected.reschedule(0)

    async def _next_piece(self) -> Message:
        loop = asyncio.get_running_loop()
        began = loop.time()
        allowed = min(BODY_SECONDS, STALL_SECONDS + self._size / SLOWEST_BYTES_A_SECOND)
        try:
            async with asyncio.timeout(min(allowed - self._seconds, STALL_SECONDS)):
                message = await self._pieces.get()
        except TimeoutError:
            problem = f"the request's body stalled, or did not arrive within {BODY_SECONDS} s"
            raise Refused(StatusCode.DEADLINE_EXCEEDED, "BODY_TOO_SLOW", problem) from None
        self._seconds += loop.time() - began
        self._size += len(message.get("body", b""))
        check_size(self._size)
        return message
