"""Turns a chat client's request into RPCs, and streams the reply. The history comes from the log, not the client."""

import asyncio
from collections.abc import Callable, Set
from contextlib import suppress
from hashlib import sha256
from typing import Any

from cachetools import LRUCache

from turnwire import v1 as pb
from turnwire_server.api.api import Api
from turnwire_server.api.http.chat.answered_step import AnsweredStep
from turnwire_server.api.http.chat.event_writer import EventWriter
from turnwire_server.api.http.chat.outline import Outline, Position, shown_message_id
from turnwire_server.api.http.chat.replies import FINISHED, ReplyTranslator
from turnwire_server.api.http.chat.requests import ChatRequest
from turnwire_server.api.http.responses import Write
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller
from turnwire_server.session.content import copy_blocks
from turnwire_server.session.pending import Pending
from turnwire_server.util import long_work
from turnwire_server.util.errors import Refused, conflict, invalid, not_found

HEARTBEAT = b": idle\n\n"
ANSWERED_STEP_SECONDS = 20
"""How long a message waits for the calls that came answered with it, before it is left with their run."""


class Chat:
    """One chat, as one caller may use it. The chat's id is its session's key."""

    def __init__(self, api: Api, outlines: LRUCache[str, Outline], caller: Caller, chat_id: str, user_key: str) -> None:
        if not validation.label(chat_id, "the chat's id"):
            raise invalid("the chat's id", "it is empty")
        self._api = api
        self._outlines = outlines
        self._caller = caller
        self._key = chat_id
        self._user_key = user_key
        self._has_user = bool(user_key) or caller.user_key is not None
        """Whether a customer reads it, with a token of their own or through a backend."""
        self._session_id = ""
        self._earlier_events: list[pb.Event] = []
        """What became of the calls that were answered together with a message."""

    async def read(self, take: Callable[[pb.Event], object], after_sequence: int = 0) -> None:
        """Give each stored event to `take`. There are none before the chat's first message."""

        async def take_all(frame: pb.WatchResponse) -> None:
            for event in frame.events:
                if event.sequence:
                    take(event)

        if self._session_id or (await self._find()).session_id:
            watch = pb.WatchRequest(session_id=self._session_id, after_sequence=after_sequence, stop_at_end=True)
            await self._api.stream(self._caller, watch, take_all)

    async def outline(self) -> tuple[pb.Session, Outline]:
        """Both are empty before the chat's first message."""
        session = await self._find()
        outline = self._outlines.get(session.session_id) or Outline()
        if outline.sequence < session.last_sequence:
            await self.read(outline.add, outline.sequence)
            self._outlines[session.session_id] = outline
        return session, outline

    async def blob(self, blob: pb.Blob) -> bytes:
        pieces = []

        async def take(piece: pb.GetBlobResponse) -> None:
            pieces.append(piece.data)

        request = pb.GetBlobRequest(session_id=self._session_id, blob_id=blob.blob_id)
        await self._api.stream(self._caller, request, take)
        return b"".join(pieces)

    async def submit(self, agent: str, request: ChatRequest) -> Position:
        """Act on a request, and return where the stream that answers it begins."""
        if request.input is not None:
            self._caller.require("run")  # First, or a token with no scope would be told that it lacks `read`.
        session, outline = await self.outline()
        if request.input is None:
            position = _where_client_stands(outline, request)
            for approval_id in (*(each.approval_id for each in request.decisions), *self._dismissed(request)):
                if approval_id not in outline.waits:
                    raise not_found("approval", approval_id, "messages")
            await self._answer(outline, request)
            return position
        if not request.input:
            raise invalid("messages", "the user's newest message is empty")
        step = None
        if answered_at := await self._answer_before_message(outline, request):
            step = await self._follow(answered_at)
            session, outline = await self.outline()
        if repeated := _repeated(outline, request):
            self._earlier_events = step.events if step and step.start.run_id != repeated.run_id else []
            return repeated
        pending = await self._pending(outline)
        if cut := _cut_sequence(outline, request, is_waiting=any(pending)):
            fork = pb.ForkSessionRequest(session_id=session.session_id, before_sequence=cut, take_session_key=True)
            session = (await self._api.call(self._caller, fork)).session
        send = pb.SendRequest(
            start=pb.Start(session_key=self._key, user_key=self._user_key, message_id=request.message_id)
        )
        send.start.agent.CopyFrom(pb.Agent(name=agent, deferred_tools=request.tools))
        copy_blocks(request.input, send.start.input)
        request.input = []  # It may be large.
        is_aside = not cut and any(pending) and (_is_stale(outline, request) or self._waits_for_others(pending))
        is_aside |= not cut and step is not None and not step.ended  # Interrupting would undo the answers.
        ack = await self._start_once(session, send, pb.ON_BUSY_ASIDE if is_aside else pb.ON_BUSY_INTERRUPT)
        self._session_id = ack.session_id
        if step and step.start.run_id == ack.run_id:
            return step.start  # The message follows the calls, in their own run.
        self._earlier_events = step.events if step and not cut else []
        return Position(0 if ack.aside_session_id else ack.after_sequence, ack.run_id, ack.aside_session_id)

    async def stream(self, position: Position, shown_call_ids: Set[str], writer: EventWriter, write: Write) -> bool:
        """Write the run's reply until it waits for an answer, or ends. Returns whether it has ended."""
        session_id = position.aside_session_id or self._session_id
        found = await self._api.call(self._caller, pb.GetSessionRequest(session_id=session_id))
        stored = found.session.last_sequence
        reply = ReplyTranslator(writer, shown_call_ids)
        cursor = position.after_sequence

        async def take(frame: pb.WatchResponse) -> bool:
            nonlocal cursor
            for event in frame.events:
                cursor = event.sequence or cursor
                if event.run_id == position.run_id:
                    reply.add(event)
            # A wait in the part that was already stored may be over by that part's end.
            pauses = reply.pending.suspended and cursor >= stored
            if pauses:
                reply.pause(for_end_user=self._caller.user_key is not None, has_user=self._has_user)
            await write(writer.take() if frame.events else HEARTBEAT)
            return pauses or reply.ended

        writer.begin(position.run_id)
        earlier = ReplyTranslator(writer, shown_call_ids)
        for event in self._earlier_events if writer.can_change_earlier_replies else ():
            earlier.add(event)
        self._earlier_events = []
        await write(writer.take())
        await self._api.stream(self._caller, pb.WatchRequest(session_id=session_id, after_sequence=cursor), take)
        return reply.ended

    async def _start_once(self, session: pb.Session, send: pb.SendRequest, on_busy: pb.OnBusy.ValueType) -> pb.Ack:
        """Two copies of one request may both get this far. After a rewind, the same message is a new request."""
        start = send.start
        same = sha256(session.forked_from_session_id.encode())
        await long_work.run(lambda: same.update(start.SerializeToString(deterministic=True)))
        start.on_busy = on_busy
        while True:
            start.request_id = f"chat/{same.hexdigest()}" if start.message_id else ""
            try:
                ack: pb.Ack = (await self._api.call(self._caller, send)).ack
            except Refused as error:
                if error.reason != "REQUEST_ID_REUSED" or start.on_busy == pb.ON_BUSY_ASIDE:
                    raise
                start.on_busy = pb.ON_BUSY_ASIDE  # As it was the first time, when the run still waited.
                continue
            if not start.request_id or ack.session_id == session.session_id:
                return ack
            if ack.session_id == (await self._find()).session_id:
                return ack
            # The id was used in a session that is no longer this chat. Both copies come to the same next id.
            same.update(ack.session_id.encode())

    async def _find(self) -> pb.Session:
        request = pb.GetSessionRequest(session_key=self._key, user_key=self._user_key)
        try:
            session: pb.Session = (await self._api.call(self._caller, request)).session
        except Refused as error:
            if error.reason != "SESSION_NOT_FOUND":
                raise
            session = pb.Session()
        self._session_id = session.session_id
        return session

    async def _pending(self, outline: Outline) -> Pending:
        pending = Pending()
        if outline.live_run:
            await self.read(pending.add, outline.live_run.after_sequence)
        return pending

    def _waits_for_others(self, pending: Pending) -> bool:
        """Whether the run waits for a manager or a bank, so that asking "any news?" must not withdraw the request."""
        return not all(wait.kind.may_answer(wait.request, self._caller.scopes, self._has_user) for wait in pending)

    def _dismissed(self, request: ChatRequest) -> list[str]:
        return request.dismissed_approval_ids if "approve" in self._caller.scopes else []

    async def _answer(self, outline: Outline, request: ChatRequest) -> None:
        """Clients send old answers again, so only those that the run still waits for count."""
        pending = await self._pending(outline)
        for decision in request.decisions:
            if decision.approval_id in pending.waits:
                await self._decide(decision)
        await self._deny_dismissed(pending, request)
        await self._resolve(pending, request)

    async def _answer_before_message(self, outline: Outline, request: ChatRequest) -> Position | None:
        """Where the calls are that this request has answered, now or when it was first sent.

        An approval that another request gave is no reason for this message to wait: it may well say "stop".
        """
        answered = [
            decision.approval_id
            for decision in request.decisions
            if decision.approval_id in outline.waits and await self._decide(decision, request.message_id)
        ]
        if not (answered or request.results):
            return None
        pending = await self._pending(outline)
        if answered := answered + await self._resolve(pending, request):
            await self._deny_dismissed(pending, request)
        return max((outline.waits[each] for each in answered if each in outline.waits), default=None)

    async def _follow(self, start: Position) -> AnsweredStep:
        """Until the step ends, waits again or has taken too long."""
        step = AnsweredStep(start)
        stored = (await self._find()).last_sequence

        async def take(frame: pb.WatchResponse) -> bool:
            for event in frame.events:
                step.add(event)
            return step.ended or step.waits_again(stored)

        watch = pb.WatchRequest(session_id=self._session_id, after_sequence=start.after_sequence)
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWERED_STEP_SECONDS):
                await self._api.stream(self._caller, watch, take)
        return step

    async def _deny_dismissed(self, pending: Pending, request: ChatRequest) -> None:
        for approval_id in self._dismissed(request):
            if approval_id in pending.waits:
                await self._decide(pb.Decide(approval_id=approval_id))

    async def _decide(self, decision: pb.Decide | pb.ApproveEdited, message_id: str = "") -> bool:
        """With the id of the message that it came with, a decision that is sent again succeeds again."""
        same = sha256(message_id.encode() + decision.SerializeToString(deterministic=True))
        kind = "decide" if isinstance(decision, pb.Decide) else "approve_edited"
        return await self._send(request_id=f"chat/{same.hexdigest()}" if message_id else "", **{kind: decision})

    async def _resolve(self, pending: Pending, request: ChatRequest) -> list[str]:
        """Returns the ids of the calls that were waiting for these results."""
        resolved = []
        for result in request.results:
            if (wait := pending.waits.get(result.call_id)) and isinstance(wait.request, pb.PendingCall):
                result.session_id = self._session_id
                await self._send(resolve_call=result)
                resolved.append(result.call_id)
        return resolved

    async def _send(self, **command: Any) -> bool:
        """False if the wait was already settled."""
        try:
            await self._api.call(self._caller, pb.SendRequest(command=pb.Command(**command)))
        except Refused as error:
            if error.reason not in ("APPROVAL_SETTLED", "CALL_SETTLED"):  # The stream will show how.
                raise
            return False
        return True


def _where_client_stands(outline: Outline, request: ChatRequest) -> Position:
    """After the last reply whose calls it shows, or else at the start of the run that answers its newest message."""
    answered = [*(each.approval_id for each in request.decisions), *request.dismissed_approval_ids]
    reached = [outline.calls[each] for each in request.shown_call_ids if each in outline.calls]
    reached += [outline.waits[each] for each in answered if each in outline.waits]
    index = outline.message_indexes.get(request.message_id)
    if index is not None and (run := outline.runs.get(outline.user_messages[index].run_id)):
        reached.append(run.start)
    if reached:
        return max(reached)
    raise conflict("NOTHING_TO_CONTINUE", "the last message is not the user's, and answers no call of this chat")


def _repeated(outline: Outline, request: ChatRequest) -> Position | None:
    """The run that already answers this very message, unless a new reply is wanted."""
    if request.again == "always" or not outline.ends_with(request.message_id, request.input or []):
        return None
    if (run := outline.runs.get(outline.user_messages[-1].run_id)) is None:
        return None
    if run.stop_reason is None or (request.again == "if_failed" and run.stop_reason in FINISHED):
        return run.start
    return None


def _is_stale(outline: Outline, request: ChatRequest) -> bool:
    """Whether the client lacks the chat's newest message, and so has not seen what its run waits for."""
    if request.shown_message_ids is None or not outline.user_messages:
        return False
    newest = outline.user_messages[-1]
    return shown_message_id(newest.message_id, newest.sequence) not in request.shown_message_ids


def _cut_sequence(outline: Outline, request: ChatRequest, *, is_waiting: bool) -> int:
    """The user's message that this one replaces, in an edit or a regeneration. 0 if it only adds to the chat."""
    if (index := outline.message_indexes.get(request.message_id)) is None:
        return 0
    replaced = outline.user_messages[index]
    is_overtaken = index < len(outline.user_messages) - 1
    # A stale tab that regenerates its last reply looks like any tab that regenerates an earlier one.
    may_be_stale = is_overtaken and not request.is_edit and replaced.is_same(request.input or [])
    if may_be_stale and (is_waiting or request.again == "if_failed"):
        raise conflict(
            "CHAT_OUT_OF_DATE", "the chat has gone on since this message; if the page is out of date, reload it"
        )
    return replaced.sequence
