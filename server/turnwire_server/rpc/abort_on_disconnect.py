"""ON_DISCONNECT_ABORT: the one stream whose loss aborts its run."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from turnwire import v1 as pb
from turnwire_server.admission.admission import Admission
from turnwire_server.admission.caller import Caller
from turnwire_server.errors import StoreUnavailable
from turnwire_server.ids import new_id
from turnwire_server.store import runs
from turnwire_server.tasks import Tasks


class Keeper:
    def __init__(self, admission: Admission, caller: Caller, tasks: Tasks) -> None:
        self._admission, self._caller, self._tasks = admission, caller, tasks
        self._database, self._stream_id, self._run_id = admission.journals.database, new_id("str"), ""
        self._busy = asyncio.Lock()

    async def start(self, admit: Callable[[str], Awaitable[pb.Ack]], new_session_id: str) -> pb.Ack:
        """Seen through even if the stream breaks meanwhile, or a run could start that nothing would abort."""

        async def start() -> pb.Ack:
            async with self._busy:
                ack = await admit(new_session_id)
                await self.keep(ack.run_id)
                return ack

        return await self._tasks.shielded(start())

    async def keep(self, run_id: str) -> None:
        self._run_id = run_id
        await self._tasks.shielded(runs.set_keeper(self._database, run_id, self._stream_id))

    async def abort_if_abandoned(self, grace: float) -> None:
        async with self._busy:
            abort = pb.Command(run_id=self._run_id, abort=pb.Stop(reason="its caller disconnected"))
        while abort.run_id:
            await asyncio.sleep(grace)
            with suppress(StoreUnavailable):
                if await runs.is_keeper(self._database, abort.run_id, self._stream_id):
                    await self._admission.command(self._caller, abort)
                return
