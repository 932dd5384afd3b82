"""Messages between replicas, called notes. They arrive in order but may be lost, so none is needed for safety."""

import asyncio
from collections.abc import Callable

from turnwire_server.store.note_pb2 import Note, Notes

MAX_UNSENT_BYTES = 64 << 20


class Bus:
    """Notes waiting to go out, and the handlers of those that come in. The database carries them."""

    def __init__(self) -> None:
        self.handlers: dict[str, Callable[[Note], None]] = {}
        """By kind of note."""
        self.batches_carried = 0
        self._unsent = bytearray()
        self._ready = asyncio.Event()

    def send(self, note: Note) -> None:
        if len(self._unsent) < MAX_UNSENT_BYTES:
            self._unsent += Notes(notes=[note]).SerializeToString()
            self._ready.set()

    async def take_unsent(self) -> bytearray:
        """Wait for notes, and give all that there are as one serialized `Notes`."""
        await self._ready.wait()
        self._ready.clear()
        unsent = self._unsent
        self._unsent = bytearray()
        return unsent
