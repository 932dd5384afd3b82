"""The way to a host whose stream is on another replica. Its results come back through the log.

The replica that waits repeats its note, and whichever replica has the stream just then answers.
So nothing is recorded about where hosts are, and nothing needs clearing up when a replica dies.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from turnwire import v1 as pb
from turnwire_server.ids import new_id
from turnwire_server.store.databases.bus import Bus
from turnwire_server.store.journal import Journal, Journals
from turnwire_server.store.log import SessionKey
from turnwire_server.store.note_pb2 import Answer, Deliver, Note, Seek
from turnwire_server.tasks import Tasks
from turnwire_server.tools.hosts.connection import HostConnection
from turnwire_server.tools.hosts.directory import Directory
from turnwire_server.tools.settings import Timeouts
from turnwire_server.tools.source import Delivery, Unreachable

REPEAT_SECONDS = 1
MAX_UNREAD_ANSWERS = 256
KEEP_JOURNAL_SECONDS = 30


class _Inbox:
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
    def __init__(self, bus: Bus, directory: Directory, journals: Journals, timeouts: Timeouts, tasks: Tasks) -> None:
        self._bus = bus
        self._directory = directory
        self._journals = journals
        self._tasks = tasks
        self._timeouts = timeouts
        self._repeat = min(REPEAT_SECONDS, timeouts.host_reconnect / 3)
        self._inboxes: dict[tuple[str, str], _Inbox] = {}
        self._kept: dict[Journal, asyncio.TimerHandle] = {}
        bus.handlers.update(
            answer=self._on_answer, seek=self._on_seek, deliver=self._on_deliver, hook_call=self._on_hook_call
        )

    async def seek(self, tenant: str, seek: Seek) -> str | None:
        """Ask once for an executor."""
        subject = new_id("seek")
        with self._inbox(tenant, subject) as inbox:
            self._bus.send(Note(tenant=tenant, subject=subject, seek=seek))
            async for found in inbox.read_for(self._repeat / 2):
                return found.executor
        return None

    async def deliver(self, delivery: Delivery) -> bool:
        """Keep a call with its host, until cancelled. True if the call was withheld, and False if the host is gone."""
        tenant = delivery.attempt.tenant
        token = delivery.call.token
        time = asyncio.get_running_loop().time
        has_it = ever_had_it = False
        heard_at = time()
        with self._inbox(tenant, token) as inbox:
            delivery.interrupted.add_done_callback(lambda _: inbox.put(None))
            while time() < heard_at + self._timeouts.host_reconnect:
                deliver = Deliver(call=None if has_it else delivery.call, cancel=delivery.interrupted.done())
                self._bus.send(Note(tenant=tenant, executor=delivery.executor, subject=token, deliver=deliver))
                has_it = False
                carried = self._bus.batches_carried
                async for note in inbox.read_for(self._repeat):
                    if not note.answer.withheld:
                        has_it = ever_had_it = True
                        heard_at = time()
                    elif not ever_had_it:
                        return True
                    if note.answer.HasField("progress"):
                        delivery.progress(note.answer.progress)
                if self._bus.batches_carried == carried:
                    # The database is away, so the silence says nothing of the host.
                    heard_at = min(heard_at + self._repeat, time())
        return False

    async def ask(self, tenant: str, executor: str, hook_call: pb.HookCall) -> pb.HookReply | None:
        """None if the host is gone."""
        with self._inbox(tenant, hook_call.hook_id) as inbox:
            there = True
            while there:
                self._bus.send(Note(tenant=tenant, executor=executor, subject=hook_call.hook_id, hook_call=hook_call))
                there = False
                async for note in inbox.read_for(self._repeat):
                    if note.answer.HasField("hook_reply"):
                        return note.answer.hook_reply
                    there = True
        return None

    def connected(self, connection: HostConnection) -> None:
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
        if connection := self._directory.find(note.tenant, note.seek):
            self._answer(connection, note.subject, Answer())

    def _on_deliver(self, note: Note) -> None:
        if (connection := self._directory.connection(note.tenant, note.executor)) is None:
            return
        if note.subject in connection.held:
            self._answer(connection, note.subject, Answer())
            if note.deliver.cancel:
                connection.send(pb.HostResponse(cancel=note.subject))
        elif note.deliver.HasField("call"):
            self._tasks.spawn(self._hand_over(connection, note.deliver))

    async def _hand_over(self, connection: HostConnection, deliver: Deliver) -> None:
        journal = self._journals.create(SessionKey(connection.tenant, deliver.call.session_id))
        self._keep(journal)
        try:
            await connection.send_if_due(deliver.call, journal, deliver.cancel)
        except Unreachable:
            self._answer(connection, deliver.call.token, Answer(withheld=True))
            return
        if deliver.call.token in connection.held:
            connection.relayed.add(deliver.call.token)
            self._answer(connection, deliver.call.token, Answer())

    def _keep(self, journal: Journal) -> None:
        """Or else the result, and the run's next call, would each read the whole log again."""
        if timer := self._kept.get(journal):
            timer.cancel()
        self._kept[journal] = asyncio.get_running_loop().call_later(KEEP_JOURNAL_SECONDS, self._kept.pop, journal)

    def _on_hook_call(self, note: Note) -> None:
        if connection := self._directory.connection(note.tenant, note.executor):
            self._answer(connection, note.subject, Answer())
            if note.subject not in connection.hook_replies:
                self._tasks.spawn(self._pass_on(connection, note.hook_call))

    async def _pass_on(self, connection: HostConnection, hook_call: pb.HookCall) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timeouts.hook):
                if reply := await connection.ask(hook_call):
                    self._answer(connection, hook_call.hook_id, Answer(hook_reply=reply))
