"""What a run asks of the person at the terminal: approvals, and the model's own questions."""

import json
import re
from collections.abc import Awaitable

from turnwire import Run
from turnwire import v1 as pb
from turnwire_server.cli.terminal import one_line
from turnwire_server.session.pending import Pending
from turnwire_server.session.waits import REPEAT_CAUSES, Request, Wait

_DENIAL = re.compile(r"no?(?:[\s,.:]+(.*))?", re.IGNORECASE | re.DOTALL)


def questions_in(pending: Pending) -> list[Wait]:
    """The waits that can be answered by typing, oldest first."""
    return [wait for wait in pending if isinstance(wait.request, pb.Approval) or is_for_the_user(wait.request)]


def answer(run: Run, question: Wait, line: str) -> Awaitable[pb.Ack] | None:
    """Sends what the line says, or returns None if it is no answer to the question."""
    text = line.strip()
    if is_for_the_user(question.request):
        numbered = {str(number): choice for number, choice in enumerate(choices(question.request), 1)}
        chosen = text if text in numbered.values() else numbered.get(text, text)
        return run.resolve_call(question.id, chosen) if text else None
    if text.lower() in ("y", "yes"):
        return run.approve(question.id)
    if denial := _DENIAL.fullmatch(text):
        return run.deny(question.id, denial[1] or "")
    return None


def is_for_the_user(request: Request) -> bool:
    return isinstance(request, pb.PendingCall) and request.tool_name == "ask_user" and request.caller_may_resolve


def choices(call: Request) -> list[str]:
    return list(map(str, json.loads(call.arguments_json).get("choices", ())))


def prompt(question: Wait) -> str:
    call = question.request
    if is_for_the_user(call):
        return "answer> "
    warning = "This may be a repeat. " if isinstance(call, pb.Approval) and call.cause in REPEAT_CAUSES else ""
    return f"{warning}Allow {one_line(f'{call.tool_name} {call.arguments_json}', 50)}? [y/n] "
