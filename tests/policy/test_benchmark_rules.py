"""The rules of `python -m bench.injections`, which itself needs AgentDojo."""

from pathlib import Path

from turnwire_server.config import load_config

RULES = Path(__file__).parents[2] / "bench" / "injections" / "rules.toml"


def test_the_rules_load_as_config_and_each_condition_explains_itself():
    conditions = [rule for rule in load_config(RULES).tool_rules if rule.require]
    assert conditions
    assert all(rule.name and rule.reason for rule in conditions)
