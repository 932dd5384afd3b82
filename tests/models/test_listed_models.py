"""The profiles and shutdowns are held to the providers' packages, and the models that we name to both."""

import ast
import inspect
import re
import subprocess
from datetime import date, datetime
from functools import cache
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from genai_prices.data_snapshot import get_snapshot

from tests.models.harness import catalog, question
from turnwire.testing import Request
from turnwire_server.context.compaction import CompactionSettings, threshold
from turnwire_server.models import presets
from turnwire_server.models.fitting.fitter import RequestFitter
from turnwire_server.models.profiles import Effort, makers_name, profile_for
from turnwire_server.models.routing.api_client import ADAPTERS
from turnwire_server.models.settings import ModelSettings, ProviderSettings
from turnwire_server.session.record_pb2 import Reduction

ROOT = Path(__file__).parents[2]
ALWAYS = "low medium high xhigh max"
OPTIONAL = f"none {ALWAYS}"

# By its efforts, whether it reasons unasked and its output limit: each current model whose facts have been looked up.
# None is unknown, or of no use for that family. The table's patterns match a new model too, perhaps wrongly, so one
# that a package gains must be added here.
CHECKED = {
    (f"none minimal {ALWAYS}", False, 64_000): "claude-haiku-4-5",
    ("none low medium high max", False, 128_000): "claude-opus-4-6 claude-sonnet-4-6",
    (OPTIONAL, False, 128_000): "claude-opus-4-7 claude-opus-4-8",
    (OPTIONAL, True, 128_000): """claude-opus-5 claude-sonnet-5 claude-haiku-5-5
        gpt-5.6-sol gpt-5.6-terra gpt-5.6-luna gpt-5.6-cyber gpt-6-sol gpt-6-luna gpt-6.1-terra
        gpt-6-luna-healthcare gpt-6.1-terra-healthcare""",
    (ALWAYS, True, 128_000): """claude-opus-5-5 claude-opus-5-6 claude-sonnet-5-5 claude-sonnet-5-6
        claude-fable-5 claude-fable-5-1 claude-fable-5-2 claude-mythos-5 claude-mythos-5-1 claude-mythos-5-2
        gpt-6-astra gpt-6.1-sol gpt-6.2-sol gpt-6.2-astra gpt-6.3-astra gpt-6-rosalind gpt-6.2-astra-law
        gpt-6.3-astra-law gpt-6-astra-healthcare gpt-6.1-sol-healthcare gpt-6.2-sol-healthcare
        gpt-6.2-astra-healthcare gpt-6.3-astra-healthcare""",
    ("none low medium high xhigh", False, 128_000): "gpt-5.2 gpt-5.4 gpt-5.4-mini",
    ("none low medium high xhigh", True, 128_000): "gpt-5.5",
    ("medium high xhigh", True, 128_000): "gpt-5.2-pro gpt-5.5-pro",
    (None, True, 128_000): "gpt-6-cyber",
    (None, True, None): "gpt-daybreak-blue-latest gpt-daybreak-red-latest gpt-rosalind-research",
    ("minimal low medium high", None, 65_536): """gemini-3-flash-preview gemini-3.5-flash gemini-3.5-flash-lite
        gemini-3.6-flash""",
    ("low medium high", None, 65_536): "gemini-3.1-pro-preview gemini-3.7-flash gemini-3.8-flash",
    ("low medium high", None, None): "gemini-4-carbon grok-4.5 mistral-large-4",
    ("low medium high xhigh", None, None): "gemini-4-hydrogen gemini-4-neon grok-4.6 grok-4.7",
    ("none low medium high", None, None): """grok-4.3 grok-4-0709 grok-4-fast-reasoning grok-4-fast-non-reasoning
        grok-4-1-fast-reasoning grok-4-1-fast-non-reasoning""",
    ("none high", None, None): "mistral-small-latest mistral-small-2603 mistral-medium-latest mistral-medium-3-5",
    ("", None, None): "grok-4.20 grok-4.20-multi-agent-0309 mistral-large-2512 mistral-medium-3-1",
}
FACTS = {name: facts for facts, names in CHECKED.items() for name in names.split()}
NEVER_EXISTED = {"gpt-5.1-mini"}
"""The `openai` package lists it, and says so."""
FROM_THE_PRICE_LIST = {
    "anthropic": r"claude-[a-z]+-\d.*",
    "google": r"gemini-[3-9](?!.*(image|live|tts|transcribe)).*",
    "x-ai": r"grok-[4-9].*",
    "mistral": r"mistral-(small|medium|large)-(latest|2[5-9]\d\d|\d(-\d)?)",
}
"""Of each seller's models, the recent ones that an agent can use."""
PLACES = ("README.md", "docs", "examples", "deploy", "client", "server", "proto", "scripts", "bench")
TABLES = ("models/profiles.toml", "models/shutdowns.toml", "testing/model_limits.py")
LOCAL = {"ollama", "vllm", "llamacpp", "claude-cli"}
HOSTED = "|".join((presets.PRESETS | presets.CLOUD_PRESETS).keys() - LOCAL)
WITH_PROVIDER = re.compile(rf"(?<![\w:-])({HOSTED}):([a-z][\w.:/@-]*\w)")
BARE = re.compile(r"(?<![\w:/.@-])((?:[a-z]+[./])*(?:claude-[a-z]+|gpt|gemini|grok)-\d(?:[\w.:@-]*\w)?)(?![\w\[(\\])")


def profile(name, api="openai-chat", cloud=None):
    return profile_for(name, api, ModelSettings(), cloud)


def api_of(name):
    return {"claude": "anthropic", "gpt": "openai-responses"}.get(name.partition("-")[0], "openai-chat")


def literals(annotation):
    return [annotation] if isinstance(annotation, str) else [x for each in get_args(annotation) for x in literals(each)]


def price_list(seller):
    return next(provider.models for provider in get_snapshot().providers if provider.id == seller)


@cache
def listed():
    from anthropic.types import Model
    from openai.types import ResponsesModel

    priced = (
        model.id
        for seller, pattern in FROM_THE_PRICE_LIST.items()
        for model in price_list(seller)
        if re.fullmatch(pattern, model.id)
    )
    return {*literals(Model), *literals(ResponsesModel), *priced} - NEVER_EXISTED


def announced_shutdowns():
    from anthropic.resources.messages import DEPRECATED_MODELS
    from openai.types.shared import chat_model, responses_model

    days = {
        name: datetime.strptime(re.sub(r"\w\w,", "", day) + " +0000", "%B %d %Y %z").date()
        for name, day in DEPRECATED_MODELS.items()
    }
    # OpenAI gives its days only in the text under each list.
    statements = [
        each for module in (chat_model, responses_model) for each in ast.parse(inspect.getsource(module)).body
    ]
    text = " ".join(" ".join(each.value.value.split()) for each in statements if isinstance(each, ast.Expr))
    for names, note in re.findall(r'- ((?:"[^"]+",? ?)+): ([^"]*)', text):
        for name in set(re.findall(r'"([^"]+)"', names)) - NEVER_EXISTED:
            days[name] = date.fromisoformat(re.search(r"\d{4}-\d\d-\d\d", note)[0])
    return days


def test_every_listed_model_is_retiring_or_has_been_checked():
    current = {re.sub(r"-\d{4}-?\d\d-?\d\d$", "", name) for name in listed() if not profile(name).retires}
    assert current == FACTS.keys()


def test_the_table_gives_each_checked_model_its_facts():
    def facts(name):
        found = profile(name, api_of(name))
        efforts = None if found.efforts is None else " ".join(found.efforts)
        return efforts, found.reasons_by_default if name.startswith(("claude", "gpt")) else None, found.output_limit

    assert {name: facts(name) for name in FACTS} == FACTS


def test_the_table_knows_the_efforts_that_the_packages_do():
    from anthropic.types import OutputConfigParam
    from openai.types import ReasoningEffort

    assert set(literals(ReasoningEffort)) == set(literals(Effort))
    assert set(literals(get_type_hints(OutputConfigParam)["effort"])) == set(ALWAYS.split())


def test_every_shutdown_in_the_packages_is_in_the_table():
    announced = announced_shutdowns()
    assert {name.partition("-")[0] for name in announced} >= {"claude", "gpt"}
    assert {name: profile(name).retires for name in announced} == announced


def test_every_model_that_the_price_list_has_deprecated_has_its_day():
    deprecated = {
        model.id for seller in ("anthropic", "openai", "google") for model in price_list(seller) if model.deprecated
    }
    # The first takes no tools, and the second stands for several previews, each with a day of its own.
    assert {name for name in deprecated if not profile(name).retires} == {
        "gemini-2.5-flash-image",
        "gemini-2.5-flash-preview",
    }


def test_every_claude_has_a_window_and_the_table_contradicts_no_price_list():
    windows = {model.id: model.context_window for model in price_list("anthropic")}
    for name in (name for name in FACTS if name.startswith("claude")):
        assert len({windows.get(name), profile(name).context_window} - {None}) == 1, name


@pytest.mark.parametrize("name", ["claude-3-7-sonnet-latest", "claude-sonnet-4-0", "claude-opus-4-1"])
def test_an_older_claudes_default_cap_fits_beside_all_the_input_that_compaction_allows(name):
    window = next(model.context_window for model in price_list("anthropic") if model.id == name)
    assert threshold(window, CompactionSettings()) + profile(name).default_output_tokens <= window


@pytest.mark.parametrize("api", ADAPTERS)
async def test_the_strict_fake_takes_every_checked_model_with_any_settings(api):
    for name in (name for name in FACTS if FACTS[name][0] is not None and api in (api_of(name), "openai-chat")):
        adapter = ADAPTERS[api](f"p:{name}", ProviderSettings(api=api), ModelSettings())
        for effort in (None, *literals(Effort)):
            asked = question()
            asked.reasoning_effort, asked.temperature, asked.max_output_tokens = effort, 0.2, 1_000_000
            body = adapter.body(await RequestFitter(name, adapter.profile, Reduction()).fit(asked))
            assert Request(api, adapter.headers(""), body, None).problems == [], (name, effort)


@pytest.mark.parametrize(
    ("name", "cloud", "day"),
    [
        ("claude-opus-4-5", None, "2027-01-22"),
        ("anthropic/claude-opus-4.5", None, "2027-01-22"),
        ("anthropic/claude-opus-4.5:nitro", None, "2027-01-22"),
        ("claude-opus-4-5@20251101", "vertex", "2027-01-22"),
        ("us.anthropic.claude-opus-4-5-20251101-v1:0", "bedrock", "2027-05-23"),
        ("bedrock/us.anthropic.claude-opus-4-5-20251101-v1:0", None, "2027-05-23"),
        (
            "arn:aws:bedrock:us-east-1::foundation-model/anthropic.claude-opus-4-1-20250805-v1:0",
            "bedrock",
            "2027-01-08",
        ),
        ("openai/gpt-5-mini", None, "2026-12-11"),
        ("gpt-5-mini", "azure", "2027-07-13"),
        ("google/gemini-2.5-pro", None, "2026-12-01"),
        ("google/gemini-2.5-pro", "vertex", "2026-10-20"),
        ("gemini-2.5-flash-lite", None, "None"),
        ("anthropic.claude-opus-4-6-v1", "bedrock-mantle", "None"),
    ],
)
def test_a_shutdown_is_that_of_the_host_under_its_spelling(name, cloud, day):
    assert str(profile(name, cloud=cloud).retires) == day


def test_a_cloud_is_warned_of_its_own_shutdown():
    azure = {"preset": "azure", "base_url": "http://127.0.0.1:1/v1", "api_keys": ["key"]}
    assert "is on 2027-07-13" in catalog({"p": azure}).resolve("p:gpt-5-mini").warnings[-1]


@pytest.mark.parametrize(
    ("name", "cloud", "enforces_schema", "cache_breakpoints"),
    [
        ("claude-opus-5-6", None, True, True),
        ("claude-sonnet-4-20250514", None, False, True),
        ("claude-haiku-4-5@20251001", "vertex", True, True),
        ("claude-sonnet-4@20250514", "vertex", False, True),
        ("claude-opus-5-5", "vertex", True, True),
        ("eu.anthropic.claude-sonnet-4-6", "bedrock", True, True),
        ("us.anthropic.claude-opus-4-1-20250805-v1:0", "bedrock", False, True),
        ("global.anthropic.claude-fable-5-2", "bedrock", False, True),
        ("claude-opus-5-5", "bedrock-mantle", False, True),
        ("gpt-5.5", None, True, False),
        ("gpt-5.6-sol", None, True, True),
        ("openai.gpt-6.2-sol", "bedrock-mantle", True, True),
        ("gpt-4-1106-preview", None, False, False),
        ("gemini-2.5-flash-lite", None, False, False),
        ("google/gemini-3.8-flash", "vertex", True, False),
        ("gemini-4-neon", None, True, False),
        ("gemma-4-31b-it", None, False, False),
        ("grok-4.7", None, True, False),
        ("grok-3-mini", None, False, False),
    ],
)
def test_which_models_enforce_a_schema_and_take_breakpoints(name, cloud, enforces_schema, cache_breakpoints):
    found = profile(name, cloud=cloud)
    assert (found.enforces_schema, found.cache_breakpoints) == (enforces_schema, cache_breakpoints)


def unfit_names(text):
    """The hosted models in a text that no package lists, or that have a day of shutdown, however far off."""
    known = {makers_name(name) for name in listed()}
    unfit = {}
    for provider, name in [*WITH_PROVIDER.findall(text), *(("", name) for name in BARE.findall(text))]:
        cloud = presets.CLOUD_PRESETS.get(provider, {}).get("cloud")
        if profile(name, cloud=cloud).retires or profile(makers_name(name)).retires:
            unfit[name] = "retires"
        elif makers_name(name) not in known:
            unfit[name] = "unknown"
    return unfit


def test_docs_examples_and_defaults_name_only_current_models():
    tracked = subprocess.run(
        ["git", "grep", "-Il", "", "--", *PLACES], cwd=ROOT, capture_output=True, text=True, check=True
    )
    texts = {
        path: (ROOT / path).read_text("utf-8") for path in tracked.stdout.splitlines() if not path.endswith(TABLES)
    }
    assert WITH_PROVIDER.search(texts["server/turnwire_server/cli/init/template/turnwire.toml.txt"])
    assert {path: unfit for path, text in texts.items() if (unfit := unfit_names(text))} == {}


@pytest.mark.parametrize(
    ("text", "unfit"),
    [
        ('default_model = "openai:gpt-5-mini"', {"gpt-5-mini": "retires"}),
        ("as in `vertex-gemini:google/gemini-2.5-pro`.", {"google/gemini-2.5-pro": "retires"}),
        ("--model vertex:claude-haiku-4-5@20251001", {"claude-haiku-4-5@20251001": "retires"}),
        ("such as `anthropic.claude-opus-4-5`", {"anthropic.claude-opus-4-5": "retires"}),
        ("Try anthropic:claude-sonet-4-6.", {"claude-sonet-4-6": "unknown"}),
        ("Try gpt-6.9-sol.", {"gpt-6.9-sol": "unknown"}),
        ("`bedrock:eu.anthropic.claude-sonnet-4-6`, `ollama:anything` or GPT-5", {}),
    ],
)
def test_a_retiring_or_unknown_name_in_a_doc_is_found(text, unfit):
    assert unfit_names(text) == unfit
