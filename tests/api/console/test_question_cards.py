"""What the console shows of an MCP server's question."""

import pytest

from tests.api.console.test_pages import words_on
from tests.api.console.visiting import press
from tests.promises.credentials.crm import config
from turnwire import ToolOutput


@pytest.mark.slow
async def test_a_card_offers_what_works_and_has_no_link(web, crm, shop):
    service = await web(config(crm) + shop.config("newest"))
    client = service.client
    signing = await client.invoke("whoami", {}, mcp_servers=["crm"], user_key="ann")
    for path in ("/", f"/console/runs/{signing.run_id}", f"/console/sessions/{signing.session_id}"):
        shown = await words_on(service, path)
        assert "crm asks the user to sign in" in shown and "Decline" in shown and "Send the" not in shown
        assert "link=" not in (await service.http.get(path)).text

    ordering = await client.invoke("order", {"item": "<b>tea"}, mcp_servers=["shop"], user_key="ann")
    shown = await words_on(service, page := f"/console/runs/{ordering.run_id}")
    assert all(each in shown for each in ("About <b>tea?", "boxes", "Send the answer Decline", "awaiting the user"))
    await client.resolve_call(ordering.session_id, ordering.pending_calls[0].call_id, ToolOutput("", is_error=True))
    await client.wait(ordering)
    assert "Declined by" in await words_on(service, page)


@pytest.mark.browser
async def test_a_form_is_filled_in_field_by_field(web, shop, page):
    service = await web(shop.config("newest"))
    for form, field, value in (("delivery", "boxes", "3"), ("consent", "sure", "yes")):
        asked = await service.client.invoke(
            "order", {"item": "tea", "form": form}, mcp_servers=["shop"], user_key="ann"
        )
        await page.goto(f"http://{service.http_address}/")
        await page.get_by_label(field).press_sequentially(value)
        await press(page, "Send the answer")
        await page.get_by_text("Nothing needs you").wait_for()
        await service.client.wait(asked)
    assert shop.orders == [("tea", {"boxes": 3, "speed": "slow"}), ("tea", {"sure": True})]
