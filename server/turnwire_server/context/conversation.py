"""The one conversion from history to model input."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from turnwire import v1 as pb
from turnwire_server.models.interface import Turn
from turnwire_server.plugins import failure_of
from turnwire_server.tools.registry import wire_name

_OPENING = Turn("user", [pb.Block(text="(The conversation begins.)")])


class Conversation:
    """Converts only what is new, and never changes a turn that a model has answered, so caches stay warm."""

    def __init__(self, app_converters: Sequence[Callable[[pb.Message], Any]]) -> None:
        self._app_converters = app_converters
        self._history: Sequence[pb.Message] = ()
        self._converted = 0
        self.turns: list[Turn] = []

    def read(self, history: Sequence[pb.Message]) -> list[Turn]:
        if history is not self._history:
            self._history = history
            self._converted = 0
            self.turns = []
        for message in history[self._converted :]:
            self._add(message)
        self._converted = len(history)
        return self.turns

    def _add(self, message: pb.Message) -> None:
        if not (blocks := self._blocks(message)):
            return
        role: Literal["user", "assistant"] = "assistant" if message.role == pb.ROLE_ASSISTANT else "user"
        if not self.turns and role == "assistant":
            self.turns.append(_OPENING)
        if self.turns and self.turns[-1].role == role:
            last = self.turns.pop()
            # Signed reasoning from two models cannot share a turn.
            issuer = last.issuer if last.issuer == message.model else ""
            self.turns.append(Turn(role, [*last.blocks, *blocks], issuer))
        else:
            self.turns.append(Turn(role, blocks, message.model))

    def _blocks(self, message: pb.Message) -> list[pb.Block]:
        if message.role != pb.ROLE_APP:
            return [_legal(block) for block in message.content]
        blocks = []
        for convert in self._app_converters:
            try:
                blocks += [pb.Block(text=text)] if (text := convert(message)) else []
            except Exception as error:
                raise failure_of(convert, error) from None
        return blocks


def _legal(block: pb.Block) -> pb.Block:
    """A model may have called a name that its own provider would reject in history."""
    if not block.HasField("tool_call") or wire_name(block.tool_call.tool_name) == block.tool_call.tool_name:
        return block
    legal = pb.Block()
    legal.CopyFrom(block)
    legal.tool_call.tool_name = wire_name(block.tool_call.tool_name)
    return legal
