"""What an end user's token may ask for: only what is listed here, and only of that user's own sessions."""

from typing import Any

from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.policy.caller import Caller
from turnwire_server.store import runs, sessions, waits
from turnwire_server.store.databases.base import Database
from turnwire_server.store.log import SessionRef
from turnwire_server.util.errors import forbidden, not_found

_PAGE = "page_size page_token"
OPEN_FIELDS = {
    name: frozenset(fields.split())
    for name, fields in {
        "AskRequest": "start run_id return_on_wait",
        "ForkSessionRequest": "session_id title before_sequence take_session_key",
        "GetBlobRequest": "session_id blob_id",
        "GetRunRequest": "run_id",
        "GetSessionRequest": "session_id session_key user_key",
        "ListApprovalsRequest": f"session_id user_key {_PAGE}",
        "ListCallsRequest": f"session_id state user_key {_PAGE}",
        "ListMessagesRequest": f"session_id run_id {_PAGE}",
        "ListRunsRequest": f"session_id state user_key since_time before_time stop_reasons name {_PAGE}",
        "ListSessionsRequest": f"session_key user_key {_PAGE}",
        "RunRequest": "start attach command",
        "SearchSessionsRequest": f"query user_key {_PAGE}",
        "SendRequest": "start command",
        "WatchRequest": "session_id after_sequence stop_at_end",
        # The parts of those requests.
        "Agent": "name deferred_tools",
        "ApproveEdited": "approval_id arguments_json reason",
        "Attach": "run_id after_sequence on_disconnect",
        "Command": "request_id run_id steer follow_up abort pause decide approve_edited resolve_call",
        "Decide": "approval_id approve reason",
        "ResolveCall": "session_id call_id content details_json is_error",
        "Start": "request_id session_id session_key user_key input message_id agent title on_busy on_disconnect "
        "merge_deltas_ms",
    }.items()
}
"""By message, the fields that an end user may set. An RPC whose request is not here is closed to end users.

A `session_id`, `run_id` or `approval_id` must be the user's own, and `user_key` is set to theirs. So list a request
only if it must name one of those three, or its handler filters by `user_key`.
"""


async def confine(database: Database, caller: Caller, request: Message) -> str:
    """Refuse what an end user may not ask, and narrow the rest in place. Returns the session named, if any."""
    if caller.user_key is None:
        return ""
    if isinstance(request, pb.AskRequest) and not request.run_id:
        request.start.SetInParent()
    confinement = _Confinement(database, caller)
    await confinement.check(request)
    return confinement.session_id


class _Confinement:
    """Checks each field of one request, at any depth, against what its end user may set and owns."""

    def __init__(self, database: Database, caller: Caller) -> None:
        self.session_id = ""
        self._database = database
        self._caller = caller

    async def check(self, message: Any, path: str = "") -> None:
        open_fields = OPEN_FIELDS[message.DESCRIPTOR.name]
        for field, value in message.ListFields():
            name = path + field.name
            if field.name not in open_fields:
                raise forbidden(f"{name}: an end user's token cannot set this", name)
            match field.name:
                case "user_key" if value != self._caller.user_key:
                    raise forbidden(f"{name}: an end user's token reaches only its own user's sessions", name)
                case "session_id":
                    if not await self._owns(value):
                        raise SessionRef(self._caller.tenant, value).missing()
                case "run_id":
                    if not await self._owns((await runs.get(self._database, self._caller.tenant, value)).session_id):
                        raise not_found("run", value, "run_id")
                case "approval_id":
                    await self._check_approval(value)
                case _ if field.message_type and field.message_type.name in OPEN_FIELDS:
                    await self.check(value, f"{name}.")
        if isinstance(message, pb.Start) and not message.agent.name:
            raise forbidden("an end user's token may run only the agents in the server's config", "agent.name")
        if "user_key" in open_fields:
            message.user_key = self._caller.user_key

    async def _owns(self, session_id: str) -> bool:
        self.session_id = session_id
        session = await sessions.get(self._database, SessionRef(self._caller.tenant, session_id))
        return session.user_key == self._caller.user_key

    async def _check_approval(self, approval_id: str) -> None:
        if not await self._owns(await waits.session_of_approval(self._database, self._caller.tenant, approval_id)):
            raise not_found("approval", approval_id, "decide.approval_id")
