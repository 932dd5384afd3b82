"""A run's replies as text, put together from deltas that may be lost, repeated or taken back."""

from collections.abc import Awaitable, Callable

from turnwire import v1 as pb

BLANK_LINE = "\n\n"


class Reply:
    """The newest reply, as far as it has come."""

    def __init__(self, fetch_blob: Callable[[pb.Blob], Awaitable[bytes]]) -> None:
        self.text = ""
        self.is_whole = False
        self._fetch_blob = fetch_blob
        self._model_call = 0
        self._block_bytes: dict[int, int] = {}

    async def add(self, event: pb.Event) -> bool:
        """Whether the event brought text."""
        match event.WhichOneof("kind"):
            case "text_delta":
                return self._extend(event.text_delta)
            case "preview_discarded" if event.preview_discarded.model_call == self._model_call:
                self._begin(0)
            case "message_added" if (message := event.message_added).role == pb.ROLE_ASSISTANT:
                self.text = "".join([await self._text_of(block) for block in message.content])
                self.is_whole = True
                return True
        return False

    def _begin(self, model_call: int) -> None:
        self.text = ""
        self.is_whole = False
        self._model_call = model_call
        self._block_bytes = {}

    def _extend(self, delta: pb.Delta) -> bool:
        if delta.model_call != self._model_call:
            self._begin(delta.model_call)
        if self.is_whole or delta.offset != self._block_bytes.get(delta.block, 0):
            return False  # Its start went to another reader of the events, and the message will bring it.
        self._block_bytes[delta.block] = delta.offset + len(delta.text.encode())
        self.text += delta.text
        return True

    async def _text_of(self, block: pb.Block) -> str:
        return (await self._fetch_blob(block.blob)).decode() if block.blob.media_type == "text/plain" else block.text


class ShownText:
    """What a reader who can only append has been given."""

    def __init__(self) -> None:
        self._of_this_reply = ""
        self._has_begun = False

    def catch_up(self, reply: Reply) -> str:
        """What to append so that the reader has the reply."""
        text, shown = reply.text, self._of_this_reply
        if shown and text.startswith(shown):
            more = text[len(shown) :]
        elif not text or (shown.strip() == text.strip() if reply.is_whole else shown.startswith(text)):
            more = ""
        else:
            more = BLANK_LINE + text if self._has_begun else text
        if more:
            self._has_begun = True
            self._of_this_reply = text
        if reply.is_whole:
            self._of_this_reply = ""
        return more
