"""The JSON of OpenAI's Responses API, used without server-side state."""

from collections.abc import Iterable
from typing import Any, ClassVar

import orjson

from turnwire import v1 as pb
from turnwire_server.models.adapters.base import NOTHING, Adapter, arguments, data_url, is_file, pdf_fields, result_text
from turnwire_server.models.adapters.caching import OPENAI_MARK, with_prefix_marked
from turnwire_server.models.adapters.stream_parser import Json, Part, StreamParser, as_text
from turnwire_server.models.errors import classify
from turnwire_server.models.interface import BlockKind, Listener, ModelRequest, ToolSpec, Turn
from turnwire_server.models.provider_tools import WEB_SEARCH

_DELTAS: dict[str, BlockKind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "thinking",
    "response.reasoning.delta": "thinking",
    "response.reasoning_summary_text.delta": "thinking",
    "response.function_call_arguments.delta": "arguments",
}
_ITEMS: dict[str, BlockKind] = {"message": "text", "reasoning": "thinking", "function_call": "arguments"}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_MIN_OUTPUT_TOKENS = 16
_BETWEEN_SUMMARIES = "\n\n"


class ResponsesParser(StreamParser):
    """Reads a streamed reply of the Responses API."""

    pings_while_thinking = False

    def __init__(self, listener: Listener) -> None:
        super().__init__(listener)
        self._latest: dict[BlockKind, Part] = {}
        self._named: dict[Any, Part] = {}
        self._refused = False

    def read(self, event: Json) -> None:
        name = event.get("type", "")
        if kind := _DELTAS.get(name):
            self._part(kind, event.get("output_index"), event.get("item_id")).pending.append(event["delta"] or "")
            self._refused |= name == "response.refusal.delta"
        elif name in ("response.output_item.added", "response.output_item.done"):
            self._read_item(event["item"], event.get("output_index"), done=name.endswith("done"))
        elif name == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self._part("thinking", event.get("output_index"), event.get("item_id")).pending.append(_BETWEEN_SUMMARIES)
        elif name == "response.created":
            # Its tier is still the one that was asked for, which may be "auto".
            self.report_response({field: (event.get("response") or {}).get(field) for field in ("id", "model")})
        elif name in _ENDINGS:
            self._read_ending(name, event["response"])
        elif name == "error" or event.get("error"):
            raise classify(event)

    def as_events(self, reply: Json) -> list[Json]:
        items = enumerate(reply["output"])
        events = [{"type": "response.output_item.done", "output_index": index, "item": item} for index, item in items]
        return [*events, {"type": "response.completed", "response": reply}]

    def _part(self, kind: BlockKind, index: Any, item_id: Any, new: bool = False) -> Part:
        """Only the index is stable on Copilot. llama.cpp gives none, and no id on a call."""
        if index is not None:
            return self.open((kind, index), kind)
        part = self._named.get(item_id) or (None if new else self._latest.get(kind))
        if part is None:
            part = self._latest[kind] = self.open(len(self.parts), kind)
        return part

    def _read_item(self, item: Json, index: Any, done: bool) -> None:
        if item.get("type") == "web_search_call" and done:
            self._read_search(item)
        if (kind := _ITEMS.get(item.get("type", ""))) is None:
            self.provider_tool_ran()
            return
        item_id = item.get("call_id") or item.get("id")
        part = self._part(kind, index, item_id, new=not done or (kind == "arguments" and bool(item_id)))
        if index is None:
            self._named |= {self.counted(name): part for name in (item_id, item.get("id")) if name}
        if kind == "arguments":
            self.name_call(part, item.get("call_id"), item.get("name"))
        if done:
            self._close(part, item)

    def _read_search(self, item: Json) -> None:
        part = self.open_provider_tool_use(len(self.parts), WEB_SEARCH)
        assert part.provider_tool_use is not None
        part.replay = self.counted(item)
        action = item.get("action") or {}
        part.provider_tool_use.input_json = self.counted(as_text(action))
        # Opening a page, or finding words in it, has no fee.
        self.web_searches += action.get("type", "search") == "search" and item.get("status") != "failed"

    def _close(self, part: Part, item: Json) -> None:
        part.closed = item.get("status") != "incomplete"
        if part.kind == "arguments":
            whole = item.get("arguments") or ""
            whole = whole if isinstance(whole, str) else as_text(self.exact_event()["item"]["arguments"])
        else:
            pieces = item.get("content") or item.get("summary") or ()
            between = "" if item.get("content") else _BETWEEN_SUMMARIES
            whole = between.join(piece.get("text") or piece.get("refusal") or "" for piece in pieces)
            self._refused |= any(piece.get("type") == "refusal" for piece in pieces)
            for piece in pieces:
                for annotation in piece.get("annotations") or ():
                    self.cite(part, annotation)
        if whole.startswith(streamed := part.text):
            part.pending.append(whole[len(streamed) :])
        elif whole and part.kind == "arguments":
            part.emitted = [self.counted(whole)]
            part.pending = []
        if part.kind != "thinking":
            part.replay = self.counted({name: item[name] for name in ("id", "phase") if item.get(name)})
        elif item.get("encrypted_content") or item.get("content"):
            kept = {name: item[name] for name in ("id", "summary", "content", "encrypted_content") if item.get(name)}
            part.replay = self.counted({"type": "reasoning", "summary": [], **kept})

    def _read_ending(self, name: str, response: Json) -> None:
        if not self.parts and name != "response.failed":
            for index, item in enumerate(response.get("output") or ()):
                self._read_item(item, index, done=True)
        billed = (response.get("tool_usage") or {}).get("web_search") or {}
        self.web_searches = billed.get("num_requests", self.web_searches)
        self.report_response(response)
        if usage := response.get("usage"):
            self.report_charge(usage)
            cache = usage.get("input_tokens_details") or {}
            output = usage.get("output_tokens_details") or {}
            self.report_usage(
                usage.get("input_tokens"),
                usage.get("output_tokens"),
                cache.get("cached_tokens"),
                cache.get("cache_write_tokens"),
                output.get("reasoning_tokens"),
            )
        status = response.get("status")
        if name == "response.failed" or status in ("failed", "cancelled"):
            raise classify(response.get("error") or "the response failed")
        self.done = True
        self._close_calls(response.get("output") or ())
        if name == "response.incomplete" or status == "incomplete":
            filtered = (response.get("incomplete_details") or {}).get("reason") == "content_filter"
            self.stop = pb.MODEL_STOP_REFUSAL if filtered else pb.MODEL_STOP_LENGTH
        elif not self.call_is_unfinished():
            self.stop = pb.MODEL_STOP_REFUSAL if self._refused else pb.MODEL_STOP_END

    def _close_calls(self, output: Iterable[Json]) -> None:
        """Some servers give a call whole only in the last event."""
        unclosed = {part.call_id: part for part in self.parts.values() if part.call_id and not part.closed}
        for item in output if unclosed else ():
            if item.get("type") == "function_call" and (part := unclosed.get(item.get("call_id", ""))):
                self._close(part, item)


class Responses(Adapter):
    """Writes requests for the Responses API."""

    path = "/responses"
    history_field = b"input"
    parser = ResponsesParser
    provider_tools: ClassVar = {WEB_SEARCH: {"type": "web_search"}}

    def fields(self, request: ModelRequest) -> Json:
        limit = self.max_tokens(request)
        fields = {
            "store": False,
            "include": None if self.profile.efforts == () else ["reasoning.encrypted_content"],
            "instructions": None if self.profile.instructions_as_message else _instructions(request) or None,
            "temperature": self.temperature(request),
            "max_output_tokens": limit and max(limit, _MIN_OUTPUT_TOKENS),
            "reasoning": self._reasoning(request) or None,
            **self.tool_fields(request, "none", self.quirks.tool_choice_none),
        }
        if schema := self.enforced_schema(request):
            answer = {"name": "answer", "schema": schema.json, "strict": schema.is_strict}
            fields["text"] = {"format": {"type": "json_schema", **answer}}
        return fields

    def _reasoning(self, request: ModelRequest) -> Json:
        effort = request.reasoning_effort
        wants_summary = request.shows_reasoning and self.quirks.reasoning_summary and self.will_reason(request)
        return ({"effort": effort} if effort else {}) | ({"summary": "auto"} if wants_summary else {})

    def history(self, request: ModelRequest) -> list[bytes]:
        history = super().history(request)
        if self.profile.instructions_as_message and (instructions := _instructions(request)):
            content: str | list[Json] = instructions
            if self.profile.cache_breakpoints and self.quirks.cache_control is not False and request.marks_prefix:
                parts = ({"type": "input_text", "text": text} for text in request.system if text)
                content = with_prefix_marked(parts, OPENAI_MARK)
            history.insert(0, orjson.dumps({"role": "developer", "content": content}))
        return history

    @staticmethod
    def tool(spec: ToolSpec) -> Json:
        return {
            "type": "function",
            "name": spec.name,
            "description": spec.description,
            "parameters": orjson.Fragment(spec.schema_json),
            "strict": False,
        }

    def user(self, turn: Turn) -> list[Json]:
        outputs = [_output(block.tool_result) for block in turn.blocks if block.HasField("tool_result")]
        parts = [_input(block) for block in turn.blocks if block.text or is_file(block)]
        if outputs and not parts:
            return outputs
        plain = all("text" in part for part in parts)
        content = ("\n\n".join(part["text"] for part in parts) or NOTHING) if plain else parts
        return [*outputs, {"role": "user", "content": content}]

    def assistant(self, turn: Turn) -> list[Json]:
        output: list[Json] = []
        reasoned = False
        for block in _text_before_calls(turn):
            replay = self.replay(turn, block)
            if block.HasField("tool_call"):
                call = block.tool_call
                item = {"type": "function_call", "call_id": call.call_id, "name": call.tool_name}
                output.append({**item, "arguments": arguments(call), **_item_id(replay, "fc", reasoned)})
            elif block.text:
                message: Json = {"type": "message", "role": "assistant", "content": block.text}
                if item_id := _item_id(replay, "msg", reasoned):
                    content = [{"type": "output_text", "text": block.text, "annotations": []}]
                    message |= {**item_id, "status": "completed", "content": content}
                output.append(message | ({"phase": replay["phase"]} if "phase" in replay else {}))
            elif replay.get("type") == "web_search_call":
                search = {name: value for name, value in replay.items() if name != "id"}
                output.append(search | _item_id(replay, "ws", reasoned))
            elif replay.get("type") == "reasoning":
                output.append(replay)
                reasoned = True
        while output and output[-1]["type"] == "reasoning":
            output.pop()
        return output


def _instructions(request: ModelRequest) -> str:
    return "\n\n".join(filter(None, request.system))


def _text_before_calls(turn: Turn) -> list[pb.Block]:
    """DeepSeek refuses a message between a call and its output."""
    blocks = list(turn.blocks)
    first = next((index for index, block in enumerate(blocks) if block.HasField("tool_call")), len(blocks))
    return blocks[:first] + sorted(blocks[first:], key=lambda block: not block.text)


def _item_id(replay: Json, prefix: str, reasoned: bool) -> Json:
    """An id ties an item to the reasoning before it, and is refused without that reasoning."""
    item_id = str(replay.get("id", ""))
    return {"id": item_id} if reasoned and item_id.startswith(prefix) and len(item_id) <= 64 else {}


def _input(block: pb.Block) -> Json:
    if block.text:
        return {"type": "input_text", "text": block.text}
    if block.HasField("document"):
        return {"type": "input_file", **pdf_fields(block.document)}
    return {"type": "input_image", "image_url": data_url(block.image), "detail": "auto"}


def _output(result: pb.ToolResult) -> Json:
    text = result_text(result)
    files = [_input(block) for block in result.content if is_file(block)]
    caption = [] if text == NOTHING else [{"type": "input_text", "text": text}]
    return {"type": "function_call_output", "call_id": result.call_id, "output": caption + files if files else text}
