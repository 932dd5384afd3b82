"""Shows a model's reply while it streams, and corrects what was shown if a retry or the logged reply differs."""

from turnwire import v1 as pb
from turnwire_server.api.http.chat.event_writer import EventWriter, TextKind
from turnwire_server.session.content import calls_of

_SEPARATORS: dict[TextKind, str] = {"reasoning": "\n\n", "text": ""}


class Draft:
    """Shows deltas, and then settles on the logged reply.

    Text is withdrawn only once a new try differs from it, since not every client can withdraw.
    """

    def __init__(self, writer: EventWriter) -> None:
        self._writer = writer
        self._began = False
        self._shown: dict[TextKind, str] = {}
        self._shown_call_ids: set[str] = set()
        self._received: dict[TextKind, dict[int, str]] = {}
        """The current try's text, by block."""
        self._received_bytes: dict[tuple[str, int], int] = {}

    def try_again(self) -> None:
        """Deltas from here on belong to a new request."""
        self._received.clear()
        self._received_bytes.clear()
        if self._shown_call_ids:
            self._withdraw()  # The new try's calls have other ids.

    def add_text(self, kind: TextKind, delta: pb.Delta) -> None:
        if more := self._new_text(kind, delta):
            blocks = self._received.setdefault(kind, {})
            blocks[delta.block] = blocks.get(delta.block, "") + more
            received = {each: _SEPARATORS[each].join(parts.values()) for each, parts in self._received.items()}
            self._show(received, final=False)

    def add_arguments(self, delta: pb.Delta) -> None:
        if delta.tool_name and (more := self._new_text("arguments", delta)):
            self._begin()
            self._shown_call_ids.add(delta.call_id)
            self._writer.arguments(delta.call_id, delta.tool_name, more)

    def settle(self, reply: pb.Message) -> None:
        """Make what is shown equal to the reply, which is empty if none was kept."""
        if not self._shown_call_ids <= {call.call_id for call in calls_of(reply.content)}:
            self._withdraw()
        if reply.content:
            self._begin()
        self._show(texts_in(reply), final=True)
        self._writer.end_text()

    def _new_text(self, kind: str, delta: pb.Delta) -> str:
        """The part of a delta that has not come before. Empty after a gap, which `settle` fills."""
        received = self._received_bytes.get((kind, delta.block), 0)
        more = delta.text.encode()[received - delta.offset :] if delta.offset <= received else b""
        self._received_bytes[kind, delta.block] = received + len(more)
        return more.decode()

    def _show(self, texts: dict[TextKind, str], *, final: bool) -> None:
        for kind, shown in list(self._shown.items()):
            text = texts.get(kind, "")
            may_catch_up = not final and shown.startswith(text)
            if not (text.startswith(shown) or may_catch_up):
                self._withdraw()
                break
        for kind, text in texts.items():
            if more := text[len(self._shown.get(kind, "")) :]:
                self._begin()
                self._shown[kind] = text
                self._writer.text(kind, more)

    def _begin(self) -> None:
        if not self._began:
            self._began = True
            self._writer.begin_step()

    def _withdraw(self) -> None:
        self._shown.clear()
        self._shown_call_ids.clear()
        self._writer.withdraw_step()


def texts_in(reply: pb.Message) -> dict[TextKind, str]:
    return {
        "reasoning": _SEPARATORS["reasoning"].join(block.thinking for block in reply.content if block.thinking),
        "text": _SEPARATORS["text"].join(block.text for block in reply.content),
    }
