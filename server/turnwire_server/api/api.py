"""The one entry to every RPC's handler, so that gRPC and HTTP grant and refuse the same things."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.end_user_view import EndUserView
from turnwire_server.api.heartbeat import Heartbeat
from turnwire_server.live.journal import Journals
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import end_users
from turnwire_server.policy.caller import Caller, Scope
from turnwire_server.store.log import SessionRef
from turnwire_server.util.errors import forbidden


class ResponseStream(Protocol):
    """Where a streaming handler writes. The names are those of gRPC's context, which is one."""

    async def send_initial_metadata(self, initial_metadata: tuple[()], /) -> None:
        """Tell the client that its request is accepted."""

    async def write(self, message: Any, /) -> None: ...


class Rpc(NamedTuple):
    """One method of the protocol, with its handler."""

    descriptor: MethodDescriptor
    request_type: type[Message]
    scopes: tuple[Scope, ...]
    handler: Callable[..., Awaitable[Any]]


class Api:
    """The RPCs of the servicers, found from their descriptors. A method that names no scopes stops the start."""

    def __init__(
        self,
        servicers: Sequence[object],
        journals: Journals,
        planner: Planner,
        authenticator: Authenticator,
        heartbeat_seconds: float,
    ) -> None:
        self._until_revoked = authenticator.until_revoked
        self._heartbeat_seconds = heartbeat_seconds
        self._journals = journals
        self._planner = planner
        self.rpcs: list[Rpc] = []
        for servicer in servicers:
            service = descriptor_pool.Default().FindServiceByName(f"turnwire.v1.{type(servicer).__name__}")
            for method in service.methods:
                handler = getattr(servicer, method.name)
                self.rpcs.append(
                    Rpc(method, message_factory.GetMessageClass(method.input_type), handler.scopes, handler)
                )
        self._by_request_type = {rpc.request_type: rpc for rpc in self.rpcs}

    def authorize(self, caller: Caller, rpc: Rpc) -> None:
        """Refuse a caller who may not use this RPC at all. It needs no request, so none has to be read first."""
        caller.require(*rpc.scopes)
        if caller.user_key is not None and rpc.request_type.DESCRIPTOR.name not in end_users.OPEN_FIELDS:
            raise forbidden(f"an end user's token cannot use {rpc.descriptor.name}")

    async def call(self, caller: Caller, request: Message, stream: ResponseStream | None = None) -> Any:
        """Make the RPC that takes this type of request. Returns its response, unless it writes them to `stream`."""
        rpc = self._by_request_type[type(request)]
        self.authorize(caller, rpc)
        if stream is None:
            async with self._until_revoked(caller):
                return await self._handle(caller, rpc, request, None)
        async with Heartbeat(stream, rpc.descriptor, self._heartbeat_seconds) as heartbeat, self._until_revoked(caller):
            return await self._handle(caller, rpc, request, heartbeat)

    async def _handle(self, caller: Caller, rpc: Rpc, request: Message, stream: ResponseStream | None) -> Any:
        view = None
        if caller.user_key is not None:
            session_id = await end_users.confine(self._journals.database, caller, request)
            view = self._view(caller, session_id, stream)
            if isinstance(request, pb.GetBlobRequest):
                await view.check_blob(request)
        if stream is not None:
            return await rpc.handler(caller, request, view or stream)
        response = await rpc.handler(caller, request)
        return await view.filtered(response) if view else response

    async def call_bidirectional(self, caller: Caller, rpc: Rpc, context: ResponseStream) -> None:
        """Serve an RPC whose handler reads its own requests from gRPC's context, and so must confine them itself."""
        self.authorize(caller, rpc)
        async with Heartbeat(context, rpc.descriptor, self._heartbeat_seconds) as stream, self._until_revoked(caller):
            await rpc.handler(caller, stream if caller.user_key is None else self._view(caller, "", stream))

    def _view(self, caller: Caller, session_id: str, stream: ResponseStream | None) -> EndUserView:
        key = SessionRef(caller.tenant, session_id)
        return EndUserView(self._journals.log, self._planner.policies, key, stream)
