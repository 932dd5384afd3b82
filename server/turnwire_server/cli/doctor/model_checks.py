"""Doctor's check of each model: it is asked to call a tool, and is then given the result."""

import asyncio
import time
from contextlib import suppress

import httpx

from turnwire import v1 as pb
from turnwire_server.cli.doctor.findings import Finding
from turnwire_server.cli.doctor.setup_checks import config_problems
from turnwire_server.config import Config
from turnwire_server.models.fitting.fitter import RequestFitter
from turnwire_server.models.interface import ModelError, ModelRequest, Reply, ToolSpec, Turn
from turnwire_server.models.keys.pool import Key
from turnwire_server.models.routing.catalog import Models
from turnwire_server.models.routing.model import Model
from turnwire_server.session.content import calls_of, text_of
from turnwire_server.session.model_reports import ModelReport
from turnwire_server.session.record_pb2 import Reduction
from turnwire_server.util.clock import Clock
from turnwire_server.util.errors import ConfigError, Refused
from turnwire_server.util.ids import new_id

REPLY_SECONDS = 120
LISTING_SECONDS = 5
_TOOL = ToolSpec(
    "get_weather",
    "Gets the current weather in a city.",
    '{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]}',
)
_QUESTION = Turn("user", [pb.Block(text="What is the weather in Paris? Use the tool.")])
_GREETING = Turn("user", [pb.Block(text="Say OK.")])
_ADVICE = {
    pb.FAILURE_CAUSE_AUTH: "Check the key or credentials of providers.{provider}, and that they may use this model.",
    pb.FAILURE_CAUSE_QUOTA: "Add credit to the account, or raise its spending limit.",
    pb.FAILURE_CAUSE_CAPACITY: "The provider is busy or failing. Try again later, and consider fallback_models.",
    pb.FAILURE_CAUSE_NOT_FOUND: "Check the model's name, and the path in providers.{provider}.base_url.",
    pb.FAILURE_CAUSE_TRANSPORT: "Check that its server is up, and the address in providers.{provider}.base_url.",
    pb.FAILURE_CAUSE_TIMEOUT: "Check providers.{provider}.base_url and any proxy. A local model may still be loading.",
    pb.FAILURE_CAUSE_BAD_RESPONSE: "Check base_url and api in providers.{provider}. Another service may be there.",
    pb.FAILURE_CAUSE_INVALID_REQUEST: "Check the model's name, and api, quirks and extra_body in providers.{provider}.",
}


async def check_models(config: Config, asked: list[str] | None) -> list[Finding]:
    """Checks the models `asked` for, or else all that the config names."""
    try:
        models = Models(config.providers, config.models, Clock())
    except ConfigError as error:
        return config_problems(error)
    if not (names := list(dict.fromkeys(asked or _named_in(config)))):
        return [Finding("warning", "models", "the config names none", "Pass --model PROVIDER:NAME to try one.")]
    try:
        await models.warm()
        return [each for found in await asyncio.gather(*(_check(models, name) for name in names)) for each in found]
    finally:
        await models.close()


def _named_in(config: Config) -> list[str]:
    names = [config.default_model, *config.models]
    for agent in config.agents.values():
        names += [agent.model, *agent.fallback_models, agent.auxiliary_model]
    with suppress(ConfigError):  # The check of the config reports it.
        for workflow in config.load_workflows().values():
            names += [str(step.agent.get("model", "")) for step in workflow.steps if isinstance(step.agent, dict)]
    return [name for name in names if name]


async def _check(models: Models, name: str) -> list[Finding]:
    subject = f"model {name}"
    try:
        model = models.resolve(name, "model")
    except Refused as refusal:
        return [Finding("problem", subject, str(refusal).removeprefix("model: "))]
    first_key, *other_keys = model.pool.keys
    try:
        finding = await _round_trip(model, first_key, subject)
        findings = [await _ignored_name(models, model, subject) or finding]
    except ModelError as error:
        findings = [_failed(model, subject, error)]
    for number, key in enumerate(other_keys, 2):
        try:
            await _ask(model, key, [_GREETING])
        except ModelError as error:
            findings.append(_failed(model, f"{subject}, key {number}", error))
    works = findings[0].verdict == "ok"
    return findings + [Finding("warning", subject, warning) for warning in model.warnings if works]


async def _round_trip(model: Model, key: Key, subject: str) -> Finding:
    began = time.monotonic()
    reply = await _ask(model, key, [_QUESTION], _TOOL)
    if not (calls := calls_of(reply.content)):
        detail = f"it answered without calling the tool: {text_of(reply.content)[:200]!r}"
        advice = f'Turn on tool calls in its server, or set tool_protocol = "text" in [models."{model.name}"].'
        return Finding("problem", subject, detail, advice)
    results = []
    for call in calls:
        call.call_id = new_id("call")
        result = pb.ToolResult(call_id=call.call_id, tool_name=call.tool_name, status=pb.TOOL_STATUS_OK)
        result.content.add(text="Sunny, 21 degrees.")
        results.append(pb.Block(tool_result=result))
    turns = [_QUESTION, Turn("assistant", reply.content, model.name), Turn("user", results)]
    answer = await _ask(model, key, turns, _TOOL)
    if not (text_of(answer.content).strip() or calls_of(answer.content)):
        advice = "Check its server's chat template, or try another model."
        return Finding("problem", subject, "it called the tool, but said nothing after the result", advice)
    return Finding("ok", subject, f"it called a tool and took the result, in {time.monotonic() - began:.1f} s")


async def _ignored_name(models: Models, model: Model, subject: str) -> Finding | None:
    """A local server may answer to any name with the one model that it has, so a typo would never show."""
    provider, _, name = model.name.partition(":")
    listed = await _listed_names(model)
    if not listed or name in listed:
        return None
    try:
        # Hosted providers leave aliases out of their lists, but they refuse a name that is made up.
        await _ask(models.resolve(f"{provider}:no-such-model"), model.pool.keys[0], [_GREETING])
    except ModelError:
        return None
    detail = f"its server has no model of this name, and answers with another. It lists {', '.join(listed[:10])}"
    return Finding("problem", subject, detail, f"Name one that it lists, as in {provider}:{listed[0]}.")


async def _listed_names(model: Model) -> list[str]:
    """Empty if the provider has no such list."""
    settings = model.provider_settings
    if settings.cloud or settings.base_url is None:
        return []
    base = httpx.URL(settings.base_url)
    headers = {"authorization": f"Bearer {key}"} if (key := model.pool.keys[0].secret) else {}
    headers |= {name: value.get_secret_value() for name, value in settings.headers.items()}
    try:
        async with asyncio.timeout(LISTING_SECONDS), httpx.AsyncClient() as client:
            response = await client.get(base.copy_with(path=f"{base.path.rstrip('/')}/models"), headers=headers)
        entries = response.json()["data"]
        return list(dict.fromkeys(str(name) for each in entries for name in (each["id"], *each.get("aliases", ()))))
    except (httpx.HTTPError, TimeoutError, ValueError, LookupError, TypeError):
        return []


async def _ask(model: Model, key: Key, turns: list[Turn], *tools: ToolSpec) -> Reply:
    request = await RequestFitter(model.name, model.profile, Reduction()).fit(ModelRequest([], turns, tools))
    try:
        async with asyncio.timeout(REPLY_SECONDS):
            return await model.complete(key, request, _NullListener())
    except TimeoutError:
        raise ModelError(pb.FAILURE_CAUSE_TIMEOUT, f"no whole reply came within {REPLY_SECONDS} s") from None


def _failed(model: Model, subject: str, error: ModelError) -> Finding:
    advice = _ADVICE.get(error.cause, "").format(provider=model.name.partition(":")[0])
    return Finding("problem", subject, str(error).removeprefix(f"{model.name}: "), advice)


class _NullListener:
    """A listener for a reply that nobody watches."""

    def __init__(self) -> None:
        self.report = ModelReport()

    def delta(self, kind: str, block: int, text: str, tool_name: str = "") -> None:
        pass

    def read_on_ticks(self, reader: object) -> bool:
        return False
