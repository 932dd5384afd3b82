"""`once_per`: one effect for each key in a tenant, whoever asks and however they word it."""

import asyncio
import json

import pytest

from tests.promises.effects.shop import REFUND, REPEAT, UNKNOWN_OUTCOME, causes, deny_all, refund, statuses_in
from tests.support.clock import ManualClock
from tests.support.events import replay, until
from tests.support.faults import RawHost
from tests.support.gating import outcome, principal, refused
from tests.support.mcp_servers import as_toml
from tests.support.servers import write_config
from tests.support.stores import rows_by_table
from tests.support.web import JWT, signed
from turnwire import Client, Deferred, OutcomeUnknown, Tool, ToolError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply
from turnwire_server.config import load_config
from turnwire_server.util.errors import ConfigError

UUID_TEXT = "0f8fad5b-d9cb-469f-a165-70867728950e"
RULE = '[[tool_rules]]\nmatch = "refund*"\nonce_per = ["order"]\n'


def anything(name="refund", schema=None, **options):
    return Tool.from_schema(name, "", schema or {}, lambda *_: "paid", **options)


async def invoked(client, made, arguments, **options):
    return outcome(await client.invoke(made.definition.name, arguments, tools=[made], **options))


@pytest.mark.parametrize("by", ["tool", "rule"])
async def test_a_key_is_paid_once_however_it_is_written(serve, by):
    client = (await serve(RULE if by == "rule" else "")).client
    pay = anything(**{"once_per": ["order"]} if by == "tool" else {})
    orders = [7, "7", 7.0, " 7", 8, "A-1", "a-1", "007", ["x", 1], ["1", "x"], "#8", "A1"]
    orders += [UUID_TEXT, UUID_TEXT.replace("-", ""), f"{{{UUID_TEXT.upper()}}}"]
    outcomes = [await invoked(client, pay, {"order": order, "n": n}) for n, order in enumerate(orders)]
    assert outcomes == [
        "ok",
        "asks",
        "asks",
        "asks",
        "ok",
        "ok",
        "asks",
        "asks",
        "ok",
        "asks",
        "asks",
        "ok",
        "ok",
        "asks",
        "asks",
    ]


async def test_a_key_outlasts_the_renaming_of_its_argument(client):
    before, after = anything(once_per=["order_id"]), anything(once_per=["order"])
    assert await invoked(client, before, {"order_id": 7}) == "ok"
    assert [await invoked(client, after, {"order": order}) for order in (7, 8)] == ["asks", "ok"]


@pytest.mark.parametrize(
    ("before", "after"), [("order", "order shop"), ("order shop", "order"), ("order shop line", "order shop")]
)
async def test_a_key_outlasts_a_path_that_is_added_or_dropped(client, before, after):
    old, new = (anything(once_per=paths.split()) for paths in (before, after))
    assert await invoked(client, old, {"order": 7, "shop": 9, "line": 1}) == "ok"
    outcomes = [await invoked(client, new, {"order": order, "shop": 9}) for order in (7, 9, 8)]
    assert outcomes == ["asks", "ok", "ok"]


async def test_a_key_outlasts_a_new_name_and_then_a_new_path(client):
    assert await invoked(client, anything(once_per=["order_id"]), {"order_id": 7}) == "ok"
    new = anything(once_per=["order", "shop"])
    assert [await invoked(client, new, {"order": order, "shop": "x"}) for order in (7, 8)] == ["asks", "ok"]


async def test_a_call_that_is_not_settled_holds_its_key_past_the_window(serve):
    client = (await serve(clock=(clock := ManualClock()))).client

    @tool(once_per=["order"], once_within=60)
    async def wire(order: int) -> Deferred:
        if order == 1:
            raise OutcomeUnknown("The bank hung up.")
        return Deferred()

    first = [await client.invoke("wire", {"order": order}, tools=[wire]) for order in (1, 2)]
    clock.advance(61)
    await client.delete_session(first[0].session_id)
    assert [await invoked(client, wire, {"order": order}) for order in (1, 2)] == ["asks", "asks"]
    await client.resolve_call(first[1].session_id, first[1].pending_calls[0].call_id, "Paid.")
    await client.wait(first[1])
    assert (await client.invoke("wire", {"order": 2}, tools=[wire])).pending_calls


async def test_two_keys_of_one_tool_are_not_confused(serve):
    client, pay = (await serve(RULE)).client, anything(once_per=["invoice"])
    assert [await invoked(client, pay, {"order": a, "invoice": b}) for a, b in ((1, 2), (2, 1))] == ["ok", "ok"]


async def test_a_rule_carries_the_keys_of_a_tool_that_is_renamed(serve):
    await invoked((await serve()).client, anything(once_per=["order"]), {"order": 7})
    assert await invoked((await serve(RULE)).client, anything("refund_order"), {"order": 7}) == "asks"


async def test_a_key_of_several_nested_paths(client):
    pay = anything(once_per=["order.id", "line"])
    keys = [(7, 1), (1, 7), (7, 2), (7, 1)]
    outcomes = [await invoked(client, pay, {"order": {"id": id_}, "line": line}) for id_, line in keys]
    assert outcomes == ["ok", "ok", "ok", "asks"]
    assert len([each async for each in client.list_effects(key=[2, "7"])]) == 1


async def test_tools_share_a_rules_keys_and_not_their_own(serve):
    client, order = (await serve(RULE)).client, {"order": 7}
    tools = [anything("refund"), anything("refund_in_credit"), anything("ship", once_per=["order"])]
    assert [await invoked(client, each, order) for each in tools] == ["ok", "asks", "ok"]
    assert [each.tool_name async for each in client.list_effects(key=7)] == ["ship", "refund"]
    assert [each.tool_name async for each in client.list_effects(tool_name="refund", key="7")] == ["refund"]
    assert [each async for each in client.list_effects(key=8)] == []


async def test_a_key_outlasts_an_edit_of_its_rule(serve, tmp_path, model):
    service = await serve(RULE)
    assert await invoked(service.client, anything(), {"order": 7}) == "ok"
    write_config(tmp_path, model, RULE.replace("refund*", "ref*"))
    await service.restart()
    assert await invoked(service.client, anything(), {"order": 7}) == "asks"


async def test_an_mcp_tool_gets_a_key_by_a_rule(serve, mcp_bank, request):
    client, order = (await serve(RULE + as_toml(bank={"url": mcp_bank.url}))).client, request.node.name
    results = [await client.invoke("refund", {"order": order, "cents": n}, mcp_servers=["bank"]) for n in (1, 2)]
    assert (list(map(outcome, results)), mcp_bank.paid(order)) == (["ok", "asks"], 1)


async def test_a_key_is_free_after_its_window_or_a_certain_failure_and_in_another_tenant(serve, bank):
    clock, pay = ManualClock(), bank.tool(once_per=["order"], once_within=60)
    service = await serve(principal("ann", "a") + principal("bob", "b"), token="ann", clock=clock)
    bank.faults = [ToolError("declined")]
    assert [await invoked(service.client, pay, REFUND.arguments) for _ in range(3)] == ["error", "ok", "asks"]
    async with Client(service.address, token="bob") as bob:
        assert [each async for each in bob.list_effects(key=7)] == []
        assert await invoked(bob, pay, REFUND.arguments) == "ok"
    clock.advance(61)
    assert await invoked(service.client, pay, REFUND.arguments) == "ok"


@pytest.mark.parametrize("fault", [TimeoutError(), KeyError("id")])
async def test_an_outcome_that_is_not_known_holds_only_its_key(client, model, bank, fault):
    bank.faults, model.script = [fault], [REFUND, refund(8), refund(cents=499)]
    waiting = await client.ask("go", tools=[bank.tool(once_per=["order"])])
    assert (causes(waiting), bank.paid) == ([UNKNOWN_OUTCOME], [7, 8])


async def test_two_calls_of_one_reply_with_one_key(client, model, bank):
    model.script = [Reply(calls=[REFUND, refund(cents=1), refund(8)]), "Done."]
    waiting = await client.ask("go", tools=[bank.tool(once_per=["order"])])
    assert (causes(waiting), sorted(bank.paid)) == ([REPEAT], [7, 8])
    assert sorted(await statuses_in(client, await deny_all(client, waiting))) == ["blocked", "ok", "ok"]


async def test_only_an_approver_is_shown_another_users_call(serve, model, bank):
    agent = '[agents.help]\ntoolsets = ["bank"]\nshow_internals_to_end_users = true\n'
    service = await serve(JWT + agent + principal("ops"), token="ops")
    client = service.client
    await client.host("bank", [bank.tool(once_per=["order"])]).start()
    model.script = [refund(memo="for Zelda"), "Done.", REFUND, "Sorry."]
    await client.ask("Refund it.", agent="help", user_key="zelda")
    async with Client(service.address, token=signed("yuri", "run read approve")) as yuri:
        waiting = await yuri.ask("Refund it.", agent="help")
        [approval] = [*waiting.pending_approvals, *[each async for each in yuri.list_approvals()]][1:]
        assert approval.cause == REPEAT and not approval.earlier_effects
        assert bank.call_ids[0] not in str([waiting.pending_approvals, await replay(yuri, waiting.session_id)])
        for decide in (yuri.approve, yuri.deny):
            with refused("PERMISSION_DENIED", "repeat"):
                await decide(approval.approval_id)
        with refused("PERMISSION_DENIED"):
            await anext(yuri.list_effects())
        [[shown]] = [each.earlier_effects async for each in client.list_approvals()]
        assert (shown.user_key, shown.result_text, "Zelda" in shown.arguments_json) == ("zelda", "payment-1", True)
        await client.deny(approval.approval_id)
        await yuri.wait(waiting)
    stored = str([frame async for frame in client.export_user("yuri")]).lower() + model.requests[-1].raw.decode()
    assert "zelda" not in stored.lower() and "payment-1" not in stored


async def test_a_key_outlives_its_users_erasure_and_nothing_else_does(client, model, bank, db):
    pay, model.script = bank.tool(once_per=["order"]), [refund("order-of-zelda"), Call("ship"), "Done."]
    await client.ask("go", tools=[pay, anything("ship")], user_key="zelda")
    await client.erase_user("zelda")
    rows = await rows_by_table(db)
    assert (len(rows["effects"]), len(rows["effect_marks"]), "zelda" in repr(rows)) == (1, 1, False)
    waiting = await client.invoke("refund", {"order": "order-of-zelda", "cents": 1}, tools=[pay])
    [earlier] = waiting.pending_approvals[0].earlier_effects
    assert [each async for each in client.list_effects(key="order-of-zelda")] == [earlier]
    assert (earlier.state, earlier.arguments_json, earlier.user_key) == (pb.EFFECT_STATE_DONE, "", "")


async def test_effects_are_listed_in_pages_and_by_conversation(client, model, bank):
    model.script = [Reply(calls=[refund(order) for order in range(120)]), "Done."]
    session_id = (await client.ask("go", tools=[bank.tool()], sequential_tools=True)).session_id
    await invoked(client, anything(), {})
    listed = client.list_effects(session_id=(await client.fork_session(session_id)).session_id)
    assert [json.loads(each.arguments_json)["order"] async for each in listed] == list(range(120))[::-1]
    with refused("INVALID_ARGUMENT", "over the limit", "key"):
        await anext(client.list_effects(key="7" * 2000))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "missing"),
        ({"order": None}, "missing"),
        ({"order": " "}, "empty"),
        ({"order": 7, "Order": 8}, "missing"),
        ({"order": "7" * 500_000}, "over the limit of 1024 bytes"),
    ],
    ids=["absent", "null", "blank", "ambiguous", "huge"],
)
async def test_a_call_with_no_usable_key_is_blocked(client, arguments, words):
    result = await client.invoke("refund", arguments, tools=[anything(once_per=["order"])])
    assert outcome(result) == "once_per" and words in text_of(result.tool_result.content)
    assert [each async for each in client.list_effects()] == []


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ({"once_per": ["ordre"]}, "'ordre' names no argument of pay"),
        ({"once_per": ["order.number"]}, "'order.number' names no argument"),
        ({"once_per": ["cents.id"]}, "'cents.id' names no argument"),
        ({"once_per": ["order."]}, "not a dotted path"),
        ({"once_per": ["x" * 100_000]}, "not a dotted path"),
        ({"once_per": ["cents"] * 9}, "up to 8 paths"),
        ({"once_within_seconds": 5}, "needs once_per"),
        ({"once_per": ["cents"], "once_within_seconds": float("nan")}, "positive"),
        ({"once_per": ["order.id", "extra.any"]}, ""),
    ],
)
async def test_a_key_that_no_call_could_have_is_refused_with_its_toolset(serve, definition, words):
    order = {"anyOf": [{"$ref": "#/$defs/Order"}, {"type": "null"}]}
    properties = {"order": order, "cents": {"type": "integer"}, "extra": {"type": "object"}}
    schema = {"properties": properties, "$defs": {"Order": {"properties": {"id": {}}}}}
    host = await RawHost((await serve()).address).connect()
    pay = pb.ToolDefinition(name="pay", input_schema_json=json.dumps(schema), **definition)
    await host.send(register=pb.Toolset(name="keys", tools=[pay]))
    error = (await host.next("toolset_ack")).error
    await host.drop()
    assert words in error.message and bool(error.message) == bool(words) and len(error.message) < 500


async def test_a_rule_whose_key_names_no_argument_warns_and_blocks(serve, bank):
    client = (await serve(RULE.replace('"order"', '"order_id"'))).client
    result = await client.invoke("refund", REFUND.arguments, tools=[bank.tool()])
    assert outcome(result) == "once_per" and "'order_id' names no argument of refund" in result.text
    assert "will block every call" in str(await replay(client, result.session_id)) and not bank.paid


@pytest.mark.parametrize("keys", ["once_per = []", 'once_per = "order"', "once_within_seconds = 5", 'once_per = [""]'])
def test_a_rule_that_cannot_work_is_refused_at_load(tmp_path, model, keys):
    with pytest.raises(ConfigError, match="once_"):
        load_config(write_config(tmp_path, model, f'[[tool_rules]]\nmatch = "refund"\n{keys}'))


async def test_a_call_behind_a_later_one_goes_on_when_that_ones_wait_runs_out(serve, model):
    clock, asks_first = ManualClock(), {"needs_approval": lambda cents: cents == 1}
    client = (await serve(clock=clock)).client
    pay = tool(lambda order, cents: Deferred(timeout=60), name="refund", once_per=["order"], **asks_first)
    model.script = [Reply(calls=[refund(cents=1), REFUND]), "Unsure."]
    waiting = await client.ask("go", tools=[pay])
    await client.approve(waiting.pending_approvals[0].approval_id)
    run = await client.attach(waiting.run_id)
    await until(run, "run_waiting")
    clock.advance(61)
    assert (await until(run, "approval_requested")).cause == UNKNOWN_OUTCOME


async def test_a_rules_key_makes_a_write_of_a_repeatable_tool(serve, model, bank):
    client, model.script = (await serve(RULE)).client, [REFUND, REFUND, "Done."]
    await client.ask("go", tools=[bank.tool(repeatable=True)])
    assert bank.paid == [7] and "_again" in model.requests[0].schemas["refund"]["properties"]


async def test_the_tool_of_an_end_users_page_claims_no_key(serve, model, bank):
    service = await serve(f"{JWT}[agents.help]\ncaller_tools = true\n{RULE}{principal('ops')}", token="ops")
    model.script = [Call("refund_form", {"order": 7})]
    async with Client(service.address, token=signed("zelda")) as zelda:
        waiting = await zelda.ask("go", agent="help", deferred_tools=[pb.ToolDefinition(name="refund_form")])
    assert waiting.pending_calls and await invoked(service.client, bank.tool(), REFUND.arguments) == "ok"


async def test_replies_that_race_for_keys_in_opposite_orders(client, model, bank):
    await client.host("bank", [bank.tool(once_per=["order"])]).start()
    orders = {"up": range(8), "down": range(7, -1, -1)}
    model.script = lambda asked: "Done." if asked.step else Reply(calls=list(map(refund, orders[asked.last_text])))
    await asyncio.gather(*[client.ask(each, toolsets=["bank"]) for each in [*orders] * 4])
    assert sorted(bank.paid) == list(range(8))
