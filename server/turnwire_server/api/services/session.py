"""The RPCs that read, search, fork, compact and delete sessions."""

from turnwire import v1 as pb
from turnwire_server.admin.erasure import Eraser
from turnwire_server.api import intake
from turnwire_server.api.grpc.handlers import needs
from turnwire_server.api.services.reading_rights import require_reader_or_approver
from turnwire_server.api.services.run_follower import RunFollower, readable_run
from turnwire_server.api.stream import Stream
from turnwire_server.commands import forks, invoke_and_compact
from turnwire_server.commands.admission import Admission
from turnwire_server.live.journal import Journals
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller
from turnwire_server.redaction.content import Redaction
from turnwire_server.store import session_keys, sessions
from turnwire_server.store.log import SessionRef
from turnwire_server.store.reports import search
from turnwire_server.util.errors import conflict, invalid, not_found
from turnwire_server.util.fairness import PerCustomer

BLOB_PIECE_BYTES = 1 << 20


class SessionService:
    """The handlers of `turnwire.v1.SessionService`."""

    def __init__(self, admission: Admission, journals: Journals, planner: Planner, eraser: Eraser) -> None:
        self._admission = admission
        self._planner = planner
        self._journals = journals
        self._database = journals.database
        self._eraser = eraser
        self._downloads = PerCustomer()

    @needs("read", "approve")
    async def GetSession(self, caller: Caller, request: pb.GetSessionRequest) -> pb.GetSessionResponse:
        await require_reader_or_approver(self._database, caller, request.session_id)
        session_id = request.session_id
        if request.session_key:
            if session_id:
                raise invalid("session_key", "give it or session_id, not both")
            session_id = await session_keys.find(self._database, caller.tenant, request.user_key, request.session_key)
            if not session_id:
                raise not_found("session", request.session_key, "session_key", "a key belongs to one user key")
        return pb.GetSessionResponse(session=await sessions.get(self._database, SessionRef(caller.tenant, session_id)))

    @needs("read")
    async def ListSessions(self, caller: Caller, request: pb.ListSessionsRequest) -> pb.ListSessionsResponse:
        return await sessions.list_sessions(self._database, caller.tenant, request)

    @needs("read", "run")
    async def ListMessages(self, caller: Caller, request: pb.ListMessagesRequest) -> pb.ListMessagesResponse:
        if not request.run_id:
            caller.require("read")
        key = await self._key(caller, request.session_id)
        after = 0
        if request.run_id:
            run = await readable_run(self._database, caller, request.run_id)
            if request.session_id not in (run.session_id, run.aside_of_session_id):
                raise not_found("run", request.run_id, "run_id", "it is in another session")
            key = SessionRef(caller.tenant, run.session_id)
            after = run.after_sequence
        return await sessions.list_messages(self._journals.log, key, request, after)

    @needs("read")
    async def SearchSessions(self, caller: Caller, request: pb.SearchSessionsRequest) -> pb.SearchSessionsResponse:
        return await search.search(self._database, caller.tenant, request)

    @needs("run")
    async def ForkSession(self, caller: Caller, request: pb.ForkSessionRequest) -> pb.ForkSessionResponse:
        request.title = await Redaction(self._planner.policies.redact_anywhere()).remark(
            validation.title(request.title)
        )
        return pb.ForkSessionResponse(
            session=await forks.fork(self._journals, self._admission.allowances, caller, request)
        )

    @needs("run")
    async def CompactSession(self, caller: Caller, request: pb.CompactSessionRequest) -> pb.CompactSessionResponse:
        with RunFollower(self._journals, caller) as follower:
            await follower.join(await invoke_and_compact.compact(self._admission, self._planner, caller, request))
            outcome = await follower.wait()
        return pb.CompactSessionResponse(
            compacted=outcome.latest.compacted if outcome.latest.HasField("compacted") else None,
            receipt=outcome.ended.receipt if outcome.ended else None,
        )

    @needs("admin")
    async def DeleteSession(self, caller: Caller, request: pb.DeleteSessionRequest) -> pb.DeleteSessionResponse:
        key = SessionRef(caller.tenant, request.session_id)
        session = await sessions.get(self._database, key)
        if session.parent_session_id:
            raise conflict(
                "SUB_AGENT", f"this is a sub-agent's session; delete its parent, {session.parent_session_id}"
            )
        await self._eraser.delete_session(key)
        return pb.DeleteSessionResponse()

    @needs("read")
    async def GetBlob(self, caller: Caller, request: pb.GetBlobRequest, stream: Stream) -> None:
        key = await self._key(caller, request.session_id)
        await intake.end()
        async with self._downloads.slot(caller.customer):
            data = await sessions.get_blob(self._journals.log, key, request.blob_id)
            for start in range(0, len(data), BLOB_PIECE_BYTES):
                await stream.write(pb.GetBlobResponse(data=data[start : start + BLOB_PIECE_BYTES]))

    async def _key(self, caller: Caller, session_id: str) -> SessionRef:
        """Refuses a session that is not the tenant's."""
        key = SessionRef(caller.tenant, session_id)
        await sessions.get(self._database, key)
        return key
