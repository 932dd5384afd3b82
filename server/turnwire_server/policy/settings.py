"""The config's `[agents]`, `[tenants]` and `[limits]`."""

import json
from collections.abc import Collection
from decimal import Decimal
from functools import cached_property
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from turnwire import v1 as pb
from turnwire_server.admin.retention import RetentionSettings
from turnwire_server.files.limited import MAX_MEMORY_BYTES
from turnwire_server.models.provider_tools import ProviderToolName
from turnwire_server.policy.caller import ALL_SCOPES, DEFAULT_TENANT, Scope
from turnwire_server.policy.rules import TierName, ToolRule, tier_named
from turnwire_server.redaction.settings import RedactEntry, joined
from turnwire_server.util.settings import FilePath, Settings

BuiltinName = Literal[
    "activate_skill",
    "ask_user",
    "calculator",
    "delegate",
    "memory",
    "read_result",
    "read_skill_file",
    "run_code",
    "schedule_turn",
    "session_search",
    "todo",
]
Patterns = Annotated[list[str], AfterValidator(lambda patterns: patterns or [""])]
"""Left out, it matches every name. Given empty, it matches none."""
Dollars = Annotated[Decimal, Field(gt=0)]


class BudgetSettings(Settings):
    """Limits on what one run may spend."""

    max_tokens: PositiveInt | None = None
    max_cost_usd: Dollars | None = None
    max_seconds: PositiveFloat | None = None


class DeferredToolSettings(Settings):
    """A tool with no host, whose calls wait until someone supplies their results."""

    name: str
    description: str = ""
    label: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)
    tier: TierName | None = None
    idempotent: bool = False
    repeatable: bool = False
    timeout_seconds: PositiveFloat | None = None

    def definition(self) -> pb.ToolDefinition:
        return pb.ToolDefinition(
            **self.model_dump(exclude={"input_schema", "tier"}),
            input_schema_json=json.dumps(self.input_schema, default=str),
            tier=tier_named(self.tier or "undeclared"),
        )


class AgentSettings(Settings):
    """The fields of the protocol's `Agent`, and after them what only the server's config may say."""

    model: str | None = None
    fallback_models: list[str] = Field(default_factory=list)
    auxiliary_model: str | None = None
    instructions: str | None = None
    builtin_tools: list[BuiltinName] = Field(default_factory=list)
    mcp_servers: list[str] = Field(default_factory=list)
    toolsets: list[str] = Field(default_factory=list)
    allowed_tools: Patterns = Field(default_factory=list)
    risk_ceiling: TierName | Literal["undeclared"] | None = None
    max_steps: Annotated[int, Field(gt=0, lt=2**31 - 1)] | None = None
    budget: BudgetSettings = BudgetSettings()
    interrupt_mode: Literal["immediate", "wait"] = "immediate"
    sequential_tools: bool | None = None
    output_schema: dict[str, Any] | None = None
    temperature: NonNegativeFloat | None = None
    max_output_tokens: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    reasoning_effort: str | None = None
    trace_intent: bool | None = None
    ordered_writes: bool | None = None
    max_repeats: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    deferred_tools: list[DeferredToolSettings] = Field(default_factory=list)
    description: str | None = None
    handoffs: list[str] = Field(default_factory=list)
    sub_agents: list[str] = Field(default_factory=list)
    tool_search: bool | None = None
    pinned_tools: list[str] = Field(default_factory=list)

    caller_tools: bool = True
    provider_tools: list[ProviderToolName] = Field(default_factory=list)
    end_users: bool = True
    show_internals_to_end_users: bool = False
    single_user: bool | None = None
    workspace: FilePath | None = None
    skills: list[FilePath] = Field(default_factory=list)
    route_skills_each_run: bool = False
    hide_inactive_tools: bool = False
    scan_input: Literal["off", "warn", "block"] | None = None
    redact: list[RedactEntry] = Field(default_factory=list)
    review_memory: bool = False
    memory_review_instructions: Annotated[str, Field(max_length=2000)] = ""

    @cached_property
    def version(self) -> int:
        """It has ten digits, so that nobody takes it for a stored agent's."""
        content = json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True, default=str)
        return 10**9 + int.from_bytes(sha256(content.encode()).digest()) % 10**9


class EndUserLimits(Settings):
    """The config's `[end_user_limits]`, or a tenant's own: what one end user may take."""

    max_live_runs: PositiveInt = 20
    max_open_requests: PositiveInt = 50
    max_run_streams: PositiveInt = 10
    max_starts_per_minute: PositiveInt = 120
    max_mib_per_hour: PositiveInt = 128
    max_session_mib: PositiveInt = 64
    max_daily_usd: Dollars | None = None


class TenantPolicy(Settings):
    """One of the config's `[tenants]`: what its callers may use. A list that is not given allows everything."""

    agents: list[str] | None = None
    inline_agents: bool = True
    models: list[str] | None = None
    mcp_servers: list[str] | None = None
    workspaces: list[FilePath] | None = None
    risk_ceiling: TierName | Literal["undeclared"] | None = None
    budget: BudgetSettings = BudgetSettings()
    max_concurrent_runs: PositiveInt | None = None
    max_daily_usd: Dollars | None = None
    toolset_owners: dict[str, list[str]] = Field(default_factory=dict)
    tool_rules: list[ToolRule] = Field(default_factory=list)
    retention: RetentionSettings = RetentionSettings()
    end_user_limits: EndUserLimits = EndUserLimits()


class Limits(Settings):
    """The config's `[limits]`: how much work one server takes on."""

    max_running_runs: PositiveInt = 5000
    max_waiting_runs: PositiveInt = 10_000
    max_queued_inputs: PositiveInt = 256
    max_queued_runs: PositiveInt = 64
    max_http_requests: PositiveInt = 10_000
    max_running_code: Annotated[int, Field(ge=3)] = 3
    """With fewer, one tenant's share would be all of them."""
    max_file_memory_mib: Annotated[int, Field(ge=1024)] = 2048
    """Three quarters are for the processes that read files, and the rest for large requests."""

    @property
    def file_readers(self) -> int:
        return (self.max_file_memory_mib << 20) * 3 // 4 // MAX_MEMORY_BYTES

    @property
    def upload_bytes(self) -> int:
        """A request takes about five times its size until it is stored."""
        return (self.max_file_memory_mib << 20) // 4 // 5


class Policies(Settings):
    """The part of the config that says what may run."""

    default_model: str | None = None
    scan_input: Literal["off", "warn", "block"] = "warn"
    redact: list[RedactEntry] = Field(default_factory=list)
    single_user: bool = False
    agents: dict[str, AgentSettings] = Field(default_factory=dict)
    tenants: dict[str, TenantPolicy] = Field(default_factory=dict)
    tool_rules: list[ToolRule] = Field(default_factory=list)
    limits: Limits = Limits()
    end_user_limits: EndUserLimits = EndUserLimits()
    retention: RetentionSettings = RetentionSettings()

    def tenant(self, name: str) -> TenantPolicy:
        return self.tenants.get(name, _UNRESTRICTED)

    def has_several_tenants(self) -> bool:
        return len(self.tenants) > 1

    def scopes_now(self, tenant: str, principal: str) -> Collection[Scope]:
        """For a principal that is not here to show its credentials. Only a whole config knows of those."""
        return ALL_SCOPES

    def shares_login(self, tenant: str, server: str) -> bool:
        """Whether the tenant may act as whoever ran `turnwire mcp login`. A pattern is not enough for that."""
        return tenant == DEFAULT_TENANT or server in (self.tenant(tenant).mcp_servers or ())

    def rules_for(self, tenant: str) -> list[ToolRule]:
        """The tool rules for every tenant, and then this one's own."""
        return [*self.tool_rules, *self.tenant(tenant).tool_rules]

    def redact_for(self, *agent_names: str) -> list[str]:
        """The top level's `redact`, and that of each of these agents."""
        return joined(self.redact, *(self.agents[name].redact for name in agent_names if name in self.agents))

    def redact_anywhere(self) -> list[str]:
        """Every entry of the config, for words that belong to no run."""
        return self.redact_for(*self.agents)

    def end_user_limits_for(self, tenant: str) -> EndUserLimits:
        return self.end_user_limits.overridden_by(self.tenant(tenant).end_user_limits)

    def retention_for(self, tenant: str) -> RetentionSettings:
        return self.retention.overridden_by(self.tenant(tenant).retention)


_UNRESTRICTED = TenantPolicy()
