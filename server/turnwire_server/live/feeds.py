"""Live events for readers. A feed buffers a little; a reader that falls behind loses previews and rereads the log."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

from cachetools import TTLCache

from turnwire import v1 as pb
from turnwire_server.session.blobs import for_readers
from turnwire_server.store.databases.bus import Bus
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.store.note_pb2 import Note, Previews, Reading
from turnwire_server.util import long_work
from turnwire_server.util.errors import shutting_down
from turnwire_server.util.fairness import Customer, Pool
from turnwire_server.util.ticker import Ticker

BUFFER_BYTES = 256 << 10
FRAME_BYTES = 64 << 10
"""Of a frame that is reread from the log. A reader that has stopped keeps a few copies of its last one alive."""
MAX_REREADS = 4
"""At once. Readers that are catching up must leave the database's connections to runs."""
PROMPT_FRAMES = 8
"""Of one catch-up. After these it is a replay, which leaves most of a busy server's time to runs."""
PAUSE_PER_WORK = 9
MAX_PAUSE_SECONDS = 0.1
BUSY_SECONDS = 0.1
"""A server is busy for this long after any of its runs has an event."""
REPEAT_SECONDS = 3
LONGEST_SHARED_TICK_MS = 100
"""A longer tick holds back only deltas. A provider's errors and a run's other events must not wait for it."""


class EventBatch(NamedTuple):
    """Events that follow a sequence. With no events, it says only that the log has reached that sequence."""

    after: int
    """The sequence that a reader must have reached before it is given these events."""
    events: Sequence[pb.Event] = ()
    size: int = 0


class Feed:
    """One reader's events of one session, in order: from memory while it keeps up, and else from the log."""

    def __init__(self, feeds: "Feeds", key: SessionRef, cursor: int, user: str) -> None:
        self.key = key
        self._reader = Customer(key.tenant, user)
        self.cursor = cursor
        self.pass_on: Callable[[Sequence[pb.Event]], bool] | None = None
        """Is offered the previews that a waiting `next` would return, and says whether it took them."""
        self._feeds = feeds
        self._batches: deque[EventBatch] = deque()
        self._buffered = 0
        self._missed_previews = False
        self._woken = False
        self._awaits_tick = False
        self._waiter: asyncio.Future[None] | None = None
        """Cheaper than an `asyncio.Event`, and it is awaited for every frame."""
        self._lacks_draft = False
        self._reply_ended_at = 0
        self._frames_reread = 0
        self._reread_seconds = 0.0

    def __enter__(self) -> Self:
        self._feeds.by_session.setdefault(self.key.session_id, set()).add(self)
        self._offer_draft()
        if self._feeds.shared is not None:
            self._feeds.shared.repeat_later()
        return self

    def __exit__(self, *_: object) -> None:
        self._feeds.ticker.cancel(self._on_tick)
        feeds = self._feeds.by_session[self.key.session_id]
        feeds.remove(self)
        if not feeds:
            del self._feeds.by_session[self.key.session_id]

    def offer(self, batch: EventBatch, tick_ms: int = 0) -> None:
        """Buffers a batch. If the buffer is full, it is emptied, and the reader will catch up from the log."""
        if self.pass_on and not tick_ms and self._is_next_preview(batch) and self.pass_on(batch.events):
            return
        if self._batches and self._buffered + batch.size > BUFFER_BYTES:
            newest = max(map(_end, (*self._batches, batch)))
            self._batches.clear()
            batch = EventBatch(newest)
            self._buffered = 0
            self._missed_previews = True
        if batch.events or not self._batches or self._batches[-1].events:
            self._batches.append(batch)
        else:
            self._batches[-1] = EventBatch(max(batch.after, self._batches[-1].after))
        self._buffered += batch.size
        if not tick_ms:
            self.wake()
        elif not self._awaits_tick:
            self._awaits_tick = True
            self._feeds.ticker.call_at_next(tick_ms, self._on_tick)

    def _is_next_preview(self, batch: EventBatch) -> bool:
        """Whether the reader waits, and has had all that comes before these previews."""
        if self._batches or batch.after != self.cursor or self._waiter is None or self._waiter.done():
            return False
        return bool(batch.events) and not batch.events[0].sequence

    def _on_tick(self) -> None:
        self._awaits_tick = False
        if self._batches:
            self.wake()

    def offer_from_elsewhere(self, previews: Previews) -> None:
        """Buffers another replica's previews.

        Deltas make sense only after the reply's text so far, which is asked for and may arrive behind some of them. So
        deltas from mid-reply are dropped until that text has come, and the text is dropped if it is not needed.
        """
        first = previews.events[0]
        if isinstance(delta := getattr(first, first.WhichOneof("kind") or "run_id"), pb.Delta):
            if delta.offset if self._lacks_draft else previews.draft:
                return
            self._lacks_draft = False
        self.offer(EventBatch(previews.after, previews.events, previews.ByteSize()))

    def wake(self) -> None:
        """Make `next` return, with nothing if need be."""
        self._woken = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def next(self) -> list[pb.Event]:
        """Every event that is ready, up to one frame's worth."""
        if not self._batches and self._feeds.closed:
            raise shutting_down()
        if not self._batches and not self._woken:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        self._woken = False
        events: list[pb.Event] = []
        while self._batches:
            if self._batches[0].after > self.cursor:
                if events:
                    return events
                return await self._catch_up()
            batch = self._batches.popleft()
            self._buffered -= batch.size
            for event in batch.events:
                sequence = event.sequence
                if 0 < batch.after < self._reply_ended_at and not (sequence or event.HasField("preview_discarded")):
                    # Another replica's previews, which the log has overtaken.
                    continue
                if not sequence or sequence > self.cursor:
                    events.append(event)
                    self.cursor = sequence or self.cursor
        if self._missed_previews:
            self._missed_previews = False
            self._offer_draft()
        return events

    def _offer_draft(self) -> None:
        """Gives the reader the text so far of a reply that is being written, here or on another replica."""
        if so_far := self._feeds.drafts.get(self.key.session_id):
            self.offer(so_far())
        elif self._feeds.shared is not None:
            self._lacks_draft = True
            self._feeds.shared.ask_for(self.key.session_id)

    async def _catch_up(self) -> list[pb.Event]:
        if self._frames_reread >= PROMPT_FRAMES and self._feeds.is_busy:
            async with self._feeds.pausing.slot(self._reader):
                await asyncio.sleep(min(PAUSE_PER_WORK * self._reread_seconds, MAX_PAUSE_SECONDS))
        async with self._feeds.rereading.slot(self._reader):
            began, through = time.monotonic(), self._batches[0].after
            events = await self._reread(through)
        self._reread_seconds = time.monotonic() - began
        self._frames_reread = self._frames_reread + 1 if self.cursor < through else 0
        return events

    async def _reread(self, through: int) -> list[pb.Event]:
        """Reads one frame of missed events from the log."""
        records = await self._feeds.log.read(self.key, self.cursor, FRAME_BYTES, plans=False)
        if not records:
            raise self.key.missing()
        events: list[pb.Event] = []
        size = 0
        for record in records:
            if record.event.sequence <= through and size < FRAME_BYTES:
                events.append(await long_work.run(partial(for_readers, record.event)))
                size += events[-1].ByteSize()
                if record.event.HasField("model_call_ended"):
                    self._reply_ended_at = record.event.sequence
        self.cursor = events[-1].sequence
        return events


def _end(batch: EventBatch) -> int:
    return max(batch.after, batch.events[-1].sequence if batch.events else 0)


class Feeds:
    """All of this server's feeds, by session."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.closed = False
        self.ticker = Ticker()
        self.rereading = Pool(MAX_REREADS)
        self.pausing = Pool(1)
        """Replays pause in turn, so that many take no more of the server than one."""
        self.by_session: dict[str, set[Feed]] = {}
        self.drafts: dict[str, Callable[[], EventBatch]] = {}
        """For each session whose model is streaming: the text so far."""
        self.shared = None if log.database.bus is None else SharedPreviews(log.database.bus, self)
        self._busy_until = 0.0

    @property
    def is_busy(self) -> bool:
        return time.monotonic() < self._busy_until

    def open(self, key: SessionRef, cursor: int = 0, user: str = "") -> Feed:
        """A feed of what happens from now on. To get earlier events too, offer it the session's newest sequence."""
        return Feed(self, key, cursor, user)

    def close(self) -> None:
        """End each feed once its reader has had all that is ready."""
        self.closed = True
        for feeds in self.by_session.values():
            for feed in feeds:
                feed.wake()

    def publish(self, session_id: str, batch: EventBatch, tick_ms: int = 0) -> None:
        """Gives a batch to the session's readers here, and its previews to other replicas that read it.

        With `tick_ms`, a reader that waits is left to wait until that tick, or until something else wakes it.
        """
        self._busy_until = time.monotonic() + BUSY_SECONDS
        for feed in self.by_session.get(session_id, ()):
            feed.offer(batch, tick_ms)
        if self.shared is not None and batch.events and not batch.events[0].sequence:
            self.shared.share(session_id, batch)


class SharedPreviews:
    """Previews between replicas. They cross only while another replica says that it has a reader."""

    def __init__(self, bus: Bus, feeds: Feeds) -> None:
        self._bus = bus
        self._feeds = feeds
        self._read_elsewhere: TTLCache[str, bool] = TTLCache(math.inf, 3 * REPEAT_SECONDS)
        self._timer: asyncio.TimerHandle | None = None
        bus.handlers["reading"] = self._on_reading
        bus.handlers["previews"] = self._on_previews

    def ask_for(self, session_id: str) -> None:
        self._bus.send(Note(reading=Reading(session_ids=[session_id], wants_draft=True)))

    def share(self, session_id: str, batch: EventBatch, draft: bool = False) -> None:
        if batch.events and session_id in self._read_elsewhere:
            previews = Previews(session_id=session_id, after=batch.after, events=batch.events, draft=draft)
            self._bus.send(Note(previews=previews))

    def _on_reading(self, note: Note) -> None:
        for session_id in note.reading.session_ids:
            is_new = session_id not in self._read_elsewhere
            self._read_elsewhere[session_id] = True
            if (is_new or note.reading.wants_draft) and (so_far := self._feeds.drafts.get(session_id)):
                self.share(session_id, so_far(), draft=True)

    def _on_previews(self, note: Note) -> None:
        for feed in self._feeds.by_session.get(note.previews.session_id, ()):
            feed.offer_from_elsewhere(note.previews)

    def repeat_later(self) -> None:
        """Keep telling other replicas which sessions are read here, for as long as any is."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(REPEAT_SECONDS, self._repeat)

    def _repeat(self) -> None:
        self._timer = None
        if self._feeds.by_session:
            self._bus.send(Note(reading=Reading(session_ids=self._feeds.by_session)))
            self.repeat_later()
