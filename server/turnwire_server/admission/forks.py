"""A fork: a session's conversation up to a finished step, written into a new session as plain history."""

from bisect import bisect_left

from turnwire import v1 as pb
from turnwire_server.admission import validation
from turnwire_server.errors import conflict, invalid
from turnwire_server.ids import new_id
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import sessions
from turnwire_server.store.journal import Journals
from turnwire_server.store.log import SessionKey
from turnwire_server.tools.definitions import is_idempotent
from turnwire_server.tools.source import DELEGATE


async def fork(journals: Journals, tenant: str, request: pb.ForkSessionRequest) -> pb.Session:
    key = SessionKey(tenant, request.session_id)
    original = await sessions.get(journals.database, key)
    if not 0 <= request.through_sequence <= original.last_sequence:
        raise invalid("through_sequence", f"the session's events go up to {original.last_sequence}")
    events, guarded = await _conversation(journals, key, request.through_sequence)
    if not any(event.HasField("message_added") for event in events):
        raise conflict("NOTHING_TO_FORK", "the session has no message up to that point")
    copy = pb.Session(session_id=new_id("ses"), title=validation.title(request.title) or original.title)
    copy.user_key = original.user_key
    copy.forked_from_session_id = original.session_id
    copy.metadata.update(original.metadata)

    def write(tx: Transaction) -> None:
        copy.create_time.FromMicroseconds(int(tx.now * 1e6))
        tx.new_session = copy
        for event in events:
            tx.add(event, Record(guarded_tools=sorted(guarded - tx.state.guarded_tools)), run_id="")

    await journals.update(journals.create(SessionKey(tenant, copy.session_id)), write)
    copy.last_sequence = len(events)
    return copy


async def _conversation(journals: Journals, key: SessionKey, through: int) -> tuple[list[pb.Event], set[str]]:
    """The events to copy, and the tools to guard: a fork from before an unknown call must not repeat it either."""
    state = SessionState()
    guarded = set[str]()
    events: list[pb.Event] = []
    old_sequences: list[int] = []
    finished = 0
    async for record in journals.log.records(key):
        event = record.event
        known = len(state.history)
        fold(state, record)
        if through and event.sequence > through:
            continue
        guarded = set(state.guarded_tools)
        if event.WhichOneof("kind") in ("compacted", "todos_changed", "skills_changed"):
            events.append(_renumbered(event, old_sequences))
            old_sequences.append(event.sequence)
        else:
            for message in validation.one_result_each(state.history[known:]):
                events.append(pb.Event(message_added=message))
                old_sequences.append(max(message.sequence, *old_sequences[-1:], 0))
        if state.run is None or state.run.open_step is None:
            finished = len(events)
        elif event.sequence == through:
            raise conflict("INSIDE_A_STEP", f"event {through} is inside a step; fork at its step_ended")
    return events[:finished], guarded | state.guarded_tools | (_taking_effect(state.run) if state.run else set())


def _taking_effect(run: Run) -> set[str]:
    """A call of the open step has taken effect, or may yet, without the fork ever hearing of it."""
    sent = {call.tool_name for call in run.calls.values() if call.token}
    risky = (tool for tool in run.plan.tools if tool.source == DELEGATE or not is_idempotent(tool.definition))
    return sent.intersection(tool.definition.name for tool in risky)


def _renumbered(event: pb.Event, old_sequences: list[int]) -> pb.Event:
    copy = pb.Event()
    copy.CopyFrom(event)
    for name in ("first_kept_sequence", "pinned_sequence"):
        if old := getattr(copy.compacted, name):
            setattr(copy.compacted, name, bisect_left(old_sequences, old) + 1)
    return copy
