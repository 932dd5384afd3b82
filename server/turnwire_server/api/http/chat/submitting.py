"""Turns a chat client's request into RPCs."""

from collections.abc import Iterable
from hashlib import sha256
from itertools import pairwise

from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.api.http.chat.chats import Chat
from turnwire_server.api.http.chat.outline import Aside, Outline, Position, UserMessage
from turnwire_server.api.http.chat.replies import FINISHED
from turnwire_server.api.http.chat.requests import ChatRequest
from turnwire_server.api.http.chat.streaming import StreamStart
from turnwire_server.session.content import copy_blocks
from turnwire_server.session.pending import Pending
from turnwire_server.session.waits import Wait
from turnwire_server.util.errors import Refused, conflict, invalid, not_found

_UNANSWERED = "Not answered: the user sent a new message instead."


class Submitter:
    """Sends one chat its messages, decisions and results."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    async def submit(self, agent: str, request: ChatRequest) -> StreamStart:
        """Act on a request, and return where the stream that answers it begins."""
        if request.input is not None:
            self._chat.caller.require("run")  # First, or a token with no scope would be told that it lacks `read`.
        session, outline = await self._chat.outline()
        if request.after_reply_id:
            return StreamStart(await self._reply_after(outline, request.after_reply_id))
        aside = await self._aside(outline, request.message_id)
        if request.input is None:
            position = await self._unfinished(aside, request) or _where_client_stands(outline, request)
            for approval_id in (*(each.approval_id for each in request.decisions), *self._dismissed(request)):
                if approval_id not in outline.waits:
                    raise not_found("approval", approval_id, "messages")
            await self._send_all(self._answers(await self._chat.pending(outline), request))
            return StreamStart(position)
        if not request.input:
            raise invalid("messages", "the user's newest message is empty")
        return await self._submit_message(agent, request, session, outline, aside)

    async def _reply_after(self, outline: Outline, reply_id: str) -> Position:
        """A turn that the model scheduled has no message to send again, so its page is given the same reply back."""
        following = dict(pairwise(outline.reply_ids)).get(reply_id)
        if following and (start := await self._chat.start_of(following)):
            return start
        raise conflict("NOTHING_TO_CONTINUE", "there is no reply to regenerate; if the page is out of date, reload it")

    async def _aside(self, outline: Outline, message_id: str) -> Aside | None:
        if not message_id or message_id in outline.message_indexes:
            return None
        for each in await self._chat.lineage(outline) if outline.has_copied_asides else [outline]:
            for aside in await self._chat.asides(each):
                if aside.message_id == message_id:
                    return aside
        return None

    async def _unfinished(self, aside: Aside | None, request: ChatRequest) -> Position | None:
        """Where an aside begins, if the client resumes with only a part of its answer."""
        if aside is None or request.decisions or aside.is_answered_by(request.newest_text):
            return None
        return aside.start if aside.answer_digest or await self._chat.is_live(aside.run_id) else None

    async def _submit_message(
        self, agent: str, request: ChatRequest, session: pb.Session, outline: Outline, aside: Aside | None
    ) -> StreamStart:
        """The message is stored before any answer that came with it, so that nothing runs if it is refused.

        An interruption would undo those answers. So the live run ends with their step, and the message's run follows.
        """
        pending = await self._chat.pending(outline)
        answers = self._answers(pending, request)
        answered = [*answers, *(each.approval_id for each in request.decisions)]
        step = max((outline.waits[each] for each in answered if each in outline.waits), default=None)
        send = pb.SendRequest(
            start=pb.Start(session_key=self._chat.key, user_key=self._chat.user_key, message_id=request.message_id)
        )
        send.start.agent.CopyFrom(pb.Agent(name=agent, deferred_tools=request.tools))
        answer_ids = [*(each.approval_id for each in request.decisions), *(each.call_id for each in request.results)]
        envelope = repr(answer_ids).encode() + send.SerializeToString(deterministic=True)
        send.start.request_id = _request_id(session, envelope) if request.message_id else ""
        copy_blocks(request.input or [], send.start.input)
        request.input = []  # It may be large.
        index = outline.message_indexes.get(request.message_id)
        logged = aside.question if aside else None if index is None else outline.user_messages[index]
        is_unchanged = logged is not None and await self._is_unchanged(send.start, session, logged)
        if aside:
            if not (is_unchanged and aside.start):
                raise invalid(
                    "messages", "a message that was sent while a call waited cannot be edited; send a new one"
                )
            await self._send_all(answers, pending)
            return StreamStart(aside.start)
        if is_unchanged and (repeated := _repeated(outline, request)):
            await self._send_all(answers, pending)
            return StreamStart(repeated, step)
        on_busy = pb.ON_BUSY_QUEUE if answers else pb.ON_BUSY_INTERRUPT
        if cut := _cut_sequence(outline, request, is_unchanged=is_unchanged, is_waiting=any(pending)):
            fork = pb.ForkSessionRequest(session_id=session.session_id, before_sequence=cut, take_session_key=True)
            session = (await self._chat.api.call(self._chat.caller, fork)).session
            answers, step, on_busy = {}, None, pb.ON_BUSY_INTERRUPT  # Their calls are cut off.
        elif any(pending) and (_is_stale(outline, request) or self._chat.waits_for_others(pending)):
            on_busy = pb.ON_BUSY_ASIDE
        send.start.on_busy = on_busy
        ack = await self._start_once(session, outline, send, envelope)
        self._chat.session_id = ack.session_id
        if on_busy == pb.ON_BUSY_QUEUE and step:
            await self._answer_ahead_of(ack.run_id, step.run_id, pending, answers)
        else:
            await self._send_all(answers, pending)
        position = Position(0 if ack.aside_session_id else ack.after_sequence, ack.run_id, ack.aside_session_id)
        return StreamStart(position, step)

    async def _is_unchanged(self, start: pb.Start, session: pb.Session, logged: UserMessage) -> bool:
        """Whether the chat has this very message. The client has it as it was typed, and the log as it was kept."""
        if logged.is_same(list(start.input)):
            return True
        if (screened := await self._chat.api.screen_only(self._chat.caller, session, start)) is None:
            return False
        kept, first_answer = screened
        return logged.is_same(kept) or (first_answer is not None and first_answer.run_id == logged.run_id)

    async def _answer_ahead_of(
        self, queued_id: str, live_id: str, pending: Pending, answers: dict[str, pb.Command]
    ) -> None:
        """Ends all of the live run's waits. If an answer is refused, so is the message that was queued with it."""
        try:
            await self._chat.send(pb.Command(run_id=live_id, pause=pb.Stop()))
            await self._send_all({wait.id: self._dismissal(wait) for wait in pending} | answers, pending)
        except Refused as error:
            if error.code != StatusCode.UNAVAILABLE:  # That is sent again as it was.
                await self._chat.send(pb.Command(run_id=queued_id, abort=pb.Stop()))
            raise

    async def _start_once(self, session: pb.Session, outline: Outline, send: pb.SendRequest, envelope: bytes) -> pb.Ack:
        """Two copies of one request may both get this far. If its id has been spent, both come to the same next one."""
        while True:
            send.start.request_id = _request_id(session, envelope) if send.start.message_id else ""
            ack: pb.Ack = (await self._chat.api.call(self._chat.caller._replace(in_chat=True), send)).ack
            if not send.start.request_id:
                return ack
            if (run := outline.runs.get(ack.run_id)) and run.stop_reason == pb.STOP_REASON_ABORTED:
                envelope += ack.run_id.encode()  # It was taken off the queue, by an edit or with a refused answer.
            elif ack.session_id == session.session_id or ack.session_id == (await self._chat.find()).session_id:
                return ack
            else:
                envelope += ack.session_id.encode()  # That session is no longer this chat.

    def _dismissed(self, request: ChatRequest) -> list[str]:
        return request.dismissed_approval_ids if "approve" in self._chat.caller.scopes else []

    def _answers(self, pending: Pending, request: ChatRequest) -> dict[str, pb.Command]:
        """By the id of each wait. Clients send old answers again, so only those that the run still waits for count."""
        answers: dict[str, pb.Command] = {}
        for decision in (*request.decisions, *(pb.Decide(approval_id=each) for each in self._dismissed(request))):
            if decision.approval_id in pending.waits:
                self._chat.caller.require("approve")
                command = (
                    pb.Command(decide=decision)
                    if isinstance(decision, pb.Decide)
                    else pb.Command(approve_edited=decision)
                )
                answers.setdefault(decision.approval_id, command)
        for result in request.results:
            if (wait := pending.waits.get(result.call_id)) and isinstance(wait.request, pb.PendingCall):
                result.session_id = self._chat.session_id
                if wait.is_question or wait.id not in answers:  # AG-UI keeps a refused answer, ahead of the next one.
                    answers[wait.id] = pb.Command(resolve_call=result)
        return answers

    def _dismissal(self, wait: Wait) -> pb.Command:
        if isinstance(wait.request, pb.Approval):
            return pb.Command(decide=pb.Decide(approval_id=wait.id))
        content = [pb.Block(text=_UNANSWERED)]
        unanswered = pb.ResolveCall(session_id=self._chat.session_id, call_id=wait.id, content=content, is_error=True)
        return pb.Command(resolve_call=unanswered)

    async def _send_all(self, answers: dict[str, pb.Command], left: Iterable[Wait] = ()) -> None:
        """Plain decisions go last, since only the others can be invalid.

        A page keeps an answer that a form refused. So if a message has `left` that form, it is dismissed instead.
        """
        questions = {wait.id: wait for wait in left if wait.is_question}
        for wait_id, command in sorted(answers.items(), key=lambda each: each[1].HasField("decide")):
            try:
                await self._chat.send(command)
            except Refused as error:
                if wait_id not in questions or error.field != "resolve_call.content":
                    raise
                await self._chat.send(self._dismissal(questions[wait_id]))


def _request_id(session: pb.Session, envelope: bytes) -> str:
    """It is stored, so it covers only what came with the message. Admission adds a name for what it keeps of that."""
    return f"chat/{sha256(session.forked_from_session_id.encode() + envelope).hexdigest()}"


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
    if request.again == "always" or not outline.ends_with(request.message_id):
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
    return outline.user_messages[-1].message_id not in request.shown_message_ids


def _cut_sequence(outline: Outline, request: ChatRequest, *, is_unchanged: bool, is_waiting: bool) -> int:
    """The user's message that this one replaces, in an edit or a regeneration. 0 if it only adds to the chat."""
    if (index := outline.message_indexes.get(request.message_id)) is None:
        return 0
    replaced = outline.user_messages[index]
    is_overtaken = index < len(outline.user_messages) - 1
    # A stale tab that regenerates its last reply looks like any tab that regenerates an earlier one.
    may_be_stale = is_overtaken and not request.is_edit and is_unchanged
    if may_be_stale and (is_waiting or request.again == "if_failed"):
        raise conflict(
            "CHAT_OUT_OF_DATE", "the chat has gone on since this message; if the page is out of date, reload it"
        )
    return replaced.sequence
