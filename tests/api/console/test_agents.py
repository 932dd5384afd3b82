"""Stored agents in the console's chat."""

from turnwire_server.store import paging


async def test_the_chat_offers_stored_agents_and_their_versions(web, monkeypatch):
    monkeypatch.setattr(paging, "MAX_PAGE_BYTES", 1)
    service = await web("[agents.help]")
    await service.client.put_agent("draft", publish=False)
    await service.client.put_agent("support", description="<b>Orders</b>\nNot this line.")
    await service.client.put_agent("support", publish=False)
    listed = (await service.http.get("/console/chat")).text
    assert [f"?agent={name}" in listed for name in ("help", "draft", "support")] == [True, False, True]
    assert all(text in listed for text in ("only drafts", "version 1", "&lt;b&gt;Orders&lt;/b&gt;</span>"))
    for agent in ("support", "support@2", "draft@1"):
        page = await service.http.get("/console/chat", params={"agent": agent})
        assert f'name="start.agent.name" value="{agent}"' in page.text
