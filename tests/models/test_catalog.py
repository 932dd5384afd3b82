"""Names, presets, settings and prices."""

import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.models.harness import Heard, SetClock, catalog, question
from turnwire import v1 as pb
from turnwire.testing import ScriptedModel
from turnwire_server.models.presets import PRESETS
from turnwire_server.models.prices import Prices
from turnwire_server.models.settings import ModelSettings, ProviderSettings
from turnwire_server.session.model_reports import ModelReport
from turnwire_server.util.errors import ConfigError, Refused
from turnwire_server.util.settings import validate

VARIABLES = [preset["key_variable"] for preset in PRESETS.values() if "key_variable" in preset]


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in (*VARIABLES, "AGENT_API_BASE", "AGENT_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gpt-5", "provider:name"),
        ("ollama:", "provider:name"),
        ("claude-cli:--help", "provider:name"),
        ("ollama:a\nb", "provider:name"),
        ("ollama:" + "x" * 999, "provider:name"),
        ("opnai:gpt-5", "no provider 'opnai'; the providers are anthropic, "),
        ("openai:gpt-5", "OPENAI_API_KEY"),
    ],
    ids=range(7),
)
def test_a_bad_name_is_refused_with_its_cause(name, cause):
    with pytest.raises(Refused, match=cause) as raised:
        catalog().resolve(name, "agent.fallback_models")
    assert raised.value.field == "agent.fallback_models"


async def test_every_preset_works_from_its_variable(monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, " key\r\n")
    models = catalog()
    for name, preset in PRESETS.items():
        route = models.chain([f"{name}:org/model:8b"]).pick()
        assert route.model.name == f"{name}:org/model:8b"
        assert route.key.secret == ("key" if "key_variable" in preset else "")


async def test_the_agent_variables_make_a_provider(monkeypatch):
    with ScriptedModel(["hi"], api_keys=["its-key"]) as fake:
        monkeypatch.setenv("AGENT_API_BASE", fake.base_url + "/")
        monkeypatch.setenv("AGENT_API_KEY", "its-key")
        models = catalog()
        await models.warm()
        await models.chain(["qwen3:8b"]).pick().complete(question(), Heard())
        await models.close()
        assert fake.requests[0].model == "qwen3:8b"
    assert models.resolve("qwen3:8b") is models.resolve("agent:qwen3:8b")
    assert models.resolve("ollama:qwen3").name == "ollama:qwen3"


@pytest.mark.parametrize(
    ("providers", "models", "cause"),
    [
        ({"mine": {}}, {}, "providers.mine: give a base_url"),
        ({"mine": {"preset": "opnai"}}, {}, "providers.mine.preset"),
        ({"a:b": {"preset": "vllm"}}, {}, "a name may hold only"),
        ({}, {"gpt-5": {}}, 'models."gpt-5"'),
    ],
)
def test_a_bad_section_is_named(providers, models, cause):
    with pytest.raises(ConfigError, match=cause):
        catalog(providers, models)


@pytest.mark.parametrize(
    "section",
    [
        {"base_url": "localhost:8080"},
        {"base_url": "http://me:hunter2@localhost"},
        {"base_url": "http://localhost:99999"},
        {"api_keys": ["hunter2\nx: y"]},
        {"headers": {"a b": "hunter2"}},
        {"idle_seconds": 0},
        {"quirks": {"typo": True}},
    ],
)
def test_a_bad_value_is_named_without_its_secret(section):
    with pytest.raises(ConfigError, match=next(iter(section))) as raised:
        validate(ProviderSettings, section, "turnwire.toml")
    assert "hunter2" not in str(raised.value)


def test_a_models_section_beats_its_providers_and_that_beats_the_price_list():
    providers = {"openai": {"api_keys": ["k"]}, "small": {"preset": "openai", "api_keys": [], "context_window": 9}}
    models = catalog(providers, {"small:gpt-5": {"context_window": 5, "leak_check": False}})
    names = ("small:gpt-5", "small:gpt-4.1", "openai:gpt-5", "vllm:openai/gpt-oss-20b")
    assert [models.resolve(name).context_window for name in names] == [5, 9, 400_000, 128_000]
    assert [models.resolve(name).checks_leaks for name in names] == [False, False, True, True]


def test_prices_come_from_the_list_and_from_overrides():
    overrides = {"vllm:paid": {"input_price": 0.1, "output_price": "2"}, "openai:gpt-4o": {"output_price": 0}}
    models = catalog({"openai": {"api_keys": ["k"]}}, overrides)
    usage = ModelReport(pb.Usage(input_tokens=1000, output_tokens=100, cache_read_tokens=400))
    assert models.resolve("vllm:paid").cost(usage) == Decimal("0.0003")
    assert models.resolve("openai:gpt-4o").cost(usage) == Decimal("0.002")
    assert models.resolve("openai:gpt-4o").cost(ModelReport(pb.Usage(input_tokens=8, cache_read_tokens=99))) == Decimal(
        "0.00001"
    )
    for name in ("vllm:gpt-4o", "openai:unheard-of"):
        assert (models.resolve(name).priced, models.resolve(name).cost(usage)) == (False, None)


@pytest.mark.parametrize("input_tokens", [5000, 900_000])
def test_our_sum_equals_that_of_genai_prices_for_every_model_of_a_preset(input_tokens):
    from genai_prices import Usage
    from genai_prices.data import providers

    counts = {"input_tokens": input_tokens, "output_tokens": 700, "cache_read_tokens": 300, "cache_write_tokens": 200}
    sellers = [provider for provider in providers if provider.id in {p.get("price_list") for p in PRESETS.values()}]
    assert len(sellers) == len(VARIABLES)
    for seller in sellers:
        for listing in seller.models:
            moment = datetime.fromtimestamp(SetClock.time, UTC)
            usage = Usage(**counts, cache_write_1h_tokens=50)
            for terms in ({}, *(variant.when for variant in listing.price_variants or ())):
                theirs = listing.calc_price(usage, seller, genai_request_timestamp=moment, price_context=terms)
                report = ModelReport(pb.Usage(**counts), hour_cache_write_tokens=50, price_terms=terms)
                ours = Prices(listing, ProviderSettings(), ModelSettings()).cost(report, SetClock.time)
                assert ours == theirs.total_price, (listing.id, terms)


def test_prices_are_not_loaded_until_a_provider_could_use_them():
    program = (
        "import asyncio, sys; from turnwire_server.models.routing.catalog import Models, Clock;"
        "models = Models({}, {}, Clock()); asyncio.run(models.warm()); models.resolve('ollama:m');"
        "print('genai_prices' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
