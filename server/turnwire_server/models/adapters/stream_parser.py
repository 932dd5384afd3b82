"""What the three APIs share in reading a stream: its blocks, its bounds, and whether it really ended."""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, ClassVar

import orjson

from turnwire import v1 as pb
from turnwire.content import valid_unicode
from turnwire_server.models.adapters.sse import MAX_EVENT_BYTES, SseSplitter
from turnwire_server.models.errors import ReplyTooLarge, classify
from turnwire_server.models.interface import MAX_REPLY_BYTES, BlockKind, Listener, ModelError, Reply
from turnwire_server.session.model_reports import PRICE_TERMS

Json = dict[str, Any]

OPEN_TAG = "<think>"
CLOSE_TAG = "</think>"
MAX_BLOCKS = 1024
_MAX_COUNT = 1 << 40
_MAX_LABEL_CHARACTERS = 200
_WRONG_SHAPE = (ValueError, TypeError, AttributeError, LookupError, RecursionError)
_STREAMED_FIELDS = frozenset(
    ("content", "text", "delta", "refusal", "thinking", "reasoning", "reasoning_content", "arguments", "partial_json")
)


@dataclass(slots=True)
class Part:
    """A block that is being read. Parsers append to `pending`, which the listener gets once for each network read."""

    kind: BlockKind
    index: int
    pending: list[str] = field(default_factory=list)
    emitted: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    closed: bool = False
    replay: Json | None = None
    citations: list[pb.Citation] = field(default_factory=list)
    provider_tool_use: pb.ProviderToolUse | None = None
    """Set on a block that stands for a use of the provider's own tool. It has no text."""

    @property
    def empty(self) -> bool:
        return not (self.emitted or any(self.pending))

    @property
    def text(self) -> str:
        return "".join(self.emitted + self.pending)


class StreamParser(ABC):
    """Reads one reply from the bytes of a response."""

    splitter: ClassVar[type[SseSplitter]] = SseSplitter
    pings_while_thinking: ClassVar[bool] = True
    """If so, a stream with no bytes at all is dead even while the model thinks."""

    def __init__(self, listener: Listener) -> None:
        self.size = 0
        """Bytes of content so far. Pings add nothing, so it also shows progress."""
        self.done = False
        """The stream's last event has come."""
        self.stop: pb.ModelStop.ValueType | None = None
        self.paused = False
        """The provider will go on with this reply if it is sent back."""
        self.web_searches = 0
        self.parts: dict[Hashable, Part] = {}
        self.listener = listener
        self.report = listener.report
        self._splitter = self.splitter()
        self._raw: bytes | bytearray = b""
        self._began = False
        self._whole: bytearray | None = None
        """The body so far, if it is one JSON document. Some gateways answer so when asked to stream."""

    @abstractmethod
    def read(self, event: Json) -> None:
        """Take in one event. A value of the wrong type may simply raise."""

    @abstractmethod
    def as_events(self, reply: Json) -> list[Json]:
        """The events that would have carried a reply that was not streamed."""

    @property
    def is_thinking(self) -> bool:
        """The newest block is thinking that has not ended, so a long time may pass with no content."""
        newest = next(reversed(self.parts.values()), None)
        return newest is not None and newest.kind == "thinking" and not newest.closed and self.stop is None

    def feed(self, chunk: bytes) -> None:
        if not self._began and (start := chunk.lstrip(b"\xef\xbb\xbf \t\r\n")):
            self._began = True
            if start.startswith(b"{"):
                self._whole = bytearray()
                chunk = start
        if self._whole is None:
            self._feed_events(chunk)
            return
        self._whole += chunk
        if len(self._whole) > MAX_EVENT_BYTES:
            raise ReplyTooLarge(f"the response is over {MAX_EVENT_BYTES >> 20} MiB")

    def _feed_events(self, chunk: bytes) -> None:
        try:
            for data in self._splitter.feed(chunk):
                if self.done:
                    break
                self._raw = data
                try:
                    event = orjson.loads(data)
                except orjson.JSONDecodeError:
                    if data.strip() == b"[DONE]":
                        self.end_marker()
                        continue
                    event = json.loads(data.decode(errors="replace"), object_hook=_valid_except_in_deltas)
                self.read(event)
        except _WRONG_SHAPE:
            raise self._unreadable() from None
        finally:
            self._emit()

    def end_marker(self) -> None:
        """`[DONE]` came. Gateways add it to any stream, so by itself it is no ending."""
        self.done = True

    def finish(self) -> Reply:
        """The body has ended."""
        if self._whole is not None:
            self._finish_whole(self._whole)
        elif not self.done:
            try:
                self._feed_events(b"\n\n")
            except ModelError as error:
                if error.cause != pb.FAILURE_CAUSE_BAD_RESPONSE or isinstance(error, ReplyTooLarge):
                    raise
                self.stop = None
        if self.stop is None:
            raise self._unfinished()
        try:
            blocks = {part.index: block for part in self.parts.values() if (block := self._block(part)) is not None}
        except _WRONG_SHAPE:
            raise self._unreadable() from None
        call_blocks = [index for index, block in blocks.items() if block.HasField("tool_call")]
        stop = pb.MODEL_STOP_TOOL_USE if self.stop == pb.MODEL_STOP_END and call_blocks else self.stop
        if stop == pb.MODEL_STOP_END and self.paused:
            stop = pb.MODEL_STOP_PAUSED
        return Reply(list(blocks.values()), stop, call_blocks=call_blocks)

    def _finish_whole(self, body: bytearray) -> None:
        try:
            reply = _parse_exactly(body)
            if reply.get("error") and not reply.get("usage"):
                raise classify(reply)
            for event in self.as_events(reply):
                self._raw = as_text(event).encode()
                self.read(event)
        except _WRONG_SHAPE:
            raise _not_a_stream(body) from None
        finally:
            self._emit()

    def call_is_unfinished(self) -> bool:
        """For an API that closes its blocks. With no arguments yet, such a call would run on its defaults."""
        return any(part.kind == "arguments" and part.empty and not part.closed for part in self.parts.values())

    def open(self, key: Hashable, kind: BlockKind) -> Part:
        if (part := self.parts.get(key)) is None:
            if len(self.parts) >= MAX_BLOCKS:
                raise ReplyTooLarge(f"the reply has over {MAX_BLOCKS} calls or other blocks")
            part = self.parts[key] = Part(kind, len(self.parts))
            self.size += 1
        return part

    def name_call(self, part: Part, call_id: Any, name: Any) -> None:
        """Later deltas repeat the id and the name, or send them empty."""
        if call_id and not part.call_id:
            part.call_id = self.counted(str(call_id))
        if name and not part.name:
            part.name = self.counted(name)

    def open_provider_tool_use(self, key: Hashable, tool_name: str) -> Part:
        self.provider_tool_ran()
        part = self.open(key, "text")
        part.provider_tool_use = pb.ProviderToolUse(tool_name=tool_name)
        return part

    def provider_tool_ran(self) -> None:
        """Even one whose blocks are not kept is progress, and is in the usage."""
        self.size += 1
        self.report.usage_is_summed = True

    def cite(self, part: Part, source: Json) -> None:
        """All three APIs give a web page's fields the names that `Citation` has."""
        if source.get("url"):
            fields = {name: source.get(name) or "" for name in ("url", "title", "cited_text")}
            part.citations.append(pb.Citation(**self.counted(fields)))

    def counted(self, kept: Any) -> Any:
        """Charge something other than streamed text to the reply's size."""
        try:
            self.size += len(orjson.dumps(kept))
        except orjson.JSONEncodeError:
            kept = json.loads(valid_unicode(as_text(kept)))
            self.size += len(orjson.dumps(kept))
        return kept

    def exact_event(self) -> Any:
        """The current event again, for arguments sent as an object: orjson rounds integers past 64 bits."""
        return _parse_exactly(self._raw)

    def report_usage(self, input: Any, output: Any, cache_read: Any, cache_write: Any, reasoning: Any) -> None:
        self.report.usage = pb.Usage(
            input_tokens=as_count(input),
            output_tokens=as_count(output),
            cache_read_tokens=as_count(cache_read),
            cache_write_tokens=as_count(cache_write),
            reasoning_tokens=as_count(reasoning),
            web_searches=min(as_count(self.web_searches), MAX_BLOCKS),
        )

    def report_response(self, response: Json) -> None:
        """Takes whichever of its id, its model and the terms of its price this part of a response has."""
        report = self.report
        report.response_id = _label(response.get("id")) or report.response_id
        report.response_model = _label(response.get("model")) or report.response_model
        report.price_terms |= {name: term for name in PRICE_TERMS if (term := _label(response.get(name)))}

    def report_charge(self, usage: Json) -> None:
        """OpenRouter's `cost` is only its fee where the model's maker bills the user's own key."""
        amounts: list[Any] = [usage.get("cost")]
        if usage.get("is_byok"):
            amounts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
        if all(type(amount) in (int, float) and 0 <= amount < _MAX_COUNT for amount in amounts):
            self.report.charge = sum((Decimal(f"{amount:.12f}") for amount in amounts), Decimal(0)).normalize()

    def _emit(self) -> None:
        for part in self.parts.values():
            if part.pending:
                try:
                    text = "".join(part.pending)
                except TypeError:
                    raise self._unreadable() from None
                part.pending.clear()
                if not text.isascii():
                    # An emoji may be cut between two deltas, so its first half waits for the second.
                    if "\ud800" <= text[-1] <= "\udbff" and self.stop is None:
                        part.pending.append(text[-1])
                        text = text[:-1]
                    text = valid_unicode(text)
                self.size += len(text.encode())
                if text and self.size <= MAX_REPLY_BYTES:
                    part.emitted.append(text)
                    self.listener.delta(part.kind, part.index, text, part.name)
        if self.size > MAX_REPLY_BYTES:
            raise ReplyTooLarge(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")

    def _block(self, part: Part) -> pb.Block | None:
        text = part.text
        replay = orjson.dumps(part.replay).decode() if part.replay else ""
        if part.provider_tool_use is not None:
            return pb.Block(provider_tool_use=part.provider_tool_use, replay_json=replay)
        if part.kind == "text":
            return pb.Block(text=text, replay_json=replay, citations=part.citations) if text else None
        if part.kind == "thinking":
            return pb.Block(thinking=text, replay_json=replay) if text or replay else None
        if not (part.name or text):
            return None
        # Some servers close the JSON of a call that they cut, so the last one must be known to have ended.
        ended = part.index < len(self.parts) - 1 or (part.closed and bool(text))
        cut = self.stop != pb.MODEL_STOP_END and not (ended and is_object(text or "{}"))
        if not cut and text.strip() in ("", "null"):
            text = "{}"
        call = pb.ToolCall(call_id=part.call_id, tool_name=part.name, arguments_json=text, truncated=cut)
        return pb.Block(tool_call=call, replay_json=replay)

    def _unreadable(self) -> ModelError:
        sample = self._raw[:4000].decode(errors="replace")
        return ModelError(pb.FAILURE_CAUSE_BAD_RESPONSE, f"an event could not be read: {sample}")

    def _unfinished(self) -> ModelError:
        if self._raw or not (stray := self._splitter.stray):
            return ModelError(pb.FAILURE_CAUSE_TRANSPORT, "the stream ended before the reply did")
        return _not_a_stream(stray)


def _not_a_stream(body: bytearray) -> ModelError:
    sample = body[:4000].decode(errors="replace")
    return ModelError(pb.FAILURE_CAUSE_BAD_RESPONSE, f"the response is not an event stream: {sample}")


def is_object(text: str | bytearray) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parse_exactly(data: bytes | bytearray) -> Any:
    """Slow, but it keeps every digit, and turns bad UTF-8 and lone surrogates into U+FFFD."""
    return json.loads(valid_unicode(as_text(json.loads(data.decode(errors="replace")))))


def _valid_except_in_deltas(members: Json) -> Json:
    """Only streamed text may keep half of a surrogate pair, since only there can the other half follow."""
    return {
        name: valid_unicode(value) if isinstance(value, str) and name not in _STREAMED_FIELDS else value
        for name, value in members.items()
    }


def _label(value: Any) -> str:
    return value[:_MAX_LABEL_CHARACTERS] if isinstance(value, str) else ""


def as_count(tokens: Any) -> int:
    return min(int(tokens), _MAX_COUNT) if isinstance(tokens, int | float) and 0 < tokens < float("inf") else 0
