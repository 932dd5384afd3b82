"""The form for a rehearsal. It costs money, so only the page's script starts one, when a person asks."""

from turnwire import v1 as pb
from turnwire_server.api.http.console.visit import Page, Visit


async def rehearsal(visit: Visit) -> Page:
    visit.caller.require("admin")
    visit.caller.require("read")
    return Page("rehearsal.html", {"agents": (await visit.call(pb.ListAgentsRequest())).agents})
