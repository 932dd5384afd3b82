"""The marks in each request let the provider find what the one before it cached."""

import json

import pytest

from tests.models.harness import question, result
from turnwire import v1 as pb
from turnwire.testing import Call, Reply
from turnwire_server.models.adapters.clouds import BedrockMessages
from turnwire_server.models.interface import ModelRequest, Turn
from turnwire_server.models.settings import ModelSettings, ProviderSettings

LOOK_BACK = 20
AN_HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def marks(body):
    """By each marked block's place in the prompt, its lifetime. The request's own mark is on its last block."""
    blocks = list(body.get("system", ()))
    for message in body["messages"]:
        content = message["content"]
        blocks += [*(content if isinstance(content, list) else [{}] * bool(content)), *message.get("tool_calls", ())]
    blocks[-1] = {"cache_control": body.get("cache_control")} | blocks[-1]
    return {at: mark.get("ttl", "5m") for at, block in enumerate(blocks) if (mark := block.get("cache_control"))}


def finds_its_end(later, earlier):
    return any(0 <= at - max(marks(earlier)) < LOOK_BACK for at in marks(later))


@pytest.mark.parametrize("calls", [1, 8, 9, 12, 40])
def test_on_bedrock_the_cache_holds_after_any_number_of_parallel_calls(calls):
    adapter = BedrockMessages("bedrock:anthropic.claude-sonnet-4-6", ProviderSettings(api="anthropic"), ModelSettings())
    turns, bodies = list(question().turns), []
    for step in range(3):
        bodies.append(json.loads(adapter.body(ModelRequest(["Stable.", "Memory."], turns))))
        ids = [f"call_{step}_{each}" for each in range(calls)]
        asked = [pb.Block(tool_call=pb.ToolCall(call_id=each, tool_name="look", arguments_json="{}")) for each in ids]
        turns = [*turns, Turn("assistant", asked), Turn("user", [result(each, "seen") for each in ids])]
    assert all(map(finds_its_end, bodies[1:], bodies))
    assert all(0 in marks(body) and len(marks(body)) <= 3 for body in bodies)


def test_on_bedrock_an_hour_goes_on_every_mark_and_not_on_the_request():
    provider = ProviderSettings(api="anthropic", extra_body=AN_HOUR)
    adapter = BedrockMessages("bedrock:anthropic.claude-sonnet-4-6", provider, ModelSettings())
    body = json.loads(adapter.body(ModelRequest(["Stable.", "Memory."], question().turns)))
    assert (marks(body), "cache_control" in body) == ({0: "1h", 1: "1h", 2: "1h"}, False)
    assert provider.extra_body == AN_HOUR


@pytest.mark.parametrize(
    ("preset", "name"), [("anthropic", "claude-opus-5"), ("openrouter", "anthropic/claude-opus-5")]
)
async def test_claudes_cache_holds_for_an_hour_through_a_wide_step(as_preset, model, ask, echo, preset, name):
    client = await as_preset(preset, 'extra_body = { cache_control = { ttl = "1h" } }')
    model.script = [Call("echo"), Reply(calls=[Call("echo", {"text": str(each)}) for each in range(12)]), "Done."]
    assert (await ask(client, model=f"p:{name}", tools=[echo])).text == "Done."
    bodies = [request.body for request in model.requests]
    assert bodies[0]["cache_control"] == AN_HOUR["cache_control"]
    assert len(bodies) == 3 and all(map(finds_its_end, bodies[1:], bodies))
    assert {lifetime for body in bodies for lifetime in marks(body).values()} == {"1h"}


@pytest.mark.parametrize("api", ["openai-responses", "openai-chat"])
async def test_two_sessions_of_one_agent_share_a_marked_prefix_on_gpt(as_preset, model, ask, api):
    client = await as_preset("openai", f'api = "{api}"')
    model.script = lambda request: "{}"
    await ask(client, "One.", model="p:gpt-5.6-sol", instructions="Be brief.")
    await ask(client, "Two.", model="p:gpt-5.6-sol", instructions="Be brief.", output_schema_json='{"type":"object"}')
    await ask(client, "Three.", model="p:gpt-5.5", instructions="Be brief.")
    first, second = [(request.body.get("input") or request.body["messages"])[0] for request in model.requests[:2]]
    [prefix] = first["content"]
    assert (prefix["text"], prefix["prompt_cache_breakpoint"]) == ("Be brief.", {"mode": "explicit"})
    assert second["content"][0] == prefix and "prompt_cache_breakpoint" not in second["content"][1]
    assert model.rejections == []
