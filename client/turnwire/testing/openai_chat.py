"""The scripted model's imitation of OpenAI's Chat Completions API."""

from turnwire.testing import schemas
from turnwire.testing.conversation import Conversation, Json, Message
from turnwire.testing.pdfs import is_pdf_as_image
from turnwire.testing.script import Failure
from turnwire.testing.streaming import Answering, Frames, Mark, argument_chunks, chunks, encode, openai_error

END = b"data: [DONE]\n\n"
error = openai_error


def read(body: Json, into: Conversation) -> None:
    into.require(body["messages"], "Invalid 'messages': empty array.")
    into.require(body.get("tools") != [], "Invalid 'tools': empty array.")
    into.require(body.get("tools") or "tool_choice" not in body, "'tool_choice' is only allowed with 'tools'.")
    into.require(
        not {"max_tokens", "max_completion_tokens"} <= body.keys(),
        "Setting 'max_tokens' and 'max_completion_tokens' at the same time is not supported.",
    )
    into.check_range(body, "temperature", 0, 2)
    into.tools_forbidden = body.get("tool_choice") == "none"
    for tool in body.get("tools", ()):
        function = tool["function"]
        into.add_tool(function["name"], function.get("description", ""), function.get("parameters", {"type": "object"}))
    into.check_openai_breakpoints(body["model"], body["messages"])
    if (answer := body.get("response_format", {}).get("json_schema", {})).get("strict"):
        into.problems += schemas.problems_with_enforced(answer["schema"], for_anthropic=False)
    for message in body["messages"]:
        match message["role"]:
            case "system" | "developer":
                into.system.append(into.read_content(message["content"], "text")[0])
            case "user":
                text, images = into.read_content(message["content"], "text", "image_url")
                _check_pdfs(message["content"], body["model"], into)
                into.require(text or images, "A user message must have content.")
                into.messages.append(Message("user", text, images=images))
            case "assistant":
                into.messages.append(_read_assistant(message, into))
            case "tool":
                text, _ = into.read_content(message["content"], "text")
                into.messages.append(Message("tool", text, call_id=message["tool_call_id"]))
            case role:
                into.problems.append(f"Invalid value: '{role}' is not a role.")


def _check_pdfs(content: str | list[Json], model: str, into: Conversation) -> None:
    """A name such as "google/gemini-3.5-flash" may be Vertex's or a gateway's, and they differ."""
    for part in content if isinstance(content, list) else ():
        into.require(part["type"] != "file" or not model.startswith("gemini"), "Invalid content part type: file")
        into.require("gemini" in model or not is_pdf_as_image(part), "Invalid MIME type. Only images are supported.")


def _read_assistant(message: Json, into: Conversation) -> Message:
    text, _ = into.read_content(message.get("content") or "", "text")
    into.require(message.get("tool_calls") != [], "Invalid 'tool_calls': empty array.")
    calls = []
    for call in message.get("tool_calls") or ():
        into.require(0 < len(call["id"]) <= 40, f"Invalid tool call id '{call['id']}': expected 1 to 40 characters.")
        into.require(call["type"] == "function", "The type of a tool call must be 'function'.")
        calls.append(into.read_call(call["id"], call["function"]["name"], call["function"]["arguments"]))
    into.require(text or calls, "An assistant message must have either content or tool_calls.")
    return Message(
        "assistant", text, calls, thinking=message.get("reasoning_content") or message.get("reasoning") or ""
    )


def stream(answering: Answering) -> Frames:
    reply = answering.reply
    usage = answering.usage
    head = {
        "id": f"chatcmpl-{answering.serial}",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": answering.body["model"],
    }

    def chunk(delta: Json, finish: str | None = None) -> Json:
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk({"role": "assistant", "content": "", "refusal": None})
    for piece in chunks(reply.thinking):
        yield chunk({"reasoning_content": piece})
    for piece in chunks(reply.text):
        yield chunk({"refusal" if reply.stop == "refusal" else "content": piece})
    yield Mark.AFTER_TEXT
    for index, call in enumerate(reply.calls):
        opening = {"index": index, "id": call.id or f"call_{answering.serial}_{index}", "type": "function"}
        yield chunk({"tool_calls": [{**opening, "function": {"name": call.name, "arguments": ""}}]})
        for part in argument_chunks(call):
            if isinstance(part, Mark):
                yield part
            else:
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": part}}]})
    if reply.stop == "refusal":
        yield chunk({}, "stop" if reply.text else "content_filter")
    else:
        yield chunk({}, reply.stop or ("tool_calls" if reply.calls else "stop"))
    if usage and (answering.body.get("stream_options") or {}).get("include_usage"):
        counts = {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": usage.cache_read_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        yield {**head, "choices": [], "usage": counts}


def error_events(failure: Failure) -> list[Json]:
    return [error(failure)[1]]


def frame(event: Json, position: int) -> bytes:
    return b"data: %b\n\n" % encode(event)
