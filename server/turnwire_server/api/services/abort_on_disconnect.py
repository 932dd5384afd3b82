"""Aborts a run when its caller disconnects, if its stream asked for that with ON_DISCONNECT_ABORT."""

import asyncio
from contextlib import suppress

from turnwire import v1 as pb
from turnwire_server.api.services.run_follower import Admit
from turnwire_server.commands import run_commands
from turnwire_server.commands.admission import Admission
from turnwire_server.policy.caller import Caller
from turnwire_server.store import runs
from turnwire_server.util.errors import StoreUnavailable
from turnwire_server.util.ids import new_id
from turnwire_server.util.tasks import Tasks


class AbortOnDisconnect:
    """Records a stream as its run's owner, and aborts the run if the stream is lost and no other takes over."""

    def __init__(self, admission: Admission, caller: Caller, tasks: Tasks) -> None:
        self._admission = admission
        self._caller = caller
        self._tasks = tasks
        self._database = admission.database
        self._stream_id = new_id("str")
        self._run_id = ""
        self._busy = asyncio.Lock()

    async def start(self, admit: Admit, new_session_id: str) -> pb.Ack:
        """Seen through even if the stream breaks meanwhile, or a run could start that nothing would abort."""

        async def start() -> pb.Ack:
            async with self._busy:
                ack = await admit(new_session_id)
                await self.own(ack.run_id)
                return ack

        return await self._tasks.shielded(start())

    async def own(self, run_id: str) -> None:
        self._run_id = run_id
        await self._tasks.shielded(runs.set_owning_stream(self._database, run_id, self._stream_id))

    async def abort_if_abandoned(self, grace: float) -> None:
        async with self._busy:
            abort = pb.Command(run_id=self._run_id, abort=pb.Stop(reason="its caller disconnected"))
        while abort.run_id:
            await asyncio.sleep(grace)
            with suppress(StoreUnavailable):
                if await runs.is_owning_stream(self._database, abort.run_id, self._stream_id):
                    await run_commands.admit(self._admission, self._caller, abort)
                return
