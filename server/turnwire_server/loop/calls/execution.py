"""A dispatched call: its deadline, its interruption, and its result when no answer comes."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from turnwire import v1 as pb
from turnwire_server.errors import StoreUnavailable
from turnwire_server.loop.services import Services
from turnwire_server.session.changes import (
    close_call,
    close_unanswered_call,
    close_unknown_call,
    skip_call,
)
from turnwire_server.session.content import text_of
from turnwire_server.session.record_pb2 import BoundTool, ResolvableCall
from turnwire_server.session.resolutions import start_wait
from turnwire_server.session.resolvable import call_message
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
    MCP,
    Answer,
    Deferred,
    Delivery,
    HandedBack,
    Lost,
    Stopped,
    SubAgentWaiting,
    Unreachable,
)

MAX_REDELIVERIES = 3
MAX_WAIT_SECONDS = 1e8
MAX_DISPATCHES = 50
logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Outcome:
    """What a job found out, to be recorded with the worker's next write."""

    change: Change[None] | None = None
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


Job = Callable[[], Coroutine[Any, Any, Outcome]]
"""Work for one call that must wait for something outside, and so cannot be done in a transaction."""


class _Stopper:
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
    """The dispatched calls of one attempt."""

    def __init__(self, attempt: Attempt, services: Services, hooks: ToolHooks) -> None:
        self._attempt = attempt
        self._services = services
        self._hooks = hooks
        self._stoppers: set[_Stopper] = set()
        self.lost: set[str] = set()
        """Tokens of idempotent calls that are to be dispatched again."""
        self.waiting: dict[str, Sequence[str]] = {}
        """For each call that delegates: the ids of the approvals and calls that its sub-agent waits for."""

    def interrupt(self) -> None:
        """Stop every call that may be stopped, including those whose tasks have yet to take their first step."""
        asyncio.get_running_loop().call_soon(self._stop_abortable)

    def _stop_abortable(self) -> None:
        for stopper in self._stoppers:
            if stopper.abortable:
                stopper.stop()

    async def run(self, call: Call, tool: BoundTool, resumed: bool) -> Outcome:
        """Have the call's source execute it, and give the change that records whatever came of it."""
        assert call.started is not None
        self.waiting.pop(call.id, None)
        stopper = _Stopper(tool, self._services.timeouts.cancel)
        with self._services.telemetry.tool_call(call.started) as report:
            request = call_message(self._attempt.run, call.started, tool)
            request.token = call.token
            request.trace_context.update(self._services.telemetry.trace_context())
            progress = partial(self._progress, call.id)
            delivery = Delivery(self._attempt, tool, request, call.executor, resumed, stopper.interrupted, progress)
            try:
                answer = await self._execute(delivery, stopper, call.dispatched_at)
            except SubAgentWaiting as waiting:
                self.waiting[call.id] = waiting.awaited_ids
                return Outcome()
            except Deferred as deferred:
                if self._attempt.info.source == pb.RUN_SOURCE_ASIDE:
                    return Outcome.of(call.id, _refuse_to_wait, deferred.on_stored)
                seconds = min(deferred.seconds or self._services.timeouts.approval, MAX_WAIT_SECONDS)
                return Outcome.of(call.id, partial(start_wait, seconds=seconds), deferred.on_stored)
            except HandedBack as handed:
                return Outcome.of(call.id, partial(_hand_back, started=handed.started), handed.on_stored)
            except (Unreachable, Lost, Stopped) as failure:
                lost_deliveries = call.deliveries - call.abandoned_deliveries
                if (ending := _status_without_answer(failure, tool.definition, stopper, lost_deliveries)) is None:
                    self.lost.add(call.token)
                    return Outcome.of(call.id, _unless_supplied(None))
                report(ending[0], ())
                close = partial(_close_unanswered, *ending, never_ran=isinstance(failure, Unreachable))
                on_stored = failure.on_stored if isinstance(failure, Stopped) else None
                return Outcome.of(
                    call.id, close if isinstance(failure, Unreachable) else _unless_supplied(close), on_stored
                )
            request.token = ""
            output = await self._after_hook(request, answer)
            status = _status(answer, output)
            report(status, output.content)
            if answer.outcome_unknown:
                close = partial(close_unknown_call, why=text_of(output.content, " ").rstrip("."))
                return Outcome.of(call.id, _unless_supplied(close), answer.on_stored)
            return Outcome.of(call.id, partial(_close_answered, status, output, answer), answer.on_stored)

    def continue_wait(self, tx: Transaction, call: Call, tool: BoundTool) -> Job | None:
        """A deferred call ends when its result is supplied, its time runs out, or its run is steered or aborted."""
        if call.id in tx.run.supplied:
            return partial(self._take_supplied, tx.run.waits[call.id], tx.run.supplied[call.id])
        if tx.state.stopping():
            status = pb.TOOL_STATUS_ABORTED
            why = "the wait for its result was cancelled"
        elif tx.run.expiries()[call.id] <= tx.now:
            status = pb.TOOL_STATUS_TIMEOUT
            why = "its result did not come in time"
        else:
            return None
        _close_unanswered(status if is_idempotent(tool.definition) else pb.TOOL_STATUS_UNKNOWN, why, tx, call, False)
        return None

    async def _take_supplied(self, wait: ResolvableCall, supplied: pb.ToolOutput) -> Outcome:
        answer = Answer(supplied)
        output = await self._after_hook(copy(wait.call), answer)
        return Outcome.of(wait.own_call_id, partial(_close_answered, _status(answer, output), output, answer))

    async def _execute(self, delivery: Delivery, stopper: _Stopper, dispatched_at: float) -> Answer:
        timeouts = self._services.timeouts
        timer = None
        if delivery.tool.source != DELEGATE:
            seconds = delivery.tool.definition.timeout_seconds or timeouts.tool_call
            if delivery.resumed:
                # Its host may hold a result, however long this server was away.
                seconds = max(seconds - (self._services.clock.now() - dispatched_at), timeouts.host_reconnect)
            timer = asyncio.get_running_loop().call_later(seconds, stopper.stop, True)
        try:
            async with stopper.scope:
                self._stoppers.add(stopper)
                return await self._services.sources[delivery.tool.source].execute(delivery)
        except TimeoutError:
            raise Stopped from None
        except asyncio.CancelledError:
            # An MCP call ends with this server, and an orderly deploy must use up none of its deliveries.
            if self._attempt.draining and delivery.tool.source == MCP and is_idempotent(delivery.tool.definition):
                self._attempt.stage(_if_still_open(delivery.call.call_id, partial(_hand_back, started=True)))
            raise
        except (Unreachable, Lost, Stopped, HandedBack, Deferred, SubAgentWaiting, StaleAttempt, StoreUnavailable):
            raise
        except Exception as error:
            logger.exception("the tool %s failed inside the server", delivery.call.tool_name)
            raise Lost(f"it failed inside the server ({type(error).__name__})") from None
        finally:
            self._stoppers.discard(stopper)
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


def _status(answer: Answer, output: pb.ToolOutput) -> pb.ToolStatus.ValueType:
    if answer.outcome_unknown:
        return pb.TOOL_STATUS_UNKNOWN
    if answer.child_run and answer.child_run.receipt.stop_reason == pb.STOP_REASON_ABORTED:
        return pb.TOOL_STATUS_ABORTED
    return pb.TOOL_STATUS_ERROR if output.is_error else pb.TOOL_STATUS_OK


def _refuse_to_wait(tx: Transaction, call: Call) -> None:
    close_unanswered_call(tx, call, pb.TOOL_STATUS_ERROR, "the tool would answer later, and an aside cannot wait")


def _unless_supplied(close: Callable[[Transaction, Call], None] | None) -> Callable[[Transaction, Call], None]:
    """A result that was supplied while the host still had the call counts once that host has failed to give one."""

    def record(tx: Transaction, call: Call) -> None:
        if call.id in tx.run.supplied:
            start_wait(tx, call, 0)
        elif close is not None:
            close(tx, call)

    return record


def _status_without_answer(
    failure: Exception, tool: pb.ToolDefinition, stopper: _Stopper, deliveries: int
) -> tuple[pb.ToolStatus.ValueType, str] | None:
    """The status of a call that gave no answer, and why. None if it should be sent again."""
    if isinstance(failure, Unreachable):
        return pb.TOOL_STATUS_ERROR, str(failure)
    why = "it passed its deadline" if stopper.timed_out else str(failure) or "it was cancelled after it had started"
    if not is_idempotent(tool):
        return pb.TOOL_STATUS_UNKNOWN, why
    if stopper.timed_out:
        return pb.TOOL_STATUS_TIMEOUT, why
    if isinstance(failure, Stopped) or stopper.interrupted.done():
        return pb.TOOL_STATUS_ABORTED, why
    return (pb.TOOL_STATUS_ERROR, f"after {deliveries} tries, {why}") if deliveries > MAX_REDELIVERIES else None


def _hand_back(tx: Transaction, call: Call, started: bool) -> None:
    tx.add(pb.Event(tool_handed_back=pb.ToolHandedBack(call_id=call.id, started=started)))
    if call.dispatches >= MAX_DISPATCHES:
        why = f"its hosts handed it back {MAX_DISPATCHES} times"
        _close_unanswered(pb.TOOL_STATUS_ERROR, why, tx, call, never_ran=not call.token)


def _close_unanswered(status: pb.ToolStatus.ValueType, why: str, tx: Transaction, call: Call, never_ran: bool) -> None:
    if status == pb.TOOL_STATUS_UNKNOWN:
        close_unknown_call(tx, call, why)
    elif not never_ran or call.deliveries > 1:
        close_unanswered_call(tx, call, status, why)
    elif tx.state.stopping():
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
