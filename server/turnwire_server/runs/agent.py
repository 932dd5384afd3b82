"""The agent loop: call the model, run its tools, feed the results back, and go on while there is input."""

from functools import partial
from typing import cast

from turnwire import v1 as pb
from turnwire_server.calls.ordering import Action
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.models.routing.fallback import Choice
from turnwire_server.runs import replies, stop_rules
from turnwire_server.runs.hand_offs import HandOffs, agent_to_follow
from turnwire_server.runs.healing import Healer
from turnwire_server.runs.memory_review import start_review
from turnwire_server.runs.model_calls import Answered
from turnwire_server.runs.request_builder import RequestBuilder
from turnwire_server.runs.worker import Worker
from turnwire_server.session.bound_tools import HAND_OFF, wrapper_name
from turnwire_server.session.changes.calls import start_step
from turnwire_server.session.changes.runs import Ending, apply_input
from turnwire_server.session.content import calls_of
from turnwire_server.session.state import Healing
from turnwire_server.session.transaction import Transaction
from turnwire_server.tools.wrapping import unwrap


class AgentWorker(Worker):
    """The worker whose steps a model chooses."""

    def __init__(self, attempt: Attempt, services: Services) -> None:
        super().__init__(attempt, services)
        self._requests = RequestBuilder(attempt, services, self.registry)
        self._has_followed = False

    async def work(self) -> None:
        await self._requests.load_skills()
        await super().work()

    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        if ending := self._ending(tx):
            if tx.run.plan.review_memory and ending.reason == pb.STOP_REASON_COMPLETED:
                start_review(tx)
            return ending
        if self.attempt.draining:
            return None
        if not self._has_followed and (name := agent_to_follow(tx.state, tx.run)):
            return partial(self._follow_hand_off, name)
        if tx.state.inputs:
            _apply_queued_input(tx)
        healing = tx.run.healing
        if not healing and self._requests.needs_compaction(tx):
            return self._compact
        if self._requests.owes_recap(tx.state):
            return self._requests.add_recap
        self._requests.update_note(tx)
        if healing:
            return partial(self._heal, healing)
        _open_step(tx)
        # A request that a hook may yet block is not logged until the hook has spoken.
        return partial(self._ask_model, None if self._requests.is_hooked else self._requests.models.announce(tx))

    def _ending(self, tx: Transaction) -> Ending | None:
        """How the run ends, if it does. A model that has stopped too soon gets a reminder instead."""
        run = tx.run
        if run.fell_silent and not tx.state.steered() and (reminder := stop_rules.after_silence(tx.state, run)):
            tx.add_note(*reminder)
        if _model_is_done(tx) and not tx.state.inputs:
            if isinstance(verdict := stop_rules.when_done(run), Ending):
                return verdict
            tx.add_note(*verdict)
        return Ending(pb.STOP_REASON_PAUSED) if run.pausing and not run.must_end else stop_rules.must_stop(run, tx.now)

    async def _follow_hand_off(self, name: str) -> None:
        self._has_followed = True
        await cast(HandOffs, self.services.sources[HAND_OFF]).follow(self.attempt, name)

    async def _ask_model(self, announced: Choice | None) -> None:
        if answered := await self._requests.models.complete(await self._requests.request(), announced):
            await self._take_reply(answered)

    async def _heal(self, healing: Healing) -> None:
        if answered := await Healer(self.attempt, self.services, self._requests, healing).try_next():
            await self._take_reply(answered)

    async def _take_reply(self, answered: Answered) -> None:
        for call in calls_of(answered.reply.content):
            unwrap(call, wrapper_name(self.attempt.plan, self.attempt.run.tools))
        leak = replies.find_leak(self.attempt.run, answered, self.registry)
        if leak is not None:
            answered.previews.discard()
        message = replies.as_message(answered, leak)
        self.attempt.stage(partial(replies.record, self.registry, answered.reply, message, leak))
        usage = answered.previews.report.usage
        await self.services.plugins.observe("after_model", self.attempt.info, message, usage=usage)

    async def _compact(self) -> None:
        if (compacted := await self._requests.compact(force=False)) is not None:
            self._requests.adopt(compacted)


def _model_is_done(tx: Transaction) -> bool:
    return tx.run.fell_silent or not tx.state.awaits_model


def _apply_queued_input(tx: Transaction) -> None:
    """Steers go before every step. A follow-up goes only when the model has nothing left to do."""
    waiting = list(tx.state.inputs.values())
    for queued in [each for each in waiting if each.steer] or (waiting[:1] if _model_is_done(tx) else ()):
        apply_input(tx, queued)


def _open_step(tx: Transaction) -> None:
    if tx.run.open_step is None:
        start_step(tx)
        if stop_rules.on_last_step(tx.run):
            tx.add_note("step_limit", stop_rules.FINAL_ANSWER)
        elif warning := stop_rules.loop_warning(tx.state, tx.run):
            tx.add_note(*warning)
