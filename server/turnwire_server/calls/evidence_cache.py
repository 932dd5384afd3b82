"""Keeps the evidence of each open session that a rule reads, so that a call's gate need not read the log."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from weakref import WeakKeyDictionary

from turnwire import v1 as pb
from turnwire_server.live.journal import Journal, Journals
from turnwire_server.policy.evidence import Evidence
from turnwire_server.policy.requirements import Requirement
from turnwire_server.policy.rules import ToolRule, as_meant_for
from turnwire_server.session.passages import READ_KINDS, Entry, PassageReader, brings_passages
from turnwire_server.session.record_pb2 import Passage
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import sessions
from turnwire_server.store.log import SessionRef
from turnwire_server.store.passages import Conversations

MAX_FOLLOWED_EVENTS = 64
MAX_FOLLOWED_CHARACTERS = 200_000
"""A larger append is left for a read that gives way to other runs."""
_NOTHING = Evidence(())


class _Follower:
    """One session's evidence, as of a sequence of its log."""

    def __init__(self, requirements: Collection[Requirement], *, is_child: bool) -> None:
        self.evidence = Evidence(requirements)
        self.reader = PassageReader(is_child=is_child)
        self.sequence = 0
        self.unread: Sequence[Entry] = ()
        """Entries up to that sequence that the evidence has yet to take."""

    def take(self, tx: Transaction) -> None:
        if self.unread or self.sequence != tx.committed.sequence or len(tx.events) > MAX_FOLLOWED_EVENTS:
            return
        records = tx.appended.records
        wanted = (records[at] for at, (kind, _) in enumerate(tx.events) if kind in READ_KINDS)
        self.sequence = tx.state.sequence
        if not (entries := [entry for record in wanted for entry in self.reader.read(record)]):
            return
        passages = [each for each in entries if isinstance(each, Passage)]
        if len(passages) < len(entries) or sum(each.ByteSize() for each in passages) > MAX_FOLLOWED_CHARACTERS:
            self.unread = entries
            return
        for passage in passages:
            self.evidence.add(passage)


class EvidenceCache:
    """An observer of commits. A session's evidence goes when its journal does, as at an erasure."""

    def __init__(self, journals: Journals, rules_for: Callable[[str], Sequence[ToolRule]]) -> None:
        self._journals = journals
        self._rules_for = rules_for
        self._followers: WeakKeyDictionary[Journal, _Follower] = WeakKeyDictionary()
        self._locks: WeakKeyDictionary[Journal, asyncio.Lock] = WeakKeyDictionary()

    def __call__(self, key: SessionRef, tx: Transaction) -> None:
        if tx.new_session is not None:
            self._follow_from_start(key, tx, tx.new_session)
        elif self._followers and (journal := self._journals.find(key)) and (follower := self._followers.get(journal)):
            follower.take(tx)

    def current(self, journal: Journal, tx: Transaction, rules: Sequence[ToolRule]) -> Evidence | None:
        """What these rules need, with all that the transaction holds. None if `catch_up` must come first."""
        if not (needed := _reading(rules)):
            return _NOTHING
        follower = self._followers.get(journal)
        if follower is None or follower.unread or follower.sequence != tx.committed.sequence:
            return None
        is_current = not any(brings_passages(kind, event) for kind, event in tx.events)
        return follower.evidence if is_current and follower.evidence.requirements.issuperset(needed) else None

    async def catch_up(self, journal: Journal, rules: Sequence[ToolRule]) -> Evidence:
        """What these rules need. It reads what was not followed, which is all of the log if the rules have changed."""
        if not _reading(rules):
            return _NOTHING
        async with self._locks.setdefault(journal, asyncio.Lock()):
            needed = _reading([*rules, *self._rules_for(journal.key.tenant)])
            conversations = Conversations(self._journals.log, journal.key.tenant)
            # It is taken out meanwhile, so that no commit feeds it, and a read that fails leaves no half of one.
            follower = self._followers.pop(journal, None)
            if follower is None or not follower.evidence.requirements.issuperset(needed):
                session = await sessions.get(self._journals.database, journal.key)
                follower = _Follower(needed, is_child=bool(session.parent_session_id))
                if (run := journal.state.run) and run.traits.is_mirrored:
                    # Its parent's evidence stands still meanwhile, and reading that anew would read every sibling.
                    parent = await self._journals.open(SessionRef(journal.key.tenant, session.parent_session_id))
                    follower.evidence = (await self.catch_up(parent, rules)).copy()
                else:
                    async for passage in conversations.inherited(session):
                        follower.evidence.add(passage)
            await _add(conversations, follower.evidence, follower.unread)
            follower.unread = ()
            while follower.sequence < journal.state.sequence:
                before = follower.sequence
                async for record in conversations.records(journal.key.session_id, before):
                    await _add(conversations, follower.evidence, follower.reader.read(record))
                    follower.sequence = record.event.sequence
                if follower.sequence == before:
                    raise journal.key.missing()
            if follower.sequence > journal.state.sequence:
                await journal.catch_up()
            self._followers[journal] = follower
            return follower.evidence

    def _follow_from_start(self, key: SessionRef, tx: Transaction, session: pb.Session) -> None:
        """Most conversations have only a call or two under a rule, and these should not have to read the log."""
        if (
            (run := tx.state.run)
            and not session.parent_session_id
            and (needed := _reading(self._rules_for(key.tenant)))
        ):
            rules = self._rules_for(key.tenant)
            if any(_reading(as_meant_for(tool, rules)) for tool in run.plan.tools) and (
                journal := self._journals.find(key)
            ):
                follower = self._followers[journal] = _Follower(needed, is_child=False)
                follower.take(tx)


def _reading(rules: Sequence[ToolRule]) -> list[Requirement]:
    return [each for rule in rules if (each := rule.requirement) and (each.reads_results or each.reads_words)]


async def _add(conversations: Conversations, evidence: Evidence, entries: Sequence[Entry]) -> None:
    for passage in await conversations.expanded(entries) if entries else ():
        evidence.add(passage)
        await conversations.give_way()
