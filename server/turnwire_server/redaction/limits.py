"""Bounds the CPU time that `redact` may take on one request or result."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from turnwire_server.schemas import patterns

SECONDS = 15
PATTERN_SECONDS = 0.1
"""For the config's own patterns, beyond what the length of the text earns."""
_deadline: ContextVar[float] = ContextVar("deadline of redact")


class TooSlow(Exception):
    """The time is used up, so the text cannot be vouched for."""


@contextmanager
def limited(pattern_seconds: float = PATTERN_SECONDS) -> Iterator[None]:
    token = _deadline.set(time.thread_time() + SECONDS)
    try:
        with patterns.allowing(pattern_seconds):
            yield
    finally:
        _deadline.reset(token)


def check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise TooSlow(f"`redact` takes over {SECONDS} s on it")
