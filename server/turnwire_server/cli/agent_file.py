"""A stored agent as a TOML file, which `turnwire agents put` reads and `turnwire agents show` writes."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w
from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire.options import agent_message
from turnwire_server.policy.agents import from_settings
from turnwire_server.policy.settings import AgentSettings
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.settings import read_toml, validate
from turnwire_server.util.wording import short_name

_STORED = {*pb.Agent.DESCRIPTOR.fields_by_name, "output_schema", "end_users"}
_ONLY_IN_THE_CONFIG = AgentSettings.model_fields.keys() - _STORED


class _AgentFile(AgentSettings):
    extends: str = ""


def read_agent(path: Path) -> pb.PutAgentRequest:
    """Only what the file says is set, so that the rest can come from the agent that it extends."""
    table = read_toml(path)
    if not table:
        raise ConfigError(f"{path}: the file has no settings; give at least `instructions`")
    if "agents" in table:
        raise ConfigError(f"{path}: leave out the heading [agents.NAME]; the file is one agent's keys")
    if refused := [key for key in table if key in _ONLY_IN_THE_CONFIG]:
        cause = "only the server's config may say this; name an agent of the config in `extends`"
        raise ConfigError("\n".join(f"{path}: {key}: {cause}" for key in refused))
    _parse_schema(table, "output_schema")
    for tool in table["deferred_tools"] if isinstance(table.get("deferred_tools"), list) else ():
        _parse_schema(tool, "input_schema")
    settings = validate(_AgentFile, table, str(path))
    try:
        agent = from_settings(settings)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    for name in {"interrupt_mode", "budget"} - table.keys():
        agent.ClearField(name)  # type: ignore[arg-type]
    options: Any = {"agent": agent} | {key: [] for key, value in table.items() if value == []}
    return pb.PutAgentRequest(
        agent=agent_message(options, extends=bool(settings.extends)),
        extends=settings.extends,
        end_users=settings.end_users if "end_users" in table else None,
    )


def _parse_schema(table: Any, key: str) -> None:
    """TOML has no null, so a schema may be JSON text. What is neither is left for `validate` to name."""
    with suppress(KeyError, TypeError, ValueError):
        table[key] = json.loads(table[key])


def agent_toml(version: pb.AgentVersion) -> str:
    """A setting that the file has no key for is written too, so that `put` refuses it and nothing is lost unseen."""
    table: dict[str, Any] = {"extends": version.extends} if version.extends else {}
    table |= _table(version.agent) | ({} if version.end_users else {"end_users": False})
    # A string of several lines would lose its carriage returns.
    text = tomli_w.dumps(table, multiline_strings="\\r" not in json.dumps(table))
    # The terminal would get these as \x85, which is not TOML.
    return re.sub("[\x80-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _table(message: Message) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for field, value in message.ListFields():
        if field.name.endswith("_schema_json"):
            table[field.name.removesuffix("_json")] = value if "null" in value else json.loads(value or "{}")
        elif field.name == "deferred_tools":
            table[field.name] = [_table(tool) for tool in value if tool.name]
        elif field.name == "risk_ceiling" and not value:
            table[field.name] = "undeclared"
        elif field.enum_type:
            table[field.name] = short_name(getattr(pb, field.enum_type.name), value)
        elif field.message_type:
            table[field.name] = dict(value) if field.is_repeated else _table(value)
        else:
            table[field.name] = list(filter(None, value)) if field.is_repeated else value
    return table
