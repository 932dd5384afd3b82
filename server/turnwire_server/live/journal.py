"""The one way to change a session: decide on its state, append, and decide again if another writer came first."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from turnwire_server.live.activity_feed import ActivityFeed
from turnwire_server.live.feeds import BUFFER_BYTES, LONGEST_SHARED_TICK_MS, EventBatch, Feeds
from turnwire_server.session.effects import Findings
from turnwire_server.session.fold import fold, is_understood
from turnwire_server.session.state import SessionState
from turnwire_server.session.transaction import Change, Decision, Denial, Transaction
from turnwire_server.store import sessions, snapshots
from turnwire_server.store.ledger.writing import Misinformed
from turnwire_server.store.limits import Denied
from turnwire_server.store.log import Log, SequenceConflict, SessionRef
from turnwire_server.util.clock import Clock
from turnwire_server.util.errors import SessionTooNew, StoreUnavailable
from turnwire_server.util.tasks import Tasks

RECENT_SESSIONS = 32
RECENT_BYTES = 32 << 20
RECORDS_PER_TURN = 128
MAX_DENIALS = 2000
logger = logging.getLogger(__name__)


class StaleAttempt(Exception):
    """Another attempt has the run, or the run has ended."""


class Journal:
    """One session in this process. Its `state` holds only what is stored, and is replaced whole by each change."""

    def __init__(self, journals: "Journals", key: SessionRef) -> None:
        self.key = key
        self.state = SessionState()
        self.size = 0
        """About how many bytes the state holds."""
        self.listeners: set[Callable[[], None]] = set()
        """Called when someone other than the live attempt has changed the state."""
        self._journals = journals
        self._lock = asyncio.Lock()
        self._may_be_behind = False
        self._snapshot_sequence = 0

    async def update(self, change: Change[Decision], fence: int = 0, *, on_thread: bool = False) -> Decision:
        """Make a change, and return its decision once it is stored. With a `fence`, only that attempt may make it.

        `on_thread` is for a change that adds thousands of events.
        """
        denials: dict[str, Denial] = {}
        findings: dict[str, Findings] = {}
        async with self._lock:
            while True:
                if self._may_be_behind:
                    await self._fold_new_records()
                if fence and (self.state.run is None or self.state.run.fence != fence):
                    raise StaleAttempt
                tx = Transaction(self.state, self._journals.clock.now(), denials, findings)
                decision = await asyncio.to_thread(change, tx) if on_thread else change(tx)
                try:
                    if tx.events:
                        await self._commit(tx, by_worker=bool(fence))
                    return decision
                except SequenceConflict:
                    heads = await sessions.heads(self._journals.database, [self.key.session_id])
                    if heads.get(self.key.session_id, sessions.DELETED) == sessions.DELETED:
                        raise (StaleAttempt() if fence else self.key.missing()) from None
                except Misinformed as correction:
                    self._may_be_behind = False
                    findings.update(correction.findings)
                except Denied as denied:
                    self._may_be_behind = False
                    denials.update(denied.denials)
                    assert len(denials) < MAX_DENIALS, "a change must name the same calls each time that it is made"

    async def catch_up(self) -> None:
        """Fold what other processes have appended."""
        async with self._lock:
            await self._fold_new_records()

    async def _commit(self, tx: Transaction, by_worker: bool) -> None:
        after = tx.committed.sequence
        # An append that fails or is cancelled may have reached the log all the same.
        self._may_be_behind = True
        size = await self._journals.log.append(self.key, after, tx)
        self._may_be_behind = False
        self.state = tx.state
        self.size += size
        if tx.has_long_result or (size > BUFFER_BYTES and any(kind == "tool_returned" for kind, _ in tx.events)):
            self._weigh()  # The state keeps only an excerpt.
        if size > BUFFER_BYTES:
            self._journals.trim_recent()
            batch = EventBatch(self.state.sequence)
        else:
            batch = EventBatch(after, [event for _, event in tx.events], size)
        self._journals.feeds.publish(self.key.session_id, batch, self._tick_for(tx) if by_worker else 0)
        if not by_worker:
            self.notify()
        for observe in self._journals.observers:
            observe(self.key, tx)
            for session_id, first in tx.created.items():
                observe(SessionRef(self.key.tenant, session_id), first)
        if len(tx.state.history) < len(tx.committed.history):
            self._snapshot_sequence = 0  # The stored one still holds all that a compaction has just removed.
            self._weigh()
        if snapshots.is_due(self.state, self._snapshot_sequence):
            self._snapshot_sequence = self.state.sequence
            self._journals.tasks.spawn(snapshots.save(self._journals.database, self.key, self.state, tx.now))

    def _tick_for(self, tx: Transaction) -> int:
        """While other replies stream, a run's ordinary progress shares their next frame. 0 sends it at once."""
        if tx.changed_runs or not self._journals.feeds.drafts or tx.state.run is None:
            return 0
        tick_ms = tx.state.run.plan.merge_deltas_ms
        return tick_ms if tick_ms <= LONGEST_SHARED_TICK_MS else 0

    async def _fold_new_records(self) -> None:
        self._may_be_behind = True
        if self.state.sequence:
            state = self.state.copy()
        else:
            state = await snapshots.load(self._journals.database, self.key)
            self._snapshot_sequence = state.sequence
        async for record in self._journals.log.records(self.key, state.sequence, whole=False):
            if not is_understood(record):
                raise SessionTooNew(self.key.session_id, record.event.sequence)
            fold(state, record)
            if self.state.sequence and not record.HasField("returned"):
                self.size += record.ByteSize()
            if (state.sequence - self.state.sequence) % RECORDS_PER_TURN == 0:
                # Opening a long session must not hold up other runs, whose threads need a real pause to get the GIL.
                await asyncio.sleep(0.001)
        self._may_be_behind = False
        if state.sequence != self.state.sequence:
            is_all_new = not self.state.sequence or len(state.history) < len(self.state.history)
            self.state = state
            if is_all_new:
                self._weigh()
            self._journals.feeds.publish(self.key.session_id, EventBatch(state.sequence))
            self.notify()

    def _weigh(self) -> None:
        state = self.state
        queued = (run.plan for run in (*state.queue, *state.scheduled.values()))
        self.size = sum(each.ByteSize() for each in (*state.history, *queued)) + sum(state.input_bytes.values())
        self._journals.trim_recent()

    def notify(self) -> None:
        for listener in list(self.listeners):
            listener()


class Journals:
    """Every journal in use, and a few recent ones. A run that waits keeps none in memory."""

    def __init__(self, log: Log, clock: Clock, tasks: Tasks) -> None:
        self.log = log
        self.database = log.database
        self.clock = clock
        self.feeds = Feeds(log)
        self.activity = ActivityFeed(log.database)
        self.observers: list[Callable[[SessionRef, Transaction], None]] = [self.activity.committed]
        """Called after each of this process's commits."""
        self.caches: list[MutableMapping[str, Any]] = []
        """What others keep of sessions, by their ids. A session that is deleted is taken out."""
        self.tasks = tasks
        """The owner of writes that go on even if whoever waits for them is cancelled."""
        self._open: WeakValueDictionary[str, Journal] = WeakValueDictionary()
        self._recent: deque[Journal] = deque(maxlen=RECENT_SESSIONS)

    def create(self, key: SessionRef) -> Journal:
        """The journal for a session that may not be stored yet."""
        journal = self._open.get(key.session_id)
        if journal is None:
            journal = self._open[key.session_id] = Journal(self, key)
        if journal not in self._recent:
            self._recent.append(journal)
        return journal

    def find(self, key: SessionRef) -> Journal | None:
        """The session's journal, if one is open."""
        return self._open.get(key.session_id)

    async def tenant_of(self, session_id: str) -> str | None:
        """For a host that serves several tenants, and names only the session."""
        journal = self._open.get(session_id)
        return journal.key.tenant if journal else await sessions.tenant_of(self.database, session_id)

    def trim_recent(self) -> None:
        while sum(journal.size for journal in self._recent) > RECENT_BYTES:
            self._recent.remove(max(list(self._recent)[:-1] or self._recent, key=lambda journal: journal.size))

    async def open(self, key: SessionRef, *, trust_cache: bool = False) -> Journal:
        """`trust_cache` saves a read when this process has just written to the session."""
        if trust_cache and (journal := self._open.get(key.session_id)) and journal.state.sequence:
            return journal
        session = await sessions.get(self.database, key)
        journal = self.create(key)
        if journal.state.sequence < session.last_sequence:
            await journal.catch_up()
        if journal.state.sequence < session.last_sequence:
            raise key.missing()  # It was deleted while it was being read.
        return journal

    async def update(self, journal: Journal, change: Change[Decision], *, on_thread: bool = False) -> Decision:
        """For callers that may be cancelled: once begun, the change is seen through and announced."""
        return await self.tasks.shielded(journal.update(change, on_thread=on_thread))

    def note_new_sequence(self, session_id: str, sequence: int) -> None:
        """Take note of an append, or a deletion, that was not made through a journal here."""
        journal = self._open.get(session_id)
        if sequence == sessions.DELETED:
            for kept in (self._open, *self.caches):
                kept.pop(session_id, None)
            if journal is not None and journal in self._recent:
                self._recent.remove(journal)
            sequence = sys.maxsize
        elif journal is not None and journal.listeners and journal.state.sequence < sequence:
            self.tasks.spawn(journal.catch_up())
        for feed in self.feeds.by_session.get(session_id, ()):
            if feed.cursor < sequence:
                feed.offer(EventBatch(sequence))

    async def follow_other_servers(self) -> NoReturn:
        has_warned = False
        while True:
            try:
                async for news in self.database.foreign_appends():
                    if news is not None:
                        self.note_new_sequence(*news)
                        continue
                    watched = list(set(self.feeds.by_session).union(self._open, *self.caches))
                    for head in (await sessions.heads(self.database, watched)).items():
                        self.note_new_sequence(*head)
                    has_warned = False
            except StoreUnavailable as error:
                if not has_warned:
                    logger.warning("cannot follow other servers: %s", error)
                has_warned = True
                await asyncio.sleep(1)
