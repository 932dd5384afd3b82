"""Previews between replicas. They cross only while another replica says that it has a reader."""

import asyncio
import time
from typing import TYPE_CHECKING

from turnwire_server.store.live.bus import Bus
from turnwire_server.store.note_pb2 import Note, Previews, Reading

if TYPE_CHECKING:
    from turnwire_server.store.live.feeds import EventBatch, Feeds

REPEAT_SECONDS = 3


class SharedPreviews:
    def __init__(self, feeds: "Feeds", bus: Bus) -> None:
        self._feeds = feeds
        self._bus = bus
        self._read_elsewhere: dict[str, float] = {}
        """By session: until when."""
        self._timer: asyncio.TimerHandle | None = None
        bus.handlers["reading"] = self._on_reading

    def ask_for(self, session_id: str) -> None:
        self._bus.send(Note(reading=Reading(session_ids=[session_id], wants_draft=True)))
        self._repeat_later()

    def share(self, session_id: str, batch: "EventBatch", draft: bool = False) -> None:
        if batch.events and session_id in self._read_elsewhere:
            previews = Previews(session_id=session_id, after=batch.after, events=batch.events, draft=draft)
            self._bus.send(Note(previews=previews))

    def _on_reading(self, note: Note) -> None:
        for session_id in note.reading.session_ids:
            is_new = session_id not in self._read_elsewhere
            self._read_elsewhere[session_id] = time.monotonic() + 2 * REPEAT_SECONDS
            if (is_new or note.reading.wants_draft) and (so_far := self._feeds.drafts.get(session_id)):
                self.share(session_id, so_far(), draft=True)
        self._repeat_later()

    def _repeat_later(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(REPEAT_SECONDS, self._repeat)

    def _repeat(self) -> None:
        self._timer = None
        now = time.monotonic()
        self._read_elsewhere = {each: until for each, until in self._read_elsewhere.items() if until > now}
        if self._feeds.by_session:
            self._bus.send(Note(reading=Reading(session_ids=self._feeds.by_session)))
        if self._feeds.by_session or self._read_elsewhere:
            self._repeat_later()
