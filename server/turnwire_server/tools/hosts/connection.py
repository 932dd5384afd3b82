"""One Host stream, as the server sees it."""

import asyncio
from collections import deque

from turnwire import v1 as pb
from turnwire_server.errors import over_limit
from turnwire_server.store.journal import Journal
from turnwire_server.tools.source import Unreachable

MAX_UNSENT_FRAMES = 20_000
SHARED_FRAME_BYTES = 16 << 10
ACK_DELAY_SECONDS = 0.05


class HostConnection:
    def __init__(self, tenant: str, principal: str, hello: pb.Hello) -> None:
        self.tenant = tenant
        self.principal = principal
        self.executor = f"{principal}/{hello.instance_id}"
        self.held = set(hello.held_tokens)
        """Tokens that the host has: those that it named, and those sent since, until their ack."""
        self.relayed: set[str] = set()
        """Those that were sent for another replica, and have no result yet."""
        self.toolsets: dict[str, pb.Toolset] = {}
        self.hook_replies: dict[str, asyncio.Future[pb.HookReply | None]] = {}
        self.closed = False
        self._unsent: deque[pb.HostResponse] = deque()
        self._acks: list[str] = []
        self._ack_timer: asyncio.TimerHandle | None = None
        self._ready = asyncio.Event()

    def definition(self, toolset: str, tool_name: str) -> pb.ToolDefinition | None:
        return next((tool for tool in self.toolsets[toolset].tools if tool.name == tool_name), None)

    def send(self, frame: pb.HostResponse) -> None:
        frame.acked_tokens.extend(self._acks)
        self._acks.clear()
        if len(self._unsent) <= MAX_UNSENT_FRAMES:
            self._unsent.append(frame)
        self._ready.set()

    def send_call(self, call: pb.Call) -> None:
        """A frame costs far more than its bytes, so the calls of many runs share one where they can."""
        if call.token in self.held:
            return
        self.held.add(call.token)
        if not (self._unsent and self._unsent[-1].calls and self._unsent[-1].ByteSize() < SHARED_FRAME_BYTES):
            self.send(pb.HostResponse())
        self._unsent[-1].calls.append(call)

    async def send_if_due(self, call: pb.Call, journal: Journal, stopping: bool) -> None:
        """For a call that may have been sent before. Raises `Unreachable` if it never was, and is no longer wanted.

        A host that does not hold a token never got it, or was acked. An ack follows the log, so ask the log.
        Nothing may be awaited between that answer and the send.
        """
        await journal.catch_up()
        state = journal.state
        if self.closed or call.token in self.held or state.run is None or state.call_holding(call.token) is None:
            return
        if stopping or state.run.abort is not None or state.steered():
            raise Unreachable("it never reached its host")
        self.send_call(call)

    async def ask(self, hook_call: pb.HookCall) -> pb.HookReply | None:
        """None if the host goes away."""
        if self.closed:
            return None
        self.hook_replies[hook_call.hook_id] = asyncio.get_running_loop().create_future()
        self.send(pb.HostResponse(hook_call=hook_call))
        try:
            return await self.hook_replies[hook_call.hook_id]
        finally:
            self.hook_replies.pop(hook_call.hook_id, None)

    def ack(self, token: str) -> None:
        """Nothing waits for an ack, so it rides on the next frame if one comes soon."""
        self.held.discard(token)
        self._acks.append(token)
        if self._ack_timer is None:
            self._ack_timer = asyncio.get_running_loop().call_later(ACK_DELAY_SECONDS, self._flush_acks)

    def close(self) -> None:
        self._flush_acks()
        self.closed = True
        self._ready.set()
        for reply in self.hook_replies.values():
            if not reply.done():
                reply.set_result(None)

    async def next_frame(self) -> pb.HostResponse | None:
        """None once the connection is closed and all is sent."""
        while not self._unsent:
            if self.closed:
                return None
            self._ready.clear()
            await self._ready.wait()
        if len(self._unsent) > MAX_UNSENT_FRAMES:
            raise over_limit(f"the host has left {MAX_UNSENT_FRAMES} frames unread")
        return self._unsent.popleft()

    def _flush_acks(self) -> None:
        self._ack_timer = None
        if self._acks:
            self.send(pb.HostResponse())
