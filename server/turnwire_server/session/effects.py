"""Effects: the dispatched calls that changed something, or may have. The store keeps a ledger of them.

A transaction carries its entries for the ledger in order: what its records do to effects, and what its gates assumed.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Final, NamedTuple, TypeAlias

from turnwire import v1 as pb
from turnwire_server.session.bound_tools import own_name, tool_id
from turnwire_server.session.call_messages import settled_by
from turnwire_server.session.calls import Call
from turnwire_server.session.content import seconds_of
from turnwire_server.session.record_pb2 import BoundTool, OnceKey, Record
from turnwire_server.session.state import SessionState

State: TypeAlias = pb.EffectState.ValueType
FAILED: Final = pb.EFFECT_STATE_UNSPECIFIED
"""The call is certain to have changed nothing."""
IN_FLIGHT: Final = pb.EFFECT_STATE_IN_FLIGHT
DONE: Final = pb.EFFECT_STATE_DONE
IN_DOUBT: Final = pb.EFFECT_STATE_IN_DOUBT
UNKNOWN: Final = pb.EFFECT_STATE_UNKNOWN

_BY_STATUS = {pb.TOOL_STATUS_OK: DONE, pb.TOOL_STATUS_UNKNOWN: UNKNOWN, pb.TOOL_STATUS_TIMEOUT: IN_DOUBT}

MAX_SHOWN = 10
"""How many earlier effects an approval lists."""
_SENDING_EVENTS = {"tool_dispatched", "tool_rerouted", "tool_handed_back"}
_CALL_EVENTS = {*_SENDING_EVENTS, "tool_ended"}
EVENT_KINDS = {*_CALL_EVENTS, "tool_returned", "call_unknown", "message_added"}
"""The events that can bear on an effect."""


class Claim(NamedTuple):
    """A new effect."""

    call_id: str
    tool_id: str
    """Empty if only the tool's name is known."""
    tool_name: str
    time: float
    run_id: str = ""
    """Empty if no run here made the call, as in supplied history."""
    digests: Sequence[bytes] = ()
    """Of its arguments as run, and then as asked."""
    keys: Sequence[OnceKey] = ()
    is_repeat: bool = False
    arguments_at: int = 0
    """The sequence of the event that has its arguments."""
    state: State = IN_FLIGHT
    holds_tool: bool = False


class Update(NamedTuple):
    """News of an effect."""

    call_id: str
    state: State
    result_at: int = 0
    """The sequence of the event that has its result."""
    holds_tool: bool = False
    """It is in doubt or unknown, in a way that bears on its tool's other calls."""
    settled_by: str = ""
    """If this is set, it counts only for an effect that is or was unknown."""
    is_resend: bool = False
    """It comes from a later delivery under the same id, which cannot undo what is done."""


class ResultShown(NamedTuple):
    """A late result has passed its hooks, and is in the note at this sequence."""

    call_id: str
    result_at: int


class Relation(Enum):
    """How an earlier effect bears on a call."""

    IDENTICAL = auto()
    """It is of the same conversation, tool and arguments."""
    SAME_USER = auto()
    """It is identical, and the same user made it lately in another conversation."""
    SAME_KEY = auto()
    UNSETTLED = auto()
    """It is of the same conversation and tool, and is unknown or in doubt."""
    UNSEEN = auto()
    """It is of the same conversation and tool, and this session has not been told how it ended."""


class Match(NamedTuple):
    """An earlier effect that bears on a call."""

    relation: Relation
    call_id: str
    state: State
    ran_alike: bool = False
    """Its tool got the very arguments that this call's would, whatever was first asked for."""


class Findings(NamedTuple):
    """The ledger's answer to a lookup."""

    matches: tuple[Match, ...] = ()
    """The identical ones come first, and within each relation the newest."""
    has_written_since: bool = False
    """Since the newest identical effect, another tool has made one for this session that was no repeat."""
    effects: Mapping[str, pb.Effect] = {}
    """The newest of the matches, by call id, as this session may be shown them."""


class Key(NamedTuple):
    """A call's `once_per` key, and the effects that it is compared with."""

    once: OnceKey
    pattern: str
    """The rule's, whose tools share the key. Empty for a tool's own key."""
    within_seconds: float


class Lookup(NamedTuple):
    """What a gate needs to know of a write, and the answer that it went by. The store refuses a wrong one."""

    call_id: str
    tool: BoundTool
    digests: Sequence[bytes]
    keys: Sequence[Key]
    is_risky: bool
    unseen_call_ids: Collection[str]
    reviewed_ids: Collection[str]
    assumed: Findings


Entry = Claim | Update | ResultShown | Lookup


def state_after(output: pb.ToolOutput) -> State:
    """What a tool's own answer says of its effect."""
    if not output.is_error:
        return DONE
    return IN_DOUBT if output.in_doubt else FAILED


def entries_of(state: SessionState, record: Record, kind: str) -> Iterator[Entry]:
    """What a record that has just been folded does to the ledger."""
    event = record.event
    if kind == "message_added":
        if record.call_id:
            yield ResultShown(record.effect_id or record.call_id, event.sequence)
        return
    if kind in _CALL_EVENTS:
        assert state.run is not None
        call = state.run.calls[event.tool_ended.result.call_id or getattr(event, kind).call_id]
        if call.is_write and (entry := _entry_for(call, state.run.tools[call.tool_name], record, kind)):
            yield entry
    for late in state.late_results.values() if kind not in _SENDING_EVENTS else ():
        outcome = state_after(late.answer.returned.output)
        # A person has said that it happened, so the tool's word against that is not enough.
        outcome = IN_DOUBT if late.contradicts and outcome == FAILED else outcome
        yield Update(
            late.call.call.call_id, outcome, 0, outcome == IN_DOUBT, settled_by(late.answer.event.tool_returned)
        )


def _entry_for(call: Call, tool: BoundTool, record: Record, kind: str) -> Entry | None:
    event = record.event
    if kind == "tool_ended":
        result = event.tool_ended.result
        outcome = record.effect_state if record.HasField("effect_state") else _BY_STATUS.get(result.status, FAILED)
        if not call.token or (call.sent_as and outcome == FAILED):
            return None
        if outcome == FAILED and call.deliveries > 1:
            outcome = IN_DOUBT  # That is the word of its last delivery, and an earlier one was never answered.
        holds_tool = outcome == UNKNOWN or result.in_doubt
        return Update(call.effect_id, outcome, event.sequence, holds_tool, is_resend=bool(call.sent_as))
    if call.sent_as:
        return None
    if kind == "tool_handed_back":
        return None if call.token else Update(call.id, FAILED)
    if call.deliveries > 1:
        return None
    names = (call.id, tool_id(tool), own_name(tool))
    keys = list(record.keys)
    return Claim(*names, seconds_of(event), event.run_id, call.digests, keys, record.is_repeat, call.arguments_at)
