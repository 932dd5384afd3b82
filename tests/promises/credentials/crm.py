"""What the tests of users' credentials share: a guarded MCP server, its config, and a user's way through a sign-in."""

import html
import re

import httpx
import pytest
from mcp.server.auth.middleware.auth_context import get_access_token

from tests.tools.mcp.oauth_server import oauth_server

KEY = "0123456789abcdef" * 4


@pytest.fixture
async def crm():
    async with oauth_server() as issuer:
        issuer.asks_who = True
        issuer.payments = []

        @issuer.tools.tool()
        def pay(cents: int) -> str:
            issuer.payments.append((get_access_token().subject, cents))
            return "Paid."

        @issuer.tools.tool()
        def debug(fail: bool = False) -> dict[str, str]:
            if fail:
                raise ValueError(f"cannot use {get_access_token().token}")
            return {"sent": get_access_token().token}

        yield issuer


def config(crm, extra="", keys=f'"{KEY}"'):
    return f'encryption_key = {keys}\n{extra}\n[mcp_servers.crm]\nurl = "{crm.url}"\nper_user = true\n'


def token_for(crm, name):
    return crm.issue("client", "app", name).access_token


class Browser(httpx.AsyncClient):
    def __init__(self):
        super().__init__(trust_env=False, follow_redirects=True)

    async def begin(self, link):
        """Opens the link, and goes on to the issuer's page."""
        page = (await self.get(link)).raise_for_status()
        return await self.get(html.unescape(re.search('href="(.*?)"', page.text)[1]))

    async def allow(self, login_page, name, **options):
        return await self.get(login_page.url.copy_add_param("name", name), **options)


async def sign_in(link, name):
    async with Browser() as browser:
        return await browser.allow(await browser.begin(link), name)
