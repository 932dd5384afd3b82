"""The state of one connected host: its toolsets, the calls that it holds, and its unsent frames."""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Iterable
from copy import copy
from operator import countOf

from turnwire import v1 as pb
from turnwire_server.live.journal import Journal
from turnwire_server.session.content import data_of
from turnwire_server.session.excerpts import is_text
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.store.note_pb2 import Registration
from turnwire_server.tools.hosts.versions import takes_calls_of
from turnwire_server.tools.results import coerce
from turnwire_server.tools.source import HandedBack, Lost, Unreachable
from turnwire_server.util.errors import over_limit
from turnwire_server.util.ids import new_id

MAX_UNSENT_FRAMES = 20_000
SHARED_FRAME_BYTES = 16 << 10
DEFAULT_FRAME_BYTES = 4 << 20
FRAME_MARGIN = 192 << 10
"""For the acks that ride on a frame."""
ACK_DELAY_SECONDS = 0.05


class HostConnection:
    """What one stream's host serves and holds, and the frames that wait to go to it."""

    def __init__(self, tenant: str, principal: str, hello: pb.Hello) -> None:
        self.id = new_id("stream")
        self.tenant = tenant
        self.principal = principal
        self.executor = f"{principal}/{hello.instance_id}"
        self._instance_id = hello.instance_id
        self._frame_bytes = max(hello.max_frame_bytes, DEFAULT_FRAME_BYTES) - FRAME_MARGIN
        self._connected_at = time.time_ns()
        self.held = dict.fromkeys(hello.held_tokens, tenant)
        """The tenant of each token that the host has: those that it named, and those sent since, until their ack."""
        self.relayed: set[str] = set()
        """Those that were sent for another replica, and have no result yet."""
        self.cancelled: set[str] = set()
        """Those that the host was told to stop."""
        self.never_sent: set[str] = set()
        """Tokens that were meant for this stream, and were not written to it."""
        self.registrations: dict[str, Registration] = {}
        self._definitions: dict[str, dict[str, pb.ToolDefinition]] = {}
        """Their tools, by name."""
        self.finishing: dict[str, asyncio.Task[None]] = {}
        """The toolsets that the host has unregistered and still answers after-hooks of, with the wait for its calls."""
        self.hook_replies: dict[str, asyncio.Future[pb.HookReply | None]] = {}
        self.closed = False
        self._unsent: deque[pb.HostResponse] = deque()
        self._toolset_acks: deque[pb.ToolsetAck] = deque()
        self._acks: list[str] = []
        self._ack_timer: asyncio.TimerHandle | None = None
        self._ready = asyncio.Event()

    def describe(self, tenant: str, toolsets: Collection[str]) -> pb.ConnectedHost:
        """As one tenant sees it, which these of its toolsets serve."""
        host = pb.ConnectedHost(principal=self.principal, instance_id=self._instance_id)
        host.open_calls = countOf(self.held.values(), tenant)
        host.connect_time.FromNanoseconds(self._connected_at)
        for name in sorted(toolsets):
            served = self.registrations[name]
            if served.toolset.private:
                host.private_toolsets += 1
            else:
                host.toolsets.add(name=name, tool_count=len(served.toolset.tools), version=served.digest[:4].hex())
        return host

    def register(self, registration: Registration) -> None:
        toolset = registration.toolset
        self.registrations[toolset.name] = registration
        self._definitions[toolset.name] = {tool.name: tool for tool in toolset.tools}

    def unregister(self, name: str) -> bool:
        """False if the host did not serve that toolset."""
        self._definitions.pop(name, None)
        return self.registrations.pop(name, None) is not None

    def takes(self, tool: BoundTool, pinned: bool) -> bool:
        """Whether this host's version of a tool can take the calls that were made for `tool`.

        A version with a higher tier takes only `pinned` ones, since the others have skipped the approval that it wants.
        """
        offered = self._definition(tool)
        if offered is None or not takes_calls_of(offered, tool.definition, pinned):
            return False
        return pinned or offered.tier <= (tool.definition.tier or pb.TIER_READ_ONLY)

    def understands(self, tool: BoundTool) -> bool:
        """Whether this host's version of a tool can judge those calls, in a hook."""
        offered = self._definition(tool)
        return offered is not None and takes_calls_of(offered, tool.definition, False)

    def answers(self, hook: pb.HookKind.ValueType, tool: BoundTool) -> bool:
        """Whether this host's version of the toolset has that hook."""
        toolset = self.registrations[tool.origin].toolset
        offered = self._definition(tool) or pb.ToolDefinition()
        return {
            pb.HOOK_KIND_BEFORE_TOOL: toolset.before_tool_hook,
            pb.HOOK_KIND_AFTER_TOOL: toolset.after_tool_hook,
            pb.HOOK_KIND_PREVIEW: offered.has_preview,
            pb.HOOK_KIND_RECONCILE: offered.has_reconcile,
        }[hook]

    def send(self, frame: pb.HostResponse) -> None:
        frame.acked_tokens.extend(self._acks)
        self._acks.clear()
        if len(self._unsent) <= MAX_UNSENT_FRAMES:
            self._unsent.append(frame)
        self._ready.set()

    def offer(self, call: pb.Call) -> None:
        """Send a call that no other stream can have been sent, unless this host has stopped taking its toolset."""
        if call.toolset in self.registrations and call.token not in self.never_sent:
            self.send_call(call)
        else:
            self.never_sent.add(call.token)

    def send_call(self, call: pb.Call) -> None:
        """A frame costs far more than its bytes, so the calls of many runs share one where they can."""
        if self.closed or call.token in self.held:
            return
        self.held[call.token] = call.tenant
        if not (self._unsent and self._unsent[-1].calls and self._unsent[-1].ByteSize() < SHARED_FRAME_BYTES):
            self.send(pb.HostResponse())
        self._unsent[-1].calls.append(call)

    async def is_owed(
        self, call: pb.Call, journal: Journal, stopping: bool, held_until: float, switched_off: bool
    ) -> bool | Lost | Unreachable | HandedBack:
        """Whether to send a call that may have been sent before.

        If it never was, `Unreachable` says that it is unwanted, and `HandedBack` that it must pass the gates again.

        A host that does not hold a token never got it, or was acked. An ack follows the log, so ask the log.
        Nothing may be awaited between that answer and the send. A restored log lacks what was acked after its backup,
        so a call that was dispatched before `held_until` is `Lost`.
        """
        if call.token not in self.held:
            await journal.catch_up()
        if call.token in self.held or (logged := journal.state.call_holding(call.token)) is None:
            return False
        if not self.closed and logged.dispatched_at < held_until:
            return Lost("its host no longer has it, and a restored database may lack its result")
        # A closed stream says nothing of what its host has been sent since.
        if not self.closed and (stopping or journal.state.stopping()):
            return Unreachable("it never reached its host")
        if not self.closed and (switched_off or call.token in self.never_sent):
            self.never_sent.add(call.token)  # A late note must not send it once the switch is released.
            return HandedBack()
        return True

    def cancel(self, token: str) -> None:
        if token in self.held and token not in self.cancelled:
            self.cancelled.add(token)
            self.send(pb.HostResponse(cancel=token))

    def ack_toolset(self, ack: pb.ToolsetAck) -> None:
        """A host answers a toolset's hooks until its `unregister` is acked, so that ack waits while it is finishing.

        Acks go in order, and a registration's must not wait.
        """
        self._toolset_acks.append(ack)
        must_go = ack.name in self.registrations or ack.HasField("error") or len(self._toolset_acks) > MAX_UNSENT_FRAMES
        self.finish(list(self.finishing) if must_go else ())

    def finish(self, toolsets: Iterable[str]) -> None:
        for name in toolsets:
            self.finishing.pop(name).cancel()
        while self._toolset_acks and self._toolset_acks[0].name not in self.finishing:
            self.send(pb.HostResponse(toolset_ack=self._toolset_acks.popleft()))

    def has_hooks_of(self, toolset: str) -> bool:
        return toolset in self.registrations or toolset in self.finishing

    async def ask(self, hook_call: pb.HookCall) -> pb.HookReply | None:
        """None if the host goes away, or has stopped serving the toolset."""
        if not self.has_hooks_of(hook_call.toolset):
            return None
        # A frame over the host's limit would end the stream that all of its tools share.
        if (excess := hook_call.ByteSize() - self._frame_bytes) <= 0:
            return await self._reply_to(hook_call)
        text_bytes = sum(len(data_of(block)) for block in hook_call.output.content if is_text(block)) - excess
        hook_call = copy(hook_call)
        hook_call.output.CopyFrom(coerce(hook_call.output, text_bytes=text_bytes))
        if text_bytes <= 0 or hook_call.ByteSize() > self._frame_bytes:
            return pb.HookReply(block="the call and its result together are too large to show to a hook")
        if (reply := await self._reply_to(hook_call)) and not reply.HasField("block"):
            if not reply.HasField("output"):
                reply.output.CopyFrom(hook_call.output)  # What the hook has not seen is not kept.
            reply.output.truncated = True
        return reply

    async def _reply_to(self, hook_call: pb.HookCall) -> pb.HookReply | None:
        self.hook_replies[hook_call.hook_id] = asyncio.get_running_loop().create_future()
        self.send(pb.HostResponse(hook_call=hook_call))
        try:
            return await self.hook_replies[hook_call.hook_id]
        finally:
            self.hook_replies.pop(hook_call.hook_id, None)

    def ack(self, token: str) -> None:
        """Nothing waits for an ack, so it rides on the next frame if one comes soon."""
        self.held.pop(token, None)
        self.cancelled.discard(token)
        self._acks.append(token)
        if self._ack_timer is None:
            self._ack_timer = asyncio.get_running_loop().call_later(ACK_DELAY_SECONDS, self._flush_acks)

    def close(self) -> None:
        """Calls that are still unsent are taken back, so that they can go to another host."""
        for frame in self._unsent:
            for call in frame.calls:
                self.held.pop(call.token, None)
                self.never_sent.add(call.token)
            del frame.calls[:]
        self.finish(list(self.finishing))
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

    def _definition(self, tool: BoundTool) -> pb.ToolDefinition | None:
        if tool.owner not in ("", self.principal):
            return None
        return self._definitions[tool.origin].get(tool.definition.name)

    def _flush_acks(self) -> None:
        self._ack_timer = None
        if self._acks:
            self.send(pb.HostResponse())
