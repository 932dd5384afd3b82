"""The console's addresses, and what every page shares: credentials, the count of what waits, and refusals."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from grpc import StatusCode
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from turnwire_server.api.api import Api
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.http.callers import caller_of
from turnwire_server.api.http.console.pages import agents, effects, health, inbox, reports, runs, sessions, spending
from turnwire_server.api.http.console.rendering import render
from turnwire_server.api.http.console.visit import Page, Visit
from turnwire_server.api.http.responses import status_of
from turnwire_server.policy.caller import Caller
from turnwire_server.util.errors import Refused


class Address(NamedTuple):
    """A page's place in the console. The first of a section that a visitor may open is its entry in their menu."""

    path: str
    section: str
    make: Callable[[Visit], Awaitable[Page]]
    scopes: tuple[str, ...]
    """Any of these opens it, and "admin read" means both. It only hides links: the RPCs are what refuse."""
    is_for_end_users: bool = False

    def is_open_to(self, caller: Caller) -> bool:
        if caller.user_key is not None and not self.is_for_end_users:
            return False
        return any(caller.scopes.issuperset(each.split()) for each in self.scopes)


PAGES = (
    Address("/", "inbox", inbox.inbox, ("read", "approve", "admin"), is_for_end_users=True),
    Address("/console/runs", "runs", runs.run_list, ("read", "admin"), is_for_end_users=True),
    Address("/console/runs/{run_id}", "runs", runs.run, ("read",), is_for_end_users=True),
    Address("/console/runs/{run_id}/request", "runs", runs.model_request, ("read",)),
    Address("/console/sessions", "sessions", sessions.session_list, ("read",), is_for_end_users=True),
    Address("/console/sessions/{session_id}", "sessions", sessions.session, ("read", "approve"), is_for_end_users=True),
    Address("/console/effects", "effects", effects.effects, ("read",)),
    Address("/console/agents", "agents", agents.agent_list, ("read", "run")),
    Address("/console/versions", "agents", agents.versions, ("admin read",)),
    Address("/console/rehearsal", "agents", reports.rehearsal, ("admin read",)),
    Address("/console/backtest", "agents", reports.backtest, ("admin read",)),
    Address("/console/chat", "agents", sessions.chat, ("read run",)),
    Address("/console/spending", "spending", spending.spending, ("read", "admin")),
    Address("/console/health", "health", health.health, ("admin",)),
)
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {"content-security-policy": _POLICY, "referrer-policy": "same-origin"}
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def console_routes(api: Api, authenticator: Authenticator) -> Iterator[Route]:
    """The routes `/` and `/console/...`."""
    for address in PAGES:
        yield Route(address.path, partial(_serve, api, authenticator, address))
    for file in Path(__file__).with_name("static").iterdir():
        if media_type := _MEDIA_TYPES.get(file.suffix):
            response = Response(file.read_bytes(), media_type=media_type)
            yield Route(f"/console/static/{file.name}", response, methods=["GET"])


async def _serve(api: Api, authenticator: Authenticator, address: Address, request: Request) -> Response:
    shared: dict[str, object] = {"section": address.section, "visit": None, "waiting": None}
    status = 200
    try:
        visit = Visit(api, await caller_of(request, authenticator), request)
        shared |= {"visit": visit, "waiting": await inbox.Waiting.read(visit)} | _ways_open_to(visit.caller)
        page = await address.make(visit)
    except Refused as refusal:
        status = status_of(refusal)
        template = "sign_in.html" if refusal.code is StatusCode.UNAUTHENTICATED else "refused.html"
        page = Page(template, {"refusal": refusal, "sent_token": "authorization" in request.headers})
    # A long timeline takes long enough to hold up runs.
    html = await asyncio.to_thread(render, page.template, shared | page.values)
    return HTMLResponse(html, status, _HEADERS | ({"www-authenticate": "Bearer"} if status == 401 else {}))


def _ways_open_to(caller: Caller) -> dict[str, object]:
    """The caller's menu, and the paths that page.js takes out of every link."""
    menu: dict[str, str] = {}
    for each in PAGES:
        if each.is_open_to(caller) and "{" not in each.path:
            menu.setdefault(each.section, each.path)
    return {"menu": menu, "closed_paths": [each.path for each in PAGES if not each.is_open_to(caller)]}
