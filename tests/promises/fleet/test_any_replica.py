"""A run on one replica, with its readers and hosts on others. With no Temporal, a run executes where it starts."""

import asyncio

import pytest

from tests.support.events import of, replay, statuses, until
from tests.support.long_results import TEN_MB, answers, stored_bytes, table, total
from tests.support.promises import check_session
from tests.support.stores import open_database
from turnwire import Deny, ToolContext, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply
from turnwire_server.store.note_pb2 import Deliver, Note

pytestmark = pytest.mark.fleet
PAY = pb.Toolset(name="bank", tools=[pb.ToolDefinition(name="pay", input_schema_json='{"type":"object"}')])


async def host_stream(service, held=()):
    stream = service.client.stubs.tool.Host()
    await stream.write(pb.HostRequest(hello=pb.Hello(instance_id="host-1", held_tokens=held)))
    await stream.write(pb.HostRequest(register=PAY))
    return stream


async def next_frame(stream, name):
    while True:
        frame = await stream.read()
        if frame.calls:
            assert (name, len(frame.calls)) == ("call", 1), "the call was sent again"
            return frame.calls[0]
        if frame.WhichOneof("frame") == name:
            return getattr(frame, name)


def paid(token):
    return pb.HostRequest(results=[pb.CallResult(token=token, output=pb.ToolOutput(content=[pb.Block(text="paid")]))])


async def test_ten_megabytes_cross_to_a_hook_and_back_and_are_stored_once(serve, model, db):
    here, there = await serve(), await serve()
    text, expected = table(TEN_MB)
    seen = []

    def after(call, output):
        seen.append(call.tool_name)
        return output

    await there.client.host("books", [tool(lambda: text, name="export")], after_tool=after).start()
    model.script = [Call("export"), "done"]
    session_id = (await here.client.ask("Export.", toolsets=["books"])).session_id
    assert await answers(there.client, model, [total()], session_id) == [expected]
    assert seen == ["export"] and await stored_bytes(db) < 1.1 * len(text)


async def test_calls_hooks_and_progress_cross_whatever_their_size(serve, model):
    here, there = await serve(), await serve()
    large = "é" * 30_000
    model.script = [Call("measure", {"text": large}), Call("measure", {"text": "no"}), "done"]

    @tool
    async def measure(text: str, context: ToolContext) -> str:
        context.progress("measuring")
        return text

    def before(call):
        return Deny("too short") if call.arguments["text"] == "no" else None

    async with there.client.host("kit", [measure], before_tool=before, after_tool=lambda call, output: "seen"):
        run = await here.client.run("go", toolsets=["kit"])
        events = [event async for event in run]
    assert statuses(events) == ["ok", "blocked"]
    assert model.requests[1].results == ["seen"]
    assert [each.text for each in of(events, "tool_progress")] == ["measuring"]


async def test_an_abort_on_a_third_replica_reaches_the_tool(serve, model):
    here, there, third = [await serve("[timeouts]\ncancel = 30") for _ in range(3)]
    model.script, began, cancelled = [Call("wait", {})], asyncio.Event(), asyncio.Event()

    @tool(idempotent=True)
    async def wait() -> str:
        began.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async with there.client.host("kit", [wait]):
        run = await here.client.run("go", toolsets=["kit"])
        await began.wait()
        await third.client.send(pb.Command(run_id=run.run_id, abort=pb.Stop()))
        await cancelled.wait()
        assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert statuses(await check_session(third.client, run.session_id)) == ["aborted"]


async def test_a_reader_that_joins_mid_reply_gets_the_text_so_far_and_the_rest(serve, model):
    here, there = await serve(), await serve()
    gate, text = Gate(), " ".join(f"word{n}" for n in range(60))
    model.script = [Reply(text, delay=0.02, hold=gate)]
    run = await here.client.run("go")
    await until(run, "text_delta")

    async def read(watch):
        shown = ""
        while len(shown) < len(text):
            shown += (await until(watch, "text_delta")).text
        return shown

    async with there.client.watch(run.session_id) as first, there.client.watch(run.session_id) as second:
        shown = (await until(first, "text_delta")).text
        assert await read(second) == text
        while len(shown) < len(text):
            shown += (await until(first, "text_delta")).text
        assert shown == text
    gate.open()


@pytest.mark.parametrize("got_it", [True, False])
async def test_a_host_that_moves_is_sent_its_call_only_if_it_never_got_it(serve, model, got_it):
    here, first, second = [await serve("[timeouts]\nhost_reconnect = 3") for _ in range(3)]
    model.script = [Call("pay", {}), "done"]
    old = await host_stream(first)
    await next_frame(old, "toolset_ack")
    run = await here.client.run("go", toolsets=["bank"])
    call = await next_frame(old, "call")

    new = await host_stream(second, held=[call.token] * got_it)
    if got_it:
        await asyncio.sleep(3.5)  # Longer than the grace, which starts again while the host is heard of.
    else:
        assert await next_frame(new, "call") == call
    await new.write(paid(call.token))
    assert (await run.result()).text == "done"
    await new.write(pb.HostRequest(unregister="none"))
    while (await next_frame(new, "toolset_ack")).name != "none":
        pass
    assert statuses(await check_session(here.client, run.session_id)) == ["ok"]
    assert not isinstance(await old.read(), pb.HostResponse), "the dead stream was left open"


async def test_a_late_note_does_not_repeat_a_call_that_was_acked(serve, model, db):
    here, there = await serve(), await serve()
    model.script = [Call("pay", {}), Call("pay", {"second": True}), "done"]
    stream = await host_stream(there)
    await next_frame(stream, "toolset_ack")
    run = await here.client.run("go", toolsets=["bank"])
    first = await next_frame(stream, "call")
    await stream.write(paid(first.token))
    second = await next_frame(stream, "call")

    slow = await open_database(db)
    await anext(slow.foreign_appends())  # This opens its bus.
    for call, cancel in ((first, False), (second, True)):
        deliver = Deliver(call=call, cancel=cancel)
        slow.bus.send(Note(tenant="default", executor="local/host-1", subject=call.token, deliver=deliver))
    assert await next_frame(stream, "cancel") == second.token
    await slow.close()
    await stream.write(paid(second.token))
    await run.result()
    await stream.write(pb.HostRequest(unregister="bank"))
    await next_frame(stream, "toolset_ack")


async def test_a_call_whose_host_is_gone_from_every_replica_is_unknown(serve, model):
    here, there = [await serve("[timeouts]\nhost_reconnect = 1") for _ in range(2)]
    model.script = [Call("pay", {}), "done"]
    stream = await host_stream(there)
    await next_frame(stream, "toolset_ack")
    run = await here.client.run("go", toolsets=["bank"])
    await next_frame(stream, "call")
    stream.cancel()
    await run.result()
    assert statuses(await replay(here.client, run.session_id)) == ["unknown"]


async def test_events_cross_even_if_every_note_is_lost(serve, model, monkeypatch):
    monkeypatch.setattr("turnwire_server.store.databases.bus.Bus.send", lambda *_: None)
    here, there, gate = await serve(), await serve(), Gate()
    model.script = [Reply("never finished", hold=gate)]
    ack = await here.client.start("go")
    await gate.reached()
    run = await there.client.attach(ack.run_id)
    await run.abort()
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
