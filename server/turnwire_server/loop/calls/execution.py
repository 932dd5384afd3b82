"""A dispatched call: its deadline, its interruption, and its fate when no answer comes."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from turnwire import v1 as pb
from turnwire_server.errors import StoreUnavailable
from turnwire_server.loop.services import Services
from turnwire_server.session.changes import UNKNOWN_OUTCOME, close_call, close_unanswered_call, skip_call
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.session.state import Call
from turnwire_server.session.tiers import is_abortable
from turnwire_server.session.transaction import Change, Transaction
from turnwire_server.store.attempt import Attempt
from turnwire_server.store.journal import StaleAttempt
from turnwire_server.store.live.feeds import EventBatch
from turnwire_server.tools.definitions import is_idempotent
from turnwire_server.tools.hooks import ToolHooks
from turnwire_server.tools.source import (
    DELEGATE,
    HOST,
    MCP,
    Answer,
    CallWaiting,
    Delivery,
    HandedBack,
    Lost,
    Stopped,
    Unreachable,
)

MAX_REDELIVERIES = 3
MAX_DISPATCHES = 50
logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Outcome:
    """What a job found out, to be recorded with the worker's next write."""

    fact: Change[None] | None = None
    on_stored: Callable[[bool], None] | None = None

    @classmethod
    def of(
        cls, call_id: str, record: Callable[[Transaction, Call], None], on_stored: Callable[[bool], None] | None = None
    ) -> Self:
        return cls(_if_still_open(call_id, record), on_stored)


def _if_still_open(call_id: str, record: Callable[[Transaction, Call], None]) -> Change[None]:
    def change(tx: Transaction) -> None:
        if (call := tx.run.calls.get(call_id)) and call.result is None:
            record(tx, call)

    return change


def call_message(attempt: Attempt, started: pb.ToolStarted, tool: BoundTool | None) -> pb.Call:
    info = attempt.info
    return pb.Call(
        call_id=started.call_id,
        toolset=tool.origin if tool and tool.source == HOST else "",
        tool_name=started.tool_name,
        arguments_json=started.arguments_json,
        session_id=info.session_id,
        run_id=info.run_id,
        source=info.source,
        metadata=info.metadata,
    )


class _Watch:
    """Tells a call to stop, and gives up on it after the grace."""

    def __init__(self, tool: BoundTool, grace: float) -> None:
        self.interrupted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.scope = asyncio.timeout(None)
        self.abortable = is_abortable(tool.definition)
        self.timed_out = False
        # A sub-agent has deadlines of its own, and its parent must commit last.
        self._grace = None if tool.source == DELEGATE else grace

    def stop(self, timed_out: bool = False) -> None:
        if self.interrupted.done() or self.timed_out:
            return
        self.timed_out = timed_out
        if self.abortable:
            self.interrupted.set_result(None)
        if self._grace is not None:
            self.scope.reschedule(asyncio.get_running_loop().time() + self._grace)


class Executions:
    def __init__(self, attempt: Attempt, services: Services, hooks: ToolHooks) -> None:
        self._attempt = attempt
        self._services = services
        self._hooks = hooks
        self._watches: set[_Watch] = set()
        self.lost: set[str] = set()
        """Tokens of idempotent calls that are to be dispatched again."""
        self.waiting: dict[str, Sequence[str]] = {}
        """By call id: the approvals that it waits for."""

    def interrupt(self) -> None:
        """Stop every call that may be stopped, including those whose tasks have yet to take their first step."""
        asyncio.get_running_loop().call_soon(self._stop_abortable)

    def _stop_abortable(self) -> None:
        for watch in self._watches:
            if watch.abortable:
                watch.stop()

    async def run(self, call: Call, tool: BoundTool, resumed: bool) -> Outcome:
        assert call.started is not None
        self.waiting.pop(call.id, None)
        watch = _Watch(tool, self._services.timeouts.cancel)
        with self._services.telemetry.tool_call(call.started) as report:
            request = call_message(self._attempt, call.started, tool)
            request.token = call.token
            request.trace_context.update(self._services.telemetry.trace_context())
            progress = partial(self._progress, call.id)
            delivery = Delivery(self._attempt, tool, request, call.executor, resumed, watch.interrupted, progress)
            try:
                answer = await self._execute(delivery, watch, call.dispatched_at)
            except CallWaiting as waiting:
                self.waiting[call.id] = waiting.approval_ids
                return Outcome()
            except HandedBack as handed:
                return Outcome.of(call.id, partial(_hand_back, started=handed.started), handed.on_stored)
            except (Unreachable, Lost, Stopped) as failure:
                lost_deliveries = call.deliveries - call.abandoned_deliveries
                if (fate := _fate(failure, tool.definition, watch, lost_deliveries)) is None:
                    self.lost.add(call.token)
                    return Outcome()
                report(fate[0], ())
                close = partial(_close_unanswered, *fate, never_ran=isinstance(failure, Unreachable))
                return Outcome.of(call.id, close, failure.on_stored if isinstance(failure, Stopped) else None)
            request.token = ""
            output = await self._after_hook(request, answer)
            status = pb.TOOL_STATUS_ERROR if output.is_error else pb.TOOL_STATUS_OK
            if answer.child_run and answer.child_run.receipt.stop_reason == pb.STOP_REASON_ABORTED:
                status = pb.TOOL_STATUS_ABORTED
            report(status, output.content)
            return Outcome.of(call.id, partial(_close_answered, status, output, answer), answer.on_stored)

    async def _execute(self, delivery: Delivery, watch: _Watch, dispatched_at: float) -> Answer:
        timeouts = self._services.timeouts
        timer = None
        if delivery.tool.source != DELEGATE:
            seconds = delivery.tool.definition.timeout_seconds or timeouts.tool_call
            if delivery.resumed:
                # Its host may hold a result, however long this server was away.
                seconds = max(seconds - (self._services.clock.now() - dispatched_at), timeouts.host_reconnect)
            timer = asyncio.get_running_loop().call_later(seconds, watch.stop, True)
        try:
            async with watch.scope:
                self._watches.add(watch)
                return await self._services.sources[delivery.tool.source].execute(delivery)
        except TimeoutError:
            raise Stopped from None
        except asyncio.CancelledError:
            # An MCP call ends with this server, and an orderly deploy must use up none of its deliveries.
            if self._attempt.draining and delivery.tool.source == MCP and is_idempotent(delivery.tool.definition):
                self._attempt.stage(_if_still_open(delivery.call.call_id, partial(_hand_back, started=True)))
            raise
        except (Unreachable, Lost, Stopped, HandedBack, CallWaiting, StaleAttempt, StoreUnavailable):
            raise
        except Exception as error:
            logger.exception("the tool %s failed inside the server", delivery.call.tool_name)
            raise Lost(f"it failed inside the server ({type(error).__name__})") from None
        finally:
            self._watches.discard(watch)
            if timer is not None:
                timer.cancel()

    async def _after_hook(self, request: pb.Call, answer: Answer) -> pb.ToolOutput:
        try:
            return await self._hooks.after(request, answer.output)
        except BaseException:
            if answer.on_stored is not None:
                answer.on_stored(False)
            raise

    def _progress(self, call_id: str, text: str) -> None:
        event = pb.Event(run_id=self._attempt.info.run_id, tool_progress=pb.ToolProgress(call_id=call_id, text=text))
        self._services.feeds.publish(self._attempt.session_id, EventBatch(0, [event], event.ByteSize()))


def _fate(
    failure: Exception, tool: pb.ToolDefinition, watch: _Watch, deliveries: int
) -> tuple[pb.ToolStatus.ValueType, str] | None:
    """The status of a call that gave no answer, and why. None if it should be sent again."""
    if isinstance(failure, Unreachable):
        return pb.TOOL_STATUS_ERROR, str(failure)
    why = "it passed its deadline" if watch.timed_out else str(failure) or "it was cancelled after it had started"
    if not is_idempotent(tool):
        return pb.TOOL_STATUS_UNKNOWN, why
    if watch.timed_out:
        return pb.TOOL_STATUS_TIMEOUT, why
    if isinstance(failure, Stopped) or watch.interrupted.done():
        return pb.TOOL_STATUS_ABORTED, why
    return (pb.TOOL_STATUS_ERROR, f"after {deliveries} tries, {why}") if deliveries > MAX_REDELIVERIES else None


def _hand_back(tx: Transaction, call: Call, started: bool) -> None:
    tx.add(pb.Event(tool_handed_back=pb.ToolHandedBack(call_id=call.id, started=started)))
    if call.dispatches >= MAX_DISPATCHES:
        why = f"its hosts handed it back {MAX_DISPATCHES} times"
        _close_unanswered(pb.TOOL_STATUS_ERROR, why, tx, call, never_ran=not call.token)


def _close_unanswered(status: pb.ToolStatus.ValueType, why: str, tx: Transaction, call: Call, never_ran: bool) -> None:
    if status == pb.TOOL_STATUS_UNKNOWN:
        close_call(tx, call, status, UNKNOWN_OUTCOME.format(why=why))
    elif not never_ran or call.deliveries > 1:
        close_unanswered_call(tx, call, status, why)
    elif tx.run.abort is not None or tx.state.steered():
        skip_call(tx, call)
    else:
        close_call(tx, call, status, f"Not run: {why}.", unreachable=True)


def _close_answered(
    status: pb.ToolStatus.ValueType, output: pb.ToolOutput, answer: Answer, tx: Transaction, call: Call
) -> None:
    for event in answer.events:
        tx.add(event)
    details = output.details_json
    child = answer.child_run
    close_call(tx, call, status, output.content, details_json=details, truncated=output.truncated, child_run=child)
