"""Delivers calls to hosts, across their reconnects, and takes in their results."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial

from turnwire import v1 as pb
from turnwire_server.live.journal import Journal, Journals
from turnwire_server.redaction.content import Redaction
from turnwire_server.session.bound_tools import is_idempotent
from turnwire_server.session.call_messages import describe, was_sent_to
from turnwire_server.session.calls import SENT, has_output
from turnwire_server.session.changes.results import add_host_result
from turnwire_server.session.record_pb2 import BoundTool, ResolvableCall
from turnwire_server.session.state import Run, SessionState
from turnwire_server.store import hold, kill_switches, sessions, toolsets
from turnwire_server.store.log import SessionRef
from turnwire_server.store.note_pb2 import Note, Registration, Seek
from turnwire_server.tools.hosts.connection import HostConnection
from turnwire_server.tools.hosts.directory import Directory
from turnwire_server.tools.hosts.progress import MAX_PROGRESS_LENGTH, announcing_wait, publish_progress
from turnwire_server.tools.hosts.relay import HOST_WENT_AWAY, Relay
from turnwire_server.tools.hosts.sharing import Sharing
from turnwire_server.tools.redacting import redacted_result
from turnwire_server.tools.settings import Timeouts
from turnwire_server.tools.source import (
    Answered,
    Delivery,
    HandedBack,
    Later,
    Outcome,
    Source,
    Stopped,
    Unsure,
    session_of_token,
)
from turnwire_server.util.errors import Refused, StoreUnavailable, not_found
from turnwire_server.util.fairness import Customer
from turnwire_server.util.ids import new_id
from turnwire_server.util.tasks import Tasks


@dataclass(slots=True)
class _Waiter:
    """A worker's wait for the result of one delivery."""

    delivery: Delivery
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    result: pb.CallResult | None = None

    def returned(self) -> pb.CallResult | None:
        return self.result or self.delivery.logged.returned


class Hosts(Source):
    """The source of hosted tools, wherever their hosts are connected."""

    shows_context = True

    def __init__(self, journals: Journals, sharing: Sharing, timeouts: Timeouts, tasks: Tasks) -> None:
        self.directory = Directory(sharing)
        self._journals = journals
        self._timeouts = timeouts
        self._tasks = tasks
        self._waiters: dict[tuple[str, str, str], _Waiter] = {}
        """By the host's tenant, its executor and the token."""
        self._relay: Relay | None = None
        if (bus := journals.database.bus) is not None:
            self._relay = Relay(bus, self.directory, journals, timeouts, tasks)
            bus.handlers["connected"] = self._connected_elsewhere

    def connect(self, connection: HostConnection) -> None:
        self.directory.add(connection)
        self._wake_calls_of(connection)
        if self._relay is not None:
            self._relay.connected(connection)
        if connection.held:
            self._tasks.spawn(self._repeat_cancels(connection))

    def disconnect(self, connection: HostConnection) -> None:
        self.directory.remove(connection)
        self._wake_calls_of(connection)
        if self._relay is not None:
            self._relay.disconnected(connection)

    def unregister(self, connection: HostConnection, name: str) -> None:
        """The results of the host's last calls must pass the toolset's after-hook, and it may have no successor yet."""
        served = connection.registrations.get(name)
        self.directory.withdraw(connection, name)
        if served and served.toolset.after_tool_hook and not served.toolset.private and connection.held:
            connection.finishing[name] = self._tasks.spawn(self._finish(connection, name, list(connection.held)))
        connection.ack_toolset(pb.ToolsetAck(name=name[:200]))

    async def _finish(self, connection: HostConnection, name: str, tokens: list[str]) -> None:
        for token in tokens:
            with suppress(Refused):
                journal = await self._journal_of(connection, token)
                with self._journals.feeds.open(journal.key, journal.state.sequence) as feed:
                    while _awaits_result(journal.state.run, token, name):
                        if any(event.sequence for event in await feed.next()):
                            await journal.catch_up()
        connection.finish([name])

    async def close(self, grace: float) -> None:
        """End every stream, after a moment to turn back the calls that other replicas have just addressed to them."""
        for connection in self.directory:
            self.directory.withdraw_all(connection)
        if self._relay is not None:
            await asyncio.sleep(min(grace, self._relay.seconds_until_quiet()))
        for connection in self.directory:
            self.disconnect(connection)

    async def describe(self, tenant: str) -> list[pb.ConnectedHost]:
        """The hosts that serve a tenant, on every replica, newest first. Each has the toolsets that new runs get."""
        elsewhere = await self._relay.list_hosts(tenant) if self._relay is not None else []
        hosts = self.directory.describe(tenant) + elsewhere
        sharing = self.directory.sharing
        shared = await sharing.shared_with(self._journals.database, tenant)
        for host in hosts:
            for toolset in [each for each in host.toolsets if each.name in shared]:
                if not sharing.serves(shared[toolset.name].host_tenant, host.principal, tenant):
                    host.toolsets.remove(toolset)
        return sorted(hosts, key=lambda host: -host.connect_time.ToNanoseconds())

    async def version_for_new_runs(self, tenant: str, toolset: str) -> Registration | None:
        """The latest deploy of a toolset that some host serves, or the last known one while no host does."""
        served = self.directory.versions(tenant, toolset)
        private = served[0] if served and served[0].toolset.private else None
        if private and not self.directory.sharing.host_tenants(tenant):
            return private
        database = self._journals.database
        if not (stored := await self.directory.sharing.stored_for(database, tenant, toolset)):
            return private
        first, *hidden = stored
        if first.toolset.private:
            return private or first
        latest = await self._latest_deploy(first.host_tenant or tenant, first)
        if first.host_tenant:
            latest = copy(latest)
            latest.host_tenant = first.host_tenant
        for other in hidden:
            if await toolsets.was_registered_lately(database, other.host_tenant or tenant, toolset):
                whose = f"that of {latest.principal!r}, and not that of {other.principal!r}"
                latest.warning = f"two toolsets are named {toolset!r}; this run has {whose}"
        return latest

    async def _latest_deploy(self, tenant: str, stored: Registration) -> Registration:
        served = self.directory.versions(tenant, stored.toolset.name)
        if self._relay is not None and all(each.digest != stored.digest for each in served):
            served += await self._relay.versions(tenant, stored)
        served += [stored for each in served if each.digest == stored.digest]
        latest = max(served, key=lambda each: each.revision, default=stored)
        if latest.digest != stored.digest:
            await toolsets.replace(self._journals.database, tenant, stored, latest)
        return latest

    def executor(self, customer: Customer, tool: BoundTool, pinned: bool) -> str | None:
        connection = self.directory.least_busy(customer.tenant, tool, pinned)
        return connection.executor if connection else None

    async def find_executor(
        self, customer: Customer, tool: BoundTool, pinned: bool, progress: Callable[[str], None]
    ) -> str:
        with announcing_wait(progress, tool.origin, self._timeouts.find_host):
            return await self._find(customer.tenant, Seek(tool=tool, pinned=pinned))

    async def is_there(self, tenant: str, seek: Seek) -> bool:
        """Whether any replica has such a host right now."""
        return bool(self.directory.find(tenant, seek) or (self._relay and await self._relay.seek(tenant, seek)))

    async def _find(self, tenant: str, seek: Seek) -> str:
        while (connection := self.directory.find(tenant, seek)) is None:
            if self._relay is None:
                await self.directory.changed()
            elif executor := await self._relay.seek(tenant, seek):
                return executor
        return connection.executor

    async def execute(self, delivery: Delivery) -> Outcome:
        key = (delivery.host_tenant, delivery.executor, delivery.call.token)
        waiter = self._waiters[key] = _Waiter(delivery)
        listeners = delivery.attempt.journal.listeners
        listeners.add(waiter.wake.set)
        wake = waiter.wake  # A cycle through the waiter would keep its result in memory until a full collection.
        delivery.interrupted.add_done_callback(lambda _: wake.set())
        try:
            result = await self._follow(waiter)
        except BaseException:
            if waiter.result is not None:
                self._settle(delivery.host_tenant, delivery.executor, waiter.result, stored=False)
            raise
        finally:
            listeners.discard(waiter.wake.set)
            if self._waiters.get(key) is waiter:
                del self._waiters[key]
        result = waiter.result or result  # It may have come while the log was being read.
        if not isinstance(result, pb.CallResult):
            return result
        delivery.on_stored = partial(self._settle, delivery.host_tenant, delivery.executor, result)
        return _outcome_of(result, delivery.tool)

    async def _follow(self, waiter: _Waiter) -> pb.CallResult | Outcome:
        """Keep the call with its host, whichever stream that host is on, until a result comes or none will."""
        delivery = waiter.delivery
        call = delivery.call
        # While only one stream can have been sent the call, that stream can prove that it was not.
        only_stream = None if delivery.resumed else self._connection_of(delivery)
        if only_stream is not None:
            if not self.directory.may_send(only_stream, call.tenant, call.toolset):
                return HandedBack()
            only_stream.offer(call)
        elif not delivery.resumed:
            stream_id = self._relay and self._relay.found_stream(delivery.host_tenant, delivery.executor)
            if not stream_id:
                return HandedBack()
            if no_result := await self._wait_for_host(waiter, stream_id):
                return no_result
        offered_on = only_stream
        while True:
            waiter.wake.clear()
            if result := waiter.returned():
                return result
            if only_stream is not None and call.token in only_stream.never_sent:
                return HandedBack()
            if (connection := self._connection_of(delivery)) is None:
                only_stream = None
                if no_result := await self._wait_for_host(waiter):
                    return no_result
                continue
            if connection is not offered_on:
                offered_on = connection
                only_stream = None
                held_until = await hold.held_until(self._journals.database)
                is_off = await kill_switches.is_off(self._journals.database, call.tenant, call.tool_name)
                is_off = is_off or not self.directory.may_send(connection, call.tenant, call.toolset)
                journal = delivery.attempt.journal
                owed = await connection.is_owed(call, journal, delivery.interrupted.done(), held_until, is_off)
                if not isinstance(owed, bool):
                    return owed
                if owed:
                    connection.send_call(call)
            if delivery.interrupted.done():
                connection.cancel(call.token)
            await waiter.wake.wait()

    async def _wait_for_host(self, waiter: _Waiter, stream_id: str = "") -> Outcome | None:
        """None once the host is here or its result is. `Lost` if no server has its stream for the whole grace."""
        no_result: asyncio.Task[Outcome]
        if self._relay is None:
            no_result = asyncio.create_task(asyncio.sleep(self._timeouts.host_reconnect, HOST_WENT_AWAY))
        else:
            no_result = asyncio.create_task(self._relay.deliver(waiter.delivery, stream_id))
        no_result.add_done_callback(lambda _: waiter.wake.set())
        try:
            while not (waiter.returned() or self._connection_of(waiter.delivery)):
                if no_result.done():
                    return no_result.result()
                await waiter.wake.wait()
                waiter.wake.clear()
            return None
        finally:
            no_result.cancel()

    def _connection_of(self, delivery: Delivery) -> HostConnection | None:
        return self.directory.connection(delivery.host_tenant, delivery.executor)

    async def _repeat_cancels(self, connection: HostConnection) -> None:
        """Tell a host that is back to stop the calls that were cancelled, and ended, while it was away."""
        for token in list(connection.held):
            if not connection.closed and token in connection.held:
                with suppress(Refused):
                    journal = await self._journal_of(connection, token)
                    if token in connection.held:
                        connection.held[token] = journal.key.tenant
                    if token in journal.state.cancelled_tokens:
                        connection.cancel(token)

    async def _journal_of(self, connection: HostConnection, token: str) -> Journal:
        """The session of a token that a host holds, if that is in a tenant that it serves."""
        session_id = session_of_token(token)
        tenant = connection.tenant
        if connection.principal in self.directory.sharing.sharers:
            found = await self._journals.tenant_of(session_id)
            tenant = found if found and self.directory.may_send(connection, found, "") else tenant
        return await self._journals.open(SessionRef(tenant, session_id))

    async def ask(self, tenant: str, about: BoundTool, hook_call: pb.HookCall) -> pb.HookReply:
        """Put a hook call to a host of its toolset, and to another if that one goes. Raises TimeoutError.

        `about` names the toolset and its owner, and has a definition if the call is of one of its own tools.
        """
        hook_call.hook_id = new_id("hook")
        host_tenant = about.host_tenant or tenant
        reply = None
        progress = partial(publish_progress, self._journals.feeds, hook_call.call)
        async with asyncio.timeout(self._timeouts.hook):
            while reply is None:
                with announcing_wait(progress, about.origin, self._timeouts.hook):
                    executor = await self._find(tenant, Seek(tool=about, hook=hook_call.kind))
                if connection := self.directory.connection(host_tenant, executor):
                    reply = await connection.ask(hook_call)
                elif self._relay is not None:
                    reply = await self._relay.ask(host_tenant, executor, hook_call)
        return reply

    def hook_replied(self, connection: HostConnection, reply: pb.HookReply) -> None:
        if (waiting := connection.hook_replies.get(reply.hook_id)) and not waiting.done():
            waiting.set_result(reply)

    def progressed(self, connection: HostConnection, progress: pb.Progress) -> None:
        if waiter := self._waiters.get((connection.tenant, connection.executor, progress.token)):
            waiter.delivery.progress(progress.text[:MAX_PROGRESS_LENGTH])
        elif self._relay is not None and progress.token in connection.held:
            self._relay.progressed(connection, progress.token, progress.text[:MAX_PROGRESS_LENGTH])

    async def returned(self, connection: HostConnection, result: pb.CallResult) -> None:
        """Hand a result to the worker that waits for it here, or else to the log."""
        relayed = result.token in connection.relayed
        connection.relayed.discard(result.token)
        if result.not_started and result.token not in connection.cancelled:
            self.directory.pass_over(connection)
        if waiter := self._waiters.get((connection.tenant, connection.executor, result.token)):
            waiter.result = waiter.result or result
            waiter.wake.set()
            return
        if relayed:
            # The host's next frames need not wait for this write.
            self._settle(connection.tenant, connection.executor, result, stored=False)
            return
        try:
            await self._store(connection.tenant, connection.executor, result)
        except StoreUnavailable:
            self._settle(connection.tenant, connection.executor, result, stored=False)
            return
        except Refused:
            connection.ack(result.token)
            raise not_found("call", result.token, "results.token", "no call has this token") from None
        connection.ack(result.token)

    def _settle(self, tenant: str, executor: str, result: pb.CallResult, stored: bool) -> None:
        if not stored:
            self._tasks.spawn(self._store_eventually(tenant, executor, result))
        elif connection := self.directory.connection(tenant, executor):
            connection.ack(result.token)

    async def _store_eventually(self, tenant: str, executor: str, result: pb.CallResult) -> None:
        while True:
            try:
                await self._store(tenant, executor, result)
                break
            except StoreUnavailable:
                await asyncio.sleep(1)
            except Refused:
                break  # The session was deleted.
        self._settle(tenant, executor, result, stored=True)

    async def _store(self, tenant: str, executor: str, result: pb.CallResult) -> None:
        """Log a result in its session, and in those above it, which show a sub-agent's waiting and unknown calls.

        A host that no longer serves a tenant may still answer what it was sent, or a payment's outcome would be lost.
        """
        session_id = session_of_token(result.token)
        key = SessionRef(await self._journals.tenant_of(session_id) or tenant, session_id)
        journal = await self._journals.open(key)
        call = _call_under(journal.state, result.token)
        if key.tenant == tenant:
            may_answer = not call.tool.host_tenant
        else:
            may_answer = was_sent_to(call, tenant, executor.partition("/")[0])
        if not may_answer:
            raise key.missing()
        while True:
            result = await redacted_result(result, Redaction(_call_under(journal.state, result.token).redact))
            await self._journals.update(journal, partial(add_host_result, executor=executor, result=result))
            run = journal.state.last_run
            if run is None or not run.traits.is_mirrored:
                return
            key = SessionRef(key.tenant, (await sessions.get(self._journals.database, key)).parent_session_id)
            journal = await self._journals.open(key)

    def _connected_elsewhere(self, note: Note) -> None:
        if stale := self.directory.connection(note.tenant, note.executor):
            self.disconnect(stale)

    def _wake_calls_of(self, connection: HostConnection) -> None:
        for waiter in self._waiters.values():
            if waiter.delivery.executor == connection.executor:
                waiter.wake.set()


def _call_under(state: SessionState, token: str) -> ResolvableCall:
    """Empty if the session has no such call. The run that made it may have ended long ago."""
    if (run := state.run) and (sent := [call for call in run.calls.values() if call.token == token]):
        return describe(run, sent[0], pb.PendingCall())
    known = (*state.pending_calls().values(), *(each.call for each in state.resolutions.values()))
    return next((call for call in known if call.token == token), ResolvableCall())


def _awaits_result(run: Run | None, token: str, toolset: str) -> bool:
    return run is not None and any(
        call.token == token and call.phase == SENT and run.tools[call.tool_name].origin == toolset
        for call in run.calls.values()
    )


def _outcome_of(result: pb.CallResult, tool: BoundTool) -> Outcome:
    if has_output(result):
        return Answered(result.output)
    if result.not_started or (result.abandoned and is_idempotent(tool.definition)):
        return HandedBack(started=not result.not_started)
    if result.HasField("deferred"):
        return Later(max(0, result.deferred.timeout_seconds))
    if result.HasField("outcome_unknown"):
        why = pb.Block(text=result.outcome_unknown.reason or "the tool gave no reason")
        return Unsure(pb.ToolOutput(content=[why], is_error=True))
    return Stopped()
