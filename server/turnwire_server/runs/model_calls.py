"""Asks a chain of models for one reply. Each request is logged before it is sent, so no spending can hide."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.context.tokens import estimate_blocks, estimate_text
from turnwire_server.live.attempt import Attempt
from turnwire_server.live.previews import Previews
from turnwire_server.models.errors import BodyTooLarge, EmptyRefusal, OverAllowance, SafetyStop, is_refusal
from turnwire_server.models.fitting.fitter import RequestFitter, files_in
from turnwire_server.models.interface import ModelError, ModelRequest, Reply, Turn
from turnwire_server.models.routing.fallback import Choice, Route
from turnwire_server.models.routing.model import Model
from turnwire_server.policy.daily_quotas import DailyQuotaSpent
from turnwire_server.runs import estimates
from turnwire_server.runs.step_request import RequestDigests
from turnwire_server.session.content import text_of
from turnwire_server.session.record_pb2 import Record, Reduction, Refusal, Workaround
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.util import long_work
from turnwire_server.util.fairness import Waiter
from turnwire_server.util.wording import short_name


@dataclass(slots=True)
class Answered:
    """A model's reply, with the model that gave it and what was streamed of it."""

    model: Model
    reply: Reply
    previews: Previews


class ModelCalls:
    """Makes one attempt's requests to a model and its fallbacks, and logs the start and end of each."""

    def __init__(self, attempt: Attempt, services: Services, names: list[str], *, auxiliary: bool = False) -> None:
        self._attempt = attempt
        self._services = services
        self._auxiliary = auxiliary
        self._chain = services.models.chain(names)
        self.model = services.models.resolve(names[0])
        """The one last asked, or else the first choice."""
        self.failure = ""
        """Why `ask` gave no answer."""
        self.was_refused = False
        """Whether the provider found fault with what `ask` sent, so that a shorter question may do."""
        self.was_interrupted = False
        """Whether an abort or the time budget cut `ask` short."""
        self._fitters: dict[str, RequestFitter] = {}
        self._digests = RequestDigests()

    def announce(self, tx: Transaction) -> Choice | None:
        """Choose a model, and log the request to come. None leaves that to `complete`, which can wait."""
        try:
            choice = self._chain.choose()
        except ModelError:
            return None  # No route is left, and `complete` raises why.
        model = choice.model
        has_quota = self._services.daily_quotas.apply_to(self._attempt.tenant, self._attempt.plan.user_key)
        if has_quota or model.pool.may_wait(model.name):
            return None
        self._log_request(tx, model)
        return choice

    def _log_request(self, tx: Transaction, model: Model, workaround: Workaround | None = None) -> bool:
        """False, with nothing logged, if the run is being aborted."""
        if tx.run.abort is not None:
            return False
        if model.name != self.model.name and not self._auxiliary:
            tx.add(pb.Event(model_switched=pb.ModelSwitched(from_model=self.model.name, to_model=model.name)))
        started = pb.ModelCallStarted(model_call=tx.run.model_calls + 1, model=model.name, auxiliary=self._auxiliary)
        tx.add(pb.Event(model_call_started=started), workaround and Record(workaround=workaround))
        return True

    def reduction_for(self, model: Model) -> Reduction:
        """What the session has learnt to leave out for this model."""
        return self._attempt.state.reductions.get(model.name) or Reduction(model=model.name)

    async def complete(
        self, request: ModelRequest, announced: Choice | None = None, workaround: Workaround | None = None
    ) -> Answered | None:
        """Fall back until a model answers. Raises `ModelError` if no answer can be had.

        None if the worker should look again: the run is stopping, or a step's request was refused.
        """
        while True:
            async with AsyncExitStack() as slot:
                route = self._take(announced) if announced else await self._announce_in_slot(slot, workaround)
                if route is None:
                    return None
                announced = None
                self.model = route.model
                try:
                    answered = await self._call(route, request, workaround)
                except ModelError as error:
                    if self._may_heal(error):
                        return None
                    if not self._chain.failed(route, error):
                        raise
                else:
                    self._chain.replied(route)
                    return answered

    def pass_over(self, model: Model, overflow: ModelError) -> None:
        self._chain.pass_over(model, overflow)

    def _take(self, announced: Choice) -> Route:
        """In place of a slot, where there is nothing to wait for. The request still counts against the key's pace."""
        route = self._chain.take(announced)
        route.key.pacer(route.model.name).count_request()
        return route

    def _may_heal(self, error: ModelError) -> bool:
        return is_refusal(error) and not self._auxiliary

    async def ask(self, system: str, text: str) -> str | None:
        """A plain question, whose failure the caller can do without, unless it is one that ends the run."""
        request = ModelRequest([system], [Turn("user", [pb.Block(text=text)])])
        try:
            answered = await self.complete(request)
        except (DailyQuotaSpent, SafetyStop):
            raise
        except ModelError as error:
            self._chain.reset()
            self.failure = str(error)
            self.was_refused = is_refusal(error)
            return None
        reply = answered.reply if answered else Reply([], pb.MODEL_STOP_INTERRUPTED)
        self.was_interrupted = reply.stop == pb.MODEL_STOP_INTERRUPTED
        if reply.stop != pb.MODEL_STOP_END:
            self.failure = f"{self.model.name} did not finish its answer ({short_name(pb.ModelStop, reply.stop)})"
            return None
        answer = text_of(reply.content).strip()
        self.failure = "" if answer else f"{self.model.name} gave no answer"
        return answer or None

    async def _announce_in_slot(self, slot: AsyncExitStack, workaround: Workaround | None) -> Route | None:
        """Wait for a slot at a route, which `slot` then keeps, and log the request. None if the run is stopping."""
        attempt = self._attempt
        waiter = Waiter(attempt.tenant, attempt.run.started_at)
        # What the last request cost is stored first, so that it is seen during the wait and counts against the quota.
        if await attempt.write(lambda tx: tx.run.abort is None) is not True:
            return None
        while True:
            route = self._chain.pick()
            try:
                async with attempt.until_aborted(self._seconds_left(), self._should_not_begin):
                    await slot.enter_async_context(route.slot(waiter))
            except TimeoutError:
                return None
            if self._chain.pick() == route:
                break
            await slot.aclose()
        await self._services.daily_quotas.check(attempt.tenant, attempt.plan.user_key)
        return route if await attempt.write(lambda tx: self._log_request(tx, route.model, workaround)) else None

    def _seconds_left(self) -> float | None:
        """What remains of the run's time budget, if it has one."""
        return self._attempt.run.seconds_left(self._services.clock.now())

    def _should_not_begin(self, run: Run) -> bool:
        """A pause or a drain ends a step's wait. An auxiliary request would take that for a failure, so it waits on."""
        return not self._auxiliary and (run.pausing or self._attempt.draining)

    async def _call(self, route: Route, request: ModelRequest, workaround: Workaround | None) -> Answered:
        """Send one request that has been logged, and stage the event of its end, however it ends."""
        attempt = self._attempt
        loop = asyncio.get_running_loop()
        ended = pb.ModelCallEnded(model_call=attempt.run.model_calls, stop=pb.MODEL_STOP_INTERRUPTED)
        previews = Previews(attempt, None if self._auxiliary else self._services.feeds)
        envelope = Record()
        reply = billed = None
        began = loop.time()
        with self._services.telemetry.model_call(attempt.info, route.model.name, request.turns[-1].blocks) as report:
            try:
                # An abort, a newer attempt or the time budget closes the connection at once.
                with previews, suppress(TimeoutError):
                    async with attempt.until_aborted(self._seconds_left()):
                        fitted = await self._fit(route.model, request, workaround)
                        envelope.request_digest = await long_work.run(partial(self._digests.digest, fitted))
                        billed = fitted
                        reply = await route.complete(fitted, previews)
                reply = reply or Reply([pb.Block(text=previews.text())], pb.MODEL_STOP_INTERRUPTED)
                if self._is_refused_again(reply, workaround):
                    raise EmptyRefusal
                ended.stop = reply.stop
                return Answered(route.model, reply, previews)
            except ModelError as error:
                ended.stop = pb.MODEL_STOP_ERROR
                ended.error.cause = error.cause
                ended.error.message = str(error)
                if not (previews.has_begun() or error.cause == pb.FAILURE_CAUSE_TIMEOUT):
                    billed = None
                if self._may_heal(error):
                    refusal = Refusal(kind=_kind_of(error, request), model=route.model.name, error=ended.error)
                    refusal.is_over_allowance = isinstance(error, OverAllowance)
                    refusal.is_empty_reply = isinstance(error, EmptyRefusal)
                    envelope.refusal.CopyFrom(refusal)
                raise
            finally:
                if reply is None:
                    previews.discard()
                ended.latency_ms = round((loop.time() - began) * 1000)
                _add_spending(ended, route.model, billed, previews, reply)
                envelope.usage_is_summed = previews.report.usage_is_summed
                attempt.stage(partial(Transaction.add, event=pb.Event(model_call_ended=ended), envelope=envelope))
                report(ended, previews.report, reply.content if reply else ())

    def _is_refused_again(self, reply: Reply, workaround: Workaround | None) -> bool:
        """The first refusal is the answer to its own turn. After it, the session must not be lost to that turn."""
        if reply.stop != pb.MODEL_STOP_REFUSAL or text_of(reply.content) or not self._attempt.state.model_refused:
            return False
        return not self._auxiliary or (workaround is not None and workaround.is_probe)

    async def _fit(self, model: Model, request: ModelRequest, workaround: Workaround | None) -> ModelRequest:
        """The request as this model can take it. The caller is warned of what that changed."""
        if workaround is not None and workaround.reduction.model == model.name:
            return await RequestFitter(model.name, model.profile, workaround.reduction).fit(request)
        reduction = self.reduction_for(model)
        fitter = self._fitters.get(model.name)
        warnings = self._warnings_about(model) if fitter is None else []
        if fitter is None or fitter.reduction != reduction:
            fitter = self._fitters[model.name] = RequestFitter(model.name, model.profile, reduction)
        fitted = await fitter.fit(request)
        for message in dict.fromkeys(warnings + fitter.warnings):
            self._attempt.stage(partial(Transaction.warn, message=message))
        return fitted

    def _warnings_about(self, model: Model) -> list[str]:
        """The log has them once. A session has them once too, unless the model is local, where they are the rule."""
        model.log_warnings()
        if self._auxiliary or not (model.is_hosted and model.warnings):
            return []
        has_replied = any(message.model == model.name for message in reversed(self._attempt.state.history))
        return [] if has_replied else model.warnings


def _add_spending(
    ended: pb.ModelCallEnded, model: Model, billed: ModelRequest | None, previews: Previews, reply: Reply | None
) -> None:
    """`billed` is the request, unless it was never sent or the provider refused it."""
    if (usage := previews.report.usage) is not None:
        ended.usage.CopyFrom(usage)
        if (cost := model.cost(previews.report)) is not None:
            ended.cost_usd = f"{cost:f}"
    is_cut = ended.stop in (pb.MODEL_STOP_ERROR, pb.MODEL_STOP_INTERRUPTED)
    if billed is not None and (is_cut or usage is None or not (usage.input_tokens or usage.output_tokens)):
        written = estimate_blocks(reply.content) if reply and not is_cut else estimate_text(previews.streamed())
        if (missing := estimates.of_call(model, billed, written, previews.report)).tokens:
            ended.unreported.CopyFrom(missing)


def _kind_of(refusal: ModelError, request: ModelRequest) -> Refusal.Kind.ValueType:
    if refusal.cause == pb.FAILURE_CAUSE_INVALID_REQUEST:
        return Refusal.KIND_INVALID
    if isinstance(refusal, BodyTooLarge) and any(True for turn in request.turns for _ in files_in(turn.blocks)):
        return Refusal.KIND_TOO_MANY_BYTES
    return Refusal.KIND_TOO_MANY_TOKENS
