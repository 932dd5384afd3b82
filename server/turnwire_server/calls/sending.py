"""Sends a call to its source: the search for an executor, the deadline, the interruption and the after-hooks."""

import asyncio
import logging
from copy import copy
from functools import partial
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.calls.hooks import ToolHooks
from turnwire_server.calls.questions import InFlight, redacted
from turnwire_server.calls.recording import answer_status, record
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.live.journal import StaleAttempt
from turnwire_server.session.bound_tools import is_abortable, is_idempotent
from turnwire_server.session.call_messages import call_message
from turnwire_server.session.calls import Call
from turnwire_server.session.changes.questions import add_tools
from turnwire_server.session.effects import state_after
from turnwire_server.session.questions import latest_answers
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.tools.hosts.progress import MAX_PROGRESS_LENGTH, publish_progress
from turnwire_server.tools.source import (
    Answered,
    Asks,
    ChildWaits,
    Delivery,
    HandedBack,
    Later,
    Lost,
    Outcome,
    Stopped,
    Unreachable,
    Unsure,
)
from turnwire_server.util.errors import Refused, StoreUnavailable

logger = logging.getLogger(__name__)


class Found(NamedTuple):
    """An executor that a search has found for a call's next dispatch."""

    executor: str


class _Stopper:
    """Tells a call to stop, and gives up on it after the grace."""

    def __init__(self, tool: BoundTool, grace: float | None) -> None:
        self.interrupted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.scope = asyncio.timeout(None)
        self.abortable = is_abortable(tool.definition)
        self.timed_out = False
        self._grace = grace

    def stop(self, timed_out: bool = False) -> None:
        if self.interrupted.done() or self.timed_out:
            return
        self.timed_out = timed_out
        if self.abortable:
            self.interrupted.set_result(None)
        if self._grace is not None:
            self.scope.reschedule(asyncio.get_running_loop().time() + self._grace)


class Executions:
    """The jobs that take one attempt's calls to their sources. Each stages its outcome for the next write."""

    def __init__(self, attempt: Attempt, services: Services, hooks: ToolHooks) -> None:
        self._attempt = attempt
        self._services = services
        self._timeouts = services.timeouts
        self._hooks = hooks
        self._stoppers: set[_Stopper] = set()

    def interrupt(self) -> None:
        """Stop every call that may be stopped, including those whose tasks have yet to take their first step."""
        asyncio.get_running_loop().call_soon(self._stop_abortable)

    def _stop_abortable(self) -> None:
        for stopper in self._stoppers:
            if stopper.abortable:
                stopper.stop()

    async def find_executor(self, call: Call, tool: BoundTool, pinned: bool) -> Found | None:
        seconds = self._timeouts.find_host
        source = self._services.sources[tool.source]
        about = pb.Call(call_id=call.id, session_id=self._attempt.session_id, run_id=self._attempt.info.run_id)
        progress = partial(publish_progress, self._services.feeds, about)
        try:
            async with asyncio.timeout(seconds):
                found = await source.find_executor(self._attempt.customer, tool, pinned, progress)
        except TimeoutError:
            wanted = "host of this tool, with the tier and the schema that this call was made for,"
            found = Unreachable(f"no {wanted} appeared within {seconds:g} s")
        if isinstance(found, str):
            return Found(found)
        if isinstance(found, Asks):
            found = found._replace(seconds=self._timeouts.approval)
        self._attempt.stage(partial(record, call.id, found))
        return None

    async def sign_in(self, call: Call, stand_in: BoundTool) -> None:
        """Give the run the tools that the stand-in hides, or else ask the user to sign in."""
        if await self.find_executor(call, stand_in, pinned=False):
            try:
                plan = await self._services.plan_with_tools(self._attempt.tenant, self._attempt.run, stand_in.origin)
                self._attempt.stage(partial(add_tools, call.id, stand_in.origin, plan))
            except StoreUnavailable:
                raise
            except Refused as refusal:
                self._attempt.stage(partial(record, call.id, Unreachable(str(refusal))))

    async def send(self, call: Call, tool: BoundTool, resumed: bool) -> ChildWaits | None:
        """Have the source execute a call that is logged as dispatched."""
        source = self._services.sources[tool.source]
        stopper = _Stopper(tool, None if source.has_own_deadlines else self._timeouts.cancel)
        with self._services.telemetry.tool_call(call.started) as report:
            request = call_message(self._attempt.run, call.started)
            request.token = call.token
            request.trace_context.update(self._services.telemetry.trace_context())
            progress = partial(self._publish_progress, copy(request) if call.sent_as else request)
            request.call_id = call.effect_id
            delivery = Delivery(
                self._attempt,
                tool,
                self._hooks.in_context(request) if source.shows_context else request,
                call.executor,
                resumed,
                stopper.interrupted,
                progress,
                logged_id=call.id,
                dispatches=call.dispatches,
            )
            if source.asks_questions:
                self._let_ask(delivery, call)
            try:
                outcome = await self._execute(delivery, stopper, call.dispatched_at)
                if isinstance(outcome, Answered):
                    outcome = outcome._replace(effect_state=state_after(outcome.output))
                if isinstance(outcome, Answered | Unsure):
                    request.token = ""
                    outcome = outcome._replace(output=await self._hooks.after(request, outcome.output))
                elif isinstance(outcome, Asks):
                    asked = {
                        key: await redacted(each, self._hooks.redaction) for key, each in outcome.questions.items()
                    }
                    outcome = Asks(asked, outcome.state, self._timeouts.approval)
                elif isinstance(outcome, Lost | Stopped | Unreachable):
                    outcome = outcome._replace(why=await self._hooks.redaction.remark(outcome.why))
            except BaseException:
                if delivery.on_stored is not None:
                    delivery.on_stored(False)
                raise
            match outcome:
                case Answered(output):
                    report(answer_status(outcome), output.content)
                case Unsure(output):
                    report(pb.TOOL_STATUS_UNKNOWN, output.content)
                case Lost() | Stopped() if not is_idempotent(tool.definition):
                    report(pb.TOOL_STATUS_UNKNOWN, ())
                case Stopped(_, status):
                    report(status, ())
                case Lost() | Unreachable():
                    report(pb.TOOL_STATUS_ERROR, ())
        if isinstance(outcome, ChildWaits):
            return outcome
        self._attempt.stage(partial(record, call.id, outcome), delivery.on_stored)
        return None

    def _seconds_for(self, delivery: Delivery) -> float:
        return delivery.tool.definition.timeout_seconds or self._timeouts.tool_call

    def _let_ask(self, delivery: Delivery, call: Call) -> None:
        deadline = call.dispatched_at + self._seconds_for(delivery)
        delivery.answers = latest_answers(self._attempt.run, call.id)
        delivery.ask = InFlight(self._attempt, call.id, self._hooks.redaction, self._services.clock, deadline).ask

    def _publish_progress(self, call: pb.Call, text: str) -> None:
        if redaction := self._hooks.redaction:
            text = redaction.brief_remark(text[:MAX_PROGRESS_LENGTH])
        publish_progress(self._services.feeds, call, text)

    async def take_supplied(self, call: Call, supplied: pb.ToolOutput) -> None:
        output = await self._hooks.after(call_message(self._attempt.run, call.started), supplied)
        self._attempt.stage(partial(record, call.id, Answered(output, effect_state=state_after(supplied))))

    async def _execute(self, delivery: Delivery, stopper: _Stopper, dispatched_at: float) -> Outcome:
        source = self._services.sources[delivery.tool.source]
        timer = None
        if not source.has_own_deadlines:
            seconds = self._seconds_for(delivery)
            if delivery.resumed:
                # Its host may hold a result, however long this server was away.
                seconds = max(seconds - (self._services.clock.now() - dispatched_at), self._timeouts.host_reconnect)
            timer = asyncio.get_running_loop().call_later(seconds, stopper.stop, True)
        try:
            async with stopper.scope:
                self._stoppers.add(stopper)
                outcome = await source.execute(delivery)
        except TimeoutError:
            outcome = Stopped()
        except asyncio.CancelledError:
            # The call ends with this server, and an orderly deploy must not count as a loss.
            if self._attempt.draining and not source.can_resume and is_idempotent(delivery.tool.definition):
                self._attempt.stage(partial(record, delivery.logged_id, HandedBack(started=True)))
            raise
        except (StaleAttempt, StoreUnavailable):
            raise
        except Exception as error:
            logger.exception("the tool %s failed inside the server", delivery.call.tool_name)
            outcome = Lost(f"it failed inside the server ({type(error).__name__})")
        finally:
            self._stoppers.discard(stopper)
            if timer is not None:
                timer.cancel()
        match outcome:
            case Lost() | Stopped() if stopper.timed_out:
                return Stopped("it passed its deadline", pb.TOOL_STATUS_TIMEOUT)
            case Lost(why) if stopper.interrupted.done():
                return Stopped(why)
            case Later(0):
                return Later(self._timeouts.approval)
        return outcome
