"""`deps=` reaches the tools and hooks of its own run, and of no other."""

import asyncio
from dataclasses import dataclass

import pytest

from turnwire import Client, SyncClient, Tier, ToolContext, TurnwireError, tool
from turnwire.testing import Call


@dataclass
class Customer:
    name: str


def whose(context: ToolContext[Customer]) -> str:
    return context.deps.name if context.deps else "nobody"


guarded = tool(whose, tier=Tier.ALWAYS_CONFIRM)


@pytest.fixture(autouse=True)
def _script(model):
    def script(request):
        if request.results:
            return request.results[-1]
        return Call("delegate", {"task": "Look"}) if request.last_text == "Delegate" else Call("whose")

    model.script = script


async def test_overlapping_runs_each_have_their_own(client):
    names = ["ada", "bo", "cy", None]
    all_running = asyncio.Barrier(len(names))
    hooked = {}

    @tool(name="whose")
    async def together(context: ToolContext[Customer]) -> str:
        await all_running.wait()
        return whose(context)

    def before(context):
        hooked[context.run_id] = whose(context)

    asks = [client.ask("Hi", tools=[together], before_tool=before, deps=name and Customer(name)) for name in names]
    results = await asyncio.gather(*asks)
    assert [each.text for each in results] == [hooked[each.run_id] for each in results] == ["ada", "bo", "cy", "nobody"]


async def test_a_sub_agent_has_its_parents(client):
    run = await client.run("Delegate", tools=[whose], builtin_tools=["delegate"], deps=Customer("ada"))
    assert "ada" in (await run.result()).text


async def test_deps_that_are_false_arrive_as_the_same_object(client):
    seen = []
    await client.invoke(
        "note", tools=[tool(lambda: "", name="note")], before_tool=lambda c: c.deps.append(1), deps=seen
    )
    assert seen == [1]


async def test_the_sync_client_gives_them_to_runs_and_to_a_named_toolset(serve):
    address = (await serve()).address

    def use():
        with SyncClient(address) as client, client.host("shop", [whose], deps=Customer("host")):
            runs = [client.run("Hi", tools=[whose], deps=Customer(name)) for name in ("ada", "bo")]
            return [*(run.result().text for run in runs), client.ask("Hi", toolsets=["shop"]).text]

    assert await asyncio.to_thread(use) == ["ada", "bo", "host"]


async def start_two_that_wait(address, deps):
    async with Client(address) as first:
        return [await first.ask("Hi", tools=[guarded], deps=deps) for _ in range(2)]


async def finish(client, waiting, runs):
    for each in waiting:
        await client.approve(each.pending_approvals[0].approval_id)
    return [(await run.result()).text for run in runs]


async def test_after_a_restart_each_run_goes_to_the_process_that_has_its_deps(serve):
    service = await serve()
    waiting = await start_two_that_wait(service.address, Customer("old"))
    with pytest.raises(TurnwireError, match="was started with `deps`"):
        await service.client.attach(waiting[0].run_id, tools=[guarded])
    async with Client(service.address) as other:
        ada = await service.client.attach(waiting[0].run_id, tools=[guarded], deps=Customer("ada"))
        bo = await other.attach(waiting[1].run_id, tools=[guarded], deps=Customer("bo"))
        assert await finish(other, waiting, [ada, bo]) == ["ada", "bo"]


async def test_attach_gives_deps_to_one_of_the_runs_that_share_a_toolset(serve):
    service = await serve()
    waiting = await start_two_that_wait(service.address, None)
    ada = await service.client.attach(waiting[0].run_id, tools=[guarded], deps=Customer("ada"))
    plain = await service.client.attach(waiting[1].run_id, tools=[guarded])
    assert await finish(service.client, waiting, [ada, plain]) == ["ada", "nobody"]


async def test_another_client_that_waits_takes_them_over(serve):
    service = await serve()
    waiting, _ = await start_two_that_wait(service.address, Customer("ada"))
    await service.client.approve(waiting.pending_approvals[0].approval_id)
    assert (await service.client.wait(waiting)).text == "ada"


async def test_deps_that_would_reach_nothing_are_refused(client):
    with pytest.raises(TypeError, match="gets its own in `host`"):
        await client.ask("Hi", toolsets=["shop"], deps=Customer("ada"))
