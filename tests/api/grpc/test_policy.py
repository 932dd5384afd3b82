import asyncio
from collections import Counter

from tests.support.clock import ManualClock
from tests.support.events import until
from tests.support.gating import Till, outcome, principal, refused
from turnwire import Client, Tier
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, Usage

CLERK = """
[agents.clerk]
instructions = "Be brief."
builtin_tools = ["calculator", "todo"]
allowed_tools = ["calc*"]
risk_ceiling = "confirm_once"
max_steps = 5
budget = { max_tokens = 1000, max_seconds = 60 }
[agents.closed]
caller_tools = false
"""
PRICED = '[models."scripted:m"]\ninput_price = 1\noutput_price = 1\n'


async def names(client, **options):
    return [each.name for each in (await client.list_tools(**options)).tools]


async def test_an_override_can_only_narrow_a_named_agent(serve, model):
    client = (await serve(CLERK)).client
    for field, wider in (
        ("builtin_tools", {"builtin_tools": ["memory"]}),
        ("mcp_servers", {"mcp_servers": ["files"]}),
        ("risk_ceiling", {"risk_ceiling": Tier.ALWAYS_CONFIRM}),
        ("max_steps", {"max_steps": 6}),
        ("budget.max_tokens", {"max_tokens": 1001}),
        ("budget.max_seconds", {"max_seconds": 61}),
    ):
        with refused("PERMISSION_DENIED", "only narrow", f"agent.{field}"):
            await client.ask("go", agent="clerk", **wider)
    with refused("PERMISSION_DENIED", "takes no tools"):
        await client.ask("go", agent="closed", tools=[Till().tool])
    assert await names(client, agent="clerk", allowed_tools=["*"]) == ["calculator"]
    assert await names(client, agent="clerk", builtin_tools=["todo"]) == []

    model.script = [Reply(calls=[Call("pay")], usage=Usage(1001, 1))]
    tools = [Till().tool, Till("risky", tier=Tier.ALWAYS_CONFIRM).tool]
    result = await client.ask("go", agent="clerk", instructions="Be kind.", max_seconds=50, tools=tools)
    assert result.receipt.stop_reason == pb.STOP_REASON_BUDGET_EXCEEDED
    assert (model.requests[0].tools, "Be brief.\n\nBe kind." in model.requests[0].system) == (
        ["calculator", "pay"],
        True,
    )


async def test_a_caller_adds_to_a_named_agent_only_the_toolsets_that_it_hosts(serve):
    config = CLERK + '[agents.cashier]\ntoolsets = ["bank"]\n' + principal("ann") + principal("bank")
    service = await serve(config, token="ann")
    ann = service.client
    async with Client(service.address, token="bank") as bank, bank.host("bank", [Till().tool]):
        with refused("PERMISSION_DENIED", "that you host", "agent.toolsets"):
            await ann.invoke("pay", agent="clerk", toolsets=["bank"])
        assert outcome(await ann.invoke("pay", agent="cashier")) == "ok"
        assert outcome(await bank.invoke("pay", agent="clerk", toolsets=["bank"])) == "ok"


async def test_every_agent_is_held_to_its_tenants_policy(serve, model, tmp_path):
    config = f"""{CLERK}
        [agents.reader]
        workspace = "public/../private"
        [mcp_servers.files]
        command = "never-started"
        [tenants.default]
        agents = ["clerk", "reader"]
        models = ["scripted:m"]
        mcp_servers = []
        workspaces = ["public"]
        risk_ceiling = "undeclared"
        budget = {{ max_tokens = 10 }}
        [tenants.strict]
        inline_agents = false
        {principal("ann")}{principal("bob", "strict")}"""
    service = await serve(config, token="ann")
    ann = service.client
    for options in (
        {"model": "scripted:big"},
        {"fallback_models": ["scripted:big"]},
        {"auxiliary_model": "scripted:big"},
    ):
        with refused("PERMISSION_DENIED", "model 'scripted:big'"):
            await ann.ask("go", **options)
    with refused("PERMISSION_DENIED", "MCP server 'files'"):
        await ann.ask("go", mcp_servers=["files"])
    with refused("PERMISSION_DENIED", "workspace"):
        await ann.ask("go", agent="reader")
    with refused("NOT_FOUND", "the agents are: clerk, reader"):
        await ann.ask("go", agent="closed")
    once = Till(tier=Tier.CONFIRM_ONCE).tool
    assert outcome(await ann.invoke("pay", tools=[once], risk_ceiling=Tier.MANUAL_ONLY)) == "ceiling"
    model.script = [Reply(calls=[Call("pay")], usage=Usage(11, 1))]
    result = await ann.ask("go", tools=[Till().tool], max_tokens=10**6)
    assert result.receipt.stop_reason == pb.STOP_REASON_BUDGET_EXCEEDED
    with refused("PERMISSION_DENIED", "model 'scripted:big'"):
        await ann.compact_session(result.session_id, model="scripted:big")
    async with Client(service.address, token="bob") as bob:
        with refused("PERMISSION_DENIED", "only the agents in"):
            await bob.invoke("todo", builtin_tools=["todo"])
        assert outcome(await bob.invoke("pay", agent="clerk", tools=[once])) == "asks"


async def test_the_quota_of_runs_is_exact_under_a_burst(serve):
    client, till = (await serve("[tenants.default]\nmax_concurrent_runs = 3")).client, Till(tier=Tier.ALWAYS_CONFIRM)
    answers = await asyncio.gather(
        *(client.invoke("pay", tools=[till.tool]) for _ in range(10)), return_exceptions=True
    )
    assert Counter("quota of 3 runs" in str(each) for each in answers) == {False: 3, True: 7}
    assert len([each async for each in client.list_sessions()]) == 3
    waiting = next(each for each in answers if not isinstance(each, Exception))
    await client.send(pb.Command(run_id=waiting.run_id, abort=pb.Stop()))
    assert outcome(await client.wait(waiting)) == "aborted"
    assert outcome(await client.invoke("pay", tools=[till.tool])) == "asks"


async def test_the_daily_quota_of_spending(serve, model):
    clock = ManualClock()
    client = (await serve(PRICED + "[tenants.default]\nmax_daily_usd = 1", clock=clock)).client
    costly = Usage(0, 600_000)
    model.script = [Failure(400), Reply("one", usage=costly), Reply(calls=[Call("pay")], usage=costly), "next day"]
    with refused("INVALID_ARGUMENT", "needs a price"):
        await client.ask("go", model="scripted:unpriced")
    dead = await client.ask("go")
    assert (await client.ask("go")).text == "one"
    assert (await client.ask("go", tools=[Till().tool])).receipt.stop_reason == pb.STOP_REASON_BUDGET_EXCEEDED
    for starting in (client.ask("go"), client.retry_run(dead.run_id), client.compact_session(dead.session_id)):
        with refused("RESOURCE_EXHAUSTED", "daily quota of 1 USD"):
            await starting
    clock.advance(24 * 3600)
    assert (await (await client.attach((await client.retry_run(dead.run_id)).run_id)).result()).text == "next day"


async def test_an_operator_can_end_a_sub_agents_wait_for_a_retry(serve, model):
    client = (await serve(clock=ManualClock())).client
    model.script = [Call("delegate", {"task": "work"}), Failure(500), "worked", "done"]
    run = await client.run("go", builtin_tools=["delegate"])
    await until(run, "tool_dispatched")
    while not (waiting := [each async for each in client.list_runs(state="awaiting_retry")]):
        await asyncio.sleep(0.01)
    await client.retry_run(waiting[0].run_id)
    assert (await run.result()).text == "done"


async def test_the_servers_limits_on_runs_and_queued_input(serve, model):
    client, gate = (
        (await serve("[limits]\nmax_running_runs = 2\nmax_queued_inputs = 1\nmax_queued_runs = 1")).client,
        Gate(),
    )
    model.script = lambda request: Reply("ok", hold=gate)
    first = await client.run("go")
    await first.follow_up("more")
    with refused("RESOURCE_EXHAUSTED", "up to 1 inputs"):
        await first.steer("and more")
    queued = await client.run("next", session_id=first.session_id, on_busy="queue")
    with refused("RESOURCE_EXHAUSTED", "up to 1 runs"):
        await client.run("next", session_id=first.session_id, on_busy="queue")
    second = await client.run("go")
    gate.open()
    assert [(await each.result()).text for each in (first, queued, second)] == ["ok"] * 3


async def register(client, name, *tools, private=False):
    """The ack's refusal, as its reason."""
    toolset = pb.Toolset(name=name, private=private, tools=[pb.ToolDefinition(name=each) for each in tools])
    stream = client.stubs.tool.Host(
        [pb.HostRequest(hello=pb.Hello(instance_id="one")), pb.HostRequest(register=toolset)]
    )
    [frame] = [each async for each in stream]
    return frame.toolset_ack.error.reason


async def test_a_toolsets_name_is_its_owners(serve):
    owners = '[tenants.default.toolset_owners]\nbank = ["bob", "eve"]\n'
    service = await serve(owners + principal("ann") + principal("bob") + principal("eve"), token="ann")
    ann = service.client
    assert [await register(ann, "shop", "a"), await register(ann, "own", "a", private=True)] == ["", ""]
    await service.restart()
    async with Client(service.address, token="bob") as bob, Client(service.address, token="eve") as eve:
        assert [await register(bob, "shop", "a"), await register(bob, "own", "a", private=True)] == ["FORBIDDEN"] * 2
        assert (await names(bob, toolsets=["shop"]), await names(ann, toolsets=["own"])) == (["a"], ["a"])
        with refused("NOT_FOUND", "no toolset 'own'"):
            await names(bob, toolsets=["own"])
        assert [await register(each, "bank", "a") for each in (ann, bob, eve)] == ["FORBIDDEN", "", ""]
    assert [await register(ann, "own", "b", private=True), await register(ann, "own", "a")] == ["TOOLSET_DIFFERS"] * 2
    assert [await register(ann, "own", "a", private=True), await register(ann, "shop", "todo")] == ["", ""]
    with refused("INVALID_ARGUMENT", "cannot shadow"):
        await names(ann, toolsets=["shop"], builtin_tools=["todo"])
