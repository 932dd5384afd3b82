"""Model profiles: what each model takes. The facts are in two tables, and a model's config overrides them."""

import re
import tomllib
from datetime import date
from functools import cache
from importlib.resources import files
from typing import Any, Literal, NamedTuple

from pydantic import PositiveInt

from turnwire_server.schemas.dialects import Dialect
from turnwire_server.util.settings import Settings

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ImageType = Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
TakesFiles = bool | Literal["until-refused"]
"""If it is not known, files are sent, and a refusal of the first ones is taken for a no."""

_ARN_BEFORE_MODEL = re.compile(r"^arn:[^/]*:(inference-profile|foundation-model)/")
_HOSTS_ADDITIONS = re.compile(r"^(.*/)?([a-z-]+\.)?(anthropic|openai)\.|^.*/|-v\d+(:\d+)?$|:[a-z]+$|@default$")
_SNAPSHOT = re.compile(r"-(\d{4}-?\d\d-?\d\d|\d\d-\d{4}|\d\d-\d\d|00\d|latest)$")


class ModelProfile(Settings):
    """What one model takes. The defaults are assumed of a model that is not listed."""

    base_model: str = ""
    """The name under which its profile and prices are found. A deployment's name or an ARN may hide it."""
    context_window: PositiveInt | None = None
    """In tokens. Most models have theirs in the price list."""
    default_output_tokens: PositiveInt = 4096
    """The cap on a reply where the API demands one and nobody has set one."""
    output_limit: PositiveInt | None = None
    """The highest cap on a reply that it takes, in tokens."""
    retires: date | None = None
    """The day on which its host has said that it shuts down."""

    takes_images: TakesFiles = "until-refused"
    image_types: tuple[ImageType, ...] = ("image/png", "image/jpeg", "image/gif", "image/webp")
    max_image_side: PositiveInt = 8000
    """In pixels."""
    max_image_bytes: PositiveInt = 15_000_000
    max_images: PositiveInt = 100
    """In one request."""
    takes_pdfs: TakesFiles = "until-refused"
    max_pdf_bytes: PositiveInt = 20_000_000
    max_pdf_pages: PositiveInt = 100
    max_media_bytes: PositiveInt = 22_000_000
    """All the images and PDFs of one request, before base64 makes them a third larger."""

    efforts: tuple[Effort, ...] | None = None
    """Its levels of reasoning. Empty if it does not reason. None if unknown, and then any level is passed on."""
    reasons_by_default: bool = False
    effort_with_tools: Literal["any", "none", "default"] = "any"
    """The effort that it takes in a request with tools. With "default", it reasons there only if none is named."""
    takes_temperature: bool | Literal["unless-reasoning"] | None = None
    """None, if unknown, counts as true."""
    thinking: Literal["budget", "adaptive"] = "budget"
    """How the Messages API asks it to think."""
    binds_thinking: bool = False
    """Its thinking is valid only after the very instructions, tools and messages that it followed."""

    max_tools: PositiveInt = 128
    """In one request. Past it, a run has tool search."""
    schema_dialect: Dialect = "standard"
    """How tools' schemas are rewritten for it."""
    enforces_schema: bool = True
    """It can be held to an output schema, if its provider has the quirk `enforce_schema`."""
    cache_breakpoints: bool = False
    """It shares a prefix between conversations only if the end of the prefix is marked."""
    instructions_as_message: bool = False
    """It leaves the `instructions` of a Responses request outside the cached prefix."""
    template_opens_thinking: bool = False
    """Its prompt ends with `<think>`, so a server that leaves reasoning in the text gives only the closing tag."""
    searches_web: bool = True
    """Its provider can search the web for it, on an API that has such a tool."""
    leak_check: bool | None = None


class _ProfileRow(NamedTuple):
    """Facts, and the models that they hold for."""

    pattern: re.Pattern[str]
    api: str | None
    host: str | None
    facts: dict[str, Any]


def profile_for(model_id: str, api: str, overrides: ModelProfile, cloud: str | None = None) -> ModelProfile:
    """Every row that matches, in order, and then what the config sets."""
    base_model = _ARN_BEFORE_MODEL.sub("", overrides.base_model or model_id)
    host = _host(base_model, cloud)
    facts: dict[str, Any] = {"retires": _shutdown(base_model, host)}
    name = _with_dashes(base_model)
    for row in _rows():
        if row.api in (None, api) and row.host in (None, host) and row.pattern.search(name):
            facts |= row.facts
    configured = overrides.model_dump(include=set(ModelProfile.model_fields), exclude_unset=True, exclude_none=True)
    return ModelProfile(**facts | configured | {"base_model": base_model})


def makers_name(model_id: str) -> str:
    """A model's name without what a cloud or a gateway adds to it, and with dashes for dots."""
    return _with_dashes(_HOSTS_ADDITIONS.sub("", model_id.lower()).replace("@", "-"))


def _with_dashes(name: str) -> str:
    """Gateways write "claude-opus-4.7" for "claude-opus-4-7", so the table knows only dashes."""
    return name.lower().replace(".", "-")


def _host(model_id: str, cloud: str | None) -> str:
    """Who runs the model. Behind a gateway, only a cloud's way of spelling the name shows that."""
    if cloud:
        return cloud.removesuffix("-mantle")
    if re.search(r"\b(anthropic|openai)\.", model_id):
        return "bedrock"
    return "vertex" if "@" in model_id else "maker"


def _shutdown(model_id: str, host: str) -> date | None:
    days = _shutdowns()[host]
    name = makers_name(model_id)
    return days.get(name) or days.get(_SNAPSHOT.sub("", name))


@cache
def _rows() -> list[_ProfileRow]:
    rows = _read("profiles.toml")["profile"]
    return [_ProfileRow(re.compile(row.pop("match")), row.pop("api", None), row.pop("host", None), row) for row in rows]


@cache
def _shutdowns() -> dict[str, dict[str, date]]:
    """By host, and then by model."""
    return {
        host: {_with_dashes(name): date.fromisoformat(day) for day, names in days.items() for name in names}
        for host, days in _read("shutdowns.toml").items()
    }


def _read(file: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(file).read_text("utf-8"))
