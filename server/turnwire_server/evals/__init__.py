"""The eval harness, a client of the service. docs/evals.md is the reference."""

from turnwire_server.evals.baseline import Comparison, compare, load_baseline
from turnwire_server.evals.junit import junit_xml
from turnwire_server.evals.report import Report, ScenarioResult, Trial
from turnwire_server.evals.scenarios import Scenario, load_scenarios
from turnwire_server.evals.suite import evaluate

__all__ = [
    "Comparison",
    "Report",
    "Scenario",
    "ScenarioResult",
    "Trial",
    "compare",
    "evaluate",
    "junit_xml",
    "load_baseline",
    "load_scenarios",
]
