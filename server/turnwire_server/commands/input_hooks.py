"""Calls the plugins' `before_input` hooks, and checks what they return like a caller's input."""

from copy import copy, deepcopy
from functools import partial

from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.files import extraction
from turnwire_server.files.rewriting import ShownFiles
from turnwire_server.plugins import Block, Plugins, failure_of
from turnwire_server.policy import validation
from turnwire_server.redaction.content import Redaction, text_document
from turnwire_server.util import long_work
from turnwire_server.util.errors import Refused


class InputHooks:
    """The hooks of one request. What no hook changes comes back as the same list."""

    def __init__(self, plugins: Plugins, run: pb.RunInfo, redaction: Redaction) -> None:
        self._plugins = plugins
        self._run = run
        self._redaction = redaction
        self.have_changed = False
        self.have_taken_out = False
        """Whether they have done more than add to what was sent."""

    async def content(self, blocks: list[pb.Block], field: str) -> list[pb.Block]:
        if (answer := await self._ask(blocks)) is blocks:
            return blocks
        answer = validation.content(answer, field)
        if not ShownFiles(blocks).complete(answer):
            await extraction.read_input(answer, field)
        return answer

    async def history(self, history: list[pb.Message]) -> list[pb.Message]:
        answer = [await self._message(message) for message in history]
        if all(new is old for new, old in zip(answer, history, strict=True)):
            return history
        answer = await long_work.run(partial(validation.history, answer), on_thread=True)
        blocks = [block for message in answer for block in message.content]
        if not ShownFiles(block for message in history for block in message.content).complete(blocks):
            await extraction.read_input(blocks, "history")
        return answer

    async def _message(self, message: pb.Message) -> pb.Message:
        """Of a result, a hook is given the content, as when one is supplied by itself."""
        result = message.content[0].tool_result if message.role == pb.ROLE_TOOL else None
        blocks = list((result or message).content)
        if (answer := await self._ask(blocks)) is blocks:
            return message
        if result:
            answer = [pb.Block(tool_result=pb.ToolResult(call_id=result.call_id, status=result.status, content=answer))]
        return pb.Message(role=message.role, label=message.label, content=answer)

    async def _ask(self, blocks: list[pb.Block]) -> list[pb.Block]:
        for hook in self._plugins.hooks["before_input"]:
            shown = await long_work.run(partial(deepcopy, blocks))
            try:
                answer = await self._plugins.gate(hook, copy(self._run), shown, returns=list, is_private=True)
                answer = shown if answer is None else answer
                if not all(isinstance(block, pb.Block) for block in answer):
                    raise failure_of(hook, TypeError("it may return only blocks"))
            except Block as block:
                reason = await self._redaction.remark(str(block) or "no reason was given")
                raise Refused(StatusCode.INVALID_ARGUMENT, "INPUT_BLOCKED", f"the input is refused: {reason}") from None
            if answer != blocks:
                for each in ShownFiles(blocks).rewritten(answer):
                    each.CopyFrom(text_document(each.document.name, each.document.extracted_text))
                self.have_changed = True
                self.have_taken_out |= not await long_work.run(partial(_holds_all_of, answer, blocks))
                blocks = answer
        return blocks


def _holds_all_of(answer: list[pb.Block], given: list[pb.Block]) -> bool:
    text, place = "\n".join(block.text for block in answer), 0
    for block in given:
        place = text.find(block.text.strip(), place)
        if place < 0 or not (block.text or block in answer):
            return False
    return True
