"""How a call fares with its questions: it waits for them before it is sent, or asks them while its server has it."""

import asyncio
from contextlib import suppress
from functools import partial

from turnwire import v1 as pb
from turnwire_server.live.attempt import Attempt
from turnwire_server.live.journal import StaleAttempt
from turnwire_server.redaction.content import Redaction
from turnwire_server.session.calls import SENT, Call
from turnwire_server.session.changes import questions
from turnwire_server.session.changes.calls import close_unsent_call
from turnwire_server.session.changes.waits import expire_unsent
from turnwire_server.session.questions import Answer, answer_to, asked_for, question_of
from turnwire_server.session.transaction import Transaction
from turnwire_server.util.clock import Clock

SHARE_OF_DEADLINE = 0.9
"""A question in flight ends before its call does, so that the server can still say what it then did."""
_UNANSWERED = Answer(pb.TOOL_STATUS_ABORTED)


def holds_back(tx: Transaction, call: Call) -> bool:
    """Whether the call waits for an answer, or has been closed for want of one."""
    waits = [wait for wait in asked_for(tx.run, call.id) if not question_of(wait).in_flight]
    for wait in waits:
        question, answer = question_of(wait), answer_to(wait)
        is_sign_in = question.kind == pb.QUESTION_KIND_SIGN_IN
        # A server is told that its own question was declined, and decides what follows.
        if answer and answer.status != pb.TOOL_STATUS_OK and (is_sign_in or answer.status != pb.TOOL_STATUS_ERROR):
            what = "sign in to" if is_sign_in else "answer a question from"
            why = f"chose not to {what}" if answer.status == pb.TOOL_STATUS_ERROR else f"did not {what}"
            close_unsent_call(tx, call, f"the user {why} MCP server {question.mcp_server!r}", unreachable=False)
            return True
    return any(wait.answer is None for wait in waits)


async def redacted(question: pb.Question, redaction: Redaction) -> pb.Question:
    question.message = await redaction.remark(question.message)
    question.schema_json = await redaction.remark(question.schema_json)
    return question


class InFlight:
    """Asks for one delivery, whose server holds the call open meanwhile. The run keeps its worker."""

    def __init__(self, attempt: Attempt, call_id: str, redaction: Redaction, clock: Clock, deadline: float) -> None:
        self._attempt = attempt
        self._call_id = call_id
        self._redaction = redaction
        self._clock = clock
        self._deadline = deadline

    async def ask(self, question: pb.Question) -> Answer:
        question.in_flight = True
        journal, fence = self._attempt.journal, self._attempt.fence
        changed = asyncio.Event()
        journal.listeners.add(changed.set)
        try:
            with suppress(StaleAttempt):
                wait_id = await journal.update(partial(self._open, await redacted(question, self._redaction)), fence)
                while wait := self._attempt.run.waits.get(wait_id):
                    if answer := answer_to(wait):
                        return answer
                    await self._clock.wait(changed, wait.expires_at)
                    changed.clear()
                    await journal.update(expire_unsent, fence)
            return _UNANSWERED
        finally:
            journal.listeners.discard(changed.set)

    def _open(self, question: pb.Question, tx: Transaction) -> str:
        call = tx.run.calls.get(self._call_id)
        if call is None or call.phase != SENT or questions.why_not_asked(tx, call, {"": question}):
            return ""
        return questions.ask(tx, call, {"": question}, (self._deadline - tx.now) * SHARE_OF_DEADLINE)[0]
