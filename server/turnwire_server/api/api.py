"""The one entry to every RPC's handler, so that gRPC and HTTP grant and refuse the same things.

A request may hold 32 MiB and then wait for days, so whatever passes one on lets go of it.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.end_user_view import EndUserView
from turnwire_server.api.intake import Intake
from turnwire_server.api.stream import Context, Outlet, StopReading, Stream, TakeFrame
from turnwire_server.commands import starts
from turnwire_server.commands.admission import Admission
from turnwire_server.files import readers
from turnwire_server.live.journal import Journals
from turnwire_server.policy import end_users
from turnwire_server.policy.caller import Caller, Scope
from turnwire_server.policy.end_user_responses import as_told
from turnwire_server.util.errors import Refused, forbidden
from turnwire_server.util.fairness import Customer, Pool


class Rpc(NamedTuple):
    """One method of the protocol, with its handler."""

    descriptor: MethodDescriptor
    request_type: type[Message]
    scopes: tuple[Scope, ...]
    handler: Callable[..., Awaitable[Any]]

    @property
    def path(self) -> str:
        return f"/{self.descriptor.containing_service.full_name}/{self.descriptor.name}"


class Api:
    """The RPCs of the servicers, found from their descriptors. A method that names no scopes stops the start."""

    def __init__(
        self,
        servicers: Sequence[object],
        journals: Journals,
        admission: Admission,
        intake: Intake,
        file_readers: Pool,
        authenticator: Authenticator,
        heartbeat_seconds: float,
        address_questions: Callable[[Message, Caller], None] | None,
    ) -> None:
        self._address_questions = address_questions
        self._until_revoked = authenticator.until_revoked
        self.heartbeat_seconds = heartbeat_seconds
        self._journals = journals
        self._admission = admission
        self._file_readers = file_readers
        self.open_request = admission.allowances.open_request
        self.open_two_way_stream = admission.allowances.open_two_way_stream
        self.intake = intake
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

    async def call(self, caller: Caller, request: Message, held: AsyncExitStack | None = None) -> Any:
        """Make the unary RPC that takes this type of request, and return its response. `held` is as in `Intake`."""
        rpc = self._by_request_type[type(request)]
        view = self._view(caller)
        handling = self._handle(caller, rpc, view, held, request)
        del request
        response = await handling
        if view:
            await view.filter(response)
        if self._address_questions:
            self._address_questions(response, caller)
        return response

    async def pages(self, caller: Caller, request: Any) -> AsyncIterator[Any]:
        """Every page of a list, from the one that the request names. It changes the request's `page_token`."""
        while True:
            page = await self.call(caller, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def screen_only(self, caller: Caller, session: pb.Session, start: pb.Start) -> starts.Screened | None:
        """What hooks and `redact` would make of a chat's start. None if there are none."""
        readers.read_for(caller.customer, self._file_readers)
        return await starts.screen_only(self._admission, caller, session, start)

    async def stream(
        self,
        caller: Caller,
        request: Message,
        take: TakeFrame,
        context: Context | None = None,
        held: AsyncExitStack | None = None,
        outlet: Outlet | None = None,
    ) -> None:
        """Give each frame of a streaming RPC to `take`, until the stream ends or `take` returns True."""
        rpc = self._by_request_type[type(request)]
        view = self._view(caller)
        if self._address_questions:
            take = partial(self._take_addressed, caller, take)
        with suppress(StopReading):
            async with Stream(take, context, view, rpc.descriptor, self.heartbeat_seconds, outlet) as stream:
                handling = self._handle(caller, rpc, view, held, request, stream)
                del request
                await handling

    def _take_addressed(self, caller: Caller, take: TakeFrame, frame: Message) -> Awaitable[bool | None]:
        assert self._address_questions is not None
        self._address_questions(frame, caller)
        return take(frame)

    async def _handle(
        self,
        caller: Caller,
        rpc: Rpc,
        view: EndUserView | None,
        held: AsyncExitStack | None,
        request: Message,
        *stream: Stream,
    ) -> Any:
        self.authorize(caller, rpc)
        user = caller.end_user or getattr(getattr(request, "start", request), "user_key", "")
        readers.read_for(Customer(caller.tenant, user), self._file_readers)
        async with self._until_revoked(caller), self.intake.turn(caller, held or AsyncExitStack()):
            try:
                if view:
                    await view.confine(request)
                handling = rpc.handler(caller, request, *stream)
                del request
                return await handling
            except Refused as refusal:
                if view:
                    raise as_told(refusal) from None
                raise

    def _view(self, caller: Caller) -> EndUserView | None:
        return None if caller.end_user is None else EndUserView(self._journals.log, self._admission.policies, caller)
