"""Tells from a tool's exception whether the tool may have taken effect all the same.

Libraries' classes are matched by name, so that the SDK imports none of them.
"""

import asyncio
import traceback
from collections.abc import Iterator
from contextlib import suppress

import grpc

from turnwire._connection import NEVER_SENT
from turnwire.tools import OutcomeUnknown

_CONNECT_FAILURES = {
    "ClientConnectorError",
    "ConnectionRefusedError",
    "ConnectionTimeoutError",
    "ConnectTimeout",
    "ConnectTimeoutError",
    "PoolTimeout",
}
_TIMEOUT_SUFFIXES = ("Timeout", "TimeoutError", "TimeoutException", "TimeoutExpired")
_GATEWAY_STATUSES = (502, 504)
"""With these a proxy says that it lost its connection to the service, or timed out."""
_LOST_CONNECTIONS = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "asyncio": {"IncompleteReadError"},
    "builtins": {"ConnectionError"},
    "http": {"BadStatusLine", "IncompleteRead"},
    "httpcore": {"ReadError", "RemoteProtocolError", "WriteError"},
    "httpx": {"CloseError", "ReadError", "RemoteProtocolError", "WriteError"},
    "requests": {"ChunkedEncodingError"},
    "smtplib": {"SMTPServerDisconnected"},
    "ssl": {"SSLEOFError", "SSLZeroReturnError"},
    "urllib3": {"ProtocolError"},
}
_CONNECTING_FUNCTIONS = {
    "aiohttp": {"connect"},
    "asyncio": {"create_connection", "open_connection"},
    "http": {"connect"},
    "httpcore": {"connect_tcp", "start_tls", "wait_for_connection"},
    "socket": {"create_connection"},
    "urllib3": {"connect", "create_connection"},
}


def may_have_taken_effect(error: BaseException, unknown_on: tuple[type[BaseException], ...] | None) -> bool:
    """`unknown_on` adds classes to timeouts and lost connections. With None, only `OutcomeUnknown` counts."""
    if unknown_on is None:
        return any(isinstance(each, OutcomeUnknown) for each in _chain(error))
    return any(isinstance(each, (OutcomeUnknown, *unknown_on)) or _went_unanswered(each) for each in _chain(error))


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error, and all that led to it or that it wraps, even where `from None` hides them."""
    seen = set()
    pending: list[object] = [error]
    while pending:
        each = pending.pop()
        if isinstance(each, BaseException) and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += [each.__cause__, each.__context__, *each.args]
            if isinstance(each, BaseExceptionGroup):
                pending += each.exceptions


def _went_unanswered(error: BaseException) -> bool:
    """Whether this is a timeout or a lost connection, after a request could have been sent."""
    if isinstance(error, grpc.RpcError) and hasattr(error, "code"):
        broke = error.code() in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE)
        return broke and not NEVER_SENT.search(error.details() or "")
    if _has_gateway_status(error):
        return True
    kinds = type(error).__mro__
    if any(kind.__name__ in _CONNECT_FAILURES for kind in kinds) or _raised_while_connecting(error):
        return False
    return any(
        kind.__name__.endswith(_TIMEOUT_SUFFIXES)
        or kind.__name__ in _LOST_CONNECTIONS.get(_package(kind.__module__), ())
        for kind in kinds
    )


def _has_gateway_status(error: BaseException) -> bool:
    """httpx and requests keep the status on the error's response, aiohttp and urllib on the error itself."""
    with suppress(Exception):  # Any of these may be a property that raises.
        holders = (error, getattr(error, "response", None))
        names = ("status", "status_code", "http_status")
        return any(getattr(holder, name, None) in _GATEWAY_STATUSES for holder in holders for name in names)
    return False


def _raised_while_connecting(error: BaseException) -> bool:
    """A plain `TimeoutError` is the same class whether it cut short a connection or a reply. Its traceback tells."""
    frames = _frames(error)
    if frames and frames[-1][0] == "aiohttp" and isinstance(error.__cause__, asyncio.CancelledError):
        frames = _frames(error.__cause__)  # Its total timeout cancels whatever the request is doing.
    return any(function in _CONNECTING_FUNCTIONS.get(package, ()) for package, function in frames)


def _frames(error: BaseException) -> list[tuple[str, str]]:
    """The package and function of each, ending with the one that raised."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [(_package(frame.f_globals.get("__name__", "")), frame.f_code.co_name) for frame in frames]


def _package(module: str) -> str:
    """The top-level package, with httpx2 and httpcore2 under the names of the libraries that they continue."""
    return module.partition(".")[0].removesuffix("2")
