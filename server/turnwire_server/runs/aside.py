"""The worker for the run that answers an aside."""

from functools import partial
from itertools import takewhile

from turnwire import v1 as pb
from turnwire_server.calls.ordering import Action
from turnwire_server.calls.services import Services
from turnwire_server.commands.asides import log_message
from turnwire_server.live.attempt import Attempt
from turnwire_server.live.journal import Journals
from turnwire_server.runs.agent import AgentWorker
from turnwire_server.session.changes.runs import Ending
from turnwire_server.session.transaction import AnsweredRequest, Transaction
from turnwire_server.store.log import SessionRef
from turnwire_server.util.errors import Refused, StoreUnavailable


class AsideWorker(AgentWorker):
    """An agent's worker that also logs its answer in the waiting session."""

    def __init__(self, journals: Journals, attempt: Attempt, services: Services) -> None:
        super().__init__(attempt, services)
        self._journals = journals
        self._answer_logged = False

    async def work(self) -> None:
        await super().work()
        # A reply that is cut off, or an abort, ends the run without passing through `between_steps`.
        run = self.attempt.state.last_run
        if run is not None and run.info.HasField("receipt") and not self._answer_logged:
            await self._log_answer(run.text)

    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        move = super().between_steps(tx)
        if isinstance(move, Ending) and not self._answer_logged:
            # Before the end, so that a crash cannot lose the answer, and whoever hears of the end finds it there.
            return partial(self._log_answer, tx.run.text)
        return move

    async def _log_answer(self, text: str) -> None:
        run_id = self.attempt.info.run_id
        replies = list(takewhile(lambda each: each.role != pb.ROLE_USER, reversed(self.attempt.state.history)))
        citations = [each for reply in reversed(replies) for block in reply.content for each in block.citations]
        answer = [pb.Block(text=text, citations=citations)] if text.strip() else []

        def log_once(tx: Transaction) -> None:
            log_message(tx, pb.ROLE_ASSISTANT, answer, run_id)
            tx.request = AnsweredRequest(f"aside:{run_id}", b"", pb.Ack())

        try:
            journal = await self._journals.open(SessionRef(self.attempt.tenant, self.attempt.root_session_id))
            await self._journals.update(journal, log_once)
        except StoreUnavailable:
            raise
        except Refused:
            pass  # An earlier attempt logged it, or the session has been deleted.
        self._answer_logged = True


def agent_worker(journals: Journals, attempt: Attempt, services: Services) -> AgentWorker:
    """The worker for any agent's run."""
    if attempt.info.source == pb.RUN_SOURCE_ASIDE:
        return AsideWorker(journals, attempt, services)
    return AgentWorker(attempt, services)
