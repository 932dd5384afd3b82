"""The JSON of Anthropic's Messages API: its requests and its streamed replies."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from typing import ClassVar

import orjson

from turnwire import v1 as pb
from turnwire_server.models.adapters.base import NOTHING, Adapter, arguments, items, media_type
from turnwire_server.models.adapters.caching import end_out_of_reach
from turnwire_server.models.adapters.stream_parser import Json, Part, StreamParser, as_count, as_text, is_object
from turnwire_server.models.errors import MalformedCall, classify
from turnwire_server.models.interface import Listener, ModelRequest, ToolSpec, Turn
from turnwire_server.models.provider_tools import WEB_SEARCH
from turnwire_server.session import documents
from turnwire_server.session.content import reads_as_error

_STOPS = {
    "max_tokens": pb.MODEL_STOP_LENGTH,
    "model_context_window_exceeded": pb.MODEL_STOP_LENGTH,
    "refusal": pb.MODEL_STOP_REFUSAL,
}
_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192}
_BINDING_BETA = "thinking-binding-controls-2026-08-01"


class MessagesParser(StreamParser):
    """Reads a streamed reply of the Messages API."""

    def __init__(self, listener: Listener) -> None:
        super().__init__(listener)
        self._counts = dict.fromkeys((*_COUNTS, "thinking_tokens"), 0)
        self._whole_inputs: dict[int, str] = {}
        self._search_inputs: dict[int, list[str]] = {}
        """By part, the pieces of JSON of each search that is being asked for."""

    def read(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._read_delta(event["index"], event["delta"])
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "content_block_stop" if part := self.parts.get(event["index"]):
                part.closed = True
                if part.index in self._search_inputs:
                    self._close_search(part)
                if part.empty:
                    part.pending.append(self._whole_inputs.get(part.index, ""))
            case "message_start":
                message = event["message"]
                self.report_response(message)
                self._read_usage(message.get("usage"))
            case "message_delta":
                self._read_usage(event.get("usage"))
                reason = (event.get("delta") or {}).get("stop_reason")
                if reason == "schema_enforcement_failed":
                    raise MalformedCall(
                        pb.FAILURE_CAUSE_INVALID_REQUEST, f"the reply ended with stop_reason {reason!r}"
                    )
                if reason:
                    self.paused = reason == "pause_turn"
                    self.stop = _STOPS.get(reason) or self._plain_stop()
            case "message_stop":
                self.done = True
                self.stop = self.stop or self._plain_stop()
            case name if name == "error" or event.get("error"):
                raise classify(event)

    def as_events(self, reply: Json) -> list[Json]:
        events: list[Json] = [{"type": "message_start", "message": reply}]
        for index, block in enumerate(reply["content"]):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events.append({"type": "content_block_stop", "index": index})
        return [
            *events,
            {"type": "message_delta", "delta": reply},
            {"type": "message_stop"},
        ]

    def _plain_stop(self) -> pb.ModelStop.ValueType | None:
        return None if self.call_is_unfinished() else pb.MODEL_STOP_END

    def _start(self, index: int, block: Json) -> None:
        match block["type"]:
            case "text":
                part = self.open(index, "text")
                part.pending.append(block.get("text") or "")
                for citation in block.get("citations") or ():
                    self._keep_citation(part, citation)
            case "server_tool_use" if block["name"] == WEB_SEARCH:
                part = self.open_provider_tool_use(index, WEB_SEARCH)
                part.replay = self.counted({"block": block})
                self._search_inputs[part.index] = []
            case "web_search_tool_result":
                self.open_provider_tool_use(index, WEB_SEARCH).replay = self.counted({"block": block})
            case "thinking":
                part = self.open(index, "thinking")
                part.pending.append(block.get("thinking") or "")
                part.replay = self.counted({"signature": block["signature"]}) if block.get("signature") else None
            case "redacted_thinking":
                self.open(index, "thinking").replay = self.counted({"redacted": block["data"]})
            case "tool_use":
                part = self.open(index, "arguments")
                self.name_call(part, block.get("id"), block.get("name"))
                if block.get("input"):
                    self._whole_inputs[part.index] = self.counted(as_text(self.exact_event()["content_block"]["input"]))
            case kind if kind.endswith(("_tool_use", "_tool_result")):
                self.provider_tool_ran()

    def _read_delta(self, index: int, delta: Json) -> None:
        if (part := self.parts.get(index)) is None:
            self.size += 1  # A hosted tool at work is progress.
        elif part.index in self._search_inputs:
            self._search_inputs[part.index].append(self.counted(delta.get("partial_json", "")))
        elif delta["type"] == "citations_delta":
            self._keep_citation(part, delta["citation"])
        elif field := _DELTA_FIELDS.get(delta["type"]):
            part.pending.append(delta[field])
        elif delta["type"] == "signature_delta" and delta["signature"]:
            part.replay = {"signature": (part.replay or {}).get("signature", "") + self.counted(delta["signature"])}

    def _close_search(self, part: Part) -> None:
        assert part.replay is not None and part.provider_tool_use is not None
        block = part.replay["block"]
        if is_object(streamed := "".join(self._search_inputs.pop(part.index))):
            block["input"] = orjson.loads(streamed)
        part.provider_tool_use.input_json = as_text(block.get("input", {}))

    def _keep_citation(self, part: Part, citation: Json) -> None:
        self.cite(part, citation)
        if "encrypted_index" in citation:
            part.replay = part.replay or {"citations": []}
            part.replay["citations"].append(self.counted(citation))

    def _read_usage(self, usage: Json | None) -> None:
        if not usage:
            return
        latest = usage | (usage.get("output_tokens_details") or {})
        self._counts |= {name: latest[name] for name in self._counts if latest.get(name) is not None}
        self.web_searches = (usage.get("server_tool_use") or {}).get("web_search_requests") or self.web_searches
        if by_lifetime := usage.get("cache_creation"):
            self.report.hour_cache_write_tokens = as_count(by_lifetime.get("ephemeral_1h_input_tokens"))
        self.report_response(usage)
        uncached, output, read, written, thinking = self._counts.values()
        self.report_usage(uncached + read + written, output, read, written, thinking)


class Messages(Adapter):
    """Writes requests for the Messages API."""

    path = "/messages"
    history_field = b"messages"
    parser = MessagesParser
    provider_tools: ClassVar = {WEB_SEARCH: {"type": "web_search_20250305", "name": WEB_SEARCH}}

    def headers(self, key: str) -> dict[str, str]:
        beta = {"anthropic-beta": _BINDING_BETA} if self.profile.binds_thinking else {}
        return {"anthropic-version": "2023-06-01"} | beta | ({"x-api-key": key} if key else {})

    def fields(self, request: ModelRequest) -> Json:
        limit = self.max_tokens(request) or self.profile.default_output_tokens
        system: list[Json] = [{"type": "text", "text": text} for text in request.system if text.strip()]
        fields = {
            "max_tokens": limit,
            "system": system or None,
            "temperature": None if (asked := self.temperature(request)) is None else min(asked, 1),
            **self.tool_fields(request, {"type": "none"}, self.quirks.tool_choice_none is not False),
            **self._thinking(request, limit),
        }
        if self.quirks.cache_control is not False:
            # The stable prefix with the tools before it, the whole system prompt, and the history so far. Marks are
            # few, so one on the end of the last request stands in for that of the whole prompt, which it covers.
            whole_prompt = () if end_out_of_reach(request.turns) is not None else system[-1:]
            for marked in (*system[:1], *whole_prompt, fields):
                marked["cache_control"] = self.cache_mark
        # A search's citations cannot be given within enforced JSON.
        if not request.provider_tools and (schema := self.enforced_schema(request)) and schema.is_strict:
            fields.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema.json}
        return fields

    def history(self, request: ModelRequest) -> list[bytes]:
        history = super().history(request)
        if self.quirks.cache_control is not False:
            for index in self.turns_to_mark(request.turns):
                messages = self.user(request.turns[index])
                messages[-1]["content"][-1]["cache_control"] = self.cache_mark
                history[index] = items(messages)
        return history

    def turns_to_mark(self, turns: Sequence[Turn]) -> list[int]:
        """The request's own `cache_control` marks the last one."""
        return [] if (end := end_out_of_reach(turns)) is None else [end]

    def _thinking(self, request: ModelRequest, limit: int) -> Json:
        effort = request.reasoning_effort
        if effort == "none":
            return {"thinking": {"type": "disabled"}} if self.profile.reasons_by_default else {}
        if self.profile.thinking == "adaptive":
            return self._adaptive_thinking(request)
        if effort is None:
            return {}
        budget = min(_BUDGETS.get(effort, 16_000), max(limit // 2, 1024))
        if budget >= limit or self._began_without_thinking(request):
            return {}
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}

    def _adaptive_thinking(self, request: ModelRequest) -> Json:
        options: Json = {}
        if "thinking" not in self._extra_body:
            if self.profile.binds_thinking:
                # Otherwise a compaction, or a change of tools or instructions, has every later request refused.
                options["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
            if request.shows_reasoning and (options or self.will_reason(request)):
                options["display"] = "summarized"  # Claude 4.7 and later otherwise give only a signature.
        effort = {"output_config": {"effort": request.reasoning_effort}} if request.reasoning_effort else {}
        return {"thinking": {"type": "adaptive", **options}, **effort} if options or effort else {}

    def _began_without_thinking(self, request: ModelRequest) -> bool:
        """Manual thinking cannot be turned on amid a round of calls, as after a change of model."""
        opening = None
        for turn in reversed(request.turns):
            if turn.role == "assistant":
                opening = turn
            elif not (turn.blocks and turn.blocks[0].HasField("tool_result")):
                break
        if opening is None:
            return False
        return not any(block.HasField("thinking") and self.replay(opening, block) for block in opening.blocks)

    @staticmethod
    def tool(spec: ToolSpec) -> Json:
        return {"name": spec.name, "description": spec.description, "input_schema": orjson.Fragment(spec.schema_json)}

    def user(self, turn: Turn) -> list[Json]:
        results = [_result(block.tool_result) for block in turn.blocks if block.HasField("tool_result")]
        return [{"role": "user", "content": results + _media(turn.blocks) or [{"type": "text", "text": NOTHING}]}]

    def assistant(self, turn: Turn) -> list[Json]:
        content: list[Json] = []
        found_urls: set[str] = set()
        for block in turn.blocks:
            replay = self.replay(turn, block)
            if block.HasField("tool_call"):
                call = block.tool_call
                exact = orjson.Fragment(arguments(call))
                content.append({"type": "tool_use", "id": call.call_id, "name": call.tool_name, "input": exact})
            elif "signature" in replay:
                content.append({"type": "thinking", "thinking": block.thinking, "signature": replay["signature"]})
            elif "redacted" in replay:
                content.append({"type": "redacted_thinking", "data": replay["redacted"]})
            elif "block" in replay:
                content.append(replay["block"])
                found_urls.update(_urls_found(replay["block"]))
            elif block.text.strip():
                # A citation is refused without the result that it cites, and an earlier turn may be compacted away.
                citations = [each for each in replay.get("citations", ()) if each.get("url") in found_urls]
                content.append({"type": "text", "text": block.text} | ({"citations": citations} if citations else {}))
        while content and content[-1]["type"] in ("thinking", "redacted_thinking"):
            content.pop()
        return [{"role": "assistant", "content": content}] if content else []


def _urls_found(search_block: Json) -> list[str]:
    """Empty for a search itself, and for one that failed."""
    pages = search_block.get("content")
    return [page.get("url", "") for page in pages] if isinstance(pages, list) else []


def image_part(image: pb.Image) -> Json:
    source = {"type": "base64", "media_type": media_type(image), "data": b64encode(image.data).decode()}
    return {"type": "image", "source": source}


def _pdf_part(pdf: pb.Document) -> Json:
    source = {"type": "base64", "media_type": pdf.media_type, "data": b64encode(pdf.data).decode()}
    return {"type": "document", "source": source} | ({"title": pdf.name} if pdf.name else {})


def _media(blocks: Iterable[pb.Block], *, pdfs_as_text: bool = False) -> list[Json]:
    content: list[Json] = []
    for block in blocks:
        if block.HasField("image"):
            content.append(image_part(block.image))
        elif block.HasField("document") and pdfs_as_text:
            content.append({"type": "text", "text": documents.as_text(block.document)})
        elif block.HasField("document"):
            content.append(_pdf_part(block.document))
        elif block.text.strip():
            content.append({"type": "text", "text": block.text})
    return content


def _result(result: pb.ToolResult) -> Json:
    failed = reads_as_error(result)
    # An error result may hold only text.
    parts = _media(result.content, pdfs_as_text=failed)
    plain = failed or all("text" in part for part in parts)
    content = ("\n".join(part["text"] for part in parts if "text" in part) or NOTHING) if plain else parts
    flag = {"is_error": True} if failed else {}
    return {"type": "tool_result", "tool_use_id": result.call_id, "content": content, **flag}
