"""The forms for a rehearsal and a backtest. They cost time or money, so only a person starts one."""

from functools import partial

from turnwire_server.api.http.console.pages.agents import all_agents
from turnwire_server.api.http.console.visit import Page, Visit


async def _form(template: str, visit: Visit) -> Page:
    visit.caller.require("admin")
    visit.caller.require("read")
    return Page(template, {"agents": await all_agents(visit)})


rehearsal = partial(_form, "rehearsal.html")
backtest = partial(_form, "backtest.html")
