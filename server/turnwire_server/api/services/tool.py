"""The RPCs that host, list and invoke tools, and that list their effects and the audit log."""

from functools import partial

from turnwire import v1 as pb
from turnwire_server.api.grpc.handlers import needs
from turnwire_server.api.services.host_stream import HostStream
from turnwire_server.api.services.run_follower import outcome_of
from turnwire_server.api.stream import Stream
from turnwire_server.commands import invoke_and_compact
from turnwire_server.commands.admission import Admission
from turnwire_server.live.journal import Journals
from turnwire_server.planning.planner import Planner
from turnwire_server.policy.caller import Caller
from turnwire_server.session.bound_tools import offered
from turnwire_server.store import runs, sessions
from turnwire_server.store.ledger import reading
from turnwire_server.store.log import SessionRef
from turnwire_server.store.reports import audit
from turnwire_server.tools.hosts import Hosts

MAX_LISTED_BYTES = 2 << 20


class ToolService:
    """The handlers of `turnwire.v1.ToolService`."""

    def __init__(self, admission: Admission, journals: Journals, planner: Planner, hosts: Hosts) -> None:
        self._admission = admission
        self._planner = planner
        self._journals = journals
        self._hosts = hosts

    @needs("host")
    async def Host(self, caller: Caller, first: pb.HostRequest, stream: Stream) -> None:
        await HostStream(self._hosts, self._journals, self._planner, caller).serve(first.hello, stream)

    @needs("read", "run")
    async def ListTools(self, caller: Caller, request: pb.ListToolsRequest) -> pb.ListToolsResponse:
        plan = await self._planner.for_tools(caller, request.agent)
        page = pb.ListToolsResponse(warnings=() if request.page_token else plan.warnings)
        size = 0
        for tool in (each for each in offered(plan) if each.name > request.page_token):
            size += tool.ByteSize()
            if size > MAX_LISTED_BYTES and page.tools:
                page.next_page_token = page.tools[-1].name
                break
            page.tools.append(tool)
        return page

    @needs("run")
    async def Invoke(self, caller: Caller, request: pb.InvokeRequest) -> pb.InvokeResponse:
        invoke = partial(invoke_and_compact.invoke, self._admission, self._planner, caller, request)
        outcome = await outcome_of(self._journals, caller, request, request.session_id, lambda _: invoke())
        result = outcome.latest.tool_ended.result if outcome.latest.HasField("tool_ended") else None
        return pb.InvokeResponse(result=result, **outcome.response_fields())

    @needs("read", "admin")
    async def ListAudit(self, caller: Caller, request: pb.ListAuditRequest) -> pb.ListAuditResponse:
        page = await audit.list_entries(self._journals.database, caller.tenant, request)
        if request.run_id and not page.entries:
            # Entries outlive their run, so it need exist only if there are none.
            await runs.get(self._journals.database, caller.tenant, request.run_id)
        return page

    @needs("read")
    async def ListEffects(self, caller: Caller, request: pb.ListEffectsRequest) -> pb.ListEffectsResponse:
        if request.session_id:
            await sessions.get(self._journals.database, SessionRef(caller.tenant, request.session_id))
        return await reading.list_effects(self._journals.database, caller.tenant, request)
