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
        "ListApprovalsRequest": f"session_id user_key soonest_first {_PAGE}",
        "ListCallsRequest": f"session_id state user_key soonest_first {_PAGE}",
        "ListMessagesRequest": f"session_id run_id {_PAGE}",
        "ListRunsRequest": f"session_id state user_key since_time before_time stop_reasons name {_PAGE}",
        "ListSessionsRequest": f"session_key user_key {_PAGE}",
        "RateRunRequest": "request_id run_id score comment",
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
    return await _confine_part(database, caller, request, "")


async def _confine_part(database: Database, caller: Caller, message: Any, path: str) -> str:
    """Checks each field, at any depth, against what the end user may set and owns."""
    open_fields = OPEN_FIELDS[message.DESCRIPTOR.name]
    session_id = ""
    for field, value in message.ListFields():
        name = path + field.name
        if field.name not in open_fields:
            raise forbidden(f"{name}: an end user's token cannot set this", name)
        if field.name == "user_key" and value != caller.user_key:
            raise forbidden(f"{name}: an end user's token reaches only its own user's sessions", name)
        if field.name in ("session_id", "run_id", "approval_id"):
            session_id = await _own_session(database, caller, field.name, value)
        elif field.message_type and field.message_type.name in OPEN_FIELDS:
            session_id = await _confine_part(database, caller, value, f"{name}.") or session_id
    if isinstance(message, pb.Start) and not message.agent.name:
        raise forbidden("an end user's token may run only named agents", "agent.name")
    if "user_key" in open_fields:
        message.user_key = caller.user_key
    return session_id


async def _own_session(database: Database, caller: Caller, field: str, id_: str) -> str:
    """The session that this id belongs to. Another user's is refused just as one that does not exist."""
    if field == "run_id":
        session_id = (await runs.get(database, caller.tenant, id_)).session_id
        missing = not_found("run", id_, "run_id")
    elif field == "approval_id":
        session_id = await waits.session_of_approval(database, caller.tenant, id_)
        missing = not_found("approval", id_, "decide.approval_id")
    else:
        session_id = id_
        missing = SessionRef(caller.tenant, id_).missing()
    if (await sessions.get(database, SessionRef(caller.tenant, session_id))).user_key != caller.user_key:
        raise missing
    return session_id
