"""One Run stream: commands come up in one task, and acks and events go down in another."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack

from turnwire import v1 as pb
from turnwire_server.api.grpc.requests import parse
from turnwire_server.api.intake import Intake
from turnwire_server.api.refusals import FAULTS, as_refused, refusal_of
from turnwire_server.api.services.run_follower import RunFollower
from turnwire_server.api.stream import Stream
from turnwire_server.commands import run_commands
from turnwire_server.commands.admission import Admission
from turnwire_server.policy import end_users
from turnwire_server.policy.allowances import LARGE_BYTES
from turnwire_server.policy.caller import Caller
from turnwire_server.util.errors import invalid

MAX_UNSENT_ACKS = 256


class RunStream:
    """Serves one call of the Run RPC, after its first frame."""

    def __init__(
        self, admission: Admission, intake: Intake, caller: Caller, stream: Stream, follower: RunFollower
    ) -> None:
        self._admission = admission
        self._intake = intake
        self._caller = caller
        self._stream = stream
        self._follower = follower
        self._acks = [follower.ack]
        self._acks_sent = asyncio.Event()
        self._commanding = asyncio.Lock()

    async def serve(self) -> None:
        follower = self._follower
        reader = asyncio.create_task(self._read_commands())
        follower.feed.pass_on = self._pass_on
        try:
            follower.feed.wake()
            while not follower.done:
                await self._write(await follower.next())
            # A command that has been read gets its answer, even if it lost the race with the run's end.
            await self._commanding.acquire()
            await self._write([])
        finally:
            follower.feed.pass_on = None
            reader.cancel()

    def _pass_on(self, previews: Sequence[pb.Event]) -> bool:
        """Most frames hold only a tick's text, and waking this task for one costs more than the frame does."""
        if not self._stream.can_write_now() or previews[0].run_id != self._follower.ack.run_id:
            return False
        frame = pb.RunResponse()
        frame.events.extend(previews)
        self._stream.write_now(frame)
        return True

    async def _write(self, events: list[pb.Event]) -> None:
        if events or self._acks:
            frame = pb.RunResponse()
            frame.events.extend(events)
            if acks := self._acks:
                frame.acks.extend(acks)
                self._acks = []
            await self._stream.write(frame)
            if acks:
                self._acks_sent.set()

    async def _read_commands(self) -> None:
        async for frame in self._stream.requests():
            async with self._commanding, AsyncExitStack() as held:
                if len(frame) > LARGE_BYTES:
                    await self._intake.wait_for_room(self._caller, len(frame), held)
                ack = await self._answer(frame)
                self._acks.append(ack)
            del frame
            self._follower.feed.wake()
            while len(self._acks) >= MAX_UNSENT_ACKS:
                self._acks_sent.clear()
                await self._acks_sent.wait()

    async def _answer(self, frame: bytes) -> pb.Ack:
        command = pb.Command()
        try:
            request = await parse(pb.RunRequest, frame)
            command = request.command
            if not request.HasField("command"):
                raise invalid("frame", "every frame after the first must be a command")
            command.run_id = command.run_id or self._follower.ack.run_id
            if command.HasField("resolve_call") and not command.resolve_call.session_id:
                command.resolve_call.session_id = self._follower.ack.session_id
            await end_users.confine(self._admission.database, self._caller, request)
            return await run_commands.admit(self._admission, self._caller, command)
        except FAULTS as fault:
            return pb.Ack(request_id=command.request_id[:200], error=refusal_of(as_refused(fault)))
