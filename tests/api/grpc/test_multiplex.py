"""What the shared stream promises: its RPCs neither wait for each other nor share each other's fate."""

import asyncio
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from contextvars import ContextVar

import grpc
import pytest

from tests.support.events import replay, until
from tests.support.gating import blocks, principal, refused
from tests.support.servers import Service
from turnwire import Client, _multiplex
from turnwire import v1 as pb
from turnwire._wire import path_of
from turnwire.testing import Gate, Reply
from turnwire.v1.multiplex_service_pb2_grpc import MultiplexServiceStub
from turnwire_server.api.grpc import multiplex
from turnwire_server.api.grpc.multiplex import FRAME_BYTES, WINDOW_BYTES
from turnwire_server.commands import live_runs
from turnwire_server.config import load_config

ROOMY = 'scan_input = "off"\n[models."scripted:m"]\ncontext_window = 100_000_000'


class RawStream:
    """One call of Multiplex. Its channel has gRPC's default limit, so a frame over 4 MiB fails the test."""

    def __init__(self, call):
        self.call = call
        self.frames, self.ends = [], {}
        self.responses, self.bytes = defaultdict(list), Counter()

    async def send(self, *parts):
        await self.call.write(pb.MultiplexRequest(parts=parts))

    async def read_until(self, is_done, taking=()):
        while not is_done():
            self.frames.append(frame := await self.call.read())
            for part in frame.parts:
                self.responses[part.id].append(part.response)
                self.bytes[part.id] += len(part.response)
                if part.ended:
                    self.ends[part.id] = part.error
                elif part.id in taking:
                    await self.send({"id": part.id, "taken_bytes": len(part.response)})

    async def finish(self, *ids):
        """The reasons with which these RPCs end."""
        await self.read_until(lambda: self.ends.keys() >= set(ids), taking=ids)
        return [self.ends[each].reason for each in ids]


@asynccontextmanager
async def raw_stream(service):
    async with grpc.aio.insecure_channel(service.address) as channel:
        stream = RawStream(MultiplexServiceStub(channel).Multiplex())
        assert await stream.call.read() == pb.MultiplexResponse()
        yield stream


def begin(rpc_id, message, **changes):
    return {"id": rpc_id, "begin": {"method": path_of(type(message)), "request": message.SerializeToString()} | changes}


def ask(text="go"):
    return pb.AskRequest(start={"input": blocks(text)})


class Balancer(grpc.GenericRpcHandler):
    """Passes each new call to `upstream`, as nginx does, and notes its name."""

    def __init__(self, upstream):
        self.upstream = upstream
        self.names = []
        self.calls = []
        self.silenced = []
        self.headers = None
        """They replace the caller's."""
        self.lacks_multiplex = False

    def service(self, details):
        self.names.append(details.method.rpartition("/")[2])

        async def forward(requests, context):
            async with grpc.aio.insecure_channel(self.upstream.address) as channel:
                headers = self.headers or [each for each in details.invocation_metadata if each[0] == "authorization"]
                self.calls.append(call := channel.stream_stream(details.method)(requests, metadata=headers))
                try:
                    async for frame in call:
                        if call not in self.silenced:
                            await context.write(frame)
                except grpc.aio.AioRpcError as error:
                    await context.abort(error.code(), error.details(), tuple(error.trailing_metadata()))
                except asyncio.CancelledError:
                    await context.abort(grpc.StatusCode.UNAVAILABLE, "cut")

        return None if self.lacks_multiplex else grpc.stream_stream_rpc_method_handler(forward)


@asynccontextmanager
async def balanced(service, **options):
    server = grpc.aio.server(handlers=[balancer := Balancer(service)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with Client(f"127.0.0.1:{port}", **options) as client:
            yield balancer, client
    finally:
        await server.stop(None)


def held_unless_quick(gate):
    return lambda request: "quick" if request.last_text == "quick" else Reply("held", hold=gate)


async def test_a_run_and_a_watch_that_are_not_read_get_their_window_and_delay_no_other(serve, model):
    service, model.script = await serve(ROOMY), held_unless_quick(gate := Gate())
    run = await service.client.run("go")
    for _ in range(20):
        await run.append_message("a" * 100_000)
    watch = pb.WatchRequest(session_id=run.session_id)
    whole = pb.WatchRequest(session_id=run.session_id, stop_at_end=True)
    async with raw_stream(service) as stream:
        await stream.send(begin(1, pb.RunRequest(attach={"run_id": run.run_id})), begin(2, watch))
        await stream.read_until(lambda: min(stream.bytes[1], stream.bytes[2]) >= WINDOW_BYTES)
        held = stream.bytes[1], stream.bytes[2]
        await stream.send(begin(3, ask("quick")), begin(4, whole))
        assert await stream.finish(3, 4) == ["", ""]
        assert (stream.bytes[1], stream.bytes[2]) == held
        assert max(held) < 2 * WINDOW_BYTES < 2_000_000 < stream.bytes[4]

        gate.open()
        await stream.send({"id": 1, "taken_bytes": held[0]})
        assert await stream.finish(1) == [""]
    events = [event for data in stream.responses[1] for event in pb.RunResponse.FromString(data).events]
    async with service.client.watch(run.session_id) as unread:
        await anext(unread)
        assert [event for event in events if event.sequence] == await replay(service.client, run.session_id)


async def test_text_that_streams_to_a_run_that_is_not_read_stops_at_its_window(serve, model, monkeypatch):
    monkeypatch.setattr(multiplex, "WINDOW_BYTES", 2000)
    service, text, gate = await serve(), "word " * 200, Gate()
    model.script = lambda request: Reply(text, delay=0.001, hold=gate)

    def shown(rpc_id):
        frames = map(pb.RunResponse.FromString, stream.responses[rpc_id])
        return "".join(event.text_delta.text for frame in frames for event in frame.events)

    async with raw_stream(service) as stream:
        start = pb.RunRequest(start={"input": blocks("go"), "merge_deltas_ms": 0, "request_id": "once"})
        await stream.send(begin(1, start))
        await stream.read_until(lambda: shown(1))
        await stream.send(begin(2, start))
        await stream.read_until(lambda: shown(2) == text, taking=[2])
        assert stream.bytes[1] - len(stream.responses[1][-1]) < 2000

        gate.open()
        await stream.send({"id": 1, "taken_bytes": stream.bytes[1]})
        assert await stream.finish(1) == [""]
    assert shown(1) == text


@pytest.mark.slow
async def test_a_long_replay_does_not_starve_a_live_run(serve, model, monkeypatch):
    client, model.script = (await serve(ROOMY)).client, held_unless_quick(gate := Gate())
    long, run = await client.run("go"), await client.run("go")
    # Real steps would take a minute to log as many.
    monkeypatch.setattr(live_runs, "append_message", lambda tx, *_: [tx.warn("filler") for _ in range(500)])
    for _ in range(200):
        await long.append_message("more")
    await long.abort()
    await long.result()
    watch = client.watch(long.session_id, stop_at_end=True)
    await anext(watch)

    async def cursor_at_the_runs_end():
        gate.open()
        await until(run, "run_ended")
        return watch.cursor

    ending = asyncio.create_task(cursor_at_the_runs_end())
    assert len([event async for event in watch]) > 100_000
    assert await ending < 50_000


async def test_responses_and_refusals_that_are_ready_together_keep_their_frames_small(serve, model):
    service, model.script = await serve(ROOMY), held_unless_quick(Gate())
    run, watches = await service.client.run("go"), range(8)
    async with raw_stream(service) as stream:
        await stream.send(*(begin(each, pb.WatchRequest(session_id=run.session_id)) for each in watches))
        await stream.read_until(lambda: len(stream.responses) == len(watches))
        await run.append_message("a" * 1_000_000)
        await stream.read_until(lambda: min(stream.bytes.values()) > 1_000_000)
        await stream.send(*(begin(each, ask(), method="\0" * 200) for each in range(10, 1010)))
        assert set(await stream.finish(*range(10, 1010))) == {"UNKNOWN_RPC"}
    await run.abort()
    assert max(frame.ByteSize() for frame in stream.frames if len(frame.parts) > 1) < 1.1 * FRAME_BYTES


async def test_a_refusal_or_a_cancel_ends_only_its_own_rpc(serve, model):
    service, model.script = await serve(), held_unless_quick(gate := Gate())
    async with raw_stream(service) as stream:
        await stream.send(begin(1, ask()), begin(2, ask()))
        await gate.reached()
        await stream.send(
            {"id": 2, "cancel": True},
            {"id": 99, "cancel": True},
            begin(3, pb.WatchRequest(session_id="ses_none")),
            begin(4, pb.HostRequest()),
            begin(5, ask(), request=b"\xff"),
            begin(6, ask(), metadata={"baggage": "a" * 40_000}),
            begin(7, ask(), metadata={str(key): "" for key in range(201)}),
        )
        reasons = ["SESSION_NOT_FOUND", "UNKNOWN_RPC", "INVALID_FIELD", "LIMIT_EXCEEDED", "LIMIT_EXCEEDED"]
        assert await stream.finish(3, 4, 5, 6, 7) == reasons
        gate.open()
        assert await stream.finish(1) == [""]
        await stream.send(begin(8, ask("quick")))
        await stream.finish(8)
    assert (pb.AskResponse.FromString(*stream.responses[1]).text, 2 in stream.ends) == ("held", False)


async def test_a_malformed_frame_ends_the_stream_and_says_why(serve):
    service = await serve()
    for frame, code, words in (
        (pb.MultiplexRequest(parts=[begin(1, ask())] * 2), "INVALID_ARGUMENT", "has already begun"),
        (pb.MultiplexRequest(parts=[{}] * 1001), "RESOURCE_EXHAUSTED", "1000 parts"),
        (pb.MultiplexRequest(parts=[begin(1, ask("a" * (2 << 20)))]), "RESOURCE_EXHAUSTED", "2 MiB"),
    ):
        async with raw_stream(service) as stream:
            await stream.call.write(frame)
            with refused(code, words):
                await stream.call.read()


async def test_only_a_large_request_has_an_rpc_of_its_own(serve, model):
    model.script = held_unless_quick(Gate())
    async with balanced(await serve(ROOMY)) as (balancer, client):
        run = await client.run("go")
        await run.append_message("a" * ((1 << 20) - 200))
        await client.ask("quick")
        await client.invoke("todo", builtin_tools=["todo"])
        await replay(client, (await client.start("quick")).session_id)
        assert balancer.names == ["Multiplex"]
        await run.append_message("a" * (1 << 20))
        await run.abort()
        assert (await run.result()).stop_reason == "aborted"
        assert balancer.names == ["Multiplex", "Send"]


@pytest.mark.parametrize("fault", ["cut", "silence"])
async def test_a_break_attaches_every_run_again(serve, model, monkeypatch, fault):
    monkeypatch.setattr(_multiplex, "CHECK_SECONDS", 0.1 if fault == "silence" else 600)
    model.script = held_unless_quick(gate := Gate())
    async with balanced(await serve()) as (balancer, client):
        asking = asyncio.create_task(client.ask("go"))
        runs = [await client.run("go", on_disconnect="abort") for _ in range(5)]
        if fault == "cut":
            balancer.calls[-1].cancel()
        else:
            balancer.silenced += balancer.calls
        gate.open()
        for run in runs:
            assert [event async for event in run if event.sequence] == await replay(client, run.session_id)
            assert (await run.result()).text == "held"
        assert ((await asking).text, len(model.requests)) == ("held", 6)


async def test_a_drain_lets_open_rpcs_finish_and_sends_new_ones_elsewhere(serve, model, tmp_path):
    old, model.script = await serve(), held_unless_quick(gate := Gate())
    async with Service(old.config, tmp_path / "other.db") as new, balanced(old) as (balancer, client):
        run = await client.run("go")
        await gate.reached()
        balancer.upstream = new  # It has no such run, so this one can end only on the stream that it has.
        stopping = asyncio.create_task(old.stop())
        with refused("UNAVAILABLE"):
            while True:
                await old.client.stubs.agent.ListAgents(pb.ListAgentsRequest())
        elsewhere = await client.ask("quick")
        assert [each.run_id async for each in new.client.list_runs()] == [elsewhere.run_id]
        gate.open()
        assert (await run.result()).text == "held"
        await stopping


async def test_each_rpc_has_its_own_tasks_token_and_outlives_the_streams(serve, model):
    service, token = await serve(principal("ann") + principal("bob"), token="bob"), ContextVar("token")
    model.script = held_unless_quick(gate := Gate())

    async def run_as(name):
        token.set(name)
        return await client.run("go")

    async with Client(service.address, token=token.get) as client:
        anns, bobs = [await asyncio.create_task(run_as(name)) for name in ("ann", "bob")]
        with refused("UNAUTHENTICATED", "not valid"):
            await asyncio.create_task(run_as("nobody"))
        assert [(await service.client.get_run(run.run_id)).principal for run in (anns, bobs)] == ["ann", "bob"]
        service.config.write_text(service.config.read_text().replace(principal("ann"), ""))
        service.server.reload(lambda: load_config(service.config))
        with refused("UNAUTHENTICATED", "revoked"):
            await anns.result()
        gate.open()
        assert (await bobs.result()).text == "held"


async def test_a_gateway_may_replace_the_token(serve):
    async with balanced(await serve(principal("inner")), token="outer") as (balancer, client):
        balancer.headers = [("authorization", "Bearer inner")]
        result = await client.invoke("todo", builtin_tools=["todo"])
        assert (await client.get_run(result.run_id)).principal == "inner"


async def test_a_stream_stays_open_only_while_it_is_used(serve, model, monkeypatch):
    monkeypatch.setattr(_multiplex, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(_multiplex, "MAX_SILENT_CHECKS", 10_000)
    model.script = held_unless_quick(None)
    async with balanced(await serve()) as (balancer, client):
        for _ in range(2):
            assert (await client.ask("quick")).text == "quick"
            assert await balancer.calls[-1].code() == grpc.StatusCode.CANCELLED
        assert balancer.names == ["Multiplex"] * 2


async def test_a_server_with_no_shared_stream_is_to_be_upgraded(serve):
    async with balanced(await serve()) as (balancer, client):
        balancer.lacks_multiplex = True
        with refused("UNIMPLEMENTED", "upgrade the server"):
            await client.ask("go")


async def test_closing_ends_a_request_whose_stream_has_not_yet_opened(client):
    asking = asyncio.create_task(client.ask("go"))
    await asyncio.sleep(0)
    await client.close()
    with refused("CANCELLED", "closed"):
        await asking
