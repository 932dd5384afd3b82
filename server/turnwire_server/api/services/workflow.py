"""The RPCs that list and start workflows, and emit their events."""

from turnwire import v1 as pb
from turnwire_server.api.grpc.handlers import needs
from turnwire_server.policy.caller import Caller
from turnwire_server.scheduling.triggers import Triggers


class WorkflowService:
    """The handlers of `turnwire.v1.WorkflowService`."""

    def __init__(self, triggers: Triggers) -> None:
        self._triggers = triggers

    @needs("read", "run")
    async def ListWorkflows(self, caller: Caller, request: pb.ListWorkflowsRequest) -> pb.ListWorkflowsResponse:
        return pb.ListWorkflowsResponse(workflows=self._triggers.describe(caller.tenant))

    @needs("run")
    async def StartWorkflow(self, caller: Caller, request: pb.StartWorkflowRequest) -> pb.StartWorkflowResponse:
        return pb.StartWorkflowResponse(ack=await self._triggers.start(caller, request))

    @needs("run")
    async def EmitEvent(self, caller: Caller, request: pb.EmitEventRequest) -> pb.EmitEventResponse:
        return pb.EmitEventResponse(acks=await self._triggers.emit(caller, request))
