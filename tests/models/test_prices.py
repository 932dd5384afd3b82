"""A receipt has what the provider will bill: by tier, by a cache's lifetime, or as the provider itself says."""

from decimal import Decimal

import pytest

from tests.models.harness import END, HEAD, chunk, delta, serving, sse

CHAT_USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}
PRIORITY = 'extra_body = { service_tier = "priority" }'


@pytest.fixture
def receipt_for(serve):
    async def ask(preset, name, events, extra=""):
        async with serving(HEAD + chunk(sse(*events)) + END) as raw:
            section = f'[providers.p]\npreset = "{preset}"\nbase_url = "{raw.url}/v1"\napi_keys = ["key"]\n{extra}'
            return (await (await serve(section)).client.ask("Hi.", model=f"p:{name}")).receipt

    return ask


def response(**fields):
    text = {"type": "response.output_text.delta", "output_index": 0, "delta": "Hello."}
    return [text, {"type": "response.completed", "response": fields}]


@pytest.mark.parametrize(
    ("asked", "served", "usd"),
    [
        ("", "default", "0.004"),
        ("", "priority", "0.008"),
        ("", "flex", "0.002"),
        (PRIORITY, "default", "0.004"),
        (PRIORITY, None, "0.008"),
    ],
)
@pytest.mark.parametrize("api", ["openai-responses", "openai-chat"])
async def test_a_call_is_priced_by_the_tier_that_served_it(receipt_for, api, asked, served, usd):
    events = response(service_tier=served, usage={"input_tokens": 1000, "output_tokens": 100})
    if api == "openai-chat":
        events = [delta("stop", content="Hello.") | {"usage": CHAT_USAGE, "service_tier": served}]
    receipt = await receipt_for("openai", "gpt-5.4", events, f'api = "{api}"\n{asked}')
    assert Decimal(receipt.cost.usd) == Decimal(usd)


async def test_a_call_with_no_usage_is_estimated_by_its_tier(receipt_for):
    plain, priority = [await receipt_for("openai", "gpt-5.4", response(), asked) for asked in ("", PRIORITY)]
    served = await receipt_for("openai", "gpt-5.4", response(service_tier="priority"))
    assert served.unreported == priority.unreported
    assert Decimal(priority.unreported.cost_usd) == 2 * Decimal(plain.unreported.cost_usd) > 0


@pytest.mark.parametrize(
    ("said", "usd"),
    [
        ({}, "0.00625"),
        ({"cache_creation": {"ephemeral_5m_input_tokens": 400, "ephemeral_1h_input_tokens": 600}}, "0.0085"),
        ({"speed": "fast"}, "0.0125"),
    ],
)
async def test_claudes_hour_of_cache_and_its_fast_mode_cost_more(receipt_for, said, usd):
    events = [
        {"type": "message_start", "message": {"usage": {"cache_creation_input_tokens": 1000, **said}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Hello."}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}},
    ]
    assert Decimal((await receipt_for("anthropic", "claude-opus-5", events)).cost.usd) == Decimal(usd)


OWN_PRICES = '[models."p:openai/gpt-5.4"]\ninput_price = 1\noutput_price = 0'


@pytest.mark.parametrize(
    ("preset", "name", "said", "extra", "usd"),
    [
        ("openrouter", "openai/gpt-5.4", {"cost": 7.159e-05}, "", "0.00007159"),
        (
            "openrouter",
            "nobody/unlisted",
            {"cost": 0.25, "cost_details": {"upstream_inference_cost": 0.25}},
            "",
            "0.25",
        ),
        (
            "openrouter",
            "a/b",
            {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
            "",
            "2.1",
        ),
        ("openrouter", "openai/gpt-5.4", {"cost": -1}, "", "0.004"),
        ("openrouter", "openai/gpt-5.4", {"cost": 0.25}, OWN_PRICES, "0.001"),
        ("openai", "gpt-5.4", {"cost": 0.25}, 'api = "openai-chat"', "0.004"),
    ],
)
async def test_only_openrouter_is_believed_about_what_it_charged(receipt_for, preset, name, said, extra, usd):
    receipt = await receipt_for(preset, name, [delta("stop", content="Hello.") | {"usage": CHAT_USAGE | said}], extra)
    assert (Decimal(receipt.cost.usd), receipt.cost.unpriced_models) == (Decimal(usd), [])
