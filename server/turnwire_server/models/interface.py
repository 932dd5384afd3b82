"""What the loop gives a model and gets back, whatever the provider."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from turnwire import v1 as pb
from turnwire_server.session.model_reports import ModelReport
from turnwire_server.util.ticker import LazyReader

MAX_REPLY_BYTES = 1 << 20
"""Text, thinking, arguments and replay data together. A reply and its approval then each fit one frame."""
BlockKind = Literal["text", "thinking", "arguments"]


@dataclass(slots=True, eq=False)
class Turn:
    """One side's message. Roles alternate, from "user" to "user", unless the provider paused the last reply.

    After an assistant turn with calls, the user turn opens with one result for each, in call order.
    A turn never changes, so an adapter keeps its JSON in `cache` and a step costs little more for a long history.
    """

    role: Literal["user", "assistant"]
    blocks: Sequence[pb.Block]
    issuer: str = ""
    """The "provider:name" that wrote it. No other model may be sent its thinking or `replay_json`."""
    sequence: int = 0
    """That of its last message in the log, if it is from there."""
    cache: dict[Hashable, Any] = field(default_factory=dict)
    """Its other forms, by whatever made them."""


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model is told of it."""

    name: str
    """Already legal for every provider."""
    description: str
    schema_json: str
    """Its root is a plain object schema."""


@dataclass(slots=True)
class ModelRequest:
    """All that a model is sent for one reply, in no provider's terms."""

    system: Sequence[str]
    """Blocks of the system prompt. The first is the stable prefix, shared by all of an agent's runs."""
    turns: Sequence[Turn]
    tools: tuple[ToolSpec, ...] = ()
    forbid_tools: bool = False
    temperature: float | None = None
    max_output_tokens: int | None = None
    reasoning_effort: str | None = None
    shows_reasoning: bool = False
    """Somebody may read the reasoning, so a provider that gives it only on request is asked for it."""
    marks_prefix: bool = True
    """False where a gateway has refused OpenAI's cache breakpoint."""
    output_schema_json: str | None = None
    """The prompt already states it, and the loop validates the answer. A provider may enforce it too."""
    provider_tools: tuple[str, ...] = ()
    """Tools for the provider to run. A model that has none goes without."""


@dataclass(slots=True)
class Reply:
    """A model's whole reply, and why it stopped."""

    content: list[pb.Block]
    """A call's `call_id` is the provider's, and may be empty or repeated. The loop replaces it."""
    stop: pb.ModelStop.ValueType
    reminder: str = ""
    """Set when the model broke the format of its calls: what to tell it before asking again."""
    call_blocks: Sequence[int] = field(default=(), compare=False)
    """For each call in turn, the block as which the listener heard it. Empty if calls do not stream."""


class Listener(Protocol):
    """Hears a reply as it streams."""

    report: ModelReport
    """The parser fills it in."""

    def delta(self, kind: BlockKind, block: int, text: str, tool_name: str = "") -> None:
        """More of a block. `tool_name` comes with a call's arguments."""

    def read_on_ticks(self, reader: LazyReader | None) -> bool:
        """Hands it the reader until None takes it back. False if it wants each delta at once, and takes no reader."""


class ModelError(Exception):
    """No reply could be had. The message never holds a key."""

    def __init__(
        self, cause: pb.FailureCause.ValueType, message: str, retry_after: float | None = None, recovers_in: float = 0
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.retry_after = retry_after
        """Seconds, if the provider said when to come back."""
        self.recovers_in = recovers_in
        """Seconds until the first cooldown among the keys of the chain ends."""
