"""What a request holds while it is taken in: room for a large body, and its end user's turn.

It holds neither while it only waits for a run, or for events.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar

from turnwire_server.policy.allowances import LARGE_BYTES
from turnwire_server.policy.caller import Caller
from turnwire_server.util.errors import Refused
from turnwire_server.util.fairness import PerCustomer, Pool

MAX_REQUEST_BYTES = 32 << 20
MODEST_BYTES = 2 << 20
"""A long chat or a small file has room of its own, and so never waits for an upload on a slow link."""
TURN_SECONDS = 1
"""A request that takes longer is waiting for something, such as a PDF's reader, and lets the user's next one begin."""
USERS_BYTES_A_SECOND = 32 << 20
"""Reading, storing and echoing a large request each hold up other runs. Pauses keep a run from meeting them all."""

_held: ContextVar[AsyncExitStack | None] = ContextVar("what the request holds", default=None)


class Intake:
    """One server's room for large requests, and its end users' turns. Each method adds to what a request has `held`."""

    def __init__(self, upload_bytes: int) -> None:
        self._modest = Pool(upload_bytes // 4)
        self._largest = Pool(upload_bytes * 3 // 4)
        self._reads = PerCustomer()
        self._turns = PerCustomer()

    async def read_body(
        self, caller: Caller, pieces: AsyncIterator[bytes], size: int | None, held: AsyncExitStack
    ) -> bytes:
        """Reads only the start of a large body until there is room for it, in two steps if it has no size."""
        steps = [MODEST_BYTES, MAX_REQUEST_BYTES] if size is None else [size]
        body: list[bytes] = []
        received = 0
        room = LARGE_BYTES
        try:
            async for piece in pieces:
                body.append(piece)
                received += len(piece)
                if received > room:
                    await self._reserve(caller, room := steps.pop(0), held)
        except Refused:
            await _pause_around(caller, received, held)  # It may have cost its sender little, and us much to unpack.
            raise
        await _pause_around(caller, received, held)
        return b"".join(body)

    async def read_frame(self, caller: Caller, read: Callable[[], Awaitable[bytes]], held: AsyncExitStack) -> bytes:
        """gRPC tells a frame's size only once it has all of it, so an end user's frames are read one at a time."""
        if caller.end_user:
            await held.enter_async_context(self._reads.slot(caller.customer))
        if len(frame := await read()) > LARGE_BYTES:
            await self.wait_for_room(caller, len(frame), held)
        else:
            await held.aclose()
        return frame

    async def wait_for_room(self, caller: Caller, size: int, held: AsyncExitStack) -> None:
        """For a large frame that has arrived."""
        await self._reserve(caller, size, held)
        await _pause_around(caller, size, held)

    async def _reserve(self, caller: Caller, size: int, held: AsyncExitStack) -> None:
        pool = self._modest if size <= MODEST_BYTES else self._largest
        await held.enter_async_context(pool.slot(caller.customer, size))

    @asynccontextmanager
    async def turn(self, caller: Caller, held: AsyncExitStack) -> AsyncIterator[None]:
        """Even a small request can load a large session, so an end user's are worked on one at a time."""
        outer = _held.set(held)
        try:
            async with held:
                if caller.end_user:
                    await held.enter_async_context(self._turns.slot(caller.customer, TURN_SECONDS))
                yield
        finally:
            _held.reset(outer)


async def _pause_around(caller: Caller, size: int, held: AsyncExitStack) -> None:
    """Pauses now, and again before the request, once it is in, lets go of what it has `held`."""

    async def pause(failure: type[BaseException] | None = None, *_: object) -> None:
        if failure is None:
            await asyncio.sleep(size / USERS_BYTES_A_SECOND)

    if caller.end_user and size > MODEST_BYTES:
        await pause()
        held.push_async_exit(pause)


async def end() -> None:
    """The request is in, and lets go of what it held."""
    if held := _held.get():
        await held.aclose()
