"""The JSON of OpenAI's Chat Completions API, and of the many servers that nearly speak it."""

from hashlib import sha256
from typing import Any

import orjson

from turnwire import v1 as pb
from turnwire_server.models.adapters.base import (
    NOTHING,
    Adapter,
    arguments,
    data_url,
    is_file,
    items,
    pdf_fields,
    result_text,
)
from turnwire_server.models.adapters.caching import OPENAI_MARK, end_out_of_reach, with_prefix_marked
from turnwire_server.models.adapters.stream_parser import (
    CLOSE_TAG,
    OPEN_TAG,
    Json,
    Part,
    StreamParser,
    as_text,
    is_object,
)
from turnwire_server.models.errors import MalformedCall, classify
from turnwire_server.models.interface import Listener, ModelRequest, ToolSpec, Turn

# Gemini gives reasons of its own, bare or after a kind, as in "content_filter: RECITATION".
_FILTERED = (
    *("content_filter", "refusal", "safety", "recitation", "language", "blocklist", "prohibited_content", "spii"),
    *("image_safety", "image_prohibited_content", "image_recitation", "escalation", "model_armor"),
)
_CUT_SHORT = ("length", "model_length", "max_tokens", "continuation")
_STOPS = dict.fromkeys(_FILTERED, pb.MODEL_STOP_REFUSAL) | dict.fromkeys(_CUT_SHORT, pb.MODEL_STOP_LENGTH)
_MALFORMED = (
    *("function_call_filter", "malformed_function_call", "malformed_response"),
    *("unexpected_tool_call", "too_many_tool_calls"),
)
_FAILED = (
    *("error", "network_error", "insufficient_system_resource", "abort"),
    *("other", "missing_thought_signature", "pup_limited_disabled"),
)
_FOREIGN_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
"""What Gemini takes on a call that it did not make."""


class ChatParser(StreamParser):
    """Reads a streamed reply of the Chat Completions API."""

    def __init__(self, listener: Listener, *, done_is_end: bool = False) -> None:
        super().__init__(listener)
        self._done_is_end = done_is_end
        """Gateways add `[DONE]` to a stream that was cut. Servers that give no finish reason send usage before it."""
        self._calls: dict[Any, Part] = {}
        self._text: Part | None = None
        self._refused = False

    def read(self, event: Json) -> None:
        choices = event.get("choices")
        if not (self.parts or self.report.response_id):
            self.report_response(event)  # For a reply that is then cut short.
        if usage := event.get("usage") or ("x_groq" in event and (event["x_groq"] or {}).get("usage")):
            self.report_response(event)
            self._read_usage(usage)
        if (event.get("error")) or (choices is None and event.get("object") == "error"):
            raise classify(event)
        if not choices:
            return
        choice = choices[0]
        if delta := choice.get("delta"):
            if self._text and len(delta) == 1 and type(content := delta.get("content")) is str:
                self._text.pending.append(content)  # Nearly every event.
            else:
                self._read_delta(delta)
        if "usage" in choice and (usage := choice["usage"]):
            self._read_usage(usage)
        if reason := choice.get("finish_reason"):
            word = reason.partition(":")[0].lower()
            # OpenRouter may call such an ending a plain stop, and give the model's own reason beside it.
            if word in _MALFORMED or str(choice.get("native_finish_reason")).lower() in _MALFORMED:
                raise MalformedCall(pb.FAILURE_CAUSE_INVALID_REQUEST, f"the reply ended with finish_reason {reason!r}")
            if word in _FAILED:
                raise classify(choice.get("error") or f"the reply ended with finish_reason {reason!r}")
            self.stop = _STOPS.get(word) or self.stop or self._plain_stop()

    def as_events(self, reply: Json) -> list[Json]:
        choice = reply["choices"][0]
        message = choice["message"]
        calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls") or ())]
        whole = {"delta": message | {"tool_calls": calls}, "finish_reason": choice.get("finish_reason") or "stop"}
        return [reply | {"choices": [choice | whole]}]

    def end_marker(self) -> None:
        self.done = True
        if self._done_is_end:
            self.stop = self.stop or self._plain_stop()

    def _plain_stop(self) -> pb.ModelStop.ValueType:
        return pb.MODEL_STOP_REFUSAL if self._refused else pb.MODEL_STOP_END

    def _read_delta(self, delta: Json) -> None:
        thought = delta.get("reasoning_content") or delta.get("reasoning")
        if details := delta.get("reasoning_details"):
            thought = thought or "".join(detail.get("text") or detail.get("summary") or "" for detail in details)
            part = self.open("thinking", "thinking")
            part.replay = {"reasoning_details": (part.replay or {}).get("reasoning_details", [])}
            for detail in details:
                self._keep_detail(part.replay["reasoning_details"], detail)
        if thought:
            part = self.open("thinking", "thinking")
            part.pending.append(thought)
            part.replay = part.replay or {
                "field": "reasoning_content" if delta.get("reasoning_content") else "reasoning"
            }
        if isinstance(content := delta.get("content"), list):
            self._read_content_parts(content)
        elif content:
            self._add_text(content)
        for annotation in delta.get("annotations") or ():
            self.cite(self.open("text", "text"), annotation.get("url_citation") or {})
        if refusal := delta.get("refusal"):
            self._refused = True
            self._add_text(refusal)
        if calls := delta.get("tool_calls"):
            self._read_calls(calls)

    def _add_text(self, text: str) -> None:
        self._text = self._text or self.open("text", "text")
        self._text.pending.append(text)

    def _keep_detail(self, kept: list[Json], detail: Json) -> None:
        """A detail streams in pieces with its signature last, and must go back whole."""
        last = kept[-1] if kept else {}
        same = kept and all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if not same or "data" in detail or (last.get("signature") and detail.get("text")):
            kept.append(self.counted(detail))
            return
        for name, value in detail.items():
            if value and name in ("text", "summary"):
                last[name] = (last.get(name) or "") + self.counted(value)
            elif value and not last.get(name):
                last |= self.counted({name: value})

    def _read_content_parts(self, parts: list[Json]) -> None:
        for part in parts:
            if part.get("type") == "text":
                self._add_text(part["text"])
            elif part.get("type") == "thinking":
                thought = part["thinking"]
                pieces = [thought] if isinstance(thought, str) else [piece.get("text", "") for piece in thought]
                self.open("thinking", "thinking").pending += pieces

    def _read_calls(self, calls: list[Json]) -> None:
        for position, call in enumerate(calls):
            function = call.get("function") or {}
            call_id = call.get("id")
            name = function.get("name")
            text = function.get("arguments")
            if text is not None and not isinstance(text, str):
                exact = self.exact_event()["choices"][0]["delta"]["tool_calls"][position]
                text = as_text(exact["function"]["arguments"])
            index = call.get("index")
            part = self._calls.get(index)
            if part is None or (name and _starts_another(part, call_id, name, text)):
                part = self._calls[index] = self._calls[None] = self.open(len(self.parts), "arguments")
            self.name_call(part, call_id, name)
            part.replay = part.replay or {}
            if part.call_id:
                part.replay["issued_id"] = part.call_id
            if text:
                part.pending.append(text)
            if extra := call.get("extra_content"):
                part.replay |= self.counted({"extra_content": extra})

    def _read_usage(self, usage: Json) -> None:
        self._done_is_end = True
        prompt = usage.get("prompt_tokens") or 0
        output = usage.get("completion_tokens") or 0
        details = usage.get("prompt_tokens_details") or {}
        reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
        cached = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens")
        # Gemini and xAI count reasoning only in the total, and Gemini may not name it at all.
        if prompt and (uncounted := (usage.get("total_tokens") or 0) - prompt - output) > 0:
            output += uncounted
            reasoning = reasoning or uncounted
        self.report_usage(prompt, output, cached, details.get("cache_write_tokens"), reasoning)
        self.report_charge(usage)


def _starts_another(part: Part, call_id: Any, name: str, text: str | None) -> bool:
    """Some servers give every call the same index or none, and some of those give no ids either."""
    if not part.name:
        return False
    if name != part.name:
        return True
    if call_id and part.call_id == str(call_id):
        return False
    if part.empty:
        return bool(call_id) and text in (None, "", "{}")
    return bool(call_id or text) and is_object(part.text)


class ChatCompletions(Adapter):
    """Writes requests for the Chat Completions API."""

    path = "/chat/completions"
    history_field = b"messages"
    parser = ChatParser

    def new_parser(self, listener: Listener) -> StreamParser:
        return ChatParser(listener, done_is_end=self.quirks.bare_done_is_end)

    def fields(self, request: ModelRequest) -> Json:
        quirks = self.quirks
        effort = request.reasoning_effort
        fields = {
            "stream_options": {"include_usage": True} if quirks.stream_options else None,
            "temperature": self.temperature(request),
            quirks.max_tokens_field: self.max_tokens(request),
            quirks.effort_field: {"effort": effort} if effort and quirks.effort_field == "reasoning" else effort,
            **self.tool_fields(request, "none", quirks.tool_choice_none),
        }
        if schema := self.enforced_schema(request):
            answer = {"name": "answer", "schema": schema.json, "strict": schema.is_strict}
            fields["response_format"] = {"type": "json_schema", "json_schema": answer}
        return fields

    def history(self, request: ModelRequest) -> list[bytes]:
        history = super().history(request)
        system = [text for text in request.system if text]
        content: str | list[Json] = "\n\n".join(system)
        if self.profile.cache_breakpoints and self.quirks.cache_control:
            content = with_prefix_marked(map(_text, system), {"cache_control": self.cache_mark})
            for index in {end_out_of_reach(request.turns), len(history) - 1}:
                if index is not None:
                    history[index] = self._marked(request.turns[index])
        elif self.profile.cache_breakpoints and self.quirks.prompt_cache_breakpoint and request.marks_prefix:
            content = with_prefix_marked(map(_text, system), OPENAI_MARK)
        if system:
            history.insert(0, orjson.dumps({"role": "system", "content": content}))
        return history

    def _marked(self, turn: Turn) -> bytes:
        messages = self.user(turn)
        if isinstance(messages[-1]["content"], str):
            messages[-1]["content"] = [_text(messages[-1]["content"])]
        messages[-1]["content"][-1]["cache_control"] = self.cache_mark
        return items(messages)

    @staticmethod
    def tool(spec: ToolSpec) -> Json:
        function = {"name": spec.name, "description": spec.description, "parameters": orjson.Fragment(spec.schema_json)}
        return {"type": "function", "function": function}

    def user(self, turn: Turn) -> list[Json]:
        messages: list[Json] = []
        parts: list[Json] = []
        for block in turn.blocks:
            if block.HasField("tool_result"):
                result = block.tool_result
                text = result_text(result)
                if files := list(filter(is_file, result.content)):
                    what = "Images" if all(file.HasField("image") for file in files) else "Files"
                    parts += [_text(f"{what} from {result.tool_name}:"), *map(self._file, files)]
                    text = f"The {what.lower()} follow." if text == NOTHING else text
                messages.append({"role": "tool", "tool_call_id": self._call_id(result.call_id), "content": text})
            elif is_file(block):
                parts.append(self._file(block))
            elif block.text:
                parts.append(_text(block.text))
        if messages and not parts:
            return messages
        if messages and self.quirks.assistant_after_results:
            messages.append({"role": "assistant", "content": "I have the results."})
        plain = all("text" in part for part in parts)
        content = ("\n\n".join(part["text"] for part in parts) or NOTHING) if plain else parts
        return [*messages, {"role": "user", "content": content}]

    def assistant(self, turn: Turn) -> list[Json]:
        message: Json = {"role": "assistant", "content": "".join(block.text for block in turn.blocks)}
        calls: list[Json] = []
        for block in turn.blocks:
            replay = self.replay(turn, block)
            if "reasoning_details" in replay:
                message.setdefault("reasoning_details", []).extend(replay["reasoning_details"])
            if block.HasField("tool_call"):
                function = {"name": block.tool_call.tool_name, "arguments": arguments(block.tool_call)}
                call: Json = {"id": self._call_id(block.tool_call.call_id), "type": "function", "function": function}
                if "extra_content" in replay:
                    call["extra_content"] = replay["extra_content"]
                elif self.quirks.thought_signatures and not calls:
                    call["extra_content"] = _FOREIGN_SIGNATURE
                calls.append(call)
        if calls:
            message["tool_calls"] = calls
            self._add_reasoning(turn, message)
        if self.quirks.reasoning_content:
            mine = turn.issuer == self.name
            message["reasoning_content"] = "".join(block.thinking for block in turn.blocks) if mine else ""
        return [message] if calls or message["content"].strip() else []

    def _add_reasoning(self, turn: Turn, message: Json) -> None:
        """Open models lose their way between calls unless their reasoning comes back where they wrote it."""
        for block in turn.blocks:
            field = block.thinking and self.replay(turn, block).get("field")
            if field == "content":
                message["content"] = f"{OPEN_TAG}{block.thinking}{CLOSE_TAG}{message['content']}"
            elif field in ("reasoning", "reasoning_content"):
                message[field] = block.thinking

    def _file(self, block: pb.Block) -> Json:
        if block.HasField("image"):
            return {"type": "image_url", "image_url": {"url": data_url(block.image)}}
        pdf = pdf_fields(block.document)
        if self.quirks.pdf_as_image_url:
            return {"type": "image_url", "image_url": {"url": pdf["file_data"]}}
        return {"type": "file", "file": pdf}

    def _call_id(self, call_id: str) -> str:
        return sha256(call_id.encode()).hexdigest()[:9] if self.quirks.short_call_ids else call_id


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
