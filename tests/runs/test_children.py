"""What each kind of child run takes of the server."""

import asyncio
import cProfile
import pstats

import pytest

from tests.support.gating import Till
from turnwire import Tier
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply

ONE_SLOT = "[limits]\nmax_running_runs = 1\n"


async def states(client, **filters):
    return sorted([run.state async for run in client.list_runs(**filters)])


async def test_asides_take_turns_at_the_servers_slots(serve, model):
    client, till, gate = (await serve(ONE_SLOT)).client, Till(tier=Tier.ALWAYS_CONFIRM), Gate()
    model.script = [Call("pay")]
    waiting = await client.ask("refund me", tools=[till.tool])
    model.script = lambda request: Reply("Not yet.", hold=gate)
    asides = [await client.run("any news?", session_id=waiting.session_id, on_busy="aside") for _ in range(30)]
    await gate.reached()
    assert await states(client) == [pb.RUN_STATE_READY] * 29 + [pb.RUN_STATE_RUNNING, pb.RUN_STATE_AWAITING_APPROVAL]
    gate.open()
    assert {(await each.result()).text for each in asides} == {"Not yet."}


async def test_a_memory_review_takes_a_slot(serve, model):
    client, gate = (await serve(f"{ONE_SLOT}[agents.keeper]\nreview_memory = true\n")).client, Gate()
    model.script = ["Noted.", Reply("[]", hold=gate), "Next."]
    await client.ask("I like tea.", agent="keeper", user_key="ann")
    await gate.reached()
    run = await client.run("hello")
    for _ in range(20):
        assert (await client.get_run(run.run_id)).state == pb.RUN_STATE_READY
    gate.open()
    assert (await run.result()).text == "Next."


def delegating(count):
    def script(request):
        if "delegate" in request.tools and not request.step:
            return Reply(calls=[Call("delegate", {"task": str(number)}) for number in range(count)])
        return "Done."

    return script


async def test_sub_agents_use_their_parents_slot(serve, model):
    client, model.script = (await serve(ONE_SLOT)).client, delegating(4)
    async with asyncio.timeout(60):
        assert (await client.ask("go", builtin_tools=["delegate"])).receipt.tools.ok == 4


@pytest.mark.slow
async def test_the_work_of_a_step_grows_in_line_with_its_sub_agents(client, model):
    async def function_calls(count):
        model.script = delegating(count)
        with cProfile.Profile() as profile:
            assert (await client.ask("go", builtin_tools=["delegate"])).receipt.tools.ok == count
        return pstats.Stats(profile).total_calls

    await function_calls(3)
    assert await function_calls(250) < 12 * await function_calls(25)
