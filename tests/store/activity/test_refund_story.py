"""A refund that waits for a manager, from end to end, against a server process that is killed while it waits."""

import json

import pytest

from tests.support.gating import Till, principal
from tests.support.receiver import Receiver
from turnwire import Client, Tier, text_of
from turnwire.testing import Call

PRINCIPALS = principal("chat", scopes=["run", "host"]) + principal("desk", scopes=["read", "approve", "edit"])


@pytest.mark.slow
async def test_the_customer_is_answered_twice_and_the_manager_lowers_the_amount(spawn, model):
    till = Till("refund", tier=Tier.ALWAYS_CONFIRM)
    model.script = [Call("refund", {"cents": 9000}), "It is with a manager.", "Still waiting.", "We refunded $40."]
    chat = {"session_key": "ticket/31", "user_key": "u1", "tools": [till.tool], "on_busy": "aside"}
    async with Receiver(503) as inbox:
        server = await spawn("[timeouts]\nlease = 0.5\n" + PRINCIPALS + inbox.config(events=["approval_requested"]))
        async with Client(server.address, token="chat") as customer, Client(server.address, token="desk") as manager:
            waiting = await customer.ask("Refund me $90.", **chat)
            assert (await customer.ask("Any news?", **chat)).text == "It is with a manager."
            await inbox.next()
            refused = await inbox.next()  # Its first retry.
            await server.kill()
            inbox.status = 204
            inbox.forget_unread()
            await server.start()
            assert (await customer.ask("And now?", **chat)).text == "Still waiting."

            asked = await inbox.next()
            assert asked == refused
            assert (asked["session_key"], asked["run_id"], till.paid) == ("ticket/31", waiting.run_id, [])
            assert json.loads(asked["data"]["arguments_json"]) == {"cents": 9000}
            said = [text_of(each.content) async for each in manager.list_messages(asked["session_id"])]
            assert said[-4:] == ["Any news?", "It is with a manager.", "And now?", "Still waiting."]
            approval_id = asked["data"]["approval_id"]
            await manager.approve(approval_id, "Half was used.", arguments={"cents": 4000}, approver="desk-4")

            assert ((await customer.wait(waiting)).text, till.paid) == ("We refunded $40.", [4000])
            [decided] = [item async for item in manager.activity(types=["approval_decided"], stop_at_end=True)]
            assert decided.event.approval_decided.approver == "desk-4"

            # "Regenerate" must know what was paid, and not only what the model asked for.
            fork = await customer.fork_session(waiting.session_id, before_sequence=waiting.messages[0].sequence)
            [note] = [text_of(each.content) async for each in manager.list_messages(fork.session_id)]
            assert "4000" in note and "9000" not in note
    assert "webhook to 127.0.0.1:" in server.log.read_text()
    assert all(part in str(model.requests[-1].messages) for part in ("4000", "Any news?", "Still waiting."))
