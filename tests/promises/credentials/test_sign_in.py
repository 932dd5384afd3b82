"""A user's sign-in, as a wait. The browser is an HTTP client that keeps cookies."""

import asyncio
import json

import pytest

from tests.promises.credentials.crm import Browser, config, sign_in, token_for
from tests.promises.credentials.test_tokens import call, rows
from tests.support.clock import ManualClock
from tests.support.events import of, replay, statuses, until
from tests.support.promises import check
from tests.support.web import ANY_PORT, JWT, http_client, signed
from turnwire import Client, ToolOutput, text_of
from turnwire import v1 as pb
from turnwire.testing import Call, Reply

pytestmark = pytest.mark.slow
CRM = {"mcp_servers": ["crm"], "user_key": "ann"}
DECLINED = ToolOutput("", is_error=True)


def link_in(result):
    [waiting] = result.pending_calls
    assert (waiting.question.kind, waiting.question.mcp_server) == (pb.QUESTION_KIND_SIGN_IN, "crm")
    return waiting.question.url


def offered(request):
    return [tool["function"]["name"] for tool in request.body["tools"]]


async def test_the_model_gets_the_tools_once_the_user_has_signed_in_and_never_the_link(serve, crm, model, db):
    service = await serve(config(crm), http=ANY_PORT)
    client = service.client
    model.script = [Call("sign_in_to_crm", {}), Call("whoami", {}), "You are Ann.", Call("whoami", {}), "Still."]
    waiting = await client.ask("Who am I?", allowed_tools=["who*"], **CRM)
    link = link_in(waiting)
    await service.restart()
    assert "Signed in to crm" in (await sign_in(link, "Ann")).text
    assert (await client.wait(waiting)).text == "You are Ann."
    assert (await client.ask("And now?", session_id=waiting.session_id, **CRM)).text == "Still."

    events = await replay(client, waiting.session_id)
    check(events)
    assert statuses(events) == ["ok"] * 3
    assert [offered(each) for each in model.requests[:2]] == [["sign_in_to_crm"], ["sign_in_to_crm", "whoami"]]
    assert offered(model.requests[-1]) == ["debug", "pay", "whoami"]
    exported = [each async for each in client.export_user("ann")]
    assert "link=" not in str([model.requests, exported])
    stored = b"".join(file.read_bytes() for file in db.parent.glob("turnwire.db*"))
    assert not any(secret.encode() in stored for secret in (*crm.issued, "link="))


async def test_a_dead_sign_in_is_a_wait_after_which_an_approved_payment_is_made_once(serve, crm, model):
    rule = '[[tool_rules]]\nmatch = "pay"\ntier = "always_confirm"\nonce_per = ["cents"]\n'
    client = (await serve(config(crm) + rule, http=ANY_PORT)).client
    model.script = [Call("pay", {"cents": 5}), "Paid."]
    waiting = await client.ask("Pay", **CRM)
    await sign_in(link_in(waiting), "Ann")
    [approval] = (waiting := await client.wait(waiting)).pending_approvals
    await crm.revoke_token(None)
    await client.approve(approval.approval_id)
    waiting = await client.wait(waiting)
    assert not crm.payments and not [each async for each in client.list_effects()]
    await sign_in(link_in(waiting), "Ann")
    assert (await client.wait(waiting)).text == "Paid."
    assert crm.payments == [("Ann", 5)]
    check(await replay(client, waiting.session_id))


async def test_a_link_works_once_in_one_browser_and_for_a_short_time(serve, crm):
    clock = ManualClock()
    client = (await serve(config(crm), http=ANY_PORT, clock=clock)).client
    waiting = await client.invoke("whoami", {}, mcp_servers=["crm"], user_key="<b>ann")
    async with Browser() as preview, Browser() as own, Browser() as other:
        assert "&lt;b&gt;ann" in (await preview.get(old := link_in(waiting))).text
        clock.advance(601)
        assert "too old" in (await own.get(old)).text
        assert "too old" in (await own.get(old[:-9])).text

        login_page = await own.begin(link := link_in(await client.wait(waiting)))
        assert "has been used" in (await other.get(link)).text
        assert "in one browser" in (await other.get(login_page.history[0].url)).text
        callback = (await own.allow(login_page, "Ann", follow_redirects=False)).headers["location"]
        assert "another browser" in (await other.get(callback)).text
        for _ in range(2):
            assert "Signed in" in (await own.get(callback)).text
        assert "has been used" in (await own.get(link)).text
    assert text_of((await client.wait(waiting)).tool_result.content) == "Ann"


async def test_only_those_who_act_for_the_user_get_the_link(serve, crm):
    people = "".join(
        f'[principals.{name}]\ntoken = "{name * 8}"\nscopes = {json.dumps(scopes)}\n'
        for name, scopes in {"backend": ["run", "read"], "auditor": ["read", "approve"]}.items()
    )
    service = await serve(config(crm, JWT + people), http=ANY_PORT, token="backend" * 8)
    waiting = await service.client.invoke("whoami", {}, **CRM)

    async def links(token):
        async with Client(service.address, token=token) as client:
            calls = [each async for each in client.list_calls()]
            calls += of(await replay(client, waiting.session_id), "call_waiting") if calls else []
            return [bool(each.question.url) for each in calls]

    tokens = ["backend" * 8, "auditor" * 8, signed("ann", "run read"), signed("bob", "run read")]
    assert [await links(each) for each in tokens] == [[True, True], [False, False], [True, True], []]
    [item] = [each async for each in service.client.activity(stop_at_end=True)]
    assert item.type == "call_waiting" and item.event.call_waiting.question.message and "link=" not in str(item)


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("declines there", "Not run: the user chose not to sign in to MCP server 'crm'."),
        ("declines here", "Not run: the user chose not to sign in to MCP server 'crm'."),
        ("never comes", "Not run: the user did not sign in to MCP server 'crm'."),
        ("only says so", "Not run: MCP server 'crm' has still not accepted a credential of the user's."),
        ("aborts", "Not run: the run was aborted."),
        ("is given a token", "Ann"),
    ],
)
async def test_other_ways_for_a_sign_in_to_end(serve, crm, ending, said):
    clock = ManualClock()
    client = (await serve(config(crm), http=ANY_PORT, clock=clock)).client
    waiting = await client.invoke("whoami", {}, **CRM)
    match ending:
        case "declines there":
            crm.declines = True
            assert "You declined" in (await sign_in(link_in(waiting), "Ann")).text
        case "declines here":
            await client.resolve_call(waiting.session_id, waiting.pending_calls[0].call_id, DECLINED)
        case "never comes":
            clock.advance(25 * 3600)
            await until(client.watch(waiting.session_id), "run_ended")
        case "only says so":
            for _ in range(2):
                [question] = (await client.wait(waiting)).pending_calls
                await client.resolve_call(waiting.session_id, question.call_id, "Done.")
        case "aborts":
            await (await client.attach(waiting.run_id)).abort()
        case "is given a token":
            await client.set_credential("ann", "crm", token_for(crm, "Ann"))
    assert text_of((await client.wait(waiting)).tool_result.content) == said
    assert not [each async for each in client.list_calls()]
    check(await replay(client, waiting.session_id))


async def test_two_servers_on_one_store_finish_each_others_sign_in_and_spend_a_refresh_token_once(serve, crm):
    await sign_in_and_refresh_on(crm, await serve(config(crm), http=ANY_PORT), await serve(config(crm), http=ANY_PORT))


async def sign_in_and_refresh_on(crm, one, other):
    async with Client(one.address) as first, Client(other.address) as second, Browser() as browser:
        waiting = [await each.invoke("whoami", {}, **CRM) for each in (first, second)]
        login_page = await browser.begin(link_in(waiting[0]))
        callback = (await browser.allow(login_page, "Ann", follow_redirects=False)).headers["location"]
        assert "Signed in" in (await browser.get(callback.replace(one.http_address, other.http_address))).text
        assert [text_of((await first.wait(each)).tool_result.content) for each in waiting] == ["Ann"] * 2
        for _ in range(3):
            crm.access_tokens.clear()
            assert await asyncio.gather(*(call(each, "ann") for each in (first, second) * 2)) == ["Ann"] * 4
        assert crm.grants == ["code", "refresh", "refresh", "refresh"]
        await second.delete_credential("ann", "crm")
        assert not crm.refresh_tokens and link_in(await first.invoke("whoami", {}, **CRM))


async def test_a_sign_in_that_ends_after_its_users_erasure_stores_nothing(serve, crm, db):
    client = (await serve(config(crm), http=ANY_PORT)).client
    waiting = await client.invoke("whoami", {}, **CRM)
    async with Browser() as browser:
        login_page = await browser.begin(link_in(waiting))
        await (await client.attach(waiting.run_id)).abort()
        await client.wait(waiting)
        await client.erase_user("ann")
        assert "The sign-in failed" in (await browser.allow(login_page, "Ann")).text
    assert not rows(db)


async def test_sub_agents_wait_for_one_sign_in_on_their_parent(serve, crm, model):
    client = (await serve(config(crm), http=ANY_PORT)).client
    tasks = Reply(calls=[Call("delegate", {"task": f"task {number}"}) for number in (1, 2)])

    def script(request):
        is_child = "delegate" not in offered(request)
        if request.body["messages"][-1]["role"] == "tool":
            return request.body["messages"][-1]["content"]
        return Call("whoami", {}) if is_child else tasks

    model.script = script
    waiting = await client.ask("Go", builtin_tools=["delegate"], **CRM)
    assert len(waiting.pending_calls) == 2 and all(each.child_run_id for each in waiting.pending_calls)
    await sign_in(waiting.pending_calls[1].question.url, "Ann")
    assert (await client.wait(waiting)).text.endswith("Ann")
    check(await replay(client, waiting.session_id))


async def test_a_chat_shows_the_link_and_then_goes_on(serve, crm, model):
    agent = '[agents.support]\nmcp_servers = ["crm"]\nend_users = true\n'
    service = await serve(config(crm, JWT + agent), http=ANY_PORT)
    model.script = [Call("sign_in_to_crm", {}), Call("whoami", {}), "You are Ann."]
    message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Who am I?"}]}

    def chunks(response):
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]

    async with http_client(service, signed("ann", "run read")) as page:
        shown = chunks(await page.post("/chat/support", json={"id": "c", "messages": [message]}))
        asked = next(each for each in shown if each.get("toolName") == "sign_in" and "input" in each)
        assert (asked["input"]["question"], asked["input"]["server"]) == ("Sign in to crm to go on.", "crm")
        await sign_in(asked["input"]["url"], "Ann")
        part = {"type": "tool-sign_in", "toolCallId": asked["toolCallId"], "state": "output-available", "output": "ok"}
        reply = {"id": "r1", "role": "assistant", "parts": [part]}
        rest = chunks(await page.post("/chat/support", json={"id": "c", "messages": [message, reply]}))
    assert "".join(each["delta"] for each in rest if each["type"] == "text-delta") == "You are Ann."
