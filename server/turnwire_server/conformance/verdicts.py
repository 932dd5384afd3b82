"""How a case fails: on a wrong value, or on a wait that takes too long."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

WAIT_SECONDS = 40.0


class CaseFailed(Exception):
    """The SDK broke a rule. The message says how."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise CaseFailed(complaint)


def expect(what: str, actual: object, expected: object) -> None:
    require(actual == expected, f"{what}: expected {expected!r:.200}, got {actual!r:.200}")


async def wait_for(what: str, pending: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(pending, WAIT_SECONDS)
    except TimeoutError:
        raise CaseFailed(f"waited {WAIT_SECONDS:g} s for {what}") from None
