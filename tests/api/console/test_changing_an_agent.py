"""A person looks into an agent's effects, tries rules and a draft on its runs, publishes it and rolls it back."""

import pytest
from playwright.async_api import expect

from tests.api.console.visiting import MARKUP
from tests.support.gating import principal
from tests.support.rehearsals import PRICES, draft, open_shop, step, swap
from turnwire.testing import Gate, Reply

RULES = """
[[tool_rules]]
name = "small <img class=injected>"
match = "pay"
require = "args.cents < 5"
[[tool_rules]]
match = "p*"
require = "args.sents < 5"
otherwise = "ask"
"""


@pytest.mark.browser
async def test_from_the_ledger_to_a_rollback(web, model, page):
    service = await web(PRICES + principal("ann"), token="ann")
    client = service.client
    await open_shop(client, model, agent={"description": MARKUP}, once_per=["cents"])
    for text, score in ((step(cents=5) + MARKUP, 1), (MARKUP, -0.5)):
        await client.rate_run((await client.ask(text, agent="support", user_key=MARKUP)).run_id, score, MARKUP)
    await draft(client, swap(": 5", ": 7"))
    await page.goto(f"http://{service.http_address}/console/effects")
    await page.get_by_label("Token").fill("ann")
    await page.keyboard.press("Enter")

    for walk in (search_the_ledger, backtest, rehearse, publish_and_roll_back):
        await walk(page, client, model)
        assert await page.locator(".injected").count() == 0


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def follow(page, *links):
    for link in links:
        await page.get_by_role("link", name=link, exact=True).first.click()


async def search_the_ledger(page, client, model):
    await page.get_by_label("Key or value").fill("5")
    await page.get_by_label("User").fill(MARKUP)
    await button(page, "Search").click()
    await expect(page.locator("#keyed")).to_contain_text("paid 5, as call 1")


async def backtest(page, client, model):
    await follow(page, "Agents", "Backtest")
    start, standing = button(page, "Run the backtest"), page.locator("#standing")
    rules = page.get_by_label("Draft rules")
    await rules.fill("[[tool_rules]")
    await start.click()
    await expect(standing).to_contain_text("line 1")

    await rules.fill(RULES)
    for example in await page.locator("[data-example]").all():
        await example.click()
    await start.click()
    await expect(standing).to_have_text("Of 1 stored call, the draft would have stopped 1 and asked about 0.")
    for words in ("1 of 1 call stopped", '{"cents": 5}', "may be its own mistake", "“refund” matched no call"):
        await expect(page.locator("#findings")).to_contain_text(words)
    async with page.expect_popup() as opened:
        await follow(page, "See the run")
    tab = await opened.value
    await expect(tab.locator("#main")).to_contain_text("paid 5, as call 1")  # So it is signed in.
    assert await page.locator(".injected").count() == 0
    await tab.close()

    await page.get_by_label("Agent", exact=True).fill("nobody")
    await start.click()
    await expect(standing).to_contain_text("nothing was judged")


async def rehearse(page, client, model):
    requests = len(model.requests)
    await follow(page, "Agents", "Versions")
    await page.locator("#version-2").get_by_role("link", name="Rehearse").click()
    start, standing, candidate = button(page, "Rehearse"), page.locator("#standing"), page.get_by_label("Candidate")
    await expect(candidate).to_have_value("support@2")
    await expect(page.get_by_text("tells nothing past a run's first divergence")).to_be_visible()
    await candidate.fill("support@9")
    await start.click()
    await expect(standing).to_contain_text("its published version is 1")
    assert len(model.requests) == requests

    await candidate.fill("support@2")
    await start.click()
    await expect(standing).to_have_text("Rehearsed 2 of 2 runs, for $0.0200. 1 same. 1 diverged.")
    await expect(page.get_by_role("row", name="pay: changed")).to_contain_text('{"cents": 5}{"cents": 7}')
    for words in (f"Done: {MARKUP}", "They leave out 1 run cut short", "Nothing is known of what would have followed"):
        await expect(page.locator("#findings")).to_contain_text(words)
    assert await page.locator(".injected").count() == 0

    for leave in (button(page, "Stop"), page.get_by_role("link", name="Agents").first):
        model.script = [Reply("Held.", hold=(gate := Gate()))]
        await start.click()
        await gate.reached()
        await leave.click()
        await model.requests[-1].closed()


async def publish_and_roll_back(page, client, model):
    await follow(page, "Versions", "2 runs")
    await expect(page.locator("#version-1")).to_contain_text(f"rated -0.50: {MARKUP}")
    await expect(page.locator("#version-1")).to_contain_text("Mean score +0.25 from 2 ratings")
    await expect(page.locator("#changes del")).to_have_text(MARKUP)
    await expect(page.locator("#changes ins")).to_have_text(swap(": 5", ": 7"))

    await client.put_agent("support", instructions="A colleague's.")
    await button(page, "Publish version 2").click()
    await expect(page.locator("#toast")).to_contain_text("version 3 is now published")
    assert (await client.get_agent("support")).version == 3
    await expect(page.locator("#version-3")).to_contain_text("published")
    await button(page, "Roll back to version 1").click()
    await expect(page.locator("header.top")).to_contain_text("New runs use version 1.")
    assert (await client.get_agent("support")).version == 1

    await page.get_by_label("From").fill("2")
    await button(page, "Compare").click()
    await expect(page.get_by_role("heading", name="From version 2 to version 3")).to_be_visible()
