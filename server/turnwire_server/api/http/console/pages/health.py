"""Health: models, hosts, MCP servers, cooldowns, webhooks and kill switches."""

from turnwire import v1 as pb
from turnwire_server.api.http.console.visit import Page, Visit
from turnwire_server.util.wording import count


async def health(visit: Visit) -> Page:
    report: pb.GetHealthResponse = await visit.call(pb.GetHealthRequest())
    webhooks = (await visit.call(pb.ListWebhooksRequest())).webhooks
    amiss = {
        ("model", "failing"): len(report.failing_models),
        ("toolset", "with no host"): len(report.unserved_toolsets),
        ("MCP server", "failing"): sum(bool(server.error) for server in report.mcp_servers),
        ("key", "in a cooldown"): len(report.resting_keys),
        ("webhook", "failing"): sum(bool(webhook.failures) for webhook in webhooks),
        ("tool pattern", "switched off"): len(report.kill_switches),
    }
    problems = [f"{count(number, noun)} {how}" for (noun, how), number in amiss.items() if number]
    if report.last_reload_failed:
        problems.append("The last reload of the config failed")
    if report.scheduler_unavailable:
        problems.append("Temporal cannot be reached")
    if report.hold_reason:
        problems.insert(0, f"Runs are held, because {report.hold_reason}")
    return Page("health.html", {"report": report, "webhooks": webhooks, "problems": problems})
