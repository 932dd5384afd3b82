"""Keeps the evidence of each session that a rule reads, so that a call's gate need not read the log."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import starmap
from weakref import WeakKeyDictionary, WeakValueDictionary

from cachetools import LRUCache

from turnwire import v1 as pb
from turnwire_server.live.journal import Journal, Journals
from turnwire_server.policy.evidence import Evidence
from turnwire_server.policy.requirements import Requirement
from turnwire_server.policy.rules import ToolRule, as_meant_for
from turnwire_server.session.passages import Entry, PassageReader, brings_passages
from turnwire_server.session.record_pb2 import Passage
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import sessions
from turnwire_server.store.log import SessionRef
from turnwire_server.store.passages import Conversations

MAX_FOLLOWED_EVENTS = 64
MAX_FOLLOWED_CHARACTERS = 200_000
"""A larger append is left for a read that gives way to other runs."""
LONG_SESSION = 200
"""In events. A shorter log is soon read again."""
KEPT_BYTES = 64 << 20
FOLLOWER_BYTES = 32 << 10
_NOTHING = Evidence(())


class _SessionEvidence:
    """One session's evidence, as of a sequence of its log."""

    def __init__(self, evidence: Evidence, *, is_child: bool) -> None:
        self.evidence = evidence
        self.reader = PassageReader(is_child=is_child, is_wanted=evidence.reads)
        self.sequence = 0
        self.unread: Sequence[Entry] = ()
        """Entries up to that sequence that the evidence has yet to take."""

    def take(self, tx: Transaction) -> None:
        if self.unread or self.sequence != tx.committed.sequence or len(tx.events) > MAX_FOLLOWED_EVENTS:
            return
        records = tx.appended.records
        entries: list[Entry] = []
        for at, (kind, event) in enumerate(tx.events):
            if kind in self.reader.kinds:
                entries += self.reader.read_kind(kind, event, records[at])
        self.sequence = tx.state.sequence
        if not entries:
            return
        passages = [each for each in entries if isinstance(each, Passage)]
        if len(passages) < len(entries) or sum(each.ByteSize() for each in passages) > MAX_FOLLOWED_CHARACTERS:
            self.unread = entries
            return
        for passage in passages:
            self.evidence.add(passage)


class EvidenceCache:
    """An observer of commits. A session's evidence lasts as long as its journal, and a long session's outlasts that."""

    def __init__(self, journals: Journals, rules_for: Callable[[str], Sequence[ToolRule]]) -> None:
        self._journals = journals
        self._rules_for = rules_for
        self._followers: WeakValueDictionary[str, _SessionEvidence] = WeakValueDictionary()
        self._of_journals: WeakKeyDictionary[Journal, _SessionEvidence] = WeakKeyDictionary()
        self._of_long_sessions = LRUCache[str, _SessionEvidence](KEPT_BYTES, _weight)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        journals.caches += [self._followers, self._of_long_sessions]

    def __call__(self, key: SessionRef, tx: Transaction) -> None:
        if tx.new_session is not None:
            self._follow_from_start(key, tx, tx.new_session)
        elif follower := self._followers.get(key.session_id):
            follower.take(tx)
            if follower.sequence > LONG_SESSION and not (tx.state.run and tx.state.run.fence):
                self._of_long_sessions[key.session_id] = follower

    def current(self, journal: Journal, tx: Transaction, rules: Sequence[ToolRule]) -> Evidence | None:
        """What these rules need, with all that the transaction holds. None if `catch_up` must come first."""
        if not (needed := _reading(rules)):
            return _NOTHING
        follower = self._followers.get(journal.key.session_id)
        if follower is None or follower.unread or follower.sequence != tx.committed.sequence:
            return None
        is_current = not any(starmap(brings_passages, tx.events))
        return follower.evidence if is_current and follower.evidence.requirements.issuperset(needed) else None

    async def catch_up(self, journal: Journal, rules: Sequence[ToolRule]) -> Evidence:
        """What these rules need. It reads what was not followed, which is all of the log if the rules have changed."""
        if not _reading(rules):
            return _NOTHING
        session_id = journal.key.session_id
        async with self._locks.setdefault(session_id, asyncio.Lock()):
            needed = _reading([*rules, *self._rules_for(journal.key.tenant)])
            conversations = Conversations(self._journals.log, journal.key.tenant)
            # It is taken out meanwhile, so that no commit feeds it, and a read that fails leaves no half of one.
            follower = self._followers.pop(session_id, None)
            if follower is None or not follower.evidence.requirements.issuperset(needed):
                follower = await self._begin(journal, conversations, rules, needed)
            await _add(conversations, follower.evidence, follower.unread)
            follower.unread = ()
            while (before := follower.sequence) < journal.state.sequence:
                async for record in conversations.records(session_id, before):
                    await _add(conversations, follower.evidence, follower.reader.read(record))
                    follower.sequence = record.event.sequence
                if follower.sequence == before:
                    raise journal.key.missing()
            if follower.sequence > journal.state.sequence:
                await journal.catch_up()
            self._followers[session_id] = self._of_journals[journal] = follower
            return follower.evidence

    async def _begin(
        self, journal: Journal, conversations: Conversations, rules: Sequence[ToolRule], needed: Sequence[Requirement]
    ) -> _SessionEvidence:
        """With what the session inherited."""
        session = await sessions.get(self._journals.database, journal.key)
        if (run := journal.state.run) and run.traits.is_mirrored:
            # A parent's evidence stands still while its sub-agent works, and reading it anew would read every sibling.
            parent = await self._journals.open(SessionRef(journal.key.tenant, session.parent_session_id))
            return _SessionEvidence((await self.catch_up(parent, rules)).copy(), is_child=True)
        evidence = Evidence(needed)
        async for passage in conversations.inherited(session):
            await evidence.take(passage)
        return _SessionEvidence(evidence, is_child=bool(session.parent_session_id))

    def _follow_from_start(self, key: SessionRef, tx: Transaction, session: pb.Session) -> None:
        """Most conversations have only a call or two under a rule, and these should not have to read the log."""
        rules = self._rules_for(key.tenant)
        reading = [rule for rule in rules if _reading([rule])]
        tools = tx.state.run.plan.tools if reading and tx.state.run and not session.parent_session_id else ()
        if any(as_meant_for(tool, reading) for tool in tools) and (journal := self._journals.find(key)):
            follower = _SessionEvidence(Evidence(_reading(rules)), is_child=False)
            self._followers[key.session_id] = self._of_journals[journal] = follower
            follower.take(tx)


def _weight(follower: _SessionEvidence) -> int:
    return min(FOLLOWER_BYTES + follower.evidence.size, KEPT_BYTES)


def _reading(rules: Sequence[ToolRule]) -> list[Requirement]:
    return [each for rule in rules if (each := rule.requirement) and (each.reads_results or each.reads_words)]


async def _add(conversations: Conversations, evidence: Evidence, entries: Sequence[Entry]) -> None:
    for passage in await conversations.expanded(entries) if entries else ():
        await evidence.take(passage)
        await conversations.give_way()
