"""Previews between replicas. They cross only while another replica says that it has a reader."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from turnwire import v1 as pb
from turnwire_server.store.databases.bus import Bus
from turnwire_server.store.note_pb2 import Note, Previews, Reading

REPEAT_SECONDS = 3


class Batch(Protocol):
    """Previews, and the sequence of the stored event that they follow."""

    @property
    def after(self) -> int: ...
    @property
    def events(self) -> Sequence[pb.Event]: ...


class SharedPreviews:
    """Tells other replicas which sessions are read here, and sends them previews of those that they read."""

    def __init__(self, bus: Bus, read_here: Collection[str], drafts: Mapping[str, Callable[[], Batch]]) -> None:
        self._read_here = read_here
        self._drafts = drafts
        self._bus = bus
        self._read_elsewhere: dict[str, float] = {}
        """By session: until when."""
        self._timer: asyncio.TimerHandle | None = None
        bus.handlers["reading"] = self._on_reading

    def ask_for(self, session_id: str) -> None:
        self._bus.send(Note(reading=Reading(session_ids=[session_id], wants_draft=True)))
        self._repeat_later()

    def share(self, session_id: str, batch: Batch, draft: bool = False) -> None:
        if batch.events and session_id in self._read_elsewhere:
            previews = Previews(session_id=session_id, after=batch.after, events=batch.events, draft=draft)
            self._bus.send(Note(previews=previews))

    def _on_reading(self, note: Note) -> None:
        for session_id in note.reading.session_ids:
            is_new = session_id not in self._read_elsewhere
            self._read_elsewhere[session_id] = time.monotonic() + 2 * REPEAT_SECONDS
            if (is_new or note.reading.wants_draft) and (so_far := self._drafts.get(session_id)):
                self.share(session_id, so_far(), draft=True)
        self._repeat_later()

    def _repeat_later(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(REPEAT_SECONDS, self._repeat)

    def _repeat(self) -> None:
        self._timer = None
        now = time.monotonic()
        self._read_elsewhere = {each: until for each, until in self._read_elsewhere.items() if until > now}
        if self._read_here:
            self._bus.send(Note(reading=Reading(session_ids=self._read_here)))
        if self._read_here or self._read_elsewhere:
            self._repeat_later()
