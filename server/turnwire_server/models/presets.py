"""Completes a provider's section of the config from its preset and from the environment."""

import os
import tomllib
from importlib.resources import files
from importlib.util import find_spec
from typing import Any, NamedTuple

from turnwire_server.models.settings import ProviderSettings
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.settings import validate

Preset = dict[str, Any]
PRESETS: dict[str, Preset] = tomllib.loads(files(__package__).joinpath("presets.toml").read_text("utf-8"))
CLOUD_PRESETS: dict[str, Preset] = tomllib.loads(files(__package__).joinpath("clouds.toml").read_text("utf-8"))
_LIBRARIES = {"azure": "azure.identity", "bedrock": "botocore", "vertex": "google.auth"}
"""By the name of the extra that installs each."""
_VERTEX_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}
_KEY_SETTINGS = {"api_keys", "api_key_file", "api_key_command"}


class Completed(NamedTuple):
    """A provider's settings in full."""

    settings: ProviderSettings
    lacks: str = ""
    """Why its models cannot be used, in words that follow a model's name. Empty if they can."""


def complete(name: str, section: ProviderSettings) -> Completed:
    """The section's own keys win over the preset's."""
    preset = dict(_preset_for(name, section))
    own = section.model_dump(exclude_unset=True)
    key_variable = preset.pop("key_variable", None)
    lacks = ""
    if key_variable and not _KEY_SETTINGS & own.keys():
        if _variable(key_variable):
            preset["api_keys"] = [f"env:{key_variable}"]
        elif "cloud" not in preset:
            lacks = f"needs a key: set {key_variable} for the server, or providers.{name}.api_keys"
    if "cloud" in preset:
        _locate(name, preset, section)
    merged = preset | own | {"quirks": preset.get("quirks", {}) | own.get("quirks", {})}
    if section.api_key_file or section.api_key_command or ("cloud" in preset and not merged.get("api_keys")):
        # A credential that is fetched anew may be good again at any moment.
        merged.setdefault("auth_rest_seconds", 5)
    settings = validate(ProviderSettings, merged, key_variable if key_variable and "cloud" not in preset else name)
    if settings.base_url is None and settings.api != "claude-cli":
        raise ConfigError(f"providers.{name}: give a base_url or a preset")
    if settings.uses_cloud_identity and settings.cloud in ("bedrock", "bedrock-mantle") and not settings.region:
        raise ConfigError(f"providers.{name}: give its region, or set AWS_REGION")
    return Completed(settings, lacks or _missing_extra(settings))


def unconfigured_cloud(name: str) -> ProviderSettings:
    """A cloud that the config does not name. It works only by a key in its variable.

    Otherwise any caller could spend under the machine's own identity, though the operator never chose that cloud.
    """
    key_variable = CLOUD_PRESETS[name].get("key_variable")
    if not (key_variable and _variable(key_variable)):
        by_key = f"set {key_variable} for the server, or " if key_variable else ""
        raise ConfigError(f"{by_key}add [providers.{name}] to the config to use this machine's own identity")
    settings, lacks = complete(name, ProviderSettings())
    if lacks:
        raise ConfigError(f"it {lacks}")
    return settings


def _preset_for(name: str, section: ProviderSettings) -> Preset:
    known = PRESETS | CLOUD_PRESETS
    if section.preset is not None and section.preset not in known:
        raise ConfigError(f"providers.{name}.preset: {section.preset!r} is not one of {', '.join(known)}")
    if section.preset is None and (section.base_url or section.api == "claude-cli"):
        # A gateway that only has the name "azure" or "bedrock" must not be sent this machine's identity.
        return PRESETS.get(name, {})
    return known.get(section.preset or name, {})


def _locate(name: str, preset: Preset, section: ProviderSettings) -> None:
    """Fills in a cloud preset's region, project and address."""
    found = {}
    for key, variables in preset.pop("variables").items():
        if value := getattr(section, key, None) or next(filter(None, map(_variable, variables)), None):
            found[key] = value
        elif section.base_url is None:
            setting = 'base_url with preset = "azure"' if key == "endpoint" else key
            raise ConfigError(f"providers.{name}: give its {setting}, or set {variables[0]}")
    # The portal shows an endpoint with or without its path.
    endpoint = found.pop("endpoint", "").rstrip("/").removesuffix("/v1").removesuffix("/openai")
    region = found.get("region", "")
    vertex_host = _VERTEX_HOSTS.get(region, f"{region}-aiplatform.googleapis.com")
    preset |= found
    preset["base_url"] = section.base_url or preset["base_url"].format(
        endpoint=endpoint, vertex_host=vertex_host, **found
    )


def _missing_extra(settings: ProviderSettings) -> str:
    """Bedrock's own stream format needs botocore, however the requests are authorised."""
    streams_like_aws = (settings.cloud, settings.api) == ("bedrock", "anthropic")
    if settings.cloud is None or not (settings.uses_cloud_identity or streams_like_aws):
        return ""
    extra = settings.cloud.removesuffix("-mantle")
    library = _LIBRARIES[extra]
    installed = find_spec(library.partition(".")[0]) and find_spec(library)
    return "" if installed else f"needs {library}: install Turnwire with its extra, `{extra}`"


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
