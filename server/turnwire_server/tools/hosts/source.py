"""Delivers calls to hosts, across their reconnects, and takes in their results."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

from turnwire import v1 as pb
from turnwire_server.errors import Refused, StoreUnavailable, not_found
from turnwire_server.ids import new_id
from turnwire_server.session.record_pb2 import BoundTool, Record
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.journal import Journals
from turnwire_server.store.log import SessionKey
from turnwire_server.tasks import Tasks
from turnwire_server.tools.hosts.directory import Directory
from turnwire_server.tools.hosts.link import Link
from turnwire_server.tools.settings import Timeouts
from turnwire_server.tools.source import Answer, Delivery, Lost, Stopped, Unreachable, session_of_token

MAX_PROGRESS_LENGTH = 4096


@dataclass(slots=True)
class _Waiter:
    delivery: Delivery
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    result: pb.CallResult | None = None


class Hosts:
    def __init__(self, journals: Journals, timeouts: Timeouts, tasks: Tasks) -> None:
        self.directory = Directory()
        self._journals, self._timeouts, self._tasks = journals, timeouts, tasks
        self._waiters: dict[tuple[str, str], _Waiter] = {}

    def connect(self, link: Link) -> None:
        self.directory.add(link)
        self._wake_calls_of(link)

    def disconnect(self, link: Link) -> None:
        self.directory.remove(link)
        self._wake_calls_of(link)

    def executor(self, tenant: str, tool: BoundTool, pinned: bool) -> str | None:
        link = self.directory.least_busy(tenant, tool, pinned)
        return link.executor if link else None

    async def find_executor(self, tenant: str, tool: BoundTool, pinned: bool) -> str:
        return (await self.directory.wait_for(partial(self.directory.least_busy, tenant, tool, pinned))).executor

    async def execute(self, delivery: Delivery) -> Answer:
        key = (delivery.attempt.tenant, delivery.call.token)
        waiter = self._waiters[key] = _Waiter(delivery)
        listeners = delivery.attempt.journal.listeners
        listeners.add(waiter.wake.set)
        delivery.interrupted.add_done_callback(lambda _: waiter.wake.set())
        try:
            result = await self._follow(waiter)
        except BaseException:
            if waiter.result is not None:
                self._settle(delivery.attempt.tenant, delivery.executor, waiter.result, stored=False)
            raise
        finally:
            listeners.discard(waiter.wake.set)
            if self._waiters.get(key) is waiter:
                del self._waiters[key]
        settle = partial(self._settle, delivery.attempt.tenant, delivery.executor, result)
        if result.cancelled:
            settle(stored=True)
            raise Stopped
        return Answer(result.output, on_stored=settle)

    async def _follow(self, waiter: _Waiter) -> pb.CallResult:
        """Keep the call with its host, whichever stream that host is on, until a result comes."""
        delivery, token = waiter.delivery, waiter.delivery.call.token
        maybe_sent = delivery.resumed
        offered_on = cancelled_on = None
        give_up_at: float | None = None
        while True:
            waiter.wake.clear()
            if result := waiter.result or delivery.attempt.run.calls[delivery.call.call_id].returned:
                return result
            link = self.directory.link(delivery.attempt.tenant, delivery.executor)
            if link is None:
                give_up_at = give_up_at or asyncio.get_running_loop().time() + self._timeouts.host_reconnect
                try:
                    async with asyncio.timeout_at(give_up_at):
                        await waiter.wake.wait()
                except TimeoutError:
                    raise (Lost if maybe_sent else Unreachable)("its host went away and did not come back") from None
                continue
            give_up_at = None
            if link is not offered_on:
                offered_on = link
                if token not in link.held and (not maybe_sent or await self._still_due(waiter)):
                    link.held.add(token)
                    link.send(pb.HostResponse(call=delivery.call))
                    maybe_sent = True
            if delivery.interrupted.done() and link is not cancelled_on:
                cancelled_on = link
                link.send(pb.HostResponse(cancel=token))
            await waiter.wake.wait()

    async def _still_due(self, waiter: _Waiter) -> bool:
        """A host that does not hold a token never got it, or was acked. An ack follows the log, so ask the log."""
        attempt = waiter.delivery.attempt
        await attempt.journal.catch_up()
        if waiter.result or attempt.run.calls[waiter.delivery.call.call_id].returned:
            waiter.wake.set()
            return False
        if attempt.run.abort is not None or attempt.state.steered():
            raise Unreachable("it never reached its host")
        return True

    async def ask(self, tenant: str, owner: str, question: pb.HookCall) -> pb.HookReply:
        """Put a hook call to a host of its toolset, and to another if that one goes. Raises TimeoutError."""
        question.hook_id = new_id("hook")

        def choose() -> Link | None:
            return next(reversed(self.directory.serving(tenant, question.toolset, owner)), None)

        async with asyncio.timeout(self._timeouts.hook):
            while True:
                link = await self.directory.wait_for(choose)
                link.hook_replies[question.hook_id] = asyncio.get_running_loop().create_future()
                link.send(pb.HostResponse(hook_call=question))
                try:
                    if answer := await link.hook_replies[question.hook_id]:
                        return answer
                finally:
                    del link.hook_replies[question.hook_id]

    def hook_replied(self, link: Link, reply: pb.HookReply) -> None:
        if (waiting := link.hook_replies.get(reply.hook_id)) and not waiting.done():
            waiting.set_result(reply)

    def progressed(self, link: Link, progress: pb.Progress) -> None:
        if waiter := self._waiters.get((link.tenant, progress.token)):
            waiter.delivery.progress(progress.text[:MAX_PROGRESS_LENGTH])

    async def returned(self, link: Link, result: pb.CallResult) -> None:
        """Hand a result to the worker that waits for it here, or else to the log."""
        if waiter := self._waiters.get((link.tenant, result.token)):
            waiter.result = waiter.result or result
            waiter.wake.set()
            return
        try:
            await self._store(link.tenant, result)
        except StoreUnavailable:
            self._settle(link.tenant, link.executor, result, stored=False)
            return
        except Refused:
            link.ack(result.token)
            raise not_found("call", result.token, "result.token", "no call has this token") from None
        link.ack(result.token)

    def _settle(self, tenant: str, executor: str, result: pb.CallResult, stored: bool) -> None:
        if not stored:
            self._tasks.spawn(self._store_eventually(tenant, executor, result))
        elif link := self.directory.link(tenant, executor):
            link.ack(result.token)

    async def _store_eventually(self, tenant: str, executor: str, result: pb.CallResult) -> None:
        while True:
            try:
                await self._store(tenant, result)
                break
            except StoreUnavailable:
                await asyncio.sleep(1)
        self._settle(tenant, executor, result, stored=True)

    async def _store(self, tenant: str, result: pb.CallResult) -> None:
        def record(tx: Transaction) -> None:
            if call := tx.state.call_holding(result.token):
                tx.add(pb.Event(tool_returned=pb.ToolReturned(call_id=call.id)), Record(returned=result))
            elif (late := tx.state.unanswered.get(result.token)) and not result.cancelled:
                tx.add(pb.Event(tool_returned=pb.ToolReturned(call_id=late.call_id)), Record(returned=result), "")

        journal = await self._journals.open(SessionKey(tenant, session_of_token(result.token)))
        await self._journals.update(journal, record)

    def _wake_calls_of(self, link: Link) -> None:
        for waiter in self._waiters.values():
            if waiter.delivery.executor == link.executor:
                waiter.wake.set()
