"""A server, a client and a scripted model together, for users' tests. The pytest fixtures are made of this."""

import secrets
import warnings
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from anyio.from_thread import start_blocking_portal

from turnwire import Client, SyncClient
from turnwire.testing import ScriptedModel
from turnwire_server.app import Server
from turnwire_server.config import Config
from turnwire_server.models import presets
from turnwire_server.policy.caller import DEFAULT_TENANT
from turnwire_server.policy.settings import Policies
from turnwire_server.tools.mcp.editor_file import load_mcp_file
from turnwire_server.util.settings import read_toml, validate

AnyClient = TypeVar("AnyClient", Client, SyncClient)

_BEHAVIOUR = {*Policies.model_fields, "compaction", "mcp_servers", "models", "plugins", "timeouts"} - {"retention"}
"""The keys that a test takes from a config. The others hold credentials, or reach a real deployment."""
_NO_WAITS = {"capacity_waits": [0], "first_execution_wait": 0, "max_execution_wait": 0}
_NO_RESTS = {"rate_limit_rest_seconds": 0, "auth_rest_seconds": 0, "quota_rest_seconds": 0}


@dataclass(frozen=True)
class ScriptedService(Generic[AnyClient]):
    """What a test works with. Set `model.script`, and call `client`."""

    client: AnyClient
    model: ScriptedModel
    address: str
    """The server's, for code that makes a client of its own."""


@asynccontextmanager
async def async_scripted_service(
    folder: Path, config: Path | None = None, mcp_config: Path | None = None
) -> AsyncIterator[ScriptedService[Client]]:
    """Serves on the running event loop, with its database in `folder`."""
    with ScriptedModel() as model:
        async with _server(folder, config, mcp_config, model) as server, Client(server.address) as client:
            yield ScriptedService(client, model, server.address)


@contextmanager
def scripted_service(
    folder: Path, config: Path | None = None, mcp_config: Path | None = None
) -> Iterator[ScriptedService[SyncClient]]:
    """Serves from a thread, with its database in `folder`."""
    with (
        ScriptedModel() as model,
        start_blocking_portal(name="turnwire-server") as thread,
        thread.wrap_async_context_manager(_server(folder, config, mcp_config, model)) as server,
        SyncClient(server.address) as client,
    ):
        yield ScriptedService(client, model, server.address)


def _server(folder: Path, file: Path | None, mcp_file: Path | None, model: ScriptedModel) -> Server:
    """Every provider is the scripted model, so no model's name can reach a real one."""
    written = read_toml(file) if file else {}
    sections: dict[str, Any] = {name: {} for name in ("scripted", "agent", *presets.PRESETS, *presets.CLOUD_PRESETS)}
    sections |= written.get("providers", {})
    # A misspelt key is kept, to be refused as `serve` would refuse it.
    data: dict[str, Any] = {key: written[key] for key in written if key in _BEHAVIOUR or key not in Config.model_fields}
    data.setdefault("default_model", "scripted:any")
    data["encryption_key"] = secrets.token_hex(32)
    data["providers"] = {name: _scripted_provider(name, section, model) for name, section in sections.items()}
    data["tenants"] = {DEFAULT_TENANT: written.get("tenants", {}).get(DEFAULT_TENANT, {})}
    data["retries"] = written.get("retries", {}) | _NO_WAITS
    data["timeouts"] = written.get("timeouts", {}) | {"drain": 0.1}
    config = validate(Config, data, str(file), file.parent if file else folder)
    if mcp_file:
        loaded = load_mcp_file(mcp_file)
        for warning in loaded.warnings:
            warnings.warn(warning, stacklevel=1)
        config = config.with_mcp_servers(loaded.servers, mcp_file)
    return Server(config, db=folder / "turnwire.db", listen="127.0.0.1:0")


def _scripted_provider(name: str, section: dict[str, Any], model: ScriptedModel) -> dict[str, Any]:
    """It keeps its prices and its window, which budgets and compaction go by."""
    preset = section.get("preset", name)
    kept: dict[str, Any] = {key: section[key] for key in ("price_list", "context_window") if key in section}
    if preset in presets.PRESETS:  # Not a cloud's, which would look for that cloud's credentials.
        kept["preset"] = preset
    # Models that need Responses would be refused their tools on Chat Completions.
    real = (presets.PRESETS | presets.CLOUD_PRESETS).get(preset, {}) | section
    api = "openai-responses" if real.get("api") == "openai-responses" else "openai-chat"
    return kept | {"api": api, "base_url": model.base_url, "api_keys": ["scripted-key"], **_NO_RESTS}
