"""The `[providers.NAME]` and `[models."provider:name"]` sections of the config."""

import re
from decimal import Decimal
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, PositiveInt, SecretStr, model_validator

from turnwire_server.models.profiles import ModelProfile
from turnwire_server.util import urls
from turnwire_server.util.settings import FilePath, Secret, Settings


def _fits_a_header(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("must be one line of ASCII text, and not empty")
    return SecretStr(text)


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ValueError("this is not the name of an HTTP header")
    return name.lower()


def _web_address(url: str) -> str:
    parts = urls.split(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[^!-~]", url):
        raise ValueError("must be an http:// or https:// address, such as http://127.0.0.1:8080/v1")
    if "@" in parts.netloc:
        raise ValueError("must not hold a password; use api_keys or headers")
    return url


HeaderValue = Annotated[Secret, AfterValidator(_fits_a_header)]
NonZeroSeconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
CooldownSeconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Price = Annotated[Decimal, Field(ge=0)]
Strategy = Literal["fill-first", "round-robin", "least-used"]
ToolProtocol = Literal["native", "text"]


class Quirks(Settings):
    """How a server departs from the plainest form of its API. docs/models.md explains each."""

    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    effort_field: Literal["reasoning_effort", "reasoning"] = "reasoning_effort"
    stream_options: bool = True
    tool_choice_none: bool | None = None
    cache_control: bool | None = None
    prompt_cache_breakpoint: bool = False
    enforce_schema: bool | Literal["without-tools"] = False
    reasoning_summary: bool = True
    pdf_as_image_url: bool = False
    short_call_ids: bool = False
    assistant_after_results: bool = False
    reasoning_content: bool = False
    thought_signatures: bool = False
    bare_400_is_overflow: bool = False
    bare_done_is_end: bool = False


class ProviderSettings(Settings):
    """One of the config's `[providers]`: its API, its address, its keys and its deadlines."""

    preset: str | None = None
    api: Literal["openai-chat", "openai-responses", "anthropic", "claude-cli"] = "openai-chat"
    base_url: Annotated[str, AfterValidator(_web_address)] | None = None
    api_keys: tuple[HeaderValue, ...] = ()
    api_key_file: FilePath | None = None
    """Read for each request, so that another program can replace the key."""
    api_key_command: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Prints a key. It is run again after `api_key_refresh_seconds`, or when the provider refuses the key."""
    api_key_refresh_seconds: NonZeroSeconds = 300
    cloud: Literal["azure", "bedrock", "bedrock-mantle", "vertex"] | None = None
    """Whose way of addressing and authorising requests to follow. The clouds' presets set it."""
    region: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")] | None = None
    project: Annotated[str, Field(pattern=r"^[\w-][\w.:-]*$")] | None = None
    headers: dict[Annotated[str, AfterValidator(_header_name)], HeaderValue] = Field(default_factory=dict)
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    command: Annotated[tuple[str, ...], Field(min_length=1)] = ("claude",)
    quirks: Quirks = Quirks()

    context_window: PositiveInt | None = None
    price_list: str | None = None
    """A provider's id in genai-prices. Without it, `base_url` is looked up there."""
    tool_protocol: ToolProtocol = "native"
    leak_check: bool | None = None

    key_strategy: Strategy = "fill-first"
    max_concurrent_requests: PositiveInt | None = None
    rate_limit_rest_seconds: CooldownSeconds = 30
    auth_rest_seconds: CooldownSeconds = 300
    quota_rest_seconds: CooldownSeconds = 3600

    connect_seconds: NonZeroSeconds = 10
    idle_seconds: NonZeroSeconds = 300
    reply_seconds: NonZeroSeconds = 3600

    @model_validator(mode="after")
    def _has_one_source_of_keys(self) -> Self:
        if sum(map(bool, (self.api_keys, self.api_key_file, self.api_key_command))) > 1:
            raise ValueError("give only one of api_keys, api_key_file and api_key_command")
        return self

    @property
    def uses_cloud_identity(self) -> bool:
        """No key is given, so the cloud's own library finds the credentials."""
        keys = self.api_keys or self.api_key_file or self.api_key_command
        return self.cloud is not None and not keys and not self.headers.keys() & {"authorization", "api-key"}


class ModelSettings(ModelProfile):
    """One model's section: any key of its profile, and these. Prices are US dollars for a million tokens."""

    max_output_tokens: PositiveInt | None = None
    tool_protocol: ToolProtocol | None = None
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    input_price: Price | None = None
    output_price: Price | None = None
    cache_read_price: Price | None = None
    cache_write_price: Price | None = None
    web_search_price: Price | None = None
    """For a thousand searches."""
