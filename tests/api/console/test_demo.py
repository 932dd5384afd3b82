"""`turnwire demo --console`: it has something of everything, and goes on working."""

import json

import pytest

from turnwire import v1 as pb
from turnwire_server.cli import demo_console, demo_shop


@pytest.mark.slow
async def test_the_demo_has_something_of_everything_and_neither_repeats_an_edit_nor_grows(monkeypatch):
    monkeypatch.setattr(demo_console, "DAYS", 2)
    monkeypatch.setattr(demo_shop, "SECONDS_PER_CHUNK", 0)
    monkeypatch.setattr(demo_console, "PASSERS_BY_KEPT", 1)
    async with demo_console.demo_server("127.0.0.1:0") as (_, customers):
        client = customers._client
        approvals = [each async for each in client.list_approvals()]
        runs = [each async for each in client.list_runs()]
        assert any(each.earlier_effects for each in approvals)
        assert any(each.broken_rules and each.origins for each in approvals)
        assert any(run.state == pb.RUN_STATE_SCHEDULED for run in runs)
        assert any(run.hand_offs for run in runs)
        assert {run.agent_version for run in runs if run.HasField("rating")} == {1, 2}
        assert not (await client.get_usage()).daily_quota_usd

        asked = await client.ask("Refund order 12", agent="support", return_on_wait=True)
        [approval] = asked.pending_approvals
        await client.approve(approval.approval_id, arguments=json.loads(approval.arguments_json) | {"cents": 100})
        assert (await client.wait(asked)).text.startswith("Refunded 100 cents on order 12.")

        for _ in range(3):
            await customers.pass_by()
        assert len([each async for each in client.list_runs(name="tracking")]) == 1
        assert not customers._model.requests
