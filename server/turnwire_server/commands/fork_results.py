"""Carries a conversation's long results into its fork, whole, and without holding them in memory."""

from collections.abc import Iterable
from functools import partial

from turnwire import v1 as pb
from turnwire_server.session.content import message_of
from turnwire_server.session.numbering import results_in
from turnwire_server.session.record_pb2 import Record
from turnwire_server.store import shared_content
from turnwire_server.util import long_work


class CarriedResults:
    """Follows the original's log while it is copied. Its history has only the excerpts."""

    def __init__(self) -> None:
        self._waiting: dict[str, Record] = {}
        """By call id, until the result joins the history."""
        self._stored: set[bytes] = set()

    def read(self, record: Record) -> None:
        if record.HasField("excerpt") and (message := message_of(record.event)):
            self._waiting[_call_id(message)] = record
        elif record.event.HasField("run_ended"):
            ended = record.event.run_id  # An invocation's never will, but another run's may yet.
            self._waiting = {
                call_id: each
                for call_id, each in self._waiting.items()
                if each.event.run_id != ended or each.event.HasField("message_added")
            }

    def whole(self, messages: Iterable[pb.Message]) -> list[pb.Message]:
        originals = ((each, self._waiting.get(_call_id(each))) for each in messages)
        return [(original and message_of(original.event)) or each for each, original in originals]

    async def copy(self, whole: pb.Message, envelope: Record) -> tuple[pb.Event, Record]:
        """What the fork logs for a message."""
        if original := self._waiting.pop(_call_id(whole), None):
            envelope.excerpt.CopyFrom(original.excerpt)
        elif not envelope.HasField("passages"):
            return pb.Event(message_added=whole), envelope
        envelope.event.message_added.CopyFrom(whole)
        by_reference = partial(shared_content.by_reference, envelope, self._stored)
        envelope = await long_work.run(by_reference, on_thread=original is not None)
        event = pb.Event(message_added=envelope.event.message_added)
        envelope.ClearField("event")
        return event, envelope


def _call_id(message: pb.Message) -> str:
    return next((result.call_id for _, result in results_in([message])), "")
