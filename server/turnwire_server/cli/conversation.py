"""`turnwire chat` on a terminal. The prompt stays open under the output, so that typing can steer."""

import asyncio
import shutil
from dataclasses import replace

from prompt_toolkit import PromptSession
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.utils import get_cwidth

from turnwire import Client, Run, TurnwireError
from turnwire_server.cli.agent_flags import AgentFlags
from turnwire_server.cli.following import (
    abandon,
    abort,
    events_of,
    on_stop_signals,
    show_if_user_said_more,
    show_new_link,
)
from turnwire_server.cli.questions import Answers, is_yes, questions_in
from turnwire_server.cli.terminal import Exit, complain, note, safe, show
from turnwire_server.cli.views import LiveView
from turnwire_server.session.pending import Pending

_KEYS = KeyBindings()


class _CtrlC(Exception):
    """Raised by the prompt on Ctrl-C, since KeyboardInterrupt would stop the event loop."""


@_KEYS.add("c-c")
def _interrupt(key: KeyPressEvent) -> None:
    key.app.erase_when_done = True
    key.app.exit(exception=_CtrlC)


class Conversation:
    """An interactive chat: one task reads the user's lines while another shows the live run."""

    def __init__(self, client: Client, flags: AgentFlags) -> None:
        self._client = client
        self._flags = flags
        self._prompt: PromptSession[str] = PromptSession(key_bindings=_KEYS)
        self._view = _AbovePrompt()
        self._run: Run | None = None
        self._watching: asyncio.Task[None] | None = None
        self._pending = Pending()
        self._answers = Answers()

    async def until_closed(self) -> Exit:
        """Chats until the user leaves, and then aborts any live run."""
        note("Type while the agent works to steer it. Ctrl-C aborts a run. Ctrl-D or /exit leaves.")
        with patch_stdout(raw=True):
            talking = asyncio.create_task(self._talk())
            with on_stop_signals(talking.cancel):
                await asyncio.wait([talking])
            if self._run:
                await abandon(self._run, "the chat was closed")
            if self._watching:
                self._watching.cancel()
        if self._flags.session:
            note(f"To go on later, add --session {self._flags.session}")
        return Exit.INTERRUPTED if talking.cancelled() else talking.result()

    async def _talk(self) -> Exit:
        while True:
            try:
                if (line := await self._read()) is None:
                    continue
                if line.strip() == "/exit":
                    return Exit.OK
                if not await self._answer(line) and line.strip():
                    await self._say(line)
            except EOFError:
                return Exit.OK
            except TurnwireError as error:
                if not self._watching:  # No run has begun, and a wrong flag would spoil every later turn too.
                    raise
                complain(error.message.removeprefix("resolve_call.content: "))

    async def _read(self) -> str | None:
        """The next line that the user types. Ctrl-C aborts a live run, and gives None."""
        self._prompt.app.erase_when_done = False
        try:
            return (await self._prompt.prompt_async(self._label, handle_sigint=False)).encode(errors="replace").decode()
        except _CtrlC:
            if self._run:
                await abort(self._run, "interrupted")
            else:
                note("Ctrl-D or /exit leaves.")
            return None

    async def _answer(self, line: str) -> bool:
        """Gives a line to the oldest open question. Returns whether that took it."""
        if not (self._run and (questions := questions_in(self._pending))):
            return False
        run, question = self._run, questions[0]
        if is_yes(line) and await show_if_user_said_more(self._client, question, self._view):
            return True
        if not line.strip():
            await show_new_link(self._client, question, self._view)
        if sending := self._answers.answer(run, question, line):
            await sending
            self._pending.waits.pop(question.id, None)  # The next line may come before the event does.
            return True
        return self._answers.wants_field(question)

    async def _say(self, line: str) -> None:
        """Steers the live run, or starts a new one."""
        if run := self._run:
            try:
                await run.steer(line)
                return
            except TurnwireError as error:
                if error.reason != "RUN_ENDED":
                    raise
        if self._watching:
            await self._watching
        self._run = await self._flags.start(self._client, line)
        self._flags = replace(self._flags, session=self._run.session_id, session_key=None)
        self._watching = asyncio.create_task(self._watch(self._run))

    async def _watch(self, run: Run) -> None:
        try:
            async for event in events_of(self._client, run):
                self._pending.add(event)
                if not event.HasField("input_queued"):  # It is on the screen as it was typed.
                    self._view.show(event)
                self._prompt.app.invalidate()
        except TurnwireError as error:
            self._view.tell(f"turnwire: {error.message}", "red")
        finally:
            self._run = None
            self._pending = Pending()
            self._prompt.app.invalidate()

    def _label(self) -> StyleAndTextTuples:
        label = "steer> " if self._run else "> "
        if questions := questions_in(self._pending):
            label = self._answers.prompt(questions[0])
        unfinished = "" if self._prompt.app.is_done else self._view.unfinished
        return [("", unfinished and f"{unfinished}\n"), ("bold", label)]


class _AbovePrompt(LiveView):
    """Only whole lines can be printed above a prompt, so the line being written is shown as a part of it."""

    def __init__(self) -> None:
        super().__init__()
        self.unfinished = ""

    def write(self, text: str) -> None:
        *lines, rest = (self.unfinished + safe(text)).expandtabs(4).split("\n")
        width = max(shutil.get_terminal_size().columns - 1, 2)
        for line in lines:
            show(_print_full_rows(line, width))
        self.unfinished = _print_full_rows(rest, width)

    def finish_line(self) -> None:
        if self.unfinished:
            self.write("\n")


def _print_full_rows(line: str, width: int) -> str:
    """Prints the full rows of a line, broken at spaces where it can, and returns what is left."""
    while True:
        fitting = min(len(line), width)
        while get_cwidth(line[:fitting]) > width:
            fitting -= 1
        if fitting == len(line):
            return line
        cut = line.rfind(" ", 0, fitting) + 1 or fitting
        show(line[:cut])
        line = line[cut:]
