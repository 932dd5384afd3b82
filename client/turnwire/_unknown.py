"""Tells from a tool's exception whether the tool may have taken effect all the same.

Libraries' classes are matched by name, so that the SDK imports none of them.
"""

import traceback
from collections.abc import Iterator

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
_LOST_CONNECTIONS = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "asyncio": {"IncompleteReadError"},
    "builtins": {"ConnectionError"},
    "http": {"BadStatusLine", "IncompleteRead"},
    "httpcore": {"ReadError", "RemoteProtocolError", "WriteError"},
    "httpx": {"CloseError", "ReadError", "RemoteProtocolError", "WriteError"},
    "requests": {"ChunkedEncodingError"},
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
    kinds = type(error).__mro__
    if any(kind.__name__ in _CONNECT_FAILURES for kind in kinds) or _raised_while_connecting(error):
        return False
    return any(
        kind.__name__.endswith(_TIMEOUT_SUFFIXES)
        or kind.__name__ in _LOST_CONNECTIONS.get(_package(kind.__module__), ())
        for kind in kinds
    )


def _raised_while_connecting(error: BaseException) -> bool:
    """A plain `TimeoutError` is the same class whether it cut short a connection or a reply. Its traceback tells."""
    return any(
        frame.f_code.co_name in _CONNECTING_FUNCTIONS.get(_package(frame.f_globals.get("__name__", "")), ())
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _package(module: str) -> str:
    """The top-level package, with httpx2 and httpcore2 under the names of the libraries that they continue."""
    return module.partition(".")[0].removesuffix("2")
