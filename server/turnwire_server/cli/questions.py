"""What a run asks of the person at the terminal: approvals, and the questions of the model and of MCP servers."""

import asyncio
import json
import os
import re
import sys
from collections.abc import Awaitable

from turnwire import Run, ToolOutput
from turnwire import v1 as pb
from turnwire_server.cli.forms import Form
from turnwire_server.cli.terminal import note, one_line
from turnwire_server.session.pending import Pending
from turnwire_server.session.waits import REPEAT_CAUSES, Request, Wait
from turnwire_server.util.approval_wording import has_new_preview

DECLINE = "/decline"
"""In a form, `n` may be a value."""
_DENIAL = re.compile(r"no?(?:[\s,.:]+(.*))?", re.IGNORECASE | re.DOTALL)


def questions_in(pending: Pending) -> list[Wait]:
    """The waits that can be answered by typing, oldest first."""
    return [
        wait
        for wait in pending
        if isinstance(wait.request, pb.Approval) or wait.is_question or is_for_the_user(wait.request)
    ]


def asked_in(wait: Wait) -> pb.Question:
    """An MCP server's question. It is empty for any other wait."""
    return wait.request.question if isinstance(wait.request, pb.PendingCall) else pb.Question()


class Answers:
    """Makes answers of typed lines. It keeps each form that is half filled in."""

    def __init__(self) -> None:
        self._forms: dict[str, Form] = {}

    def prompt(self, question: Wait) -> str:
        call = question.request
        if question.is_question:
            asked, form = asked_in(question), self._form(question)
            about = one_line(asked.message, 50)  # Several may be open.
            if form.left:
                return f"{about} [or {DECLINE}] {form.describe(form.left[0])}> "
            if asked.kind == pb.QUESTION_KIND_SIGN_IN:
                return f"{about} [Enter for a new link, n to decline] "
            return f"{about} {'Done? ' * (asked.kind == pb.QUESTION_KIND_VISIT)}[y/n] "
        if is_for_the_user(call):
            return "answer> "
        warning = _warning(call) if isinstance(call, pb.Approval) else ""
        return f"{warning}Allow {one_line(f'{call.tool_name} {call.arguments_json}', 50)}? [y/n] "

    def wants_field(self, question: Wait) -> bool:
        return bool(self._form(question).left)

    def answer(self, run: Run, question: Wait, line: str) -> Awaitable[pb.Ack] | None:
        """Sends what the line says, or returns None if it is no answer to the question, or not yet a whole one."""
        text = line.strip()
        if question.is_question:
            if (given := self._for_server(question, text)) is None:
                return None
            self._forms.pop(question.id, None)  # If it is refused, it is asked from the start.
            return run.resolve_call(question.id, given)
        if is_for_the_user(question.request):
            numbered = {str(number): choice for number, choice in enumerate(choices(question.request), 1)}
            chosen = text if text in numbered.values() else numbered.get(text, text)
            return run.resolve_call(question.id, chosen) if text else None
        if is_yes(text):
            return run.approve(question.id)
        if denial := _DENIAL.fullmatch(text):
            return run.deny(question.id, denial[1] or "")
        return None

    def _for_server(self, question: Wait, text: str) -> ToolOutput | None:
        form = self._form(question)
        if text == DECLINE or (not form.left and text.lower() in ("n", "no")):
            return ToolOutput("", is_error=True)
        if form.left:
            form.fill(text)
            return None if form.left else ToolOutput(json.dumps(form.values))
        return ToolOutput("Done.") if is_yes(text) and asked_in(question).kind != pb.QUESTION_KIND_SIGN_IN else None

    def _form(self, question: Wait) -> Form:
        """Whatever is no form has no fields."""
        return self._forms.setdefault(question.id, Form(asked_in(question).schema_json))


def is_yes(line: str) -> bool:
    return line.strip().lower() in ("y", "yes")


def is_for_the_user(request: Request) -> bool:
    """Whether it is the model's own question. An MCP server may have a tool of that name too."""
    is_call = isinstance(request, pb.PendingCall) and request.caller_may_resolve and not request.HasField("question")
    return is_call and request.tool_name == "ask_user"


def choices(call: Request) -> list[str]:
    return list(map(str, json.loads(call.arguments_json).get("choices", ())))


def _warning(approval: pb.Approval) -> str:
    warnings = {
        "This may be a repeat. ": approval.cause in REPEAT_CAUSES,
        "Its preview has changed. ": has_new_preview(approval),
        "The user has said more. ": approval.said_since,
    }
    return "".join(text for text, applies in warnings.items() if applies)


def can_ask() -> bool:
    return os.name == "posix" and os.isatty(0) and sys.stderr.isatty()


async def read_answer(label: str, at_end: str = "no") -> str:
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
    return os.read(0, 4096).decode(errors="replace") or at_end
