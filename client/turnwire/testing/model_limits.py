"""What particular models refuse. A name that is not known here is refused only too many tools."""

import re
from collections.abc import Mapping
from typing import TypeVar

from turnwire.testing.conversation import Conversation, Json

Fact = TypeVar("Fact")

# In each table, the first pattern that matches the start of a model's name counts.
_EFFORTS = {
    r"gpt-[34]|grok-4\.20|ministral-|codestral-|mistral-large-2": "",
    r"o[134]\b": "low medium high",
    r"gpt-5\.[245]-pro": "medium high xhigh",
    r"gpt-5\.1(-20|$)": "none low medium high",
    r"gpt-5\.[2-5]": "none low medium high xhigh",
    r"gpt-6(-astra|\.1-sol|\.[23]-)": "low medium high xhigh max",
    r"gpt-(5\.6|6-sol|6-luna|6\.1-terra)": "none low medium high xhigh max",
    r"claude-[a-z]+-4-6": "none low medium high max",
    r"claude-[a-z]+-(4-[78]|5)": "none low medium high xhigh max",
    r"gemini-(3\.[78]-flash|3\.1-pro|4-carbon)|grok-4\.5|mistral-large-(4|latest)": "low medium high",
    r"gemini-4-(hydrogen|neon)|grok-4\.[67]": "low medium high xhigh",
    r"grok-4\.3": "none low medium high",
    r"mistral-(small|medium)-latest": "none high",
}
_OUTPUT_LIMITS = {
    r"claude-[a-z]+-4-5": 64_000,
    r"claude-[a-z]+-(4-[678]|5)|gpt-(5\.|6)": 128_000,
    r"gemini-3": 65_536,
}
_TOOL_LIMITS = {r"gemini-": 512, r"grok-": 200, r"": 128}
"""On OpenAI's two APIs."""
_GPT_THAT_REASONS = re.compile(r"o[134]\b|gpt-[56](?!-chat)")
_REASONS_ONLY_IF_ASKED = re.compile(r"gpt-5\.[1-4](?!-pro|-chat)")
_TAKES_NO_TEMPERATURE = re.compile(r"claude-[a-z]+-(4-[78]|5)")
_BEDROCK_PREFIX = re.compile(r"([a-z-]+\.)?(anthropic|openai)\.")


def check(api: str, body: Json, into: Conversation) -> None:
    on_bedrock = _BEDROCK_PREFIX.match(body["model"])
    model = body["model"][on_bedrock.end() :] if on_bedrock else body["model"].removeprefix("google/")
    effort = body.get("reasoning_effort") or (body.get("reasoning") or body.get("output_config") or {}).get("effort")
    if effort and (efforts := _look_up(_EFFORTS, model)) is not None:
        into.require(effort in efforts.split(), f"Unsupported value: '{effort}' is not supported with this model.")
    if limit := _look_up(_OUTPUT_LIMITS, model):
        for key in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
            into.check_range(body, key, 1, limit)
    if api != "anthropic" and (most := _look_up(_TOOL_LIMITS, model)):
        count = len(body.get("tools", ()))
        expected = f"Expected an array with maximum length {most}, but got an array with length {count} instead."
        into.require(count <= most, f"Invalid 'tools': array too long. {expected}")
    is_reasoning = effort != "none" if effort else not _REASONS_ONLY_IF_ASKED.match(model)
    if _TAKES_NO_TEMPERATURE.match(model) or (is_reasoning and _GPT_THAT_REASONS.match(model)):
        into.require(body.get("temperature", 1) == 1, "Unsupported parameter: 'temperature' with this model.")
    if on_bedrock:
        can_search = re.match(r"gpt-[56]", model)
        into.require(can_search or not into.provider_tools, "Tool type 'web_search' is not supported for this model.")
    elif api == "openai-chat" and re.match(r"gpt-(5\.[456]|6)", model):
        into.require(effort != "max", "Unsupported value: 'max' is not supported in /v1/chat/completions.")
        has_default_effort = model.startswith("gpt-5.5") and not effort
        into.require(
            not (into.tools and is_reasoning) or has_default_effort,
            f"Function tools with reasoning_effort are not supported for {model} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        )


def _look_up(table: Mapping[str, Fact], model: str) -> Fact | None:
    return next((fact for pattern, fact in table.items() if re.match(pattern, model)), None)
