"""Reads the body of a streamed response, as seldom as its listener allows."""

import asyncio
import socket
from collections.abc import Callable

import aiohttp

from turnwire_server.models.interface import Listener

TRICKLE_BYTES = 32 << 10
"""After a larger read the next is made at once, since aiohttp buffers only so much."""


class BodyReader:
    """Gives `take` a whole body. `take` returns whether more is to come.

    Tokens that would only wait for their listener's next tick are left in aiohttp's buffer until then.
    The end of the body is read at once, unless the listener has paused the connection.
    """

    def __init__(
        self,
        content: aiohttp.StreamReader,
        source: socket.socket | None,
        take: Callable[[bytes], bool],
        listener: Listener,
    ) -> None:
        self._content = content
        self._source = source
        self._take = take
        self._listener = listener
        self._woken = asyncio.Event()
        self._error: Exception | None = None
        self._is_paused = False
        self._was_paused = False
        """At any time since the last tick."""

    async def read(self) -> None:
        content = self._content
        content._low_water_chunks = 2  # Otherwise aiohttp restarts its parser for each event that `readany` takes.
        content.on_eof(self._on_end)
        while chunk := self._buffered() or await content.readany():
            if self._take_trickle(chunk) and self._listener.read_on_ticks(self):
                self._woken.clear()
                try:
                    await self._woken.wait()
                finally:
                    self._listener.read_on_ticks(None)
                    self.resume()
                if self._error:
                    raise self._error

    def catch_up(self) -> None:
        self._was_paused = False
        try:
            if self._take_trickle(self._buffered()):
                return
        except Exception as error:
            self._error = error
        self._listener.read_on_ticks(None)
        # The tick's frame takes two turns of the loop to leave, and would wait behind the next steps of many runs.
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, self._woken.set)

    def pause(self) -> None:
        """Pausing the transport would still wake the loop once for each socket, and does not reach through TLS."""
        if self._source is not None:
            self._is_paused = self._was_paused = True
            self._wake_at(TRICKLE_BYTES)

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._wake_at(1)

    def _wake_at(self, unread_bytes: int) -> None:
        if self._source is not None:
            try:
                self._source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, unread_bytes)
            except OSError:  # It has been closed.
                self._source = None

    def _on_end(self) -> None:
        self.resume()
        self._source = None  # It may now serve another request.
        if not self._was_paused:
            self._woken.set()

    def _take_trickle(self, chunk: bytes) -> bool:
        """Returns whether what follows can wait for a tick."""
        return bool(chunk) and self._take(chunk) and len(chunk) < TRICKLE_BYTES and not self._content.is_eof()

    def _buffered(self) -> bytes:
        """All that has come. `read_nowait` gives none of it once the connection has broken, though it may be whole."""
        pieces = getattr(self._content, "_buffer", None)  # A response with no body has none.
        if not pieces:
            return b""
        # aiohttp would take the events out one at a time, at a tenth of the cost of a step.
        whole = b"".join(pieces)
        pieces.clear()
        pieces.append(whole)
        return self._content._read_nowait(-1)
