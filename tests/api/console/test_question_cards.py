"""What the console shows of an MCP server's question."""

import pytest

from tests.api.console.test_pages import words_on
from tests.promises.credentials.crm import config
from turnwire import ToolOutput

pytestmark = pytest.mark.slow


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
