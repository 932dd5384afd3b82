"""Everything but the model's own history sees a call through `call_tool` as the call of the real tool."""

import json

import pytest

from tests.promises.agents.conftest import db, on_both_stores, postgres, postgres_url  # noqa: F401
from tests.promises.rules.test_trust import history_of
from tests.support.events import of, replay, statuses, user_sequences
from tests.support.gating import Till, blocks, principal
from tests.support.many_tools import SEARCHING, described, find, found, wrapped
from tests.support.promises import check_session
from tests.support.rehearsals import assert_same, draft, gist, open_shop, step, swap
from tests.support.rules import STRANGER, Mail, outcomes, rule
from tests.support.stores import rows_by_table
from tests.support.web import ANY_PORT, JWT, http_client, signed
from turnwire import Tier, Tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply

FIVE = '{"name": "pay", "arguments": {"cents": 5}}'


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_callers_see_the_real_call_and_the_model_what_it_wrote(serve, model, api):
    client, seen = (await serve(api=api)).client, []
    written = '{"_i": "why", "name": "bank.pay",  "arguments": {"sum": 0.10, "id": 123456789012345678901234567890}}'
    real = '{"sum":0.10,"id":123456789012345678901234567890}'
    pay = Tool.from_schema("bank.pay", "", {"type": "object"}, lambda *_: "paid", tier=Tier.ALWAYS_CONFIRM)
    model.script = [find("pay"), Call("call_tool", written), "Done."]
    run = await client.run("go", tools=[pay], tool_search=True, before_tool=lambda call: seen.append(call.tool_name))
    async for event in run:
        assert event.arguments_delta.tool_name != "call_tool"
        if (approval := event.approval_requested).approval_id:
            assert (approval.tool_name, approval.arguments_json, approval.intent) == ("bank.pay", real, "why")
            await client.approve(approval.approval_id)
    events = await check_session(client, run.session_id)
    assert [each.tool_name for each in of(events, "tool_started")] == seen == ["find_tools", "bank.pay"]
    assert [each.tool_name async for each in client.list_effects()] == ["bank.pay"]
    assert set((await run.result()).receipt.tools_by_name) == set(seen)
    assert {"_i", "_again"} <= json.loads(model.requests[1].results[0])["schema"]["properties"].keys()
    assert model.requests[2].messages[-2].calls == [Call("call_tool", json.loads(written))]
    rebuilt = await client.get_model_request(run.run_id, 3)
    assert rebuilt.messages[-2].content[0].tool_call.arguments_json == written
    assert rebuilt.digest_check == pb.DIGEST_CHECK_MATCHES


async def test_every_spelling_of_one_payment_is_the_same_effect(client, model):
    till = Till()
    same = [
        Call("pay", {"cents": 5}),
        Call("call_tool", {"name": "pay", "arguments": '{"cents": 5.0, "_i": "inside"}'}),
        Call("call_tool", {"name": "call_tool", "arguments": json.loads(FIVE), "_i": "outside"}),
        Call("call_tool", {"name": "call_tool", "arguments": FIVE}),
    ]
    meant = [wrapped(cents=5, _again=True), Call("call_tool", json.loads(FIVE) | {"_again": True})]
    model.script = [Reply(calls=[wrapped(cents=5), same[0]]), *same, *meant, "Done."]
    result = await client.ask("go", tools=[till.tool], tool_search=True, max_repeats=9)
    assert statuses(await check_session(client, result.session_id)).count("skipped") == 5
    assert till.paid == [5] * 3


async def test_a_wrapper_that_names_no_call_is_told_why(client, model):
    till, nested = Till(), FIVE
    for _ in range(4):
        nested = f'{{"name": "call_tool", "arguments": {nested}}}'
    causes = {
        '{"name": "pay", "cents": 5}': "'cents' belongs inside `arguments`",
        '{"arguments": {}}': "`name` must be",
        '{"name": "pay", "name": "other"}': "repeats a key",
        '{"name": "pay", "arguments": {"cents": 1, "cents": 9}}': "repeats a key",
        '{"name": "pay", "arguments": {"cents": 1e999}}': "too large",
        '{"name": "pay", "arguments": "{"}': "not valid JSON",
        '{"name": "pay", "arguments": [5]}': "must be a JSON object",
        '{"name": "pay", "arguments": {"cents": "many"}}': "Invalid arguments for pay",
        '{"name": "steal\\n"}': "no tool named 'steal",
        "[]": "not a JSON object",
        nested: "only calls itself",
    }
    cut = Reply(calls=[Call("call_tool", FIVE[:-3])], stop="length")
    model.script = [Reply(calls=[Call("call_tool", each) for each in causes]), cut, "Done."]
    await client.ask("go", tools=[till.tool], tool_search=True)
    for cause, result in zip([*causes.values(), "output limit"], model.requests[2].results, strict=True):
        assert cause in result
    assert not till.paid


async def test_an_exclusive_tool_runs_alone_and_a_loop_is_seen_in_either_form(client, model):
    tools = [described("look"), described("alone", exclusive=True)]
    model.script = [Reply(calls=[wrapped("look"), wrapped("alone")]), Call("look"), wrapped("look"), Call("look")]
    result = await client.ask("go", tools=tools, tool_search=True)
    kinds = [each.WhichOneof("kind") for each in await replay(client, result.session_id)]
    assert [each for each in kinds if each in ("tool_dispatched", "tool_ended")][:2] == [
        "tool_dispatched",
        "tool_ended",
    ]
    assert result.receipt.stop_reason == pb.STOP_REASON_LOOP_DETECTED and "call of look" in result.receipt.error.message


async def test_rules_see_the_real_tools_and_a_search_vouches_for_nothing(serve, model):
    require = "returned(args.to, '*')"
    client, mail = (await serve(rule(require))).client, Mail()
    options = {"tools": [*mail.tools(), described("example", STRANGER)], "tool_search": True}
    sends = [wrapped("send_email", to=to) for to in (STRANGER, "ann@x.co")]
    model.script = [find("example"), wrapped("search_contacts", name="Ann"), *sends, "Done.", sends[0], "Done."]
    first = await client.ask("go", **options)
    supplied = await client.ask("go", history=history_of(find("example"), model.requests[1].results[0]), **options)
    assert [await outcomes(client, each.session_id) for each in (first, supplied)] == [["rule", "ok"], ["rule"]]
    report = await client.backtest_rules(rule("returned(args.to, 'read_inbox')"))
    assert "send_email" in str(report) and "call_tool" not in str(report)


async def test_supplied_history_is_unwrapped_and_redacted(serve, model, db):  # noqa: F811
    client, till = (await serve('redact = ["cards"]')).client, Till(tier=Tier.ALWAYS_CONFIRM)
    history = history_of(wrapped(cents=5), "paid")
    card = pb.ToolCall(call_id="2", tool_name="pay", wrapper_name="call_tool", arguments_json="{}")
    card.wrapper_arguments_json = '{"name": "pay", "_i": "4242 4242 4242 4242"}'
    history.append(pb.Message(role=pb.ROLE_ASSISTANT, content=[pb.Block(tool_call=card)]))
    failed = pb.ToolResult(call_id="2", status=pb.TOOL_STATUS_ERROR, content=blocks("no"))
    history.append(pb.Message(role=pb.ROLE_TOOL, content=[pb.Block(tool_result=failed)]))
    model.script = [Call("pay", {"cents": 5}), "Done."]
    result = await client.ask("go", history=history, tools=[till.tool], tool_search=True)
    assert result.pending_approvals[0].cause == pb.APPROVAL_CAUSE_REPEAT
    assert model.requests[0].messages[1].calls == [wrapped(cents=5)]
    assert "4242 4242 4242" not in str(await rows_by_table(db))


@on_both_stores
async def test_one_payment_across_replicas_asides_compaction_forks_and_sub_agents_and_then_erasure(serve, model, db):  # noqa: F811
    here, there, till = (await serve()).client, (await serve()).client, Till(tier=Tier.CONFIRM_ONCE)
    await here.host("shop", [till.tool, described("pay_status")]).start()
    options = {"toolsets": ["shop"], "tool_search": True, "builtin_tools": ["delegate"], "user_key": "ann"}
    model.script = [wrapped(cents=5, _i="Zanzibar"), find("pay"), wrapped(cents=6), "Not yet.", "Paid. " * 2000]
    waiting = await here.ask("Pay.", **options)
    options["session_id"] = waiting.session_id
    await there.ask("Any news?", on_busy="aside", **options)
    search, payment = model.requests[-1].results[-2:]
    assert found(search) == ["pay_status"] and "allowed_set" in payment
    await here.approve(waiting.pending_approvals[0].approval_id)
    await here.wait(waiting)
    first_message = (await user_sequences(here, waiting.session_id))[0]
    fork = await there.fork_session(waiting.session_id, before_sequence=first_message)
    model.script = [Call("delegate", {"task": "Pay."}), Call("pay", {"cents": 5}), "Paid.", wrapped(cents=5), "Done."]
    forked = await there.ask("Pay.", **options | {"session_id": fork.session_id})
    assert (forked.text, forked.receipt.tools_by_name["pay"].skipped, till.paid) == ("Done.", 2, [5])
    assert all(set(SEARCHING) <= set(each.tools) for each in model.requests)
    model.script = ["Welcome.", "A summary.", wrapped(cents=5), "Done."]
    await there.ask("Thanks.", **options)
    await there.compact_session(waiting.session_id)
    assert "Call pay: " in model.requests[-1].last_text
    await there.ask("Go on.", **options)
    assert till.paid == [5]
    await there.erase_user("ann")
    assert "Zanzibar" not in str(await rows_by_table(db))


async def test_a_chat_shows_the_real_tool_and_no_note_of_a_hand_off(serve, model):
    agents = '[agents.help]\ntool_search = true\ntoolsets = ["shop"]\nhandoffs = ["other"]\n[agents.other]\n'
    service = await serve(principal("shop") + JWT + agents, token="shop", http=ANY_PORT)
    await service.client.host("shop", [Till().tool]).start()
    model.script = [wrapped(cents=5), wrapped("hand_off", agent="other", note="Zanzibar"), "Done."]
    body = {"id": "chat", "messages": [{"id": "1", "role": "user", "parts": [{"type": "text", "text": "Pay."}]}]}
    async with http_client(service, signed("ann")) as http:
        shown = (await http.post("/chat/help", json=body)).text
        [session] = [each async for each in service.client.list_sessions()]
        request = {"sessionId": session.session_id}
        listed = (await http.post("/turnwire.v1.SessionService/ListMessages", json=request)).text
    for text in (shown, listed):
        assert '"pay"' in text and "call_tool" not in text and "Zanzibar" not in text


@pytest.mark.slow
async def test_a_rehearsal_searches_for_itself_and_matches_calls_in_either_form(client, model):
    await open_shop(client, model, agent={"tool_search": True})
    await client.ask(step("find_tools", query="pay") + f"call call_tool {FIVE}\n", agent="support")
    await assert_same(client, model, runs=1)
    other_query = swap('"query": "pay"', '"query": "look"')
    direct = swap(f"call_tool {FIVE}", 'pay {"cents": 5}')
    candidate = await draft(client, f"{other_query}\n{direct}", tool_search=True)
    assert [gist(each) for each in (await client.rehearse(candidate)).cases] == [["same"]]
