"""What a chat keeps through edits, regenerations and lost connections."""

import asyncio
import json

import pytest

from tests.api.http.test_chat import AG_UI, AGENT, CHAT, approvals, both, chat, chunks, said, thread, user
from tests.support.gating import Till, principal
from tests.support.web import JWT, signed
from tests.tools.mcp.test_questions import shop  # noqa: F401
from turnwire import Tier
from turnwire.testing import Call, Gate, Reply

pytestmark = pytest.mark.slow
REGENERATE = {"trigger": "regenerate-message"}
STREAM = f"{CHAT}/shop/1/stream"


@pytest.fixture
async def open_shop(web):
    """The page is a customer's, who may approve nothing, and `client` is the shop's."""

    async def start(extra="", **tool_options):
        service = await web(principal("shop") + JWT + AGENT + 'toolsets = ["shop"]\n' + extra, token="shop")
        service.http.headers["authorization"] = f"Bearer {signed('ann')}"
        till = Till(**tool_options)
        await service.client.host("shop", [till.tool]).start()
        return service.http, service.client, till

    return start


async def history(http):
    return (await http.get(f"{CHAT}/shop/1/messages")).json()


def calls_in(message):
    return [(part["input"], part.get("output")) for part in message["parts"] if "toolCallId" in part]


async def test_an_edit_leaves_earlier_messages_as_they_were(open_shop, model):
    http, client, _ = await open_shop(tier=Tier.ALWAYS_CONFIRM, label="Pay")
    model.script = [Reply(calls=[Call("pay", {"cents": n}) for n in (500, 2)]), "Not yet.", "Done.", "A", "B", "C", "D"]
    await http.post(CHAT, json=both(CHAT, "pay"))
    await http.post(CHAT, json=both(CHAT, "pay", "news?"))
    asked = {json.loads(each.arguments_json)["cents"]: each.approval_id for each in await approvals(client)}
    await client.approve(asked[500], arguments={"cents": 1})
    await client.deny(asked[2])
    reply_id = chunks((await http.get(STREAM)).text)[0]["messageId"]
    await http.post("/turnwire.v1.AgentService/RateRun", json={"runId": reply_id, "score": 1})
    assert {"rating": 1} in [each.get("messageMetadata") for each in chunks((await http.get(STREAM)).text)]
    before = await history(http)
    assert [each["id"] for each in before[::2]] == ["pay", "news?"]
    assert (calls_in(before[1]), before[1]["metadata"]["rating"]) == ([({"cents": 1}, "paid"), ({"cents": 2}, None)], 1)
    for text, more in (("two", {}), ("two edited", {}), ("two edited", REGENERATE)):
        await http.post(CHAT, json=both(CHAT, "pay", "news?", text, **more))
        assert (await history(http))[:-2] == before

    assert said(await http.post(CHAT, json=both(CHAT, "pay", "news?", **REGENERATE))) == "Not yet."
    assert "cannot be edited" in (await http.post(CHAT, json=both(CHAT, "pay", "news? edited"))).json()["message"]
    assert (await history(http))[:-2] == before

    original = next(each for each in [each async for each in client.list_sessions()] if each.forked_from_session_id)
    await client.delete_session(original.forked_from_session_id)
    assert [each["parts"][-1]["text"] for each in (await history(http))[-2:]] == ["two edited", "C"]


@pytest.mark.parametrize("path", [CHAT, AG_UI])
async def test_no_edit_or_regeneration_hides_a_payment(open_shop, model, path):
    http, _, till = await open_shop('builtin_tools = ["calculator", "delegate"]')
    paying = Reply(calls=[Call("calculator", {"expression": "2+3"}), Call("pay", {"cents": 5})])
    model.script = [paying, Call("delegate", {"task": "more"}), Call("pay", {"cents": 6}), "Paid 6.", "Paid.", "A", "B"]
    await http.post(path, json=both(path, "pay"))
    for more in ({}, REGENERATE):
        sent = chunks((await http.post(path, json=both(path, "pay nothing", **more))).text)
        results = [each.get("output", each.get("content")) for each in sent if each.keys() & {"output", "content"}]
        assert (results, str(sent).count("'isCutOff': True")) == (["paid", "Paid 6."], 2)
        _, reply = await history(http)
        assert calls_in(reply) == [({"cents": 5}, "paid"), ({"task": "more"}, "Paid 6.")]
    assert till.paid == [5, 6]

    assert (await http.post(path.replace("help", "nobody"), json=both(path, "pay refused"))).status_code == 404
    assert calls_in((await history(http))[-1]) == calls_in(reply)


async def test_an_aside_that_was_cut_off_is_resumed_in_both_protocols(open_shop, model):
    http, client, _ = await open_shop(tier=Tier.ALWAYS_CONFIRM)
    model.script = [Call("pay"), Reply("Not yet.", hold=(gate := Gate()))]
    await http.post(AG_UI, json=both(AG_UI, "pay"))
    asking = both(AG_UI, "pay", "news?")
    async with http.stream("POST", AG_UI, json=asking):
        await gate.reached()
    async with http.stream("GET", STREAM) as resumed:
        gate.open()
        await resumed.aread()
    assert said(resumed) == "Not yet."
    [waiting] = await approvals(client)
    call = {"id": waiting.call_id, "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    shown = [asking["messages"][0], {"id": "a", "role": "assistant", "toolCalls": [call]}, asking["messages"][1]]
    for text, is_sent_again in (("Not", True), ("Not yet.", False)):
        rest = await http.post(AG_UI, json=thread(*shown, {"id": "b", "role": "assistant", "content": text}))
        assert (said(rest) == "Not yet.") == is_sent_again
    assert (len(model.requests), len(await approvals(client))) == (2, 1)


async def test_turns_that_no_page_began_outlast_a_regeneration(open_shop, model):
    http, client, _ = await open_shop('builtin_tools = ["schedule_turn"]')
    model.script = [Call("schedule_turn", {"when": "1 second", "note": "Ask."}), "Later.", "Any better?", "A", "B"]
    await http.post(CHAT, json=chat(user("remind me")))
    session = await client.get_session(session_key="shop/1", user_key="ann")
    async with client.watch(session.session_id) as events:
        await anext(event async for event in events if event.run_ended.text == "Any better?")
    *earlier, scheduled = await history(http)
    again = await http.post(CHAT, json=chat(*earlier, **REGENERATE))
    assert (said(again), scheduled["metadata"]["source"]) == ("Any better?", "schedule")

    await client.ask("From a mail.", agent="help", session_id=session.session_id)
    *earlier, _ = await history(http)
    assert said(await http.post(CHAT, json=chat(*earlier, **REGENERATE))) == "B"
    assert (await history(http))[:-1] == earlier


async def test_the_history_has_a_question_that_waits(web, model, shop):  # noqa: F811
    http = (await web(JWT + AGENT + 'mcp_servers = ["shop"]\n' + shop.config("newest"), token=signed("ann"))).http
    model.script = [Call("order", {"item": "tea"})]
    await http.post(CHAT, json=chat(user("tea")))
    asked = (await history(http))[-1]["parts"][-1]
    assert (asked["type"], asked["input"]["question"], asked["providerExecuted"]) == (
        "tool-ask_user",
        "About tea?",
        False,
    )


async def test_a_fork_inside_a_reply_takes_its_later_steps_off_the_page_but_not_their_payment(open_shop, model):
    http, client, _ = await open_shop()
    model.script = [Reply("First.", hold=(gate := Gate())), Call("pay", {"cents": 5}), "Paid.", "Edited.", "Anew."]
    posting = asyncio.create_task(http.post(CHAT, json=both(CHAT, "hello")))
    await gate.reached()
    [run] = [each async for each in client.list_runs()]
    await (await client.attach(run.run_id)).follow_up("and pay")
    gate.open()
    await posting

    async def texts():
        return [part["text"] for each in await history(http) for part in each["parts"] if part["type"] == "text"]

    *earlier, follow_up = await history(http)
    edited = follow_up | {"parts": [{"type": "text", "text": "do not pay"}]}
    await http.post(CHAT, json=chat(*earlier, edited, messageId=edited["id"]))
    assert await texts() == ["hello", "First.", "do not pay", "Edited."]
    assert [call for each in await history(http) for call in calls_in(each)] == [({"cents": 5}, "paid")]

    session = await client.get_session(session_key="shop/1", user_key="ann")
    hello = await anext(client.list_messages(session.session_id))
    fork = await client.fork_session(session.session_id, through_sequence=hello.sequence, take_session_key=True)
    await client.ask(None, agent="help", session_id=fork.session_id)
    assert await texts() == ["hello", "Anew."]
    assert [call for each in await history(http) for call in calls_in(each)] == [({"cents": 5}, "paid")]
