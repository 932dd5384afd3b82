"""A chat's request that has both answers to what the run waits for and a new message."""

import asyncio

import pytest

from tests.api.http.test_chat import AG_UI, AGENT, CHAT, approvals, as_user, chat, chunks, thread, user
from tests.support.gating import Till, principal
from tests.support.web import JWT
from turnwire import Deferred, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply

BOTH = pytest.mark.parametrize("path", [CHAT, AG_UI])
FIRST, SECOND = user("pay") | {"content": "pay"}, user("thanks", "u2") | {"content": "thanks"}
SHOP = principal("shop") + JWT + AGENT + 'toolsets = ["shop"]\nbuiltin_tools = ["delegate"]'


def said(response):
    assert response.status_code == 200, response.text
    texts = (each for each in chunks(response.text) if each["type"] in ("text-delta", "TEXT_MESSAGE_CONTENT"))
    return "".join(each["delta"] for each in texts)


def script(first):
    """The model is never asked about the results alone."""
    replies = {"pay": first, "for me": Call("pay", {"cents": 5}), "thanks": "Welcome."}
    return lambda request: replies[request.last_text.splitlines()[-1]]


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
        assert said(await service.http.post(path, json=deciding(path, (asked, True)))) == ""
    await service.restart()
    await service.client.resolve_call(asked.session_id, asked.call_id, "settled")
    async with service.client.watch(asked.session_id) as events:
        await anext(event async for event in events if event.run_ended.text == "Welcome.")
    assert ("settled" in told(model), told(model).count("thanks")) == (True, 1)


async def test_a_message_that_waits_for_a_bank_is_not_acted_on_after_an_aside(web, model):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def pay() -> Deferred:
        return Deferred()

    ann = as_user("ann", scope="run read approve")
    service, [asked] = await waiting(web, model, CHAT, pay, Call("pay"), ann)
    await service.http.post(CHAT, json=deciding(CHAT, (asked, True)), headers=ann)
    resumed = await service.http.get(f"{CHAT}/{body(CHAT)['id']}/stream", headers=ann)
    assert asked.call_id in resumed.text
    model.script = ["All right."]
    third = body(CHAT, FIRST, SECOND, user("not that", "u3"))
    assert said(await service.http.post(CHAT, json=third, headers=ann)) == "All right."
    await service.client.resolve_call(asked.session_id, asked.call_id, "settled")
    async with service.client.watch(asked.session_id) as events:
        ends = (event.run_ended.receipt.stop_reason async for event in events if event.HasField("run_ended"))
        assert [await anext(ends), await anext(ends), len(model.requests)] == [pb.STOP_REASON_PAUSED] * 2 + [2]


@BOTH
async def test_the_message_withdraws_what_a_sub_agent_asks_next(web, model, path):
    till = Till(tier=Tier.ALWAYS_CONFIRM)
    service, [asked] = await waiting(web, model, path, till.tool, Call("delegate", {"task": "for me"}))
    model.script = [Call("pay", {"cents": 6}), "Welcome."]
    assert said(await service.http.post(path, json=deciding(path, (asked, True)))) == "Welcome."
    assert (till.paid, await approvals(service.client)) == ([5], [])


@BOTH
async def test_nothing_is_approved_by_a_request_that_is_refused(web, model, path):
    till = Till(tier=Tier.ALWAYS_CONFIRM)
    service, [asked] = await waiting(web, model, path, till.tool, Call("pay", {"cents": 5}))
    both, url = deciding(path, (asked, True)), "data:application/pdf,%25PDF-damaged"
    content = [{"type": "document", "source": {"type": "url", "value": url}}]
    attaching = SECOND | {"parts": [{"type": "file", "mediaType": "", "url": url}], "content": content}
    both["messages"] = [*both["messages"][:-1], attaching]
    response = await service.http.post(path, json=both)
    assert (response.status_code, "damaged" in response.text) == (400, True)
    assert (till.paid, await approvals(service.client)) == ([], [asked])


async def test_a_message_whose_edit_is_refused_never_runs_and_can_come_again(web, model):
    till, calls = Till(tier=Tier.ALWAYS_CONFIRM), [Call("pay", {"cents": cents}) for cents in (1, 2)]
    service, asked = await waiting(web, model, AG_UI, till.tool, Reply(calls=calls))
    both = deciding(AG_UI, *((each, True) for each in asked))
    both["resume"][1]["payload"]["editedArgs"] = {"cents": "many"}
    assert ((await service.http.post(AG_UI, json=both)).status_code, till.paid) == (400, [])
    both["resume"][1]["payload"]["editedArgs"] = {"cents": 3}
    assert said(await service.http.post(AG_UI, json=both)) == "Welcome."
    assert (sorted(till.paid), told(model).count("thanks"), len(model.requests)) == ([1, 3], 1, 2)


class SlowTill:
    def __init__(self):
        self.began, self.may_end = asyncio.Event(), asyncio.Event()

        async def pay() -> str:
            self.began.set()
            await self.may_end.wait()
            return "paid"

        self.tool = tool(pay, tier=Tier.ALWAYS_CONFIRM)


@BOTH
async def test_a_message_follows_a_slow_call_even_if_its_page_has_gone(web, model, path):
    till = SlowTill()
    service, [asked] = await waiting(web, model, path, till.tool, Call("pay"))
    both = deciding(path, (asked, True))
    for _ in range(2):
        async with service.http.stream("POST", path, json=both):
            await till.began.wait()
    till.may_end.set()
    async with service.client.watch(asked.session_id) as events:
        await anext(event async for event in events if event.run_ended.text == "Welcome.")
    assert ("paid" in told(model), told(model).count("thanks"), len(model.requests)) == (True, 1, 2)


@BOTH
@pytest.mark.parametrize("approves", [True, False])
async def test_a_message_that_waits_for_a_call_is_not_overtaken_by_the_next(web, model, path, approves):
    till = SlowTill()
    service, [asked] = await waiting(web, model, path, till.tool, Call("pay"))
    both = deciding(path, (asked, True))
    if not approves:
        await service.client.approve(asked.approval_id)
        await till.began.wait()
    third = user("not that", "u3") | {"content": "not that"}
    model.script = ["All right."]
    async with service.http.stream("POST", path, json=both):
        await till.began.wait()
        async with service.http.stream("POST", path, json=body(path, FIRST, SECOND, third)) as response:
            till.may_end.set()
            await response.aread()
    assert (said(response), len(model.requests)) == ("All right.", 2)
    assert model.requests[1].last_text.split() == ["thanks", "not", "that"]


async def test_an_edit_replaces_a_message_that_waits_for_a_call(web, model):
    till = SlowTill()
    service, [asked] = await waiting(web, model, CHAT, till.tool, Call("pay"))
    model.script = ["All right."]
    async with service.http.stream("POST", CHAT, json=deciding(CHAT, (asked, True))):
        await till.began.wait()
        async with service.http.stream("POST", CHAT, json=body(CHAT, FIRST, user("not that", "u2"))) as response:
            till.may_end.set()
            await response.aread()
    assert (said(response), b"thanks" in model.requests[1].raw) == ("All right.", False)


async def test_an_approval_that_was_given_before_does_not_hold_a_message_up(web, model):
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
    asked.said_since.extend(["thanks"] if status == 200 else [])
    assert (response.status_code, till.paid, await approvals(service.client)) == (status, [], [asked])
