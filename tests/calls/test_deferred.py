"""Calls that wait for their results: deferred by a host, with no host, and `ask_user`."""

import asyncio
from contextlib import suppress

import pytest

from tests.support.events import of, replay, statuses, until
from tests.support.gating import principal, refused
from tests.support.promises import check_session
from turnwire import Client, Deferred, Tier, ToolContext, ToolOutput, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.content import text_of
from turnwire.testing import Call, Reply

ASK = Call("ask_user", {"question": "Which one?", "choices": ["a", "b"]})
WIRE = '[[agents.a.deferred_tools]]\nname = "wire"\ninput_schema = { type = "object", required = ["cents"] }\n'


@tool
async def pay() -> Deferred:
    return Deferred(timeout=60)


@tool(idempotent=True)
async def quote() -> Deferred:
    return Deferred(timeout=60)


def echoing(*calls):
    return lambda request: request.last_text if request.step else Reply(calls=list(calls))


async def test_a_deferred_call_holds_no_worker_or_host_and_its_result_resumes_the_run(serve, model):
    service = await serve()
    client, model.script = service.client, echoing(Call("pay"))
    async with client.host("bank", [pay]):
        run = await client.run("go", toolsets=["bank"])
        call = await until(run, "call_waiting")
        assert (await until(run, "run_waiting")).call_ids == [call.call_id]
    await service.restart()
    assert [each.run_id async for each in client.list_runs(state="awaiting_result")] == [run.run_id]
    assert [each async for each in client.list_calls(state="waiting")] == [call]
    with refused("FAILED_PRECONDITION", "has not ended"):
        await client.delete_session(run.session_id)
    for _ in range(2):
        await client.resolve_call(run.session_id, call.call_id, ToolOutput("paid", details={"id": 7}))
    assert (await run.result()).text == "paid"
    await client.resolve_call(run.session_id, call.call_id, ToolOutput("paid", details={"id": 7}))
    with refused("FAILED_PRECONDITION", "another result"):
        await client.resolve_call(run.session_id, call.call_id, "declined")
    events = await check_session(client, run.session_id)
    assert [(each.result.status, each.result.details_json) for each in of(events, "tool_ended")] == [(1, '{"id":7}')]
    assert [each.decided_by async for each in client.list_audit() if each.decision == "resolved"] == ["local"]
    assert [each async for each in client.list_calls()] == []


async def test_a_supplied_result_passes_the_after_hook(client, model):
    model.script = echoing(Call("pay"))
    waiting = await client.ask("go", tools=[pay], after_tool=lambda _, output: text_of(output.content)[:-4] + "****")
    await client.resolve_call(waiting.session_id, waiting.pending_calls[0].call_id, "card 4242")
    assert (await client.wait(waiting)).text == "card ****"
    assert not any(b"card 4242" in each.SerializeToString() for each in await replay(client, waiting.session_id))


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("timeout", ["unknown", "timeout"]), ("steer", ["unknown", "aborted"]), ("abort", ["unknown", "aborted"])],
)
async def test_a_wait_that_is_cut_short_ends_honestly(serve, model, clock, ending, expected):
    client = (await serve(clock=clock)).client
    model.script = echoing(Call("pay"), Call("quote"))
    run = await client.run("go", tools=[pay, quote], interrupt_mode="wait", max_seconds=30)
    await until(run, "run_waiting")
    clock.advance(60) if ending == "timeout" else await getattr(run, ending)("stop")
    reason = (await run.result()).receipt.stop_reason
    assert reason == (pb.STOP_REASON_ABORTED if ending == "abort" else pb.STOP_REASON_COMPLETED)
    events = await check_session(client, run.session_id)
    assert statuses(events) == expected
    paying, quoting = (each.call_id for each in of(events, "tool_started"))
    with refused("FAILED_PRECONDITION", "already has its result"):
        await run.resolve_call(quoting, "12")
    await run.resolve_call(paying, "paid after all")
    await client.ask("and?", session_id=run.session_id)
    assert "paid after all" in model.requests[-1].last_text


@pytest.mark.parametrize(("host_answer", "seen"), [(Deferred(), "supplied"), ("the host's", "the host's")])
async def test_a_result_that_comes_before_the_hosts_answer_counts_only_if_it_defers(client, model, host_answer, seen):
    async def pay(context: ToolContext):
        await client.resolve_call(context.session_id, context.call_id, "supplied")
        return host_answer

    model.script = echoing(Call("pay"))
    assert (await client.ask("go", tools=[pay])).text == seen


async def test_ask_user_is_answered_by_whoever_may_steer(serve, model):
    service = await serve(principal("app", scopes=["run"]), token="app")
    model.script = echoing(ASK)
    waiting = await service.client.ask("go", builtin_tools=["ask_user"])
    [call] = waiting.pending_calls
    assert (call.tool_name, waiting.pending_approvals, waiting.receipt.stop_reason) == ("ask_user", [], 0)
    assert (await service.client.wait(waiting)).pending_calls == [call]
    await service.client.resolve_call(call.session_id, call.call_id, "b")
    done = await service.client.wait(waiting)
    assert (done.text, done.pending_calls) == ("b", [])


async def test_a_tool_with_no_host_passes_the_gates_first(client, model):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    def locate(precise: bool) -> str:
        raise AssertionError("it gives only its definition")

    model.script = [Call("locate", {"precise": "very"}), Call("locate", {"precise": True}), "done"]
    result = await client.ask("go", deferred_tools=[locate])
    [approval] = result.pending_approvals
    with refused("FAILED_PRECONDITION", "has not been sent"):
        await client.resolve_call(result.session_id, approval.call_id, "Busan")
    await client.approve(approval.approval_id)
    [call] = (await client.wait(result)).pending_calls
    await client.resolve_call(result.session_id, call.call_id, ToolOutput("no signal", is_error=True))
    await client.wait(result)
    assert statuses(await check_session(client, result.session_id)) == ["error", "error"]


async def test_ask_goes_on_waiting_for_a_tool_that_it_did_not_bring(serve, model):
    client = (await serve(WIRE)).client
    model.script = echoing(Call("wire", {"cents": 5}))
    asking = asyncio.create_task(client.ask("go", agent="a", session_key="k"))
    told = await client.ask("go", agent="a", return_on_wait=True)
    assert [each.brought_by_request for each in told.pending_calls] == [False]
    async for item in client.activity():
        if item.type == "call_waiting" and item.session_id != told.session_id:
            await client.resolve_call(item.session_id, item.event.call_waiting.call_id, "sent")
            break
    assert (await asking).text == "sent"


async def test_who_may_resolve_which_call(serve, model):
    people = {"app": ["run"], "bank": ["host"], "other": ["host"], "desk": ["approve"]}
    config = "".join(principal(name, scopes=scopes) for name, scopes in people.items())
    service = await serve(config + WIRE + '[agents.a]\ntoolsets = ["bank"]')
    clients = {name: Client(service.address, token=name) for name in people}
    model.script = echoing(Call("pay"), Call("wire", {"cents": 5}), Call("own"))
    async with clients["bank"].host("bank", [pay]):
        waiting = await clients["app"].ask("go", agent="a", deferred_tools=[pb.ToolDefinition(name="own")])
    allowed = {}
    for call in waiting.pending_calls:
        for name, client in clients.items():
            with suppress(TurnwireError):
                await client.resolve_call(call.session_id, call.call_id, "done")
                allowed.setdefault(call.tool_name, []).append(name)
    assert allowed == {"pay": ["bank", "desk"], "wire": ["desk"], "own": ["app", "desk"]}
    await asyncio.gather(*(client.close() for client in clients.values()))


async def test_bad_input_is_refused_and_changes_nothing(serve, model):
    client = (await serve("[agents.closed]\ncaller_tools = false")).client
    model.script = echoing(ASK)
    [call] = (await client.ask("go", builtin_tools=["ask_user"])).pending_calls
    before = await replay(client, call.session_id)
    for session_id, call_id, result, code, words in [
        ("", call.call_id, "a", "INVALID_ARGUMENT", "name the session"),
        ("ses_0", call.call_id, "a", "NOT_FOUND", "no session"),
        (call.session_id, "call_0", "a", "NOT_FOUND", "no call"),
        (call.session_id, "", "a", "NOT_FOUND", "no call"),
        (call.session_id, call.call_id, "a" * (20 << 20) + "a", "RESOURCE_EXHAUSTED", "20 MiB of text"),
        (call.session_id, call.call_id, pb.ToolOutput(details_json="{"), "INVALID_ARGUMENT", "not valid JSON"),
    ]:
        with refused(code, words):
            await client.resolve_call(session_id, call_id, result)
    assert await replay(client, call.session_id) == before
    with refused("PERMISSION_DENIED", "takes no tools"):
        await client.ask("go", agent="closed", deferred_tools=[pay])
    with refused("INVALID_ARGUMENT", "duplicate tool name"):
        await client.ask("go", tools=[pay], deferred_tools=[pay])


@pytest.mark.parametrize(
    ("ending", "status"), [("result", "ok"), ("timeout", "unknown"), ("steer", "unknown"), ("abort", "unknown")]
)
async def test_a_sub_agents_wait_surfaces_on_its_parent(serve, model, clock, ending, status):
    service = await serve(clock=clock)
    client = service.client

    def script(request):
        if request.step:
            return "done"
        return Call("delegate", {"task": "pay"}) if "delegate" in request.tools else Call("pay")

    model.script = script
    run = await client.run("go", tools=[pay], builtin_tools=["delegate"], interrupt_mode="wait")
    call = await until(run, "call_waiting")
    await until(run, "run_waiting")
    assert [each async for each in client.list_calls()] == [call]
    assert (call.session_id, call.run_id) == (run.session_id, run.run_id)
    child = await client.get_run(call.child_run_id)
    await service.restart()
    if ending == "result":
        await client.resolve_call(child.session_id, call.call_id, "paid")
    else:
        clock.advance(60) if ending == "timeout" else await getattr(run, ending)("stop")
    await run.result()
    assert statuses(await check_session(client, child.session_id)) == [status]
    listed = [(each.session_id, each.state) async for each in client.list_calls()]
    assert listed == [(run.session_id, pb.CALL_STATE_UNKNOWN)] * (status == "unknown")


async def test_a_wait_and_an_approval_in_one_step(client, model):
    model.script = echoing(ASK, Call("pay"))
    run = await client.run("go", builtin_tools=["ask_user"], tools=[tool(pay, tier=Tier.ALWAYS_CONFIRM)])
    both = await until(run, "run_suspended")
    assert (await client.get_run(run.run_id)).state == pb.RUN_STATE_AWAITING_APPROVAL
    await run.deny(both.approval_ids[0])
    assert (await until(run, "run_waiting")).call_ids == both.call_ids
    await run.resolve_call(both.call_ids[0], "a")
    await run.result()
    assert statuses(await check_session(client, run.session_id)) == ["blocked", "ok"]


async def test_a_follow_up_that_joins_after_a_wait_began_is_shown_that_wait(client, model):
    release = asyncio.Event()
    model.script = echoing(ASK, Call("slow"))

    async def slow():
        await release.wait()

    run = await client.run("go", builtin_tools=["ask_user"], tools=[slow])
    question = await until(run, "call_waiting")
    asking = asyncio.create_task(client.ask("any news?", session_id=run.session_id, on_busy="aside"))
    await until(run, "input_queued")
    release.set()
    assert list((await asking).pending_calls) == [question]
