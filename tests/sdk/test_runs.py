"""Runs, through both clients, on a real server."""

import asyncio

import grpc
import pytest
from pydantic import BaseModel

from turnwire import Client, Image, Tier, TurnwireError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool(tier=Tier.ALWAYS_CONFIRM, preview=lambda cents: f"Would pay {cents}")
async def pay(cents: int, memo: str = "") -> str:
    return f"paid {cents}"


async def until(events, kind):
    async for event in events:
        if event.HasField(kind):
            return getattr(event, kind)
    raise AssertionError(f"no {kind}")


async def test_a_run_streams_calls_a_tool_and_gives_the_stored_messages(sdk, model):
    model.script = [Call("add", {"a": 9007199254740993, "b": 2}), "합은 그것입니다"]
    run = await sdk.run(["Add them", Image(b"\x89PNG")], tools=[add])
    events = [event async for event in run]
    result = await run.result()
    assert model.requests[1].results == ["9007199254740995"]
    assert model.requests[0].messages[0].images == 1
    assert "".join(event.text_delta.text for event in events) == result.text == "합은 그것입니다"
    assert [event.sequence for event in events if event.sequence] == list(range(1, run.cursor + 1))
    assert result.receipt.stop_reason == pb.STOP_REASON_COMPLETED
    assert [m.role for m in result.messages] == [pb.ROLE_USER, pb.ROLE_ASSISTANT, pb.ROLE_TOOL, pb.ROLE_ASSISTANT]
    assert result.messages == [message async for message in sdk.list_messages(run.session_id)]


async def test_the_result_takes_no_events_from_an_iterator(sdk, model):
    model.script = [Call("add", {"a": 1, "b": 2}), "3"]
    run = await sdk.run("Add", tools=[add])
    waiting = asyncio.create_task(run.result())
    await until(run, "tool_started")
    middle = run.cursor
    assert (await waiting).text == "3"
    rest = [event async for event in run if event.sequence]
    assert rest[0].sequence == middle + 1
    assert rest[-1].HasField("run_ended")


async def test_a_steer_a_follow_up_and_an_app_message_from_inside_the_loop(sdk, model):
    gate = Gate()
    model.script = [Reply("one", hold=gate), "two", "three"]
    run = await sdk.run("Go")
    await until(run, "text_delta")
    assert (await run.steer("left")).input_id
    await run.follow_up("then right")
    await run.append_message("seen by nobody", "bookmark")
    gate.open()
    result = await run.result()
    assert [request.last_text for request in model.requests] == ["Go", "left", "then right"]
    assert [text_of(message.content) for message in result.messages if message.label == "bookmark"] == [
        "seen by nobody"
    ]


async def test_an_abort_keeps_the_text_and_later_commands_are_refused(sdk, model):
    model.script = [Reply("partial", hold=Gate())]
    run = await sdk.run("Go")
    await until(run, "text_delta")
    await run.abort()
    result = await run.result()
    assert (result.text, result.receipt.stop_reason) == ("partial", pb.STOP_REASON_ABORTED)
    with pytest.raises(TurnwireError) as caught:
        await run.steer("too late")
    assert (caught.value.code, caught.value.reason) == (grpc.StatusCode.FAILED_PRECONDITION, "RUN_ENDED")


async def test_no_input_continues_a_paused_session(sdk, model):
    gate = Gate()
    model.script = [Reply("adding", [Call("add", {"a": 1, "b": 2})], hold=gate), "3"]
    run = await sdk.run("Add", tools=[add])
    await gate.reached()
    await run.pause()
    gate.open()
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_PAUSED
    assert (await sdk.ask(session_id=run.session_id, tools=[add])).text == "3"


async def test_a_busy_session_is_refused_queued_or_steered(sdk, model):
    gate = Gate()
    model.script = [Reply("one", hold=gate), "steered", "queued"]
    first = await sdk.run("Go")
    await gate.reached()
    with pytest.raises(TurnwireError) as caught:
        await sdk.run("No", session_id=first.session_id)
    assert caught.value.code is grpc.StatusCode.FAILED_PRECONDITION
    queued = await sdk.run("Next", session_id=first.session_id, on_busy="queue")
    steered = await sdk.run("Left", session_id=first.session_id, on_busy="steer")
    gate.open()
    assert await steered.result() == await first.result()
    assert [text_of(message.content) for message in (await queued.result()).messages] == ["Next", "queued"]


async def test_approve_and_deny(sdk, model):
    model.script = [Call("pay", {"cents": 1}), Call("pay", {"cents": 2}), "done"]
    run = await sdk.run("Pay", tools=[pay])
    approval = await until(run, "approval_requested")
    assert approval.preview == "Would pay 1"
    await run.approve(approval.approval_id)
    await run.deny((await until(run, "approval_requested")).approval_id, "too much")
    await run.result()
    paid, denied = model.requests[-1].results
    assert paid == "paid 1"
    assert "too much" in denied


async def test_ask_and_invoke_return_for_approval_and_can_wait_again(sdk, model):
    model.script = [Call("pay", {"cents": 1}), "done"]
    for result, text in [
        (await sdk.ask("Pay", tools=[pay]), "done"),
        (await sdk.invoke("pay", {"cents": 2}, tools=[pay]), "paid 2"),
    ]:
        assert [approval async for approval in sdk.list_approvals(result.session_id)] == result.pending_approvals
        await sdk.approve(result.pending_approvals[0].approval_id)
        finished = await sdk.wait(result)
        assert (finished.run_id, finished.text, finished.pending_approvals) == (result.run_id, text, [])


async def test_structured_output(sdk, model):
    class Sum(BaseModel):
        total: int

    model.script = ['{"total": "many"}', '{"total": 9007199254740993}', '{"total": 2}']
    assert (await sdk.ask("Add", output=Sum)).output == Sum(total=9007199254740993)
    assert (await (await sdk.run("Add", output=Sum)).result()).output == Sum(total=2)


async def test_ask_fetches_every_page_of_messages(sdk, model):
    model.script = [Reply(calls=[Call("add", {"a": n, "b": 0}) for n in range(110)]), "done"]
    result = await sdk.ask("Add", tools=[add])
    assert len(result.messages) == 113


async def test_attach_and_watch_from_a_cursor(sdk, model):
    model.script = ["hello"]
    ack = await sdk.start("Hi")
    whole = await sdk.attach(ack.run_id)
    events = [event async for event in whole if event.sequence]
    for cursor in (2, whole.cursor):
        late = await sdk.attach(ack.run_id, after_sequence=cursor)
        assert [event async for event in late] == events[cursor:]
        assert await late.result() == await whole.result()
        assert [event async for event in sdk.watch(ack.session_id, cursor, stop_at_end=True)] == events[cursor:]


async def test_closing_a_watch_ends_its_loop(sdk, model):
    model.script = ["hello"]
    async with sdk.watch((await sdk.start("Hi")).session_id) as watch:
        await until(watch, "run_ended")
        waiting = asyncio.ensure_future(anext(watch, "ended"))
    assert await waiting == "ended"


async def test_a_request_id_is_safe_to_repeat_from_another_client(sdk, connect, server, model):
    model.script = ["once"]
    first = await sdk.ask("Hi", tools=[add], request_id="order-7")
    assert await connect(server.address).ask("Hi", tools=[add], request_id="order-7") == first


async def test_a_refused_start_names_its_field(sdk):
    with pytest.raises(TurnwireError, match="nowhere") as caught:
        await sdk.run("Hi", session_id="nowhere")
    assert (caught.value.code, caught.value.field) == (grpc.StatusCode.NOT_FOUND, "session_id")


async def test_the_other_verbs(sdk, model):
    model.script = ["hello"]
    large = "가" * 1_000_000
    result = await sdk.ask(["Hi", Image(large.encode())], title="First")
    assert (await sdk.blob(result.session_id, result.messages[0].content[1].blob)).decode() == large
    assert (await sdk.get_run(result.run_id)).receipt == result.receipt
    assert [run.run_id async for run in sdk.list_runs(state="ended")] == [result.run_id]
    fork = await sdk.fork_session(result.session_id, title="Second")
    await sdk.delete_session(result.session_id)
    assert [session async for session in sdk.list_sessions()] == [await sdk.get_session(fork.session_id)]
    assert [each.name for each in (await sdk.list_tools(builtin_tools=["calculator"])).tools] == ["calculator"]
    await sdk.set_kill_switch("add", reason="drill")
    assert [switch.reason for switch in await sdk.list_kill_switches()] == ["drill"]
    blocked = await sdk.invoke("add", {"a": 1, "b": 2}, tools=[add])
    assert blocked.tool_result.status == pb.TOOL_STATUS_BLOCKED
    assert [entry.decision async for entry in sdk.list_audit(blocked.run_id)] == ["blocked"]


async def test_a_timeout_on_the_result_leaves_the_run_whole(server, model):
    gate = Gate()
    model.script = [Reply("late", hold=gate)]
    async with Client(server.address) as client:
        run = await client.run("Go", on_disconnect="abort")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.result(), 0.01)
        gate.open()
        assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_COMPLETED
