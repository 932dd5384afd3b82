"""The list of agents, and a stored agent's versions: how each has done, and what differs between two."""

import asyncio
from collections import defaultdict

from turnwire import v1 as pb
from turnwire_server.api.http.console.differences import differences
from turnwire_server.api.http.console.visit import PAGE_SIZE, Page, Visit

RUNS_COUNTED = 1000
RUNS_SHOWN = 20


async def agent_list(visit: Visit) -> Page:
    return Page("agents.html", {"agents": await all_agents(visit)})


async def all_agents(visit: Visit) -> list[pb.AgentSummary]:
    return [agent async for page in visit.pages(pb.ListAgentsRequest()) for agent in page.agents]


async def versions(visit: Visit) -> Page:
    """Unless the address names two versions, the newest is compared with the published one, or the one before it."""
    if not (name := visit.text("agent")):
        return await agent_list(visit)

    async def get(number: int) -> pb.AgentVersion:
        found: pb.GetAgentResponse = await visit.call(pb.GetAgentRequest(name=name, version=number))
        return found.version

    current = await get(0)
    published = current.version if current.published else 0
    new = await get(visit.number("to", current.latest_version))
    before = published if 0 < published < new.version else max(new.version - 1, 1)
    old = await get(visit.number("from", before))
    latest = await visit.call(pb.ListRunsRequest(name=name, page_size=RUNS_COUNTED))
    runs: defaultdict[int, list[pb.RunInfo]] = defaultdict(list)
    for run in latest.runs:
        runs[run.agent_version].append(run)
    listing = pb.ListAgentVersionsRequest(name=name, page_size=PAGE_SIZE, page_token=visit.text("page"))
    values = {
        "current": current,
        "published": published,
        "listed": await visit.call(listing),
        "latest": latest,
        "runs": runs,
        "runs_of": visit.number("runs", 0),
        "runs_shown": RUNS_SHOWN,
        "usage": await _usage_by_version(visit),
        "old": old,
        "new": new,
        "settings": await asyncio.to_thread(differences, old, new),
    }
    return Page("versions.html", values)


async def _usage_by_version(visit: Visit) -> dict[str, pb.UsageRow]:
    request = pb.GetUsageRequest(group_by=pb.USAGE_GROUPING_AGENT_VERSION, page_size=1000)
    return {row.key: row async for page in visit.pages(request) for row in page.rows}
