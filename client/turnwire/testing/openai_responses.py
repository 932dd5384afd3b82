"""The scripted model's imitation of OpenAI's Responses API, used statelessly."""

import re
from collections.abc import Generator

from turnwire.testing import schemas
from turnwire.testing.conversation import Conversation, Json, Message
from turnwire.testing.script import Call, Failure
from turnwire.testing.searches import responses_annotation
from turnwire.testing.streaming import Answering, Frames, Mark, argument_chunks, chunks, encode, openai_error, sign

END = b""
error = openai_error

# The id of an item that followed reasoning ends with that reasoning's id, so no state is needed to pair them.
_PAIRED_ID = re.compile(r"(?:fc|msg|ws)_\d+_\d+_(rs_\d+)")
_HIDES_REASONING = re.compile(r"o\d|gpt-[5-9]")
"""Unless a summary is asked for."""
_Item = Generator[Json | Mark, None, Json]


def read(body: Json, into: Conversation) -> None:
    into.require(body["input"], "Invalid 'input': it is empty.")
    into.check_range(body, "max_output_tokens", 16)
    into.check_range(body, "temperature", 0, 2)
    into.tools_forbidden = body.get("tool_choice") == "none"
    if body.get("instructions"):
        into.system.append(body["instructions"])
    for tool in body.get("tools", ()):
        if tool["type"] == "web_search":
            into.provider_tools.append("web_search")
            continue
        into.require(tool["type"] == "function", "The type of a tool must be 'function'.")
        into.add_tool(tool["name"], tool.get("description") or "", tool["parameters"])
    given = body["input"]
    items: list[Json] = [{"role": "user", "content": given}] if isinstance(given, str) else given
    into.check_openai_breakpoints(body["model"], items)
    if (answer := body.get("text", {}).get("format", {})).get("strict"):
        into.problems += schemas.problems_with_enforced(answer["schema"], for_anthropic=False)
    reasoning_id = None
    for item, following in zip(items, [*items[1:], {}], strict=False):
        if (paired := _PAIRED_ID.fullmatch(item.get("id") or "")) and paired[1] != reasoning_id:
            into.problems.append(f"Item '{item['id']}' was provided without its required 'reasoning' item.")
        match item.get("type", "message"):
            case "message":
                _read_message(item, into)
            case "reasoning":
                reasoning_id = item.get("id")
                _read_reasoning(item, following, body["model"], into)
            case "function_call":
                _read_call(item, into)
            case "web_search_call":
                _assistant(into)
                into.searches.append(item["action"]["query"])
            case "function_call_output":
                text, images = into.read_content(item["output"], "input_text", "input_image")
                into.messages.append(Message("tool", text, call_id=item["call_id"], images=images))
            case kind:
                into.problems.append(f"Invalid value: '{kind}' is not a type of input item.")


def _assistant(into: Conversation) -> Message:
    """One turn of the model is several items in a row."""
    if not into.messages or into.messages[-1].role != "assistant":
        into.messages.append(Message("assistant"))
    return into.messages[-1]


def _read_message(item: Json, into: Conversation) -> None:
    match item["role"]:
        case "system" | "developer":
            into.system.append(into.read_content(item["content"], "input_text")[0])
        case "user":
            text, images = into.read_content(item["content"], "input_text", "input_image")
            into.require(text or images, "A user message must have content.")
            into.messages.append(Message("user", text, images=images))
        case "assistant":
            text, _ = into.read_content(item["content"], "output_text")
            turn = _assistant(into)
            into.require(text, "An assistant message must have content.")
            into.require(not turn.calls, "An assistant message cannot stand between a function call and its output.")
            turn.text = f"{turn.text}\n{text}" if turn.text else text
        case role:
            into.problems.append(f"Invalid value: '{role}' is not a role.")


def _read_reasoning(item: Json, following: Json, model: str, into: Conversation) -> None:
    item_id = item.get("id", "")
    into.require(
        item.get("encrypted_content"),
        f"Item with id '{item_id}' not found. Items are not persisted when `store` is set to false.",
    )
    into.require(
        item.get("encrypted_content") == sign(model, item_id),
        f"The encrypted content for item {item_id} could not be verified.",
    )
    into.require(
        following.get("type") in ("function_call", "web_search_call") or following.get("role") == "assistant",
        f"Item '{item_id}' of type 'reasoning' was provided without its required following item.",
    )
    _assistant(into).thinking += "".join(part["text"] for part in item["summary"])


def _read_call(item: Json, into: Conversation) -> None:
    item_id = item.get("id", "fc")
    call_id = item["call_id"]
    into.require(
        item_id.startswith("fc") and len(item_id) <= 64,
        f"Invalid id '{item_id}': expected at most 64 characters that begin with 'fc'.",
    )
    into.require(0 < len(call_id) <= 64, f"Invalid call_id '{call_id}': expected 1 to 64 characters.")
    _assistant(into).calls.append(into.read_call(call_id, item["name"], item["arguments"]))


def stream(answering: Answering) -> Frames:
    reply = answering.reply
    usage = answering.usage
    serial = answering.serial
    response = {"id": f"resp_{serial}", "object": "response", "created_at": 1, "model": answering.body["model"]}
    for kind in ("response.created", "response.in_progress"):
        yield {"type": kind, "response": {**response, "status": "in_progress", "output": [], "usage": None}}
    output: list[Json] = []
    pairing = f"_rs_{serial}" if reply.thinking else ""
    if reply.thinking:
        output.append((yield from _reasoning(answering)))
    for index, search in enumerate(reply.searches):
        item = {"id": f"ws_{serial}_{index}{pairing}", "type": "web_search_call", "status": "in_progress"}
        yield _item_event("added", len(output), item)
        output.append(item | {"status": "completed", "action": {"type": "search", "query": search.query}})
        yield _item_event("done", len(output) - 1, output[-1])
    if reply.text:
        output.append((yield from _message(answering, len(output), f"msg_{serial}_0{pairing}")))
    else:
        yield Mark.AFTER_TEXT
    for index, call in enumerate(reply.calls):
        cut = reply.stop == "length" and index == len(reply.calls) - 1
        ids = {"id": f"fc_{serial}_{index}{pairing}", "call_id": call.id or f"call_{serial}_{index}"}
        output.append((yield from _call(call, len(output), ids, "incomplete" if cut else "completed")))
    filtered = reply.stop == "refusal" and not reply.text
    reason = "max_output_tokens" if reply.stop == "length" else "content_filter" if filtered else None
    status = "incomplete" if reason else "completed"
    counts = usage and {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
    ending = {"status": status, "incomplete_details": reason and {"reason": reason}, "output": output, "usage": counts}
    yield {"type": f"response.{status}", "response": {**response, **ending}}


def _item_event(stage: str, index: int, item: Json) -> Json:
    return {"type": f"response.output_item.{stage}", "output_index": index, "item": item}


def _reasoning(answering: Answering) -> _Item:
    text = answering.reply.thinking
    item_id = f"rs_{answering.serial}"
    item: Json = {"id": item_id, "type": "reasoning", "summary": []}
    where = {"item_id": item_id, "output_index": 0, "summary_index": 0}
    part = {"type": "summary_text", "text": text}
    yield _item_event("added", 0, item)
    if answering.body.get("reasoning", {}).get("summary") or not _HIDES_REASONING.match(answering.body["model"]):
        yield {"type": "response.reasoning_summary_part.added", **where, "part": {**part, "text": ""}}
        for piece in chunks(text):
            yield {"type": "response.reasoning_summary_text.delta", **where, "delta": piece}
        yield {"type": "response.reasoning_summary_text.done", **where, "text": text}
        yield {"type": "response.reasoning_summary_part.done", **where, "part": part}
        item = {**item, "summary": [part]}
    if "reasoning.encrypted_content" in (answering.body.get("include") or ()):
        item["encrypted_content"] = sign(answering.body["model"], item_id)
    yield _item_event("done", 0, item)
    return item


def _message(answering: Answering, index: int, item_id: str) -> _Item:
    text = answering.reply.text
    kind, key = ("refusal", "refusal") if answering.reply.stop == "refusal" else ("output_text", "text")
    item: Json = {"id": item_id, "type": "message", "role": "assistant", "status": "in_progress", "content": []}
    where = {"item_id": item_id, "output_index": index, "content_index": 0}
    annotations = [responses_annotation(search, text) for search in answering.reply.searches]
    part: Json = {"type": kind, key: text} | ({"annotations": annotations} if key == "text" else {})
    yield _item_event("added", index, item)
    yield {"type": "response.content_part.added", **where, "part": {**part, key: ""}}
    for piece in chunks(text):
        yield {"type": f"response.{kind}.delta", **where, "delta": piece}
    yield Mark.AFTER_TEXT
    yield {"type": f"response.{kind}.done", **where, key: text}
    yield {"type": "response.content_part.done", **where, "part": part}
    item = {**item, "status": "completed", "content": [part]}
    yield _item_event("done", index, item)
    return item


def _call(call: Call, index: int, ids: Json, status: str) -> _Item:
    item = {**ids, "type": "function_call", "name": call.name, "arguments": "", "status": "in_progress"}
    where = {"item_id": ids["id"], "output_index": index}
    yield _item_event("added", index, item)
    for part in argument_chunks(call):
        if isinstance(part, Mark):
            yield part
        else:
            yield {"type": "response.function_call_arguments.delta", **where, "delta": part}
    yield {"type": "response.function_call_arguments.done", **where, "arguments": call.arguments_json}
    item = {**item, "arguments": call.arguments_json, "status": status}
    yield _item_event("done", index, item)
    return item


def error_events(failure: Failure) -> list[Json]:
    body = error(failure)[1]
    response = {"object": "response", "status": "failed", "output": [], "usage": None, **body}
    return [{"type": "error", **body}, {"type": "response.failed", "response": response}]


def frame(event: Json, position: int) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode({**event, "sequence_number": position}))
