"""What an end user's token is sent: no notes, summaries, warnings or tools' details, unless the agent allows it.

It is never sent an approval's earlier effects.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.policy import end_users
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.settings import Policies
from turnwire_server.store import runs, sessions
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.util.errors import Refused, not_found

_EARLIER_EFFECTS = ("earlier_effects", "earlier_effect_count")


class EndUserView:
    """Confines the request of one RPC, and filters its responses."""

    def __init__(self, log: Log, policies: Policies, caller: Caller) -> None:
        self._log = log
        self._open_agents = {name for name, agent in policies.agents.items() if agent.show_internals_to_end_users}
        self._caller = caller
        self._key = SessionRef(caller.tenant, "")

    async def confine(self, request: Message) -> None:
        session_id = await end_users.confine(self._log.database, self._caller, request)
        if not isinstance(request, pb.RunRequest):  # Its first ack names its session.
            self._key = self._key._replace(session_id=session_id)
        if isinstance(request, pb.GetBlobRequest):
            # A blob's id can be guessed, and may point into a note.
            event = await sessions.event_of_blob(self._log, self._key, request.blob_id)
            if _is_note(event.message_added) and not await self._shows_internals():
                raise not_found("blob", request.blob_id, "blob_id")

    async def filter(self, response: Message) -> None:
        """Changes the response in place."""
        if isinstance(response, pb.AskResponse):
            self._key = self._key._replace(session_id=response.session_id)
        elif isinstance(response, pb.RunResponse) and response.acks and not self._key.session_id:
            self._key = self._key._replace(session_id=response.acks[0].session_id)
        internals = list(_internals(response))
        for holder, field in internals:
            if field in _EARLIER_EFFECTS:
                holder.ClearField(field)  # They may be another user's, whatever the agent allows.
        if internals and not await self._shows_internals():
            for holder, field in internals:
                if field == "messages":
                    _drop_notes(holder)
                else:
                    holder.ClearField(field)

    async def _shows_internals(self) -> bool:
        """Only if every agent that has run in the session, or in one that it was copied from, allows it."""
        key = self._key
        if not (self._open_agents and key.session_id):
            return False
        while key.session_id:
            if not await runs.names_in(self._log.database, key.session_id) <= self._open_agents:
                return False
            try:
                session = await sessions.get(self._log.database, key)
            except Refused:
                return False  # The original is deleted, so nothing says who wrote the copy.
            key = key._replace(session_id=session.forked_from_session_id or session.parent_session_id)
        return True


def _internals(message: Message) -> Iterator[tuple[Message, str]]:
    """Each field to hide, at any depth. An event that loses its kind keeps its sequence, so a cursor sees no gap."""
    for field, value in message.ListFields():
        if field.name in ("details_json", *_EARLIER_EFFECTS) or isinstance(value, pb.Warning) or _is_note(value):
            yield message, field.name
        elif isinstance(value, pb.Compacted):
            yield value, "summary"
        elif isinstance(value, Message):
            yield from _internals(value)
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for item in value:
                yield from _internals(item)
            if any(map(_is_note, value)):
                yield message, field.name


def _is_note(value: object) -> bool:
    return isinstance(value, pb.Message) and value.role == pb.ROLE_NOTE


def _drop_notes(page: Any) -> None:
    for index in reversed(range(len(page.messages))):
        if _is_note(page.messages[index]):
            del page.messages[index]
