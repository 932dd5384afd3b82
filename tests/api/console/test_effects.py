"""The console's search of the ledger."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from tests.api.console.test_pages import words_on
from turnwire import OutcomeUnknown, tool
from turnwire_server.api.http.console.pages import effects


@tool(once_per=["order"])
async def refund(order: int) -> str:
    if order == 9:
        raise OutcomeUnknown("the line went dead")
    return "Sent back."


@tool(once_per=["shop", "order"])
async def ship(shop: str, order: int) -> str:
    return "Shipped."


@tool
async def mail(text: str) -> str:
    return "Mailed."


@pytest.mark.slow
async def test_a_search_finds_keys_and_values_and_says_what_it_could_not_see(web, monkeypatch):
    service = await web()
    client = service.client

    async def make(name, user, **arguments):
        return await client.invoke(name, arguments, tools=[refund, ship, mail], user_key=user)

    first = await make("refund", "ann", order=7)
    await make("mail", "ann", text="Zoë,\n7 is refunded.")
    await make("refund", "bob", order=71)
    await make("ship", "bob", shop="tea", order=8)
    lost = await make("refund", "bob", order=9)

    async def search(**query):
        shown = await words_on(service, "/console/effects", params=query)
        return re.findall(r'"(?:order|text)": ?"?(\w+)', shown), shown

    today = datetime.now(UTC).date()
    for query, expected in (
        ({}, ["9", "8", "71", "Zoë", "7"]),
        ({"q": "7"}, ["7", "Zoë"]),
        ({"q": "ZOË"}, ["Zoë"]),
        ({"q": "7", "tool": "mail"}, ["Zoë"]),
        ({"user": "bob", "state": "done"}, ["8", "71"]),
        ({"user": "ann", "from": today - timedelta(1), "through": today}, ["Zoë", "7"]),
        ({"from": today + timedelta(1)}, []),
        ({"through": today - timedelta(2)}, []),
    ):
        assert (await search(**query))[0] == expected, query
    assert "With the key 8, tea ship done" in (await search(q="8, tea"))[1]
    assert "may or may not have taken effect" in (await search(state="unknown"))[1]
    [call] = [each async for each in client.list_calls(lost.session_id)]
    await client.resolve_call(call.session_id, call.call_id, "The bank has it.")
    assert re.search(r"refund done \S+ for bob settled by local .* Its real result", (await search(q="9"))[1])

    _, shown = await search(q="7", tool="refnd")
    assert all(each in shown for each in ("nothing at all of a tool named refnd", "does not prove", "with no filters"))
    await client.delete_session(first.session_id)
    assert re.search(r"With the key 7 refund done .* Its session is deleted", (await search(q="7"))[1])
    assert "1 of them could not be read" in (await search(q="back"))[1]
    for name in ("EFFECTS_READ", "PAGE_SIZE"):
        monkeypatch.setattr(effects, name, 2)
    found, shown = await search(q="Zoë")
    assert not found and "Older ones have not been searched" in shown
    page = (await service.http.get("/console/effects?q=Zoë")).text
    assert (await search(q="Zoë", page=re.search(r"page=(\w+)", page)[1]))[0] == ["Zoë"]

    for query, cause in (("from=soon", "from: give a day"), ("from=2026-01-02&through=2026-01-01", "before the first")):
        assert cause in (await service.http.get(f"/console/effects?{query}")).text
