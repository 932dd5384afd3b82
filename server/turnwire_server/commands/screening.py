"""The one path of what a caller says, before any of it is stored: the `before_input` hooks, and then `redact`."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import TypeVar

from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.files import extraction
from turnwire_server.plugins import Block, Plugins, failure_of
from turnwire_server.policy import validation
from turnwire_server.policy.validation import ValidStart
from turnwire_server.redaction.content import SMALL_TEXT, Redaction, are_same, is_small, text_document
from turnwire_server.redaction.limits import TooSlow
from turnwire_server.redaction.text import MARK
from turnwire_server.session.content import clip, data_of
from turnwire_server.session.documents import documents_in, needs_extraction
from turnwire_server.util import long_work
from turnwire_server.util.errors import Refused, invalid, over_limit

Result = TypeVar("Result")


class Screen:
    """Screens the parts of one request, and notes whether it changed any."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._hooks = plugins.hooks["before_input"]
        self.use(pb.RunInfo(), ())

    def use(self, run: pb.RunInfo, redact: Sequence[str]) -> None:
        """Says which run the request is for, and begins anew."""
        self._run = run
        self.redaction = Redaction(redact)
        self.is_active = bool(redact or self._hooks)
        self._was_hooked = self._was_redacted = False
        self._kept = sha256()

    def digest(self) -> bytes | None:
        """Of what was kept, if that is not what was sent. Empty after a hook, which may answer a repeat otherwise."""
        if self._was_hooked:
            return b""
        return self._kept.digest() if self._was_redacted else None

    @property
    def has_seen_any(self) -> bool:
        return self._kept.digest() != sha256().digest()

    async def start(self, start: ValidStart) -> ValidStart:
        """All the text of a start, but for its ids and keys."""
        if not self.is_active:
            return start
        content = await self.input(start.input, "input") if start.input else []
        history = await self._history(start.history) if start.history else []
        request = await long_work.run(partial(copy, start.request))
        del request.input[:], request.history[:]
        request.metadata.clear()
        request.metadata.update(await self.entries(start.request.metadata, "metadata"))
        request.signals.clear()
        request.signals.update(await self.entries(start.request.signals, "signals"))
        if instructions := request.agent.instructions:
            request.agent.instructions = await self.text(instructions, "agent.instructions")
        session = copy(start.new_session)
        session.title = await self.text(request.title or validation.first_words(content), "title")
        session.metadata.clear()
        session.metadata.update(request.metadata)
        return replace(start, request=request, input=content, history=history, new_session=session)

    async def input(self, blocks: list[pb.Block], field: str) -> list[pb.Block]:
        """A user's input, which must not come to nothing."""
        if not (kept := await self.content(blocks, field)):
            raise invalid(field, "a hook left it empty")
        return kept

    async def content(self, blocks: list[pb.Block], field: str, *, is_data: bool = False) -> list[pb.Block]:
        """Blocks that have been validated, and whose documents have been read."""
        if (answer := await self._hooked(blocks)) is not blocks:
            blocks, before = validation.content(answer, field), blocks
            await _read_new_documents(blocks, before, field)
        if not self.redaction:
            return blocks
        return await self._redact(partial(self._blocks, blocks, is_data), field, is_small(blocks))

    async def text(self, text: str, field: str, *, is_data: bool = False) -> str:
        if not (text and self.redaction):
            return text
        return await self._redact(partial(self._text, text, is_data), field, len(text) <= SMALL_TEXT)

    async def remark(self, text: str) -> str:
        """A reason, which must never keep a run from being stopped."""
        kept = await self.redaction.remark(text)
        self._was_redacted |= kept != text
        self._kept.update(kept.encode())
        return clip(kept, validation.MAX_REMARK_BYTES)

    async def entries(self, entries: Mapping[str, str], field: str) -> Mapping[str, str]:
        if not (entries and self.redaction):
            return entries
        return await self._redact(lambda: {self._text(k): self._text(v) for k, v in sorted(entries.items())}, field)

    async def check_arguments(self, arguments_json: str, field: str) -> None:
        """With a mark in place of a value, a tool would do something that nobody asked for. So they are refused."""
        if await self.text(arguments_json, field) != arguments_json:
            raise _holds_a_match(field)

    async def workflow_input(self, input_json: str, field: str) -> str:
        """Prose is redacted. A value that is nothing but a match is meant for a tool, and is refused like arguments."""
        kept = await self.text(input_json, field)
        if kept != input_json and _bare_marks(kept) > _bare_marks(input_json):
            raise _holds_a_match(field)
        return kept

    async def _history(self, history: list[pb.Message]) -> list[pb.Message]:
        if self._hooks:
            before = [block for message in history for block in message.content]
            hooked = [await self._hooked_message(message) for message in history]
            if any(new is not old for new, old in zip(hooked, history, strict=True)):
                history = await long_work.run(partial(validation.history, hooked), on_thread=True)
                await _read_new_documents([block for each in history for block in each.content], before, "history")

        def redact() -> list[pb.Message]:
            return [
                pb.Message(role=each.role, label=self._text(each.label), content=self._blocks(list(each.content)))
                for each in history
            ]

        return await self._redact(redact, "history") if self.redaction else history

    async def _hooked_message(self, message: pb.Message) -> pb.Message:
        """Of a result, a hook is given the content, as when one is supplied by itself."""
        result = message.content[0].tool_result if message.role == pb.ROLE_TOOL else None
        blocks = list((result or message).content)
        if (answer := await self._hooked(blocks)) is blocks:
            return message
        if result:
            answer = [pb.Block(tool_result=pb.ToolResult(call_id=result.call_id, status=result.status, content=answer))]
        return pb.Message(role=message.role, label=message.label, content=answer)

    async def _hooked(self, blocks: list[pb.Block]) -> list[pb.Block]:
        """The same list, if no hook changes it."""
        for hook in self._hooks:
            shown = await long_work.run(partial(deepcopy, blocks))
            try:
                answer = await self._plugins.gate(hook, copy(self._run), shown, returns=list, is_private=True)
                answer = shown if answer is None else answer
                if not all(isinstance(block, pb.Block) for block in answer):
                    raise failure_of(hook, TypeError("it may return only blocks"))
            except Block as block:
                reason = await self.redaction.remark(str(block) or "no reason was given")
                raise Refused(StatusCode.INVALID_ARGUMENT, "INPUT_BLOCKED", f"the input is refused: {reason}") from None
            if answer != blocks:
                blocks = _with_rewritten_documents(answer, blocks)
                self._was_hooked = True
        return blocks

    async def _redact(self, work: Callable[[], Result], field: str, small: bool = False) -> Result:
        try:
            return await self.redaction.run(work, is_small=small)
        except TooSlow as problem:
            raise over_limit(f"{field}: {problem}", field) from None

    def _text(self, text: str, is_data: bool = False) -> str:
        kept = self.redaction.text(text, is_data=is_data)
        self._was_redacted |= kept != text
        self._kept.update(kept.encode())
        return kept

    def _blocks(self, blocks: list[pb.Block], is_data: bool = False) -> list[pb.Block]:
        kept = self.redaction.blocks(blocks, is_data=is_data)
        self._was_redacted |= not are_same(kept, blocks)
        for block in kept:
            self._kept.update(data_of(block))
        return kept


def _with_rewritten_documents(answer: list[pb.Block], shown: list[pb.Block]) -> list[pb.Block]:
    """A file whose text the hook changed goes on as that text alone, since the file still holds the old one."""
    known = {block.document.data: block.document.extracted_text for block in filter(needs_extraction, shown)}

    def is_rewritten(file: pb.Document) -> bool:
        was_read = file.page_count or file.extracted_text
        return bool(was_read) and known.get(file.data, file.extracted_text) != file.extracted_text

    return [
        text_document(each.document.name, each.document.extracted_text) if is_rewritten(each.document) else each
        for each in answer
    ]


async def _read_new_documents(blocks: list[pb.Block], before: list[pb.Block], field: str) -> None:
    known = {block.document.data: block.document for block in filter(needs_extraction, documents_in(before))}
    files = [block.document for block in filter(needs_extraction, documents_in(blocks))]
    if all(file.data in known for file in files):
        for file in files:
            file.page_count, file.extracted_text = known[file.data].page_count, known[file.data].extracted_text
    else:
        await extraction.read_input(blocks, field)


def _bare_marks(json_text: str) -> int:
    return sum(json_text[mark.start() - 1] == '"' == json_text[mark.end()] for mark in MARK.finditer(json_text))


def _holds_a_match(field: str) -> Refused:
    return invalid(field, "it has a value that `redact` keeps out of the store; give a token or an id in its place")
