"""Scripts, as the server's own adapters read them."""

import asyncio
import http.client
import json
import tomllib
from urllib.parse import urlsplit

import pytest

from tests.models.harness import Heard, catalog, question
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, ScriptedModel, Usage
from turnwire_server.models.interface import ModelError

LOOK = Call("look", {"key": "값"})


@pytest.fixture
def model():
    with ScriptedModel(api_keys=["k"]) as model:
        yield model


@pytest.fixture(params=["openai-chat", "openai-responses", "anthropic"])
async def ask(request, model):
    made = []

    async def ask(answer, heard=None, **settings):
        model.script = [answer]
        section = tomllib.loads(model.config("p", request.param))["providers"]["p"]
        made.append(catalog({"p": section | settings}))
        return await made[-1].chain(["p:m"]).pick().complete(question(), heard or Heard())

    yield ask
    for models in made:
        await models.close()
    assert model.rejections == []


def send(model, connection=None):
    connection = connection or http.client.HTTPConnection(urlsplit(model.base_url).netloc, timeout=20)
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "hello"}]}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"authorization": "Bearer k"})
    return connection


async def test_a_reply_arrives_whole(ask):
    usage = Usage(100, 20, cache_read_tokens=60, cache_write_tokens=10, reasoning_tokens=5)
    reply = await ask(Reply("Let me  look\n", [LOOK, Call("raw", "{oops")], "Hm so", usage=usage), heard := Heard())
    said = [block.thinking or block.text or block.tool_call.arguments_json for block in reply.content]
    assert (said, reply.stop) == (["Hm so", "Let me  look\n", '{"key": "값"}', "{oops"], pb.MODEL_STOP_TOOL_USE)
    assert heard.used == pb.Usage(
        input_tokens=100, output_tokens=20, cache_read_tokens=60, cache_write_tokens=10, reasoning_tokens=5
    )


async def test_usage_is_estimated_or_left_out(ask):
    await ask("안녕하세요 all", estimated := Heard())
    await ask(Reply("a b", usage=None, delay=0.001), silent := Heard())
    assert (estimated.used, silent.used) == (pb.Usage(input_tokens=2, output_tokens=6), None)


async def test_stops(ask):
    cut = await ask(Reply(calls=[Call("look", '{"key": "a')], stop="length"))
    assert (cut.stop, cut.content[0].tool_call.truncated) == (pb.MODEL_STOP_LENGTH, True)
    for text in ("No.", ""):
        assert (await ask(Reply(text, stop="refusal"))).stop == pb.MODEL_STOP_REFUSAL


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Failure(429, retry_after=2), "CAPACITY"),
        (Failure(429, code="insufficient_quota"), "QUOTA"),
        (Failure(400, code="context_length_exceeded"), "CONTEXT_OVERFLOW"),
        (Failure(401), "AUTH"),
        (Failure(404), "NOT_FOUND"),
        (Reply("Half", fault=Failure(529)), "CAPACITY"),
        (Reply("Half", fault="cut"), "TRANSPORT"),
        (Reply("Half", [LOOK], fault="end"), "TRANSPORT"),
    ],
)
async def test_failures(ask, answer, cause):
    with pytest.raises(ModelError) as raised:
        await ask(answer, heard := Heard())
    assert pb.FailureCause.Name(raised.value.cause) == f"FAILURE_CAUSE_{cause}"
    assert raised.value.retry_after == getattr(answer, "retry_after", None)
    assert heard.text["text"] == getattr(answer, "text", "")


async def test_a_stall_lasts_until_the_client_gives_up(ask):
    with pytest.raises(ModelError, match="no content"):
        await ask(Reply("Half", fault="stall"), idle_seconds=0.1)


async def test_a_gate_holds_half_a_call_until_it_opens(ask):
    gate = Gate(mid_call=True)
    task = asyncio.create_task(ask(Reply(calls=[LOOK], hold=gate), heard := Heard()))
    await gate.reached()
    await heard.spoke.wait()
    assert heard.text == {"arguments": '{"key"'}
    gate.open()
    assert (await task).content[0].tool_call.arguments_json == '{"key": "값"}'


def test_a_thread_can_wait_for_the_gate_and_for_the_client_to_leave(model):
    model.script = [Reply("Hi", hold=(gate := Gate()))]
    connection = send(model)
    gate.wait_reached()
    with pytest.raises(TimeoutError, match="client to close"):
        model.requests[0].wait_closed(0.01)
    connection.close()
    model.requests[0].wait_closed()


def test_one_connection_serves_a_script_to_its_end(model):
    model.script = ["Hi"]
    connection = send(model)
    socket = connection.sock
    assert connection.getresponse().read().endswith(b"data: [DONE]\n\n")
    response = send(model, connection).getresponse()
    assert (response.status, connection.sock) == (400, socket)
    assert b"script is exhausted" in response.read()
    connection.close()


def test_leaving_the_block_ends_held_replies():
    with ScriptedModel([Reply("Hi", hold=(gate := Gate()))]) as model:
        connection = send(model)
        gate.wait_reached()
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        connection.getresponse().read()
    connection.close()


def test_a_scripts_own_error_fails_the_test():
    with pytest.raises(IndexError), ScriptedModel(lambda request: request.results[0]) as model:
        connection = send(model)
        assert b"script raised IndexError" in connection.getresponse().read()
        connection.close()


def test_a_bare_answer_is_not_a_script():
    with pytest.raises(TypeError, match="a list or a function"):
        ScriptedModel("Hi")
