"""Settings that a model would refuse are fitted to it. The strict fake knows each refusal by itself."""

import pytest

from tests.support.events import of
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply, ScriptedModel, Usage

ARN = "arn:aws:bedrock:us-east-1:123456789012"
SEARCHER = '[agents.searcher]\nprovider_tools = ["web_search"]\n'


def warnings(result):
    return [warning.message for warning in of(result.events, "warning")]


def priced_by_aws(model):
    return model.config("aws", "anthropic") + 'price_list = "aws"\n'


@pytest.mark.parametrize(
    ("name", "asked", "used"),
    [
        ("gemini-3.8-flash", "minimal", "low"),
        ("google/gemini-3.8-flash", "none", "low"),
        ("gemini-3.8-flash", "xhigh", "high"),
        ("grok-4.7", "none", "low"),
        ("grok-4.7", "max", "xhigh"),
        ("grok-4.20", "high", None),
        ("mistral-medium-latest", "minimal", "high"),
        ("mistral-large-latest", "none", "low"),
        ("ministral-8b-latest", "high", None),
        ("gpt-6-sol", "max", "xhigh"),
    ],
)
async def test_an_effort_that_the_model_lacks_is_fitted(client, model, ask, name, asked, used):
    model.script = ["ok"]
    result = await ask(client, model=f"scripted:{name}", reasoning_effort=asked, builtin_tools=[])
    assert [request.body.get("reasoning_effort") for request in model.requests] == [used]
    [warning] = warnings(result)
    assert f"does not take the reasoning_effort {asked!r}" in warning


@pytest.mark.parametrize(
    ("name", "effort", "sent"),
    [
        ("gpt-5.4", None, 0.2),
        ("gpt-5.4", "low", None),
        ("gpt-5.4-pro", None, None),
        ("gpt-5.5", None, None),
        ("gpt-5.5", "none", 0.2),
    ],
)
async def test_gpt_gets_a_temperature_whenever_it_is_not_reasoning(serve, model, ask, name, effort, sent):
    model.script = ["ok"]
    client = (await serve(api="openai-responses")).client
    await ask(client, model=f"scripted:{name}", temperature=0.2, reasoning_effort=effort)
    assert [request.body.get("temperature") for request in model.requests] == [sent]


@pytest.mark.parametrize(
    ("name", "asked", "sent"),
    [
        ("claude-opus-5-6", None, 128_000),
        ("claude-haiku-4-5", None, 64_000),
        ("claude-opus-4-1", None, 32_000),
        ("us.anthropic.claude-opus-5-5", None, 32_000),
        ("us.anthropic.claude-opus-5-5", 128_000, 128_000),
        ("claude-opus-5-6", 200_000, 128_000),
        ("claude-haiku-4-5", 128_000, 64_000),
    ],
)
async def test_claude_may_write_up_to_its_limit(serve, model, ask, echo, name, asked, sent):
    model.script = [Call("echo"), "ok"]
    client = (await serve(api="anthropic")).client
    result = await ask(client, model=f"scripted:{name}", max_output_tokens=asked, tools=[echo])
    assert [request.body["max_tokens"] for request in model.requests] == [sent, sent]
    lowered = [f"scripted:{name} writes at most {sent:,} tokens, so max_output_tokens is lowered to that"]
    assert warnings(result) == (lowered if asked and asked > sent else [])


async def test_a_cap_in_the_config_is_held_to_the_limit_too(serve, model, ask):
    model.script = ["ok"]
    service = await serve('[models."scripted:claude-haiku-4-5"]\nmax_output_tokens = 100000', api="anthropic")
    await ask(service.client, model="scripted:claude-haiku-4-5")
    assert [request.body["max_tokens"] for request in model.requests] == [64_000]


@pytest.mark.parametrize(
    ("name", "asked", "used", "outcome"),
    [
        ("gpt-6-sol", None, "none", "its reasoning is turned off"),
        ("gpt-5.4", "high", "none", "its reasoning is turned off"),
        ("gpt-5.5", "high", None, "its default effort is used"),
        ("gpt-5.4", None, None, None),
        ("gpt-5.5", None, None, None),
        ("gpt-6-sol", "none", "none", None),
        ("openai/gpt-6-sol", "high", "high", None),
    ],
)
async def test_tools_on_chat_completions_limit_reasoning(client, model, ask, echo, name, asked, used, outcome):
    model.script = [Call("echo"), "ok"]
    result = await ask(client, model=f"scripted:{name}", reasoning_effort=asked, tools=[echo])
    assert [request.body.get("reasoning_effort") for request in model.requests] == [used, used]
    assert [outcome in each and "openai-responses" in each for each in warnings(result)] == [True] * bool(outcome)


@pytest.mark.parametrize("setting", ['api = "openai-responses"', 'tool_protocol = "text"'])
async def test_reasoning_stays_where_tools_do_not_limit_it(serve, model, ask, echo, setting):
    model.script = ["ok"]
    client = (await serve(f'[providers.p]\nbase_url = "{model.base_url}"\n{setting}')).client
    result = await ask(client, model="p:gpt-6-sol", reasoning_effort="high", tools=[echo])
    assert b'effort":"high"' in model.requests[0].raw and not warnings(result)


async def test_a_model_that_must_reason_is_said_to_need_responses(serve, echo):
    with ScriptedModel() as chat:
        client = (await serve(chat.config("chat"))).client
        run = await client.run("Hi", model="chat:gpt-6.2-sol", tools=[echo])
        events = [event async for event in run]
    assert 'may be refused; set api = "openai-responses"' in of(events, "warning")[0].message
    assert of(events, "run_ended")[0].receipt.stop_reason != pb.STOP_REASON_COMPLETED
    assert "Function tools with reasoning_effort" in chat.rejections[0]


async def test_a_fallback_is_fitted_to_its_own_limits(serve, model, ask):
    model.script = [Failure(529), "ok"]
    client = (await serve(api="anthropic")).client
    models = {"model": "scripted:claude-opus-5-6", "fallback_models": ["scripted:claude-haiku-4-5"]}
    await ask(client, max_output_tokens=100_000, **models)
    assert [request.body["max_tokens"] for request in model.requests] == [100_000, 64_000]


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        (f"{ARN}:inference-profile/us.anthropic.claude-opus-5", ""),
        (f"{ARN}:foundation-model/anthropic.claude-opus-5", ""),
        (f"{ARN}:application-inference-profile/abc", 'base_model = "us.anthropic.claude-opus-5"'),
    ],
)
async def test_an_arn_has_its_models_profile_price_and_window(serve, model, ask, name, setting):
    model.script = lambda _: Reply("ok", usage=Usage(1000, 10))
    client = (await serve(f'{priced_by_aws(model)}[models."aws:{name}"]\n{setting}')).client
    options = {"temperature": 0.2, "reasoning_effort": "low"}
    by_id = await ask(client, model="aws:us.anthropic.claude-opus-5", **options)
    by_arn = await ask(client, model=f"aws:{name}", **options)
    assert model.requests[1].body == model.requests[0].body | {"model": name}
    assert float(by_arn.receipt.cost.usd) == float(by_id.receipt.cost.usd) > 0 and not warnings(by_arn)


async def test_an_arn_that_hides_its_model_is_warned_of(serve, model, ask):
    model.script = ["ok"]
    name = f"aws:{ARN}:application-inference-profile/abc"
    result = await ask((await serve(priced_by_aws(model))).client, model=name)
    assert f'set base_model to that model\'s id in [models."{name}"]' in warnings(result)[0]


@pytest.mark.parametrize(
    ("name", "tools"),
    [("openai.gpt-5.5", [{"type": "web_search", "external_web_access": False}]), ("openai.gpt-oss-120b", None)],
)
async def test_bedrock_searches_only_for_the_models_that_can(serve, model, ask, name, tools):
    model.script = ["ok"]
    provider = f'[providers.aws]\npreset = "bedrock-openai"\nbase_url = "{model.base_url}"\napi_keys = ["key"]'
    client = (await serve(SEARCHER + provider)).client
    result = await ask(client, agent="searcher", model=f"aws:{name}")
    assert [request.body.get("tools") for request in model.requests] == [tools]
    assert any("goes without web_search" in each for each in warnings(result)) == (tools is None)


@pytest.mark.parametrize(
    ("api", "name", "setting", "options", "refusal"),
    [
        ("openai-chat", "grok-4.7", 'efforts = ["none"]', {"reasoning_effort": "none"}, "'none' is not supported"),
        ("openai-responses", "gpt-5.5", "takes_temperature = true", {"temperature": 0.2}, "'temperature'"),
        ("anthropic", "claude-opus-4-8", "takes_temperature = true", {"temperature": 0.2}, "'temperature'"),
        ("anthropic", "claude-opus-5", "default_output_tokens = 128001", {}, "'max_tokens'"),
        ("openai-responses", "openai.gpt-oss-120b", "searches_web = true", {"agent": "searcher"}, "'web_search'"),
    ],
)
async def test_the_fake_refuses_what_a_wrong_profile_lets_through(serve, api, name, setting, options, refusal):
    with ScriptedModel() as strict:
        client = (await serve(f'{SEARCHER}{strict.config("p", api)}[models."p:{name}"]\n{setting}')).client
        run = await client.run("Hi", model=f"p:{name}", **options)
        events = [event async for event in run]
    assert refusal in of(events, "model_call_ended")[0].error.message
