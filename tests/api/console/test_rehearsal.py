"""The console's page for rehearsals."""

import pytest
from playwright.async_api import expect

from tests.api.console.test_in_a_browser import MARKUP, page  # noqa: F401
from tests.support.rehearsals import PRICES, draft, open_shop, step, swap
from turnwire.testing import Gate, Reply


@pytest.mark.browser
async def test_a_person_starts_reads_and_stops_a_rehearsal(web, model, page):  # noqa: F811
    service = await web(PRICES)
    await open_shop(service.client, model)
    for text in (step(cents=5) + MARKUP, MARKUP):
        await service.client.ask(text, agent="support")
    await draft(service.client, swap(": 5", ": 7"))
    requests = len(model.requests)
    await page.goto(f"http://{service.http_address}/console/rehearsal?agent=support@9")
    start, standing = page.get_by_role("button", name="Rehearse"), page.locator("#standing")
    await start.click()
    await expect(standing).to_contain_text("its published version is 1")
    await page.goto(f"http://{service.http_address}/console/rehearsal?agent=support@2")
    await expect(page.get_by_label("Candidate")).to_have_value("support@2")
    assert len(model.requests) == requests

    await start.click()
    await expect(standing).to_have_text("Rehearsed 2 of 2 runs, for $0.0200. 1 same. 1 diverged.")
    await expect(page.get_by_role("row", name="pay: changed")).to_contain_text('{"cents": 5}{"cents": 7}')
    await expect(page.locator("#cases")).to_contain_text(f"Done: {MARKUP}")
    assert await page.locator(".injected").count() == 0

    for leave in (page.get_by_role("button", name="Stop"), page.get_by_role("link", name="Runs")):
        model.script = [Reply("Held.", hold=(gate := Gate()))]
        await start.click()
        await gate.reached()
        await leave.click()
        await model.requests[-1].closed()
