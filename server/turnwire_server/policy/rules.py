"""The config's `[[tool_rules]]`."""

from collections.abc import Sequence
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from turnwire import v1 as pb
from turnwire_server.expressions import ExpressionError
from turnwire_server.policy.requirements import Requirement, requirement_of
from turnwire_server.session.arguments import MAX_KEY_PARTS
from turnwire_server.session.bound_tools import DELEGATE, comes_unasked
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.session.state import Run
from turnwire_server.tools.definitions import MAX_PATH_LENGTH
from turnwire_server.util.settings import Settings
from turnwire_server.util.tool_patterns import covers, lenient

MAX_NAME_LENGTH = 200
MAX_REASON_LENGTH = 2000
TierName = Literal["read_only", "confirm_once", "always_confirm", "manual_only"]
Amount = Annotated[Decimal, Field(ge=0)]
ArgumentPath = Annotated[str, Field(min_length=1, max_length=MAX_PATH_LENGTH)]


def tier_named(name: TierName | Literal["undeclared"]) -> pb.Tier.ValueType:
    return pb.TIER_UNSPECIFIED if name == "undeclared" else pb.Tier.Value(f"TIER_{name.upper()}")


class ArgumentLimit(Settings):
    """Caps on one numeric argument of a tool, such as an amount of money."""

    argument: Annotated[str, Field(min_length=1)]
    """A dotted path reaches into nested objects."""
    per_call: Amount | None = None
    per_day: Amount | None = None
    ask_above: Amount | None = None
    """A larger amount needs approval."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.per_call is None and self.per_day is None and self.ask_above is None:
            raise ValueError("give per_call, per_day or ask_above")
        return self


class ToolRule(Settings):
    """One of the config's `[[tool_rules]]`."""

    match: Annotated[str, Field(min_length=1)]
    """A pattern for tool names. All the tools that it matches share one daily total."""
    tier: TierName | None = None
    grant_unattended: bool = False
    exclusive: bool = False
    limit: ArgumentLimit | None = None
    once_per: Annotated[list[ArgumentPath], Field(min_length=1, max_length=MAX_KEY_PARTS)] | None = None
    """The arguments that name what a call acts on. All the tools that the rule matches share its keys."""
    once_within_seconds: Annotated[float, Field(gt=0)] | None = None
    repeatable: bool = False
    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)] | None = None
    require: str | None = None
    otherwise: Literal["block", "ask", "log"] = "block"
    reason: Annotated[str, Field(max_length=MAX_REASON_LENGTH)] = ""
    approvers: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = None
    distinct_approver: bool = False

    @model_validator(mode="after")
    def _requirement_is_valid(self) -> Self:
        if self.require is None and (self.otherwise != "block" or self.reason):
            raise ValueError(f"rule {self.label!r}: {'reason' if self.reason else 'otherwise'} needs require")
        try:
            _ = self.requirement
        except ExpressionError as error:
            raise ValueError(f"rule {self.label!r}: require: {error}") from None
        return self

    @model_validator(mode="after")
    def _window_has_a_key(self) -> Self:
        if self.once_within_seconds is not None and self.once_per is None:
            raise ValueError("once_within_seconds needs once_per")
        return self

    @property
    def label(self) -> str:
        return self.name or self.match

    @cached_property
    def requirement(self) -> Requirement | None:
        return None if self.require is None else requirement_of(self.require)

    @property
    def names_approvers(self) -> bool:
        return self.approvers is not None or self.distinct_approver

    @property
    def grants(self) -> bool:
        """Whether it lets a tool do anything that the tool could not without it."""
        return self.grant_unattended or self.repeatable or self.tier == "read_only"


def matches(tool: BoundTool, pattern: str) -> bool:
    """A tool that was renamed to avoid a collision still answers to its own name."""
    return _how_matched(pattern, tool.definition.name, tool.origin_name)[0]


@lru_cache(maxsize=1 << 14)
def _how_matched(pattern: str, *names: str) -> tuple[bool, bool]:
    """Whether it matches one of the names as it is written, and when read leniently."""
    return any(fnmatchcase(name, pattern) for name in names if name), covers(pattern, *names)


def as_meant_for(tool: BoundTool, rules: Sequence[ToolRule]) -> list[ToolRule]:
    """The rules that match the tool. One that does so only when read leniently restricts it, but grants nothing."""
    if rules and comes_unasked(tool):  # No pattern was written with it in mind.
        return [rule for rule in rules if rule.match == tool.definition.name]
    found = []
    names = (tool.definition.name, tool.origin_name) if rules else ("", "")
    for rule in rules:
        is_exact, is_covered = _how_matched(rule.match, *names)
        if is_exact:
            found.append(rule)
        elif is_covered:
            tier = None if rule.tier == "read_only" else rule.tier
            changes = {"match": lenient(rule.match), "tier": tier, "grant_unattended": False, "repeatable": False}
            changes["name"] = rule.label
            found.append(rule.model_copy(update=changes))
    return found


def takes_turns(rules: Sequence[ToolRule], run: Run, tool: BoundTool) -> bool:
    """Whether its calls run one at a time, so that a rule sees the result of each. A sub-agent may make such calls."""
    if not (reading := [rule for rule in rules if rule.requirement and rule.requirement.reads_results]):
        return False
    if tool.source == DELEGATE and run.plan.agent.sub_agents:
        return True  # Their tools are not known until they are planned.
    reached = run.plan.tools if tool.source == DELEGATE else [tool]
    return any(as_meant_for(each, reading) for each in reached)
