"""The scripted model's imitation of Anthropic's Messages API."""

import json
import re
from collections.abc import Generator, Iterator
from itertools import count

from turnwire.testing import schemas, searches
from turnwire.testing.conversation import Conversation, Json, Message
from turnwire.testing.script import Failure, Search
from turnwire.testing.streaming import (
    OVERFLOW,
    QUOTA,
    Answering,
    Frames,
    Mark,
    argument_chunks,
    chunks,
    encode,
    message_of,
    sign,
)

END = b""

_CALL_ID = re.compile(r"[a-zA-Z0-9_-]+")
_MAX_BREAKPOINTS = 4
_STOPS = {"length": "max_tokens", "refusal": "refusal", "pause": "pause_turn"}
_BINDS_THINKING = re.compile(r"claude-([a-z]+-5-[5-9]|fable-5-[12]|mythos-5-2)\b")
_HIDES_THINKING = re.compile(r"claude-([a-z]+-(4-[78]|[5-9])\b|fable|mythos)")
"""Unless a summary is asked for."""
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    529: "overloaded_error",
}
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def read(body: Json, into: Conversation) -> None:
    into.require(body["messages"], "messages: at least one message is required")
    _check_sampling(body, into)
    into.tools_forbidden = body.get("tool_choice", {}).get("type") == "none"
    system = _blocks(body.get("system") or [])
    into.system += [_read_text([block], into)[0] for block in system]
    for tool in body.get("tools", ()):
        if tool.get("type", "").startswith("web_search_"):
            into.provider_tools.append(tool["name"])
        else:
            into.add_tool(tool["name"], tool.get("description", ""), tool["input_schema"])
    into.require(not into.tools.keys() & into.provider_tools, "tools: Tool names must be unique.")
    searches.check_messages(body, into)
    if answer := body.get("output_config", {}).get("format"):
        into.problems += schemas.problems_with_enforced(answer["schema"], for_anthropic=True)
    markable = [*body.get("tools", ()), *system]
    for message in body["messages"]:
        blocks = _blocks(message["content"])
        markable += blocks
        into.require(blocks, "messages: all messages must have non-empty content")
        match message["role"]:
            case "user":
                _read_user(blocks, into)
            case "assistant":
                _read_assistant(blocks, body["model"], into)
            case role:
                into.problems.append(f'messages: Unexpected role "{role}".')
    _check_breakpoints([*markable, body], into)


def _check_breakpoints(markable: list[Json], into: Conversation) -> None:
    """The blocks are in the order of the prompt. The request's own mark stands for one on its last block."""
    marked = [block for block in markable if block.get("cache_control")]
    into.require(
        len(marked) <= _MAX_BREAKPOINTS,
        f"A maximum of {_MAX_BREAKPOINTS} blocks with cache_control may be provided. Found {len(marked)}.",
    )
    lifetimes = [block["cache_control"].get("ttl", "5m") for block in marked]
    into.require(
        lifetimes == sorted(lifetimes),
        "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block",
    )
    for block in marked:
        into.require(block.get("type") != "thinking", "cache_control cannot be set on a thinking block")
        into.require(block["cache_control"].get("ttl", "5m") in ("5m", "1h"), "cache_control.ttl: must be 5m or 1h")


def check_images(into: Conversation) -> None:
    into.require(len(into.images) <= 100, f"Too much media: {len(into.images)} images > 100")
    side = 2000 if len(into.images) > 20 else 8000
    for image in into.images:
        problem = f"At least one of the image dimensions exceed max allowed size: {side} pixels"
        into.require(max(image.width, image.height) <= side, problem)
        into.require(image.size_bytes * 4 // 3 <= 5 << 20, "image exceeds 5 MB maximum")


def check_binding(body: Json, betas: str, into: Conversation) -> None:
    """Current models take their thinking back only after the very conversation that it followed."""
    thinking = body.get("thinking", {})
    if binding := thinking.get("block_binding"):
        allowed = _BINDING_BETA in betas and thinking["type"] == "adaptive"
        into.require(allowed, "thinking.block_binding: Extra inputs are not permitted")
        if binding.get("prefix_mismatch_behavior") == "drop_block":
            return
    for position, message in enumerate(body["messages"]):
        for block in _blocks(message["content"]):
            if block["type"] == "thinking":
                is_bound_here = block["signature"].partition(".")[2] == _binding(body, position)
                into.require(is_bound_here, "Invalid `thinking` block. The block is bound to a different conversation.")


def _binding(body: Json, position: int) -> str:
    """A mark of all that comes before a message, apart from thinking. Empty for a model that binds nothing."""
    if not _BINDS_THINKING.search(body["model"]):
        return ""
    earlier = [block for message in body["messages"][:position] for block in _blocks(message["content"])]
    prefix = [*_blocks(body.get("system") or []), *body.get("tools", ()), *earlier]
    marked = [block | {"cache_control": None} for block in prefix if block.get("type") != "thinking"]
    return sign(body["model"], json.dumps(marked, sort_keys=True))


def _check_sampling(body: Json, into: Conversation) -> None:
    into.require(body.get("max_tokens") is not None, "max_tokens: Field required")
    into.check_range(body, "max_tokens", 1)
    into.check_range(body, "temperature", 0, 1)
    thinking = body.get("thinking", {"type": "disabled"})
    if thinking["type"] != "disabled":
        into.require(body.get("temperature", 1) == 1, "`temperature` may only be set to 1 when thinking is enabled.")
    if thinking["type"] == "enabled":
        into.require(
            1024 <= thinking["budget_tokens"] < body["max_tokens"],
            "`thinking.budget_tokens` must be at least 1024 and less than `max_tokens`.",
        )
        into.require(
            body.get("tool_choice", {}).get("type") not in ("any", "tool"),
            "Thinking may not be enabled when tool_choice forces tool use.",
        )


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _read_text(blocks: list[Json], into: Conversation, image_type: str = "") -> tuple[str, int]:
    for block in blocks:
        into.require(not block.get("text", "").isspace(), "text content blocks must contain non-whitespace text")
    return into.read_content(blocks, "text", image_type)


def _read_user(blocks: list[Json], into: Conversation) -> None:
    results = [block for block in blocks if block["type"] == "tool_result"]
    if results:
        into.require(blocks[: len(results)] == results, "`tool_result` blocks must come first in their message.")
        into.require(
            into.messages and into.messages[-1].role == "assistant",
            "Each `tool_result` block must have a corresponding `tool_use` block in the previous message.",
        )
    for result in results:
        text, images = _read_text(_blocks(result.get("content") or []), into, "image")
        into.require(text or images or not result.get("is_error"), "content cannot be empty if `is_error` is true")
        into.messages.append(Message("tool", text, call_id=result["tool_use_id"], images=images))
    if rest := blocks[len(results) :]:
        text, images = _read_text(rest, into, "image")
        into.messages.append(Message("user", text, images=images))


def _read_assistant(blocks: list[Json], model: str, into: Conversation) -> None:
    message = Message("assistant")
    rest = []
    for block in blocks:
        match block["type"]:
            case "thinking":
                signed = block.get("signature", "").partition(".")[0] == sign(model, block["thinking"])
                into.require(signed, "Invalid `signature` in `thinking` block")
                into.require(not message.calls, "A `thinking` block must come before its `tool_use` blocks.")
                message.thinking += block["thinking"]
            case "tool_use":
                into.require(_CALL_ID.fullmatch(block["id"]), f"tool_use.id: should match '^{_CALL_ID.pattern}$'")
                message.calls.append(into.read_call(block["id"], block["name"], _to_json(block["input"])))
            case kind if kind not in searches.MESSAGES_BLOCKS:
                rest.append(block)
    into.require(
        not blocks or blocks[-1]["type"] != "thinking", "The final block in an assistant message cannot be `thinking`."
    )
    message.text, _ = _read_text(rest, into)
    into.messages.append(message)


def stream(answering: Answering) -> Frames:
    reply = answering.reply
    usage = answering.usage
    model = answering.body["model"]
    counts = usage and {
        "input_tokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
    }
    message = {"id": f"msg_{answering.serial}", "type": "message", "role": "assistant", "model": model, "content": []}
    opening = {"usage": {**counts, "output_tokens": min(1, counts["output_tokens"])}} if counts else {}
    yield {"type": "message_start", "message": {**message, "stop_reason": None, "stop_sequence": None, **opening}}
    yield {"type": "ping"}
    indexes = count()
    for waiting in searches.unanswered(answering.body["messages"]):
        yield from _whole(next(indexes), searches.messages_result(Search(""), waiting["id"], model))
    if reply.thinking:
        yield _start(index := next(indexes), type="thinking", thinking="", signature="")
        is_shown = answering.body.get("thinking", {}).get("display") == "summarized" or not _HIDES_THINKING.search(
            model
        )
        thinking = reply.thinking if is_shown else ""
        for piece in chunks(thinking):
            yield _delta(index, type="thinking_delta", thinking=piece)
        binding = _binding(answering.body, len(answering.body["messages"]))
        signature = ".".join(filter(None, (sign(model, thinking), binding)))
        yield _delta(index, type="signature_delta", signature=signature)
        yield {"type": "content_block_stop", "index": index}
    answered = yield from _searches(answering, indexes)
    if reply.text:
        yield _start(index := next(indexes), type="text", text="")
        for search in answered:
            yield _delta(index, type="citations_delta", citation=searches.messages_citation(search, model))
        for piece in chunks(reply.text):
            yield _delta(index, type="text_delta", text=piece)
    yield Mark.AFTER_TEXT
    if reply.text:
        yield {"type": "content_block_stop", "index": index}
    for position, call in enumerate(reply.calls):
        call_id = call.id or f"toolu_{answering.serial}_{position}"
        yield _start(index := next(indexes), type="tool_use", id=call_id, name=call.name, input={})
        for part in argument_chunks(call):
            yield part if isinstance(part, Mark) else _delta(index, type="input_json_delta", partial_json=part)
        if reply.stop != "length" or position < len(reply.calls) - 1:
            yield {"type": "content_block_stop", "index": index}
    stop = _STOPS[reply.stop] if reply.stop else "tool_use" if reply.calls else "end_turn"
    closing: Json = {"usage": counts} if counts else {}
    if usage and usage.reasoning_tokens:
        closing["usage"]["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
    if usage and reply.searches:
        closing["usage"]["server_tool_use"] = {"web_search_requests": len(reply.searches), "web_fetch_requests": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": stop, "stop_sequence": None}, **closing}
    yield {"type": "message_stop"}


def _searches(answering: Answering, indexes: Iterator[int]) -> Generator[Json, None, list[Search]]:
    """Streams the reply's searches, and returns those that got a result."""
    reply = answering.reply
    answered = list(reply.searches[:-1] if reply.stop == "pause" else reply.searches)
    for position, search in enumerate(reply.searches):
        search_id = f"srvtoolu_{answering.serial}_{position}"
        yield _start(index := next(indexes), type="server_tool_use", id=search_id, name="web_search", input={})
        for piece in chunks(_to_json({"query": search.query})):
            yield _delta(index, type="input_json_delta", partial_json=piece)
        yield {"type": "content_block_stop", "index": index}
        if position < len(answered):
            yield from _whole(next(indexes), searches.messages_result(search, search_id, answering.body["model"]))
    return answered


def _whole(index: int, block: Json) -> list[Json]:
    return [_start(index, **block), {"type": "content_block_stop", "index": index}]


def _start(index: int, **block: object) -> Json:
    return {"type": "content_block_start", "index": index, "content_block": block}


def _delta(index: int, **delta: object) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def error(failure: Failure) -> tuple[int, Json]:
    status = failure.status
    message = message_of(failure)
    if failure.code == QUOTA:
        status = 400
        message = "Your credit balance is too low to access the Anthropic API."
    elif failure.code == OVERFLOW:
        message = f"prompt is too long: {failure.message or 'over the maximum'}"
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}


def error_events(failure: Failure) -> list[Json]:
    return [error(failure)[1]]


def frame(event: Json, position: int) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))
