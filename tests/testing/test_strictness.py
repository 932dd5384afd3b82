"""Each rule is shown by breaking one thing in a request that the model accepts."""

import json

import httpx
import pytest

from turnwire.testing import Call, Message, Reply, ScriptedModel

PATHS = {"openai-chat": "/chat/completions", "openai-responses": "/responses", "anthropic": "/messages"}
HEADERS = {"authorization": "Bearer k", "anthropic-version": "2023-06-01"}
MARK = {"type": "ephemeral"}


@pytest.fixture(scope="module")
def http():
    with httpx.Client(headers=HEADERS, trust_env=False) as client:
        yield client


@pytest.fixture
def model():
    with ScriptedModel(lambda _: Reply("Hi", thinking="Hm"), api_keys=["k"], context_window=1000) as model:
        yield model


def post(http, model, api, body, **options):
    return http.post(model.base_url + PATHS[api], json={"model": "m", "stream": True, **body}, **options)


def second_turn(http, model, api):
    """A valid request, with reasoning that the model really issued."""
    user, schema = {"role": "user", "content": "hello"}, {"type": "object"}
    call = {"name": "look", "arguments": '{"key":1}'}
    if api == "openai-chat":
        calls = [{"id": "c", "type": "function", "function": call}]
        said = {"role": "assistant", "content": "Hi", "reasoning_content": "Hm", "tool_calls": calls}
        result = {"role": "tool", "tool_call_id": "c", "content": "found"}
        tool = {"type": "function", "function": {"name": "look", "parameters": schema}}
        return {"messages": [user, said, result, {"role": "system", "content": "Be brief."}], "tools": [tool]}
    first = {"input": [user], "include": ["reasoning.encrypted_content"], "messages": [user], "max_tokens": 9}
    events = [json.loads(line[6:]) for line in post(http, model, api, first).iter_lines() if line.startswith("data:")]
    if api == "openai-responses":
        items = [user, *events[-1]["response"]["output"], {"type": "function_call", "call_id": "c", **call}]
        result = {"type": "function_call_output", "call_id": "c", "output": "found"}
        tool = {"type": "function", "name": "look", "parameters": schema}
        return {"instructions": "Be brief.", "input": [*items, result], "tools": [tool]}
    signature = next(event["delta"]["signature"] for event in events if "signature" in event.get("delta", {}))
    said = [
        {"type": "thinking", "thinking": "Hm", "signature": signature},
        {"type": "text", "text": "Hi"},
        {"type": "tool_use", "id": "c", "name": "look", "input": {"key": 1}},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "found"}]}
    messages = [user, {"role": "assistant", "content": said}, result]
    tools = [{"name": "look", "input_schema": schema}]
    return {"system": "Be brief.", "messages": messages, "tools": tools, "max_tokens": 2000}


def change(body, path, value):
    """Sets the value at a dotted path. None deletes it, and "twice" repeats it in its list."""
    *parents, last = (int(step) if step.isdigit() else step for step in path.split("."))
    for step in parents:
        body = body[step]
    if value is None:
        del body[last]
    elif value == "twice":
        body.insert(last, body[last])
    else:
        body[last] = value


@pytest.mark.parametrize("api", PATHS)
def test_a_request_reads_the_same_on_every_api(http, model, api):
    assert post(http, model, api, second_turn(http, model, api)).status_code == 200
    request = model.requests[-1]
    assert request.messages == [
        Message("user", "hello"),
        Message("assistant", "Hi", [Call("look", {"key": 1})], thinking="Hm"),
        Message("tool", "found", call_id="c"),
    ]
    assert (request.api, request.model, request.api_key, request.system) == (api, "m", "k", "Be brief.")
    assert (request.tools, request.results, request.last_text, request.step) == (["look"], ["found"], "found", 1)
    assert (request.tools_forbidden, model.rejections) == (False, [])


RULES = {
    "openai-chat": [
        ("messages.2", None, "without results"),
        ("messages.1", None, "Unexpected tool result"),
        ("messages.2", "twice", "Unexpected tool result"),
        ("messages.1.tool_calls.0", "twice", "must be unique"),
        ("messages.1.tool_calls.0.id", "c" * 41, "40 characters"),
        ("messages.1.tool_calls.0.function.arguments", '{"key":', "valid JSON"),
        ("messages.1", {"role": "assistant", "content": ""}, "either content or tool_calls"),
        ("messages.2.content", [{"type": "image_url"}], "not allowed here"),
        ("messages.0.role", None, "Missing required parameter"),
        ("messages", [7], "wrong type"),
        ("tools.0.function.name", "a.b", "Invalid tool name"),
        ("tools.0.function.parameters.anyOf", [], "top level"),
        ("tools.0", "twice", "must be unique"),
        ("tools", [], "empty array"),
        ("stream", False, "only streams"),
        ("messages.0.content", "한" * 1000, "exceeds the context window"),
    ],
    "openai-responses": [
        ("input.4", None, "without results"),
        ("input.3", None, "Unexpected tool result"),
        ("model", "other", "could not be verified"),
        ("input.1.encrypted_content", None, "not found"),
        ("input.2", {"role": "user", "content": "a"}, "required following item"),
        ("input.1", None, "required 'reasoning' item"),
        ("input.3.id", "call_1", "begin with 'fc'"),
        ("input.4", {"role": "assistant", "content": "a"}, "between a function call"),
        ("tools.0.parameters.oneOf", [], "top level"),
        ("max_output_tokens", 15, "max_output_tokens"),
        ("input.0.content", "x" * 4000, "exceeds the context window"),
    ],
    "anthropic": [
        ("messages.2.content", "hi", "without results"),
        ("messages.2", "twice", "previous message"),
        ("model", "other", "Invalid `signature`"),
        ("messages.1.content.0.signature", None, "Invalid `signature`"),
        ("messages.1.content.0.thinking", "Edited", "Invalid `signature`"),
        ("messages.1.content.1.text", "", "non-empty"),
        ("messages.1.content.1.text", "\n", "non-whitespace"),
        ("messages.1.content.2.id", "look:0", "should match"),
        ("messages.1.content.2.input", "{", "valid JSON"),
        ("tools.0.input_schema.allOf", [], "top level"),
        ("system", [{"type": "text", "text": "a", "cache_control": MARK}] * 5, "Found 5"),
        ("max_tokens", None, "max_tokens: Field required"),
        ("temperature", 1.05, "temperature"),
        ("thinking", {"type": "enabled", "budget_tokens": 2000}, "less than `max_tokens`"),
        ("messages.0.content", "x" * 4000, "prompt is too long"),
    ],
}


@pytest.mark.parametrize(
    ("api", "path", "value", "words"),
    [pytest.param(api, *rule, id=f"{api}-{rule[0]}-{rule[2]}") for api, rules in RULES.items() for rule in rules],
)
def test_what_providers_refuse_is_refused(http, model, api, path, value, words):
    body = second_turn(http, model, api)
    change(body, path, value)
    response = post(http, model, api, body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]
    assert len(model.rejections) == 1


@pytest.mark.parametrize("api", PATHS)
def test_a_wrong_key_is_refused_without_using_up_the_script(http, model, api):
    body = second_turn(http, model, api)
    model.script = ["Only one"]
    assert post(http, model, api, body, headers={"authorization": "Bearer no"}).status_code == 401
    assert post(http, model, api, body).status_code == 200


def test_a_wrong_path_and_a_body_that_is_not_json_are_refused(http, model):
    assert http.post(f"{model.base_url}/v1/messages").status_code == 404
    assert http.post(f"{model.base_url}/messages", content=iter([b"{", b"\xff"])).status_code == 400
    assert (model.requests[0].raw, len(model.rejections)) == (b"{\xff", 2)
