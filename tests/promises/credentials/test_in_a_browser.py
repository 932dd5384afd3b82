"""Two users sign in with Chromium, and the server is killed while one of them is at the issuer's page."""

import pytest
from playwright.async_api import expect

from tests.promises.credentials.crm import config
from tests.promises.credentials.test_sign_in import link_in
from tests.support.browser import chromium
from tests.support.web import ANY_PORT
from turnwire import Client
from turnwire.testing import Call

pytestmark = pytest.mark.browser


def pays_once_signed_in(request):
    said = request.body["messages"][-1]["content"]
    if request.body["messages"][-1]["role"] == "user":
        return Call("sign_in_to_crm", {})
    cents = int(request.body["messages"][1]["content"])
    return Call("pay", {"cents": cents}) if "signed in" in said else said


async def test_two_users_sign_in_across_a_kill(spawn, crm, model, db):
    model.script = pays_once_signed_in
    server = await spawn(config(crm), http=ANY_PORT)
    async with Client(server.address) as client, chromium() as browser:
        runs, pages = {}, {}
        for cents, name in enumerate(("Ann", "Bob"), 1):
            runs[name] = await client.ask(str(cents), mcp_servers=["crm"], user_key=name.lower())
            pages[name] = page = await browser.new_page()
            await page.goto(link_in(runs[name]))
            await expect(page.locator("b")).to_have_text(name.lower())
            await page.get_by_role("link", name="Continue").click()
            await page.get_by_label("Name").fill(name)

        for name in ("Bob", "Ann"):
            await pages[name].get_by_role("button", name="Allow").click()
            await expect(pages[name].get_by_role("heading")).to_have_text("Signed in to crm")
            assert (await client.wait(runs[name])).text == "Paid."
            await server.kill()
            if name == "Bob":
                await server.start()

    assert crm.payments == [("Bob", 2), ("Ann", 1)]
    assert sorted(crm.issued.values()) == ["Ann", "Ann", "Bob", "Bob"]
    written = b"".join(file.read_bytes() for file in (server.log, *db.parent.glob("turnwire.db*")))
    assert not any(token.encode() in written + str(model.requests).encode() for token in crm.issued)
