from turnwire import v1 as pb
from turnwire_server.admission import validation
from turnwire_server.admission.admission import Admission
from turnwire_server.admission.caller import Caller
from turnwire_server.errors import invalid
from turnwire_server.models.catalog import Models
from turnwire_server.rpc.handlers import needs
from turnwire_server.scheduling import dead_letters
from turnwire_server.store import limits
from turnwire_server.webhooks.delivery import Webhooks


class AdminService:
    def __init__(self, admission: Admission, models: Models, webhooks: Webhooks) -> None:
        self._admission = admission
        self._journals = admission.journals
        self._models = models
        self._webhooks = webhooks

    @needs("admin")
    async def RetryRun(self, caller: Caller, request: pb.RetryRunRequest) -> pb.RetryRunResponse:
        return pb.RetryRunResponse(ack=await dead_letters.retry(self._admission, self._models, caller, request))

    @needs("admin")
    async def RetryDeadLetters(
        self, caller: Caller, request: pb.RetryDeadLettersRequest
    ) -> pb.RetryDeadLettersResponse:
        return await dead_letters.retry_page(self._admission, self._models, caller, request)

    @needs("admin")
    async def DismissRun(self, caller: Caller, request: pb.DismissRunRequest) -> pb.DismissRunResponse:
        await dead_letters.dismiss(self._admission, caller, request.run_id)
        return pb.DismissRunResponse()

    @needs("admin")
    async def SetKillSwitch(self, caller: Caller, request: pb.SetKillSwitchRequest) -> pb.SetKillSwitchResponse:
        validation.remark(request.kill_switch.reason, "kill_switch.reason")
        if not validation.label(request.kill_switch.tool_pattern, "kill_switch.tool_pattern"):
            raise invalid("kill_switch.tool_pattern", 'name the tools, or "*" for all')
        journals = self._journals
        await limits.set_switch(journals.database, caller.tenant, request, caller.principal, journals.clock.now())
        return pb.SetKillSwitchResponse()

    @needs("admin")
    async def ListKillSwitches(
        self, caller: Caller, request: pb.ListKillSwitchesRequest
    ) -> pb.ListKillSwitchesResponse:
        return pb.ListKillSwitchesResponse(
            kill_switches=await limits.list_switches(self._journals.database, caller.tenant)
        )

    @needs("admin")
    async def ListWebhooks(self, caller: Caller, request: pb.ListWebhooksRequest) -> pb.ListWebhooksResponse:
        return pb.ListWebhooksResponse(webhooks=await self._webhooks.describe(caller.tenant))
