"""Streams a run's reply to a chat's page."""

from collections.abc import Callable, Set
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.api.http.chat.chats import Chat
from turnwire_server.api.http.chat.event_writer import EventWriter
from turnwire_server.api.http.chat.history import cut_off_calls
from turnwire_server.api.http.chat.outline import Position
from turnwire_server.api.http.chat.replies import ReplyTranslator
from turnwire_server.api.http.responses import Write
from turnwire_server.session.pending import Pending

HEARTBEAT = b": idle\n\n"


class StreamStart(NamedTuple):
    """Where a reply begins."""

    position: Position
    answered_step: Position | None = None
    """Where the calls are that were answered together with a message, whose own run follows theirs."""


class ReplyStream:
    """One response's way through a chat's events."""

    def __init__(self, chat: Chat, shown_call_ids: Set[str], writer: EventWriter, write: Write) -> None:
        self._chat = chat
        self._shown_call_ids = shown_call_ids
        self._writer = writer
        self._write = write

    async def send(self, start: StreamStart) -> None:
        """Write the run's reply until it waits for an answer, or ends."""
        position, step = start
        self._writer.begin(position.run_id)
        await self._write(self._writer.take())
        await self._write_preamble(position.run_id)
        reply = ReplyTranslator(self._writer, self._shown_call_ids)
        if step and step.run_id != position.run_id and not position.other_session_id and await self._is_held_up(step):
            is_waiting = True
        else:
            is_waiting = await self._follow(position, reply.add, reply.pending, lambda: reply.ended)
        if is_waiting:
            reply.pause(self._chat.caller, has_user=self._chat.has_user)
            await self._write(self._writer.take())

    async def _write_preamble(self, run_id: str) -> None:
        """What a reply has that is not among its events, unless the page goes on from the middle of it."""
        if (run := await self._chat.run(run_id)).HasField("rating"):
            self._writer.describe_reply(rating=run.rating.score)
        if run.source != pb.RUN_SOURCE_ASIDE and (self._writer.can_change_earlier_replies or not self._shown_call_ids):
            calls = await cut_off_calls(self._chat, run)
            self._writer.cut_off_calls([each for each in calls if each.call.call_id not in self._shown_call_ids])

    async def _is_held_up(self, step: Position) -> bool:
        """Follows the answered step to its end, or until it waits for somebody else."""
        calls = ReplyTranslator(self._writer, self._shown_call_ids)
        has_ended = False

        def add(event: pb.Event) -> None:
            nonlocal has_ended
            has_ended |= event.WhichOneof("kind") in ("step_ended", "run_ended")
            if not has_ended:
                (calls.add if self._writer.can_change_earlier_replies else calls.pending.add)(event)

        if not await self._follow(step, add, calls.pending, lambda: has_ended):
            return False
        if self._chat.waits_for_others(calls.pending):
            return True
        await self._chat.send(pb.Command(run_id=step.run_id, abort=pb.Stop()))  # As the message would by itself.
        return False

    async def _follow(
        self, position: Position, add: Callable[[pb.Event], object], pending: Pending, is_done: Callable[[], bool]
    ) -> bool:
        """Gives a run's events to `add`, and writes what it makes of them. True if it stopped because the run waits."""
        session_id = position.other_session_id or self._chat.session_id
        found = await self._chat.api.call(self._chat.caller, pb.GetSessionRequest(session_id=session_id))
        stored = found.session.last_sequence
        cursor = position.after_sequence
        is_waiting = False

        async def take(frame: pb.WatchResponse) -> bool:
            nonlocal cursor, is_waiting
            for event in frame.events:
                cursor = event.sequence or cursor
                if event.run_id == position.run_id:
                    add(event)
            # A wait in the part that was already stored may be over by that part's end.
            is_waiting = pending.suspended and cursor >= stored and not is_done()
            await self._write(self._writer.take() if frame.events else HEARTBEAT)
            return is_waiting or is_done()

        await self._chat.api.stream(
            self._chat.caller, pb.WatchRequest(session_id=session_id, after_sequence=cursor), take
        )
        return is_waiting
