"""One host that serves many tenants. The fleet's tests run these with the host on another replica."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from tests.support.events import of, replay, results, statuses, until, user_sequences
from tests.support.faults import QUICK_STOP, RawHost
from tests.support.gating import Till, outcome, principal, refused
from tests.support.servers import write_config
from tests.support.web import JWT, signed
from turnwire import Client, Deferred, OutcomeUnknown, Tier, ToolContext, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.config import load_config
from turnwire_server.util.errors import ConfigError

TENANTS = principal("ann", "shop-a") + principal("bob", "shop-b") + principal("eve", "other")
TELLER = '[agents.teller]\ntoolsets = ["bank"]\n'


def sharer(name="ops", tenant="platform", serves=("shop-*",)):
    return principal(name, tenant) + f"serves_tenants = {json.dumps(list(serves))}\n"


@pytest.fixture
def replica_count():
    return 1


class Platform:
    """Runs start on the first replica, and hosts connect to the last."""

    def __init__(self, replicas, cleanup, configure):
        self.replicas, self._cleanup, self._configure = replicas, cleanup, configure

    def client(self, token, at=0):
        client = Client(self.replicas[at].address, token=token)
        self._cleanup.push_async_callback(client.close, grace=0)
        return client

    async def host(self, token, tools, **hooks):
        client = self.client(token, at=-1)
        await client.host("bank", tools, **hooks).start()
        return client

    async def raw_host(self, token, held=()):
        host = RawHost(self.replicas[-1].address, token=token)
        self._cleanup.push_async_callback(host.drop)
        return await host.connect(held)

    def reload(self, extra):
        self._configure(extra)
        for service in self.replicas:
            service.server.reload(lambda service=service: load_config(service.config))


@pytest.fixture
async def platform(serve, replica_count, tmp_path, model):
    model.script = lambda request: "done" if request.step else Call("pay", {})
    async with AsyncExitStack() as cleanup:

        async def start(extra="", ops=None):
            config = extra + TENANTS + TELLER + (sharer() if ops is None else ops)
            replicas = [await serve(config) for _ in range(replica_count)]
            return Platform(
                replicas, cleanup, lambda new: write_config(tmp_path, model, extra + TENANTS + TELLER + new)
            )

        yield start


async def ended(client, run):
    await run.result()
    return await replay(client, run.session_id)


async def pays(client, cents=0):
    return outcome(await client.invoke("pay", {"cents": cents}, toolsets=["bank"]))


async def test_calls_hooks_previews_reconciles_and_progress_each_have_their_tenant(platform):
    shops, seen, watched = await platform(), [], asyncio.Event()

    def note(what, context):
        seen.append((what, context.tenant, context.agent, context.allowed_tools))

    async def preview(context: ToolContext):
        note("preview", context)
        return context.tenant

    async def reconcile(context):
        note("reconcile", context)
        return f"paid for {context.tenant}"

    @tool(tier=Tier.ALWAYS_CONFIRM, preview=preview, reconcile=reconcile)
    async def pay(context: ToolContext) -> str:
        note("call", context)
        context.progress(context.tenant)
        await watched.wait()
        raise OutcomeUnknown("the line broke")

    await shops.host(
        "ops", [pay], before_tool=lambda call: note("before", call), after_tool=lambda call, _: note("after", call)
    )
    for token, tenant in (("ann", "shop-a"), ("bob", "shop-b")):
        seen.clear(), watched.clear()
        run = await (client := shops.client(token)).run("go", agent="teller")
        approval = await until(run, "approval_requested")
        await run.approve(approval.approval_id)
        while (await until(run, "tool_progress")).text != tenant:
            pass
        watched.set()
        await run.result()
        steps = ["before", "preview", "preview", "call", "after", "reconcile", "after"]
        assert (approval.preview, seen) == (tenant, [(step, tenant, "teller", ["pay"]) for step in steps])
        assert [effect.result_text async for effect in client.list_effects()] == [f"paid for {tenant}"]


async def test_a_new_tenant_is_served_with_its_own_ledger_and_switches_and_no_other_is(platform):
    shops, till = await platform(JWT + "allow_services = true\n"), Till(once_per=["cents"])
    ops = await shops.host("ops", [till.tool])
    ann, eve = shops.client("ann"), shops.client("eve")
    new = shops.client(signed("backend", "run read", user_key=None, tenant="shop-new"))
    assert [await pays(each, 5) for each in (ann, new, ops)] == ["ok"] * 3
    assert await pays(new, 5) != "ok" and till.paid == [5] * 3
    with refused("NOT_FOUND", "no toolset 'bank'"):
        await pays(eve)

    await ops.close(grace=0)
    assert [each.name for each in (await new.list_tools(toolsets=["bank"])).tools] == ["pay"]
    assert list((await ann.set_kill_switch("pay")).tool_names) == ["pay"]
    assert not (await eve.set_kill_switch("pay")).tool_names
    await shops.host("ops", [till.tool])
    assert [await pays(each, 6) for each in (ann, new)] == ["kill_switch", "ok"]


async def test_a_fork_does_not_pay_again_and_erasing_one_tenants_user_leaves_the_others(platform):
    shops, till = await platform(), Till()
    await shops.host("ops", [till.tool])
    ann, bob = shops.client("ann"), shops.client("bob")
    anns, bobs = [await each.ask("Pay.", agent="teller", user_key="lee") for each in (ann, bob)]
    await ann.erase_user("lee")
    with refused("NOT_FOUND"):
        await ann.get_session(anns.session_id)
    [asked] = await user_sequences(bob, bobs.session_id)
    fork = await bob.fork_session(bobs.session_id, before_sequence=asked)
    await bob.ask("Pay.", agent="teller", session_id=fork.session_id)
    assert (statuses(await replay(bob, fork.session_id)), till.paid) == (["skipped"], [0, 0])


async def test_a_stored_agent_names_it_while_the_host_is_away_and_calls_say_who_has_the_run(platform, model):
    shops, seen = await platform(), []

    async def pay(context: ToolContext) -> None:
        seen.append((context.tenant, context.agent, context.agent_version, context.allowed_tools))

    await (await shops.host("ops", [pay])).close(grace=0)
    ann = shops.client("ann")
    for instructions in ("Pay.", "Pay at once."):
        await ann.put_agent("billing", instructions=instructions, toolsets=["bank"])
    await ann.put_agent("front", handoffs=["billing"])
    model.script = [Call("hand_off", {"agent": "billing", "note": "pay"}), Call("pay", {}), "done"]
    run = await ann.run("go", agent="front")
    await until(run, "tool_started"), await until(run, "tool_started")
    await shops.host("ops", [pay])
    await run.result()
    assert seen == [("shop-a", "billing", 2, ["pay"])]


async def test_it_shares_no_private_toolset_and_gains_no_other_right(platform):
    shops = await platform()
    host, ann, ops = await shops.raw_host("ops"), shops.client("ann"), shops.client("ops")
    await host.send(register=pb.Toolset(name="mine", private=True, tools=[pb.ToolDefinition(name="secret")]))
    await host.next("toolset_ack")
    with refused("NOT_FOUND", "no toolset 'mine'"):
        await ann.list_tools(toolsets=["mine"])
    async with ann.host("mine", [Till().tool]):
        assert [each.name for each in (await ann.list_tools(toolsets=["mine"])).tools] == ["pay"]
    run = await ann.run("go", agent="teller")
    call = await host.next("call")
    for attempt in (
        ops.get_run(run.run_id),
        ops.get_session(run.session_id),
        ops.send(pb.Command(run_id=run.run_id, abort={})),
    ):
        with refused("NOT_FOUND"):
            await attempt

    async def health(token):
        report = await shops.client(token).get_health()
        shared = [host for host in report.hosts if host.principal == "ops"]
        hosts = [([each.name for each in h.toolsets], h.private_toolsets, h.open_calls) for h in shared]
        return hosts, list(report.unserved_toolsets)

    assert await asyncio.gather(*map(health, ("ann", "bob", "eve", "ops"))) == [
        ([(["bank"], 0, 1)], []),
        ([(["bank"], 0, 0)], []),
        ([], ["bank"]),
        ([(["bank"], 1, 0)], []),
    ]
    await run.abort()
    assert await host.next("cancel") == call.token
    await host.answer(call)
    await run.result()


@pytest.mark.parametrize("holds", [True, False], ids=["holds it", "never got it"])
async def test_a_call_outlives_its_server_and_only_its_host_can_answer(platform, holds):
    shops = await platform(QUICK_STOP, sharer() + sharer("partner") + sharer("rival", "elsewhere"))
    host, ann = await shops.raw_host("ops"), shops.client("ann")
    run = await ann.run("go", agent="teller")
    call = await host.next("call")
    await host.drop()
    for service in shops.replicas:
        await service.restart()
    for token in ("partner", "rival", "ann", "bob"):
        stream = shops.client(token, at=-1).stubs.tool.Host()
        await stream.write(pb.HostRequest(hello=pb.Hello(instance_id="first")))
        await stream.write(pb.HostRequest(results=[pb.CallResult(token=call.token, output=pb.ToolOutput())]))
        assert (await stream.read()).error.reason == "CALL_NOT_FOUND"
        stream.cancel()
    await host.connect([call.token] if holds else [])
    if not holds:
        assert await host.next("call") == call
    await host.answer(call, "paid")
    await host.ack_of(call)
    assert [text_of(result.content) for result in results(await ended(ann, run))] == ["paid"]


async def test_a_sub_agents_late_result_and_its_cancel_find_their_tenant(platform, model):
    shops = await platform("[timeouts]\ncancel = 0.05\n")
    host, ann = await shops.raw_host("ops"), shops.client("ann")
    model.script = [Call("delegate", {"task": "pay"}), Call("pay", {})]
    run = await ann.run("go", toolsets=["bank"], builtin_tools=["delegate"])
    call = await host.next("call")
    await host.drop()
    await run.abort()
    await run.result()
    assert [each.call_id async for each in ann.list_calls(run.session_id, state="unknown")] == [call.call_id]
    await host.connect([call.token])
    assert await host.next("cancel") == call.token
    await host.answer(call, "paid")
    await host.ack_of(call)
    assert not [each async for each in ann.list_calls(run.session_id)]
    assert [effect.state async for effect in ann.list_effects()] == [pb.EFFECT_STATE_DONE]


async def test_it_supplies_the_results_of_its_own_deferred_calls_and_no_others(platform, model):
    shops = await platform(ops=sharer() + sharer("partner"))

    async def pay() -> Deferred:
        return Deferred()

    ops, ann = await shops.host("ops", [pay]), shops.client("ann")
    model.script = [Call("pay", {}), Call("ask_user", {"question": "More?"}), "done"]
    run = await ann.run("go", toolsets=["bank"], builtin_tools=["ask_user"])
    call_id = (await until(run, "call_waiting")).call_id
    for token in ("partner", "bob"):
        with refused("NOT_FOUND"):
            await shops.client(token).resolve_call(run.session_id, call_id, "forged")
    for _ in range(2):
        await ops.resolve_call(run.session_id, call_id, "paid")
    question_id = (await until(run, "call_waiting")).call_id
    with refused("NOT_FOUND", "none that was sent to 'ops'"):
        await ops.resolve_call(run.session_id, question_id, "yes")
    await run.resolve_call(question_id, "no")
    assert [text_of(result.content) for result in results(await ended(ann, run))] == ["paid", "no"]


async def test_a_tenant_cannot_take_a_shared_name_unless_the_config_gives_it(platform):
    shops = await platform('[tenants.shop-b.toolset_owners]\nbank = ["bob"]\n')
    shared, own = Till(), Till()
    await shops.host("ops", [shared.tool])
    with refused("PERMISSION_DENIED", "belongs to 'ops'"):
        await shops.host("ann", [own.tool])
    for cents, token in enumerate(("bob", "eve")):
        await pays(await shops.host(token, [own.tool]), cents)
    await pays(shops.client("ann"), 2)
    assert (own.paid, shared.paid) == ([0, 1], [2])


async def test_a_tenant_that_had_the_name_keeps_its_runs_and_new_ones_get_the_shared_toolset(platform):
    shops = await platform("[agents.plain]\n")
    shared, own = Till(tier=Tier.ALWAYS_CONFIRM), Till(tier=Tier.ALWAYS_CONFIRM)
    first_host, ann = await shops.host("ann", [own.tool]), shops.client("ann")
    older = await ann.run("go", agent="teller")
    approval = await until(older, "approval_requested")
    await first_host.close(grace=0)
    ops = await shops.host("ops", [shared.tool])
    await older.approve(approval.approval_id)
    await shops.host("ann", [own.tool])
    assert (statuses(await ended(ann, older)), own.paid, shared.paid) == (["ok"], [0], [])

    await ops.close(grace=0)
    assert list((await ann.get_health()).unserved_toolsets) == ["bank"]
    with refused("PERMISSION_DENIED", "only toolsets that you host"):
        await shops.client("ann", at=-1).run("go", agent="plain", toolsets=["bank"])
    newer = await ann.run("go", agent="teller")
    await newer.approve((await until(newer, "approval_requested")).approval_id)
    await shops.host("ops", [shared.tool])
    events = await ended(ann, newer)
    assert (statuses(events), own.paid, shared.paid) == (["ok"], [0], [0])
    assert "this run has that of 'ops', and not that of 'ann'" in of(events, "warning")[0].message


async def test_a_reload_that_drops_a_tenant_stops_its_calls_and_loses_no_result(platform, model):
    shops = await platform("[timeouts]\nfind_host = 0.3\n")
    host, ann, bob = await shops.raw_host("ops"), shops.client("ann"), shops.client("bob")
    model.script = [Call("pay", {}), Call("read", {}), "done"]
    run = await ann.run("go", agent="teller")
    call = await host.next("call")
    shops.reload(sharer(serves=["shop-b"]))
    await host.answer(call)
    assert statuses(await ended(ann, run)) == ["ok", "error"]
    with refused("NOT_FOUND", "no toolset 'bank'"):
        await pays(ann)
    paying = asyncio.create_task(pays(bob))
    await host.answer(await host.next("call"))
    assert (await paying, [each.tenant for each in host.calls]) == ("ok", ["shop-a", "shop-b"])


async def test_a_dropped_tenants_call_is_not_sent_again(platform):
    shops = await platform("[timeouts]\nfind_host = 0.05\nhost_reconnect = 1\n")
    host, ann = await shops.raw_host("ops"), shops.client("ann")
    run = await ann.run("go", agent="teller")
    await host.next("call")
    await host.drop()
    shops.reload(sharer(serves=[]))
    await host.connect()
    await run.result()
    await host.hang_up()
    assert len(host.calls) == 1


def test_only_a_host_can_serve_tenants(tmp_path, model):
    config = write_config(tmp_path, model, principal("ops", scopes=["run"]) + 'serves_tenants = ["*"]\n')
    with pytest.raises(ConfigError, match=r"principals\.ops: serves_tenants needs the scope 'host'"):
        load_config(config)
