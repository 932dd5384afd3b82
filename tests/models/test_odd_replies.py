"""Replies and errors that real providers and gateways send, though their APIs do not say so."""

import asyncio
import json

import pytest
from pydantic import create_model

from tests.models.harness import END, HEAD, Heard, answer, chunk, delta, question, read, refusal, serving, sse
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire.testing import Reply as Scripted
from turnwire_server.models.errors import MalformedCall, classify
from turnwire_server.models.interface import ModelError, ModelRequest, Reply, ToolSpec
from turnwire_server.models.replies import markup

HIGH, LOW = "\ud83d", "\ude00"


def messages(block, *deltas, stop="end_turn"):
    return [
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": each} for each in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    ]


def text_stream(api, pieces):
    if api == "openai-chat":
        return sse(*(delta(content=piece) for piece in pieces), delta("stop"))
    if api == "anthropic":
        return sse(*messages({"type": "text"}, *({"type": "text_delta", "text": piece} for piece in pieces)))
    deltas = [{"type": "response.output_text.delta", "output_index": 0, "delta": piece} for piece in pieces]
    return sse(*deltas, {"type": "response.completed", "response": {}})


@pytest.mark.parametrize("step", [None, 1])
@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_an_emoji_may_span_two_deltas(api, step):
    reply = read(api, text_stream(api, [f"a{HIGH}", f"{LOW}b{LOW}", HIGH]), heard := Heard(), step)
    assert reply.content[0].text == heard.text["text"] == "a😀b\ufffd\ufffd"


def test_an_emoji_may_span_two_pieces_of_arguments():
    pieces = [{"name": "say", "arguments": f'{{"a": "{HIGH}'}, {"arguments": f'{LOW}"}}'}]
    body = sse(*(delta(tool_calls=[{"index": 0, "function": piece}]) for piece in pieces), delta("tool_calls"))
    assert read("openai-chat", body, step=1).content[0].tool_call.arguments_json == '{"a": "😀"}'


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("written", "thinking", "text"),
    [
        ('\n<think>a < b</think>\n\n{"x": 1}', "a < b", '{"x": 1}'),
        ("<think>never closed </th", "never closed </th", ""),
        ("Write <think>so</think>.", "", "Write <think>so</think>."),
        ("<thin", "", "<thin"),
    ],
)
async def test_a_leading_think_section_is_thinking(written, thinking, text, size):
    pieces = [written[start : start + size] for start in range(0, len(written), size)]
    tags = markup.ThinkTagListener(heard := Heard())
    for piece in pieces:
        tags.delta("text", 0, piece)
    tags.flush()
    assert (heard.text["thinking"], heard.text["text"]) == (thinking, text)
    async with serving(answer(written)) as server:
        content = (await server.ask()).content
    assert ("".join(each.thinking for each in content), "".join(each.text for each in content)) == (thinking, text)


async def test_think_tags_stay_out_of_structured_output_and_go_back_between_calls(client, model):
    model.script = [
        Scripted("<think>Add.</think>", [Call("calculator", {"expression": "1+1"})]),
        '<think>So.</think>{"n": 2}',
    ]
    result = await client.ask("go", output=create_model("Sum", n=int), builtin_tools=["calculator"])
    assert result.output.n == 2 and model.requests[1].messages[1].text == "<think>Add.</think>"


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ("<function=stock>\n<parameter=sku>7</parameter>\n</function>", True),
        ('I will look.\n<tool_call>\n{"name": "stock"}\n</tool_call>', True),
        ('[TOOL_CALLS]stock{"sku": 7}', True),
        ("<|tool_calls_section_begin|>functions.stock:0", True),
        ('{"name": "stock", "parameters": {}}', True),
        ('{"name": "Ada", "parameters": {}}', False),
        ("Qwen writes `<function=stock>` for a call.", False),
        ("Like so:\n```\n<function=stock></function>\n```", False),
    ],
)
def test_a_call_in_text_is_told_from_an_answer(text, is_call):
    request = ModelRequest([], question().turns, (ToolSpec("stock", "", "{}"),))
    assert bool(markup.with_call_reminder(Reply([pb.Block(text=text)], pb.MODEL_STOP_END), request).reminder) == is_call


async def test_a_call_in_text_is_never_run_and_the_model_is_reminded(client, model):
    model.script = ["<function=calculator><parameter=expression>1+1</parameter></function>", "Two."]
    result = await client.ask("go", builtin_tools=["calculator"])
    assert (result.text, result.receipt.tools.total) == ("Two.", 0)
    assert model.requests[1].last_text == markup.CALL_REMINDER


WHOLE = {
    "openai-chat": {
        "choices": [{"message": {"content": "Hi", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}] * 2}}],
        "usage": {"prompt_tokens": 5, "completion_tokens": 2},
    },
    "openai-responses": {
        "error": None,
        "output": [
            {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
            *[{"type": "function_call", "name": "f", "arguments": "{}"}] * 2,
        ],
        "usage": {"input_tokens": 5, "output_tokens": 2},
    },
    "anthropic": {
        "content": [{"type": "text", "text": "Hi"}, *[{"type": "tool_use", "name": "f", "input": {}}] * 2],
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 5, "output_tokens": 2},
    },
}


@pytest.mark.parametrize("api", WHOLE)
async def test_one_json_completion_is_the_answer(api):
    async with serving(refusal(200, json.dumps(WHOLE[api], indent=1)), api=api) as server:
        reply = await server.ask(heard := Heard())
    assert [block.text or block.tool_call.arguments_json for block in reply.content] == ["Hi", "{}", "{}"]
    assert (reply.stop, heard.used) == (pb.MODEL_STOP_TOOL_USE, pb.Usage(input_tokens=5, output_tokens=2))


def test_reasoning_that_only_the_total_shows_is_counted():
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 2120}
    read("openai-chat", sse(delta("stop", content="a") | {"usage": usage}), heard := Heard())
    assert heard.used == pb.Usage(input_tokens=100, output_tokens=2020, reasoning_tokens=2000)


@pytest.mark.parametrize(
    "error",
    [
        {"code": "organization_spend_limit_exceeded"},
        {"code": "project_spend_limit_exceeded"},
        {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}},
    ],
)
def test_a_spend_limit_is_quota(error):
    assert classify({"error": error | {"message": "No more."}}, 429).cause == pb.FAILURE_CAUSE_QUOTA


def test_failed_schema_enforcement_is_a_failed_reply_that_is_paid_for():
    body = sse(*messages({"type": "text", "text": "{"}, stop="schema_enforcement_failed"))
    with pytest.raises(MalformedCall, match="schema_enforcement_failed"):
        read("anthropic", body, heard := Heard())
    assert heard.used.output_tokens == 7


@pytest.mark.parametrize(("kind", "survives"), [("thinking", True), ("text", False)])
async def test_pings_keep_a_stream_alive_only_while_it_thinks(kind, survives):
    opening, *rest = messages({"type": kind, kind: "Hmm."})

    async def script(writer):
        writer.write(HEAD + chunk(sse(opening)))
        for _ in range(40):
            await asyncio.sleep(0.02)
            writer.write(chunk(sse({"type": "ping"})))
        writer.write(chunk(sse(*rest)) + END)

    async with serving(script, api="anthropic", idle_seconds=0.5) as server:
        if survives:
            assert (await server.ask()).content[0].thinking == "Hmm."
        else:
            with pytest.raises(ModelError, match="sent no content"):
                await server.ask()


async def test_responses_may_reason_with_no_pings_until_the_reply_deadline():
    async def script(writer):
        writer.write(HEAD + chunk(sse({"type": "response.output_item.added", "item": {"type": "reasoning"}})))
        await asyncio.Event().wait()

    async with serving(script, api="openai-responses", idle_seconds=0.3, reply_seconds=0.7) as server:
        with pytest.raises(ModelError, match="did not end within"):
            await server.ask()


@pytest.mark.parametrize(
    "ending",
    [
        {"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"},
        {"finish_reason": "UNEXPECTED_TOOL_CALL"},
        {"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"},
    ],
)
async def test_a_promise_that_ends_in_a_filtered_call_is_asked_for_again(serve, ending):
    filtered = HEAD + chunk(sse(delta(content="Let me refund that."), {"choices": [ending]}, "[DONE]")) + END
    async with serving(filtered, answer("It is refunded.")) as raw:
        client = (await serve(f'[providers.p]\nbase_url = "{raw.url}/v1"')).client
        result = await client.ask("Refund it.", model="p:m")
    assert (result.text, result.receipt.model_calls) == ("It is refunded.", 2)


@pytest.mark.parametrize("reason", ["SAFETY", "RECITATION", "PROHIBITED_CONTENT", "content_filter: OTHER"])
def test_a_reply_that_gemini_filters_is_a_refusal_and_its_call_is_not_whole(reason):
    call = {"index": 0, "function": {"name": "pay", "arguments": "{}"}}
    reply = read("openai-chat", sse(delta(tool_calls=[call]), delta(reason)))
    assert (reply.stop, reply.content[0].tool_call.truncated) == (pb.MODEL_STOP_REFUSAL, True)


def test_the_parts_of_a_summary_of_reasoning_are_paragraphs():
    def part(index, text):
        where = {"output_index": 0, "summary_index": index}
        yield {"type": "response.reasoning_summary_part.added", **where}
        yield {"type": "response.reasoning_summary_text.delta", **where, "delta": text}

    item = {"type": "reasoning", "summary": [{"text": "First."}, {"text": "Then."}]}
    done = {"type": "response.output_item.done", "output_index": 0, "item": item}
    completed = {"type": "response.completed", "response": {}}
    for events in ([*part(0, "First."), *part(1, "Then."), done], [done]):
        assert read("openai-responses", sse(*events, completed)).content[0].thinking == "First.\n\nThen."


def test_a_completions_annotations_are_citations():
    cited = {"type": "url_citation", "url_citation": {"url": "https://example.com/", "title": "Rates"}}
    body = sse(delta(content="It is 1.1."), delta(annotations=[cited, {"type": "file"}]), delta("stop"))
    [block] = read("openai-chat", body).content
    assert list(block.citations) == [pb.Citation(url="https://example.com/", title="Rates")]
