"""Carries a conversation's passages into its fork, which must keep them when the original and its children are gone."""

from collections.abc import Sequence

from turnwire import v1 as pb
from turnwire_server.session.passages import PassageReader, delegating_ids
from turnwire_server.session.record_pb2 import Passage, Passages, Record
from turnwire_server.store.passages import Conversations


class CarriedPassages:
    """Follows the original's log while it is copied, and notes what the copied messages do not show by themselves."""

    def __init__(self, conversations: Conversations, original: pb.Session) -> None:
        self._conversations = conversations
        self._original = original
        self._reader = PassageReader(is_child=bool(original.parent_session_id))
        self._copy_reader = PassageReader(is_child=False)
        self.waiting: list[Passage] = []
        """Those that no copied message has yet."""

    async def read(self, record: Record) -> None:
        if record.event.sequence == 1:
            self.waiting += [each async for each in self._conversations.inherited(self._original)]
        if entries := self._reader.read(record):
            self.waiting += await self._conversations.expanded(entries)

    def share_out(self, messages: Sequence[pb.Message]) -> list[Passages | None]:
        """For each of the messages that were just copied: its passages, or None if it shows just those."""
        if not messages:
            return []
        places = {
            each.content[0].tool_result.call_id: at for at, each in enumerate(messages) if each.role == pb.ROLE_TOOL
        }
        shares = [Passages() for _ in messages]
        place = 0
        for passage in self.waiting:
            place = max(place, places.get(passage.call_id, 0))
            shares[place].passages.append(passage)
            shares[place].passages[-1].step = 0
        self.waiting = []
        return [None if self._shows(message, share) else share for message, share in zip(messages, shares, strict=True)]

    def _shows(self, message: pb.Message, share: Passages) -> bool:
        return self._copy_reader.read_message(message) == list(share.passages) and not delegating_ids(message)
