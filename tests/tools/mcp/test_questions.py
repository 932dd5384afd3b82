"""A server's questions, in the newest protocol, where it sends the call back, and in the older, where it holds it."""

import asyncio
import json
import socket
from typing import Literal

import pytest
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from mcp.shared.message import ServerMessageMetadata
from pydantic import BaseModel
from starlette.responses import PlainTextResponse

from tests.support.clock import ManualClock
from tests.support.events import replay, statuses, until
from tests.support.mcp_servers import as_toml
from tests.support.promises import check
from tests.tools.mcp.oauth_server import serving
from turnwire import ToolOutput, TurnwireError, text_of
from turnwire import v1 as pb
from turnwire.testing import Call

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("protocol", ["newest", "older"])
SHOP = {"mcp_servers": ["shop"], "user_key": "ann"}


class Delivery(BaseModel):
    boxes: int
    speed: Literal["slow", "fast"] = "slow"


class Consent(BaseModel):
    sure: bool


@pytest.fixture
async def shop():
    tools = MCPServer("shop", log_level="CRITICAL")
    tools.orders = []
    tools.state = None

    async def asked(ctx, params):
        """The user's answer, or else what sends the call back."""
        if ctx.protocol_version < "2026":
            request = types.ElicitRequest(params=params)
            related = ServerMessageMetadata(related_request_id=ctx.request_context.request_id)
            return await ctx.session.send_request(request, types.ElicitResult, metadata=related)
        if ctx.input_responses:
            assert ctx.request_state == tools.state
            return ctx.input_responses["q"]
        return types.InputRequiredResult(
            input_requests={"q": types.ElicitRequest(params=params)}, request_state=tools.state
        )

    @tools.tool()
    async def order(item: str, ctx: Context, form: str = "delivery") -> str | types.InputRequiredResult:
        if form == "page":
            params = types.ElicitRequestURLParams(message="Pay here", url=item, elicitation_id="e")
        else:
            schema = (Delivery if form == "delivery" else Consent).model_json_schema()
            params = types.ElicitRequestFormParams(message=f"About {item}?", requested_schema=schema)
        if isinstance(answer := await asked(ctx, params), types.InputRequiredResult):
            return answer
        if answer.action == "accept":
            tools.orders.append((item, answer.content))
        return answer.action

    application = tools.streamable_http_app()

    async def gateway(scope, receive, send):
        is_probe = dict(scope.get("headers", ())).get(b"mcp-method") == b"server/discover"
        is_refused = is_probe and scope["query_string"] == b"older"
        await (PlainTextResponse("", 400) if is_refused else application)(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    tools.config = lambda protocol, **settings: as_toml(shop={"url": f"{url}?{protocol}", **settings})
    async with serving(gateway, listener):
        yield tools


async def answered(client, waiting, answer):
    await client.resolve_call(waiting.session_id, waiting.pending_calls[0].call_id, answer)
    return await client.wait(waiting)


@both
async def test_a_form_is_answered_like_ask_user_and_no_model_sees_it(serve, shop, model, protocol):
    shop.state = "asked"
    service = await serve(shop.config(protocol))
    client = service.client
    model.script = [Call("order", {"item": "tea"}), "Ordered."]
    waiting = await client.ask("Tea, please", **SHOP)
    [call] = waiting.pending_calls
    assert (call.tool_name, call.question.message, call.question.in_flight) == (
        "order",
        "About tea?",
        protocol == "older",
    )
    assert json.loads(call.question.schema_json)["required"] == ["boxes"]
    for wrong, cause in [
        ("three", "answer with a JSON object, whose fields are: boxes, speed"),
        ({"boxes": "many"}, "does not fit the form"),
        ({"boxes": 3, "colour": "red"}, "has no field 'colour'"),
    ]:
        with pytest.raises(TurnwireError, match=cause):
            await answered(client, waiting, wrong)
    if protocol == "newest":
        await service.restart()
    assert (await answered(client, waiting, {"boxes": "31415"})).text == "Ordered."
    assert shop.orders == [("tea", {"boxes": 31415, "speed": "slow"})]
    assert "31415" not in str(model.requests) and "About tea" not in str(model.requests)
    with pytest.raises(TurnwireError) as late:
        await answered(client, waiting, {"boxes": 1})
    assert late.value.reason == "CALL_SETTLED"
    check(await replay(client, waiting.session_id))


@both
async def test_each_of_many_users_gets_only_their_own_question(serve, shop, protocol):
    client = (await serve(shop.config(protocol))).client
    users = [f"user {number}" for number in range(6)]
    invoking = (
        client.invoke("order", {"item": user, "form": "consent"}, mcp_servers=["shop"], user_key=user) for user in users
    )
    waiting = await asyncio.gather(*invoking)
    assert [each.pending_calls[0].question.message for each in waiting] == [f"About {user}?" for user in users]
    ended = [await answered(client, each, {"sure": "y"} if each is waiting[1] else "Yes") for each in waiting[1:]]
    ended.append(await answered(client, waiting[0], ToolOutput("", is_error=True)))
    assert [text_of(each.tool_result.content) for each in ended] == ["accept"] * 5 + ["decline"]
    assert shop.orders == [(user, {"sure": True}) for user in users[1:]]


@both
@pytest.mark.parametrize("ending", ["steer", "expiry"])
async def test_a_question_that_is_left_leaves_no_outcome_unknown(serve, shop, model, protocol, ending):
    clock = ManualClock()
    client = (await serve(shop.config(protocol), clock=clock)).client
    model.script = [Call("order", {"item": "tea"}), "Never mind."]
    waiting = await client.ask("Tea, please", **SHOP)
    await (await client.attach(waiting.run_id)).steer("No tea") if ending == "steer" else clock.advance(25 * 3600)
    await until(client.watch(waiting.session_id), "run_ended")
    events = await replay(client, waiting.session_id)
    assert statuses(events) == ["ok" if protocol == "older" else "skipped" if ending == "steer" else "error"]
    assert not shop.orders and not [each async for each in client.list_calls()]
    check(events)


async def test_a_call_passes_the_gates_again_after_its_answer(serve, shop):
    rule = '[[tool_rules]]\nmatch = "order"\nonce_per = ["item"]\n'
    client = (await serve(shop.config("newest") + rule)).client
    one, rival, other = [await client.invoke("order", {"item": each}, **SHOP) for each in ("tea", "tea", "jam")]
    await answered(client, one, {"boxes": 1})
    [approval] = (await answered(client, rival, {"boxes": 1})).pending_approvals
    assert approval.cause == pb.APPROVAL_CAUSE_REPEAT
    await client.set_kill_switch("order", engaged=True)
    assert (await answered(client, other, {"boxes": 1})).tool_result.status == pb.TOOL_STATUS_BLOCKED
    assert len(shop.orders) == 1


@both
async def test_a_form_cannot_add_to_a_call_what_its_approver_never_saw(serve, shop, protocol):
    async def approved(client, **arguments):
        waiting = await client.invoke("order", arguments, **SHOP)
        await client.approve(waiting.pending_approvals[0].approval_id)
        return await client.wait(waiting)

    async def client_with(tier, **settings):
        rule = f'[[tool_rules]]\nmatch = "order"\ntier = "{tier}"\n'
        return (await serve(shop.config(protocol, **settings) + rule)).client

    client = await client_with("always_confirm")
    ended = await approved(client, item="tea")
    assert not ended.pending_calls and not shop.orders
    assert "declined, since the call was approved without its values" in ended.text
    await answered(client, await approved(client, item="jam", form="consent"), "yes")
    assert shop.orders == [("jam", {"sure": True})]

    for lenient in await client_with("confirm_once"), await client_with("always_confirm", forms_after_approval=True):
        assert (await answered(lenient, await approved(lenient, item="oats"), {"boxes": 2})).text == "accept"


@pytest.mark.parametrize("ending", ["abort", "expiry", "kill switch"])
async def test_a_server_that_keeps_a_state_may_have_begun_so_its_effect_stays_claimed(serve, shop, ending):
    shop.state, clock = "charged", ManualClock()
    rule = '[[tool_rules]]\nmatch = "order"\nonce_per = ["item"]\n'
    client = (await serve(shop.config("newest") + rule, clock=clock)).client
    waiting, rival = [await client.invoke("order", {"item": "tea"}, **SHOP) for _ in range(2)]
    assert rival.pending_approvals
    if ending == "abort":
        await (await client.attach(waiting.run_id)).abort()
    elif ending == "expiry":
        clock.advance(25 * 3600)
    else:
        await client.set_kill_switch("order", engaged=True)
        await answered(client, waiting, {"boxes": 1})
    result = (await until(client.watch(waiting.session_id), "tool_ended")).result
    assert result.in_doubt and text_of(result.content).startswith("Not finished") and not shop.orders
    assert [each.state async for each in client.list_effects()] == [pb.EFFECT_STATE_IN_DOUBT]


async def test_a_restart_during_a_question_in_flight_leaves_the_outcome_unknown(serve, shop):
    service = await serve("[timeouts]\ndrain = 0.01\n" + shop.config("older"))
    waiting = await service.client.invoke("order", {"item": "tea"}, **SHOP)
    await service.restart()
    await until(service.client.watch(waiting.session_id), "run_ended")
    assert [each.state async for each in service.client.list_calls()] == [pb.CALL_STATE_UNKNOWN]


@both
async def test_a_sub_agents_question_is_answered_on_its_parent(serve, shop, model, protocol):
    client = (await serve(shop.config(protocol))).client
    model.script = [Call("delegate", {"task": "Order"}), Call("order", {"item": "tea"}), "Ordered.", "Done."]
    waiting = await client.ask("Tea, please", builtin_tools=["delegate"], **SHOP)
    assert waiting.pending_calls[0].child_run_id
    assert (await answered(client, waiting, {"boxes": 2})).text == "Done." and len(shop.orders) == 1
    check(await replay(client, waiting.session_id))


@both
async def test_only_a_server_that_knows_the_user_may_send_them_to_a_page(serve, shop, protocol):
    page = {"item": "https://pay.example.com/1", "form": "page"}
    shared, own = [(await serve(shop.config(protocol, send_identity=each))).client for each in (False, True)]
    assert not (await shared.invoke("order", page, **SHOP)).pending_calls
    assert not (await own.invoke("order", page | {"item": "javascript:alert(1)"}, **SHOP)).pending_calls
    waiting = await own.invoke("order", page, mcp_servers=["shop"], user_key="bob")
    assert (waiting.pending_calls[0].question.kind, waiting.pending_calls[0].question.url) == (
        pb.QUESTION_KIND_VISIT,
        page["item"],
    )
    assert text_of((await answered(own, waiting, "Done")).tool_result.content) == "accept"


async def test_over_stdio_a_question_is_asked_only_when_it_is_clear_whose_it_is(serve, official_servers):
    script = official_servers / "server-everything/dist/index.js"
    client = (await serve(as_toml(shop={"command": "node", "args": [str(script), "stdio"]}))).client
    waiting = await client.invoke("trigger-elicitation-request", {}, **SHOP)
    other = await client.invoke("trigger-elicitation-request", {}, mcp_servers=["shop"], user_key="bob")
    assert not other.pending_calls and "nothing shows which call" in text_of(other.tool_result.content)
    assert "Ann Lee" in text_of((await answered(client, waiting, {"name": "Ann Lee"})).tool_result.content)
