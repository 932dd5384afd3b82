"""Requests that outlive a broken connection: what is tried again, and for how long."""

import asyncio
import random
import re
import time
from collections.abc import AsyncIterator, Coroutine
from contextvars import Context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire._bearer import Bearer
from turnwire._multiplex import CARRIED, Multiplexer
from turnwire._tracing import Tracing
from turnwire._wire import Stream, TwoWayStream, Wire
from turnwire.errors import TurnwireError, client_closed

M = TypeVar("M", bound=Message)

RPC_FAILURES = (grpc.RpcError, TurnwireError)
"""The second is for a token function that fails."""
QUICK_CALL_SECONDS = 60.0
PROBE_SECONDS = 5.0
MAX_FRAME_BYTES = 32 << 20
"""An after-hook is shown a whole result."""
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # Despite its name, the deadline for connecting.
    ("grpc.use_local_subchannel_pool", 1),  # A new client does not inherit another's backoff.
)
# gRPC tells these apart only in words.
NEVER_SENT = re.compile("failed to connect|errors resolving|resolution failed|lookup failed")
# How gRPC's libraries and proxies report a broken connection. An error from the server itself has a reason.
_BROKEN = {grpc.StatusCode[name] for name in ("CANCELLED", "INTERNAL", "UNKNOWN", "ABORTED", "DEADLINE_EXCEEDED")}


@dataclass(frozen=True)
class Tls:
    """PEM data or paths. With no `root_certificates`, gRPC's public roots are trusted."""

    root_certificates: bytes | str | Path | None = None
    certificate: bytes | str | Path | None = None
    private_key: bytes | str | Path | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        if (self.certificate is None) != (self.private_key is None):
            raise ValueError("a client certificate and its private key must be given together")
        pems = (self.root_certificates, self.private_key, self.certificate)
        return grpc.ssl_channel_credentials(*(Path(p).read_bytes() if isinstance(p, str | Path) else p for p in pems))


def open_channel(api: Any, address: str, tls: Tls | None, **extra: object) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    if tls:
        return api.secure_channel(address, tls.credentials(), CHANNEL_OPTIONS, **extra)
    return api.insecure_channel(address, CHANNEL_OPTIONS, **extra)


class Connection:
    """Sends requests to one server, and tries them again while it cannot be reached."""

    def __init__(
        self, wire: Wire, bearer: Bearer, address: str, reconnect_timeout: float, tracing: Tracing | None
    ) -> None:
        self._wire = wire
        self.bearer = bearer
        self.address = address
        self.reconnect_timeout = reconnect_timeout
        self.tracing = tracing
        self.reached = False
        self.closed = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._multiplexer = Multiplexer(self.spawn, tracing)

    @property
    def wire(self) -> Wire:
        if self.closed:
            raise client_closed()
        return self._wire

    async def listen(self, request: Message) -> Stream:
        metadata = await self.bearer.metadata()
        if type(request) in CARRIED:
            return self._multiplexer.begin(self.wire, request, metadata)
        return self.wire.listen(request, metadata)

    async def host(self) -> TwoWayStream:
        metadata = await self.bearer.metadata()
        return self.wire.converse(pb.HostRequest, metadata)

    async def _unary(self, request: Message, timeout: float | None) -> Any:
        if type(request) not in CARRIED:
            metadata = await self.bearer.metadata()
            return await self.wire.unary(request, metadata, timeout)
        stream = await self.listen(request)
        try:
            async with asyncio.timeout(timeout):
                return await stream.read()
        except TimeoutError:
            raise TurnwireError(f"no answer came in {timeout:g} s", grpc.StatusCode.DEADLINE_EXCEEDED) from None
        finally:
            stream.cancel()

    async def call(
        self,
        request: Message,
        response: type[M],
        *,
        timeout: float | None = QUICK_CALL_SECONDS,
        repeatable: bool = True,
    ) -> M:
        """A request that is not `repeatable` is tried again only if it cannot have been sent."""
        backoff = Backoff(self, self.reconnect_timeout)
        while True:
            try:
                answer: M = await self._unary(request, timeout)
            except RPC_FAILURES as failure:
                error = TurnwireError.from_rpc(failure)
                if timeout is not None and error.code is grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise error from None
                if timeout is None and await self._was_cut_by_a_proxy(error):
                    backoff.succeeded()
                await backoff.wait_or_raise(error, repeatable)
            else:
                self.reached = True
                return answer

    async def _was_cut_by_a_proxy(self, error: TurnwireError) -> bool:
        """Whether a long wait was cut though the server is there. That is no outage, however often it happens."""
        if error.reason or self.closed or NEVER_SENT.search(error.message):
            return False
        try:
            await self._unary(pb.GetRunRequest(), PROBE_SECONDS)
        except grpc.RpcError as failure:
            return bool(TurnwireError.from_rpc(failure).reason)  # Only the server can have refused it so.
        except TurnwireError:
            return False
        return True

    async def pages(self, request: Any, response: type[Message], field: str) -> AsyncIterator[Any]:
        while True:
            page: Any = await self.call(request, response)
            for item in getattr(page, field):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def spawn(self, work: Coroutine[Any, Any, None], context: Context | None = None) -> asyncio.Task[None]:
        """Starts a task that ends with the client."""
        task = asyncio.get_running_loop().create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        self.closed = True
        tasks = self._tasks - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=5)
        await self._wire.close()


class Backoff:
    """The waits of one request or stream through an outage."""

    def __init__(self, connection: Connection, patience: float) -> None:
        self._connection = connection
        self._patience = patience
        self._failures = 0
        self._token_failures = 0
        self._first_failure = self._first_token_failure = self._last_try = time.monotonic()

    def succeeded(self) -> None:
        self._connection.reached = True
        self._failures = 0

    async def wait_or_raise(self, error: TurnwireError, repeatable: bool = True) -> None:
        connection = self._connection
        now = time.monotonic()
        if connection.closed:
            raise client_closed() from None
        if connection.bearer.function and error.reason in ("TOKEN_EXPIRED", "TOKEN_FAILED"):
            await self._wait_for_a_token(error, repeatable)
            return
        self._token_failures = 0
        if error.retry_after is not None:
            await self._wait_as_told(error, error.retry_after)
            return
        if error.code is not grpc.StatusCode.UNAVAILABLE and (error.reason or error.code not in _BROKEN):
            raise error from None
        if error.reason or not NEVER_SENT.search(error.message):
            connection.reached = True
            if not repeatable:
                raise error from None
            if now - self._last_try > 10:  # It was working, with nothing to say.
                self._failures = 0
        if not self._failures:
            self._first_failure = now
        if not connection.reached or now - self._first_failure >= self._patience:
            raise (error if error.reason else unreachable(connection.address, error.message)) from None
        await asyncio.sleep(min(0.05 * 2 ** min(self._failures, 4), 0.4) * random.uniform(0.5, 1))
        self._failures += 1
        self._last_try = time.monotonic()

    async def _wait_for_a_token(self, error: TurnwireError, repeatable: bool) -> None:
        """Even a host gives up on a function that has no good token, since its owner must hear of that."""
        connection = self._connection
        connection.reached |= error.reason == "TOKEN_EXPIRED"
        if error.reason == "TOKEN_EXPIRED" and not error.field:  # The token was good when the request began.
            if not repeatable:
                raise error from None
            self._failures = self._token_failures = 0
        now = time.monotonic()
        if not self._token_failures:
            self._first_token_failure = now
        is_late = self._token_failures and now - self._first_token_failure >= connection.reconnect_timeout
        if is_late or not connection.reached:
            raise error from error.__cause__
        await asyncio.sleep(0.025 * 2 ** min(self._token_failures, 6) * random.uniform(1, 1.5))
        self._token_failures += 1
        self._last_try = time.monotonic()

    async def _wait_as_told(self, refusal: TurnwireError, seconds: float) -> None:
        """The server did nothing, and named a time to come back. Callers that it refused together spread out."""
        self._connection.reached = True
        now = time.monotonic()
        if not self._failures:
            self._first_failure = now
        if now + seconds - self._first_failure > self._patience:
            raise refusal from None
        await asyncio.sleep(seconds * random.uniform(1, 1.5))
        self._failures += 1
        self._last_try = time.monotonic()


def unreachable(address: str, cause: str) -> TurnwireError:
    message = f"cannot reach a Turnwire server at {address}: {cause.rpartition('last error: ')[2]}"
    if address.startswith(("http://", "https://")):
        message += "; write the address as HOST:PORT, with no http:// or https://"
    elif "Socket closed" in cause:
        message += "; if the server is up, it may want TLS or a client certificate"
    return TurnwireError(message, grpc.StatusCode.UNAVAILABLE, "UNREACHABLE")
