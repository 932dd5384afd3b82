"""Applies `redact` to the messages of the protocol, off the event loop where that may take long."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from turnwire import v1 as pb
from turnwire_server.files.extracted_text import was_cut
from turnwire_server.redaction.limits import PATTERN_SECONDS, TooSlow, limited
from turnwire_server.redaction.settings import PATTERN
from turnwire_server.redaction.text import REDACTED, redacted
from turnwire_server.session import documents
from turnwire_server.session.content import clip
from turnwire_server.util import long_work

SMALL_TEXT = 2000
Result = TypeVar("Result")


class Redaction:
    """The entries of `redact` that apply to something. It is false if there are none."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = tuple(entries)

    def __bool__(self) -> bool:
        return bool(self.entries)

    async def run(self, work: Callable[[], Result], *, is_small: bool = False) -> Result:
        """Does work that calls `text` and `blocks`, within the limits. Raises `TooSlow`."""

        def bounded() -> Result:
            with limited():
                return work()

        has_pattern = any(entry.startswith(PATTERN) for entry in self.entries)
        return await long_work.run(bounded, on_thread=has_pattern or not is_small)

    def text(self, text: str, *, is_data: bool = False) -> str:
        return redacted(text, self.entries, is_data=is_data) if text and self.entries else text

    def blocks(self, blocks: Iterable[pb.Block], *, is_data: bool = False) -> list[pb.Block]:
        """Documents must have been read. A block with no match is the same object."""
        return [self._block(block, is_data) for block in blocks]

    async def remark(self, text: str) -> str:
        """For words that nothing depends on: they are left out if they cannot be checked."""
        if not (text and self.entries):
            return text
        try:
            return await self.run(partial(self.text, text), is_small=len(text) <= SMALL_TEXT)
        except TooSlow:
            return REDACTED

    def brief_remark(self, text: str) -> str:
        """The same at once, for a line that must keep its place among others."""
        try:
            with limited(PATTERN_SECONDS / 20):
                return self.text(text)
        except TooSlow:
            return REDACTED

    def _block(self, block: pb.Block, is_data: bool) -> pb.Block:
        match block.WhichOneof("kind"):
            case "text" if (text := self.text(block.text, is_data=is_data)) != block.text:
                return pb.Block(text=text)
            case "document":
                return self._document(block)
            case "tool_call":
                written = (block.tool_call.arguments_json, block.tool_call.wrapper_arguments_json)
                if (texts := tuple(map(self.text, written))) != written:
                    block = pb.Block(tool_call=block.tool_call)
                    block.tool_call.arguments_json, block.tool_call.wrapper_arguments_json = texts
            case "tool_result":
                result = block.tool_result
                if not are_same(content := self.blocks(given := list(result.content), is_data=True), given):
                    block = pb.Block(tool_result=result)
                    del block.tool_result.content[:]
                    block.tool_result.content.extend(content)
        return block

    def _document(self, block: pb.Block) -> pb.Block:
        """A file whose text was cut short may hold a match in the rest."""
        file = block.document
        name = clip(self.text(file.name), documents.MAX_NAME_BYTES)
        text = self.text(contents := documents.contents(file))
        if text != contents or (self.entries and was_cut(file.extracted_text)):
            return text_document(name, text)
        if name != file.name:
            block = pb.Block(document=file)
            block.document.name = name
        return block


def text_document(name: str, text: str) -> pb.Block:
    """It stays a document, so that it never passes for words that the user typed."""
    return pb.Block(document=pb.Document(media_type="text/plain", name=name, data=text.encode()))


def are_same(blocks: Sequence[pb.Block], others: Sequence[pb.Block]) -> bool:
    return all(block is other for block, other in zip(blocks, others, strict=True))


def is_small(blocks: Sequence[pb.Block]) -> bool:
    return all(block.HasField("text") for block in blocks) and sum(len(block.text) for block in blocks) <= SMALL_TEXT
