"""Hosts that join, drain and change versions while runs go on. The fleet's tests run some across replicas."""

import asyncio
import json
from collections import Counter
from functools import partial

import pytest

from tests.support.events import of, results, statuses, until
from tests.support.gating import Till
from tests.support.promises import check_session
from tests.support.stores import eventually
from turnwire import Client, Tier, ToolContext, TurnwireError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply
from turnwire_server.tools.hosts import Hosts, directory
from turnwire_server.tools.hosts.versions import takes_calls_of

IN_DOLLARS = '{"type":"object","properties":{"dollars":{"type":"integer"}}}'
IN_CENTS = '{"type":"object","properties":{"cents":{"type":"integer"}}}'


@pytest.fixture
async def replicas(serve):
    """`await replicas(extra_toml)` gives where runs start, and where each of two hosts connects."""

    async def start(extra=""):
        return [await serve(extra)] * 3

    return start


async def calling(service, model, name, arguments=None):
    model.script = lambda request: [Call(name, arguments or {}), "done"][request.step]
    return await service.client.run("go", toolsets=["bank"])


async def finished(service, run):
    await run.result()
    return await check_session(service.client, run.session_id, idempotent={"read"})


async def schema_for_new_runs(service):
    return (await service.client.list_tools(toolsets=["bank"])).tools[0].input_schema_json


def not_started(call):
    return [pb.CallResult(token=call.token, cancelled=True, not_started=True)]


@pytest.mark.slow
async def test_a_host_that_joins_and_leaves_fails_no_call(replicas, model):
    runs, staying, leaving = await replicas()
    model.script = lambda request: Call("pay", {"step": request.step}) if request.step < 3 else "done"
    paid = Counter()
    paying = asyncio.Event()
    deploying = True

    async def pay(step: int, context: ToolContext) -> str:
        paid[context.call_id] += 1
        paying.set()
        return "paid"

    async def keep_asking():
        outcomes = []
        while deploying:
            outcomes += statuses(await finished(runs, await runs.client.run("go", toolsets=["bank"])))
        return outcomes

    async with staying.client.host("bank", [pay]):
        callers = asyncio.gather(*(keep_asking() for _ in range(20)))
        for _ in range(12):
            async with Client(leaving.address) as client:
                await client.host("bank", [pay]).start()
                paying.clear()
                await paying.wait()
        deploying = False
        outcomes = Counter(status for each in await callers for status in each)
    assert outcomes == {"ok": len(paid)} and set(paid.values()) == {1}


@pytest.mark.parametrize("leaves", ["unregisters", "disconnects"])
async def test_a_call_whose_host_left_before_it_was_written_goes_to_another(
    replicas, model, raw_host, monkeypatch, leaves
):
    runs, first_at, second_at = await replicas()
    first = await raw_host(first_at)
    chosen = asyncio.Event()
    gone = asyncio.Event()
    execute = Hosts.execute

    async def execute_late(hosts, delivery):
        chosen.set()
        await gone.wait()
        return await execute(hosts, delivery)

    monkeypatch.setattr(Hosts, "execute", execute_late)
    run = await calling(runs, model, "pay")
    await chosen.wait()
    if leaves == "unregisters":
        await first.send(unregister="bank")
        await first.next("toolset_ack")
    else:
        await first.hang_up()
    gone.set()
    second = await raw_host(second_at, "second")
    await second.answer(await second.next("call"))
    events = await finished(runs, run)
    assert (statuses(events), first.calls, len(of(events, "tool_rerouted"))) == (["ok"], [], 1)


async def test_a_disowned_call_goes_on_with_one_approval_and_one_debit(replicas, model, raw_host):
    rule = '[[tool_rules]]\nmatch = "pay"\nlimit = { argument = "cents", per_day = 5 }'
    runs, *places = await replicas(rule)
    host = await raw_host(places[0], "0", tier=pb.TIER_ALWAYS_CONFIRM)
    run = await calling(runs, model, "pay", {"cents": 5})
    await run.approve((await until(run, "approval_requested")).approval_id)
    for number in range(1, 6):
        call = await host.next("call")
        await host.send(results=not_started(call), unregister="bank")
        await host.ack_of(call)
        host = await raw_host(places[number % 2], str(number), tier=pb.TIER_ALWAYS_CONFIRM)
    await host.answer(await host.next("call"))
    events = await finished(runs, run)
    assert statuses(events) == ["ok"]
    assert [each.delivery for each in of(events, "tool_dispatched") + of(events, "tool_rerouted")] == [1] * 6


@pytest.mark.parametrize(("ending", "status"), [("abort", "aborted"), ("no host", "error"), ("kill switch", "blocked")])
async def test_a_disowned_call_that_goes_no_further_did_not_run(serve, model, raw_host, ending, status):
    service = await serve("[timeouts]\nfind_host = 0.05" if ending == "no host" else "")
    host = await raw_host(service)
    run = await calling(service, model, "pay")
    await host.send(results=not_started(await host.next("call")), unregister="bank")
    await until(run, "tool_handed_back")
    if ending == "abort":
        await run.abort()
    elif ending == "kill switch":
        await service.client.set_kill_switch("pay")
        await raw_host(service, "second")
    [result] = results(await finished(service, run))
    assert result.status == pb.ToolStatus.Value(f"TOOL_STATUS_{status.upper()}")
    assert "may have" not in text_of(result.content)


async def test_only_its_own_instance_can_disown_a_call_and_any_is_acked(replicas, model, raw_host):
    runs, first_at, second_at = await replicas()
    first = await raw_host(first_at)
    run = await calling(runs, model, "pay")
    call = await first.next("call")
    second = await raw_host(second_at, "second")
    await second.send(results=not_started(call))
    await second.ack_of(call)
    await second.answer(call, "paid")
    await second.ack_of(call, times=2)
    events = await finished(runs, run)
    assert (statuses(events), of(events, "tool_handed_back"), second.calls) == (["ok"], [], [])


async def test_a_host_that_disowns_every_call_cannot_keep_one_going_for_ever(serve, model, raw_host, monkeypatch):
    monkeypatch.setattr(directory, "PASSED_OVER_SECONDS", 0)
    monkeypatch.setattr("turnwire_server.calls.recording.MAX_DISPATCHES", 3)
    service = await serve()
    host = await raw_host(service)
    run = await calling(service, model, "pay")
    for _ in range(3):
        await host.send(results=not_started(await host.next("call")))
    [result] = results(await finished(service, run))
    assert text_of(result.content).startswith("Not run: its hosts handed it back 3 times")


@pytest.mark.parametrize("fields", [{}, {"not_started": True, "deferred": {}}, {"output": {}, "not_started": True}])
async def test_a_result_that_says_nothing_or_two_things_is_refused(serve, model, raw_host, fields):
    service = await serve()
    host = await raw_host(service)
    run = await calling(service, model, "pay")
    call = await host.next("call")
    await host.send(results=[pb.CallResult(token=call.token, **fields)])
    assert (await host.next("error")).field == "results.output"
    await host.answer(call, "paid")
    assert [text_of(each.content) for each in results(await finished(service, run))] == ["paid"]


@pytest.mark.parametrize("abortable", [True, False])
async def test_a_host_that_was_away_during_an_abort_is_told_to_cancel(replicas, model, raw_host, abortable):
    runs, first_at, _ = await replicas("[timeouts]\ncancel = 0.05\nhost_reconnect = 1")
    host = await raw_host(first_at, abortable=abortable)
    run = await calling(runs, model, "pay")
    call = await host.next("call")
    await host.drop()
    await run.abort()
    assert statuses(await finished(runs, run)) == ["unknown"]
    await host.connect(held=[call.token])
    if abortable:
        assert await host.next("cancel") == call.token
    await host.answer(call)
    await host.ack_of(call)
    assert not host.unread("cancel")


async def test_a_long_idempotent_call_outlives_any_number_of_deploys(replicas, model):
    runs, *places = await replicas()
    began = asyncio.Queue()

    def version(finishes):
        @tool(idempotent=True)
        async def read(context: ToolContext) -> str:
            began.put_nowait(context.call_id)
            return "read" if finishes else await asyncio.Future()

        return [read]

    client = Client(places[0].address)
    await client.host("bank", version(finishes=False)).start()
    run = await calling(runs, model, "read")
    call_ids = set()
    for deploy in range(1, 6):
        call_ids.add(await began.get())
        successor = Client(places[deploy % 2].address)
        await successor.host("bank", version(finishes=deploy == 5)).start()
        await client.close(grace=0)
        client = successor
    async with client:
        assert (statuses(await finished(runs, run)), len(call_ids)) == (["ok"], 1)


async def test_a_payment_that_outlasts_the_grace_is_unknown_and_not_sent_again(serve, model, raw_host):
    service = await serve()
    began = asyncio.Event()

    async def pay():
        began.set()
        await asyncio.Future()

    client = Client(service.address)
    await client.host("bank", [pay]).start()
    run = await calling(service, model, "pay")
    await began.wait()
    await raw_host(service)
    await client.close(grace=0)
    assert statuses(await finished(service, run)) == ["unknown"]


async def test_a_draining_host_finishes_what_it_has_and_takes_no_more(serve, model, raw_host):
    service = await serve()
    began = asyncio.Event()
    may_finish = asyncio.Event()

    async def pay():
        began.set()
        await may_finish.wait()

    async with Client(service.address) as client, client.host("bank", [pay]) as hosted:
        first = await calling(service, model, "pay")
        await began.wait()
        assert not await hosted.drain(timeout=0.05)
        second = await calling(service, model, "pay")
        await until(second, "tool_started")
        may_finish.set()
        assert await hosted.drain()
        await client.close(grace=0)
    successor = await raw_host(service, input_schema_json=tool(pay).definition.input_schema_json)
    await successor.answer(await successor.next("call"))
    assert [statuses(await finished(service, run)) for run in (first, second)] == [["ok"], ["ok"]]


async def test_each_call_goes_to_a_host_of_its_schema_and_a_reconnect_is_no_rollback(replicas, model, raw_host):
    runs, old_at, new_at = await replicas()
    old = await raw_host(old_at, "old", input_schema_json=IN_DOLLARS)
    gate = Gate()
    model.script = [Reply(calls=[Call("pay", {"dollars": 1})], hold=gate)]
    old_run = await runs.client.run("go", toolsets=["bank"])
    await gate.reached()
    new = await raw_host(new_at, "new", input_schema_json=IN_CENTS)
    await old.connect()
    new_runs = [await calling(runs, model, "pay", {"cents": 100}) for _ in range(4)]
    calls = [await new.next("call") for _ in new_runs]
    for call in calls:
        await new.answer(call)
    gate.open()
    await old.answer(await old.next("call"))
    for run in (old_run, *new_runs):
        assert statuses(await finished(runs, run)) == ["ok"]
    assert [json.loads(call.arguments_json) for call in old.calls] == [{"dollars": 1}]

    await new.hang_up()
    assert await schema_for_new_runs(runs) == IN_DOLLARS, "no host serves the newer version"
    await new.connect()
    assert await schema_for_new_runs(runs) == IN_CENTS
    await raw_host(old_at, "rolled back", input_schema_json=IN_DOLLARS)
    assert await schema_for_new_runs(runs) == IN_DOLLARS


async def test_the_order_of_deploys_outlives_the_server(serve, raw_host):
    service = await serve()
    old = await raw_host(service, "old", input_schema_json=IN_DOLLARS)
    new = await raw_host(service, "new", input_schema_json=IN_CENTS)
    await service.restart()
    await new.connect()
    await old.connect()
    assert await schema_for_new_runs(service) == IN_CENTS


async def test_a_condition_is_asked_of_a_host_that_has_it(replicas, model):
    runs, old_at, new_at = await replicas()
    old = tool(lambda cents: "paid", name="pay", needs_approval=lambda cents: False)
    gate = Gate()
    model.script = [Reply(calls=[Call("pay", {"cents": 1})], hold=gate), "done"]
    async with Client(old_at.address) as first, Client(new_at.address) as second, first.host("bank", [old]):
        run = await runs.client.run("go", toolsets=["bank"])
        await gate.reached()
        async with second.host("bank", [tool(lambda dollars: "paid", name="pay", needs_approval=True)]):
            gate.open()
            assert statuses(await finished(runs, run)) == ["ok"]


@pytest.mark.parametrize(("planned", "status"), [(pb.TIER_UNSPECIFIED, "error"), (pb.TIER_CONFIRM_ONCE, "ok")])
async def test_a_host_with_a_higher_tier_takes_only_the_approved_calls_of_older_runs(
    replicas, model, raw_host, planned, status
):
    runs, old_at, new_at = await replicas("[timeouts]\nfind_host = 1")
    old, gate, till = await raw_host(old_at, tier=planned), Gate(), Till(tier=Tier.ALWAYS_CONFIRM)
    old.toolset.tools[0].input_schema_json = till.tool.definition.input_schema_json
    await old.connect()
    model.script = [Reply(calls=[Call("pay")], hold=gate), "done"]
    run = await runs.client.run("go", toolsets=["bank"])
    await gate.reached()
    await old.hang_up()
    await new_at.client.host("bank", [till.tool]).start()
    gate.open()
    if planned:
        await run.approve((await until(run, "approval_requested")).approval_id)
    assert (statuses(await finished(runs, run)), len(till.paid)) == ([status], status == "ok")


@pytest.mark.parametrize(("got_it", "status"), [(False, "blocked"), (True, "ok")])
async def test_the_kill_switch_stops_a_call_that_a_returning_host_never_got(replicas, model, raw_host, got_it, status):
    runs, place, _ = await replicas("[timeouts]\nhost_reconnect = 3")
    host = await raw_host(place)
    run = await calling(runs, model, "pay")
    call = await host.next("call")
    await host.hang_up()
    await runs.client.set_kill_switch("Pay")
    await host.connect(held=[call.token] * got_it)
    if got_it:
        await host.answer(call)
    elif runs is not place:
        status = "unknown"  # One stream has said that it sent the call, so a replica takes no other's word against it.
    assert statuses(await finished(runs, run)) == [status]
    await host.hang_up()
    assert host.calls == [call]


async def test_a_draining_host_is_asked_the_after_hook_of_its_last_call(replicas, model):
    runs, place, _ = await replicas("[timeouts]\nhook = 2")
    began, may_finish = asyncio.Event(), asyncio.Event()

    async def pay():
        began.set()
        await may_finish.wait()
        return "receipt 7"

    def shout(_, output):
        return text_of(output.content).upper()

    async with Client(place.address) as client, client.host("bank", [pay], after_tool=shout) as hosted:
        run = await calling(runs, model, "pay")
        await began.wait()
        draining = asyncio.create_task(hosted.drain())
        await eventually(partial(serves_nothing, place))
        may_finish.set()
        assert await draining
    assert [text_of(each.content) for each in results(await finished(runs, run))] == ["RECEIPT 7"]


async def test_a_registration_does_not_wait_behind_a_draining_toolset(serve, model, raw_host):
    service = await serve("[timeouts]\ndrain = 0.1")
    host = await raw_host(service, after_hook=True)
    await calling(service, model, "pay")
    await host.next("call")
    await host.send(unregister="bank")
    await host.send(register=pb.Toolset(name="shop"))
    assert [(await host.next("toolset_ack")).name for _ in range(2)] == ["bank", "shop"]


async def serves_nothing(service):
    return not any(host.toolsets for host in (await service.client.get_health()).hosts)


async def test_a_run_with_private_tools_goes_on_when_they_are_reworded(serve, model):
    def version(wording, tier=Tier.ALWAYS_CONFIRM):
        def pay(cents: int) -> str:
            return wording

        pay.__doc__ = f"{wording}\n\nArgs:\n    cents: {wording}"
        return [tool(pay, tier=tier)]

    service = await serve()
    model.script = [Call("pay", {"cents": 5}), "done"]
    async with Client(service.address) as first:
        waiting = await first.ask("go", tools=version("Pay."))
    with pytest.raises(TurnwireError, match="tiers"):
        await service.client.attach(waiting.run_id, tools=version("Pay.", Tier.READ_ONLY))
    run = await service.client.attach(waiting.run_id, tools=version("Send money."))
    await run.approve(waiting.pending_approvals[0].approval_id)
    assert [text_of(each.content) for each in results(await finished(service, run))] == ["Send money."]


def schema(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


NUMBER = {"type": "integer"}


@pytest.mark.parametrize(
    ("new", "old", "takes", "takes_approved"),
    [
        (schema(a=NUMBER | {"description": "How many."}), schema(a=NUMBER), True, True),
        (schema(a=NUMBER, b=NUMBER), schema(a=NUMBER), True, False),
        (schema(a=NUMBER), schema("a", a=NUMBER), True, False),
        (schema(a={"enum": [1, 2]}), schema(a={"enum": [1]}), True, False),
        (schema(a={"maximum": 9}), schema(a={"maximum": 5}), True, False),
        (schema(a={"default": {"title": "x"}}), schema(a={"default": {"title": "y"}}), True, False),
        (schema("b", a=NUMBER, b=NUMBER), schema(a=NUMBER), False, False),
        (schema(b=NUMBER), schema(a=NUMBER), False, False),
        (schema(a={"type": "string"}), schema(a=NUMBER), False, False),
        (schema(a={"enum": [1]}), schema(a={"enum": [1, 2]}), False, False),
        (schema(a={"maximum": 5}), schema(a={}), False, False),
        (schema(), schema(description=NUMBER), False, False),
    ],
)
def test_which_versions_take_each_others_calls(new, old, takes, takes_approved):
    offered, planned = (pb.ToolDefinition(input_schema_json=json.dumps(each)) for each in (new, old))
    assert [takes_calls_of(offered, planned, pinned) for pinned in (False, True)] == [takes, takes_approved]
