"""What a run asks of the person at the terminal: approvals, and the model's own questions."""

import asyncio
import json
import os
import re
import sys
from collections.abc import Awaitable

from turnwire import Run
from turnwire import v1 as pb
from turnwire_server.cli.terminal import note, one_line
from turnwire_server.session.pending import Pending
from turnwire_server.session.waits import REPEAT_CAUSES, Request, Wait
from turnwire_server.util.approval_wording import has_new_preview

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
    if is_yes(text):
        return run.approve(question.id)
    if denial := _DENIAL.fullmatch(text):
        return run.deny(question.id, denial[1] or "")
    return None


def is_yes(line: str) -> bool:
    return line.strip().lower() in ("y", "yes")


def is_for_the_user(request: Request) -> bool:
    return isinstance(request, pb.PendingCall) and request.tool_name == "ask_user" and request.caller_may_resolve


def choices(call: Request) -> list[str]:
    return list(map(str, json.loads(call.arguments_json).get("choices", ())))


def prompt(question: Wait) -> str:
    call = question.request
    if is_for_the_user(call):
        return "answer> "
    warning = _warning(call) if isinstance(call, pb.Approval) else ""
    return f"{warning}Allow {one_line(f'{call.tool_name} {call.arguments_json}', 50)}? [y/n] "


def _warning(approval: pb.Approval) -> str:
    warnings = {
        "This may be a repeat. ": approval.cause in REPEAT_CAUSES,
        "Its preview has changed. ": has_new_preview(approval),
        "The user has said more. ": approval.said_since,
    }
    return "".join(text for text, applies in warnings.items() if applies)


def can_ask() -> bool:
    return os.name == "posix" and os.isatty(0) and sys.stderr.isatty()


async def read_answer(label: str) -> str:
    import termios

    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    termios.tcflush(0, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
    note(label, "bold", end="")
    loop.add_reader(0, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(0)
    return os.read(0, 4096).decode(errors="replace") or "no"
