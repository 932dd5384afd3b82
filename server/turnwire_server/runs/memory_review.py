"""The memory review: a run of its own in a child session, so that it holds up neither the answer nor the next turn."""

import asyncio
from contextlib import suppress

from turnwire import v1 as pb
from turnwire_server.calls.ordering import Action
from turnwire_server.context.review import review
from turnwire_server.runs.request_builder import RequestBuilder
from turnwire_server.runs.worker import Worker
from turnwire_server.session.changes.runs import Ending, child_of, child_session, failed, open_run
from turnwire_server.session.content import text_of
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.log import SessionRef

MAX_MESSAGES = 20
MAX_MESSAGE_LENGTH = 2000


def start_review(tx: Transaction) -> None:
    """Begin the review of the live run, with a copy of what the user and the model have said lately."""
    run = tx.run
    session = child_session(run, "Memory review of")
    child = tx.create_session(session)
    spoken = [each for each in tx.state.history if each.role in (pb.ROLE_USER, pb.ROLE_ASSISTANT)]
    for message in spoken[-MAX_MESSAGES:]:
        if text := text_of(message.content, "\n")[:MAX_MESSAGE_LENGTH]:
            child.add(pb.Event(message_added=pb.Message(role=message.role, content=[pb.Block(text=text)])), run_id="")
    plan = Plan(agent=run.plan.agent, user_key=run.plan.user_key, root_session_id=run.info.session_id)
    open_run(child, session, child_of(run, pb.RUN_KIND_MEMORY_REVIEW, plan))


class MemoryReviewWorker(Worker):
    """Has the auxiliary model propose preferences to remember."""

    _ending: Ending | None = None

    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        return self._ending or self._review

    async def _review(self) -> None:
        attempt = self.attempt
        requests = RequestBuilder(attempt, self.services, self.registry)
        reviewer = requests.auxiliary

        async def ask(system: str, text: str) -> str | None:
            answer = await reviewer.ask(system, text)
            # This write fails if the session has been deleted meanwhile, and nothing of it is then remembered.
            await attempt.write(lambda _: None)
            return answer

        scope = (attempt.tenant, attempt.plan.user_key, attempt.root_session_id)
        await review(await requests.history(), self.services.memories, *scope, ask, reviewer.model.context_window)
        failure = reviewer.failure
        self._ending = failed(pb.STOP_REASON_FAILED, failure) if failure else Ending(pb.STOP_REASON_COMPLETED)


class LiveReviews:
    """Watches a server's commits, so that one which lives for a single command can let its reviews finish."""

    def __init__(self) -> None:
        self._run_ids: set[str] = set()
        self._changed = asyncio.Event()

    def __call__(self, key: SessionRef, tx: Transaction) -> None:
        for run in tx.changed_runs.values():
            if run.info.HasField("receipt"):
                self._run_ids.discard(run.id)
                self._changed.set()
            elif run.info.kind == pb.RUN_KIND_MEMORY_REVIEW:
                self._run_ids.add(run.id)

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._run_ids:
                    self._changed.clear()
                    await self._changed.wait()
