"""The gates between a valid call and its tool. The kill switch and daily totals are the store's to judge."""

import math
import re
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import orjson

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.policy.rules import ArgumentLimit, ToolRule, tier_named
from turnwire_server.session.arguments import key_value
from turnwire_server.session.bound_tools import above_ceiling, is_locked, is_write, risk, tool_id
from turnwire_server.session.effects import Key
from turnwire_server.session.record_pb2 import BoundTool, OnceKey, Plan
from turnwire_server.session.state import SessionState
from turnwire_server.session.transaction import AgentCheck, Debit, Denial, LimitCheck, Transaction
from turnwire_server.tools.definitions import key_problem

_AS_TEXT = schemas.decoder(parse_int=str, parse_float=str)
_AMOUNT = re.compile(r"[0-9]{1,40}(\.[0-9]{1,40})?([eE][+-]?[0-9]{1,2})?")


class ApprovalNeed(NamedTuple):
    """Why a call needs approval, for programs and for people."""

    cause: pb.ApprovalCause.ValueType
    reason: str
    effect_ids: Sequence[str] = ()
    """The earlier effects that it may repeat."""
    effects: Sequence[pb.Effect] = ()
    """The newest of those."""
    stand_in_ids: Sequence[str] = ()
    """They stand for effects that the ledger lacks, and a yes marks them as reviewed."""


class Breach(NamedTuple):
    """A rule that a call does not meet."""

    rule: ToolRule
    error: str
    """Why its expression had no value. Empty if it was false."""

    @property
    def explanation(self) -> str:
        """For the model and the approver."""
        reason = self.rule.reason.strip()
        return f"the call does not meet the rule {self.rule.label!r}" + (f": {reason}" if reason else "")

    def as_shown(self) -> pb.BrokenRule:
        rule = self.rule
        return pb.BrokenRule(name=rule.label, reason=rule.reason, require=rule.require or "", error=self.error)

    def audit(self, tx: Transaction, call: pb.ToolStarted, decision: str) -> None:
        reason = self.explanation + (f" (it has no value, since {self.error})" if self.error else "")
        tx.audit(decision, "gate:rule", call, reason).rule = self.rule.label


@dataclass(slots=True)
class GatedCall:
    """One call on its way through the gates."""

    call: pb.ToolStarted
    tool: BoundTool
    plan: Plan
    rules: Sequence[ToolRule]
    """Those of today's that match the tool."""
    active_skills: Sequence[str]
    agent_checks: Sequence[AgentCheck] = ()
    keys: list[Key] = field(default_factory=list)
    """The call's `once_per` keys, once they have been read."""
    breaches: Sequence[Breach] = ()
    """The rules whose `require` it does not meet, once they have been judged."""

    @property
    def writes(self) -> bool:
        return bool(self.keys) or is_write(self.tool)  # A rule's key may be newer than the run.

    def judge(self, tx: Transaction) -> Denial | None:
        """The first gate that refuses. The store has its say even so, since its gates may come earlier."""
        if denial := tx.denials.get(self.call.call_id):
            return denial
        if denial := self.denial():
            limit_check = self.limit_check(spend=False)
            tx.limit_checks.append(limit_check if denial.gate == "tier" else limit_check._replace(debits=()))
        return denial

    def denial(self) -> Denial | None:
        """The first refusal among the gates that need no store."""
        tool = self.tool
        if tool.disallowed:
            return Denial("allowed_set", "this run is not allowed to use the tool")
        if is_locked(tool, self.active_skills):
            return Denial("allowed_set", f"the tool belongs to the skill {tool.skills[0]!r}, which is not active")
        if above_ceiling(self.plan.agent, tool.definition):
            return Denial("ceiling", "the tool is above this run's risk ceiling")
        for _, limit, amount in self._amounts():
            if amount is None:
                return Denial("limit", f"{limit.argument} must be given once, as a number that is not negative")
            if limit.per_call is not None and amount > limit.per_call:
                return Denial("limit", f"{limit.argument} is over the limit of {limit.per_call} for one call")
        has_keys = tool.definition.once_per or any(rule.once_per for rule in self.rules)
        if has_keys and (problem := self.read_keys()):
            return Denial("once_per", problem)
        if tool.definition.tier == pb.TIER_MANUAL_ONLY and self.plan.unattended:
            return Denial("tier", "only a run that a user started may call the tool")
        return None

    def breaking(self, otherwise: str) -> list[Breach]:
        return [each for each in self.breaches if each.rule.otherwise == otherwise]

    def is_risky(self) -> bool:
        return is_risky(self.tool.definition, self.rules)

    def read_keys(self) -> str:
        """Fills in `keys`. Returns what is wrong with them, if anything is."""
        if self.tool.from_end_user:
            return ""
        tool = self.tool.definition
        declared: list[tuple[Sequence[str], str, float | None]] = [(tool.once_per, "", tool.once_within_seconds)]
        declared += [(rule.once_per or (), rule.match, rule.once_within_seconds) for rule in self.rules]
        self.keys = []
        for paths, pattern, seconds in declared:
            key = OnceKey(paths=paths)
            for path in paths:
                try:
                    key.values.append(key_value(self._argument(path)))
                except (ValueError, RecursionError) as problem:
                    return key_problem(tool, paths) or f"{path} says what the call acts on, and it {problem}"
            if paths:
                self.keys.append(Key(key, pattern, seconds or math.inf))
        return ""

    def _argument(self, path: str) -> object:
        value = _AS_TEXT.decode(self.call.arguments_json)
        for key in path.split("."):
            value = _member(value, key)
        return value

    def approval_need(self, state: SessionState, hook_reason: str | None) -> ApprovalNeed | None:
        """Why a person must approve the call as a matter of routine. `hook_reason` is a before-hook's request."""
        name = self.call.tool_name
        tier = self.tool.definition.tier
        if hook_reason is not None:
            return ApprovalNeed(pb.APPROVAL_CAUSE_HOOK, hook_reason or f"a hook wants this call of {name} approved")
        for rule in self.rules:
            if rule.limit and self.is_above_ask(rule):
                return ApprovalNeed(pb.APPROVAL_CAUSE_RULE, f"{rule.limit.argument} is over {rule.limit.ask_above}")
        if tier >= pb.TIER_ALWAYS_CONFIRM:
            return ApprovalNeed(pb.APPROVAL_CAUSE_TIER, f"every call of {name} needs approval")
        if tier == pb.TIER_CONFIRM_ONCE and not self._is_granted(state):
            return ApprovalNeed(pb.APPROVAL_CAUSE_TIER, f"{name} needs approval once in a session")
        return None

    def is_above_ask(self, rule: ToolRule) -> bool:
        if rule.limit is None or rule.limit.ask_above is None:
            return False
        amount = self._amount(rule.limit)
        return amount is not None and amount > rule.limit.ask_above

    def _is_granted(self, state: SessionState) -> bool:
        granted_in = state.granted_tools.get(tool_id(self.tool))
        if not self.plan.unattended or state.run is None:
            return granted_in is not None
        # Whoever approved a call of an earlier run is not watching this one.
        is_spared = not state.run.withholds_grants and any(rule.grant_unattended for rule in self.rules)
        return is_spared or granted_in == state.run.id

    def limit_check(self, *, spend: bool) -> LimitCheck:
        debits = []
        for rule, limit, amount in self._amounts():
            if limit.per_day is not None and amount is not None and not self.tool.from_end_user:
                debits.append(Debit(limit.argument, amount, rule.match, limit.per_day))
        return LimitCheck(
            self.call.call_id, self.call.tool_name, tuple(debits), spend, self.tool.origin_name, self.agent_checks
        )

    def _amounts(self) -> Iterator[tuple[ToolRule, ArgumentLimit, Decimal | None]]:
        for rule in self.rules:
            if rule.limit is not None:
                yield rule, rule.limit, self._amount(rule.limit)

    def _amount(self, limit: ArgumentLimit) -> Decimal | None:
        value = self._argument(limit.argument)
        return Decimal(value) if isinstance(value, str) and _AMOUNT.fullmatch(value) else None


def is_risky(tool: pb.ToolDefinition, rules: Sequence[ToolRule]) -> bool:
    """Whether someone has said, in any way, that the tool's effects matter. `rules` are those that match it."""
    if tool.tier >= pb.TIER_ALWAYS_CONFIRM or tool.has_reconcile or tool.once_per:
        return True
    return bool(rules) and any(rule.limit or rule.once_per for rule in rules)


def apply_tiers(tool: BoundTool, rules: Sequence[ToolRule]) -> None:
    """Gives a tool the riskiest of its own tier, if it has one, and those of the rules that match it."""
    if tiers := [tier_named(rule.tier) for rule in rules if rule.tier]:
        declared = [tool.definition.tier] if tool.definition.tier else []
        tool.only_reads |= tool.definition.tier == pb.TIER_READ_ONLY
        tool.definition.idempotent |= tool.only_reads
        tool.definition.tier = max(tiers + declared, key=risk)


def with_raised_tier(tool: BoundTool, rules: Sequence[ToolRule]) -> BoundTool:
    """A run's tool, or a copy if a rule has raised its tier since the run began."""
    if any(rule.tier and risk(tier_named(rule.tier)) > risk(tool.definition.tier) for rule in rules):
        tool = copy(tool)
        apply_tiers(tool, rules)
    return tool


def _member(value: object, key: str) -> object:
    """None if the key also stands in another case, which some tools' parsers, such as Go's, would read instead."""
    if isinstance(value, dict) and [each for each in value if each.casefold() == key.casefold()] == [key]:
        return value[key]
    return None


def blocked_text(denial: Denial) -> str:
    advice = "The call did not run. Do not try to get around this; tell the user."
    return orjson.dumps({"error": "blocked", "gate": denial.gate, "reason": denial.reason, "advice": advice}).decode()
