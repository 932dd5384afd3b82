"""What a draft would have made of one conversation's calls, and of the approvals that they were given."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache, partial

from turnwire import v1 as pb
from turnwire_server.backtest.drafts import Draft
from turnwire_server.backtest.report import GrowingReport
from turnwire_server.policy import verdicts
from turnwire_server.policy.evidence import Evidence
from turnwire_server.policy.gates import Breach, GatedCall, apply_tiers
from turnwire_server.policy.rules import as_meant_for, takes_turns
from turnwire_server.session.bound_tools import tool_id
from turnwire_server.session.passages import BlockedByRule, Closed, Decided, Gated
from turnwire_server.session.record_pb2 import BoundTool, Passage
from turnwire_server.session.state import SessionState
from turnwire_server.util.ids import derived_id

_ROUTINE = (pb.APPROVAL_CAUSE_TIER, pb.APPROVAL_CAUSE_RULE)


class Selection:
    """A draft, and the calls that it is tried on."""

    def __init__(self, draft: Draft, since: float, agent: str) -> None:
        self.since = since
        self.agent = agent
        self.requirements = [rule.requirement for rule in draft.values() if rule.requirement]
        self.takes_turns = partial(takes_turns, list(draft.values()))
        self._draft = draft
        self._by_names = lru_cache(maxsize=1024)(self._matching)

    def rules_for(self, tool: BoundTool) -> Draft:
        return self._by_names(tool.definition.name, tool.origin_name)

    def _matching(self, name: str, origin_name: str) -> Draft:
        tool = BoundTool(definition=pb.ToolDefinition(name=name), origin_name=origin_name)
        return {place: meant for place, rule in self._draft.items() for meant in as_meant_for(tool, [rule])}


@dataclass(slots=True)
class _JudgedCall:
    """A call between its first gate and its end."""

    gate: Gated
    """Its latest."""
    is_of_agent: bool
    is_chosen: bool
    failed: set[str] = field(default_factory=set)
    would_pass: bool = False
    """A tier or a rule asked at its latest gate, and the draft would have let it through in their place."""


class Judge:
    """Takes what `Conversations.read` gives of one session, in order."""

    def __init__(self, selection: Selection, report: GrowingReport, give_way: Callable[[], Awaitable[None]]) -> None:
        self._selection = selection
        self._report = report
        self._give_way = give_way
        self._evidence = Evidence(selection.requirements)
        self._calls: dict[str, _JudgedCall] = {}
        self._grants: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """By session: only the tools that the draft would have asked about once, and that were then let run."""

    async def take(self, entry: Passage | Gated | BlockedByRule | Decided | Closed) -> None:
        match entry:
            case Passage():
                await self._evidence.take(entry)
                self._report.add_result(entry.tool_names)
            case Gated():
                await self._judge(entry)
            case BlockedByRule(gate) if self._is_of_agent(gate) and gate.time >= self._selection.since:
                self._judge_blocked(gate)
            case Decided() if entry.call_id in self._calls:
                self._decided(self._calls[entry.call_id], entry.decision)
            case Closed():
                self._calls.pop(entry.call_id, None)

    async def _judge(self, gate: Gated) -> None:
        rules = self._selection.rules_for(_tool_of(gate))
        call = self._calls.get(gate.call.call_id) or self._begin(gate, rules)
        call.gate = gate
        if call.is_chosen:
            breaches = []
            for place, rule in rules.items():
                for breach in verdicts.breaches(self._evidence, [rule], gate.run, gate.call, gate.time):
                    breaches.append(breach)
                    if place not in call.failed:
                        call.failed.add(place)
                        self._report.add_failure(place, gate, breach.error)
                await self._give_way()
            is_routine = gate.approval is not None and gate.approval.cause in _ROUTINE
            call.would_pass = is_routine and self._lets_through(gate, rules, breaches)
        if gate.approval is None:
            self._grant(gate)

    def _judge_blocked(self, gate: Gated) -> None:
        """A draft that loosens or drops a rule must not look clean because that rule has worked."""
        rules = [rule for rule in self._selection.rules_for(_tool_of(gate)).values() if rule.requirement]
        breaches = verdicts.breaches(self._evidence, rules, gate.run, gate.call, gate.time)
        if all(breach.rule.otherwise == "log" for breach in breaches):
            self._report.add_unblocked(gate)

    def _is_of_agent(self, gate: Gated) -> bool:
        run = gate.run
        delegating = self._calls.get(derived_id("call", run.id))
        is_named = self._selection.agent in (run.info.name, run.plan.agent.name) or not self._selection.agent
        return is_named or (delegating is not None and delegating.is_of_agent)

    def _begin(self, gate: Gated, rules: Draft) -> _JudgedCall:
        is_of_agent = self._is_of_agent(gate)
        call = self._calls[gate.call.call_id] = _JudgedCall(
            gate, is_of_agent, is_of_agent and gate.time >= self._selection.since
        )
        if call.is_chosen:
            self._report.totals.calls += 1
            self._report.judged.update(place for place, rule in rules.items() if rule.requirement)
        return call

    def _lets_through(self, gate: Gated, rules: Draft, breaches: list[Breach]) -> bool:
        """The draft stands in for the tier that a tool had only if it has a `require` for that tool."""
        if not any(rule.requirement for rule in rules.values()):
            return False
        tool = copy(_tool_of(gate))
        tool.definition.tier = pb.TIER_READ_ONLY
        apply_tiers(tool, meant := list(rules.values()))
        gated = GatedCall(gate.call, tool, gate.run.plan, meant, tool.skills, breaches=breaches)
        grants = SessionState(run=gate.run, granted_tools=self._grants[gate.run.info.session_id])
        is_stopped = gated.denial() or gated.breaking("block") or gated.breaking("ask")
        return not (is_stopped or gated.approval_need(grants, None))

    def _decided(self, call: _JudgedCall, decision: pb.ApprovalDecided) -> None:
        is_approved = decision.verdict == pb.VERDICT_APPROVED
        is_edited = decision.arguments_json not in ("", call.gate.call.arguments_json)
        if is_approved:
            self._grant(call.gate)
            self._report.totals.approvals_given += call.is_chosen
            self._report.totals.approvals_spared += call.would_pass and not is_edited
        if call.would_pass and (is_edited or decision.verdict == pb.VERDICT_DENIED):
            self._report.add_let_through(call.gate, decision)

    def _grant(self, gate: Gated) -> None:
        tool = _tool_of(gate)
        if any(rule.tier == "confirm_once" for rule in self._selection.rules_for(tool).values()):
            self._grants[gate.run.info.session_id][tool_id(tool)] = gate.run.id


def _tool_of(gate: Gated) -> BoundTool:
    return gate.run.tools[gate.call.tool_name]
