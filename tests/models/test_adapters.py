"""Each API over HTTP, against the model that refuses what real providers refuse."""

import json
import sys
from itertools import product

import pytest

from tests.models.harness import Heard, catalog, delta, question, read, result, sse
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply, ScriptedModel, Usage
from turnwire_server.models.interface import ModelError, ModelRequest, ToolSpec, Turn

APIS = ["openai-chat", "openai-responses", "anthropic"]
HUGE = 2**70 + 1
TOOLS = (ToolSpec("look", "Looks.", json.dumps({"type": "object", "properties": {"n": {"maximum": HUGE}}})),)
IMAGE = pb.Block(image=pb.Image(media_type="image/png", data=b"\x89PNG\r\n\x1a\n"))


class Rig:
    def __init__(self, fake):
        self.fake = fake
        self.opened = []

    async def ask(self, api, request, *answers, model="m", heard=None, settings=None, **section):
        self.fake.script = answers or ["ok"]
        section = {"base_url": self.fake.base_url, "api_keys": ["key"], "api": api, **section}
        self.opened.append(models := catalog({api: section}, {f"{api}:{model}": settings or {}}))
        return await models.chain([f"{api}:{model}"]).pick().complete(request, heard or Heard())

    async def body(self, *arguments, **options):
        await self.ask(*arguments, **options)
        return self.fake.requests[-1].body


@pytest.fixture
async def rig():
    with ScriptedModel() as fake:
        rig = Rig(fake)
        yield rig
        for models in rig.opened:
            await models.close()


def history(content, issuer="", after=(), **options):
    """A question, the reply with the server's own call ids, and a result for each call."""
    calls = [block.tool_call for block in content if block.HasField("tool_call")]
    for number, call in enumerate(calls):
        call.call_id = f"call_{number:024x}"
    results = [result(call.call_id, "seen") for call in calls]
    turns = [*question().turns, Turn("assistant", content, issuer), Turn("user", [*results, *after])]
    return ModelRequest(["Stable.", "Changing."], turns, TOOLS, **options)


def look(arguments="{}"):
    return pb.Block(tool_call=pb.ToolCall(tool_name="look", arguments_json=arguments))


def asking(**options):
    return ModelRequest([], question().turns, **options)


@pytest.mark.parametrize(("first", "second"), list(product(APIS, APIS)))
async def test_a_reply_goes_back_to_any_api_and_its_thinking_only_to_its_issuer(rig, first, second):
    calls = [Call("look", {"n": HUGE}), Call("look", {"n": "서울"})]
    scripted = Reply("Let me see.", calls, thinking="Hmm, secret.", usage=Usage(100, 20, 30, 10, 5))
    reply = await rig.ask(first, asking(tools=TOOLS), scripted, heard=(heard := Heard()))
    assert reply.stop == pb.MODEL_STOP_TOOL_USE
    assert (heard.text["text"], heard.text["thinking"]) == ("Let me see.", "Hmm, secret.")
    assert heard.used == pb.Usage(
        input_tokens=100, output_tokens=20, cache_read_tokens=30, cache_write_tokens=10, reasoning_tokens=5
    )

    await rig.ask(second, history(reply.content, f"{first}:m"))
    request = rig.fake.requests[-1]
    assert request.messages[1].calls == calls
    assert request.results == ["seen", "seen"]
    assert request.schemas["look"]["properties"]["n"]["maximum"] == HUGE
    assert (b"secret" in request.raw) == (first == second)


@pytest.mark.parametrize("api", APIS)
async def test_awkward_history_is_still_valid(rig, api):
    content = [look('{"n": 1'), pb.Block(text="After a call."), look("[1]"), look(""), pb.Block(text="")]
    request = history(content, after=[pb.Block(text="And this."), IMAGE], forbid_tools=True)
    request.turns[-1].blocks[0] = result(content[0].tool_call.call_id, "no such thing", pb.TOOL_STATUS_BLOCKED)
    request.turns[-1].blocks[1] = result(content[2].tool_call.call_id, "", extra=[IMAGE])
    request.turns += [Turn("assistant", [pb.Block(thinking="unsigned")], f"{api}:m"), Turn("user", [pb.Block(text="")])]
    await rig.ask(api, request)
    seen = rig.fake.requests[-1]
    assert [call.arguments for call in seen.messages[1].calls] == [
        {"invalid_json": '{"n": 1'},
        {"invalid_json": "[1]"},
        {},
    ]
    assert sum(message.images for message in seen.messages) == 2
    assert b'"is_error":true' in seen.raw if api == "anthropic" else seen.results[0] == "Error: no such thing"
    assert seen.tools_forbidden if api == "anthropic" else not seen.tools


@pytest.mark.parametrize("api", APIS[1:])
async def test_reasoning_that_nothing_followed_is_left_out(rig, api):
    reply = await rig.ask(api, question(), Reply(thinking="Hmm, secret.", stop="length"))
    assert "secret" not in str(await rig.body(api, history(reply.content, f"{api}:m", [pb.Block(text="Go on.")])))


@pytest.mark.parametrize("api", APIS)
async def test_the_output_limit_and_a_refusal_are_told_from_an_answer(rig, api):
    reply = await rig.ask(api, question(), Reply(calls=[Call("look"), Call("look", '{"n": ')], stop="length"))
    assert (reply.stop, [block.tool_call.truncated for block in reply.content]) == (pb.MODEL_STOP_LENGTH, [False, True])
    assert (await rig.ask(api, question(), Reply("No.", stop="refusal"))).stop == pb.MODEL_STOP_REFUSAL


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("scripted", "cause"),
    [
        (Reply("Half", [Call("look", {"n": 1})], fault="cut"), "TRANSPORT"),
        (Reply("Half", fault="end"), "TRANSPORT"),
        (Reply("Half", fault=Failure(529)), "CAPACITY"),
        (Reply("Half", fault=Failure(429, code="insufficient_quota")), "QUOTA"),
        (Failure(400, code="context_length_exceeded"), "CONTEXT_OVERFLOW"),
        (Failure(403), "AUTH"),
    ],
)
async def test_failures_are_classified(rig, api, scripted, cause):
    with pytest.raises(ModelError) as raised:
        await rig.ask(api, question(), scripted)
    assert pb.FailureCause.Name(raised.value.cause) == f"FAILURE_CAUSE_{cause}"


@pytest.mark.parametrize(
    ("api", "model", "effort", "expected"),
    [
        ("openai-chat", "llama", None, {"temperature": 0.5, "max_tokens": 8000}),
        ("openai-chat", "openai/gpt-5.2", "low", {"temperature": None, "reasoning_effort": "low"}),
        ("openai-responses", "gpt-5.2", "none", {"temperature": 0.5, "reasoning": {"effort": "none"}}),
        ("openai-responses", "o3", None, {"temperature": None, "store": False}),
        ("openai-responses", "gpt-4o", None, {"temperature": 0.5, "include": None}),
        ("anthropic", "claude-sonnet-4-20250514", None, {"temperature": 0.5, "thinking": None}),
        ("anthropic", "claude-haiku-4-5", "high", {"thinking": {"type": "enabled", "budget_tokens": 4000}}),
        ("anthropic", "claude-opus-4-7", None, {"temperature": None}),
        ("anthropic", "claude-opus-4-7", "low", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}),
    ],
)
async def test_sampling_suits_the_model(rig, api, model, effort, expected):
    body = await rig.body(api, asking(temperature=0.5, max_output_tokens=8000, reasoning_effort=effort), model=model)
    assert {name: body.get(name) for name in expected} == expected


async def test_manual_thinking_stays_off_amid_another_models_calls(rig):
    body = await rig.body("anthropic", history([look()], "other:m", reasoning_effort="low"), model="claude-haiku-4-5")
    assert "thinking" not in body
    assert all("cache_control" in marked for marked in (body, *body["system"]))


async def test_presets_carry_their_quirks(rig):
    async def body(preset, model="m", issuer="openai-chat:m", **options):
        request = history([pb.Block(thinking="Hmm."), look()], issuer, [pb.Block(text="And?")], **options)
        return await rig.body("openai-chat", request, model=model, preset=preset)

    mistral = await body("mistral")
    assert len(mistral["messages"][3]["tool_call_id"]) == 9 and "stream_options" not in mistral
    assert [message["role"] for message in mistral["messages"][3:]] == ["tool", "assistant", "user"]
    assert "Hmm." not in str(await body("cerebras"))
    assert (await body("deepseek"))["messages"][2]["reasoning_content"] == "Hmm."
    assert (await body("deepseek", issuer="other:m"))["messages"][2]["reasoning_content"] == ""
    openrouter = await body("openrouter", "anthropic/claude-haiku-4.5", reasoning_effort="low")
    assert str(openrouter).count("cache_control") == 2 and openrouter["reasoning"] == {"effort": "low"}
    openai = await body("openai", max_output_tokens=9, forbid_tools=True, output_schema_json='{"type": "object"}')
    assert (openai["max_completion_tokens"], openai["tool_choice"]) == (9, "none")
    assert openai["response_format"]["json_schema"]["schema"] == {"type": "object"}


@pytest.mark.parametrize(("issuer", "sent"), [("openai-chat:m", "c2ln"), ("a:b", "skip_thought_signature_validator")])
async def test_gemini_gets_its_signature_back_or_the_stand_in(rig, issuer, sent):
    call = {"function": {"name": "look"}, "extra_content": {"google": {"thought_signature": "c2ln"}}}
    content = read("openai-chat", sse(delta("stop", tool_calls=[call]))).content
    body = await rig.body("openai-chat", history(content, issuer), preset="gemini")
    assert body["messages"][2]["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": sent}}


async def test_extra_body_fields_are_merged_and_the_output_limit_is_kept_legal(rig):
    settings = {"extra_body": {"reasoning": {"summary": "auto"}}, "max_output_tokens": 5}
    request = asking(reasoning_effort="low")
    body = await rig.body("openai-responses", request, extra_body={"service_tier": "flex"}, settings=settings)
    assert body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert (body["service_tier"], body["max_output_tokens"]) == ("flex", 16)


async def test_the_text_protocol_describes_tools_in_the_prompt(rig):
    await rig.ask("openai-chat", asking(tools=TOOLS), settings={"tool_protocol": "text"})
    assert not rig.fake.requests[-1].tools and "Looks." in rig.fake.requests[-1].system


async def test_claude_cli_runs_the_configured_command():
    script = "import sys; sys.stdin.read(); sys.exit('a stand-in for ' + ' '.join(sys.argv))"
    models = catalog({"claude-cli": {"command": [sys.executable, "-c", script]}})
    with pytest.raises(ModelError, match=r"a stand-in for .*sonnet"):
        await models.chain(["claude-cli:sonnet"]).pick().complete(question(), Heard())
