"""Sign-ins and questions where they meet other features."""

import asyncio

import pytest

from tests.promises.credentials.crm import config, sign_in, token_for
from tests.promises.credentials.test_sign_in import CRM, link_in, offered
from tests.support.clock import ManualClock
from tests.support.events import replay, statuses
from tests.support.faults import Crash
from tests.support.promises import check
from tests.support.rehearsals import PRICES, gist, script, step
from tests.support.web import ANY_PORT
from tests.tools.mcp.test_questions import SHOP, shop  # noqa: F401
from turnwire import text_of
from turnwire import v1 as pb
from turnwire.testing import Call, Reply

pytestmark = pytest.mark.slow


async def test_an_aside_cannot_gain_tools_by_a_sign_in(serve, crm, model):
    client = (await serve(config(crm), http=ANY_PORT)).client
    model.script = [Call("sign_in_to_crm", {}), Call("sign_in_to_crm", {}), Call("pay", {"cents": 1}), "No.", "Done."]
    waiting = await client.ask("Go", builtin_tools=["calculator"], **CRM)
    aside = await client.ask("Pay", session_id=waiting.session_id, on_busy="aside", builtin_tools=["calculator"], **CRM)
    assert (aside.receipt.tools.blocked, aside.receipt.tools.invalid, aside.text) == (1, 1, "No.")
    await sign_in(link_in(waiting), "Ann")
    assert (await client.wait(waiting)).text == "Done." and not crm.payments


async def test_added_tools_are_held_to_the_rules_the_ceiling_and_the_agent(serve, crm, model):
    rules = """
[[tool_rules]]
match = "pay"
require = "user_said(args.cents)"
otherwise = "block"
[[tool_rules]]
match = "debug"
tier = "manual_only"
[agents.support]
mcp_servers = ["crm"]
allowed_tools = ["pay", "debug"]
risk_ceiling = "always_confirm"
"""
    client = (await serve(config(crm, rules), http=ANY_PORT)).client
    calls = [Call("pay", {"cents": 999}), Call("debug", {}), Call("whoami", {}), Call("pay", {"cents": 250})]
    model.script = [Reply(calls=calls), "Done."]
    waiting = await client.ask("Pay 250", agent="support", user_key="ann")
    await sign_in(link_in(waiting), "Ann")
    await client.wait(waiting)
    assert statuses(await replay(client, waiting.session_id)) == ["blocked", "blocked", "blocked", "ok"]
    assert crm.payments == [("Ann", 250)]
    for number, sent in enumerate(model.requests, 1):
        rebuilt = await client.get_model_request(waiting.run_id, number)
        assert [tool.name for tool in rebuilt.tools] == offered(sent)
        assert rebuilt.digest_check == pb.DIGEST_CHECK_MATCHES


async def test_with_search_the_prefix_outlasts_a_sign_in_and_a_slip_asks_for_none(serve, crm, model):
    client = (await serve(config(crm), http=ANY_PORT)).client
    model.script = [
        Reply(calls=[Call("calculater", {}), Call("call_tool", {})]),
        Call("sign_in_to_crm", {}),
        Call("find_tools", {"query": "pay"}),
        Call("call_tool", {"name": "pay", "arguments": {"cents": 5}}),
        "Done.",
    ]
    waiting = await client.ask("Go", tool_search=True, builtin_tools=["calculator"], **CRM)
    assert waiting.pending_calls[0].tool_name == "sign_in_to_crm"
    await client.set_credential("ann", "crm", token_for(crm, "Ann"))
    await client.wait(waiting)
    assert crm.payments == [("Ann", 5)] and "cents" in model.requests[3].results[-1]
    assert len({repr(each.body["tools"]) for each in model.requests}) == 1


async def test_a_pinned_tool_is_shown_once_the_user_has_signed_in(serve, crm, model):
    client = (await serve(config(crm), http=ANY_PORT)).client
    model.script = [Call("sign_in_to_crm", {}), "Done."]
    waiting = await client.ask("Go", tool_search=True, pinned_tools=["pay"], **CRM)
    await client.set_credential("ann", "crm", token_for(crm, "Ann"))
    await client.wait(waiting)
    assert set(offered(model.requests[1])) - set(offered(model.requests[0])) == {"pay"}


async def test_a_fork_a_compaction_and_a_hand_off_keep_the_users_own_credential(serve, crm, model):
    agents = '[agents.desk]\nhandoffs = ["sales"]\n[agents.sales]\nmcp_servers = ["crm"]\n'
    client = (await serve(config(crm, agents), http=ANY_PORT)).client
    await client.set_credential("bob", "crm", token_for(crm, "Bob"))
    model.script = [Call("hand_off", {"agent": "sales"}), Call("pay", {"cents": 1}), "Paid."]
    waiting = await client.ask("Go", agent="desk", user_key="ann")
    fork = await client.fork_session(waiting.session_id)
    await sign_in(link_in(waiting), "Ann")
    await client.wait(waiting)
    model.script = lambda request: "A summary."
    await client.compact_session(waiting.session_id)
    model.script = [Call("pay", {"cents": 2}), "Paid."]
    again = await client.ask("Again", agent="desk", session_id=fork.session_id)
    await client.approve(again.pending_approvals[0].approval_id)  # The fork has not seen the first payment end.
    await client.wait(again)
    assert crm.payments == [("Ann", 1), ("Ann", 2)]


async def test_a_rehearsal_uses_no_credential_and_asks_nobody(serve, crm, shop, model):  # noqa: F811
    service = await serve(config(crm, PRICES + shop.config("newest")), http=ANY_PORT)
    client, model.script = service.client, script
    await client.put_agent("support", mcp_servers=["crm", "shop"])
    steps = step("sign_in_to_crm") + step(cents=1) + step("order", item="tea")
    waiting = await client.ask(steps, agent="support", user_key="ann")
    await sign_in(link_in(waiting), "Ann")
    [question] = (await client.wait(waiting)).pending_calls
    await client.resolve_call(waiting.session_id, question.call_id, {"boxes": 1})
    await client.wait(waiting)
    await client.delete_credential("ann", "crm")
    assert [gist(each) for each in (await client.rehearse("support")).cases] == [["same"]]
    assert (len(crm.payments), len(shop.orders)) == (1, 1)


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
async def test_a_crash_at_each_append_of_a_question_orders_once_at_most(serve, shop, monkeypatch, after):  # noqa: F811
    shop.state, clock = "asked", ManualClock()
    service = await serve(shop.config("newest"), clock=clock)
    client = service.client

    async def order(item):
        result = await client.invoke("order", {"item": item}, **SHOP)
        while result.pending_calls:
            await client.resolve_call(result.session_id, result.pending_calls[0].call_id, {"boxes": 1})
            result = await client.wait(result)
        return result

    for number in range(1, 20):
        appends = iter(range(1, 100))
        with monkeypatch.context() as patch:
            crash = Crash(patch, lambda kinds: next(appends) == number, after=after)  # noqa: B023
            ordering = asyncio.create_task(order(str(number)))
            recovering = asyncio.create_task(crash.recover(service, clock))
            result = await ordering
            recovering.cancel()
        ordered = [item for item, _ in shop.orders].count(str(number))
        is_unknown = result.tool_result.status == pb.TOOL_STATUS_UNKNOWN
        assert ordered <= 1 if is_unknown else (ordered, text_of(result.tool_result.content)) == (1, "accept")
        check(await replay(client, result.session_id))
        if next(appends) <= number:
            break
    assert 6 < number < 19
