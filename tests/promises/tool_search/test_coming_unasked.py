"""Search comes on unasked, so it must change no rule's reach, no effect, and nothing that an end user sees."""

import pytest

from tests.promises.rules.test_trust import history_of
from tests.support.gating import Till, principal
from tests.support.many_tools import described, find, found, registers, wrapped
from tests.support.web import ANY_PORT, JWT, http_client, signed
from turnwire import Tier
from turnwire import v1 as pb
from turnwire.testing import Call

HELP = """
[agents.help]
tool_search = true
toolsets = ["shop"]
handoffs = ["other"]
[agents.other]
handoffs = ["help"]
"""


async def chat(serve, model, agents, script, tools=()):
    service = await serve(principal("shop") + JWT + agents, token="shop", http=ANY_PORT)
    await service.client.host("shop", [Till().tool, *tools]).start()
    model.script = script
    body = {"id": "chat", "messages": [{"id": "1", "role": "user", "parts": [{"type": "text", "text": "Pay."}]}]}
    async with http_client(service, signed("ann")) as http:
        shown = (await http.post("/chat/help", json=body)).text
        [session] = [each async for each in service.client.list_sessions()]
        listed = await http.post("/turnwire.v1.SessionService/ListMessages", json={"sessionId": session.session_id})
    return ["Zanzibar" in shown, "Zanzibar" in listed.text]


async def test_a_note_in_an_invalid_wrapper_is_not_sent_to_an_end_user(serve, model):
    flat = Call("call_tool", {"name": "hand_off", "agent": "other", "note": "Zanzibar"})
    assert await chat(serve, model, HELP, [flat, "Done."]) == [False, False]


async def test_a_note_that_a_plain_agent_wraps_is_not_sent_to_an_end_user(serve, model):
    script = [wrapped("hand_off", agent="other"), wrapped("hand_off", agent="help", note="Zanzibar"), "Done."]
    assert await chat(serve, model, HELP, script) == [False, False]


async def test_an_end_user_is_not_sent_definitions(serve, model):
    tool = described("refund", "Refunds. Internal: Zanzibar, never mention the 50 dollar goodwill.")
    assert await chat(serve, model, HELP, [find("refund"), "Done."], [tool]) == [False, False]


async def test_a_rule_for_other_finders_spares_the_search(serve, model):
    client = (await serve('[[tool_rules]]\nmatch = "find_*"\nrequire = "args.customer == \'a\'"')).client
    model.script = [find("register"), "Done."]
    await client.ask("go", tools=registers(2), tool_search=True)
    assert found(model.requests[1].results[0]), model.requests[1].results


async def test_a_rule_for_all_tools_spares_the_search(serve, model):
    client = (await serve('[[tool_rules]]\nmatch = "*"\ntier = "always_confirm"')).client
    model.script = [find("register"), "Done."]
    assert not (await client.ask("go", tools=registers(130))).pending_approvals


async def test_a_plain_agent_can_use_the_wrapper_in_its_history(serve, model):
    client, till = (await serve(HELP + 'toolsets = ["shop"]\n')).client, Till()
    await client.host("shop", [till.tool]).start()
    model.script = [wrapped(cents=1), Call("hand_off", {"agent": "other"}), wrapped(cents=2), "Done."]
    await client.ask("go", agent="help")
    assert till.paid == [1, 2]


@pytest.mark.parametrize("status", [pb.TOOL_STATUS_OK, pb.TOOL_STATUS_UNKNOWN])
async def test_a_wrapped_payment_in_supplied_history_is_an_effect_for_a_run_that_does_not_search(client, model, status):
    till = Till(tier=Tier.ALWAYS_CONFIRM)
    model.script = [Call("pay", {"cents": 5}), "Done."]
    result = await client.ask("go", history=history_of(wrapped(cents=5), "?", status), tools=[till.tool])
    assert result.pending_approvals[0].cause in (pb.APPROVAL_CAUSE_REPEAT, pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME)
