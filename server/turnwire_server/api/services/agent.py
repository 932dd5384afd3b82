"""The RPCs that start, follow, steer, rate and list runs, and that list approvals, calls, agents and usage."""

from functools import partial

from turnwire import v1 as pb
from turnwire_server.api.grpc.handlers import needs
from turnwire_server.api.intake import Intake
from turnwire_server.api.services import model_requests
from turnwire_server.api.services.abort_on_disconnect import AbortOnDisconnect
from turnwire_server.api.services.reading_rights import require_reader_or_approver
from turnwire_server.api.services.run_follower import RunFollower, outcome_of, read_from, readable_run
from turnwire_server.api.services.run_stream import RunStream
from turnwire_server.api.stream import Stream
from turnwire_server.commands import ratings, run_commands, starts
from turnwire_server.commands.admission import Admission
from turnwire_server.live.activity_feed import starting_position
from turnwire_server.live.journal import Journals
from turnwire_server.models.routing.catalog import Models
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller
from turnwire_server.store import runs, sessions, waits
from turnwire_server.store.log import SessionRef
from turnwire_server.store.reports import activity, run_lists, usage
from turnwire_server.util.errors import invalid
from turnwire_server.util.tasks import Tasks


class AgentService:
    """The handlers of `turnwire.v1.AgentService`."""

    def __init__(
        self,
        admission: Admission,
        intake: Intake,
        journals: Journals,
        models: Models,
        tasks: Tasks,
        disconnect_grace: float,
    ) -> None:
        self._admission = admission
        self._intake = intake
        self._journals = journals
        self._database = journals.database
        self._models = models
        self._tasks = tasks
        self._disconnect_grace = disconnect_grace

    @needs("run", "read")
    async def Run(self, caller: Caller, first: pb.RunRequest, stream: Stream) -> None:
        kind = first.WhichOneof("frame")
        if kind not in ("start", "attach"):
            raise invalid("frame", "the first frame must be start or attach")
        on_disconnect = getattr(first, kind).on_disconnect
        validation.known(pb.OnDisconnect, on_disconnect, "on_disconnect")
        ownership = (
            AbortOnDisconnect(self._admission, caller, self._tasks) if on_disconnect == pb.ON_DISCONNECT_ABORT else None
        )
        if kind == "start" or ownership:
            caller.require("run")
        with RunFollower(self._journals, caller) as follower:
            try:
                if kind == "start":
                    admit = partial(starts.admit, self._admission, caller, first.start)
                    await follower.start(
                        first.start.session_id, partial(ownership.start, admit) if ownership else admit
                    )
                    del first, admit
                else:
                    await follower.attach(first.attach.run_id, first.attach.after_sequence)
                    if ownership:
                        await ownership.own(follower.ack.run_id)
                await RunStream(self._admission, self._intake, caller, stream, follower).serve()
            finally:
                if ownership and not follower.done and not self._journals.feeds.closed:
                    self._tasks.spawn(ownership.abort_if_abandoned(self._disconnect_grace))

    @needs("run")
    async def Ask(self, caller: Caller, request: pb.AskRequest) -> pb.AskResponse:
        admit = partial(self._start_with_no_stream, caller, request.start)
        waiting = outcome_of(self._journals, caller, request, request.start.session_id, admit)
        del request, admit
        outcome = await waiting
        page = outcome.messages.response
        ended = outcome.ended
        return pb.AskResponse(
            text=ended.text if ended else "",
            output_json=ended.output_json if ended else "",
            messages=page.messages,
            next_page_token=page.next_page_token,
            **outcome.response_fields(),
        )

    @needs("read", "approve")
    async def Watch(self, caller: Caller, request: pb.WatchRequest, stream: Stream) -> None:
        if not request.stop_at_end:
            caller.require("read")
        await require_reader_or_approver(self._database, caller, request.session_id)
        key = SessionRef(caller.tenant, request.session_id)
        with self._journals.feeds.open(key, user=caller.customer.user) as feed:
            newest = await read_from(self._journals, feed, request.after_sequence)
            await stream.accept()
            while not (request.stop_at_end and feed.cursor >= newest):
                # Only the frame is kept while the write waits: the events hold whole rows of the log.
                if (frame := pb.WatchResponse(events=await feed.next())).events:
                    await stream.write(frame)

    @needs("read")
    async def WatchActivity(self, caller: Caller, request: pb.WatchActivityRequest, stream: Stream) -> None:
        feed = self._journals.activity
        if not set(request.types).issubset(activity.TYPES):
            raise invalid("types", f"the types are {', '.join(activity.TYPES)}")
        if request.from_now and request.cursor:
            raise invalid("from_now", "give it or a cursor, not both")
        user_key = request.user_key if request.HasField("user_key") else None
        selection = activity.Selection(caller.tenant, set(request.types), user_key)
        span = await feed.span(caller.tenant)
        position = span.newest if request.from_now else starting_position(caller.tenant, span, request.cursor)
        page = activity.Page([], position)
        while True:
            cursor = activity.cursor_at(caller.tenant, page.position)
            await stream.write(pb.WatchActivityResponse(items=page.items, cursor=cursor))
            if request.stop_at_end and page.position >= span.newest:
                return
            page = await feed.next_page(selection, page.position)

    @needs("run", "approve", "host")
    async def Send(self, caller: Caller, request: pb.SendRequest) -> pb.SendResponse:
        if request.HasField("start"):
            caller.require("run")
            return pb.SendResponse(ack=await self._start_with_no_stream(caller, request.start))
        return pb.SendResponse(ack=await run_commands.admit(self._admission, caller, request.command))

    @needs("read", "run")
    async def GetRun(self, caller: Caller, request: pb.GetRunRequest) -> pb.GetRunResponse:
        return pb.GetRunResponse(run=await readable_run(self._database, caller, request.run_id))

    @needs("read", "admin")
    async def ListRuns(self, caller: Caller, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
        await self._check_session(caller, request.session_id)
        return await run_lists.list_runs(self._database, caller.tenant, request)

    @needs("run")
    async def RateRun(self, caller: Caller, request: pb.RateRunRequest) -> pb.RateRunResponse:
        await ratings.admit(self._admission, caller, request)
        return pb.RateRunResponse()

    @needs("read", "approve")
    async def ListApprovals(self, caller: Caller, request: pb.ListApprovalsRequest) -> pb.ListApprovalsResponse:
        await self._check_session(caller, request.session_id)
        return await waits.list_approvals(self._database, caller.tenant, request)

    @needs("read", "approve")
    async def ListCalls(self, caller: Caller, request: pb.ListCallsRequest) -> pb.ListCallsResponse:
        await self._check_session(caller, request.session_id)
        return await waits.list_calls(self._database, caller.tenant, request)

    @needs("read")
    async def GetModelRequest(self, caller: Caller, request: pb.GetModelRequestRequest, stream: Stream) -> None:
        run = await runs.get(self._database, caller.tenant, request.run_id)
        key = SessionRef(caller.tenant, run.session_id)
        for frame in await model_requests.frames(self._journals.log, self._models, key, request):
            await stream.write(pb.GetModelRequestResponse(request=frame))

    @needs("read", "admin")
    async def GetUsage(self, caller: Caller, request: pb.GetUsageRequest) -> pb.GetUsageResponse:
        report = await usage.report(self._database, caller.tenant, request)
        if quota := self._admission.policies.tenant(caller.tenant).max_daily_usd:
            report.daily_quota_usd = f"{quota:f}"
        return report

    @needs("read", "run")
    async def ListAgents(self, caller: Caller, request: pb.ListAgentsRequest) -> pb.ListAgentsResponse:
        token = validation.label(request.page_token, "page_token")
        return await self._admission.planner.agents_of(caller.tenant).page(token)

    async def _check_session(self, caller: Caller, session_id: str) -> None:
        if session_id:
            await sessions.get(self._database, SessionRef(caller.tenant, session_id))

    async def _start_with_no_stream(self, caller: Caller, start: pb.Start, new_session_id: str = "") -> pb.Ack:
        if start.on_disconnect == pb.ON_DISCONNECT_ABORT:
            raise invalid("on_disconnect", "only a Run stream can abort its run by breaking")
        return await starts.admit(self._admission, caller, start, new_session_id)
