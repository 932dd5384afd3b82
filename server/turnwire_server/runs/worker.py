"""What all kinds of run have in common: decide from the log, write the decision down, then act on it.

A worker keeps nothing that the log cannot rebuild. A new attempt simply decides again, wherever the last one stopped.
"""

from abc import ABC, abstractmethod

from turnwire_server.calls.ordering import Action, CallScheduler
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.runs.unknown_outcomes import UnknownOutcomes
from turnwire_server.session.changes.runs import ABORTED, Ending, end_run
from turnwire_server.session.transaction import Transaction
from turnwire_server.tools.registry import Registry


class Worker(ABC):
    """Carries a run forward for one attempt. Each kind of run says what happens between its steps."""

    def __init__(self, attempt: Attempt, services: Services) -> None:
        self.attempt = attempt
        self.services = services
        self.registry = Registry(attempt.plan, attempt.run.tools)
        self.calls = CallScheduler(attempt, services, self.registry)
        self._unknown_outcomes = UnknownOutcomes(attempt, services)

    async def work(self) -> None:
        """Returns when the run has ended or is suspended, or at a step's edge if the server is draining."""
        async with self.calls:
            while action := await self.attempt.write(self.decide):
                await action()

    def decide(self, tx: Transaction) -> Action | None:
        """Log what follows from the run's state, and return what to do next. None ends the attempt."""
        run = tx.run
        if run.calls:
            action = self.calls.advance(tx)
            if run.calls:
                return action
        move = ABORTED if run.abort is not None else self._unknown_outcomes.next_action(tx) or self.between_steps(tx)
        if isinstance(move, Ending):
            end_run(tx, move)
            return None
        return move

    @abstractmethod
    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        """No call is open: say what to do next, or how the run ends. None leaves it to a later attempt."""
