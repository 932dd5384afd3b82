"""Relays calls to a host whose stream is on another replica. Its results come back through the log.

The replica that waits repeats its note, and whichever replica has the stream just then answers.
So nothing is recorded about where hosts are, and nothing needs clearing up when a replica dies.

A call is first addressed to the one stream that the search found. If that stream's replica answers that it never sent
the call, nobody did, and the call can go to another host. Once the host has moved, no replica can vouch for that.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from cachetools import TTLCache

from turnwire import v1 as pb
from turnwire_server.live.journal import Journal, Journals
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.store import hold, kill_switches
from turnwire_server.store.databases.bus import Bus
from turnwire_server.store.log import SessionRef
from turnwire_server.store.note_pb2 import Answer, Deliver, Note, Registration, Seek
from turnwire_server.tools.hosts.connection import HostConnection
from turnwire_server.tools.hosts.directory import Directory
from turnwire_server.tools.settings import Timeouts
from turnwire_server.tools.source import Delivery, HandedBack, Lost, Outcome, Unreachable
from turnwire_server.util.ids import new_id
from turnwire_server.util.tasks import Tasks

REPEAT_SECONDS = 1
HOOK_BYTES_A_SECOND = 2 << 20
"""The least that the bus is taken to carry."""
MAX_UNREAD_ANSWERS = 256
KEEP_JOURNAL_SECONDS = 30
KEEP_STREAM_SECONDS = 30
MAX_RECENT = 100_000
HOST_WENT_AWAY = Lost("its host went away and did not come back")


class _Inbox:
    """The answers to one note."""

    def __init__(self) -> None:
        self._answers: asyncio.Queue[Note | None] = asyncio.Queue(MAX_UNREAD_ANSWERS)

    def put(self, answer: Note | None) -> None:
        """None says that it is time to ask again."""
        with suppress(asyncio.QueueFull):
            self._answers.put_nowait(answer)

    async def read_for(self, seconds: float) -> AsyncIterator[Note]:
        deadline = asyncio.get_running_loop().time() + seconds
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    answer = await self._answers.get()
            except TimeoutError:
                return
            if answer is None:
                return
            yield answer


class Relay:
    """Both ends of the relay: it asks other replicas, and answers for the hosts that are connected here."""

    def __init__(self, bus: Bus, directory: Directory, journals: Journals, timeouts: Timeouts, tasks: Tasks) -> None:
        self._bus = bus
        self._directory = directory
        self._journals = journals
        self._tasks = tasks
        self._timeouts = timeouts
        self._repeat = min(REPEAT_SECONDS, timeouts.host_reconnect / 3)
        self._inboxes: dict[tuple[str, str], _Inbox] = {}
        self._journals_in_use: TTLCache[Journal, Journal] = TTLCache(MAX_RECENT, KEEP_JOURNAL_SECONDS)
        """Or else a call's result, and the run's next call, would each read the whole log again."""
        self._found_streams: TTLCache[tuple[str, str], str] = TTLCache(MAX_RECENT, KEEP_STREAM_SECONDS)
        """By tenant and executor: the stream that a search found."""
        self._closed_streams: TTLCache[tuple[str, str], HostConnection] = TTLCache(MAX_RECENT, 2 * KEEP_STREAM_SECONDS)
        """By tenant and id, for the calls that are still on their way to them."""
        self._calls_expected_until = 0.0
        bus.handlers.update(
            answer=self._on_answer, seek=self._on_seek, deliver=self._on_deliver, hook_call=self._on_hook_call
        )
        bus.handlers["list_hosts"] = self._on_list_hosts

    async def seek(self, tenant: str, seek: Seek) -> str | None:
        """Ask once for an executor."""
        subject = new_id("seek")
        with self._inbox(tenant, subject) as inbox:
            self._bus.send(Note(tenant=tenant, subject=subject, seek=seek))
            async for found in inbox.read_for(self._repeat / 2):
                self._found_streams[seek.tool.host_tenant or tenant, found.executor] = found.answer.stream_id
                return found.executor
        return None

    def found_stream(self, tenant: str, executor: str) -> str | None:
        """The id of the stream on another replica where a recent search found this host."""
        return self._found_streams.get((tenant, executor))

    async def versions(self, tenant: str, wanted: Registration) -> list[Registration]:
        """Just `wanted` if another replica has a host of that version, or else the newest that each of them has."""
        subject = new_id("seek")
        seek = Seek(tool=BoundTool(origin=wanted.toolset.name), version_digest=wanted.digest)
        others = []
        with self._inbox(tenant, subject) as inbox:
            self._bus.send(Note(tenant=tenant, subject=subject, seek=seek))
            async for found in inbox.read_for(self._repeat / 2):
                if found.answer.registration.digest == wanted.digest:
                    return [wanted]
                others.append(found.answer.registration)
        return others

    async def list_hosts(self, tenant: str) -> list[pb.ConnectedHost]:
        """The tenant's hosts on the replicas that answer in time."""
        subject = new_id("seek")
        with self._inbox(tenant, subject) as inbox:
            self._bus.send(Note(tenant=tenant, subject=subject, list_hosts=True))
            return [host async for found in inbox.read_for(self._repeat / 2) for host in found.answer.hosts]

    async def deliver(self, delivery: Delivery, stream_id: str) -> Outcome:
        """Keep a call with its host until cancelled, or until it is clear why no result will come.

        `stream_id` is for a call that has not yet been offered to any stream.
        """
        tenant = delivery.host_tenant
        token = delivery.call.token
        has_it = False
        ever_had_it = False
        heard_at = time.monotonic()
        with self._inbox(tenant, token) as inbox:
            delivery.interrupted.add_done_callback(lambda _: inbox.put(None))
            while time.monotonic() < heard_at + self._timeouts.host_reconnect:
                deliver = Deliver(call=None if has_it else delivery.call, cancel=delivery.interrupted.done())
                deliver.stream_id = stream_id
                self._bus.send(Note(tenant=tenant, executor=delivery.executor, subject=token, deliver=deliver))
                has_it = False
                carried = self._bus.batches_carried
                async for note in inbox.read_for(self._repeat):
                    if note.executor != delivery.executor:
                        continue
                    if note.answer.not_sent:
                        if stream_id:
                            return HandedBack()
                    elif note.answer.moved:
                        stream_id = ""
                        inbox.put(None)
                    elif not note.answer.withheld:
                        has_it = True
                        ever_had_it = True
                        heard_at = time.monotonic()
                    elif not ever_had_it:
                        return Unreachable("it never reached its host") if delivery.interrupted.done() else HandedBack()
                    if note.answer.HasField("progress"):
                        delivery.progress(note.answer.progress)
                if self._bus.batches_carried == carried:
                    # The database is away, so the silence says nothing of the host.
                    heard_at = min(heard_at + self._repeat, time.monotonic())
        return HOST_WENT_AWAY

    async def ask(self, tenant: str, executor: str, hook_call: pb.HookCall) -> pb.HookReply | None:
        """None if the host is gone. A call may be large, so it is sent once, and then only asked after."""
        seconds = self._repeat + hook_call.ByteSize() / HOOK_BYTES_A_SECOND
        with self._inbox(tenant, hook_call.hook_id) as inbox:
            there = True
            while there:
                self._bus.send(Note(tenant=tenant, executor=executor, subject=hook_call.hook_id, hook_call=hook_call))
                hook_call = pb.HookCall(hook_id=hook_call.hook_id)
                there = False
                async for note in inbox.read_for(seconds):
                    if note.answer.HasField("hook_reply"):
                        return note.answer.hook_reply
                    there = True
        return None

    def seconds_until_quiet(self) -> float:
        """Until the calls that follow from this replica's answers to searches should all have come."""
        return max(0, self._calls_expected_until - time.monotonic())

    def disconnected(self, connection: HostConnection) -> None:
        self._closed_streams[connection.tenant, connection.id] = connection

    def connected(self, connection: HostConnection) -> None:
        self._found_streams.pop((connection.tenant, connection.executor), None)
        self._bus.send(Note(tenant=connection.tenant, executor=connection.executor, connected=True))

    def progressed(self, connection: HostConnection, token: str, text: str) -> None:
        self._answer(connection, token, Answer(progress=text))

    def _answer(self, connection: HostConnection, subject: str, answer: Answer) -> None:
        self._bus.send(Note(tenant=connection.tenant, executor=connection.executor, subject=subject, answer=answer))

    @contextmanager
    def _inbox(self, tenant: str, subject: str) -> Iterator[_Inbox]:
        inbox = self._inboxes[tenant, subject] = _Inbox()
        try:
            yield inbox
        finally:
            if self._inboxes.get((tenant, subject)) is inbox:
                del self._inboxes[tenant, subject]

    def _on_answer(self, note: Note) -> None:
        if inbox := self._inboxes.get((note.tenant, note.subject)):
            inbox.put(note)

    def _on_seek(self, note: Note) -> None:
        if digest := note.seek.version_digest:
            versions = self._directory.versions(note.tenant, note.seek.tool.origin)
            if versions:
                served = Registration(digest=digest) if any(each.digest == digest for each in versions) else versions[0]
                self._bus.send(Note(tenant=note.tenant, subject=note.subject, answer=Answer(registration=served)))
        elif connection := self._directory.find(note.tenant, note.seek):
            self._calls_expected_until = time.monotonic() + self._repeat
            found = Answer(stream_id=connection.id)
            self._bus.send(Note(tenant=note.tenant, executor=connection.executor, subject=note.subject, answer=found))

    def _on_list_hosts(self, note: Note) -> None:
        if hosts := self._directory.describe(note.tenant):
            self._bus.send(Note(tenant=note.tenant, subject=note.subject, answer=Answer(hosts=hosts)))

    def _on_deliver(self, note: Note) -> None:
        token = note.subject
        deliver = note.deliver
        current = self._directory.connection(note.tenant, note.executor)
        addressed = current
        if deliver.stream_id and (current is None or current.id != deliver.stream_id):
            addressed = self._closed_streams.get((note.tenant, deliver.stream_id))
        if deliver.stream_id and addressed is not None and token in addressed.never_sent:
            self._answer(addressed, token, Answer(not_sent=True))
        elif current is not None and token in current.held:
            self._answer(current, token, Answer())
            if deliver.cancel:
                current.cancel(token)
        elif addressed is not None and token not in addressed.held:
            if deliver.HasField("call"):
                self._tasks.spawn(self._hand_over(addressed, deliver))
        elif current is not None:
            self._answer(current, token, Answer(moved=True))

    async def _hand_over(self, connection: HostConnection, deliver: Deliver) -> None:
        call = deliver.call
        journal = self._journals.create(SessionRef(call.tenant, call.session_id))
        self._journals_in_use[journal] = journal
        asyncio.get_running_loop().call_later(KEEP_JOURNAL_SECONDS + 1, self._journals_in_use.expire)
        # A call that is addressed to a stream was dispatched just now, and not before a backup or a kill switch.
        database = self._journals.database
        held_until = 0 if deliver.stream_id else await hold.held_until(database)
        is_off = not deliver.stream_id and await kill_switches.is_off(database, call.tenant, call.tool_name)
        is_off = is_off or not self._directory.may_send(connection, call.tenant, call.toolset)
        owed = await connection.is_owed(call, journal, deliver.cancel, held_until, is_off)
        if isinstance(owed, Lost):
            return  # With no answer, the replica that waits gives the call up as lost.
        if isinstance(owed, Unreachable | HandedBack):
            self._answer(connection, call.token, Answer(withheld=True))
            return
        if owed and deliver.stream_id:
            connection.offer(call)
        elif owed:
            connection.send_call(call)
        if call.token in connection.held:
            connection.relayed.add(call.token)
            self._answer(connection, call.token, Answer())
        elif call.token in connection.never_sent:
            self._answer(connection, call.token, Answer(not_sent=True))

    def _on_hook_call(self, note: Note) -> None:
        if (connection := self._directory.connection(note.tenant, note.executor)) is None:
            return
        if note.subject in connection.hook_replies:
            self._answer(connection, note.subject, Answer())
        elif connection.has_hooks_of(note.hook_call.toolset):
            self._answer(connection, note.subject, Answer())
            self._tasks.spawn(self._pass_on(connection, note.hook_call))

    async def _pass_on(self, connection: HostConnection, hook_call: pb.HookCall) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timeouts.hook):
                if reply := await connection.ask(hook_call):
                    self._answer(connection, hook_call.hook_id, Answer(hook_reply=reply))
