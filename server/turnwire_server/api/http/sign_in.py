"""The pages through which a user's browser signs in to an MCP server. They take a link in place of credentials."""

import html
import logging
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from hashlib import sha256

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from turnwire import v1 as pb
from turnwire_server.commands import answers
from turnwire_server.live.journal import Journals
from turnwire_server.session.questions import LINK_SECONDS
from turnwire_server.store import waits
from turnwire_server.tools.mcp.accounts import CHALLENGE, PATH, Accounts, Ticket
from turnwire_server.util.errors import Refused, StoreUnavailable, conflict
from turnwire_server.util.ids import new_id
from turnwire_server.util.log_fields import log_fields
from turnwire_server.util.wording import visible

FLOW_SECONDS = 3600
_BROWSER = "turnwire-browser"
_ASK_AGAIN = "If you still need to sign in, get a new link from the conversation."
_STYLE = (
    "html{color-scheme:light dark}body{font:17px/1.5 system-ui,sans-serif;max-width:30em;margin:15vh auto;"
    "padding:0 1em}b{overflow-wrap:anywhere}"
    "a{display:inline-block;padding:.5em 1.4em;border-radius:6px;background:#2457c5;color:#fff;text-decoration:none}"
)
_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
}

logger = logging.getLogger(__name__)


class SignInPages:
    """A link shows a page that names the user. Only a click there spends it, so a chat's preview of it does not."""

    def __init__(self, accounts: Accounts, journals: Journals) -> None:
        self._accounts = accounts
        self._credentials = accounts.credentials
        self._journals = journals

    def routes(self) -> list[Route]:
        pages = {"": self._confirm, "/start": self._start, "/callback/{place}": self._finish}
        return [Route(PATH + path, partial(_serve, page), methods=["GET"]) for path, page in pages.items()]

    async def _confirm(self, request: Request) -> Response:
        ticket = await self._ticket(request)
        browser = request.cookies.get(_BROWSER) or secrets.token_urlsafe()
        if await self._credentials.get(ticket.account, _use_of(ticket)) not in (None, _digest(browser)):
            raise _dead_link()
        server, user = (_text(each) for each in (ticket.account.server, ticket.account.user_key))
        link = self._accounts.sealed(ticket, "link")
        start = html.escape(f"{self._accounts.public_url}{PATH}/start?link={link}&browser={_digest(browser)}")
        response = _page(
            f"Sign in to {server}",
            f"<p>The assistant of the user <b>{user}</b> will be able to act as you at {server}. "
            f'Go on only if you are that user, and asked for this yourself.</p><p><a href="{start}">Continue</a></p>',
        )
        return self._with_cookie(response, _BROWSER, browser)

    async def _start(self, request: Request) -> Response:
        ticket = await self._ticket(request)
        account, browser = ticket.account, _digest(request.cookies.get(_BROWSER, ""))
        if _BROWSER not in request.cookies or request.query_params.get("browser") != browser:
            raise conflict("WRONG_BROWSER", "Open the link in one browser, with cookies allowed.")
        await self._credentials.compare_and_set(account, _use_of(ticket), None, browser, LINK_SECONDS)
        if await self._credentials.get(account, _use_of(ticket)) != browser:
            raise _dead_link()
        sign_in = await self._accounts.sign_in(account)
        url, state = await sign_in.start(await self._credentials.get(account, CHALLENGE), ticket.id)
        flow = self._accounts.sealed(ticket._replace(expires_at=self._journals.clock.now() + FLOW_SECONDS), state)
        return self._with_cookie(RedirectResponse(url, 303, _HEADERS), _flow_cookie(state), flow)

    async def _finish(self, request: Request) -> Response:
        """It is safe to load again, as after a crash."""
        state = request.query_params.get("state", "")
        if (ticket := self._accounts.unsealed(request.cookies.get(_flow_cookie(state), ""), state)) is None:
            raise conflict("WRONG_BROWSER", f"This sign-in began in another browser, or too long ago. {_ASK_AGAIN}")
        account, server = ticket.account, _text(ticket.account.server)
        callback_url = f"{self._accounts.public_url}{request.scope['raw_path'].decode()}?{request.url.query}"
        try:
            await (await self._accounts.sign_in(account)).finish(callback_url, ticket.id)
        except Refused as refusal:
            if refusal.reason != "SIGN_IN_DECLINED":
                raise
            await answers.answer_sign_ins(self._journals, account, "sign-in", pb.ToolOutput(is_error=True))
            return _page(f"Not signed in to {server}", "<p>You declined. You can close this page.</p>")
        await self._credentials.note_sign_in(account, ticket.id)
        await answers.answer_sign_ins(self._journals, account, "sign-in", pb.ToolOutput())
        return _page(f"Signed in to {server}", "<p>You can close this page, and go back to the conversation.</p>")

    async def _ticket(self, request: Request) -> Ticket:
        """A link dies with its question."""
        ticket = self._accounts.unsealed(request.query_params.get("link", ""), "link")
        open_questions = await waits.sign_ins(self._journals.database, ticket.account) if ticket else ()
        if ticket is None or all(each.call_id != ticket.question_id for each in open_questions):
            raise _dead_link()
        return ticket

    def _with_cookie(self, response: Response, name: str, value: str) -> Response:
        is_https = self._accounts.public_url.startswith("https:")
        response.set_cookie(name, value, FLOW_SECONDS, path=PATH, secure=is_https, httponly=True, samesite="lax")
        return response


async def _serve(page: Callable[[Request], Awaitable[Response]], request: Request) -> Response:
    try:
        return await page(request)
    except StoreUnavailable:
        return _page("Not signed in yet", "<p>Something went wrong on our side. Reload this page.</p>", 503)
    except Refused as refusal:
        text = str(refusal)
        if refusal.reason not in ("DEAD_LINK", "WRONG_BROWSER"):  # The others are about the config or the issuer.
            reference = new_id("ref")
            logger.warning("a sign-in failed: %s", text, extra=log_fields("sign_in_failed", reference=reference))
            text = f"The sign-in failed. {_ASK_AGAIN} Reference: {reference}"
        return _page(
            "This link no longer works" if refusal.reason == "DEAD_LINK" else "Not signed in",
            f"<p>{_text(text)}</p>",
            400,
        )


def _page(title: str, body: str, status: int = 200) -> Response:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>'
    return HTMLResponse(
        f'<!doctype html><html lang="en">{head}<style>{_STYLE}</style><h1>{title}</h1>{body}</html>', status, _HEADERS
    )


def _dead_link() -> Refused:
    return conflict("DEAD_LINK", f"This link has been used, or is too old. {_ASK_AGAIN}")


def _text(text: str) -> str:
    return html.escape(visible(text))


def _digest(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:32]


def _use_of(ticket: Ticket) -> str:
    return f"link/{ticket.id}"


def _flow_cookie(state: str) -> str:
    """A browser may have several sign-ins under way."""
    return f"turnwire-sign-in-{_digest(state)[:12]}"
