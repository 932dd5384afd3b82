import asyncio
from contextlib import suppress
from functools import partial

from turnwire import v1 as pb
from turnwire_server.control.admission import Admission
from turnwire_server.control.caller import Caller
from turnwire_server.errors import Refused, invalid
from turnwire_server.ids import new_id
from turnwire_server.rpc.auth import Context
from turnwire_server.rpc.binding import needs
from turnwire_server.rpc.following import Follower, read_from
from turnwire_server.rpc.run_stream import RunStream
from turnwire_server.store import runs, sessions
from turnwire_server.store.log import SessionKey
from turnwire_server.tasks import Tasks


class AgentService:
    def __init__(self, admission: Admission, tasks: Tasks, disconnect_grace: float) -> None:
        self._admission, self._journals, self._database = admission, admission.journals, admission.journals.database
        self._tasks, self._disconnect_grace = tasks, disconnect_grace

    @needs("run", "read", "approve")
    async def Run(self, caller: Caller, context: Context) -> None:
        first = await context.read()
        kind = first.WhichOneof("frame") if isinstance(first, pb.RunRequest) else None
        if kind not in ("start", "attach"):
            raise invalid("frame", "the first frame must be start or attach")
        keeps_run = getattr(first, kind).on_disconnect == pb.ON_DISCONNECT_ABORT
        if kind == "start" or keeps_run:
            caller.require("run")
        with Follower(self._journals, caller.tenant) as follower:
            if kind == "start":
                await follower.start(first.start.session_id, partial(self._admission.start, caller, first.start))
            else:
                await self._attach(caller, first.attach, follower)
            stream_id = new_id("str")
            try:
                if keeps_run:
                    await self._tasks.shielded(runs.set_keeper(self._database, follower.ack.run_id, stream_id))
                await RunStream(self._admission, caller, context, follower).serve()
            finally:
                if keeps_run and not follower.done and not self._journals.feeds.closed:
                    self._tasks.spawn(self._abort_if_abandoned(caller, follower.ack.run_id, stream_id))

    @needs("run")
    async def Ask(self, caller: Caller, request: pb.AskRequest) -> pb.AskResponse:
        with Follower(self._journals, caller.tenant) as follower:
            await follower.start(request.start.session_id, partial(self._admission.start, caller, request.start))
            settled = await follower.settle()
        ack, page, ended = follower.ack, settled.messages.response, settled.ended
        return pb.AskResponse(
            session_id=ack.session_id,
            run_id=ack.run_id,
            text=ended.text if ended else "",
            output_json=ended.output_json if ended else "",
            receipt=ended.receipt if ended else None,
            pending_approvals=settled.pending.values(),
            messages=page.messages,
            next_page_token=page.next_page_token,
        )

    @needs("read")
    async def Watch(self, caller: Caller, request: pb.WatchRequest, context: Context) -> None:
        with self._journals.feeds.open(SessionKey(caller.tenant, request.session_id)) as feed:
            newest = await read_from(self._journals, feed, request.after_sequence)
            await context.send_initial_metadata(())
            while not (request.stop_at_end and feed.cursor >= newest):
                if events := await feed.next():
                    await context.write(pb.WatchResponse(events=events))

    @needs("run", "approve")
    async def Send(self, caller: Caller, request: pb.SendRequest) -> pb.SendResponse:
        if request.HasField("start"):
            caller.require("run")
            return pb.SendResponse(ack=await self._admission.start(caller, request.start))
        return pb.SendResponse(ack=await self._admission.command(caller, request.command))

    @needs("read", "run")
    async def GetRun(self, caller: Caller, request: pb.GetRunRequest) -> pb.GetRunResponse:
        return pb.GetRunResponse(run=await self._readable_run(caller, request.run_id))

    @needs("read", "admin")
    async def ListRuns(self, caller: Caller, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
        await self._check_session(caller, request.session_id)
        return await runs.list_runs(self._database, caller.tenant, request)

    @needs("read", "approve")
    async def ListApprovals(self, caller: Caller, request: pb.ListApprovalsRequest) -> pb.ListApprovalsResponse:
        await self._check_session(caller, request.session_id)
        return await runs.list_approvals(self._database, caller.tenant, request)

    async def _check_session(self, caller: Caller, session_id: str) -> None:
        if session_id:
            await sessions.get(self._database, SessionKey(caller.tenant, session_id))

    async def _readable_run(self, caller: Caller, run_id: str) -> pb.RunInfo:
        """Whoever started a run may come back to it without the scope `read`."""
        run = await runs.get(self._database, caller.tenant, run_id)
        if run.principal != caller.principal:
            caller.require("read")
        return run

    async def _attach(self, caller: Caller, attach: pb.Attach, follower: Follower) -> None:
        run = await self._readable_run(caller, attach.run_id)
        cursor = attach.after_sequence or run.after_sequence
        ack = pb.Ack(session_id=run.session_id, run_id=run.run_id, after_sequence=cursor)
        await follower.join(ack, ended=run.HasField("receipt"))

    async def _abort_if_abandoned(self, caller: Caller, run_id: str, stream_id: str) -> None:
        await asyncio.sleep(self._disconnect_grace)
        if await runs.is_keeper(self._database, run_id, stream_id):
            with suppress(Refused):
                abort = pb.Command(run_id=run_id, abort=pb.Stop(reason="its caller disconnected"))
                await self._admission.command(caller, abort)
