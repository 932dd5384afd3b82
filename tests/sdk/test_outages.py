"""Both streams, through a cut connection and a killed server."""

import asyncio
import threading
from contextlib import suppress

import pytest

from turnwire import ToolContext, TurnwireError
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply

pytestmark = pytest.mark.slow


class Cable:
    """Relays TCP to the server, and can drop every connection."""

    def __init__(self, target):
        self.target = target.rsplit(":", 1)
        self.writers = []

    async def relay(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*self.target)
        self.writers += [writer, far_writer]
        await asyncio.gather(self.copy(reader, far_writer), self.copy(far_reader, writer))

    async def copy(self, reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    def cut(self):
        for writer in self.writers:
            writer.transport.abort()


@pytest.fixture
async def cable(server):
    cable = Cable(server.address)
    async with await asyncio.start_server(cable.relay, "127.0.0.1", 0) as listener:
        cable.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield cable
        cable.cut()


async def test_a_cut_in_mid_reply_shows_no_text_twice(cable, connect, model):
    gate, last = Gate(), Gate()
    model.script = [Reply("안녕하세요, 세계", hold=gate), Reply("!", hold=last)]
    run = await connect(cable.address).run("Hi", on_disconnect="abort")
    text = ""
    async for event in run:
        text += event.text_delta.text
        if event.HasField("text_delta") and text == "안녕하세요, 세계":
            cable.cut()
            await run.follow_up("More")
        elif event.HasField("input_queued"):  # So the new stream is open, and has replayed the text so far.
            gate.open()
        elif text.endswith("!"):
            last.open()
    assert text == "안녕하세요, 세계!"
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_COMPLETED


@pytest.mark.parametrize("connect", ["async"], indirect=True)  # Two starts of a process are slow, so once only.
async def test_a_tool_that_finishes_while_the_server_is_dead_runs_once(spawn, connect, model):
    release, payments = threading.Event(), []

    def pay(context: ToolContext):
        payments.append(context.call_id)
        context.progress("paying")
        release.wait(30)
        return "paid"

    model.script = [Call("pay"), "done"]
    server = await spawn()
    client = connect(server.address)
    run = await client.run("Pay", tools=[pay])
    watch = client.watch(run.session_id)
    watched, seen = [await anext(watch)], []
    async for event in run:
        seen.append(event)
        if event.HasField("tool_progress"):
            await server.kill()
            release.set()
            noting = asyncio.create_task(client.get_run(run.run_id))
            await server.start()
    while not watched[-1].HasField("run_ended"):
        watched.append(await anext(watch))

    assert (await noting).run_id == run.run_id
    assert len(payments) == 1
    assert model.requests[-1].results == ["paid"]
    for events in (seen, watched):
        assert [event.sequence for event in events if event.sequence] == list(range(1, run.cursor + 1))


async def test_an_ask_waits_through_a_restart(serve, connect, model):
    gate = Gate()
    model.script = [Reply("lost", hold=gate), "kept"]
    server = await serve("[timeouts]\ndrain = 0.01")
    client = connect(server.address)
    asking = asyncio.create_task(client.ask("Hi"))
    await gate.reached()
    await server.restart()
    assert (await asking).text == "kept"
    assert len([run async for run in client.list_runs()]) == 1


async def test_an_outage_past_the_timeout_is_an_error(serve, connect, model):
    model.script = [Reply("never", hold=Gate())]
    server = await serve("[timeouts]\ndrain = 0.01")
    run = await connect(server.address, reconnect_timeout=0.2).run("Hi")
    await server.stop()
    with pytest.raises(TurnwireError, match=server.address) as caught:
        await run.result()
    assert caught.value.reason == "UNREACHABLE"
