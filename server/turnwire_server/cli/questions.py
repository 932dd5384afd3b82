"""What a run asks of the person at the terminal: approvals, and the model's own questions."""

import json
import re
from collections.abc import Awaitable

from turnwire import Run
from turnwire import v1 as pb
from turnwire_server.cli.terminal import one_line

Question = pb.Approval | pb.PendingCall
_DENIAL = re.compile(r"no?(?:[\s,.:]+(.*))?", re.IGNORECASE | re.DOTALL)


class Questions:
    """The questions that are open, going by a run's events, oldest first."""

    def __init__(self) -> None:
        self.open: dict[str, Question] = {}

    def first(self) -> Question | None:
        return next(iter(self.open.values()), None)

    def take(self, event: pb.Event) -> bool:
        """Returns whether the event has settled a question."""
        if event.HasField("approval_requested"):
            self.open[event.approval_requested.approval_id] = event.approval_requested
        elif is_for_the_user(event.call_waiting):
            self.open[event.call_waiting.call_id] = event.call_waiting
        settled_id = (
            event.approval_decided.approval_id
            or event.tool_returned.call_id
            or event.tool_ended.result.call_id
            or event.call_settled.call_id
            or event.call_unknown.call_id
        )
        return self.open.pop(settled_id, None) is not None

    def answer(self, run: Run, question: Question, line: str) -> Awaitable[pb.Ack] | None:
        """Sends what the line says, or returns None if it is no answer to the question."""
        text = line.strip()
        if isinstance(question, pb.PendingCall):
            numbered = {str(number): choice for number, choice in enumerate(choices(question), 1)}
            answer = text if text in numbered.values() else numbered.get(text, text)
            return self._sent(question.call_id, run.resolve_call(question.call_id, answer)) if text else None
        if text.lower() in ("y", "yes"):
            return self._sent(question.approval_id, run.approve(question.approval_id))
        if denial := _DENIAL.fullmatch(text):
            return self._sent(question.approval_id, run.deny(question.approval_id, denial[1] or ""))
        return None

    async def _sent(self, question_id: str, sending: Awaitable[pb.Ack]) -> pb.Ack:
        ack = await sending
        self.open.pop(question_id, None)
        return ack


def is_for_the_user(call: pb.PendingCall) -> bool:
    return call.tool_name == "ask_user" and call.caller_may_resolve


def choices(call: pb.PendingCall) -> list[str]:
    return list(map(str, json.loads(call.arguments_json).get("choices", ())))


def prompt(question: Question) -> str:
    if isinstance(question, pb.PendingCall):
        return "answer> "
    return f"Allow {one_line(f'{question.tool_name} {question.arguments_json}', 50)}? [y/n] "
