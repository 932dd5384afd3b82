"""Reads the rules of a draft, which may be a whole config. Of the rest, only the names of keys are looked at."""

import tomllib
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from pydantic import RootModel

from turnwire_server.policy.rules import ToolRule
from turnwire_server.policy.settings import AgentSettings, TenantPolicy
from turnwire_server.session.content import clip
from turnwire_server.util import long_work
from turnwire_server.util.errors import ConfigError, invalid, over_limit
from turnwire_server.util.settings import validate

MAX_BYTES = 1 << 20
MAX_RULES = 1000
MAX_PROBLEMS_BYTES = 1500
"""A refusal travels in gRPC's trailers, which are small."""
FIELD = "draft_toml"

Draft = dict[str, ToolRule]
"""The rules in their order, by their places, such as "tool_rules.2"."""


class _Placed(RootModel[Draft], defer_build=True):
    """A draft as a model, so that a rule's mistakes are named as they are when a config loads."""


async def read_draft(text: str, tenant: str, config_keys: Collection[str]) -> Draft:
    """The rules for every tenant, and then this one's own."""
    if len(text.encode()) > MAX_BYTES:
        raise over_limit(f"{FIELD}: a draft can have up to {MAX_BYTES >> 20} MiB", FIELD)
    try:
        parsed = await long_work.run(partial(tomllib.loads, text.removeprefix("\ufeff")), on_thread=True)
    except (ValueError, RecursionError) as error:
        raise invalid(FIELD, clip(str(error), MAX_PROBLEMS_BYTES)) from None
    given = dict(_rules_in(parsed, tenant, config_keys))
    if len(given) > MAX_RULES:
        raise over_limit(f"{FIELD}: a draft can have up to {MAX_RULES:,} rules", FIELD)
    draft: Draft = {}
    problems = []
    for place, rule in given.items():
        try:
            draft |= (await long_work.run(partial(validate, _Placed, {place: rule}, ""), on_thread=True)).root
        except ConfigError as error:
            problems += [_with_name(line, rule) for line in str(error).splitlines()]
    if problems:
        raise invalid(FIELD, clip("\n".join(problems), MAX_PROBLEMS_BYTES))
    if not any(rule.requirement for rule in draft.values()):
        whose = f" for the tenant {tenant!r}" if "tenants" in parsed else ""
        raise invalid(FIELD, f"no rule{whose} has `require`, so there is nothing to test")
    return draft


def _rules_in(config: dict[str, Any], tenant: str, config_keys: Collection[str]) -> Iterator[tuple[str, object]]:
    """A rule under a misspelt or misplaced heading is refused, or else the report would pass for the whole draft's."""
    _table(config, "", config_keys)
    for name, agent in _table(config.get("agents", {}), "agents.").items():
        _table(agent, f"agents.{name}.", AgentSettings.model_fields)
    own = _table(config.get("tenants", {}), "tenants.").get(tenant, {})
    _table(own, f"tenants.{tenant}.", TenantPolicy.model_fields)
    for place, section in (("tool_rules", config), (f"tenants.{tenant}.tool_rules", own)):
        if not isinstance(rules := section.get("tool_rules", []), list):
            raise invalid(FIELD, f"{place}: begin each rule with [[{place}]]")
        yield from ((f"{place}.{number}", rule) for number, rule in enumerate(rules))


def _table(given: object, prefix: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise invalid(FIELD, f"{prefix[:-1]:.200}: it must be a table")
    if keys is not None and (unknown := [key for key in given if key not in keys]):
        raise invalid(FIELD, f"{prefix + unknown[0]:.200}: unknown key")
    return given


def _with_name(problem: str, rule: object) -> str:
    name = rule.get("name") if isinstance(rule, dict) else None
    return f"{problem} (rule {name!r})" if name and f"rule {name!r}" not in problem else problem
