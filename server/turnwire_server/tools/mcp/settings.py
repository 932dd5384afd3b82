"""How to reach an MCP server: a section of the config, or an entry of an editor's file."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from turnwire_server.util import urls
from turnwire_server.util.redaction import Redactor
from turnwire_server.util.settings import FilePath, PositiveSeconds, Secret, Settings, from_environment

SHORTEST_SECRET = 8
"""A server's environment also holds plain settings, such as "true", which its messages must keep."""
_FLAG = re.compile(r"^--?[a-z][a-z-]*(?=$|=)")
_PART_OF_ARGUMENT = re.compile(r"""[^\s=:@&"']+""")


def _variable(value: SecretStr) -> SecretStr:
    """Only "env:NAME" is special here: "file:./dev.db" is an ordinary value for a program's variable."""
    text = value.get_secret_value()
    return SecretStr(from_environment(text)) if text.startswith("env:") else value


class OAuthSettings(Settings):
    """How to get tokens for an HTTP server. One that registers clients by itself needs none of this."""

    client_id: str | None = None
    client_secret: Secret | None = None
    issuer: str | None = Field(None, pattern=r"^https?://\S+$")
    scopes: tuple[Annotated[str, Field(pattern=r"^[!#-\[\]-~]+$")], ...] | None = None
    grant: Literal["authorization_code", "client_credentials"] | None = None
    callback_port: int | None = Field(None, ge=1, le=65535)
    token_folder: FilePath | None = None
    client_metadata_url: str | None = Field(None, pattern=r"^https://[^/@\s]+/[^#\s]+$")

    @field_validator("scopes", mode="before")
    @classmethod
    def _split(cls, scopes: object) -> object:
        return scopes.split() if isinstance(scopes, str) else scopes

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.client_secret and not self.client_id:
            raise ValueError("`client_secret` needs `client_id`")
        # If the MCP server named the issuer, it could have the secret sent wherever it liked.
        if self.uses_client_credentials and not (self.client_secret and self.issuer):
            raise ValueError("client credentials need `client_id`, `client_secret` and the `issuer` that gave them")
        return self

    @property
    def uses_client_credentials(self) -> bool:
        return self.grant == "client_credentials" if self.grant else bool(self.client_secret)


class McpServerSettings(Settings):
    """One server: a program to start, or an address."""

    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, Annotated[SecretStr, AfterValidator(_variable)]] = Field(default_factory=dict)
    cwd: FilePath | None = None

    url: Secret | None = None
    headers: dict[str, Secret] = Field(default_factory=dict)
    transport: Literal["sse"] | None = None
    """Without it, SSE is tried only if the server refuses streamable HTTP."""
    oauth: OAuthSettings | None = None
    per_user: bool = False
    """Each call carries the credential of its run's user."""
    allow_http: bool = False
    """Send users' tokens to another machine without TLS."""
    send_identity: bool = False
    """Tell the server the tenant, the user key and the id of each call."""

    include_tools: tuple[str, ...] = ("*",)
    exclude_tools: tuple[str, ...] = ()
    connect_timeout_seconds: PositiveSeconds = 30
    call_timeout_seconds: PositiveSeconds | None = None
    trust_annotations: bool = False
    """Believe the server when it says that a tool is read-only or idempotent."""
    forms_after_approval: bool = False
    """Let the user give an approved call values that its approver has not seen, such as a one-time code."""
    idempotent_tools: tuple[str, ...] = ()
    """Name patterns of the tools whose lost calls may be sent again."""
    use_instructions: bool = True
    """Put the server's instructions in the prompt."""

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: SecretStr | None) -> SecretStr | None:
        parts = url and urls.split(url.get_secret_value())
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
        if self.command and (self.headers or self.transport or self.oauth):
            raise ValueError("`headers`, `transport` and `oauth` go with `url`, not with `command`")
        if self.url and (self.args or self.env or self.cwd):
            raise ValueError("`args`, `env` and `cwd` go with `command`, not with `url`")
        return self

    @model_validator(mode="after")
    def _has_one_kind_of_credential(self) -> Self:
        oauth = self.oauth or OAuthSettings()
        if not self.per_user:
            return self
        if not self.url:
            raise ValueError("`per_user` goes with `url`; a program that all users share can have `send_identity`")
        if self._has_password or oauth.grant == "client_credentials":
            raise ValueError("`per_user` does not go with an Authorization header, a password or client credentials")
        if oauth.client_id and not oauth.issuer:
            raise ValueError("with `per_user`, `oauth.client_id` needs the `issuer` that gave it")
        return self

    @property
    def full_url(self) -> str:
        return self.url.get_secret_value() if self.url else ""

    @property
    def can_log_in(self) -> bool:
        """Whether `turnwire mcp login` would be used: it has an address, and no other credentials."""
        has_other = self.per_user or self._has_password or (self.oauth and self.oauth.uses_client_credentials)
        return bool(self.url) and not has_other

    @property
    def knows_user(self) -> bool:
        """Whether the server can tell one run's user from another's."""
        return self.per_user or self.send_identity

    @property
    def _has_password(self) -> bool:
        return "authorization" in map(str.lower, self.headers) or "@" in urls.split(self.full_url).netloc

    @property
    def address(self) -> str:
        """For messages. Arguments, queries and long path segments often hold keys, so they are left out."""
        return urls.masked(self.full_url) if self.url else str(self.command)

    def offers(self, tool_name: str) -> bool:
        included = any(fnmatchcase(tool_name, pattern) for pattern in self.include_tools)
        return included and not any(fnmatchcase(tool_name, pattern) for pattern in self.exclude_tools)

    def redact(self, text: str) -> str:
        """Take out of a server's own words whatever it was told in confidence."""
        if self.url:
            text = text.replace(self.full_url, self.address)
        held = (*self.env.values(), *self.headers.values(), self.oauth.client_secret if self.oauth else None)
        secrets = {secret.get_secret_value() for secret in held if secret} | urls.secrets_in(self.full_url)
        # Nothing tells a key from any other argument.
        secrets |= {part for argument in self.args for part in _PART_OF_ARGUMENT.findall(_FLAG.sub("", argument))}
        return Redactor(secrets, min_length=SHORTEST_SECRET).redact(text)
