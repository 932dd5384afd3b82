"""A fork: a session's conversation up to some point, written into a new session as plain history."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.commands import live_runs
from turnwire_server.commands.fork_passages import CarriedPassages
from turnwire_server.commands.fork_results import CarriedResults
from turnwire_server.context.recap import recap
from turnwire_server.live.journal import Journals
from turnwire_server.policy import validation
from turnwire_server.policy.allowances import Allowances
from turnwire_server.policy.caller import Caller
from turnwire_server.session.asides import is_aside
from turnwire_server.session.bound_tools import DELEGATE, is_write
from turnwire_server.session.changes.runs import move_scheduled
from turnwire_server.session.content import calls_of
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import ContextNote, Passage, Record
from turnwire_server.session.state import SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import sessions, shared_content
from turnwire_server.store.ledger import reading
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.store.passages import Conversations
from turnwire_server.util.errors import conflict, invalid, over_limit
from turnwire_server.util.ids import new_id

MAX_EVENTS = 30_000
MAX_BYTES = 64 << 20
"""A fork is one write, which other writers may have to wait for."""


@dataclass
class _Copy:
    """The session that a fork makes, and what it copies."""

    session: pb.Session
    events: list[pb.Event]
    envelopes: list[Record]
    """One for each event."""
    in_view: list[pb.Message]
    """The history as it stood at the cut."""
    cut_off: set[str]
    """The ids of the original's later calls that may write, those that have yet to be sent included."""
    inheritance: Record
    copied_call_ids: set[str]
    read_through: int
    is_rewind: bool
    size: int

    def write(self, tx: Transaction, also_cut_off: Iterable[str] = ()) -> None:
        """The new session's first change."""
        tx.store_new_session(self.session)
        tx.session_key = self.session.session_key
        for event, envelope in zip(self.events, self.envelopes, strict=True):
            tx.add(event, envelope, run_id="")
        envelope = Record(unseen_call_ids=sorted({*self.cut_off, *also_cut_off}))
        envelope.MergeFrom(self.inheritance)
        if self.is_rewind or self.session.session_key or envelope.ByteSize():
            tx.add(self.forked(), envelope, run_id="")

    def forked(self) -> pb.Event:
        session = self.session
        forked = pb.Forked(from_session_id=session.forked_from_session_id, to_session_id=session.session_id)
        forked.session_key = session.session_key
        return pb.Event(forked=forked)


async def fork(
    journals: Journals, allowances: Allowances, caller: Caller, request: pb.ForkSessionRequest
) -> pb.Session:
    """Copies a session as the request says, and returns the copy."""
    key = SessionRef(caller.tenant, request.session_id)
    original = await sessions.get(journals.database, key)
    _check(request, original)
    session = pb.Session(session_id=new_id("ses"), title=validation.title(request.title) or original.title)
    session.user_key = original.user_key
    session.forked_from_session_id = original.session_id
    session.session_key = original.session_key if request.take_session_key else ""
    session.metadata.update(original.metadata)
    allowances.count_start(caller)
    copy = await _read_copy(journals.log, key, request, original, session)
    allowances.count_bytes(caller, copy.size - sum(map(shared_content.size_of_files, copy.events)))
    new_key = SessionRef(caller.tenant, session.session_id)
    if copy.cut_off or copy.inheritance.unseen_call_ids:
        note = await recap(journals.database, key.session_id, copy.in_view, for_fork=True)
        if note and all(message.content != note.event.message_added.content for message in copy.in_view):
            copy.events.append(note.event)
            copy.envelopes.append(note)
    if request.take_session_key:
        await journals.update(await journals.open(key), partial(_take_over, copy, caller.principal), on_thread=True)
    else:
        await journals.update(journals.create(new_key), copy.write, on_thread=True)
    return await sessions.get(journals.database, new_key)


def _check(request: pb.ForkSessionRequest, original: pb.Session) -> None:
    for field in ("through_sequence", "before_sequence"):
        if not 0 <= getattr(request, field) <= original.last_sequence:
            raise invalid(field, f"the session's events go up to {original.last_sequence}")
    if request.through_sequence and request.before_sequence:
        raise invalid("before_sequence", "give it or through_sequence, not both")
    if request.take_session_key and not original.session_key:
        raise conflict("NO_SESSION_KEY", f"session {original.session_id} has no key, or a fork has already taken it")


def _take_over(copy: _Copy, principal: str, tx: Transaction) -> None:
    """In one commit: abort the original's runs, store the copy, and move the key and the later starts."""
    since_read = (message for message in tx.state.history if message.sequence > copy.read_through)
    later_calls = [call.call_id for message in since_read for call in calls_of(message.content)]
    stop = pb.StopRequested(principal=principal, reason="a fork took over the session's key")
    tx.add(copy.forked(), run_id="")
    first = tx.create_session(copy.session)
    copy.write(first, later_calls)
    # The live run goes last, or its end would begin a queued one.
    for run in (*tx.state.scheduled.values(), *tx.state.queue):
        call_id = run.plan.scheduling_call_id
        # A turn whose call is cut off goes, since the copy's model may schedule it again.
        if run.is_later_start and (not call_id or call_id in copy.copied_call_ids):
            move_scheduled(tx, run, first, copy.session.session_id)
        else:
            live_runs.abort(tx, run, stop)
    if (live := tx.state.run) is not None and live.abort is None:
        live_runs.abort(tx, live, stop)


class _Cut(NamedTuple):
    """A place where the copy can end, and how the original stood there."""

    sequence: int = 0
    events: int = 0
    history: Sequence[pb.Message] = ()
    """The original's own list, which grows on past `messages`."""
    messages: int = 0
    unsettled_call_ids: Collection[str] = ()
    reviewed_ids: Collection[str] = ()
    handed_to: Mapping[str, str] = {}
    passages: Sequence[Passage] = ()
    """Those that came after its last message, as an invocation's do. This list too grows on, past `passage_count`."""
    passage_count: int = 0


def _cut_at(state: SessionState, events: int, messages: int, passages: Sequence[Passage]) -> _Cut:
    ids = (state.unsettled_call_ids(), tuple(state.reviewed_ids), dict(state.handed_to))
    return _Cut(state.sequence, events, state.history, messages, *ids, passages, len(passages))


async def _read_copy(
    log: Log, key: SessionRef, request: pb.ForkSessionRequest, original: pb.Session, session: pb.Session
) -> _Copy:
    """The events to copy, and the calls that they leave out."""
    state = SessionState()
    events: list[pb.Event] = []
    envelopes: list[Record] = []
    carried = CarriedPassages(Conversations(log, key.tenant), original)
    old_sequences: list[int] = []
    new_sequences: dict[int, int] = {}
    spoken_aside: dict[int, pb.Message] = {}  # The history has these as notes.
    context_notes: dict[int, ContextNote] = {}
    sequences_of_calls: dict[str, int] = {}
    long_results = CarriedResults()
    cut = _Cut()
    size = 0
    last = request.through_sequence or request.before_sequence
    async for record in log.records(key):
        event = record.event
        known = len(state.history)
        fold(state, record)
        sequences_of_calls.update(dict.fromkeys(_calls_that_may_write(state, record), event.sequence))
        if last and event.sequence > last:
            continue
        if event.sequence == request.before_sequence:
            _check_rewind(event, state)
            cut = _cut_at(state, len(events), known, carried.waiting)
            continue
        copied = len(events)
        await carried.read(record)
        long_results.read(record)
        if record.HasField("context_note"):
            context_notes[event.sequence] = record.context_note
        if is_aside(event.message_added):
            spoken_aside[event.sequence] = event.message_added
        if event.WhichOneof("kind") in ("compacted", "todos_changed", "skills_changed"):
            events.append(_renumbered(event, old_sequences, new_sequences))
            envelopes.append(Record())
            old_sequences.append(event.sequence)
        else:
            messages = [
                spoken_aside.get(each.sequence, each) for each in validation.one_result_each(state.history[known:])
            ]
            wholes = long_results.whole(messages)
            for message, whole, passages in zip(messages, wholes, carried.share_out(wholes), strict=True):
                envelope = Record(context_note=context_notes.get(message.sequence), passages=passages)
                if message.role != pb.ROLE_ASSISTANT:
                    envelope.user_spoke_at = state.user_spoke_at
                if record.HasField("copied_results"):
                    envelope.copied_results.CopyFrom(record.copied_results)
                copied_event, envelope = await long_results.copy(whole, envelope)
                events.append(copied_event)
                envelopes.append(envelope)
                old_sequences.append(max(message.sequence, *old_sequences[-1:], 0))
                new_sequences.setdefault(message.sequence, len(events))  # Results share their reply's.
        size += sum(each.ByteSize() for each in (*events[copied:], *envelopes[copied:]))
        if len(events) > MAX_EVENTS or size > MAX_BYTES:
            raise over_limit(
                f"a fork copies up to {MAX_EVENTS} messages and {MAX_BYTES >> 20} MiB; fork at an earlier point"
            )
        if state.run is None or state.run.open_step is None:
            cut = _cut_at(state, len(events), len(state.history), carried.waiting)
        elif event.sequence == request.through_sequence:
            raise conflict("INSIDE_A_STEP", f"event {last} is inside a step; fork at its step_ended")
    size -= sum(each.ByteSize() for each in (*events[cut.events :], *envelopes[cut.events :]))
    del events[cut.events :], envelopes[cut.events :]
    if not request.before_sequence and not any(event.HasField("message_added") for event in events):
        raise conflict("NOTHING_TO_FORK", "the session has no message up to that point")
    cut_off = {call_id for call_id, sequence in sequences_of_calls.items() if sequence > cut.sequence}
    if request.before_sequence:
        # An earlier regeneration of the same message may have paid.
        cut_off |= await reading.of_other_branches(log.database, key.session_id, sequences_of_calls)
    unseen = sorted(state.unseen_call_ids.union(cut.unsettled_call_ids))
    inheritance = Record(unseen_call_ids=unseen, reviewed_ids=sorted(cut.reviewed_ids), handed_to=cut.handed_to)
    if cut.passage_count:
        inheritance.passages.passages.extend(cut.passages[: cut.passage_count])
    in_view = list(cut.history[: cut.messages])
    is_rewind = bool(request.before_sequence)
    call_ids = {call.call_id for event in events for call in calls_of(event.message_added.content)}
    return _Copy(session, events, envelopes, in_view, cut_off, inheritance, call_ids, state.sequence, is_rewind, size)


def _check_rewind(event: pb.Event, state: SessionState) -> None:
    if event.message_added.role != pb.ROLE_USER:
        raise invalid("before_sequence", f"event {event.sequence} is not a message of the user's")
    if state.run is not None and state.run.calls:
        raise conflict("INSIDE_A_STEP", f"message {event.sequence} came inside a step; fork before an earlier one")


def _calls_that_may_write(state: SessionState, record: Record) -> Iterator[str]:
    """Of those that a record makes. Copied history does not say what its tools were, so all of its calls count."""
    tools = state.run.tools if state.run else {}
    for call in [record.call] if record.HasField("call") else calls_of(record.event.message_added.content):
        if (tool := tools.get(call.tool_name)) is None or tool.source == DELEGATE or is_write(tool):
            yield call.call_id


def _renumbered(event: pb.Event, old_sequences: list[int], new_sequences: dict[int, int]) -> pb.Event:
    copy = pb.Event()
    copy.CopyFrom(event)
    for name in ("first_kept_sequence", "pinned_sequence"):
        if old := getattr(copy.compacted, name):
            setattr(copy.compacted, name, bisect_left(old_sequences, old) + 1)
    if withheld := copy.compacted.withheld_sequences:
        withheld[:] = [old and new_sequences[old] for old in withheld]
    return copy
