"""The one conversion from history to model input."""

from typing import Literal

from turnwire import v1 as pb
from turnwire_server.models.interface import Turn
from turnwire_server.plugins import Plugins, failure_of
from turnwire_server.tools.registry import wire_name
from turnwire_server.tools.wrapping import as_written

FIRST_FAILURE = "The call failed. Read the error, and correct the call or choose another way."
REPEATED_FAILURE = "This tool has now failed more than once in a row. Change your approach instead of trying the same."
RESENT = "This repeats an earlier call, and was sent with its id, so the tool may have answered for that one."
_OPENING = Turn("user", [pb.Block(text="(The conversation begins.)")])


class Conversation:
    """Converts only what is new, and never changes a turn that a model has answered, so caches stay warm."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._converted: list[pb.Message] = []
        self._failing_tools: set[str] = set()
        self.turns: list[Turn] = []

    async def read(self, history: list[pb.Message]) -> list[Turn]:
        """The turns to send. Raises `Block` if the hook `convert_message` fails."""
        if history[: len(self._converted)] != self._converted:
            self._converted = []
            self._failing_tools.clear()
            self.turns = []
        for message in history[len(self._converted) :]:
            blocks = await self._from_plugins(message) if message.role == pb.ROLE_APP else self._blocks(message)
            self._add(message, blocks)
            self._converted.append(message)
        return self.turns

    def _add(self, message: pb.Message, blocks: list[pb.Block]) -> None:
        """Appends a turn, or joins the last one if it has the same role: providers want roles to alternate."""
        if not blocks:
            return
        role: Literal["user", "assistant"] = "assistant" if message.role == pb.ROLE_ASSISTANT else "user"
        if not self.turns and role == "assistant":
            self.turns.append(_OPENING)
        if self.turns and self.turns[-1].role == role:
            last = self.turns.pop()
            # Signed reasoning from two models cannot share a turn.
            issuer = last.issuer if last.issuer == message.model else ""
            self.turns.append(Turn(role, [*last.blocks, *blocks], issuer, max(last.sequence, message.sequence)))
        else:
            self.turns.append(Turn(role, blocks, message.model, message.sequence))

    def _blocks(self, message: pb.Message) -> list[pb.Block]:
        if message.role == pb.ROLE_TOOL:
            return [self._with_hint(block) for block in message.content]
        if message.role == pb.ROLE_USER:
            self._failing_tools.clear()
        return [_legal(block) for block in message.content]

    async def _from_plugins(self, message: pb.Message) -> list[pb.Block]:
        """What the model is shown of an app message: nothing, unless a plugin gives it a text."""
        blocks = []
        for convert in self._plugins.hooks["convert_message"]:
            text = await self._plugins.gate(convert, message, returns=object)
            try:
                blocks += [pb.Block(text=text)] if text else []
            except (TypeError, ValueError) as error:
                raise failure_of(convert, error) from None
        return blocks

    def _with_hint(self, block: pb.Block) -> pb.Block:
        """A result, with any advice that only the model is given."""
        result = block.tool_result
        if result.status == pb.TOOL_STATUS_OK:
            self._failing_tools.discard(result.tool_name)
            hint = RESENT if result.repeat_of_call_id else ""
        elif result.status in (pb.TOOL_STATUS_ERROR, pb.TOOL_STATUS_TIMEOUT):
            hint = REPEATED_FAILURE if result.tool_name in self._failing_tools else FIRST_FAILURE
            self._failing_tools.add(result.tool_name)
        else:
            hint = ""
        if not hint:
            return block
        hinted = pb.Block(tool_result=result)
        hinted.tool_result.content.add(text=hint)
        return hinted


def _legal(block: pb.Block) -> pb.Block:
    """A call as the model wrote it, unless its own provider would reject that name in history."""
    if not block.HasField("tool_call"):
        return block
    call = block.tool_call
    if not call.wrapper_name and wire_name(call.tool_name) == call.tool_name:
        return block
    legal = pb.Block()
    legal.CopyFrom(block)
    legal.tool_call.CopyFrom(as_written(call))
    legal.tool_call.tool_name = wire_name(legal.tool_call.tool_name)
    return legal
