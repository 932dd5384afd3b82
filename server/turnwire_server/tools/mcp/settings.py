"""How to reach an MCP server: a section of the config, or an entry of another program's `mcpServers` file."""

import json
import os
import re
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, SecretStr, field_validator, model_validator

from turnwire_server.errors import ConfigError
from turnwire_server.redaction import Redactor
from turnwire_server.settings import FilePath, PositiveSeconds, Secret, Settings, read_text, validate

VARIABLE = re.compile(r"\$\{(?:env:)?([^}]+?)(?::-([^}]*))?\}")
OTHER_SPELLINGS = {"serverUrl": "url", "httpUrl": "url"}
SHORTEST_SECRET = 8
"""A server's environment also holds plain settings, such as "true", which its messages must keep."""


class McpServerSettings(Settings):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, Secret] = Field(default_factory=dict)
    cwd: FilePath | None = None

    url: Secret | None = None
    headers: dict[str, Secret] = Field(default_factory=dict)

    connect_timeout_seconds: PositiveSeconds = 30
    call_timeout_seconds: PositiveSeconds | None = None
    trust_annotations: bool = False
    """Believe the server when it says that a tool is read-only or idempotent."""
    idempotent_tools: tuple[str, ...] = ()
    """Name patterns of the tools whose lost calls may be sent again."""

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: SecretStr | None) -> SecretStr | None:
        parts = url and urlsplit(url.get_secret_value())
        if parts and not (parts.scheme in ("http", "https") and parts.hostname):
            raise ValueError("this is not an http:// or https:// address")
        return url

    @field_validator("headers")
    @classmethod
    def _can_be_sent(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value.get_secret_value()):
                raise ValueError(f"{name!r} has a character that an HTTP header cannot hold")
        return headers

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        if self.command and self.headers:
            raise ValueError("`headers` goes with `url`, not with `command`")
        if self.url and (self.args or self.env or self.cwd):
            raise ValueError("`args`, `env` and `cwd` go with `command`, not with `url`")
        return self

    @property
    def address(self) -> str:
        """For messages. Arguments, queries and long path segments often hold keys, so they are left out."""
        if not self.url:
            return str(self.command)
        parts = urlsplit(self.url.get_secret_value())
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{re.sub(r'[^/]{16,}', '***', parts.path)}"

    def redact(self, text: str) -> str:
        """Take out of a server's own words whatever it was told in confidence."""
        if self.url:
            text = text.replace(self.url.get_secret_value(), self.address)
        secrets = (secret.get_secret_value() for secret in (*self.env.values(), *self.headers.values()))
        return Redactor(secrets, min_length=SHORTEST_SECRET).redact(text)


class _Switch(BaseModel):
    enabled: bool | None = None
    disabled: bool | None = None


def load_mcp_file(path: Path) -> dict[str, McpServerSettings]:
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}: line {error.lineno}: this is not valid JSON: {error.msg}") from None
    entries = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if not isinstance(entries, dict):
        raise ConfigError(f'{path}: expected an object such as {{"mcpServers": {{"NAME": {{"command": "..."}}}}}}')
    servers = {}
    for name, entry in entries.items():
        where = f"{path}: server {name!r}"
        if not isinstance(entry, dict):
            raise ConfigError(f"{where}: expected an object with `command` or `url`")
        switch = validate(_Switch, entry, where)
        if switch.enabled is not False and not switch.disabled:
            servers[name] = validate(McpServerSettings, _translate(entry, where), where, path.parent)
    return servers


def _translate(entry: dict[str, Any], where: str) -> dict[str, Any]:
    """Keep the keys that we know: the file is shared with programs that have keys of their own."""
    if entry.get("type") == "sse":
        raise ConfigError(
            f"{where}: the old SSE transport is not supported; give the server's streamable HTTP address "
            'with "type": "http", or set "disabled": true'
        )
    ours = {OTHER_SPELLINGS.get(key, key): value for key, value in entry.items() if value not in (None, "")}
    return {
        key: _expand(value, f"{where}: {key}") for key, value in ours.items() if key in McpServerSettings.model_fields
    }


def _expand(value: Any, where: str) -> Any:
    def look_up(match: re.Match[str]) -> str:
        name, default = match.groups()
        editors = {"workspaceFolder": os.getcwd(), "userHome": os.path.expanduser("~")}
        found: str | None = os.environ.get(name) or editors.get(name, default)
        if found is None:
            raise ConfigError(f"{where}: the environment variable {name} is not set")
        return found

    def text(item: Any) -> Any:
        # People write ports and switches without quotes.
        return json.dumps(item) if isinstance(item, int | float) else _expand(item, where)

    match value:
        case str():
            return VARIABLE.sub(look_up, value)
        case list():
            return [text(item) for item in value]
        case dict():
            return {key: text(item) for key, item in value.items()}
    return value
