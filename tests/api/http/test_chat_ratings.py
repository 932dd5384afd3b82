"""A page learns which run wrote a reply, and rates it with its user's token."""

from tests.api.http.test_chat import AG_UI, AGENT, CHAT, both, chunks
from tests.support.web import JWT, signed


async def rpc(http, name, **fields):
    response = await http.post(f"/turnwire.v1.{name}", json=fields)
    assert response.status_code == 200, response.text
    return response.json()


async def rate(http, run_id):
    """Returns the text of the reply that was rated."""
    await rpc(http, "AgentService/RateRun", runId=run_id, score=-1)
    assert (await rpc(http, "AgentService/GetRun", runId=run_id))["run"]["rating"]["score"] == -1
    return (await rpc(http, "AgentService/Ask", runId=run_id))["text"]


async def test_a_replys_id_is_its_runs_even_after_later_replies_are_regenerated(web, model):
    http, model.script = (await web(JWT + AGENT, token=signed("ann"))).http, ["A", "B", "B again", "B at last"]
    live = chunks((await http.post(CHAT, json=both(CHAT, "one"))).text)[0]["messageId"]
    assert await rate(http, live) == "A"
    for _ in range(3):
        await http.post(CHAT, json=both(CHAT, "one", "two", trigger="regenerate-message"))
    history = (await http.get(f"{CHAT}/shop/1/messages")).json()
    assert [await rate(http, each["id"]) for each in history if each["role"] == "assistant"] == ["A", "B at last"]


async def test_an_ag_ui_messages_id_begins_with_its_runs_and_a_listed_reply_names_it(web, model):
    http, model.script = (await web(JWT + AGENT, token=signed("ann"))).http, ["A", "B", "B again"]
    events = chunks((await http.post(AG_UI, json=both(AG_UI, "one"))).text)
    [message_id] = [each["messageId"] for each in events if each["type"] == "TEXT_MESSAGE_START"]
    assert await rate(http, message_id.rpartition("_")[0]) == "A"
    for _ in range(2):
        await http.post(AG_UI, json=both(AG_UI, "one", "two"))
    session = (await rpc(http, "SessionService/GetSession", sessionKey="shop/1"))["session"]
    messages = (await rpc(http, "SessionService/ListMessages", sessionId=session["sessionId"]))["messages"]
    assert [await rate(http, each["runId"]) for each in messages if "runId" in each] == ["A", "B again"]
