"""The keywords that start a run, and the messages that they become. proto/ describes each field."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal, TypedDict

from pydantic import BaseModel

from turnwire import v1 as pb
from turnwire._signature import schema_json
from turnwire._toolset import Tools
from turnwire.content import Input, input_blocks, require_text
from turnwire.tools import AfterTool, BeforeTool, Tier, Tool, as_tool, reject_unknown

OnDisconnect = Literal["continue", "abort"]


class HostedOptions(TypedDict, total=False):
    """What runs in this process. With None, any option is as if left out."""

    tools: Tools | None
    before_tool: BeforeTool | None
    after_tool: AfterTool | None
    deps: object
    """Any object. Those tools and hooks get it as `context.deps`."""


class AgentOptions(TypedDict, total=False):
    """The keywords that define an agent, or override a named one."""

    agent: str | pb.Agent | None
    """An agent's name, such as "support" or "support@3", or a definition. The other options override it."""
    model: str | None
    fallback_models: Sequence[str] | None
    auxiliary_model: str | None
    instructions: str | None
    builtin_tools: Sequence[str] | None
    mcp_servers: Sequence[str] | None
    toolsets: Sequence[str] | None
    allowed_tools: Sequence[str] | None
    risk_ceiling: Tier | None
    max_steps: int | None
    max_tokens: int | None
    """The budget for the whole run. `max_output_tokens` limits one reply."""
    max_cost_usd: Decimal | str | float | None
    max_seconds: float | None
    budget: pb.Budget | None
    interrupt_mode: Literal["immediate", "wait"] | None
    sequential_tools: bool | None
    output_schema_json: str | None
    temperature: float | None
    max_output_tokens: int | None
    reasoning_effort: str | None
    trace_intent: bool | None
    ordered_writes: bool | None
    max_repeats: int | None
    deferred_tools: Sequence[Tool[..., Any] | Callable[..., Any] | pb.ToolDefinition] | None
    """Tools with no host. A function gives only its definition, and is never called: see `Client.resolve_call`."""
    description: str | None
    handoffs: Sequence[str] | None
    sub_agents: Sequence[str] | None
    tool_search: bool | None
    pinned_tools: Sequence[str] | None


class InvokeOptions(AgentOptions, HostedOptions, total=False):
    """The keywords of `invoke`. `run`, `ask` and `start` take them too."""

    request_id: str | None
    """Makes the request safe to repeat, also from another process. The default is a random one."""
    session_id: str | None
    metadata: Mapping[str, str] | None
    user_key: str | None
    return_on_wait: bool | None
    """Makes `ask` and `invoke` return also for a deferred call that someone else is to resolve."""


class RunOptions(InvokeOptions, total=False):
    """The keywords that start an agent's run."""

    session_key: str | None
    """Your own name for the session, in place of `session_id`. Its first use creates the session."""
    on_busy: Literal["reject", "steer", "queue", "interrupt", "aside"] | None
    on_disconnect: OnDisconnect | None
    signals: Mapping[str, str] | None
    title: str | None
    message_id: str | None
    """Your own id for the input, which its message keeps."""
    history: Sequence[pb.Message] | None
    merge_deltas_ms: int | None


_ENUMS: dict[str, Any] = {"on_busy": pb.OnBusy, "on_disconnect": pb.OnDisconnect, "interrupt_mode": pb.InterruptMode}
_LISTS = [field.name for field in pb.Agent.DESCRIPTOR.fields if field.is_repeated]
_output_schema = lru_cache(maxsize=256)(schema_json)


def hosts_something(options: HostedOptions) -> bool:
    """Whether the request brings tools or hooks. Without them its `deps` would reach nothing, which is an error."""
    if callable(options.get("tools")):
        raise TypeError("tools takes a list, not one tool")
    if options.get("tools") or options.get("before_tool") or options.get("after_tool"):
        return True
    if options.get("deps") is not None:
        raise TypeError("deps reach only the `tools` and hooks given with them; a named toolset gets its own in `host`")
    return False


def enum_value(enum: Any, name: str, word: str | int) -> Any:
    """Turns "queue" into ON_BUSY_QUEUE. The enum's own values pass too."""
    if isinstance(word, int):
        return word
    words = {value.name.lower().removeprefix(f"{name}_"): value.number for value in enum.DESCRIPTOR.values[1:]}
    if word not in words:
        raise ValueError(f"{name} must be one of {', '.join(words)}, not {word!r}")
    return words[word]


def _fields_of(message: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    known = message.DESCRIPTOR.fields_by_name
    fields = {name: value for name, value in options.items() if value is not None and name in known and name != "agent"}
    for name, value in fields.items():
        if name in _ENUMS:
            fields[name] = enum_value(_ENUMS[name], name, value)
        elif name == "max_cost_usd":
            fields[name] = format(Decimal(str(value)), "f") if not isinstance(value, str) else value
        elif isinstance(value, str) and known[name].is_repeated:
            raise TypeError(f"{name} takes a list, not the string {value!r}")
        elif name in ("metadata", "signals") and isinstance(value, Mapping):
            for key, text in value.items():
                require_text(f"{name}[{key!r}]", text)
        elif known[name].type == known[name].TYPE_STRING and not known[name].is_repeated:
            require_text(name, value)
        elif name == "deferred_tools":
            fields[name] = [each if isinstance(each, pb.ToolDefinition) else as_tool(each).definition for each in value]
    return fields


def agent_message(options: AgentOptions, allowed: Any = AgentOptions, *, extends: bool = False) -> pb.Agent:
    reject_unknown(options, allowed.__optional_keys__)
    agent = pb.Agent()
    base = options.get("agent")
    if base is not None:
        agent.CopyFrom(pb.Agent(name=base) if isinstance(base, str) else base)
    overrides = _fields_of(pb.Agent, options)
    for name in overrides:
        agent.ClearField(name)  # type: ignore[arg-type]
    agent.MergeFrom(pb.Agent(**overrides))
    for name in _LISTS if agent.name or extends else ("allowed_tools",):
        if name in overrides and not getattr(agent, name):
            # On the wire an empty list is one that was left out, and one blank entry means none.
            getattr(agent, name).append(pb.ToolDefinition() if name == "deferred_tools" else "")
    if budget := _fields_of(pb.Budget, options):
        agent.budget.MergeFrom(pb.Budget(**budget))
    return agent


def start_message(content: Input | None, output: type[Any] | None, options: RunOptions) -> pb.Start:
    agent = agent_message(options, RunOptions)
    if output is not None:
        if not (isinstance(output, type) and issubclass(output, BaseModel)):
            raise TypeError(f"output must be a Pydantic model class, not {output!r}")
        agent.output_schema_json = _output_schema(output)
    return pb.Start(input=input_blocks(content), agent=agent, **_fields_of(pb.Start, options))


def delay(start: pb.Start, after: float | timedelta | None, at: datetime | None) -> None:
    """Makes it a later start, if either is given."""
    if after is not None and at is not None:
        raise TypeError("give start_after or start_at, not both")
    if after is not None:
        start.start_after_seconds = after.total_seconds() if isinstance(after, timedelta) else after
    elif isinstance(at, datetime):
        start.start_time.FromDatetime(at.astimezone(UTC))
    elif at is not None:
        raise TypeError(f"start_at takes a datetime, not {at!r:.80}")


def invoke_message(tool_name: str, arguments_json: str, options: InvokeOptions) -> pb.InvokeRequest:
    agent = agent_message(options, InvokeOptions)
    fields = _fields_of(pb.InvokeRequest, options)
    return pb.InvokeRequest(tool_name=tool_name, arguments_json=arguments_json, agent=agent, **fields)
