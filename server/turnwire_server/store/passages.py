"""Reads passages across a conversation's sessions: a child has its parent's, and the parent then has the child's."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing

from turnwire import v1 as pb
from turnwire_server.session.passages import (
    AsideAt,
    BlockedByRule,
    Closed,
    Decided,
    Entry,
    Gated,
    PassageReader,
    SubAgentAt,
    TakesTurns,
)
from turnwire_server.session.record_pb2 import Passage, Record
from turnwire_server.store import runs, sessions
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.util.ids import derived_id

WORK_SECONDS = 0.005
PAUSE_SECONDS = 0.001
"""Other runs' threads need a real pause to get the GIL."""

Found = AsyncIterator[Passage | Gated | BlockedByRule | Decided | Closed]


class Conversations:
    """One long read of a tenant's logs, which gives way to other runs as it goes."""

    def __init__(self, log: Log, tenant: str) -> None:
        self._log = log
        self._tenant = tenant
        self._paused_at = time.monotonic()

    async def read(self, session: pb.Session, takes_turns: TakesTurns | None = None) -> Found:
        """All that a session has so far. With `takes_turns`, its calls' gates too, and those of its sub-agents."""
        async for passage in self.inherited(session):
            yield passage
        async for entry in self.own(session.session_id, bool(session.parent_session_id), takes_turns):
            yield entry

    async def inherited(self, session: pb.Session) -> AsyncIterator[Passage]:
        """What the parent of a sub-agent or an aside had when that began."""
        if not session.parent_session_id:
            return
        parent = await sessions.get(self._log.database, SessionRef(self._tenant, session.parent_session_id))
        async for passage in self.inherited(parent):
            yield passage
        own_place = SubAgentAt(derived_id("call", session.session_id))
        own_run_ids = await runs.ids_in(self._log.database, session.session_id)
        reader = PassageReader(is_child=bool(parent.parent_session_id))
        async with aclosing(self.records(parent.session_id)) as records:
            async for record in records:
                entries = list(reader.read(record))
                if is_last := record.event.run_id in own_run_ids:
                    entries += reader.rest()  # An aside's model is shown the results of the step that waits.
                elif is_last := own_place in entries:
                    del entries[entries.index(own_place) :]
                for passage in await self.expanded(entries):
                    yield passage
                if is_last:
                    return

    async def expanded(self, entries: Iterable[Entry]) -> list[Passage]:
        """With each child's passages in its place."""
        return [each async for each in self._with_children(entries, None) if isinstance(each, Passage)]

    async def records(self, session_id: str, after: int = 0) -> AsyncGenerator[Record, None]:
        async for record in self._log.records(SessionRef(self._tenant, session_id), after):
            yield record
            await self.give_way()

    async def give_way(self) -> None:
        if time.monotonic() - self._paused_at > WORK_SECONDS:
            await asyncio.sleep(PAUSE_SECONDS)
            self._paused_at = time.monotonic()

    async def own(self, session_id: str, is_child: bool, takes_turns: TakesTurns | None) -> Found:
        """As `read`, without what the session inherited."""
        reader = PassageReader(is_child=is_child, takes_turns=takes_turns)
        async for record in self.records(session_id):
            if entries := reader.read(record):
                async for entry in self._with_children(entries, takes_turns):
                    yield entry
        async for entry in self._with_children(reader.rest(), takes_turns):
            yield entry

    async def _with_children(self, entries: Iterable[Entry], takes_turns: TakesTurns | None) -> Found:
        for entry in entries:
            if isinstance(entry, SubAgentAt):
                async for each in self.own(
                    derived_id("ses", entry.call_id), True, None if entry.is_copied else takes_turns
                ):
                    yield each
            elif isinstance(entry, AsideAt):
                # An aside does not have what came after its question, so its own gates cannot be judged from here.
                aside = await runs.get(self._log.database, self._tenant, entry.run_id)
                async for each in self.own(aside.session_id, True, None):
                    yield each
            else:
                yield entry
