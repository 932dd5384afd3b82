"""Heals a session whose history a provider refuses, by sending the request again with less in it.

No wording is read: a reduction is right if the provider then answers. Only the one that worked is logged, so a request
that is wrong in itself leaves the session as it was.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from turnwire import v1 as pb
from turnwire_server.context import tokens
from turnwire_server.context.set_aside import set_aside
from turnwire_server.loop import stop_rules
from turnwire_server.loop.model_calls import REFUSALS, Answered, ModelCalls
from turnwire_server.loop.request_builder import RequestBuilder
from turnwire_server.loop.services import Services
from turnwire_server.models import reductions
from turnwire_server.models.errors import BodyTooLarge, MalformedCall
from turnwire_server.models.fallback import Route
from turnwire_server.models.fitting import files_in
from turnwire_server.models.interface import ModelError, ModelRequest
from turnwire_server.session import compacted
from turnwire_server.session.record_pb2 import Record, Reduction
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.attempt import Attempt

MAX_COMPACTIONS = 3
_WORTH_COMPACTING = 300
"""Tokens. A summary and its framing take about as many."""
_CHECK = "This request only checks the connection. Call no tool, and answer with the one word OK."


async def ask_and_heal(
    attempt: Attempt, services: Services, requests: RequestBuilder, announced: Route | ModelError | None
) -> Answered | None:
    """The reply for the open step. None if the loop should look again: the run is stopping, or must be compacted."""
    request = await requests.request()
    try:
        try:
            return await requests.models.complete(request, announced)
        except ModelError as error:
            if not _may_heal(error, request):
                raise
            return await _Healing(attempt, services, requests, error).heal(request)
    except ModelError as error:
        if error.cause != pb.FAILURE_CAUSE_CONTEXT_OVERFLOW:
            raise
        return None


def _may_heal(error: ModelError, request: ModelRequest) -> bool:
    if isinstance(error, BodyTooLarge):
        return any(True for turn in request.turns for _ in files_in(turn.blocks))
    return error.cause == pb.FAILURE_CAUSE_INVALID_REQUEST and not isinstance(error, MalformedCall)


class _Stopping(Exception):
    """The run was aborted or has spent its budget, so nothing more is tried."""


class _Healing:
    """The answer to one refusal: first reductions that cost nothing to try, then shorter histories."""

    def __init__(self, attempt: Attempt, services: Services, requests: RequestBuilder, refusal: ModelError) -> None:
        self._attempt = attempt
        self._services = services
        self._requests = requests
        self._refusal = refusal
        self._model = requests.models.model
        self._kept = requests.models.reduction_for(self._model)
        self._history = attempt.state.history
        self._refused_again = False

    async def heal(self, request: ModelRequest) -> Answered | None:
        """Raises the provider's first refusal if nothing helps."""
        try:
            answered = await self._reduce(request)
            # The loop itself compacts after a refusal that is known to be about size.
            if answered is None and not isinstance(self._refusal, BodyTooLarge):
                answered = await self._shorten(request)
        except _Stopping:
            return None
        if answered is None:
            raise self._refusal
        return answered

    async def _reduce(self, request: ModelRequest) -> Answered | None:
        """Each reduction alone, so that no more is given up than must be, and then all together."""
        available = await reductions.remedies_for(self._model, request, self._kept)
        for remedies in [[remedy] for remedy in available] + ([available] if len(available) > 1 else []):
            if answered := await self._try(request, remedies):
                return answered
        return None

    async def _shorten(self, request: ModelRequest) -> Answered | None:
        """Compact, and as a last resort leave out all that came before this run."""
        last_resort = set_aside(self._history, self._attempt.run.started_sequence, self._attempt.state.todos)
        newest = [message for message in self._history if message.role == pb.ROLE_USER][-1:]
        others = compacted.apply(self._history, pb.Compacted())
        if last_resort is None and tokens.estimate(others) - tokens.estimate(newest) < _WORTH_COMPACTING:
            return None
        if not await self._answers_without_history(newest):
            return None
        # One stray refusal must not cost a session its history.
        if not self._refused_again and (answered := await self._try(request, [])):
            return answered
        compactions: list[pb.Compacted] = []
        while len(compactions) < MAX_COMPACTIONS:
            await self._check_budget()
            compaction = await self._requests.compact(force=True, history=self._after(compactions)[0])
            if compaction is None:
                break
            compactions.append(compaction)
            if answered := await self._try_history(compactions, "the history was compacted"):
                return answered
        self._requests.auxiliary.failure = ""
        return await self._try_history([last_resort], "all before this run was left out") if last_resort else None

    async def _answers_without_history(self, newest: list[pb.Message]) -> bool:
        """If the user's newest words alone are refused too, no summary is worth paying for."""
        check = pb.Message(role=pb.ROLE_NOTE, content=[pb.Block(text=_CHECK)])
        request = await self._requests.request([*newest, check])
        available = await reductions.remedies_for(self._model, request, self._kept)
        checker = ModelCalls(self._attempt, self._services, [self._model.name], auxiliary=True)
        return await self._send(checker, request, reductions.combined(self._kept, available)) is not None

    async def _try_history(self, compactions: list[pb.Compacted], what: str) -> Answered | None:
        history, notes = self._after(compactions)
        request = await self._requests.request([*history, *notes])
        available = await reductions.remedies_for(self._model, request, self._kept)
        answered = await self._try(request, [], what)
        if answered is None and available:
            answered = await self._try(request, available, what)
        if answered is not None and self._healed(answered):
            for compaction in compactions:
                self._requests.adopt(compaction)
            for note in notes:
                self._attempt.stage(partial(Transaction.add, event=pb.Event(message_added=note)))
        return answered

    def _after(self, compactions: Sequence[pb.Compacted]) -> tuple[list[pb.Message], list[pb.Message]]:
        """The history after these compactions, and the notes that must then be given again."""
        history = self._history
        for compaction in compactions:
            history = compacted.apply(history, compaction)
        kept = {message.sequence for message in history}
        # The first block of a note says what matters. The rest of a late result may be what was refused.
        notes = [
            pb.Message(role=pb.ROLE_NOTE, label=note.label, content=note.content[:1])
            for note in _unread_notes(self._history)
            if note.sequence not in kept
        ]
        context = self._requests.note_after_compaction()
        return history, [*notes, context] if compactions and context.content else notes

    async def _try(self, request: ModelRequest, remedies: list[reductions.Remedy], what: str = "") -> Answered | None:
        """Send the request with these reductions, and keep them if that works."""
        reduction = reductions.combined(self._kept, remedies)
        answered = await self._send(self._requests.models, request, reduction)
        tried = " and ".join(filter(None, [*(remedy.description for remedy in remedies), what]))
        if answered is not None and tried and self._healed(answered):
            message = f"the provider refused the request, and took it once {tried}: {self._refusal}"
            self._attempt.stage(partial(Transaction.warn, message=message, envelope=Record(reduction=reduction)))
        return answered

    async def _send(self, models: ModelCalls, request: ModelRequest, reduction: Reduction) -> Answered | None:
        """None if it is refused. Any other failure is the attempt's, as ever."""
        await self._check_budget()
        try:
            answered = await models.complete(request, override=reduction)
        except ModelError as error:
            if error.cause not in REFUSALS:
                raise
            self._refused_again = True
            return None
        if answered is None:
            raise _Stopping
        return answered

    async def _check_budget(self) -> None:
        def is_spent(tx: Transaction) -> bool:
            ending = stop_rules.must_stop(tx.run, tx.now)
            return ending is not None and ending.reason == pb.STOP_REASON_BUDGET_EXCEEDED

        if await self._attempt.write(is_spent):
            raise _Stopping

    def _healed(self, answered: Answered) -> bool:
        """A reply that was cut off, or that came from a fallback, shows nothing about this model."""
        return answered.route.model is self._model and answered.reply.stop != pb.MODEL_STOP_INTERRUPTED


def _unread_notes(history: Sequence[pb.Message]) -> Iterator[pb.Message]:
    """The notes since the model last spoke, apart from those that are written afresh after a compaction."""
    spoke = max((index for index, message in enumerate(history) if message.role == pb.ROLE_ASSISTANT), default=-1)
    for message in history[spoke + 1 :]:
        if message.role == pb.ROLE_NOTE and message.label not in (compacted.CONTEXT_LABEL, compacted.SUMMARY_LABEL):
            yield message
