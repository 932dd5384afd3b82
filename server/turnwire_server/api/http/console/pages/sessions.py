"""The list of sessions and its search, one session's conversation, and the chat, which is one that can be joined."""

import re
from typing import Any

from turnwire import v1 as pb
from turnwire_server.api.http.console.marking import Marker
from turnwire_server.api.http.console.pages.agents import all_agents
from turnwire_server.api.http.console.pages.inbox import Waiting
from turnwire_server.api.http.console.timeline import Timeline
from turnwire_server.api.http.console.visit import PAGE_SIZE, Page, Visit
from turnwire_server.session import run_states

EVENTS_SHOWN = 1500


async def session_list(visit: Visit) -> Page:
    user_key = visit.text("user")
    token = visit.text("page")
    if query := _query(visit):
        search = pb.SearchSessionsRequest(query=query, user_key=user_key, page_size=PAGE_SIZE, page_token=token)
        search.all_users = not user_key and visit.caller.user_key is None
        search.include_calls = visit.caller.user_key is None
        return Page("sessions.html", {"listed": await visit.call(search), "marker": Marker(query)})
    listing = pb.ListSessionsRequest(user_key=user_key or None, page_size=PAGE_SIZE, page_token=token)
    return Page("sessions.html", {"listed": await visit.call(listing)})


def _query(visit: Visit) -> str:
    """People write an order's number as "#7", and its calls have 7."""
    return re.sub(r"(?<!\S)#(?=\d)", "", visit.text("q"))


async def session(visit: Visit) -> Page:
    conversation = await _conversation(visit, visit.path["session_id"])
    return Page("session.html", conversation | {"marker": Marker(_query(visit))})


async def chat(visit: Visit) -> Page:
    agents = await all_agents(visit)
    name, _, version = visit.text("agent").partition("@")
    agent = next((each for each in agents if each.name == name), None)
    if agent is None:
        return Page("agents.html", {"agents": agents})
    if version:  # The list has the model of the published version, which this may not be.
        agent = pb.AgentSummary(name=visit.text("agent"))
    session_id = visit.text("session")
    conversation = await _conversation(visit, session_id) if session_id else {"session": None, "live_run": None}
    return Page("chat.html", {"agent": agent} | conversation)


async def _conversation(visit: Visit, session_id: str) -> dict[str, Any]:
    """The latest events are shown, unless the address names the last one to show, or a search's hit."""
    found: pb.Session = (await visit.call(pb.GetSessionRequest(session_id=session_id))).session
    hit = visit.number("hit", 0)
    last = min(visit.number("through", hit + EVENTS_SHOWN // 3 if hit else found.last_sequence), found.last_sequence)
    after = max(0, last - EVENTS_SHOWN)
    timeline = Timeline(hit)

    async def take(frame: pb.WatchResponse) -> bool:
        for event in frame.events:
            timeline.add(event)
        return timeline.sequence >= last and not timeline.has_open_call(last)

    await visit.stream(pb.WatchRequest(session_id=session_id, after_sequence=after, stop_at_end=True), take)
    timeline.cut(last)
    # An approver may read the conversation behind a card, and may not list runs.
    listed = await visit.call_if_allowed(pb.ListRunsRequest(session_id=session_id, page_size=PAGE_SIZE))
    runs = listed.runs if listed else []
    timeline.settle(each for run in runs for each in run.receipt.settlements)
    return {
        "session": found,
        "timeline": timeline,
        "after": after,
        "runs": runs,
        "live_run": next((run for run in reversed(runs) if run.state in run_states.LIVE), None),
        "pending": await Waiting.read(visit, session_id),
    }
