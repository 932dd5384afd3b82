"""Stores written by released versions must open, whole. A dump here is never edited or regenerated.

Each has one session: a finished run with a call, a saved memory and a steer, then a run that awaits approval.
"""

import sqlite3
from contextlib import closing
from datetime import UTC
from pathlib import Path

import pytest

from tests.promises.compatibility.versions import RELEASES
from tests.support.clock import ManualClock
from tests.support.events import of, replay
from tests.support.promises import check_session
from turnwire import Tier, tool
from turnwire import v1 as pb


@pytest.mark.parametrize("version", [release.format for release in RELEASES])
async def test_a_released_store_opens_and_its_waiting_run_goes_on(version, serve, model, db):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript(Path(__file__).with_name(f"format-{version}.sql").read_text(encoding="utf-8"))
        [(approval,)] = connection.execute("SELECT info FROM approvals WHERE info IS NOT NULL")
    expires_at = pb.Approval.FromString(approval).expire_time.seconds
    client, paid = (await serve(clock=ManualClock(expires_at - 60))).client, []

    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def refund(cents: int) -> str:
        paid.append(cents)
        return "paid"

    [session] = [each async for each in client.list_sessions()]
    assert [hit.session_id async for hit in client.search_sessions("환불", user_key="u")] == [session.session_id]
    waiting, ended = [run async for run in client.list_runs(user_key="u")]
    assert [run async for run in client.list_runs(stop_reasons=["completed"], name=ended.name)] == [ended]
    assert [run async for run in client.list_runs(since=waiting.create_time.ToDatetime(UTC))] == [waiting]
    assert ended.create_time.ToDatetime() <= ended.end_time.ToDatetime() <= waiting.create_time.ToDatetime()
    assert [hit.tool_name async for hit in client.search_sessions("1250", user_key="u", include_calls=True)] == [
        "refund"
    ]
    calls = of(await replay(client, session.session_id), "model_call_ended")
    [spent] = (await client.get_usage("user")).rows
    assert (spent.key, spent.model_calls) == ("u", len(calls))
    assert spent.usage.input_tokens == sum(call.usage.input_tokens for call in calls) > 0
    assert [(row.key, row.usage) for row in (await client.get_usage("agent_version")).rows] == [("", spent.usage)]
    digest_check = pb.DIGEST_CHECK_UNSPECIFIED if version == 1 else pb.DIGEST_CHECK_MATCHES
    assert (await client.get_model_request(ended.run_id, 1)).digest_check == digest_check
    memory = await client.invoke("memory", {"action": "read"}, builtin_tools=["memory"], user_key="u")
    assert "likes tea" in memory.text

    model.script = ["Refunded."]
    [approval] = [each async for each in client.list_approvals()]
    async with client.host("bank", [refund]):
        await client.approve(approval.approval_id)
        result = await (await client.attach(approval.run_id)).result()
    assert (result.receipt.stop_reason, paid) == (pb.STOP_REASON_COMPLETED, [1250])
    assert "be brief" in "".join(message.text for message in model.requests[0].messages)
    await check_session(client, session.session_id, idempotent={"memory"})
    await client.rate_run(ended.run_id, -1)
    assert [run.run_id async for run in client.list_runs(rated="down")] == [ended.run_id]
