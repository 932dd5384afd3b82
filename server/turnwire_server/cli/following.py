"""Stays with a run until it ends: shows it, asks its questions, and aborts it on Ctrl-C."""

import asyncio
import shlex
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress

from grpc import StatusCode

from turnwire import Client, Run, TurnwireError
from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import Target
from turnwire_server.cli.questions import DECLINE, Answers, asked_in, can_ask, is_yes, questions_in, read_answer
from turnwire_server.cli.terminal import Exit, complain, note
from turnwire_server.cli.views import View, view_for_stdout
from turnwire_server.session.pending import Pending
from turnwire_server.session.waits import Wait

ABORT_SECONDS = 10
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_TO_TYPE = {
    pb.QUESTION_KIND_UNSPECIFIED: ["ANSWER"],
    pb.QUESTION_KIND_SIGN_IN: ["--error"],
    pb.QUESTION_KIND_FORM: ['{"FIELD": "VALUE"}', "--error"],
    pb.QUESTION_KIND_VISIT: ["done", "--error"],
}


async def follow(client: Client, run: Run, target: Target, *, json: bool = False) -> Exit:
    """Shows a run until it ends, and returns the command's exit code."""
    code = await Follower(client, run, target, view_for_stdout(json=json)).until_ended()
    note(f"session {run.session_id} · run {run.run_id}")
    return code


async def events_of(client: Client, run: Run) -> AsyncIterator[pb.Event]:
    """A run's events, with what they leave out put back: a very long reply, and parts of an approval."""
    async for event in run:
        for block in event.message_added.content if event.message_added.role == pb.ROLE_ASSISTANT else ():
            if block.blob.media_type == "text/plain":
                block.text = (await client.blob(run.session_id, block.blob)).decode()
        if event.HasField("approval_requested"):
            await _refresh(client, event.approval_requested)
        yield event


async def _refresh(client: Client, approval: pb.Approval) -> None:
    try:
        async for listed in client.list_approvals(approval.session_id):
            if listed.approval_id == approval.approval_id:
                approval.CopyFrom(listed)
    except TurnwireError as error:
        if error.code != StatusCode.PERMISSION_DENIED:  # A token that may not list approvals may not decide them.
            raise


async def show_if_user_said_more(client: Client, question: Wait, view: View) -> bool:
    """Shows an approval again if the user has spoken since it was shown. A yes that was typed before is then void."""
    if not isinstance(approval := question.request, pb.Approval):
        return False
    shown = list(approval.said_since)
    await _refresh(client, approval)
    if has_news := list(approval.said_since) not in (shown, []):
        view.tell(formatting.approval(approval), "yellow")
    return has_news


async def show_new_link(client: Client, question: Wait, view: View) -> None:
    """A sign-in's link soon expires, and each read gives a new one."""
    if asked_in(question).kind == pb.QUESTION_KIND_SIGN_IN:
        async for call in client.list_calls(question.request.session_id, state="waiting"):
            if call.call_id == question.id:
                view.tell(call.question.url, "yellow")


async def abort(run: Run, reason: str) -> None:
    """Aborts a run, unless it has already ended."""
    try:
        await run.abort(reason)
    except TurnwireError as error:
        if error.reason != "RUN_ENDED":
            raise


async def abandon(run: Run, reason: str) -> None:
    """Aborts a run that nobody watches any more. Left live, it would keep its session busy."""
    with suppress(TimeoutError):
        async with asyncio.timeout(ABORT_SECONDS):
            await abort(run, reason)
            await run.result()


@contextmanager
def on_stop_signals(handler: Callable[[], object]) -> Iterator[None]:
    """Calls `handler` on Ctrl-C, SIGTERM or SIGHUP, in place of stopping the process."""
    loop = asyncio.get_running_loop()
    heeded = [each for each in STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN or each == signal.SIGINT]
    before = {each: signal.signal(each, lambda *_: loop.call_soon_threadsafe(handler)) for each in heeded}
    try:
        yield
    finally:
        for each, previous in before.items():
            signal.signal(each, previous)


class Follower:
    """Shows one run, and asks its questions. A first Ctrl-C aborts the run, and a second stops waiting."""

    def __init__(self, client: Client, run: Run, target: Target, view: View) -> None:
        self._client = client
        self._run = run
        self._target = target
        self._view = view
        self._tasks = asyncio.TaskGroup()
        self._stop_waiting = asyncio.timeout(None)
        self._asking: asyncio.Task[None] | None = None
        self._pending = Pending()
        self._answers = Answers()
        self._open_ids: list[str] = []
        self._interrupted = False

    async def until_ended(self) -> Exit:
        try:
            async with self._stop_waiting, self._tasks:
                with on_stop_signals(self._interrupt):
                    return await self._watch()
        except TimeoutError:
            complain(f"left run {self._run.run_id} before it had ended")
            return Exit.INTERRUPTED

    async def _watch(self) -> Exit:
        try:
            async for event in events_of(self._client, self._run):
                if not self._take(event):
                    return Exit.AWAITING_APPROVAL
        except OSError:
            await abandon(self._run, "the command's output was closed")
            raise
        finally:
            self._stop_asking()
        if (await self._run.result()).receipt.stop_reason == pb.STOP_REASON_COMPLETED:
            return Exit.OK
        return Exit.INTERRUPTED if self._interrupted else Exit.FAILED

    def _take(self, event: pb.Event) -> bool:
        """Shows an event and acts on it. Returns False if the run waits for an answer that nobody here can give."""
        self._pending.add(event)
        questions = self._questions()
        if has_changed := [each.id for each in questions] != self._open_ids:
            self._open_ids = [each.id for each in questions]
            self._stop_asking()
        self._view.show(event)
        if has_changed and questions:
            if not can_ask():
                self._say_how_to_answer(questions)
                return any(map(self._stays_for, questions))
            self._start_asking()
        return True

    def _questions(self) -> list[Wait]:
        return questions_in(self._pending) if self._pending.suspended and not self._interrupted else []

    def _stays_for(self, question: Wait) -> bool:
        """A sign-in needs no terminal, and a call in flight would be lost with the server in this process."""
        asked = asked_in(question)
        return asked.kind == pb.QUESTION_KIND_SIGN_IN or (asked.in_flight and not self._target.server)

    def _start_asking(self) -> None:
        """Asks the oldest. Its answer changes which are open, and so leads to the next."""
        if not self._asking and (questions := self._questions()):
            self._asking = self._tasks.create_task(self._ask(questions[0]))

    def _interrupt(self) -> None:
        if not self._interrupted:
            self._interrupted = True
            self._stop_asking()
            self._tasks.create_task(abort(self._run, "interrupted"))
            with suppress(OSError):
                self._view.tell("(aborting; Ctrl-C again leaves without waiting)", "yellow")
        elif not self._stop_waiting.expired():
            self._stop_waiting.reschedule(0)

    async def _ask(self, question: Wait) -> None:
        await show_if_user_said_more(self._client, question, self._view)
        sending = None
        while sending is None:
            line = await read_answer(self._answers.prompt(question), DECLINE if question.is_question else "no")
            if not line.strip():
                await show_new_link(self._client, question, self._view)
            if not (is_yes(line) and await show_if_user_said_more(self._client, question, self._view)):
                sending = self._answers.answer(self._run, question, line)
        self._asking = None
        try:
            await sending
        except TurnwireError as error:
            if error.field == "resolve_call.content":
                self._view.tell(error.message.removeprefix(f"{error.field}: "), "red")
                self._start_asking()
            elif error.reason not in ("APPROVAL_SETTLED", "CALL_SETTLED"):
                raise

    def _stop_asking(self) -> None:
        if self._asking:
            self._asking.cancel()
            self._asking = None
            with suppress(OSError):
                note()

    def _say_how_to_answer(self, questions: list[Wait]) -> None:
        what = "approval" if isinstance(questions[0].request, pb.Approval) else "an answer"
        if all(asked_in(each).kind == pb.QUESTION_KIND_SIGN_IN for each in questions):
            note("The run goes on once you have signed in. To decline:", "plain")
        else:
            note(f"The run waits for {what}, and there is no terminal to ask on. Decide with:", "plain")
        for question in questions:
            if isinstance(question.request, pb.Approval):
                commands = [["approvals", verb, question.id] for verb in ("approve", "deny")]
            else:
                commands = [["calls", "resolve", question.id, each] for each in _TO_TYPE[asked_in(question).kind]]
            for command in commands:
                note(f"  {shlex.join(['turnwire', *command, *self._target.flags()])}", "plain")
