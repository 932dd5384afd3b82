"""What an eval found, and the figures that follow from it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from math import ceil
from statistics import fmean
from typing import Any

from google.protobuf.json_format import MessageToDict

from turnwire import v1 as pb
from turnwire_server.evals.baseline import Comparison


@dataclass(kw_only=True)
class Trial:
    """One try at a scenario."""

    scenario_id: str
    unique: str
    """What stood for {{unique}}."""
    failed_checks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    session_id: str = ""
    answer: str = ""
    latency_ms: int = 0
    receipt: pb.Receipt = field(default_factory=pb.Receipt)
    """Empty if the task never began, or outlasted its abort."""
    setup_receipts: list[pb.Receipt] = field(default_factory=list)
    trajectory: list[pb.Message] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failed_checks

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            **vars(self),
            "receipt": _receipt(self.receipt),
            "setup_receipts": [_receipt(each) for each in self.setup_receipts],
            "trajectory": [MessageToDict(each, preserving_proto_field_name=True) for each in self.trajectory],
        }


@dataclass
class Metrics:
    """The figures of a set of trials. docs/evals.md defines each."""

    success_rate: float
    needs_intervention_rate: float
    avg_steps_on_success: float | None
    invalid_call_rate: float
    input_tokens: int
    output_tokens: int
    unreported_calls: int
    cost_usd: str | None
    """None when no cost is known. It leaves out the `unpriced_models`."""
    unpriced_models: list[str]
    latency_p50_ms: int | None
    latency_p95_ms: int | None


def measure(trials: Sequence[Trial]) -> Metrics:
    """Works out the figures. Tokens and cost include the set-up's runs, and the rest do not."""
    own = [trial.receipt for trial in trials]
    spent = own + [receipt for trial in trials for receipt in trial.setup_receipts]
    steps = [trial.receipt.steps for trial in trials if trial.passed]
    costs = [Decimal(usd) for receipt in spent for usd in receipt.cost.usd_by_model.values()]
    latencies = sorted(trial.latency_ms for trial in trials if trial.session_id)
    return Metrics(
        success_rate=len(steps) / len(trials),
        needs_intervention_rate=fmean(each.stop_reason != pb.STOP_REASON_COMPLETED for each in own),
        avg_steps_on_success=fmean(steps) if steps else None,
        invalid_call_rate=sum(each.tools.invalid for each in own) / max(1, sum(each.tools.total for each in own)),
        input_tokens=sum(each.usage.input_tokens for each in spent),
        output_tokens=sum(each.usage.output_tokens for each in spent),
        unreported_calls=sum(each.usage.unreported_calls for each in spent),
        cost_usd=f"{sum(costs):f}" if costs else None,
        unpriced_models=sorted({model for each in spent for model in each.cost.unpriced_models}),
        latency_p50_ms=_percentile(latencies, 50),
        latency_p95_ms=_percentile(latencies, 95),
    )


@dataclass
class ScenarioResult:
    """All the trials of one scenario."""

    id: str
    warnings: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)

    @property
    def passes(self) -> int:
        return sum(trial.passed for trial in self.trials)

    @property
    def pass_rate(self) -> float:
        return self.passes / len(self.trials)

    @property
    def failed_checks(self) -> list[str]:
        return list(dict.fromkeys(check for trial in self.trials for check in trial.failed_checks))

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "passed": not self.failed_checks,
            "pass_rate": self.pass_rate,
            "failed_checks": self.failed_checks,
            "warnings": self.warnings,
            "trials": [trial.to_dict() for trial in self.trials],
        }


@dataclass
class Report:
    """The result of an eval: every trial of every scenario."""

    scenarios: list[ScenarioResult]
    duration_ms: int

    @property
    def metrics(self) -> Metrics:
        return measure([trial for scenario in self.scenarios for trial in scenario.trials])

    @property
    def pass_rates(self) -> dict[str, float]:
        return {scenario.id: scenario.pass_rate for scenario in self.scenarios}

    @property
    def flaky(self) -> list[str]:
        """The scenarios that passed some of their trials, but not all."""
        return [name for name, rate in self.pass_rates.items() if 0 < rate < 1]

    def to_json(self, comparison: Comparison | None = None) -> str:
        """The report as the command prints it. It is all ASCII, so that no shell's code page can spoil it."""
        used = (each.receipt.coverage.models_used for scenario in self.scenarios for each in scenario.trials)
        document = {
            **asdict(self.metrics),
            "duration_ms": self.duration_ms,
            "models": sorted(set().union(*used)),
            "flaky": self.flaky,
            **(asdict(comparison) if comparison else {}),
            "scenarios": [scenario.to_dict() for scenario in self.scenarios],
        }
        return json.dumps(document, indent=2)


def _percentile(ordered: Sequence[int], percent: int) -> int | None:
    return ordered[ceil(len(ordered) * percent / 100) - 1] if ordered else None


def _receipt(receipt: pb.Receipt) -> dict[str, Any] | None:
    if not receipt.stop_reason:
        return None
    return MessageToDict(receipt, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
