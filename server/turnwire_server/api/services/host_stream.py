"""One Host stream: the host's frames come up in one task, and the connection's frames go down in another."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from turnwire import v1 as pb
from turnwire_server.api.grpc.requests import parse
from turnwire_server.api.refusals import FAULTS, as_refused, refusal_of
from turnwire_server.api.stream import Stream
from turnwire_server.live.journal import Journals
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.near_misses import near_misses
from turnwire_server.store import toolsets
from turnwire_server.tools.definitions import check_toolset
from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.hosts.connection import HostConnection
from turnwire_server.tools.hosts.versions import can_stand_in
from turnwire_server.util.errors import forbidden, invalid, not_found, over_limit, shutting_down
from turnwire_server.util.redaction import mask_credentials

MAX_TOOLSETS = 10_000
MAX_REASON_LENGTH = 100_000
SMALL_TOOLSET_BYTES = 16 << 10
logger = logging.getLogger(__name__)


class HostStream:
    """Serves one call of the Host RPC."""

    def __init__(self, hosts: Hosts, journals: Journals, planner: Planner, caller: Caller) -> None:
        self._hosts = hosts
        self._planner = planner
        self._journals = journals
        self._caller = caller
        self._checked_names: set[str] = set()

    async def serve(self, hello: pb.Hello, stream: Stream) -> None:
        if not validation.label(hello.instance_id, "hello.instance_id"):
            raise invalid("frame", "the first frame must be hello, with an instance_id")
        connection = HostConnection(self._caller.tenant, self._caller.principal, hello)
        self._hosts.connect(connection)
        reader = asyncio.create_task(self._read(stream, connection))
        try:
            await stream.accept()
            while frame := await connection.next_frame():
                await stream.write(frame)
            if self._journals.feeds.closed:
                raise shutting_down()
        finally:
            reader.cancel()
            self._hosts.disconnect(connection)

    async def _read(self, stream: Stream, connection: HostConnection) -> None:
        try:
            async for frame in stream.requests():
                with _refusing(connection):
                    await self._take(connection, await parse(pb.HostRequest, frame))
        finally:
            # A host that can no longer send can answer no call.
            self._hosts.disconnect(connection)

    async def _take(self, connection: HostConnection, request: pb.HostRequest) -> None:
        for result in request.results:
            with _refusing(connection):
                _check_result(connection, result)
                if why := result.outcome_unknown.reason:
                    result.outcome_unknown.reason = mask_credentials(why[:MAX_REASON_LENGTH])
                await self._hosts.returned(connection, result)
        match request.WhichOneof("frame"):
            case "progress":
                self._hosts.progressed(connection, request.progress)
            case "hook_reply":
                if why := request.hook_reply.block:
                    request.hook_reply.block = mask_credentials(why[:MAX_REASON_LENGTH])
                self._hosts.hook_replied(connection, request.hook_reply)
            case "register":
                connection.ack_toolset(await self._register(connection, request.register))
            case "unregister":
                self._hosts.unregister(connection, request.unregister)
            case _ if request.HasField("hello") or not request.results:
                raise invalid("frame", "it is a second hello, or of no kind that this server knows")

    async def _register(self, connection: HostConnection, toolset: pb.Toolset) -> pb.ToolsetAck:
        try:
            if toolset.ByteSize() <= SMALL_TOOLSET_BYTES:
                check_toolset(toolset)
            else:
                await asyncio.to_thread(check_toolset, toolset)
            if len(connection.registrations) >= MAX_TOOLSETS and toolset.name not in connection.registrations:
                raise over_limit(f"a host serves up to {MAX_TOOLSETS} toolsets")
            await self._check_is_not_shared(toolset.name)
            policy = self._planner.policies.tenant(connection.tenant)
            owners = policy.toolset_owners.get(toolset.name)
            now = self._journals.clock.now()
            host = toolsets.Registrant(connection.tenant, connection.principal, connection.executor)
            registration = await toolsets.register(self._journals.database, host, toolset, owners, can_stand_in, now)
        except FAULTS as fault:
            return pb.ToolsetAck(name=toolset.name[:200], error=refusal_of(as_refused(fault)))
        self._hosts.directory.offer(connection, registration)
        self._warn_of_near_misses(toolset)
        return pb.ToolsetAck(name=toolset.name)

    async def _check_is_not_shared(self, name: str) -> None:
        """A tenant that had the name before it was shared keeps its hosts, for the runs that began with them."""
        sharing, tenant = self._hosts.directory.sharing, self._caller.tenant
        if sharing.host_tenants(tenant):
            stored = await sharing.stored_for(self._journals.database, tenant, name)
            if stored and stored[-1].host_tenant:
                problem = f"the toolset name {name!r} belongs to {stored[0].principal!r}, which serves this tenant"
                raise forbidden(problem, "register.name")

    def _warn_of_near_misses(self, toolset: pb.Toolset) -> None:
        """Not twice running, since a host may register the same tools for each of its runs."""
        names = {tool.name for tool in toolset.tools}
        if names != self._checked_names:
            self._checked_names = names
            rules = self._planner.policies.rules_for(self._caller.tenant)
            for warning in near_misses(rules, sorted(names), typos=True):
                logger.warning("toolset %r of tenant %r: %s", toolset.name, self._caller.tenant, warning)


def _check_result(connection: HostConnection, result: pb.CallResult) -> None:
    validation.label(result.token, "results.token")
    reasons = [result.HasField("outcome_unknown"), result.HasField("deferred"), result.not_started, result.abandoned]
    answers = result.HasField("output") + sum(reasons)
    choices = "`output`, `outcome_unknown`, `deferred`, `not_started` and `abandoned`"
    if not answers and not result.cancelled:
        if result.token not in connection.held:
            raise not_found("call", result.token, "results.token", "this host holds no call with this token")
        raise invalid("results.output", f"the result for {result.token!r} needs `cancelled` or one of {choices}")
    if answers > 1:
        raise invalid("results.output", f"the result for {result.token!r} has more than one of {choices}")


@contextmanager
def _refusing(connection: HostConnection) -> Iterator[None]:
    try:
        yield
    except FAULTS as fault:
        connection.send(pb.HostResponse(error=refusal_of(as_refused(fault))))
