"""The one path of what a caller says, before any of it is stored: the `before_input` hooks, and then `redact`."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import TypeVar

from turnwire import v1 as pb
from turnwire_server.commands.input_hooks import InputHooks
from turnwire_server.plugins import Plugins
from turnwire_server.policy import validation
from turnwire_server.policy.validation import ValidStart
from turnwire_server.redaction.content import SMALL_TEXT, Redaction, are_same, is_small
from turnwire_server.redaction.limits import TooSlow
from turnwire_server.redaction.text import bare_marks
from turnwire_server.session.content import clip, data_of
from turnwire_server.util import long_work
from turnwire_server.util.errors import Refused, invalid, over_limit

Result = TypeVar("Result")


class Screen:
    """Screens the parts of one request, and notes what it changed."""

    def __init__(self, plugins: Plugins, *, names_input: bool = False) -> None:
        self._plugins = plugins
        self.has_hooks = bool(plugins.hooks["before_input"])
        self.has_result_hooks = bool(plugins.hooks["after_tool"])
        self.names_input = names_input
        self.use(())

    def use(self, redact: Sequence[str], run: pb.RunInfo | None = None) -> None:
        """Begins anew. `run` is what hooks are told."""
        self.redaction = Redaction(redact)
        self.is_active = bool(redact) or self.has_hooks
        self.input_name = ""
        """With `names_input`, a digest that tells the input from any other, and is of nothing that was taken out."""
        self._hooks = InputHooks(self._plugins, run or pb.RunInfo(), self.redaction)
        self._was_redacted = False
        self._kept = sha256()

    def digest(self) -> bytes | None:
        """Of what was kept, if something was taken out. Empty after a hook, which may answer a repeat otherwise."""
        if not (self._was_redacted or self._hooks.have_taken_out):
            return None
        return b"" if self._hooks.have_changed else self._kept.digest()

    @property
    def has_seen_any(self) -> bool:
        return self._kept.digest() != sha256().digest()

    async def start(self, start: ValidStart) -> ValidStart:
        """All the text of a start, but for its ids and keys."""
        content = await self.input(start.input, "input") if start.input else []
        if not self.is_active:
            return start
        history = await self._history(start.history) if start.history else []
        request = await long_work.run(partial(copy, start.request))
        del request.input[:], request.history[:]
        request.metadata.clear()
        request.metadata.update(await self.entries(start.request.metadata, "metadata"))
        request.signals.clear()
        request.signals.update(await self.entries(start.request.signals, "signals"))
        await self.agent(request.agent)
        session = copy(start.new_session)
        session.title = await self.text(request.title or validation.first_words(content), "title")
        session.metadata.clear()
        session.metadata.update(request.metadata)
        return replace(start, request=request, input=content, history=history, new_session=session)

    async def input(self, blocks: list[pb.Block], field: str) -> list[pb.Block]:
        """A user's input, which must not come to nothing."""
        if not (kept := await self.content(blocks, field)):
            raise invalid(field, "a hook left it empty")
        if self.names_input:
            named = kept
            if self._hooks.have_changed and not self._hooks.have_taken_out:
                named = await self._redacted(blocks, field)  # What they add, such as the time, may differ for a repeat.
            self.input_name = await long_work.run(partial(_name_of, named))
        return kept

    async def content(self, blocks: list[pb.Block], field: str, *, is_data: bool = False) -> list[pb.Block]:
        """Blocks that have been validated, and whose documents have been read."""
        return await self._redacted(await self._hooks.content(blocks, field), field, is_data)

    async def agent(self, agent: pb.Agent) -> None:
        """Changes it in place."""
        if agent.instructions and self.redaction:
            agent.instructions = await self.text(agent.instructions, "agent.instructions")

    async def text(self, text: str, field: str, *, is_data: bool = False) -> str:
        if not (text and self.redaction):
            return text
        return await self._redact(partial(self._text, text, is_data), field, len(text) <= SMALL_TEXT)

    async def remark(self, text: str) -> str:
        """A reason, which must never keep a run from being stopped."""
        if not self.redaction:
            return text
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
        if kept != input_json and bare_marks(kept) > bare_marks(input_json):
            raise _holds_a_match(field)
        return kept

    async def _history(self, history: list[pb.Message]) -> list[pb.Message]:
        history = await self._hooks.history(history) if self.has_hooks else history

        def redact() -> list[pb.Message]:
            return [
                pb.Message(role=each.role, label=self._text(each.label), content=self._blocks(list(each.content)))
                for each in history
            ]

        return await self._redact(redact, "history") if self.redaction else history

    async def _redacted(self, blocks: list[pb.Block], field: str, is_data: bool = False) -> list[pb.Block]:
        if not self.redaction:
            return blocks
        return await self._redact(partial(self._blocks, blocks, is_data), field, is_small(blocks))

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


def _name_of(blocks: list[pb.Block]) -> str:
    parts = [(block.WhichOneof("kind"), block.document.name, sha256(data_of(block)).digest()) for block in blocks]
    return f"/{sha256(repr(parts).encode()).hexdigest()}"


def _holds_a_match(field: str) -> Refused:
    return invalid(field, "it has a value that `redact` keeps out of the store; give a token or an id in its place")
