"""A chat's request that has both answers to what the run waits for and a new message."""

import asyncio

import pytest

from tests.api.http.test_chat import AG_UI, AGENT, CHAT, approvals, as_user, chat, chunks, thread, user
from tests.support.gating import Till, principal
from tests.support.web import JWT
from turnwire import Deferred, Tier, tool
from turnwire.testing import Call, Gate, Reply
from turnwire_server.api.http.chat import chats

BOTH = pytest.mark.parametrize("path", [CHAT, AG_UI])
FIRST, SECOND = user("pay") | {"content": "pay"}, user("thanks", "u2") | {"content": "thanks"}
SHOP = principal("shop") + JWT + AGENT + 'toolsets = ["shop"]\nbuiltin_tools = ["delegate"]'


def said(response):
    assert response.status_code == 200, response.text
    texts = (each for each in chunks(response.text) if each["type"] in ("text-delta", "TEXT_MESSAGE_CONTENT"))
    return "".join(each["delta"] for each in texts)


def script(first):
    """What the model would say to the results alone never ends."""
    replies = {"pay": first, "for me": Call("pay", {"cents": 5}), "thanks": "Welcome."}
    return lambda request: replies.get(request.last_text.splitlines()[-1], Reply(hold=Gate()))


def body(path, *messages, **more):
    return (chat if path == CHAT else thread)(*messages, **more)


def deciding(path, *decisions):
    """The second message, with each pair's approval decided, or left if its decision is None."""
    parts, resume = [], []
    for approval, approved in decisions:
        given = {"approved": approved, "reason": "Too much"}
        state = "approval-requested" if approved is None else "approval-responded"
        call = {"type": "tool-pay", "toolCallId": approval.call_id, "state": state}
        parts.append(call | {"approval": {"id": approval.approval_id, **given}})
        status = "cancelled" if approved is None else "resolved"
        resume.append({"interruptId": approval.approval_id, "status": status, "payload": given})
    return body(path, FIRST, {"id": "a", "role": "assistant", "parts": parts}, SECOND, resume=resume)


async def waiting(web, model, path, pay, first, headers=None):
    service, model.script = await web(SHOP, token="shop"), script(first)
    await service.client.host("shop", [pay]).start()
    await service.http.post(path, json=body(path, FIRST), headers=headers)
    return service, sorted(await approvals(service.client), key=lambda each: each.arguments_json)


def told(model):
    [request] = [each for each in model.requests if each.last_text.endswith("thanks")]
    return " ".join(each.text for each in request.messages)


@BOTH
async def test_each_decision_counts_and_a_resend_does_nothing_more(web, model, path):
    till, calls = Till(tier=Tier.ALWAYS_CONFIRM), [Call("pay", {"cents": cents}) for cents in (1, 2, 3)]
    service, asked = await waiting(web, model, path, till.tool, Reply(calls=calls))
    both = deciding(path, *zip(asked, (None, False, True), strict=True))
    responses = await asyncio.gather(*(service.http.post(path, json=both) for _ in range(2)))
    responses.append(await service.http.post(path, json=both))
    assert list(map(said, responses)) == ["Welcome."] * 3
    assert (till.paid, "paid" in told(model), "Too much" in told(model)) == ([3], True, True)
    assert all(('"content":"paid"' in each.text) == (path == AG_UI) for each in responses)


@BOTH
async def test_a_sub_agents_call_is_approved(web, model, path):
    till = Till(tier=Tier.ALWAYS_CONFIRM)
    service, [asked] = await waiting(web, model, path, till.tool, Call("delegate", {"task": "for me"}))
    usual = model.script
    model.script = lambda request: "I paid." if request.last_text == "paid" else usual(request)
    assert said(await service.http.post(path, json=deciding(path, (asked, True)))) == "Welcome."
    assert (till.paid, "I paid." in told(model)) == ([5], True)


@pytest.mark.parametrize(("path", "result_first"), [(CHAT, True), (AG_UI, True), (AG_UI, False)])
async def test_a_result_of_the_pages_tool_counts(web, model, path, result_first):
    http, model.script = (await web(AGENT)).http, script(Call("locate"))
    stream = await http.post(path, json=body(path, FIRST, tools=[{"name": "locate"}]))
    [call_id] = {each["toolCallId"] for each in chunks(stream.text) if "toolCallId" in each}
    part = {"type": "tool-locate", "toolCallId": call_id, "state": "output-available", "output": "Oslo"}
    reply = {"id": "a", "role": "assistant", "parts": [part]}
    result = [{"id": "t", "role": "tool", "toolCallId": call_id, "content": "Oslo"}] if path == AG_UI else []
    both = body(path, FIRST, reply, *([*result, SECOND] if result_first else [SECOND, *result]))
    assert (said(await http.post(path, json=both)), "Oslo" in told(model)) == ("Welcome.", True)
    assert said(await http.post(path, json=both)) == "Welcome."


@BOTH
async def test_an_approved_call_that_waits_again_is_left_waiting(web, model, path):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def pay() -> Deferred:
        return Deferred()

    service, [asked] = await waiting(web, model, path, pay, Call("pay"))
    for _ in range(2):
        assert said(await service.http.post(path, json=deciding(path, (asked, True)))) == "Welcome."
    assert "still waiting" in told(model)


class SlowTill:
    def __init__(self):
        self.began, self.may_end = asyncio.Event(), asyncio.Event()

        async def pay() -> str:
            self.began.set()
            await self.may_end.wait()
            return "paid"

        self.tool = tool(pay, tier=Tier.ALWAYS_CONFIRM)


@BOTH
async def test_a_message_follows_a_call_that_is_slow(web, model, path, monkeypatch):
    monkeypatch.setattr(chats, "ANSWERED_STEP_SECONDS", 0)
    till = SlowTill()
    service, [asked] = await waiting(web, model, path, till.tool, Call("pay"))
    model.script, both = ["Paid. ", "Welcome."], deciding(path, (asked, True))
    async with service.http.stream("POST", path, json=both) as response:
        till.may_end.set()
        await response.aread()
    assert said(response).endswith("Paid. Welcome.")
    monkeypatch.setattr(chats, "ANSWERED_STEP_SECONDS", 3600)
    again = await service.http.post(path, json=both)
    assert (said(again).endswith("Welcome."), told(model).count("thanks")) == (True, 1)


async def test_an_approval_that_was_given_before_does_not_hold_a_message_up(web, model, monkeypatch):
    monkeypatch.setattr(chats, "ANSWERED_STEP_SECONDS", 3600)
    till = SlowTill()
    service, [asked] = await waiting(web, model, CHAT, till.tool, Call("pay"))
    await service.client.approve(asked.approval_id)
    await till.began.wait()
    async with service.http.stream("POST", CHAT, json=deciding(CHAT, (asked, True))) as response:
        till.may_end.set()
        await response.aread()
    assert said(response) == "Welcome."


@pytest.mark.parametrize(("path", "status"), [(CHAT, 200), (AG_UI, 403)])
async def test_a_message_gives_no_right_to_decide(web, model, path, status):
    till, ann = Till(tier=Tier.ALWAYS_CONFIRM), as_user("ann")
    service, [asked] = await waiting(web, model, path, till.tool, Call("pay"), ann)
    response = await service.http.post(path, json=deciding(path, (asked, True)), headers=ann)
    assert (response.status_code, till.paid, await approvals(service.client)) == (status, [], [asked])
