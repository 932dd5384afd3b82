"""The RPCs for operators: dead letters, kill switches, webhooks, health, backtests and rehearsals."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from turnwire import v1 as pb
from turnwire_server.api.grpc.handlers import needs
from turnwire_server.api.health import SCHEDULER, Health
from turnwire_server.api.stream import Stream
from turnwire_server.backtest.running import Backtests
from turnwire_server.commands.dead_letters import DeadLetters
from turnwire_server.live.journal import Journals
from turnwire_server.models.routing.catalog import Models
from turnwire_server.planning.known_tools import KnownTools
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import agents, validation
from turnwire_server.policy.caller import Caller
from turnwire_server.redaction.content import Redaction
from turnwire_server.rehearsal.running import Rehearsals
from turnwire_server.store import hold, kill_switches
from turnwire_server.store.paging import MAX_PAGE_BYTES
from turnwire_server.store.reports import failing_models
from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.mcp.source import McpSource
from turnwire_server.util.errors import invalid
from turnwire_server.util.tool_patterns import covers, lenient
from turnwire_server.webhooks.sending import Webhooks

MAX_MATCHED_TOOLS = 1000


@dataclass
class AdminService:
    """The handlers of `turnwire.v1.AdminService`."""

    dead_letters: DeadLetters
    journals: Journals
    planner: Planner
    models: Models
    webhooks: Webhooks
    hosts: Hosts
    mcp: McpSource
    known_tools: KnownTools
    health: Health
    backtests: Backtests
    rehearsals: Rehearsals
    last_reload_failed: Callable[[], bool]

    @needs("admin")
    async def RetryRun(self, caller: Caller, request: pb.RetryRunRequest) -> pb.RetryRunResponse:
        return pb.RetryRunResponse(ack=await self.dead_letters.retry(caller, request))

    @needs("admin")
    async def RetryDeadLetters(
        self, caller: Caller, request: pb.RetryDeadLettersRequest
    ) -> pb.RetryDeadLettersResponse:
        return await self.dead_letters.retry_page(caller, request)

    @needs("admin")
    async def DismissRun(self, caller: Caller, request: pb.DismissRunRequest) -> pb.DismissRunResponse:
        await self.dead_letters.dismiss(caller, request.run_id)
        return pb.DismissRunResponse()

    @needs("admin")
    async def SetKillSwitch(self, caller: Caller, request: pb.SetKillSwitchRequest) -> pb.SetKillSwitchResponse:
        reason = validation.remark(request.kill_switch.reason, "kill_switch.reason")
        request.kill_switch.reason = await Redaction(self.planner.policies.redact_anywhere()).remark(reason)
        pattern = validation.label(request.kill_switch.tool_pattern, "kill_switch.tool_pattern")
        if not (lenient(pattern) if request.engaged else pattern):
            raise invalid("kill_switch.tool_pattern", 'name the tools, or "*" for all')
        database, now = self.journals.database, self.journals.clock.now()
        await kill_switches.set_switch(database, caller.tenant, request, caller.principal, now)
        # Only now, so that the switch does not wait for an MCP server.
        return await self._matched_by(pattern, caller.tenant) if request.engaged else pb.SetKillSwitchResponse()

    async def _matched_by(self, pattern: str, tenant: str) -> pb.SetKillSwitchResponse:
        known, unlisted = await self.known_tools.names(self.planner.policies, tenant)
        matched = sorted(name for name in known if covers(pattern, name))
        warnings = [f"The tools of the MCP server {name!r} could not be listed." for name in unlisted]
        if not matched:
            nothing = f"{pattern!r} matches no tool that the server knows, so it may stop nothing. Check its spelling."
            warnings.insert(0, nothing)
        return pb.SetKillSwitchResponse(tool_names=matched[:MAX_MATCHED_TOOLS], warning=" ".join(warnings))

    @needs("admin")
    async def ListKillSwitches(
        self, caller: Caller, request: pb.ListKillSwitchesRequest
    ) -> pb.ListKillSwitchesResponse:
        return pb.ListKillSwitchesResponse(
            kill_switches=await kill_switches.list_switches(self.journals.database, caller.tenant)
        )

    @needs("admin")
    async def ListWebhooks(self, caller: Caller, request: pb.ListWebhooksRequest) -> pb.ListWebhooksResponse:
        return pb.ListWebhooksResponse(webhooks=await self.webhooks.describe(caller.tenant))

    @needs("admin")
    async def ResumeWebhooks(self, caller: Caller, request: pb.ResumeWebhooksRequest) -> pb.ResumeWebhooksResponse:
        await self.webhooks.resume(caller.tenant)
        return pb.ResumeWebhooksResponse()

    @needs("admin")
    async def GetHealth(self, caller: Caller, request: pb.GetHealthRequest) -> pb.GetHealthResponse:
        policies = self.planner.policies
        policy = policies.tenant(caller.tenant)
        hosts = await self.hosts.describe(caller.tenant)
        wanted = {
            name
            async for each in self.planner.agents_of(caller.tenant).published()
            for name in each.definition.toolsets
        }
        fitting = sum(size <= MAX_PAGE_BYTES for size in accumulate(host.ByteSize() for host in hosts))
        failing = await failing_models.of_tenant(self.journals.database, caller.tenant, self.journals.clock.now())
        return pb.GetHealthResponse(
            hosts=hosts[:fitting],
            unserved_toolsets=sorted(wanted - {toolset.name for host in hosts for toolset in host.toolsets}),
            mcp_servers=[each for each in self.mcp.describe() if agents.permits(policy.mcp_servers, each.name)],
            resting_keys=[key for key in self.models.resting_keys() if _concerns(policy.models, key)],
            kill_switches=await kill_switches.list_switches(self.journals.database, caller.tenant),
            hold_reason=await hold.reason(self.journals.database),
            last_reload_failed=self.last_reload_failed(),
            scheduler_unavailable=not self.health.passes(SCHEDULER),
            failing_models=[each for each in failing if agents.permits(policy.models, each.model)],
        )

    @needs("admin")
    async def BacktestRules(self, caller: Caller, request: pb.BacktestRulesRequest, stream: Stream) -> None:
        caller.require("read")  # An expression can ask anything about a conversation.
        await stream.accept()
        await self.backtests.run(caller.tenant, request, stream.write)

    @needs("admin")
    async def Rehearse(self, caller: Caller, request: pb.RehearseRequest, stream: Stream) -> None:
        caller.require("read")  # The report quotes conversations.
        await stream.accept()
        await self.rehearsals.run(caller.tenant, request, stream.write)


def _concerns(allowed_models: list[str] | None, key: pb.RestingKey) -> bool:
    """Whether a tenant may use some model that the key rests for."""
    if key.model or allowed_models is None:
        return agents.permits(allowed_models, key.model)
    return agents.permits([pattern.partition(":")[0] for pattern in allowed_models], key.provider)
