"""The Run stream through the raw stub, as a client in another language uses it."""

import asyncio

import grpc
import pytest

from tests.support.clock import ManualClock
from tests.support.events import kind, of, replay, until
from tests.support.gating import Till, blocks, refused
from turnwire import Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply
from turnwire.v1.agent_service_pb2_grpc import AgentServiceStub
from turnwire_server.store import runs
from turnwire_server.store.log import Log


class Stream:
    def __init__(self, stub):
        self.call, self.acks, self.events, self._sent = stub.Run(), [], [], 0

    async def send(self, **frame):
        """Returns the frame's ack."""
        await self.call.write(pb.RunRequest(**frame))
        self._sent += 1
        await self.read(lambda: len(self.acks) == self._sent)
        return self.acks[-1]

    async def read(self, enough=lambda: False):
        while not enough() and (frame := await self.call.read()) is not grpc.aio.EOF:
            self.acks += frame.acks
            self.events += frame.events


async def test_each_frame_gets_one_ack_in_order_and_a_refusal_leaves_the_stream_open(client, model):
    gate, till, stream = Gate(), Till(tier=Tier.ALWAYS_CONFIRM), Stream(client.stubs.agent)
    model.script = [Reply("one", hold=gate), Call("pay"), "three", "four"]
    await client.host("shop", [till.tool]).start()
    started = await stream.send(start={"request_id": "s", "input": blocks("go"), "agent": {"toolsets": ["shop"]}})
    await gate.reached()
    steer = {"request_id": "a", "steer": {"content": blocks("left")}}
    first = await stream.send(command=steer)
    assert (first.request_id, first.run_id, first.session_id) == ("a", started.run_id, started.session_id)
    assert await stream.send(command=steer) == first
    for frame, reason in (
        ({"command": {"request_id": "a", "abort": {}}}, "REQUEST_ID_REUSED"),
        ({"command": {"run_id": "run_gone", "abort": {}}}, "RUN_NOT_FOUND"),
        ({"command": {"decide": {"approval_id": "apr_gone"}}}, "APPROVAL_NOT_FOUND"),
        ({"command": {}}, "INVALID_FIELD"),
        ({"start": {}}, "INVALID_FIELD"),
        ({}, "INVALID_FIELD"),
    ):
        assert (await stream.send(**frame)).error.reason == reason
    later = await stream.send(command={"follow_up": {"content": blocks("then")}})
    await stream.send(command={"append_message": {"label": "ui", "content": blocks("hidden")}})
    gate.open()
    await stream.read(lambda: of(stream.events, "approval_requested"))
    [approval] = of(stream.events, "approval_requested")
    await stream.send(command={"decide": {"approval_id": approval.approval_id, "approve": True}})
    await stream.read()

    assert (await stream.call.code(), stream.events[-1].run_ended.text) == (grpc.StatusCode.OK, "four")
    assert [each.input_id for each in of(stream.events, "input_applied")] == [first.input_id, later.input_id]
    stored = await replay(client, started.session_id)
    assert [event for event in stream.events if event.sequence] == stored
    assert stored[first.after_sequence].input_queued.input_id == first.input_id
    with refused("FAILED_PRECONDITION", "has ended"):
        await client.send(pb.Command(run_id=started.run_id, abort=pb.Stop()))


async def test_commands_that_race_the_end_are_in_the_log_exactly_if_acknowledged(client, model):
    model.script = lambda request: Reply("a few words", hold=Gate())
    notes = [pb.RunRequest(command={"append_message": {"label": str(n), "content": blocks("a")}}) for n in range(40)]
    frames = [
        pb.RunRequest(start={"input": blocks("go")}),
        *notes[:20],
        pb.RunRequest(command={"abort": {}}),
        *notes[20:],
    ]
    call = client.stubs.agent.Run(frames)
    acks = [ack async for frame in call for ack in frame.acks]
    accepted = [
        sent.command.append_message.label for sent, ack in zip(frames, acks, strict=False) if not ack.error.code
    ]
    stored = [
        each.label for each in of(await replay(client, acks[0].session_id), "message_added") if each.label.isdigit()
    ]
    assert stored == [label for label in accepted if label]
    assert len(stored) >= 20


async def test_a_stream_skips_other_runs_events_and_can_attach_at_any_cursor(client, model):
    gate = Gate()
    model.script = [Reply("one", hold=gate), "two"]
    first, stream = await client.run("go"), Stream(client.stubs.agent)
    ack = await stream.send(
        start={"session_id": first.session_id, "input": blocks("next"), "on_busy": pb.ON_BUSY_QUEUE}
    )
    gate.open()
    await stream.read()
    stored = await replay(client, first.session_id)
    assert [event for event in stream.events if event.sequence] == [
        each for each in stored if each.run_id == ack.run_id
    ]
    for cursor in range(len(stored) + 1):
        again = Stream(client.stubs.agent)
        await again.send(attach={"run_id": first.run_id, "after_sequence": cursor})
        await again.read()
        assert again.events == [event for event in stored[cursor:] if event.run_id == first.run_id]


async def test_a_repeated_start_gets_the_first_answer_even_at_the_same_moment(client, model):
    model.script = ["once"]
    request = pb.AskRequest(start={"request_id": "same", "input": blocks("go")})
    answers = await asyncio.gather(*(client.stubs.agent.Ask(request) for _ in range(5)))
    assert answers == [await client.stubs.agent.Ask(request)] * 5
    assert (answers[0].text, len(model.requests)) == ("once", 1)
    with refused("ALREADY_EXISTS", "different request", "request_id"):
        await client.ask("something else", request_id="same")


async def test_only_the_loss_of_the_keeping_stream_aborts_a_run(serve, model):
    client, gate = (await serve("[timeouts]\ndisconnect = 0.05")).client, Gate()
    model.script = lambda request: Reply("done", hold=gate)
    keeping = {"on_disconnect": pb.ON_DISCONNECT_ABORT}
    plain, half_closed, replaced, lost, heir = (Stream(client.stubs.agent) for _ in range(5))
    for stream, options in ((plain, {}), (half_closed, keeping), (replaced, keeping), (lost, keeping)):
        await stream.send(start={"input": blocks("go"), **options})
    await half_closed.call.done_writing()
    await heir.send(attach={"run_id": replaced.acks[0].run_id, **keeping})
    for stream in (plain, replaced, lost):
        stream.call.cancel()

    async def ending(stream):
        return (await (await client.attach(stream.acks[0].run_id)).result()).receipt.stop_reason

    assert await ending(lost) == pb.STOP_REASON_ABORTED
    gate.open()
    assert [await ending(each) for each in (plain, half_closed, replaced)] == [pb.STOP_REASON_COMPLETED] * 3


async def test_a_keeping_stream_that_breaks_before_its_ack_still_aborts_its_run(serve, model, monkeypatch):
    client, saving, broken, save = (
        (await serve("[timeouts]\ndisconnect = 0.01")).client,
        asyncio.Queue(),
        asyncio.Event(),
        runs.save,
    )
    model.script = lambda request: Reply("never", hold=Gate())

    async def slow_save(connection, tenant, run, *times):
        saving.put_nowait(run.id)
        await broken.wait()
        await save(connection, tenant, run, *times)

    monkeypatch.setattr(runs, "save", slow_save)
    call = client.stubs.agent.Run(
        [pb.RunRequest(start={"input": blocks("go"), "on_disconnect": pb.ON_DISCONNECT_ABORT})]
    )
    run_id = await saving.get()
    call.cancel()
    await client.list_kill_switches()  # On the same connection, so the server has heard by now.
    broken.set()
    await client.set_kill_switch("a write that comes after the run's")
    assert (await (await client.attach(run_id)).result()).receipt.stop_reason == pb.STOP_REASON_ABORTED


async def test_a_drain_is_no_disconnect(serve):
    service, till = await serve("[timeouts]\ndisconnect = 0.001"), Till(tier=Tier.ALWAYS_CONFIRM)
    stream = Stream(service.client.stubs.agent)
    waiting = await service.client.invoke("pay", tools=[till.tool])
    await stream.send(attach={"run_id": waiting.run_id, "on_disconnect": pb.ON_DISCONNECT_ABORT})
    await service.restart()
    with refused("UNAVAILABLE", "shutting down"):
        await stream.read()
    await service.client.approve(waiting.pending_approvals[0].approval_id)
    assert (await service.client.wait(waiting)).text == "paid"


async def test_a_request_id_is_kept_for_a_day(serve):
    service = await serve(clock=(clock := ManualClock()))

    async def run_id_after(seconds):
        clock.advance(seconds)
        await service.restart()  # A server tidies as it starts,
        await service.client.set_kill_switch("a")  # and this write comes after that.
        return (await service.client.invoke("todo", builtin_tools=["todo"], request_id="same")).run_id

    assert await run_id_after(0) == await run_id_after(24 * 3600 - 1) != await run_id_after(2)


async def test_a_stopped_reader_holds_up_no_run_and_then_catches_up(serve, model):
    service, gate = await serve('scan_input = "off"'), Gate()
    model.script = [Reply("done", hold=gate)]
    # A fixed, small window, so that the server's writes really block.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with grpc.aio.insecure_channel(service.address, options) as channel:
        stopped = Stream(AgentServiceStub(channel))
        ack = await stopped.send(start={"input": blocks("go")})
        run = await service.client.attach(ack.run_id)
        for _ in range(40):
            await run.append_message("a" * 200_000)
        gate.open()
        assert (await until(run, "run_ended")).text == "done"
        assert not stopped.call.done()
        await stopped.read()
    assert [event for event in stopped.events if event.sequence] == await replay(service.client, ack.session_id)


@pytest.mark.parametrize("fault", [asyncio.CancelledError, KeyError])
async def test_a_fault_in_a_handler_always_gives_a_status_or_an_ack(client, model, monkeypatch, caplog, fault):
    gate, stream = Gate(), Stream(client.stubs.agent)
    model.script = [Reply("done", hold=gate)]
    ack = await stream.send(start={"input": blocks("go")})

    async def broken(*_):
        raise fault("a secret")

    with monkeypatch.context() as patch:
        patch.setattr(runs, "get", broken)
        patch.setattr("turnwire_server.store.toolsets.register", broken)
        for calling in (client.get_run(ack.run_id), client.attach(ack.run_id), client.host("shop").start()):
            with refused("INTERNAL", f"({fault.__name__}); its log has the details"):
                await calling
        assert (await stream.send(command={"abort": {}})).error.reason == "INTERNAL"
    assert not (await stream.send(command={"pause": {}})).error.code
    gate.open()
    await stream.read()
    assert kind(stream.events[-1]) == "run_ended"
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [fault] * 4
    caplog.clear()


async def test_an_ask_that_joins_a_run_learns_its_waits_without_rereading_it(client, model, monkeypatch):
    finished = asyncio.Event()

    @tool(tier=Tier.READ_ONLY)
    async def search() -> str:
        await finished.wait()
        return "found"

    model.script = [Reply(calls=[Call("locate"), Call("search")])]
    run = await client.run(
        "go", tools=[search], deferred_tools=[pb.ToolDefinition(name="locate", tier=pb.TIER_READ_ONLY)]
    )
    await until(run, "call_waiting")
    earlier = (await client.get_session(run.session_id)).last_sequence
    read, cursors = Log.read, []

    async def recording(log, key, after, *arguments, **options):
        cursors.append(after)
        return await read(log, key, after, *arguments, **options)

    monkeypatch.setattr(Log, "read", recording)
    asking = asyncio.create_task(client.ask("and then?", session_id=run.session_id, on_busy="aside"))
    await until(run, "input_queued")
    finished.set()
    assert [call.tool_name for call in (await asking).pending_calls] == ["locate"]
    assert [cursor for cursor in cursors if cursor < earlier] == []
