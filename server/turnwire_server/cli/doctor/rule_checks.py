"""Doctor's check of the tool rules, against the tools that can be known without starting a run."""

from collections.abc import Collection, Iterator

from turnwire_server.cli.doctor.findings import Finding
from turnwire_server.config import Config
from turnwire_server.policy.caller import DEFAULT_TENANT
from turnwire_server.policy.near_misses import near_misses


def check_rules(config: Config, mcp_tools: Collection[str], hosted: dict[str, set[str]]) -> Iterator[Finding]:
    shared = set(mcp_tools)
    for agent in config.agents.values():
        shared.update(agent.builtin_tools, (tool.name for tool in agent.deferred_tools))
    warnings = (
        warning
        for tenant in sorted({DEFAULT_TENANT, *config.tenants, *hosted})
        for warning in near_misses(config.rules_for(tenant), sorted(shared | hosted.get(tenant, set())), typos=True)
    )
    for warning in dict.fromkeys(warnings):
        yield Finding("warning", "tool rules", warning)
