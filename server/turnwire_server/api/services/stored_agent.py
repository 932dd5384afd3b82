"""The RPCs that store, publish and archive a tenant's own agents."""

from dataclasses import dataclass

from turnwire import v1 as pb
from turnwire_server.api.grpc.handlers import needs
from turnwire_server.commands.admission import Admission
from turnwire_server.policy import named_agents, validation
from turnwire_server.policy.caller import Caller
from turnwire_server.store import stored_agents
from turnwire_server.util.errors import conflict, invalid, over_limit

MAX_DEFINITION_BYTES = 1 << 20


@dataclass
class StoredAgentService:
    """The handlers of `turnwire.v1.StoredAgentService`."""

    admission: Admission

    @needs("admin")
    async def PutAgent(self, caller: Caller, request: pb.PutAgentRequest) -> pb.PutAgentResponse:
        admission = self.admission
        self._check_name(request.name)
        validation.label(request.request_id, "request_id")
        if request.agent.name:
            raise invalid("agent.name", "leave it empty; to build on an agent of the config, give `extends`")
        if request.agent.ByteSize() > MAX_DEFINITION_BYTES:
            raise over_limit(f"a stored agent takes up to {MAX_DEFINITION_BYTES >> 20} MiB", "agent")
        validation.agent(request.agent)
        base = admission.policies.agents.get(request.extends)
        new = pb.AgentVersion(name=request.name, agent=request.agent, extends=request.extends)
        new.end_users = request.end_users
        if not request.HasField("end_users"):
            # Leaving it out must not open an agent that was for staff.
            current = await stored_agents.find(admission.database.query, caller.tenant, request.name)
            new.end_users = (base is None or base.end_users) and (current is None or current[0].end_users)
        new.principal = caller.principal
        new.create_time.FromMicroseconds(int(admission.journals.clock.now() * 1e6))
        await admission.planner.check_stored(caller.tenant, new)
        screen = admission.screen()
        screen.use(admission.policies.redact_for(request.extends))
        await screen.agent(new.agent)
        return pb.PutAgentResponse(version=await stored_agents.put(admission.database, caller.tenant, request, new))

    @needs("admin")
    async def GetAgent(self, caller: Caller, request: pb.GetAgentRequest) -> pb.GetAgentResponse:
        return pb.GetAgentResponse(version=await self._get(caller, request.name, request.version))

    @needs("admin")
    async def ListAgentVersions(
        self, caller: Caller, request: pb.ListAgentVersionsRequest
    ) -> pb.ListAgentVersionsResponse:
        self._check_name(request.name)
        return await stored_agents.list_versions(self.admission.database, caller.tenant, request)

    @needs("admin")
    async def PublishAgent(self, caller: Caller, request: pb.PublishAgentRequest) -> pb.PublishAgentResponse:
        version = await self._get(caller, request.name, request.version)
        if not request.version:
            raise invalid("version", f"name one, from 1 to {version.latest_version}")
        # A rollback must not wait for an agent that the old version names, and that has been archived since.
        await self.admission.planner.check_stored(caller.tenant, version, with_links=False)
        database, now = self.admission.database, self.admission.journals.clock.now()
        version = await stored_agents.publish(database, caller.tenant, request, caller.principal, now)
        return pb.PublishAgentResponse(version=version)

    @needs("admin")
    async def ArchiveAgent(self, caller: Caller, request: pb.ArchiveAgentRequest) -> pb.ArchiveAgentResponse:
        self._check_name(request.name)
        database, now = self.admission.database, self.admission.journals.clock.now()
        await stored_agents.archive(database, caller.tenant, request.name, caller.principal, now)
        return pb.ArchiveAgentResponse()

    async def _get(self, caller: Caller, name: str, number: int) -> pb.AgentVersion:
        self._check_name(name)
        return await stored_agents.get(self.admission.database.query, caller.tenant, name, number)

    def _check_name(self, name: str) -> None:
        if name in self.admission.policies.agents:
            raise conflict("AGENT_IN_CONFIG", f"the name {name!r} belongs to an agent in the server's config")
        if not named_agents.STORED_NAME.fullmatch(name):
            raise invalid("name", "give 1 to 100 ASCII letters, digits, `_`, `-` and `.`, with no `-` or `.` first")
