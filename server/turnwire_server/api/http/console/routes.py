"""The console's addresses, and what every page shares: credentials, the count of what waits, and refusals."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path

from grpc import StatusCode
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from turnwire_server.api.api import Api
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.http.callers import caller_of
from turnwire_server.api.http.console.pages import health, inbox, rehearsal, runs, sessions, spending
from turnwire_server.api.http.console.rendering import render
from turnwire_server.api.http.console.visit import Page, Visit
from turnwire_server.api.http.responses import status_of
from turnwire_server.util.errors import Refused

MakePage = Callable[[Visit], Awaitable[Page]]
PAGES: dict[str, tuple[str, MakePage]] = {
    "/": ("inbox", inbox.inbox),
    "/console/runs": ("runs", runs.run_list),
    "/console/runs/{run_id}": ("runs", runs.run),
    "/console/runs/{run_id}/request": ("runs", runs.model_request),
    "/console/sessions": ("sessions", sessions.session_list),
    "/console/sessions/{session_id}": ("sessions", sessions.session),
    "/console/spending": ("spending", spending.spending),
    "/console/rehearsal": ("runs", rehearsal.rehearsal),
    "/console/health": ("health", health.health),
    "/console/chat": ("chat", sessions.chat),
}
"""By path: the section of the menu that a page belongs to, and what makes it."""
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {"content-security-policy": _POLICY, "referrer-policy": "same-origin"}
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def console_routes(api: Api, authenticator: Authenticator) -> Iterator[Route]:
    """The routes `/` and `/console/...`."""
    for path, (section, make) in PAGES.items():
        yield Route(path, partial(_serve, api, authenticator, section, make))
    for file in Path(__file__).with_name("static").iterdir():
        if media_type := _MEDIA_TYPES.get(file.suffix):
            response = Response(file.read_bytes(), media_type=media_type)
            yield Route(f"/console/static/{file.name}", response, methods=["GET"])


async def _serve(api: Api, authenticator: Authenticator, section: str, make: MakePage, request: Request) -> Response:
    shared: dict[str, object] = {"section": section, "visit": None, "waiting": None}
    status = 200
    try:
        visit = Visit(api, await caller_of(request, authenticator), request)
        shared |= {"visit": visit, "waiting": await inbox.Waiting.read(visit)}
        page = await make(visit)
    except Refused as refusal:
        status = status_of(refusal)
        template = "sign_in.html" if refusal.code is StatusCode.UNAUTHENTICATED else "refused.html"
        page = Page(template, {"refusal": refusal, "sent_token": "authorization" in request.headers})
    # A long timeline takes long enough to hold up runs.
    html = await asyncio.to_thread(render, page.template, shared | page.values)
    return HTMLResponse(html, status, _HEADERS | ({"www-authenticate": "Bearer"} if status == 401 else {}))
