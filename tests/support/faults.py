"""Ways to make things go wrong: a host that attests what it likes, and a server that dies at a chosen write."""

import asyncio

import grpc

from tests.support.events import kind
from turnwire import v1 as pb
from turnwire.stubs import AsyncStubs
from turnwire_server.store.log import Log
from turnwire_server.util.errors import StoreUnavailable

LEASE = 5
"""The default, in seconds."""
QUICK_STOP = "[timeouts]\ndrain = 0.001\ncancel = 0.05\n"


class RawHost:
    """Serves the toolset "bank" frame by frame: `pay` is not idempotent, and `read` is."""

    def __init__(self, address, instance="first", token=None, **definition):
        self._metadata = [("authorization", f"Bearer {token}")] if token else []
        self._address, self._instance, self._channel = address, instance, None
        pay = pb.ToolDefinition(name="pay", **definition)
        self.toolset = pb.Toolset(
            name="bank", tools=[pay, pb.ToolDefinition(name="read", idempotent=True, **definition)]
        )
        self.calls, self.acked = [], []

    async def connect(self, held=()):
        await self.drop()
        self._channel = grpc.aio.insecure_channel(self._address, [("grpc.use_local_subchannel_pool", 1)])
        self._stream, self._unread = AsyncStubs(self._channel).tool.Host(metadata=self._metadata), []
        await self.send(hello=pb.Hello(instance_id=self._instance, held_tokens=held))
        await self.send(register=self.toolset)
        assert not (await self.next("toolset_ack")).HasField("error")
        return self

    async def drop(self):
        if self._channel is not None:
            await self._channel.close()

    async def hang_up(self):
        """Close this half of the stream, and wait until the server has seen that."""
        await self._stream.done_writing()
        while (frame := await self._stream.read()) is not grpc.aio.EOF:
            self.calls += frame.calls

    def unread(self, name):
        return [body for each, body in self._unread if each == name]

    async def send(self, **frame):
        await self._stream.write(pb.HostRequest(**frame))

    async def answer(self, call, text="done"):
        await self.send(results=[pb.CallResult(token=call.token, output=pb.ToolOutput(content=[pb.Block(text=text)]))])

    async def next(self, name):
        """The next call, or the body of the next frame of another kind."""
        while not (found := [each for each in self._unread if each[0] == name]):
            await self._read()
        self._unread.remove(found[0])
        return found[0][1]

    async def ack_of(self, call, times=1):
        while self.acked.count(call.token) < times:
            await self._read()

    async def held_after_goodbye(self, call):
        """Read to the stream's end, and say which tokens an honest host would then name."""
        try:
            while True:
                await self._read()
        except grpc.aio.AioRpcError:
            return [] if call.token in self.acked else [call.token]

    async def _read(self):
        frame = await asyncio.wait_for(self._stream.read(), 30)
        self._unread += [("call", call) for call in frame.calls]
        if name := frame.WhichOneof("frame"):
            self._unread.append((name, getattr(frame, name)))
        self.acked += frame.acked_tokens
        self.calls += frame.calls


class Crash:
    """Ends a server's writing for good, just before or just after the first append that `when` picks.

    The writer never learns that the append landed, so nothing that should follow from it happens.
    """

    def __init__(self, monkeypatch, when, *, after=False):
        self.happened = asyncio.Event()
        append, dead = Log.append, []

        async def append_or_die(log, key, sequence, tx):
            if log in dead:
                raise StoreUnavailable("crashed")
            if dead or not when([kind(record.event) for record in tx.appended.records]):
                return await append(log, key, sequence, tx)
            dead.append(log)
            try:
                if after:
                    await append(log, key, sequence, tx)
            finally:
                self.happened.set()
            raise StoreUnavailable("crashed")

        monkeypatch.setattr(Log, "append", append_or_die)

    async def recover(self, service, clock, away=LEASE):
        await self.happened.wait()
        await service.stop()
        clock.advance(away)
        await service.start()


def at(name):
    """Picks the append that holds an event of this kind."""
    return lambda kinds: name in kinds
