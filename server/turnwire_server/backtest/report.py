"""A backtest's report as it grows. It hands over the calls that it lists in parts, and keeps only the counts."""

from collections import Counter
from collections.abc import Hashable, Sequence

from turnwire import v1 as pb
from turnwire_server.backtest.drafts import Draft
from turnwire_server.session.content import clip
from turnwire_server.session.passages import Gated
from turnwire_server.util.tool_patterns import covers

EXCERPT_BYTES = 200
MAX_EXCERPTS = 100
"""In each list. The rest only name their calls, so that a client can hold a very long report."""


class GrowingReport:
    """The counts so far, and the part that is yet to be sent. Rules go by their places in the draft."""

    def __init__(self, draft: Draft) -> None:
        self.totals = pb.BacktestReport()
        self.judged: Counter[str] = Counter()
        self.unmatched = {
            pattern for rule in draft.values() if rule.requirement for pattern in rule.requirement.patterns
        }
        self.unsent = 0
        """The calls that the next part lists."""
        self._rules = {place: rule for place, rule in draft.items() if rule.requirement}
        self._indexes = {place: index for index, place in enumerate(self._rules)}
        self._listed: Counter[Hashable] = Counter()
        self._part = pb.BacktestReport()
        self._rules_in_part: dict[str, pb.RuleReport] = {}
        for place, rule in self._rules.items():
            described = pb.RuleReport(name=rule.label, place=place, match=rule.match, otherwise=rule.otherwise)
            described.require = rule.require or ""
            self._in_part(place).MergeFrom(described)

    def add_result(self, tool_names: Sequence[str]) -> None:
        self.unmatched = {pattern for pattern in self.unmatched if not covers(pattern, *tool_names)}

    def add_failure(self, place: str, gate: Gated, error: str) -> None:
        self._describe(self._in_part(place).failed.add(error=error).call, gate, (place, error))

    def add_let_through(self, gate: Gated, decision: pb.ApprovalDecided) -> None:
        overruled = self._part.let_through.add(decision=decision)
        overruled.decision.reason = clip(decision.reason, EXCERPT_BYTES)
        overruled.decision.arguments_json = clip(decision.arguments_json, EXCERPT_BYTES)
        self._describe(overruled.call, gate, None)

    def add_unblocked(self, gate: Gated) -> None:
        self._describe(self._part.unblocked.add(), gate, "unblocked")

    def next_part(self) -> pb.BacktestReport:
        part = self._part
        self._part, self._rules_in_part, self.unsent = pb.BacktestReport(), {}, 0
        return part

    def last_part(self) -> pb.BacktestReport:
        self._part.MergeFrom(self.totals)
        for place, judged in self.judged.items():
            self._in_part(place).judged = judged
            requirement = self._rules[place].requirement
            patterns = requirement.patterns if requirement else ()
            self._in_part(place).unmatched_patterns.extend(each for each in patterns if each in self.unmatched)
        return self.next_part()

    def _in_part(self, place: str) -> pb.RuleReport:
        if place not in self._rules_in_part:
            self._rules_in_part[place] = self._part.rules.add(index=self._indexes[place])
        return self._rules_in_part[place]

    def _describe(self, call: pb.StoredCall, gate: Gated, in_list: Hashable) -> None:
        call.session_id, call.run_id = gate.run.info.session_id, gate.run.id
        call.call_id, call.tool_name = gate.call.call_id, gate.call.tool_name
        call.time.FromMicroseconds(round(gate.time * 1e6))
        self.unsent += 1
        self._listed[in_list] += 1
        if self._listed[in_list] <= MAX_EXCERPTS:
            call.arguments_excerpt = clip(gate.call.arguments_json, EXCERPT_BYTES)
