"""Model profiles: what each model takes. The facts are in profiles.toml, and a model's config overrides them."""

import re
import tomllib
from datetime import date
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from pydantic import PositiveInt

from turnwire_server.util.settings import Settings

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ImageType = Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
TakesFiles = bool | Literal["until-refused"]
"""If it is not known, files are sent, and a refusal of the first ones is taken for a no."""


class ModelProfile(Settings):
    """What one model takes. The defaults are assumed of a model that is not listed."""

    context_window: PositiveInt | None = None
    """In tokens. Most models have theirs in the price list."""
    default_output_tokens: PositiveInt = 4096
    """The cap on a reply where the API demands one and nobody has set one."""
    retires: date | None = None
    """The day on which its maker has said that it shuts down."""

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
    takes_temperature: bool | Literal["unless-reasoning"] | None = None
    """None, if unknown, counts as true."""
    thinking: Literal["budget", "adaptive"] = "budget"
    """How the Messages API asks it to think."""
    binds_thinking: bool = False
    """Its thinking is valid only after the very instructions, tools and messages that it followed."""

    schema_dialect: Literal["standard", "anthropic", "basic"] = "standard"
    """How tools' schemas are rewritten for it."""
    enforces_schema: bool = True
    """It can be held to an output schema, if its provider has the quirk `enforce_schema`."""
    cache_breakpoints: bool = False
    """It shares a prefix between conversations only if the end of the prefix is marked."""
    instructions_as_message: bool = False
    """It leaves the `instructions` of a Responses request outside the cached prefix."""
    template_opens_thinking: bool = False
    """Its prompt ends with `<think>`, so a server that leaves reasoning in the text gives only the closing tag."""
    leak_check: bool | None = None


def profile_for(model_id: str, api: str, overrides: ModelProfile) -> ModelProfile:
    """Every row that matches, in order, and then what the config sets."""
    facts: dict[str, Any] = {}
    # Gateways write "claude-opus-4.7" for "claude-opus-4-7", so the table knows only dashes.
    name = model_id.lower().replace(".", "-")
    for pattern, only_on, row in _table():
        if only_on in (None, api) and pattern.search(name):
            facts |= row
    configured = overrides.model_dump(include=set(ModelProfile.model_fields), exclude_unset=True, exclude_none=True)
    return ModelProfile(**facts | configured)


@cache
def _table() -> list[tuple[re.Pattern[str], str | None, dict[str, Any]]]:
    """Each row's pattern, the one API that it is for if any, and its facts."""
    rows = tomllib.loads(files(__package__).joinpath("profiles.toml").read_text("utf-8"))["profile"]
    return [(re.compile(row.pop("match")), row.pop("api", None), row) for row in rows]
