"""Session keys, asides and activity, where their SQL or their scheduling differs in a fleet."""

import pytest

from tests.commands import test_keys_and_rewinds as keys
from tests.commands.test_asides import exchange, waiting_refund
from tests.store.activity import test_stream as stream
from tests.webhooks import test_webhooks as webhooks

pytestmark = pytest.mark.fleet

test_a_key_names_one_session = keys.test_a_key_names_one_session_within_its_tenant_and_user_key
test_first_uses_that_race = keys.test_first_uses_that_race_share_one_session
test_takeovers_that_race = keys.test_taking_the_key_leaves_one_approval_for_one_payment
test_an_expired_cursor = stream.test_an_expired_cursor_is_refused_and_a_deleted_session_leaves_nothing
test_a_webhook_that_fails = webhooks.test_a_deleted_sessions_activity_is_not_sent_again


async def test_an_aside_on_another_replica_with_temporal(serve, model, on_temporal):
    here, there = await serve(on_temporal), await serve(on_temporal)
    waiting, till, aside = await waiting_refund(here.client, model)
    model.script = ["Not yet.", "Refunded."]
    assert (await there.client.ask("any news?", **aside)).text == "Not yet."
    assert [text for _, text in await exchange(here.client, waiting.session_id)] == ["any news?", "Not yet."]
    await there.client.approve(waiting.pending_approvals[0].approval_id)
    assert ((await here.client.wait(waiting)).text, till.paid) == ("Refunded.", [5])
