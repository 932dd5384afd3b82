"""Busy sessions, request ids, disconnects, and approvals that outlive their server."""

import asyncio

import grpc
import pytest

from tests.support.events import of, statuses, until
from tests.support.faults import QUICK_STOP
from tests.support.promises import check_session
from turnwire import Tier, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply


async def held_run(client, model, **options):
    """A run whose first reply waits at the gate. Later replies echo the last input."""
    gate = Gate()
    model.script = lambda request: (
        Reply("first", hold=gate) if request.last_text == "go" else f"heard {request.last_text}"
    )
    run = await client.run("go", **options)
    await gate.reached()
    return run, gate


async def refusal(request):
    with pytest.raises(TurnwireError) as refused:
        await request
    return refused.value.code, refused.value.reason


async def test_a_busy_session_rejects_a_start_by_default(client, model):
    run, gate = await held_run(client, model)
    assert await refusal(client.run("me too", session_id=run.session_id)) == (
        grpc.StatusCode.FAILED_PRECONDITION,
        "SESSION_BUSY",
    )
    gate.open()
    assert (await run.result()).text == "first"


async def test_a_start_can_steer_the_live_run(client, model):
    run, gate = await held_run(client, model)
    joined = await client.run("this", session_id=run.session_id, on_busy="steer")
    gate.open()
    assert joined.run_id == run.run_id
    assert (await joined.result()).text == "heard this"


async def test_queued_runs_keep_their_order_across_a_restart_and_an_interrupt_goes_first(serve, model):
    service = await serve(QUICK_STOP)
    client = service.client
    run, _ = await held_run(client, model)
    a, dropped, b = [await client.run(text, session_id=run.session_id, on_busy="queue") for text in ("a", "x", "b")]
    await dropped.abort()
    await service.restart()
    urgent = await client.run("urgent", session_id=run.session_id, on_busy="interrupt")
    assert (await b.result()).text == "heard b"
    ended = [event for event in await check_session(client, run.session_id) if event.HasField("run_ended")]
    assert [event.run_id for event in ended] == [each.run_id for each in (dropped, run, urgent, a, b)]
    reasons = [event.run_ended.receipt.stop_reason for event in ended]
    assert reasons == [pb.STOP_REASON_ABORTED] * 2 + [pb.STOP_REASON_COMPLETED] * 3


async def test_a_repeated_start_gets_its_first_answer(serve, model):
    service = await serve()
    client = service.client
    model.script = ["once"]
    acks = await asyncio.gather(*(client.start("go", request_id="r") for _ in range(5)))
    assert (await client.ask("go", request_id="r")).text == "once"
    await service.restart()
    assert acks == [await client.start("go", request_id="r")] * 5
    assert await refusal(client.start("other", request_id="r")) == (grpc.StatusCode.ALREADY_EXISTS, "REQUEST_ID_REUSED")
    assert len([each async for each in client.list_sessions()]) == len(model.requests) == 1


async def test_a_repeated_command_is_applied_once_and_answered_even_after_the_end(serve, model):
    service = await serve(QUICK_STOP)
    client = service.client
    run, gate = await held_run(client, model)
    steer = pb.Command(request_id="s", run_id=run.run_id, steer=pb.Input(content=[pb.Block(text="left")]))
    first = await client.send(steer)
    assert await client.send(steer) == first
    await service.restart()
    assert await client.send(steer) == first
    gate.open()
    await run.result()
    assert await client.send(steer) == first
    assert len(of(await check_session(client, run.session_id), "input_queued")) == 1
    steer.steer.content[0].text = "right"
    assert (await refusal(client.send(steer)))[0] == grpc.StatusCode.ALREADY_EXISTS


async def raw_stream(client, **frame):
    stream = client.stubs.agent.Run()
    await stream.write(pb.RunRequest(**frame))
    await stream.done_writing()
    return stream, (await stream.read()).acks[0]


async def test_only_the_lasting_loss_of_the_keeping_stream_aborts_a_run(serve, model):
    client = (await serve("[timeouts]\ndisconnect = 1")).client
    gate = Gate()
    model.script = lambda request: Reply("slow", hold=gate)

    async def start(policy):
        return await raw_stream(client, start=pb.Start(input=[pb.Block(text="go")], on_disconnect=policy))

    (stream, by_default), (_kept, watched) = await start(0), await start(pb.ON_DISCONNECT_ABORT)
    stream.cancel()
    (await raw_stream(client, attach=pb.Attach(run_id=watched.run_id)))[0].cancel()
    stream, returned = await start(pb.ON_DISCONNECT_ABORT)
    stream.cancel()
    _back = await raw_stream(client, attach=pb.Attach(run_id=returned.run_id, on_disconnect=pb.ON_DISCONNECT_ABORT))
    stream, abandoned = await start(pb.ON_DISCONNECT_ABORT)
    stream.cancel()

    async def reason(ack):
        return (await (await client.attach(ack.run_id)).result()).receipt.stop_reason

    # Its grace began last, so by now the others' would be over too.
    assert await reason(abandoned) == pb.STOP_REASON_ABORTED
    gate.open()
    assert [await reason(ack) for ack in (by_default, watched, returned)] == [pb.STOP_REASON_COMPLETED] * 3


def desk():
    done = []

    @tool
    async def notify() -> str:
        done.append("notified")
        return "sent"

    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def refund(cents: int) -> str:
        done.append(cents)
        return "paid"

    return [notify, refund], done


async def test_resuming_runs_the_stored_bytes_and_not_the_finished_sibling(serve, model):
    service = await serve()
    tools, done = desk()
    model.script = [Reply(calls=[Call("refund", {"cents": 2**53 + 1}), Call("notify")]), "done"]
    rewrites = iter(range(100))

    def before(context):
        return {"cents": context.arguments["cents"] + next(rewrites)} if context.tool_name == "refund" else None

    waiting = await service.client.ask("go", tools=tools, before_tool=before)
    assert done == ["notified"]
    await service.restart()
    await service.client.approve(waiting.pending_approvals[0].approval_id)
    assert (await service.client.wait(waiting)).text == "done"
    assert (done, len(model.requests)) == (["notified", 2**53 + 1], 2)
    await check_session(service.client, waiting.session_id)


async def test_an_abort_closes_a_pending_approval_and_a_late_decision_is_refused(serve, model):
    service = await serve()
    client, (tools, done) = service.client, desk()
    model.script = [Call("refund", {"cents": 5}), "still here"]
    run = await client.run("go", tools=tools)
    approval = await until(run, "approval_requested")
    await service.restart()
    await run.abort()
    assert await refusal(client.approve(approval.approval_id)) == (
        grpc.StatusCode.FAILED_PRECONDITION,
        "APPROVAL_SETTLED",
    )
    assert not [each async for each in client.list_approvals()]
    assert (await client.ask("hello", session_id=run.session_id)).text == "still here"
    assert (statuses(await check_session(client, run.session_id)), done) == (["aborted"], [])


async def test_an_approval_that_expires_while_the_server_is_away_is_a_denial(serve, model, clock):
    service = await serve(clock=clock)
    tools, done = desk()
    model.script = [Call("refund", {"cents": 5}), "sorry"]
    run = await service.client.run("go", tools=tools)
    await until(run, "run_suspended")
    await service.stop()
    clock.advance(24 * 3600)
    await service.start()
    assert (await until(run, "approval_decided")).verdict == pb.VERDICT_EXPIRED
    await run.result()
    assert (statuses(await check_session(service.client, run.session_id)), done) == (["blocked"], [])
