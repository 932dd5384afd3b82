"""The three ways to show a run's events: to a person, into a pipe, and as JSON."""

import sys

from turnwire import text_of
from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.terminal import Style, note, show, show_json
from turnwire_server.session.content import PAUSED_LABEL


class View:
    """Tells the run's activity on stderr. Its subclasses put the answer on stdout."""

    def show(self, event: pb.Event) -> None:
        match event.WhichOneof("kind"):
            case "approval_requested":
                self.tell(formatting.approval(event.approval_requested), "yellow")
            case "call_waiting" if event.call_waiting.HasField("question"):
                self.tell(formatting.question(event.call_waiting), "yellow")
            case "run_ended":
                self.end(event.run_ended.receipt)
            case "message_added" if sources := formatting.sources(event.message_added):
                self.tell("\n".join(sources))
            case _ if line := formatting.event_line(event):
                self.tell(*line)

    def tell(self, text: str, style: Style = "dim") -> None:
        note(text, style)

    def end(self, receipt: pb.Receipt) -> None:
        outcome, style = formatting.outcome(receipt)
        if receipt.HasField("error"):
            self.tell(outcome, style)
            self.tell(formatting.spending(receipt))
        else:
            self.tell(f"{outcome} · {formatting.spending(receipt)}", "dim" if style == "green" else style)


class LiveView(View):
    """Streams each reply as it is written. Previews can have holes or be withdrawn, so the logged reply settles it."""

    def __init__(self) -> None:
        self._streamed = ""
        self._offsets: dict[int, int] = {}
        self._mid_line = False
        self._replied = False
        self._thinking = False

    def show(self, event: pb.Event) -> None:
        match event.WhichOneof("kind"):
            case "text_delta" if event.text_delta.offset == self._offsets.get(event.text_delta.block, 0):
                delta = event.text_delta
                self._offsets[delta.block] = delta.offset + len(delta.text.encode())
                self._streamed += delta.text
                self.write(delta.text)
            case "thinking_delta" if not self._thinking:
                self._thinking = True
                self.tell("thinking…")
            case "abort_requested" if self._streamed:
                return  # It would split the reply's last words. The receipt says as much.
            case "preview_discarded" | "model_call_started":
                self._discard()
            case "message_added" if event.message_added.role == pb.ROLE_ASSISTANT:
                text = text_of(event.message_added.content)
                if not text.startswith(self._streamed.rstrip()):
                    self._discard()
                self.write(text[len(self._streamed) :])
                self._streamed = ""
                self._replied = True
                self.finish_line()
            case "run_ended" if event.run_ended.output_json and not self._replied:
                self.write(event.run_ended.output_json)
        super().show(event)

    def tell(self, text: str, style: Style = "dim") -> None:
        self.finish_line()
        super().tell(text, style)

    def write(self, text: str) -> None:
        if text:
            show(text, end="")
            self._mid_line = not text.endswith("\n")

    def finish_line(self) -> None:
        if self._mid_line:
            self.write("\n")

    def _discard(self) -> None:
        if self._streamed:
            self.tell("(that reply was discarded)", "yellow")
        self._streamed = ""
        self._offsets = {}
        self._thinking = False


class PipedView(View):
    """A pipe cannot take text back, so it gets only the final answer. Earlier replies count as activity."""

    def __init__(self) -> None:
        self._reply = ""
        self._is_paused = False

    def show(self, event: pb.Event) -> None:
        match event.WhichOneof("kind"):
            case "message_added" if event.message_added.role == pb.ROLE_ASSISTANT:
                self._reply = (self._reply if self._is_paused else "") + text_of(event.message_added.content)
                self._is_paused = event.message_added.label == PAUSED_LABEL
            case "message_added" if event.message_added.role == pb.ROLE_USER:
                self._is_paused = False
            case "tool_started" | "step_started" if self._reply and not self._is_paused:
                self.tell(self._reply, "plain")
                self._reply = ""
            case "run_ended" if answer := event.run_ended.output_json or self._reply:
                show(answer.removesuffix("\n"))
        super().show(event)


class JsonView(View):
    """Prints every event as JSON. Approvals, questions, retries, progress and the receipt are also told on stderr."""

    def show(self, event: pb.Event) -> None:
        show_json(event)
        is_told = event.WhichOneof("kind") in ("approval_requested", "retry_scheduled", "tool_progress", "run_ended")
        if is_told or event.call_waiting.HasField("question"):
            super().show(event)


def view_for_stdout(*, json: bool = False) -> View:
    return JsonView() if json else LiveView() if sys.stdout.isatty() else PipedView()
