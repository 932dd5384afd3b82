"""The client's one Host stream: registering toolsets, taking calls, and keeping results until they are stored."""

import asyncio
import math
import secrets
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context

import grpc

from turnwire import v1 as pb
from turnwire._connection import MAX_FRAME_BYTES, RPC_FAILURES, Backoff, Connection, unreachable
from turnwire._toolset import Execution, Toolset, log
from turnwire._wire import TwoWayStream
from turnwire.errors import TurnwireError, client_closed
from turnwire.tools import ToolContext

MAX_THREADS = 4096  # Started only as needed: one for each `def` tool that is running.
MAX_PROGRESS_BACKLOG = 1000
SHARED_FRAME_BYTES = 64 << 10
ACK_SECONDS = 2.0


class Host:
    """Serves all of a client's toolsets, on one stream after another."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._instance_id = secrets.token_hex(16)
        self._threads = ThreadPoolExecutor(MAX_THREADS, "turnwire-tool")
        self._toolsets: dict[str, Toolset] = {}
        self._held: dict[str, Execution | pb.CallResult] = {}
        """By token: the calls that are running, and the results that have no ack."""
        self._toolset_of: dict[str, str] = {}
        """By token, for all that are held."""
        self._closing = False
        """Calls that still come are handed back."""
        self._results = pb.HostRequest()
        self._hooks: set[Execution] = set()
        self._changed = asyncio.Event()
        self._stream: TwoWayStream | None = None
        self._unanswered: deque[tuple[Toolset, bool]] = deque()
        """The registrations (True) and unregistrations (False) on this stream that await their acks."""
        self._task: asyncio.Task[None] | None = None

    def offer(self, toolset: Toolset) -> None:
        if self._connection.closed:
            raise client_closed()
        if replaced := self._toolsets.get(toolset.name):
            self._forget(replaced)
        self._toolsets[toolset.name] = toolset
        if self._stream:
            self._register(toolset)
        elif not self._task:
            # In an empty context: the stream serves every run, and must not carry the first one's variables.
            self._task = self._connection.spawn(self._serve(), Context())

    async def accepted(self, toolset: Toolset) -> None:
        if not toolset.answered.is_set():
            try:
                async with asyncio.timeout(self._connection.reconnect_timeout + 10):  # After the stream gives up.
                    await toolset.answered.wait()
            except TimeoutError:
                raise unreachable(self._connection.address, "no answer to the registration of tools") from None
        if toolset.error:
            raise toolset.error

    def withdraw(self, toolset: Toolset) -> None:
        if self._stream and self._toolsets.get(toolset.name) is toolset:
            # It stays until the ack, for the calls that are already on their way.
            self._unanswered.append((toolset, False))
            self._send(pb.HostRequest(unregister=toolset.name))
        else:
            self._forget(toolset)

    async def drain(self, toolset: Toolset, timeout: float | None) -> bool:
        """Withdraws a toolset, and waits until the results of its calls are stored. False if they are not."""
        self.withdraw(toolset)
        return await self._wait_until(
            lambda: toolset.withdrawn.is_set() and toolset.name not in self._toolset_of.values(), timeout
        )

    async def close(self, grace: float) -> None:
        """Gives running calls a while to finish and be stored, and then hands back those that have not."""
        for toolset in list(self._toolsets.values()):
            if not toolset.definition.private:  # No other host can take the next call of a private toolset.
                self.withdraw(toolset)
        await self._wait_until(self._is_idle, grace)
        self._closing = True
        for toolset in list(self._toolsets.values()):
            toolset.error = toolset.error or client_closed()
            self.withdraw(toolset)
        for token, held in list(self._held.items()):
            if isinstance(held, Execution):
                self._keep_and_send(pb.CallResult(token=token, abandoned=True))
                held.cancel()
        await self._wait_until(lambda: not (self._stream and (self._held or self._unanswered)), ACK_SECONDS)
        self._disconnect()
        for execution in self._hooks:
            execution.cancel()
        self._fail(client_closed())
        self._threads.shutdown(wait=False)

    def _is_idle(self) -> bool:
        return not (self._held or self._hooks or self._unanswered)

    async def _wait_until(self, done: Callable[[], bool], timeout: float | None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._task and not done():
                    self._changed.clear()
                    await self._changed.wait()
        return done()

    async def _serve(self) -> None:
        # A suspended run may need its tools hours from now, so this never gives up on a server that it has reached.
        backoff = Backoff(self._connection, math.inf)
        try:
            while True:
                error = await self._converse(backoff)
                if error.code is grpc.StatusCode.INTERNAL and not error.reason:
                    error = await self._real_status()
                await backoff.wait_or_raise(error)
        except TurnwireError as error:
            if error.reason not in ("CLIENT_CLOSED", "UNREACHABLE"):
                log.error("tools are not hosted: %s", error)
                for toolset in self._toolsets.values():
                    toolset.refuse(error)
            self._fail(error)
        finally:
            self._task = None
            self._changed.set()

    async def _converse(self, backoff: Backoff) -> TurnwireError:
        """One stream, until it breaks. Only this reads, so no call can come between two streams."""
        try:
            stream = self._stream = await self._connection.host()
            hello = pb.Hello(instance_id=self._instance_id, held_tokens=self._held, max_frame_bytes=MAX_FRAME_BYTES)
            self._send(pb.HostRequest(hello=hello))
            for toolset in self._toolsets.values():
                self._register(toolset)
            for held in self._held.values():
                if isinstance(held, pb.CallResult):
                    self._send(pb.HostRequest(results=[held]))
            while (frame := await stream.read()) is not None:
                self._receive(frame)
                backoff.succeeded()
            return TurnwireError("the server ended the Host stream", grpc.StatusCode.UNAVAILABLE)
        except RPC_FAILURES as failure:
            return TurnwireError.from_rpc(failure)
        finally:
            self._disconnect()

    async def _real_status(self) -> TurnwireError:
        """A write that races with a stream's end hides its status (grpc#36066). A call with no writes shows it."""
        try:
            probe = await self._connection.listen(pb.HostRequest(hello=pb.Hello(instance_id=secrets.token_hex(16))))
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(probe.read(), ACK_SECONDS)
            finally:
                probe.cancel()
        except RPC_FAILURES as failure:
            return TurnwireError.from_rpc(failure)
        return TurnwireError("the Host stream broke", grpc.StatusCode.UNAVAILABLE)

    def _disconnect(self) -> None:
        if self._stream:
            self._stream.cancel()
            self._stream = None
        for toolset, registering in self._unanswered:
            if not registering:
                self._forget(toolset)
        self._unanswered.clear()
        for toolset in self._toolsets.values():
            toolset.answered.clear()
        self._changed.set()

    def _receive(self, frame: pb.HostResponse) -> None:
        for token in frame.acked_tokens:
            self._held.pop(token, None)
            self._toolset_of.pop(token, None)
        for call in frame.calls:
            if call.token not in self._held:
                self._take(call)
        match frame.WhichOneof("frame"):
            case "cancel" if isinstance(running := self._held.get(frame.cancel), Execution):
                running.cancel()
            case "hook_call":
                execution = self._execution(frame.hook_call.toolset, frame.hook_call.call)
                self._hooks.add(execution)
                self._connection.spawn(self._answer_hook(execution, frame.hook_call))
            case "toolset_ack" if self._unanswered:
                self._take_ack(*self._unanswered.popleft(), frame.toolset_ack)
            case "error":
                log.info("the server refused a frame from this host: %s", frame.error.message)
        self._changed.set()

    def _take(self, call: pb.Call) -> None:
        self._toolset_of[call.token] = call.toolset
        toolset = self._toolsets.get(call.toolset)
        if self._closing or toolset is None or call.tool_name not in toolset.tools:
            self._keep_and_send(pb.CallResult(token=call.token, not_started=True))
        else:
            execution = self._held[call.token] = self._execution(call.toolset, call)
            self._connection.spawn(self._answer_call(execution, call))

    def _take_ack(self, toolset: Toolset, registering: bool, ack: pb.ToolsetAck) -> None:
        if not registering:
            self._forget(toolset)
        elif not ack.HasField("error"):
            toolset.answered.set()
        elif (error := TurnwireError.from_refusal(ack.error)).code is grpc.StatusCode.UNAVAILABLE:
            raise error
        else:
            log.error("the toolset %r is not hosted: %s", toolset.name, error)
            toolset.refuse(error)
            self._forget(toolset)

    def _execution(self, toolset_name: str, call: pb.Call) -> Execution:
        loop = asyncio.get_running_loop()
        loop_thread = threading.get_ident()

        def report(token: str, text: str) -> None:
            progress = pb.Progress(token=token, text=text[:4096].encode(errors="replace").decode())
            if threading.get_ident() == loop_thread:
                self._send_progress(progress)
            else:
                with suppress(RuntimeError):  # A thread can outlive the loop.
                    loop.call_soon_threadsafe(self._send_progress, progress)

        toolset = self._toolsets.get(toolset_name)
        context = ToolContext(call, report, toolset.deps_for(call) if toolset else None)
        return Execution(toolset, context, self._threads)

    async def _answer_call(self, execution: Execution, call: pb.Call) -> None:
        result = await execution.run_tool(call, self._connection.tracing)
        if self._held.get(call.token) is execution:
            self._keep_and_send(result)

    def _keep_and_send(self, result: pb.CallResult) -> None:
        """A frame costs far more than its bytes, so results that come in one turn of the loop share one."""
        self._held[result.token] = result
        if self._results.ByteSize() + result.ByteSize() > SHARED_FRAME_BYTES:
            self._flush_results()
        if not self._results.results:
            asyncio.get_running_loop().call_soon(self._flush_results)
        self._results.results.append(result)

    def _flush_results(self) -> None:
        if self._results.results:
            frame = self._results
            self._results = pb.HostRequest()
            self._send(frame)

    async def _answer_hook(self, execution: Execution, hook: pb.HookCall) -> None:
        self._send(pb.HostRequest(hook_reply=await execution.run_hook(hook)))
        self._hooks.discard(execution)
        self._changed.set()

    def _send_progress(self, progress: pb.Progress) -> None:
        running = isinstance(self._held.get(progress.token), Execution)
        if running and self._stream and self._stream.outbox.qsize() < MAX_PROGRESS_BACKLOG:
            self._send(pb.HostRequest(progress=progress))

    def _register(self, toolset: Toolset) -> None:
        self._unanswered.append((toolset, True))
        self._send(pb.HostRequest(register=toolset.definition))

    def _send(self, frame: pb.HostRequest) -> None:
        if self._stream:
            self._stream.outbox.put_nowait(frame)

    def _forget(self, toolset: Toolset, error: TurnwireError | None = None) -> None:
        if self._toolsets.get(toolset.name) is toolset:
            del self._toolsets[toolset.name]
        toolset.error = toolset.error or error
        toolset.answered.set()
        toolset.withdrawn.set()

    def _fail(self, error: TurnwireError) -> None:
        for toolset in list(self._toolsets.values()):
            self._forget(toolset, error)
