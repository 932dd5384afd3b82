"""The generated stubs of every service, for whatever the clients' verbs do not cover."""

import grpc

from turnwire.v1.admin_service_pb2_grpc import AdminServiceStub
from turnwire.v1.agent_service_pb2_grpc import AgentServiceStub
from turnwire.v1.session_service_pb2_grpc import SessionServiceStub
from turnwire.v1.stored_agent_service_pb2_grpc import StoredAgentServiceStub
from turnwire.v1.tool_service_pb2_grpc import ToolServiceStub
from turnwire.v1.user_service_pb2_grpc import UserServiceStub
from turnwire.v1.workflow_service_pb2_grpc import WorkflowServiceStub


class AsyncStubs:
    """One generated stub for each service, on a grpc.aio channel."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.agent = AgentServiceStub(channel)
        self.tool = ToolServiceStub(channel)
        self.session = SessionServiceStub(channel)
        self.workflow = WorkflowServiceStub(channel)
        self.admin = AdminServiceStub(channel)
        self.user = UserServiceStub(channel)
        self.stored_agent = StoredAgentServiceStub(channel)


class SyncStubs:
    """The same stubs as AsyncStubs. A type checker tells them apart by the channel."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.agent = AgentServiceStub(channel)
        self.tool = ToolServiceStub(channel)
        self.session = SessionServiceStub(channel)
        self.workflow = WorkflowServiceStub(channel)
        self.admin = AdminServiceStub(channel)
        self.user = UserServiceStub(channel)
        self.stored_agent = StoredAgentServiceStub(channel)
