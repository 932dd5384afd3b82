"""A reply with too many calls ends its run at once, whichever limit it meets first."""

import json

import pytest

from tests.models.harness import delta, read, sse
from tests.support.promises import check_session
from turnwire import v1 as pb
from turnwire.testing import Call, Reply
from turnwire_server.models.errors import ReplyTooLarge

ACTION = '{"tool_call": "calculator", "arguments": {"expression": "1+1"}}\n'


async def check_that_it_ends_at_once(client, model, reply):
    model.script = [reply, "next"]
    result = await client.ask("go", builtin_tools=["calculator"], fallback_models=["scripted:other"])
    receipt = result.receipt
    assert (receipt.stop_reason, receipt.attempts, len(model.requests)) == (pb.STOP_REASON_MODEL_ERROR, 1, 1)
    assert " over " in receipt.error.message
    assert (await client.ask("again", session_id=result.session_id)).text == "next"
    assert not any(event.HasField("tool_started") for event in await check_session(client, result.session_id))


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
@pytest.mark.parametrize(("count", "size"), [(257, 1), (2560, 1), (300, 5000)])
async def test_too_many_calls_are_asked_for_once(serve, model, api, count, size):
    calls = [Call("calculator", {"expression": "1" * size})] * count
    await check_that_it_ends_at_once((await serve(api=api)).client, model, Reply(calls=calls))


@pytest.mark.parametrize("count", [257, 2560, 20_000])
async def test_too_many_actions_are_asked_for_once(serve, model, count):
    client = (await serve('[models."scripted:m"]\ntool_protocol = "text"')).client
    await check_that_it_ends_at_once(client, model, Reply(ACTION * count))


@pytest.mark.parametrize("count", [2560, 150_000])
@pytest.mark.parametrize("form", ["not streamed", "one event", "one event with no end"])
def test_too_many_calls_in_one_piece_are_too_large_too(count, form):
    calls = [{"index": index, "function": {"name": "look", "arguments": "{}"}} for index in range(count)]
    if form == "not streamed":
        body = json.dumps({"choices": [{"message": {"tool_calls": calls}}]}).encode()
    else:
        body = sse(delta("tool_calls", tool_calls=calls))
    with pytest.raises(ReplyTooLarge):
        read("openai-chat", body if form == "one event" else body.rstrip(), step=1 << 16)
