"""Idle streams carry empty frames, and the SDK gets through a proxy that cuts what is idle."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from turnwire import Client, TurnwireError
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply

FAST = "[timeouts]\nheartbeat = 0.001"


async def until_empty(stream):
    while (await stream.read()).ListFields():
        pass


async def test_each_kind_of_stream_gets_heartbeats_but_none_before_its_ack(serve, model):
    model.script = [Reply("done", hold=(gate := Gate()))]
    stubs = (await serve(FAST)).client.stubs
    host = stubs.tool.Host()
    await host.write(pb.HostRequest(hello=pb.Hello(instance_id="one")))
    run = stubs.agent.Run()
    await run.write(pb.RunRequest(start=pb.Start(input=[pb.Block(text="go")])))
    [ack] = (await run.read()).acks
    await gate.reached()
    watch = stubs.agent.Watch(pb.WatchRequest(session_id=ack.session_id))
    for stream in (run, run, watch, watch):
        await until_empty(stream)
    await host.write(pb.HostRequest(register=pb.Toolset(name="tools")))
    assert (await host.read()).toolset_ack.name == "tools"
    await until_empty(host)
    gate.open()
    while await run.read() is not grpc.aio.EOF:
        pass
    assert await run.code() == grpc.StatusCode.OK
    host.cancel()


async def test_a_watch_with_nothing_to_send_soon_shows_that_the_server_is_there(serve, model):
    model.script = ["done"]
    client = (await serve("[timeouts]\nheartbeat = 3600")).client
    run = await client.run("go")
    [*_, last] = [event async for event in run]
    watch = client.stubs.agent.Watch(pb.WatchRequest(session_id=run.session_id, after_sequence=last.sequence))
    assert await watch.read() == pb.WatchResponse()


async def test_the_sdk_shows_nothing_of_heartbeats(serve, model):
    async def slow() -> str:
        await asyncio.sleep(0.05)
        return "slept"

    model.script = [Call("slow"), "done"]
    run = await (await serve(FAST)).client.run("go", tools=[slow])
    sequences = [event.sequence async for event in run if event.sequence]
    assert sequences == list(range(1, len(sequences) + 1))
    assert (await run.result()).text == "done"


class CuttingProxy(grpc.GenericRpcHandler):
    """Passes calls on, and ends each shared stream that is slow with `code` and no reason, as a proxy does."""

    def __init__(self, upstream, code):
        self.upstream = upstream
        self.code = code
        self.cuts = asyncio.Queue()

    def service(self, details):
        async def forward(requests, context):
            seconds = 0.2 if details.method.endswith("Multiplex") else None
            sent = requests if seconds else await context.read()
            shape = self.upstream.stream_stream if seconds else self.upstream.unary_stream
            try:
                async for frame in shape(details.method)(sent, timeout=seconds):
                    await context.write(frame)
            except grpc.aio.AioRpcError as error:
                if error.trailing_metadata():
                    await context.abort(error.code(), error.details(), tuple(error.trailing_metadata()))
                self.cuts.put_nowait(details.method)
                await context.abort(self.code, "the proxy gave up")

        return grpc.stream_stream_rpc_method_handler(forward)


@asynccontextmanager
async def behind_a_proxy(service, code):
    async with grpc.aio.insecure_channel(service.address) as upstream:
        server = grpc.aio.server(handlers=[proxy := CuttingProxy(upstream, grpc.StatusCode[code])])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with Client(f"127.0.0.1:{port}", reconnect_timeout=0.05) as client:
            yield proxy, client
        await server.stop(None)


@pytest.mark.parametrize("code", ["INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED"])
async def test_an_ask_that_is_cut_for_longer_than_the_reconnect_timeout_runs_once(serve, model, code):
    model.script = [Reply("done", hold=(gate := Gate()))]
    async with behind_a_proxy(await serve(), code) as (proxy, client):
        asking = asyncio.create_task(client.ask("go"))
        for _ in range(3):
            await proxy.cuts.get()
        gate.open()
        assert (await asking).text == "done"
        assert len([run async for run in client.list_runs()]) == 1


async def test_a_proxy_with_no_server_behind_it_is_an_outage(serve):
    service = await serve()
    async with behind_a_proxy(service, "INTERNAL") as (_, client):
        await service.stop()
        with pytest.raises(TurnwireError) as caught:
            await client.ask("go")
        assert caught.value.reason == "UNREACHABLE"
