"""A run as its caller holds it: events, commands and the result."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Generic, cast

from turnwire import _commands
from turnwire import v1 as pb
from turnwire._connection import Connection
from turnwire._partial import read_partial
from turnwire._replies import Reply, ShownText
from turnwire.approvals import Approver
from turnwire.content import Input, input_blocks
from turnwire.errors import TurnwireError, client_closed
from turnwire.events import Events, Feed
from turnwire.hosting import PrivateToolset, needing
from turnwire.result import Output, Result

MAX_UNREAD_BYTES = 8 * 1024 * 1024
FRAME_OVERHEAD_BYTES = 1024  # About what a parsed frame takes beyond its size on the wire.


class _Transcript:
    """What a result needs from a run's events."""

    def __init__(self) -> None:
        self.events: list[pb.Event] | None = None
        """Those that make messages. None unless every one since the run's start is here."""
        self.end: pb.RunEnded | None = None

    def add(self, events: Iterable[pb.Event]) -> None:
        for event in events:
            match event.WhichOneof("kind"):
                case "message_added" | "tool_ended" if self.events is not None:
                    self.events.append(event)
                case "run_started":
                    self.events = []
                case "run_ended":
                    self.end = event.run_ended

    def messages(self) -> list[pb.Message]:
        return [_message(event) for event in self.events or ()]


def _message(event: pb.Event) -> pb.Message:
    if event.HasField("tool_ended"):
        content = [pb.Block(tool_result=event.tool_ended.result)]
        return pb.Message(role=pb.ROLE_TOOL, content=content, sequence=event.sequence)
    event.message_added.sequence = event.sequence
    return event.message_added


class Run(Events, Generic[Output]):
    """A run on the server. Iterate it for its events, or don't: it goes on either way."""

    def __init__(
        self,
        connection: Connection,
        feed: Feed,
        first: pb.RunResponse,
        cursor: int,
        on_disconnect: pb.OnDisconnect.ValueType,
        output_type: type[Output] | None,
        tools: PrivateToolset | None,
        approver: Approver | None,
        fetch_blob: Callable[[str, pb.Blob], Awaitable[bytes]],
        *,
        joins: bool,
    ) -> None:
        super().__init__(cursor)
        self.run_id = first.acks[0].run_id
        self.session_id = first.acks[0].session_id
        self._connection = connection
        self._output_type = output_type
        self._transcript = _Transcript()
        self._unread: deque[Sequence[pb.Event]] = deque()
        self._unread_bytes = 0
        self._replay: Feed | None = None
        """Feeds an iterator that fell too far behind."""
        self._iterating = asyncio.Lock()
        self._arrived = asyncio.Event()
        self._finished = asyncio.Event()
        self._error: TurnwireError | None = None
        self._newest_reply = Reply(partial(fetch_blob, first.acks[0].aside_session_id or self.session_id))
        self._shown_text = ShownText()
        self._approval_requested = asyncio.Event()
        self._approval_error: Exception | None = None
        self._approving = connection.spawn(self._decide_approvals(approver)) if approver else None
        if joins:  # An approval may wait from before the cursor.
            self._approval_requested.set()
        self._receive(first)
        feed.cursor = max(feed.cursor, cursor)
        feed.request = attach_request(self.run_id, on_disconnect)
        self._follower = connection.spawn(self._follow(feed, tools))
        self._follower.add_done_callback(lambda _: self._let_go(feed, tools))

    async def text(self) -> AsyncIterator[str]:
        """The replies' text as it comes, whole and once, with a blank line between replies. It uses up the events."""
        async for event in self:
            if await self._newest_reply.add(event) and (more := self._shown_text.catch_up(self._newest_reply)):
                yield more

    async def partial_outputs(self) -> AsyncIterator[Output]:
        """The structured answer as it fills in, with None for each field to come. It uses up the events.

        Only the last is validated. If the run does not complete, this raises in its place.
        """
        given = None
        async for event in self:
            has_grown = await self._newest_reply.add(event)
            while (ready := self._take()) is not None:  # A reader who is behind needs only the newest.
                has_grown |= await self._newest_reply.add(ready)
            output = read_partial(self._newest_reply.text, self._output_type) if has_grown else None
            if output is not None and output != given:
                yield (given := output)
        result = await self.result()
        result.raise_for_failure()
        if not result.output_json:
            raise ValueError(f"run {self.run_id} has no structured answer: start it with output or output_schema_json")
        yield cast(Output, result.output)

    async def steer(self, content: Input) -> pb.Ack:
        """Gives the model this input before its next step."""
        return await self._send(pb.Command(steer=pb.Input(content=input_blocks(content))))

    async def follow_up(self, content: Input) -> pb.Ack:
        """Gives the model this input when it would otherwise be done."""
        return await self._send(pb.Command(follow_up=pb.Input(content=input_blocks(content))))

    async def abort(self, reason: str = "") -> pb.Ack:
        """Ends the run now. Calls that are not abortable are waited for."""
        return await self._send(pb.Command(abort=pb.Stop(reason=reason)))

    async def pause(self, reason: str = "") -> pb.Ack:
        """Ends the run after this step. A run with no input continues it."""
        return await self._send(pb.Command(pause=pb.Stop(reason=reason)))

    async def approve(
        self, approval_id: str, reason: str = "", *, arguments: object = None, approver: str = ""
    ) -> pb.Ack:
        """Lets a call run, with `arguments` in place of the model's if they are given. `approver` names the person."""
        return await self._send(_commands.approve(approval_id, reason, arguments, approver))

    async def deny(self, approval_id: str, reason: str = "", *, approver: str = "") -> pb.Ack:
        """Denies a call. The model sees the reason."""
        return await self._send(_commands.deny(approval_id, reason, approver))

    async def resolve_call(self, call_id: str, result: object) -> pb.Ack:
        """Supplies the result of a call that waits or has an unknown outcome: anything that a tool may return."""
        return await self._send(_commands.resolve_call(self.session_id, call_id, result))

    async def append_message(self, content: Input, label: str = "") -> pb.Ack:
        """Stores a message in the session that no model sees."""
        return await self._send(pb.Command(append_message=pb.AppMessage(label=label, content=input_blocks(content))))

    async def result(self) -> Result[Output]:
        """Waits for the run's end, through any approvals. It takes no events away from an iterator."""
        await self._finished.wait()
        if error := self._approval_error or self._error:
            raise error
        if self._transcript.events is None or self._transcript.end is None:
            self._transcript = await self._read_from_the_start()
        end = self._transcript.end or pb.RunEnded()
        return Result(
            session_id=self.session_id,
            run_id=self.run_id,
            text=end.text,
            receipt=end.receipt,
            messages=self._transcript.messages(),
            output_json=end.output_json,
            _output_type=self._output_type,
        )

    async def _send(self, command: pb.Command) -> pb.Ack:
        command.run_id = self.run_id
        return await _commands.send(self._connection, command)

    async def _follow(self, feed: Feed, tools: PrivateToolset | None) -> None:
        try:
            async with needing(tools):
                while (frame := await feed.read()) is not None:
                    self._receive(frame)
        except TurnwireError as error:
            if self._transcript.end is None:
                self._error = error

    async def _decide_approvals(self, approver: Approver) -> None:
        try:
            while True:
                await self._approval_requested.wait()
                self._approval_requested.clear()
                await approver.decide_pending(self._connection, self.session_id, self.run_id)
        except Exception as error:
            # The stream stays open, or `on_disconnect` could abort a run that a person may yet approve.
            self._approval_error = error
            self._finished.set()
            self._arrived.set()
            if self._replay:
                self._replay.close()

    def _let_go(self, feed: Feed, tools: PrivateToolset | None) -> None:
        feed.close()
        if self._approving:
            self._approving.cancel()
        if self._follower.cancelled() and self._transcript.end is None:
            self._error = client_closed()
        self._finished.set()
        self._arrived.set()
        if tools:
            tools.release("" if self._transcript.end else self.run_id)

    def _receive(self, frame: pb.RunResponse) -> None:
        events = frame.events[:]  # A list is much faster to walk than the field.
        self._transcript.add(events)
        if self._approving and any(event.HasField("approval_requested") for event in events):
            self._approval_requested.set()
        if self._replay:
            return
        self._unread.append(events)
        self._unread_bytes += frame.ByteSize() + FRAME_OVERHEAD_BYTES
        if self._unread_bytes > MAX_UNREAD_BYTES:
            # Nobody keeps up. Keep nothing: whoever comes back for events or messages reads them from the log.
            self._unread.clear()
            self._transcript.events = None
            self._replay = Feed(self._connection, attach_request(self.run_id), self.cursor)
        self._arrived.set()

    async def _refill(self) -> bool:
        while not self._unread and not self._replay:
            if self._finished.is_set():
                if error := self._approval_error or self._error:
                    raise error
                return False
            self._arrived.clear()
            await self._arrived.wait()
        if self._replay:
            async with self._iterating:
                if self._approval_error or (frame := await self._replay.read()) is None:
                    if self._approval_error:
                        raise self._approval_error
                    return False
                self._unread.append(frame.events)
        while self._unread:
            self._ready.extend(self._unread.popleft())
        self._unread_bytes = 0
        return True

    async def _read_from_the_start(self) -> _Transcript:
        transcript = _Transcript()
        feed = Feed(self._connection, attach_request(self.run_id), 0)
        while (frame := await feed.read()) is not None:
            transcript.add(frame.events)
        return transcript


def attach_request(
    run_id: str, on_disconnect: pb.OnDisconnect.ValueType = pb.ON_DISCONNECT_UNSPECIFIED
) -> Callable[[int], pb.RunRequest]:
    return lambda cursor: pb.RunRequest(
        attach=pb.Attach(run_id=run_id, after_sequence=cursor, on_disconnect=on_disconnect)
    )
