"""Loads turnwire.toml, and checks its sections against each other. docs/config.md leads to every key."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Self

from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator

from turnwire_server.api.auth.authenticator import LOCAL, Credentials, CredentialSettings, PrincipalSettings
from turnwire_server.api.auth.certificates import TlsSettings
from turnwire_server.api.auth.signed_tokens import JwtSettings
from turnwire_server.api.http.settings import HttpSettings
from turnwire_server.context.compaction import CompactionSettings
from turnwire_server.models.settings import ModelSettings, ProviderSettings
from turnwire_server.policy import agents, validation
from turnwire_server.policy.caller import ALL_SCOPES, Scope
from turnwire_server.policy.settings import Policies
from turnwire_server.scheduling.retries import Retries
from turnwire_server.scheduling.temporal.settings import TemporalSettings
from turnwire_server.store.address import DatabaseAddress
from turnwire_server.store.encryption import Keyring
from turnwire_server.tools.hosts.sharing import Sharer, Sharing
from turnwire_server.tools.mcp.settings import McpServerSettings
from turnwire_server.tools.settings import Timeouts
from turnwire_server.util.errors import ConfigError, Refused
from turnwire_server.util.settings import FilePath, Secret, read_secret, read_toml, validate
from turnwire_server.webhooks.settings import WebhookSettings
from turnwire_server.workflows import files as workflow_files

DEFAULT_FILE = Path("turnwire.toml")
MIN_KEY_LENGTH = 32
Keys = tuple[SecretStr, ...]


class Config(Policies, HttpSettings):
    """A server's whole config. Its base classes hold more of the keys."""

    listen: str = "127.0.0.1:7420"
    db: DatabaseAddress = Field(
        default_factory=lambda: DatabaseAddress(user_data_path("turnwire", appauthor=False) / "turnwire.db")
    )
    workflows: list[FilePath] = Field(default_factory=list)
    plugins: list[str] = Field(default_factory=list)
    providers: dict[str, ProviderSettings] = Field(default_factory=dict)
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    mcp_servers: dict[str, McpServerSettings] = Field(default_factory=dict)
    encryption_key: tuple[Secret, ...] = ()
    principals: dict[str, PrincipalSettings] = Field(default_factory=dict)
    jwt: JwtSettings | None = None
    metrics: CredentialSettings | None = None
    webhooks: list[WebhookSettings] = Field(default_factory=list)
    tls: TlsSettings | None = None
    temporal: TemporalSettings | None = None
    retries: Retries = Retries()
    timeouts: Timeouts = Timeouts()
    compaction: CompactionSettings = CompactionSettings()
    _folder: Path | None = None

    @property
    def folder(self) -> Path | None:
        """Where its file is, if it came from one."""
        return self._folder

    @model_validator(mode="after")
    def _note_folder(self, info: ValidationInfo) -> Self:
        if folder := (info.context or {}).get("folder"):
            self._folder = folder.absolute()
        return self

    @field_validator("db", mode="plain", json_schema_input_type=str)
    @classmethod
    def _parse_address(cls, given: object, info: ValidationInfo) -> DatabaseAddress:
        if isinstance(given, DatabaseAddress):
            return given
        if not isinstance(text := read_secret(given, info), str):
            raise ValueError("give a path or a URL, as a string")
        return DatabaseAddress.parse(text, (info.context or {}).get("folder", Path()))

    @field_validator("encryption_key", mode="wrap")
    @classmethod
    def _one_key_or_several(cls, given: object, validate: Callable[[object], Keys]) -> Keys:
        keys = validate(given if isinstance(given, list | tuple) else [given])
        if any(len(key.get_secret_value()) < MIN_KEY_LENGTH for key in keys):
            raise ValueError(f"give at least {MIN_KEY_LENGTH} random characters, as from `openssl rand -hex 32`")
        return keys

    @model_validator(mode="after")
    def _can_encrypt(self) -> Self:
        if not self.encryption_key and (name := next(iter(self.per_user_servers()), None)):
            advice = 'set encryption_key = "env:TURNWIRE_ENCRYPTION_KEY", to the output of `openssl rand -hex 32`'
            raise ValueError(f"mcp_servers.{name}.per_user: users' credentials are stored encrypted, so {advice}")
        return self

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        for name, agent in self.agents.items():
            try:
                validation.agent(agents.from_settings(agent))
            except Refused as problem:
                raise ValueError(f"agents.{name}: {str(problem).removeprefix('agent.')}") from None
            for key in agents.LINKS:
                if unknown := [other for other in getattr(agent, key) if other not in self.agents]:
                    raise ValueError(f"agents.{name}.{key}: the config has no agent {unknown[0]!r}")
        for name, principal in self.principals.items():
            if self.jwt and name.startswith("jwt:"):
                raise ValueError(f"principals.{name}: names that begin with jwt: belong to signed tokens")
            if principal.certificate and not (self.tls and self.tls.client_ca):
                raise ValueError(f"principals.{name}.certificate: it needs tls.client_ca")
        if self.metrics and self.metrics.certificate and not (self.tls and self.tls.client_ca):
            raise ValueError("metrics.certificate: it needs tls.client_ca")
        if unused := sorted(set(self.tenants) - self.known_tenants()):
            raise ValueError(f"tenants.{unused[0]}: no principal belongs to this tenant")
        return self

    @model_validator(mode="after")
    def _approvers_exist(self) -> Self:
        for rule in (rule for tenant in ("", *self.tenants) for rule in self.rules_for(tenant)):
            for name in rule.approvers or ():
                if self.principals and name not in self.principals and not (self.jwt and name.startswith("jwt:")):
                    raise ValueError(f"tool_rules: rule {rule.label!r}: approvers: there is no principal {name!r}")
        return self

    @model_validator(mode="after")
    def _webhooks_make_sense(self) -> Self:
        ids = [webhook.id for webhook in self.webhooks]
        tokens_name_tenants = self.jwt is not None and not self.jwt.tenant
        for index, webhook in enumerate(self.webhooks):
            if webhook.tenant not in self.known_tenants() and not tokens_name_tenants:
                raise ValueError(f"webhooks.{index}.tenant: no principal belongs to this tenant")
            if webhook.id in ids[:index]:
                raise ValueError(f"webhooks.{index}.url: an earlier webhook has this URL; join their events")
        return self

    @property
    def asks_for_credentials(self) -> bool:
        return bool(self.principals or self.jwt or (self.tls and self.tls.client_ca))

    def credentials(self) -> Credentials:
        return Credentials(self.principals, self.jwt, self.metrics)

    def per_user_servers(self) -> dict[str, McpServerSettings]:
        return {name: each for name, each in self.mcp_servers.items() if each.per_user}

    def keyring(self) -> Keyring:
        return Keyring([key.get_secret_value() for key in self.encryption_key])

    def sharing(self) -> Sharing:
        sharers = {name: each for name, each in self.principals.items() if each.serves_tenants}
        return Sharing(
            {name: Sharer(each.tenant, each.serves_tenants) for name, each in sharers.items()},
            {name: policy.toolset_owners for name, policy in self.tenants.items()},
        )

    def load_workflows(self) -> dict[str, workflow_files.Workflow]:
        return workflow_files.load(self.workflows, self, self.mcp_servers, self.known_tenants())

    def with_mcp_servers(self, servers: dict[str, McpServerSettings], file: Path) -> Self:
        """A copy that also has the servers of an editor's MCP file."""
        if both := sorted(servers.keys() & self.mcp_servers.keys()):
            raise ConfigError(f"{file}: the config has an MCP server named {both[0]!r} too")
        if not self.encryption_key and any(each.per_user for each in servers.values()):
            raise ConfigError(f"{file}: per_user needs an encryption_key in the config")
        return self.model_copy(update={"mcp_servers": self.mcp_servers | servers})

    def has_several_tenants(self) -> bool:
        tokens_name_tenants = self.jwt is not None and not self.jwt.tenant
        return tokens_name_tenants or len(self.known_tenants()) > 1

    def scopes_now(self, tenant: str, principal: str) -> Collection[Scope]:
        if (known := self.principals.get(principal)) is not None:
            return known.scopes if known.tenant == tenant else ()
        if principal.startswith("jwt:"):
            return self.jwt.max_scopes if self.jwt else ()
        return ALL_SCOPES if principal == LOCAL.principal else ()

    def known_tenants(self) -> set[str]:
        known = {"default", *(principal.tenant for principal in self.principals.values())}
        if self.jwt:
            known |= {self.jwt.tenant} if self.jwt.tenant else set(self.tenants)  # A token may claim any.
        return known


def load_config(path: Path | str | None = None) -> Config:
    """With no path: turnwire.toml in the current folder if there is one, and otherwise the defaults."""
    if path is None and not DEFAULT_FILE.is_file():
        return Config()
    file = Path(path or DEFAULT_FILE)
    return validate(Config, read_toml(file), str(file), file.parent)
