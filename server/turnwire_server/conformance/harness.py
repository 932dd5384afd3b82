"""What a case works with: the SDK's client, the proxy in front of it, and an observer that sees the truth."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate

import grpc

from turnwire import Client, Run, text_of
from turnwire import v1 as pb
from turnwire.testing import Answer, Call, Reply
from turnwire_server.conformance.adapter import Adapter, Invocation, SdkClient
from turnwire_server.conformance.exchange import Exchange
from turnwire_server.conformance.network import Network
from turnwire_server.conformance.proxy import Proxy
from turnwire_server.conformance.server import ServerProcess
from turnwire_server.conformance.verdicts import CaseFailed, expect, require, wait_for

PREVIEW = "It would pay $5."
DONE = "Done."
MADE_UP_TOKEN = "made-up-by-the-kit"
PAID = (pb.TOOL_STATUS_OK, "Paid.")


class Harness:
    """One case's surroundings. The SDK reaches the server through `network` and then `proxy`."""

    def __init__(self, number: int, adapter: Adapter, server: ServerProcess) -> None:
        self.name = f"case-{number}"
        """Unique in the kit: it names this case's client, toolset and model."""
        self.own_order = number * 100
        """No other case has it or the next few. A `once_per` key holds across the whole tenant."""
        self.script: Sequence[Answer] = []
        """The model's reply at each step. After the last it says `DONE`."""
        self.adapter = adapter
        self.sdk = SdkClient(adapter, self.name)
        self.proxy = Proxy(server)
        self.network = Network(self.proxy.port)
        self.observer = Client(server.address)
        """The kit's own client, which goes straight to the server."""
        self._server = server

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(lambda: self.observer.close())
            for part in (self.proxy, self.network):
                await part.start()
                stack.push_async_callback(part.stop)
            try:
                await self.sdk.do("connect", address=self.network.address)
            except CaseFailed as failure:
                self.adapter.give_up(str(failure))  # Every other case would wait as long, to learn the same.
                raise
            stack.callback(self.sdk.begin, "close", grace_ms=0)
            yield

    @asynccontextmanager
    async def server_killed(self) -> AsyncIterator[None]:
        """The server is killed as the block begins, and is started again as it ends."""
        with self.network.down():
            await self._server.kill()
            await self.observer.close()
            yield
            await self._server.start()
            self.observer = Client(self._server.address)

    async def host(self, *, hooks: bool = False) -> None:
        """Has the SDK host its tools, under this case's name."""
        await self.sdk.do("host", toolset=self.name, hooks=hooks)

    @property
    def host_streams(self) -> list[Exchange]:
        """Those on which the SDK registered a toolset or named a token, oldest first."""
        return [
            stream
            for stream in self.proxy.calls("Host")
            if any(frame.HasField("register") or frame.hello.held_tokens for frame in stream.requests)
        ]

    async def next_hello(self, streams_before: int = 1) -> pb.Hello:
        """Waits until the SDK has opened one more Host stream than that, and returns its `hello`."""
        await self.proxy.until("the SDK to open a new Host stream", lambda: self.host_streams[streams_before:])
        hello: pb.Hello = self.host_streams[streams_before].requests[0].hello
        return hello

    @property
    def deliveries(self) -> list[pb.Call]:
        return [call for frame in self.proxy.frames(pb.HostResponse) for call in frame.calls]

    def deliver(self, call: pb.Call) -> None:
        """Gives the SDK the call under a token that the server knows nothing of, and acks it in the server's place."""

        async def ack(frame: pb.HostRequest, exchange: Exchange) -> bool:
            if any(result.token == MADE_UP_TOKEN for result in frame.results):
                exchange.send(pb.HostResponse(acked_tokens=[MADE_UP_TOKEN]))
            return True

        self.proxy.add_filter(pb.HostRequest, ack)
        frame = pb.HostResponse(calls=[call])
        frame.calls[0].token = MADE_UP_TOKEN
        self.host_streams[-1].send(frame)

    def results_sent(self, token: str) -> list[pb.CallResult]:
        return [each for frame in self.proxy.frames(pb.HostRequest) for each in frame.results if each.token == token]

    async def result_sent(self, token: str = "", *, number: int = 1) -> pb.CallResult:
        """Waits until the SDK has sent that many results for the token, by default that of the first call."""
        token = token or self.deliveries[0].token
        await self.proxy.until(f"result {number} for a call", lambda: len(self.results_sent(token)) >= number)
        return self.results_sent(token)[number - 1]

    async def previewed(self) -> None:
        """Answers the refund's preview, which is asked for before an approval and again after it."""
        (await self.sdk.invoked("preview")).answer("return", PREVIEW)

    async def model_calls(self, *tools: str, first_order: int = 1) -> str:
        """Has the observer start a run whose model calls these hosted tools, each for the next order."""
        self.script = [Reply(calls=[Call(name, {"order": order}) for order, name in enumerate(tools, first_order)])]
        return (await self.observer.start("Go.", model=self.model, toolsets=[self.name])).run_id

    async def call_running(self, tool: str = "pay") -> tuple[str, Invocation]:
        """Has the SDK host its tools, and the model call one. Returns the run's id and the call, once that runs."""
        await self.host()
        run_id = await self.model_calls(tool)
        return run_id, await self.sdk.invoked(tool)

    @property
    def model(self) -> str:
        return f"scripted:{self.name}"

    def start_fields(self, *, tools: bool = False) -> dict[str, object]:
        """The fields of a `run` or an `ask`."""
        return {"input": "Go.", "model": self.model, "toolsets": [], "tools": tools}

    async def sdk_runs(self, *script: Answer, tools: bool = False) -> str:
        """Has the SDK start a run with this script, and returns its id."""
        self.script = script
        return str((await self.sdk.do("run", **self.start_fields(tools=tools)))["run_id"])

    async def observe(self, run_id: str, kind: str) -> Any:
        """Waits until the run has logged an event of this kind, and returns its content."""
        return await wait_for(f"the run to log {kind}", _first(await self.observer.attach(run_id), kind))

    async def log_of(self, run_id: str) -> list[pb.Event]:
        """Waits for the run's end, and returns its durable events."""
        await self.observe(run_id, "run_ended")
        return [event async for event in await self.observer.attach(run_id) if event.sequence]

    async def expect_results(self, run_id: str, *expected: tuple[int, str]) -> None:
        """Each call must end with this status, and with a text that holds this one."""
        log = await self.log_of(run_id)
        order = [event.tool_started.call_id for event in log if event.HasField("tool_started")]
        results = [event.tool_ended.result for event in log if event.HasField("tool_ended")]
        results.sort(key=lambda result: order.index(result.call_id))
        names: dict[int, str] = {number: name for name, number in pb.ToolStatus.items()}
        expect("how the calls ended", [names[each.status] for each in results], [names[each] for each, _ in expected])
        for result, (_, text) in zip(results, expected, strict=True):
            actual = text_of(result.content)
            require(text in actual, f"a call's result should hold {text!r}, and is {actual!r:.200}")

    async def expect_whole_log(self, run_id: str, given: Sequence[pb.Event], after_sequence: int = 0) -> None:
        """The SDK must have given each of the run's durable events after the cursor, once and in order."""
        logged = [event.sequence for event in await self.log_of(run_id) if event.sequence > after_sequence]
        expect("the events' sequences", [event.sequence for event in given if event.sequence], logged)

    def cut_after(self, kind: str, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE, reason: str = "") -> None:
        """Ends a Run or Watch stream once, just after an event of this kind."""
        waiting = True

        async def cut(frame: Any, exchange: Exchange) -> bool:
            nonlocal waiting
            kinds = [event.WhichOneof("kind") for event in frame.events]
            if not waiting or kind not in kinds:
                return True
            waiting = False
            del frame.events[kinds.index(kind) + 1 :]
            exchange.send(frame)
            exchange.end(code, reason)
            return False

        self.proxy.add_filter(pb.RunResponse, cut)
        self.proxy.add_filter(pb.WatchResponse, cut)


Check = Callable[Concatenate[Harness, ...], Awaitable[None]]


@dataclass(frozen=True)
class Case:
    """One check. Its name begins with its family."""

    name: str
    check: Check
    kills_server: bool
    """Such cases take turns on a server of their own."""


class Cases(list[Case]):
    """The cases of one module, in the order in which they are written."""

    def add(self, family: str, *, kills_server: bool = False, **variants: dict[str, Any]) -> Callable[[Check], None]:
        """Decorates a check, and names its case after it. With `variants`, each is a case that gives it keywords."""

        def decorate(check: Check) -> None:
            for name, keywords in (variants or {check.__name__: {}}).items():
                self.append(Case(f"{family}/{name}".replace("_", "-"), partial(check, **keywords), kills_server))

        return decorate


async def _first(run: Run, kind: str) -> Any:
    async for event in run:
        if event.WhichOneof("kind") == kind:
            return getattr(event, kind)
    raise CaseFailed(f"the run ended with no {kind} event")
