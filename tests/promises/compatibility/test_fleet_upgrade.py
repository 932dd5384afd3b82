"""A fleet of a released version is upgraded as docs/upgrading.md says, and every run completes."""

import asyncio
from contextlib import ExitStack

import pytest

from tests.promises.compatibility.test_stores import healthy
from tests.support.events import of, statuses, until
from tests.support.gating import Till
from tests.support.promises import check_session
from tests.support.servers import write_config
from turnwire import Client, Tier, ToolContext, tool
from turnwire import v1 as pb
from turnwire.testing import Failure, Gate, Reply

pytestmark = [pytest.mark.fleet, pytest.mark.timeout(300)]
EACH = 3


@pytest.mark.usefixtures("no_shared_stream")
async def test_drain_them_all_and_then_start_the_new_ones(released, today, postgres_url, on_temporal, model, tmp_path):
    config = write_config(tmp_path, model, f"[timeouts]\ndrain = 0.5\nhost_reconnect = 120\n{on_temporal}")
    refunds, wired, wire_may_end = Till("refund", tier=Tier.ALWAYS_CONFIRM), [], asyncio.Event()
    troubles = {"think": Reply("Half", hold=Gate()), "retry": Failure(503, retry_after=900)}
    model.script = lambda request: troubles.get(request.last_text) or healthy(request)

    @tool
    async def wire(context: ToolContext) -> str:
        wired.append(context.call_id)
        await wire_may_end.wait()
        return "wired"

    async def start_fleet(version, addresses):
        """Each replica has a stack of its own, so that all can start together, and drain together."""
        stacks = [fleets.enter_context(ExitStack()) for _ in addresses]
        starts = zip(stacks, (version.serve(config, postgres_url, each) for each in addresses), strict=True)
        return stacks, await asyncio.gather(*(asyncio.to_thread(stack.enter_context, each) for stack, each in starts))

    async def start_runs(prompt, kind, **options):
        runs = [await client.run(prompt, toolsets=["bank"], **options) for _ in range(EACH)]
        for run in runs:
            await until(run, kind)
        return runs

    with ExitStack() as fleets:
        old, addresses = await start_fleet(released, ["127.0.0.1:0"] * 2)
        async with (
            Client(addresses[0], reconnect_timeout=120) as client,
            Client(addresses[1], reconnect_timeout=120) as host,
            host.host("bank", [refunds.tool, wire]),
        ):
            runs = await start_runs("call wire {}", "tool_dispatched")
            runs += await start_runs("think", "text_delta")
            runs += await start_runs('call refund {"cents": 1}', "run_suspended")
            delegation = 'call delegate {"task": "call refund {\\"cents\\": 2}"}'
            runs += await start_runs(delegation, "run_suspended", builtin_tools=["delegate"])
            runs.append(await client.run("Next", session_id=runs[-1].session_id, on_busy="queue"))
            runs.append(retrying := await client.run("retry"))
            await until(retrying, "retry_scheduled")

            await asyncio.gather(*(asyncio.to_thread(replica.close) for replica in old))
            troubles.clear()
            wire_may_end.set()
            await start_fleet(today, addresses)

            async for approval in client.list_approvals():
                await client.approve(approval.approval_id)
            if (await client.get_run(retrying.run_id)).state == pb.RUN_STATE_AWAITING_RETRY:
                await client.retry_run(retrying.run_id)
            results = await asyncio.gather(*(run.result() for run in runs))
            assert {result.receipt.stop_reason for result in results} == {pb.STOP_REASON_COMPLETED}
            for run in runs:
                events = await check_session(client, run.session_id)
                assert set(statuses(events)) <= {"ok"} and of(events, "run_ended")[-1].text == "Done."
    assert (len(set(wired)), len(wired), sorted(refunds.paid)) == (EACH, EACH, [1] * EACH + [2] * EACH)
