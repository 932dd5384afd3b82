"""A reply as it streams: the first delta goes out at once, and later ones are merged."""

import asyncio
from dataclasses import dataclass, field
from typing import Literal, Self

from turnwire import v1 as pb
from turnwire_server.live.attempt import Attempt
from turnwire_server.live.feeds import LONGEST_SHARED_TICK_MS, EventBatch, Feeds
from turnwire_server.session.bound_tools import wrapper_name
from turnwire_server.session.model_reports import ModelReport
from turnwire_server.util.ids import new_id
from turnwire_server.util.ticker import LazyReader

MANY_REPLIES = 20
"""With this many streaming, the server would wake for nearly every token. That costs more than ending a tick late."""


@dataclass(slots=True)
class _Block:
    """One block of a streaming reply: the text that readers have been sent, and the text that they have not."""

    sent: list[str] = field(default_factory=list)
    unsent: list[str] = field(default_factory=list)
    offset: int = 0
    call_id: str = ""
    tool_name: str = ""
    is_withheld: bool = False
    """It is a call of `call_tool`, which readers see only once it is the call of the real tool."""


class Previews:
    """Listens to one model call. Without `feeds`, it keeps only the report."""

    def __init__(self, attempt: Attempt, feeds: Feeds | None) -> None:
        self.report = ModelReport()
        self._feeds = feeds
        self._session_id = attempt.session_id
        self._run_id = attempt.info.run_id
        self._model_call = attempt.run.model_calls
        self._after = attempt.run.model_call_sequence
        self._tick_ms = attempt.plan.merge_deltas_ms
        self._wrapper_name = wrapper_name(attempt.plan, attempt.run.tools)
        self._loop = asyncio.get_running_loop()
        self._blocks: dict[tuple[str, int], _Block] = {}
        self._text_began = False
        self._awaits_tick = False
        self._reader: LazyReader | None = None

    def __enter__(self) -> Self:
        if self._feeds is not None:
            self._feeds.drafts[self._session_id] = self._so_far
        return self

    def __exit__(self, *_: object) -> None:
        # The reply is about to be logged, and one frame can carry both.
        self._flush(min(self._tick_ms, LONGEST_SHARED_TICK_MS))
        if self._feeds is not None:
            self._feeds.ticker.cancel(self._on_tick)
            if self._feeds.drafts.get(self._session_id) == self._so_far:
                del self._feeds.drafts[self._session_id]

    def delta(self, kind: Literal["text", "thinking", "arguments"], block: int, text: str, tool_name: str = "") -> None:
        if self._feeds is None or not text:
            return
        if (stream := self._blocks.get((kind, block))) is None:
            stream = self._blocks[kind, block] = _Block(call_id=new_id("call") if kind == "arguments" else "")
            if len(self._blocks) == 1 or (kind == "text" and not self._text_began):
                self._text_began = kind == "text"
                self._loop.call_soon(self._flush)
        stream.unsent.append(text)
        if tool_name:
            stream.tool_name, stream.is_withheld = tool_name, tool_name == self._wrapper_name
        if not self._awaits_tick:
            self._await_tick()

    def read_on_ticks(self, reader: LazyReader | None) -> bool:
        if self._feeds is None or not self._blocks or not 0 < self._tick_ms <= LONGEST_SHARED_TICK_MS:
            return False
        self._reader = reader
        if reader is not None:
            self._await_tick()
        return True

    def text(self) -> str:
        return "".join("".join(block.sent) for (kind, _), block in self._blocks.items() if kind == "text")

    def has_begun(self) -> bool:
        return bool(self._blocks) or self.report.usage is not None

    def streamed(self) -> str:
        """Text, reasoning and arguments together."""
        return "".join("".join(block.sent) for block in self._blocks.values())

    def call_id(self, block: int) -> str:
        """The id that readers were told this block's call would have. Empty if they heard nothing of it."""
        stream = self._blocks.get(("arguments", block))
        return stream.call_id if stream else ""

    def discard(self) -> None:
        if self._feeds is not None and self._blocks:
            event = pb.Event(run_id=self._run_id, preview_discarded=pb.PreviewDiscarded(model_call=self._model_call))
            self._feeds.publish(self._session_id, EventBatch(self._after, [event], event.ByteSize()))

    def _await_tick(self) -> None:
        assert self._feeds is not None
        if not self._awaits_tick:
            self._awaits_tick = True
            self._feeds.ticker.call_at_next(self._tick_ms, self._on_tick)
        if self._reader is not None and len(self._feeds.drafts) >= MANY_REPLIES:
            self._reader.pause()
            self._feeds.ticker.call_before_next(self._tick_ms, self._reader.resume)

    def _on_tick(self) -> None:
        if self._reader is not None:
            self._reader.catch_up()
        self._awaits_tick = False
        self._flush()
        if self._reader is not None:
            self._await_tick()

    def _flush(self, tick_ms: int = 0) -> None:
        events = []
        size = 0
        for key, block in self._blocks.items():
            if block.unsent:
                text = "".join(block.unsent)
                if not block.is_withheld:
                    events.append(self._event(key, text, block.offset))
                length = len(text.encode())
                block.offset = block.offset + length
                size = size + length + 64
                block.sent.append(text)
                block.unsent.clear()
        if events and self._feeds is not None:
            self._feeds.publish(self._session_id, EventBatch(self._after, events, size), tick_ms)

    def _so_far(self) -> EventBatch:
        shown = ((key, block) for key, block in self._blocks.items() if block.sent and not block.is_withheld)
        events = [self._event(key, "".join(block.sent), 0) for key, block in shown]
        return EventBatch(self._after, events)

    def _event(self, key: tuple[str, int], text: str, offset: int) -> pb.Event:
        event = pb.Event(run_id=self._run_id)
        delta = getattr(event, f"{key[0]}_delta")
        delta.text = text
        delta.model_call = self._model_call
        delta.block = key[1]
        delta.offset = offset
        if key[0] == "arguments":
            delta.call_id = self._blocks[key].call_id
            delta.tool_name = self._blocks[key].tool_name
        return event
