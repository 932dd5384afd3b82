"""When an approver may read a session without the scope `read`."""

from turnwire import v1 as pb
from turnwire_server.policy.caller import Caller
from turnwire_server.session.waits import may_decide
from turnwire_server.store import waits
from turnwire_server.store.databases.base import Database
from turnwire_server.util.errors import forbidden


async def require_reader_or_approver(database: Database, caller: Caller, session_id: str) -> None:
    """Staff who must decide something may read the conversation behind it, for as long as it waits."""
    if "read" in caller.scopes or "approve" not in caller.scopes or caller.end_user is not None or not session_id:
        return caller.require("read")
    listed = await waits.list_approvals(database, caller.tenant, pb.ListApprovalsRequest(session_id=session_id))
    if any(may_decide(each, caller.principal, caller.scopes, is_end_user=False) for each in listed.approvals):
        return None
    calls = (await waits.list_calls(database, caller.tenant, pb.ListCallsRequest(session_id=session_id))).calls
    if any(not call.HasField("question") for call in calls):
        return None
    raise forbidden(f"nothing in this session waits for {caller.principal!r}, who lacks the scope 'read'")
