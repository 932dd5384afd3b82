"""Tells from a tool's exception whether a request of the tool's went unanswered. Any other exception is only in doubt.

Libraries' classes are matched by name, so that the SDK imports none of them.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

import grpc

from turnwire._connection import NEVER_SENT
from turnwire.tools import OutcomeUnknown

_CONNECT_TIMEOUTS = {"ConnectionTimeoutError", "ConnectTimeout", "ConnectTimeoutError", "PoolTimeout"}
_CONNECT_FAILURES = {"ClientConnectorError", "ConnectionRefusedError", *_CONNECT_TIMEOUTS}
_CUT_SHORT_SUFFIXES = ("CancelledError", "Timeout", "TimeoutError", "TimeoutException", "TimeoutExpired")
_CUT_SHORT_CODES = (grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE)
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


def leaves_outcome_unknown(error: BaseException, unknown_on: tuple[type[BaseException], ...] | None) -> bool:
    """`unknown_on` adds classes to those that are built in. With None, only `OutcomeUnknown` counts."""
    chain = list(_chain(error))
    if any(isinstance(each, (OutcomeUnknown, *(unknown_on or ()))) for each in chain):
        return True
    connecting = {id(inner) for each in chain for inner in _beneath_connect_timeout(each)}
    return unknown_on is not None and any(_went_unanswered(each) for each in chain if id(each) not in connecting)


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


def _beneath_connect_timeout(error: BaseException) -> Iterator[BaseException]:
    """A library makes its connect timeout of a plain `TimeoutError`, and asyncio makes that of a cancellation."""
    if type(error).__name__ in _CONNECT_TIMEOUTS:
        for kind in (TimeoutError, asyncio.CancelledError):
            inner = error.__cause__ or error.__context__
            if inner is None or type(inner) is not kind:
                return
            yield (error := inner)


def _went_unanswered(error: BaseException) -> bool:
    """Whether this is a timeout, a cancellation, a lost connection or a server's fault, once connected."""
    if isinstance(error, grpc.RpcError) and hasattr(error, "code"):
        return error.code() in _CUT_SHORT_CODES and not NEVER_SENT.search(error.details() or "")
    if any(status == 408 or status >= 500 for status in _http_statuses(error)):
        return True
    kinds = type(error).__mro__
    if any(kind.__name__ in _CONNECT_FAILURES for kind in kinds):
        return False
    return any(
        kind.__name__.endswith(_CUT_SHORT_SUFFIXES)
        or kind.__name__ in _LOST_CONNECTIONS.get(_package(kind.__module__), ())
        for kind in kinds
    )


def _http_statuses(error: BaseException) -> list[int]:
    """httpx and requests keep the status on the error's response, aiohttp and urllib on the error itself."""
    found = []
    for name in ("status", "status_code", "http_status"):
        with suppress(Exception):  # It may be missing, or a property that raises.
            found.append(getattr(error, name))
        with suppress(Exception):
            found.append(getattr(error.response, name))  # type: ignore[attr-defined]
    return [status for status in found if isinstance(status, int)]


def _package(module: str) -> str:
    """The top-level package, with httpx2 and httpcore2 under the names of the libraries that they continue."""
    return module.partition(".")[0].removesuffix("2")
