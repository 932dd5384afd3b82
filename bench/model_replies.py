"""The events of one reply in the benchmarks' conversation, in each of the three APIs."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

WORD = " word"
Json = dict[str, Any]


class Reply(NamedTuple):
    """Server-sent events: those before the text, the one that is repeated for each delta, and those after."""

    opening: list[str]
    delta: str
    ending: list[str]


def _argument_pieces(step: int, tool: str) -> tuple[str, ...]:
    if tool == "find_tools":
        return '{"', "query", '":"', f"look up a record in register {step}", '"}'
    pieces = '{"', "key", '":"', f"k{step}", '"}'
    return ('{"name":"lookup","arguments":', *pieces, "}") if tool == "call_tool" else pieces


def _named(kind: str, **members: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **members})}\n\n"


def chat_completions(step: int, deltas: int, tool: str) -> Reply:
    def event(**members: Any) -> str:
        envelope = {"id": f"c{step}", "object": "chat.completion.chunk", "created": 1, "model": "bench"}
        return f"data: {json.dumps(envelope | members)}\n\n"

    def chunk(delta: Json, finish: str | None = None) -> str:
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    ending = []
    if tool:
        call = {"index": 0, "id": f"call_{step}", "type": "function", "function": {"name": tool, "arguments": ""}}
        pieces = [{"index": 0, "function": {"arguments": piece}} for piece in _argument_pieces(step, tool)]
        ending += [chunk({"tool_calls": [each]}) for each in (call, *pieces)]
    ending += [
        chunk({}, "tool_calls" if tool else "stop"),
        event(choices=[], usage={"prompt_tokens": 100, "completion_tokens": deltas, "total_tokens": 100 + deltas}),
        "data: [DONE]\n\n",
    ]
    return Reply([chunk({"role": "assistant", "content": ""})], chunk({"content": WORD}), ending)


def responses(step: int, deltas: int, tool: str) -> Reply:
    def event(kind: str, **members: Any) -> str:
        return _named(f"response.{kind}", sequence_number=0, **members)

    response = {"id": f"resp_{step}", "object": "response", "created_at": 1, "model": "bench", "tools": []}
    message = {"type": "message", "id": f"msg_{step}", "role": "assistant"}
    place = {"item_id": message["id"], "output_index": 0, "content_index": 0}
    part = {"type": "output_text", "text": WORD * deltas, "annotations": []}
    output: list[Json] = [message | {"status": "completed", "content": [part]}]
    opening = [
        event("created", response=response | {"status": "in_progress", "output": []}),
        event("output_item.added", output_index=0, item=message | {"status": "in_progress", "content": []}),
        event("content_part.added", **place, part=part | {"text": ""}),
    ]
    ending = [
        event("output_text.done", **place, text=part["text"]),
        event("content_part.done", **place, part=part),
        event("output_item.done", output_index=0, item=output[0]),
    ]
    if tool:
        call = {"type": "function_call", "id": f"fc_{step}", "call_id": f"call_{step}", "name": tool}
        pieces = _argument_pieces(step, tool)
        output.append(call | {"status": "completed", "arguments": "".join(pieces)})
        ending += [
            event("output_item.added", output_index=1, item=call | {"status": "in_progress", "arguments": ""}),
            *(event("function_call_arguments.delta", item_id=call["id"], output_index=1, delta=it) for it in pieces),
            event("output_item.done", output_index=1, item=output[1]),
        ]
    usage = {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": deltas,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": 100 + deltas,
    }
    ending.append(event("completed", response=response | {"status": "completed", "output": output, "usage": usage}))
    return Reply(opening, event("output_text.delta", **place, delta=WORD), ending)


def messages(step: int, deltas: int, tool: str) -> Reply:
    usage = {"input_tokens": 100, "output_tokens": 1}
    message = {"id": f"msg_{step}", "type": "message", "role": "assistant", "model": "bench", "content": []}
    opening = [
        _named("message_start", message=message | {"usage": usage}),
        _named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
    ]
    ending = [_named("content_block_stop", index=0)]
    if tool:
        call = {"type": "tool_use", "id": f"toolu_{step}", "name": tool, "input": {}}
        pieces = [{"type": "input_json_delta", "partial_json": piece} for piece in _argument_pieces(step, tool)]
        ending += [
            _named("content_block_start", index=1, content_block=call),
            *(_named("content_block_delta", index=1, delta=piece) for piece in pieces),
            _named("content_block_stop", index=1),
        ]
    stop = {"stop_reason": "tool_use" if tool else "end_turn"}
    ending += [_named("message_delta", delta=stop, usage={"output_tokens": deltas}), _named("message_stop")]
    return Reply(opening, _named("content_block_delta", index=0, delta={"type": "text_delta", "text": WORD}), ending)


BY_PATH: dict[bytes, Callable[[int, int, str], Reply]] = {
    b"completions": chat_completions,
    b"responses": responses,
    b"messages": messages,
}
"""By the last segment of the request's path."""
