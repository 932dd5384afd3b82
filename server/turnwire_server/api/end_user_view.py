"""What an end user's token is sent: no notes, summaries, warnings or tools' details, unless the agent allows it."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.policy.settings import Policies
from turnwire_server.store import runs, sessions
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.util.errors import Refused, not_found


class EndUserView:
    """Filters the responses of one RPC. It also stands in for the stream that they are written to."""

    def __init__(self, log: Log, policies: Policies, key: SessionRef, stream: Any = None) -> None:
        """The key's session id is empty if the request named no session."""
        self._log = log
        self._open_agents = {name for name, agent in policies.agents.items() if agent.show_internals_to_end_users}
        self._key = key
        self._stream = stream

    async def read(self) -> Any:
        return await self._stream.read()

    async def send_initial_metadata(self, initial_metadata: tuple[()]) -> None:
        await self._stream.send_initial_metadata(initial_metadata)

    async def write(self, response: Message) -> None:
        await self._stream.write(await self.filtered(response))

    async def filtered(self, response: Message) -> Message:
        """Changes the response in place."""
        if isinstance(response, pb.AskResponse):
            self._key = self._key._replace(session_id=response.session_id)
        elif isinstance(response, pb.RunResponse) and response.acks and not self._key.session_id:
            self._key = self._key._replace(session_id=response.acks[0].session_id)
        internals = list(_internals(response))
        if internals and not await self._shows_internals():
            for holder, field in internals:
                if field == "messages":
                    _drop_notes(holder)
                else:
                    holder.ClearField(field)
        return response

    async def check_blob(self, request: pb.GetBlobRequest) -> None:
        """A blob's id can be guessed, and may point into a note."""
        event = await sessions.event_of_blob(self._log, self._key, request.blob_id)
        if event.message_added.role == pb.ROLE_NOTE and not await self._shows_internals():
            raise not_found("blob", request.blob_id, "blob_id")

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
        if field.name == "details_json" or isinstance(value, pb.Warning) or _is_note(value):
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
