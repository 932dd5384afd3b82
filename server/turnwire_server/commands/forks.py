"""A fork: a session's conversation up to some point, written into a new session as plain history."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import partial

from turnwire import v1 as pb
from turnwire_server.commands import live_runs
from turnwire_server.commands.cut_off_calls import CutOffCalls, Effects
from turnwire_server.live.journal import Journals
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller
from turnwire_server.session.asides import is_aside
from turnwire_server.session.bound_tools import DELEGATE, is_idempotent
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import ContextNote, Record
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import sessions
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.util.errors import conflict, invalid, over_limit
from turnwire_server.util.ids import new_id

TAKEOVER_TRIES = 50
MAX_EVENTS = 30_000
MAX_BYTES = 64 << 20
"""A fork is one write, which other writers may have to wait for."""


@dataclass
class _Copy:
    """The session that a fork makes, and what it copies."""

    session: pb.Session
    events: list[pb.Event]
    context_notes: dict[int, ContextNote]
    """By the sequence of their messages in the original."""
    guarded_tools: set[str]
    cut: int
    """The last sequence of the original that the events cover."""

    def write(self, effects: Effects | None, tx: Transaction) -> None:
        """The new session's first change. `effects` is None for a fork that ignores what it cuts off."""
        tx.store_new_session(self.session)
        tx.session_key = self.session.session_key
        for event in self.events:
            guarded = sorted(self.guarded_tools - tx.state.guarded_tools)
            note = self.context_notes.get(event.message_added.sequence)
            tx.add(event, Record(guarded_tools=guarded, context_note=note), run_id="")
        if effects is not None:
            # Last, so that a later fork of this one finds the guards in the part that it cuts off.
            for message in effects.notes:
                tx.add(pb.Event(message_added=message), run_id="")
            tx.add(self.forked(), Record(guarded_tools=sorted(self.guarded_tools | effects.guarded_tools)), run_id="")

    def forked(self) -> pb.Event:
        session = self.session
        forked = pb.Forked(from_session_id=session.forked_from_session_id, to_session_id=session.session_id)
        forked.session_key = session.session_key
        return pb.Event(forked=forked)


async def fork(journals: Journals, caller: Caller, request: pb.ForkSessionRequest) -> pb.Session:
    """Copies a session as the request says, and returns the copy."""
    key = SessionRef(caller.tenant, request.session_id)
    original = await sessions.get(journals.database, key)
    _check(request, original)
    session = pb.Session(session_id=new_id("ses"), title=validation.title(request.title) or original.title)
    session.user_key = original.user_key
    session.forked_from_session_id = original.session_id
    session.session_key = original.session_key if request.take_session_key else ""
    session.metadata.update(original.metadata)
    copy = await _read_copy(journals.log, key, request, session)
    new_key = SessionRef(caller.tenant, session.session_id)
    if request.take_session_key:
        await _take_over(journals, key, copy, caller.principal)
    else:
        effects = await CutOffCalls(journals.log, key, copy.cut).effects() if request.before_sequence else None
        await journals.update(journals.create(new_key), partial(copy.write, effects), on_thread=True)
    return await sessions.get(journals.database, new_key)


def _check(request: pb.ForkSessionRequest, original: pb.Session) -> None:
    for field in ("through_sequence", "before_sequence"):
        if not 0 <= getattr(request, field) <= original.last_sequence:
            raise invalid(field, f"the session's events go up to {original.last_sequence}")
    if request.through_sequence and request.before_sequence:
        raise invalid("before_sequence", "give it or through_sequence, not both")
    if request.take_session_key and not original.session_key:
        raise conflict("NO_SESSION_KEY", f"session {original.session_id} has no key, or a fork has already taken it")


async def _take_over(journals: Journals, key: SessionRef, copy: _Copy, principal: str) -> None:
    """In one commit: abort the original's runs, store the copy, and move the key."""
    journal = await journals.open(key)
    calls = CutOffCalls(journals.log, key, copy.cut)
    stop = pb.StopRequested(principal=principal, reason="a fork took over the session's key")

    def take_over(effects: Effects, tx: Transaction) -> bool:
        if tx.state.sequence != calls.sequence:
            return False  # The live run may have dispatched a call that `effects` lacks.
        tx.add(copy.forked(), run_id="")
        # Queued runs go first, or the end of the live one would begin them.
        for run in (*tx.state.queue, tx.state.run):
            if run is not None and run.abort is None:
                live_runs.abort(tx, run, stop)
        copy.write(effects, tx.create_session(copy.session))
        return True

    for _ in range(TAKEOVER_TRIES):
        if await journals.update(journal, partial(take_over, await calls.effects()), on_thread=True):
            return
        await journal.catch_up()
    raise conflict("SESSION_BUSY", "the session changes too fast to be taken over; abort its run first")


async def _read_copy(log: Log, key: SessionRef, request: pb.ForkSessionRequest, session: pb.Session) -> _Copy:
    """The events to copy, and the tools to guard: a fork from before an unknown call must not repeat it either."""
    state = SessionState()
    guarded = set[str]()
    events: list[pb.Event] = []
    old_sequences: list[int] = []
    spoken_aside: dict[int, pb.Message] = {}  # The history has these as notes.
    context_notes: dict[int, ContextNote] = {}
    finished = 0
    cut = 0
    size = 0
    last = request.through_sequence or request.before_sequence
    async for record in log.records(key):
        event = record.event
        known = len(state.history)
        fold(state, record)
        if last and event.sequence > last:
            continue
        guarded = set(state.guarded_tools)
        if event.sequence == request.before_sequence:
            _check_rewind(event, state)
            finished = len(events)
            cut = event.sequence
            continue
        copied = len(events)
        if record.HasField("context_note"):
            context_notes[event.sequence] = record.context_note
        if is_aside(event.message_added):
            spoken_aside[event.sequence] = event.message_added
        if event.WhichOneof("kind") in ("compacted", "todos_changed", "skills_changed"):
            events.append(_renumbered(event, old_sequences))
            old_sequences.append(event.sequence)
        else:
            for message in validation.one_result_each(state.history[known:]):
                events.append(pb.Event(message_added=spoken_aside.get(message.sequence, message)))
                old_sequences.append(max(message.sequence, *old_sequences[-1:], 0))
        size += sum(each.ByteSize() for each in events[copied:])
        if len(events) > MAX_EVENTS or size > MAX_BYTES:
            raise over_limit(
                f"a fork copies up to {MAX_EVENTS} messages and {MAX_BYTES >> 20} MiB; fork at an earlier point"
            )
        if state.run is None or state.run.open_step is None:
            finished = len(events)
            cut = event.sequence
        elif event.sequence == request.through_sequence:
            raise conflict("INSIDE_A_STEP", f"event {last} is inside a step; fork at its step_ended")
    del events[finished:]
    if not request.before_sequence and not any(event.HasField("message_added") for event in events):
        raise conflict("NOTHING_TO_FORK", "the session has no message up to that point")
    guarded |= state.guarded_tools | (_taking_effect(state.run) if state.run else set())
    return _Copy(session, events, context_notes, guarded, cut)


def _check_rewind(event: pb.Event, state: SessionState) -> None:
    if event.message_added.role != pb.ROLE_USER:
        raise invalid("before_sequence", f"event {event.sequence} is not a message of the user's")
    if state.run is not None and state.run.calls:
        raise conflict("INSIDE_A_STEP", f"message {event.sequence} came inside a step; fork before an earlier one")


def _taking_effect(run: Run) -> set[str]:
    """A call of the open step has taken effect, or may yet, without the fork ever hearing of it."""
    sent = (run.tools[call.tool_name] for call in run.calls.values() if call.token)
    return {tool.definition.name for tool in sent if tool.source == DELEGATE or not is_idempotent(tool.definition)}


def _renumbered(event: pb.Event, old_sequences: list[int]) -> pb.Event:
    copy = pb.Event()
    copy.CopyFrom(event)
    for name in ("first_kept_sequence", "pinned_sequence"):
        if old := getattr(copy.compacted, name):
            setattr(copy.compacted, name, bisect_left(old_sequences, old) + 1)
    return copy
