import asyncio
from hashlib import sha256

import pytest

from tests.support.clock import ManualClock
from tests.support.events import of, replay, statuses, until
from tests.support.gating import Till, outcome, pays, principal, refused
from turnwire import Client, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply

DAY = 24 * 3600


async def audit(client, run_id=""):
    return [(entry.decision, entry.decided_by) async for entry in client.list_audit(run_id)][::-1]


async def test_another_principal_sees_the_preview_and_approves_the_stored_bytes(serve, model):
    service = await serve(principal("ann", scopes=["run", "host", "read"]) + principal("bob"), token="ann")
    till = Till(tier=Tier.ALWAYS_CONFIRM, preview=lambda cents: f"would pay {cents}")
    model.script = [Call("pay", '{"_i": "it broke", "cents": 9007199254740993}'), "done"]
    waiting = await service.client.ask("go", tools=[till.tool])
    [approval] = waiting.pending_approvals
    assert (approval.arguments_json, approval.intent) == ('{"cents":9007199254740993}', "it broke")
    assert (approval.preview, approval.tier) == ("would pay 9007199254740993", Tier.ALWAYS_CONFIRM)
    assert (await service.client.get_run(waiting.run_id)).state == pb.RUN_STATE_AWAITING_APPROVAL
    assert (await service.client.wait(waiting)).pending_approvals == [approval]
    with refused("PERMISSION_DENIED", "'approve'"):
        await service.client.approve(approval.approval_id)

    await service.restart()
    async with Client(service.address, token="bob") as bob:
        assert [each async for each in bob.list_approvals(waiting.session_id)] == [approval]
        assert (await bob.approve(approval.approval_id, "checked")).run_id == waiting.run_id
        done = await service.client.wait(waiting)
        assert (done.text, done.run_id, till.paid) == ("done", waiting.run_id, [9007199254740993])
        assert [each async for each in bob.list_approvals()] == []
        assert await audit(bob, done.run_id) == [
            ("asked", "gate:approval"),
            ("approved", "bob"),
            ("allowed", "gate:tier"),
        ]

        await bob.delete_session(done.session_id)
        entries = [entry async for entry in bob.list_audit(done.run_id)]
    assert {entry.arguments_sha256 for entry in entries} == {sha256(approval.arguments_json.encode()).hexdigest()}
    assert {(entry.call_id, entry.tool_name) for entry in entries} == {(approval.call_id, "pay")}
    assert entries[1].reason == "checked"
    assert not any(b"9007199254740993" in entry.SerializeToString() for entry in entries)


async def test_of_many_racing_decisions_one_counts_and_the_call_runs_once(client):
    till = Till(tier=Tier.ALWAYS_CONFIRM)
    waiting = await client.invoke("pay", {"cents": 5}, tools=[till.tool])
    approval_id = waiting.pending_approvals[0].approval_id
    answers = await asyncio.gather(*(client.approve(approval_id) for _ in range(8)), return_exceptions=True)
    assert sorted(getattr(each, "reason", "") for each in answers) == ["", *["APPROVAL_SETTLED"] * 7]
    assert outcome(await client.wait(waiting)) == "ok"
    assert outcome(await client.invoke("pay", {"cents": 5}, tools=[till.tool], session_id=waiting.session_id)) == "asks"
    with refused("FAILED_PRECONDITION", "already decided"):
        await client.approve(approval_id)
    assert till.paid == [5]


async def test_each_call_of_a_step_is_decided_alone_and_the_model_hears_a_denials_reason(client, model):
    till, model.script = Till(tier=Tier.ALWAYS_CONFIRM), pays(1, 2)
    waiting = await client.ask("go", tools=[till.tool])
    first, second = waiting.pending_approvals
    await client.approve(first.approval_id)
    assert (await client.wait(waiting)).pending_approvals == [second]
    await client.deny(second.approval_id, "too much")
    done = await client.wait(waiting)
    assert "approval was denied: too much" in done.text
    assert (till.paid, done.receipt.tools.ok, done.receipt.tools.blocked) == ([1], 1, 1)
    assert ("denied", "local") in await audit(client)


async def test_an_approval_expires_into_a_denial_after_a_day_across_a_restart(serve, model):
    clock, till, model.script = ManualClock(), Till(tier=Tier.ALWAYS_CONFIRM), pays(1, 2)
    service = await serve(clock=clock)
    run = await service.client.run("go", tools=[till.tool])
    first, second = [await until(run, "approval_requested") for _ in range(2)]
    assert first.expire_time.seconds == clock.now() + DAY
    await until(run, "run_suspended")
    await service.restart()
    clock.advance(DAY - 1)
    await run.approve(first.approval_id)
    await until(run, "run_suspended")
    clock.advance(1)
    with refused("FAILED_PRECONDITION"):
        await run.approve(second.approval_id)
    assert (await until(run, "approval_decided")).verdict == pb.VERDICT_EXPIRED
    assert "not given in time" in (await run.result()).text
    assert till.paid == [1]
    assert (await audit(service.client))[-1] == ("expired", "gate:approval")


async def test_a_call_that_shared_the_approval_of_a_later_call_asks_for_its_own_when_that_expires(serve, model):
    clock, second_has_asked = ManualClock(), asyncio.Event()

    async def preview(cents):
        if cents == 1:
            await second_has_asked.wait()
        return f"would pay {cents}"

    till, model.script = Till(tier=Tier.CONFIRM_ONCE, preview=preview), pays(1, 2)
    run = await (await serve(clock=clock)).client.run("go", tools=[till.tool])
    assert (await until(run, "approval_requested")).preview == "would pay 2"
    second_has_asked.set()
    await until(run, "run_suspended")
    clock.advance(DAY)
    own = await asyncio.wait_for(until(run, "approval_requested"), 15)
    await run.approve(own.approval_id)
    await run.result()
    assert (own.preview, till.paid) == ("would pay 1", [1])


async def test_an_approved_call_goes_only_to_a_host_with_the_schema_that_it_was_asked_under(serve):
    client, paid = (await serve("[timeouts]\nfind_host = 0.1")).client, []

    @tool(name="pay", tier=Tier.READ_ONLY)
    async def pay_dollars(cents: int, in_dollars: bool = True) -> str:
        paid.append(cents)
        return "paid"

    async with client.host("shop", [Till(tier=Tier.ALWAYS_CONFIRM).tool]):
        waiting = await client.invoke("pay", {"cents": 5}, toolsets=["shop"])
    async with client.host("shop", [pay_dollars]):
        await client.approve(waiting.pending_approvals[0].approval_id)
        done = await client.wait(waiting)
    assert (outcome(done), paid, done.receipt.stop_reason) == ("error", [], pb.STOP_REASON_FAILED)
    assert "the schema that this call was made for" in done.text


async def test_the_other_gates_are_checked_again_after_an_approval(serve):
    service = await serve('[[tool_rules]]\nmatch = "pay"\nlimit = { argument = "cents", per_day = 10, per_call = 9 }')
    client, till = service.client, Till(tier=Tier.ALWAYS_CONFIRM)
    waiting = [await client.invoke("pay", {"cents": cents}, tools=[till.tool]) for cents in (6, 6, 1, 3)]

    async def approve(each):
        await client.approve(each.pending_approvals[0].approval_id)
        return outcome(await client.wait(each))

    assert [await approve(waiting[0]), await approve(waiting[1])] == ["ok", "limit"]
    await client.set_kill_switch("pay", reason="audit")
    assert await approve(waiting[2]) == "kill_switch"
    await client.set_kill_switch("pay", engaged=False)
    service.config.write_text(service.config.read_text().replace("per_call = 9", "per_call = 2"))
    await service.restart()
    assert (await approve(waiting[3]), till.paid) == ("limit", [6])
    assert (await audit(client))[-7:] == [
        ("blocked", "gate:limit"),
        ("switched_off", "local"),
        ("approved", "local"),
        ("blocked", "gate:kill_switch"),
        ("switched_on", "local"),
        ("approved", "local"),
        ("blocked", "gate:limit"),
    ]


async def test_confirm_once_asks_one_question_for_parallel_calls_and_a_denial_grants_nothing(client, model):
    till, model.script = Till(tier=Tier.CONFIRM_ONCE), pays(1, 2, 3)
    waiting = await client.ask("go", tools=[till.tool])
    [first] = waiting.pending_approvals
    await client.deny(first.approval_id)
    [second] = (await client.wait(waiting)).pending_approvals
    await client.approve(second.approval_id)
    assert (await client.wait(waiting)).receipt.stop_reason == pb.STOP_REASON_COMPLETED
    assert sorted(till.paid) == [2, 3]
    assert (await client.ask("again", tools=[till.tool], session_id=waiting.session_id)).receipt.tools.ok == 3


async def test_a_steer_or_an_abort_withdraws_an_approval_and_a_late_decision_is_refused(client, model):
    till = Till(tier=Tier.ALWAYS_CONFIRM)
    for status in ("skipped", "aborted"):
        model.script = [Call("pay"), "as you wish"]
        run = await client.run("go", tools=[till.tool])
        [approval_id] = (await until(run, "run_suspended")).approval_ids
        await (run.steer("no, wait") if status == "skipped" else run.abort())
        with refused("FAILED_PRECONDITION", "withdrawn"):
            await run.approve(approval_id)
        await run.result()
        events = await replay(client, run.session_id)
        assert [each.verdict for each in of(events, "approval_decided")] == [pb.VERDICT_WITHDRAWN]
        assert statuses(events) == [status]
        assert await audit(client, run.run_id) == [("asked", "gate:approval"), ("withdrawn", "gate:approval")]
    assert (till.paid, [each async for each in client.list_approvals()]) == ([], [])


async def test_a_preview_that_fails_still_asks(client):
    def broken(cents):
        raise RuntimeError("no ledger")

    waiting = await client.invoke("pay", {"cents": 1}, tools=[Till(tier=Tier.ALWAYS_CONFIRM, preview=broken).tool])
    assert "no ledger" in waiting.pending_approvals[0].preview


@pytest.mark.parametrize("verb", ["ask", "invoke"])
async def test_waiting_again_days_later_starts_no_second_run(serve, model, verb):
    clock, till = ManualClock(), Till(tier=Tier.ALWAYS_CONFIRM)
    service = await serve(f"[timeouts]\napproval = {7 * DAY}", clock=clock)
    client, model.script = service.client, pays(5)
    waiting = await getattr(client, verb)("pay", tools=[till.tool])
    clock.advance(2 * DAY)
    await service.restart()
    await client.approve(waiting.pending_approvals[0].approval_id)
    done = await client.wait(waiting)
    assert (done.run_id, done.text, len(till.paid)) == (waiting.run_id, "paid", 1)


async def test_a_request_cannot_both_start_a_run_and_wait_for_another(client):
    with refused("INVALID_ARGUMENT", "give nothing else", "run_id"):
        await client.stubs.tool.Invoke(pb.InvokeRequest(run_id="run_1", tool_name="pay"))


async def test_a_fork_holds_a_payment_that_its_open_step_has_already_made(client, model):
    till, closing = Till(), Till("close", tier=Tier.ALWAYS_CONFIRM)
    model.script, tools = (
        [Reply(calls=[Call("pay"), Call("close")]), Call("pay", {"cents": 1})],
        [till.tool, closing.tool],
    )
    fork = await client.fork_session((await client.ask("go", tools=tools)).session_id)
    [approval] = (await client.ask("go on", session_id=fork.session_id, tools=tools)).pending_approvals
    assert (approval.tool_name, till.paid) == ("pay", [0])
