"""The gate of `require`: which rules a call breaks, what follows, and who may decide its approval."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.policy.evidence import Evidence
from turnwire_server.policy.gates import Breach, GatedCall
from turnwire_server.policy.rules import ToolRule
from turnwire_server.session.passages import names_in_run
from turnwire_server.session.state import Run, SessionState
from turnwire_server.util.tool_patterns import covers


def breaches(evidence: Evidence, rules: Sequence[ToolRule], run: Run, call: pb.ToolStarted, now: float) -> list[Breach]:
    """`rules` are those that match the call's tool."""
    found = []
    for rule in rules:
        if rule.requirement and (error := evidence.judge(rule.requirement, run, call, now)) is not None:
            found.append(Breach(rule, error))
    return found


def awaits_late_result(state: SessionState, rules: Sequence[ToolRule]) -> bool:
    """Whether a rule reads a late result that has come, but joins the conversation only after this step."""
    if not state.late_results:
        return False
    succeeded = [late.call.tool for late in state.late_results.values() if not late.answer.returned.output.is_error]
    patterns = (pattern for rule in rules if rule.requirement for pattern in rule.requirement.listed)
    return any(covers(pattern, *names_in_run(tool)) for pattern in patterns for tool in succeeded)


def is_among(rule: ToolRule, shown: Collection[pb.BrokenRule]) -> bool:
    """A rule that a reload has rewritten is another rule."""
    return any((each.name, each.require) == (rule.label, rule.require) for each in shown)


class Approvers(NamedTuple):
    """Who may decide an approval, of those who have the scope."""

    named: frozenset[str] | None = None
    """Those that every rule names, if any names some."""
    excluded: str = ""

    def admit(self, principal: str) -> bool:
        return principal != self.excluded and (self.named is None or principal in self.named)

    @property
    def admit_nobody(self) -> bool:
        return self.named is not None and not self.named - {self.excluded}

    def __str__(self) -> str:
        if self.named is None:
            return "someone other than whoever started the run"
        return " or ".join(sorted(self.named - {self.excluded})) or "nobody"


def approvers(gated: GatedCall, broken: Collection[pb.BrokenRule], starter: str) -> Approvers:
    """A rule that asks only sometimes names its approvers only for those times."""
    found = Approvers()
    for rule in gated.rules:
        asks_sometimes = not rule.tier and (
            rule.otherwise != "block" or (rule.limit and rule.limit.ask_above is not None)
        )
        if rule.names_approvers and (not asks_sometimes or is_among(rule, broken) or gated.is_above_ask(rule)):
            if rule.approvers is not None:
                named = frozenset(rule.approvers)
                found = found._replace(named=named if found.named is None else named & found.named)
            found = found._replace(excluded=starter) if rule.distinct_approver else found
    return found
