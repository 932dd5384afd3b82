"""Heals a session whose request a provider refuses: one list of workarounds, of which each pass tries the next.

No wording is read: a workaround is right if the provider then answers. Only that one is kept, so a request that is
wrong in itself leaves the session as it was. The exception is an overflow, whose compactions are kept at once.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial, reduce

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.context import tokens
from turnwire_server.context.set_aside import before_run, excerpt, set_aside, withhold
from turnwire_server.live.attempt import Attempt
from turnwire_server.models.errors import StillRefused, is_refusal
from turnwire_server.models.fitting import reductions
from turnwire_server.models.interface import ModelError, ModelRequest
from turnwire_server.runs import stop_rules
from turnwire_server.runs.model_calls import Answered, ModelCalls
from turnwire_server.runs.request_builder import RequestBuilder
from turnwire_server.session import compacted
from turnwire_server.session.compacted import newest_request
from turnwire_server.session.record_pb2 import Record, Refusal, Workaround
from turnwire_server.session.state import Healing
from turnwire_server.session.transaction import Transaction

MAX_COMPACTIONS = 3
MAX_SEARCH_PROBES = 32
_MAX_SEARCHES = 3
"""Each attempt begins the search again, so under a tight rate limit it might never end."""
_WORTH_COMPACTING = 300
"""Tokens. A summary and its framing take about as many."""
_PROBE = "This request only checks the connection. Call no tool, and answer with the one word OK."


class Healer:
    """One pass of a worker after a refusal."""

    def __init__(self, attempt: Attempt, services: Services, requests: RequestBuilder, healing: Healing) -> None:
        self._attempt = attempt
        self._services = services
        self._requests = requests
        self._refusal, self._latest, self._is_unanswered = healing
        self._is_overflow = self._refusal.kind != Refusal.KIND_INVALID
        kind = StillRefused if self._refusal.is_empty_reply else ModelError
        self._error = kind(self._refusal.error.cause, self._refusal.error.message)
        self._model = services.models.resolve(self._refusal.model)
        self._kept = requests.models.reduction_for(self._model)
        self._history = attempt.state.history
        self._reductions: list[Workaround] = []
        """Those that would change the request, on the history that was tried last."""
        self._can_compact = True

    async def try_next(self) -> Answered | None:
        """The step's reply, or None if the worker should look again. Raises the first refusal if nothing is left."""
        workaround = self._latest if self._is_unanswered else await self._choose()
        if self._is_overflow and workaround.compactions and not self._refusal.is_over_allowance:
            self._requests.adopt(workaround.compactions.pop(), Record(workaround=workaround))
            return None
        if await self._must_stop():
            return None
        if workaround.is_probe:
            if await self._refuses_probe([], workaround):
                raise self._error
            return None
        request = await self._request_after(workaround.compactions)
        answered = await self._requests.models.complete(request, workaround=workaround)
        if answered and self._shows_that_it_works(answered):
            self._attempt.stage(partial(self._keep, workaround))
        return answered

    async def _must_stop(self) -> bool:
        """A summary or a probe takes time, and may have spent the last of the budget."""
        must_end = await self._attempt.write(lambda tx: tx.run.pausing or stop_rules.must_stop(tx.run, tx.now))
        return bool(must_end) or self._attempt.draining

    async def _choose(self) -> Workaround:
        if self._refusal.kind != Refusal.KIND_TOO_MANY_TOKENS:
            request = await self._request_after(self._latest.compactions)
            self._reductions = await reductions.available(self._model, request, self._kept)
        for index in range(self._latest.position, len(_WORKAROUNDS)):
            if (proposed := await _WORKAROUNDS[index](self)) is not None:
                return reductions.combined([Workaround(position=index + 1, reduction=self._kept), proposed])
        raise self._error

    async def unchanged_before_reducing(self) -> Workaround | None:
        """One stray refusal must not cost a session anything."""
        return Workaround() if self._reductions else None

    async def one_reduction(self, index: int) -> Workaround | None:
        """Each alone, so that no more is given up than must be."""
        return self._reductions[index] if index < len(self._reductions) else None

    async def all_reductions(self) -> Workaround | None:
        return reductions.combined(self._reductions) if len(self._reductions) > 1 else None

    async def probe(self) -> Workaround | None:
        """The user's newest words alone. If they are refused too, no summary is worth paying for."""
        if self._is_overflow:
            return None
        others = tokens.estimate(compacted.apply(self._history, pb.Compacted())) - tokens.estimate(
            newest_request(self._history)
        )
        if others < _WORTH_COMPACTING and await self.only_this_run() is None:
            raise self._error
        available = await reductions.available(self._model, await self._probe_request([]), self._kept)
        return reductions.combined([Workaround(is_probe=True), *available])

    async def unchanged_before_compacting(self) -> Workaround | None:
        return None if self._is_overflow or self._reductions else Workaround()

    async def without_refused_messages(self) -> Workaround | None:
        """Halves the earlier messages again and again, to find those that are refused even by themselves."""
        if self._is_overflow or len(self._attempt.run.failed_attempts) >= _MAX_SEARCHES:
            return None
        earlier = before_run(self._history, self._attempt.run.started_sequence)
        # With every reduction, so that no message is blamed for a file or a schema.
        probe = Workaround(position=self._latest.position, reduction=self._kept, is_probe=True)
        probe = reductions.combined([probe, *self._reductions])
        untested = _halves(range(len(earlier)))
        refused = []
        for _ in range(MAX_SEARCH_PROBES):
            if not untested:
                break
            if await self._must_stop():
                return Workaround()  # It is never sent, and keeps a summary from being paid for.
            part = untested.pop()
            if await self._refuses_probe(excerpt(earlier, part), probe):
                if len(part) > 1:
                    untested += _halves(part)
                else:
                    refused.append(earlier[part.start])
        if not refused:
            return None
        description = f"{len(refused)} earlier messages were" if len(refused) > 1 else "one earlier message was"
        return Workaround(compactions=[withhold(self._history, refused)], descriptions=[f"{description} left out"])

    async def compaction(self) -> Workaround | None:
        """One more, on top of those that were not enough."""
        earlier = self._latest.compactions
        history = reduce(compacted.apply, earlier, self._history)
        if not self._can_compact or (compaction := await self._requests.compact(force=True, history=history)) is None:
            self._can_compact = False
            return None
        description = "the history was compacted"
        if any(each.withheld_sequences or each.withheld_call_ids for each in earlier):
            description += " without its refused messages"
        if compaction.summary and (failure := self._requests.auxiliary.failure):
            description += f", with a digest in place of the summary ({failure})"
        return Workaround(compactions=[*earlier, compaction], descriptions=[description])

    async def only_this_run(self) -> Workaround | None:
        compaction = set_aside(self._history, self._attempt.run.started_sequence, self._attempt.state.todos)
        if self._is_overflow or compaction is None:
            return None
        return Workaround(compactions=[compaction], descriptions=["all before this run was left out"])

    async def same_with_reductions(self) -> Workaround | None:
        """The shorter history that was just refused, with every reduction as well."""
        latest = self._latest
        if not self._reductions or not latest.descriptions or latest.reduction != self._kept:
            return None
        shorter = Workaround(compactions=latest.compactions, descriptions=latest.descriptions)
        return reductions.combined([*self._reductions, shorter])

    async def another_model(self) -> Workaround | None:
        """What can shrink no more may fit a fallback's window, or its allowance for a minute."""
        if not self._is_overflow:
            return None
        self._requests.models.pass_over(self._model, self._error)
        # It keeps its place, since a later attempt begins with the first model again.
        return Workaround(position=len(_WORKAROUNDS) - 1)

    async def _probe_request(self, earlier: Sequence[pb.Message]) -> ModelRequest:
        note = pb.Message(role=pb.ROLE_NOTE, content=[pb.Block(text=_PROBE)])
        return await self._requests.request([*earlier, *newest_request(self._history), note])

    async def _refuses_probe(self, earlier: Sequence[pb.Message], workaround: Workaround) -> bool:
        models = ModelCalls(self._attempt, self._services, [self._model.name], auxiliary=True)
        try:
            await models.complete(await self._probe_request(earlier), workaround=workaround)
        except ModelError as error:
            if is_refusal(error):
                return True
            raise
        return False

    async def _request_after(self, compactions: Sequence[pb.Compacted]) -> ModelRequest:
        """The request as it would be if these compactions were kept."""
        if not compactions:
            return await self._requests.request()
        history = reduce(compacted.apply, compactions, self._history)
        notes = [*self._notes_missing_from(history), self._requests.note_after_compaction()]
        return await self._requests.request(history + [note for note in notes if note.content])

    def _shows_that_it_works(self, answered: Answered) -> bool:
        """A reply that was cut off, or that came from a fallback, shows nothing about this model."""
        return answered.model.name == self._model.name and answered.reply.stop != pb.MODEL_STOP_INTERRUPTED

    def _keep(self, workaround: Workaround, tx: Transaction) -> None:
        if workaround.compactions:
            for compaction in workaround.compactions:
                tx.add(pb.Event(compacted=compaction))
            for note in self._notes_missing_from(tx.state.history):
                tx.add(pb.Event(message_added=note))
            self._requests.update_note(tx)
        if workaround.compactions or workaround.reduction != self._kept:
            message = f"the provider refused the request, and took it once {' and '.join(workaround.descriptions)}"
            tx.warn(f"{message}: {self._error}", Record(reduction=workaround.reduction))

    def _notes_missing_from(self, shortened: Iterable[pb.Message]) -> list[pb.Message]:
        """The unread notes that a compaction removed, which must be given again."""
        kept = {message.sequence for message in shortened}
        # The first block of a note says what matters. The rest of a late result may be what was refused.
        return [
            pb.Message(role=pb.ROLE_NOTE, label=note.label, content=note.content[:1])
            for note in _unread_notes(self._history)
            if note.sequence not in kept
        ]


_WORKAROUNDS: Sequence[Callable[[Healer], Awaitable[Workaround | None]]] = (
    Healer.unchanged_before_reducing,
    *(partial(Healer.one_reduction, index=index) for index in range(reductions.MAX_AVAILABLE)),
    Healer.all_reductions,
    Healer.probe,
    Healer.unchanged_before_compacting,
    Healer.without_refused_messages,
    Healer.same_with_reductions,
    *(Healer.compaction, Healer.same_with_reductions) * MAX_COMPACTIONS,
    Healer.only_this_run,
    Healer.same_with_reductions,
    Healer.another_model,
)
"""What is tried, in order. One that does not apply gives None, and is skipped."""


def _halves(whole: range) -> list[range]:
    return [half for half in (whole[: len(whole) // 2], whole[len(whole) // 2 :]) if half]


def _unread_notes(history: Sequence[pb.Message]) -> Iterator[pb.Message]:
    """The notes since the model last spoke, apart from those that are written afresh after a compaction."""
    spoke = max((index for index, message in enumerate(history) if message.role == pb.ROLE_ASSISTANT), default=-1)
    for message in history[spoke + 1 :]:
        if message.role == pb.ROLE_NOTE and message.label not in (compacted.CONTEXT_LABEL, compacted.SUMMARY_LABEL):
            yield message
