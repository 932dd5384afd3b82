"""Numbers a session's results from 1, in the order in which they join its history, and knows where the log has each.

A fork copies that order. Compaction removes only the oldest, so those in a history are always the latest.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session import result_reader
from turnwire_server.session.state import Run, SessionState

READING_TOOLS = (*result_reader.NAMES, "run_code")
_PACKED = struct.Struct("<IIH??")
"""A long session has many thousands, and its state must stay small."""


class Place(NamedTuple):
    """Where a result is."""

    sequence: int = 0
    """Of its record. 0 if this log has none, as for one that an aside copied."""
    reply_sequence: int = 0
    """Of the reply that made its call. 0 for a late result."""
    block: int = 0
    """Which of its message's results it is."""
    is_reading: bool = False
    """It came of reading other results."""
    is_withheld: bool = False
    """Tells it from an empty place, which an aside would look up in the session that it copied."""


def count(state: SessionState) -> int:
    return len(state.result_places) // _PACKED.size


def number_of_call(state: SessionState, run: Run, call_id: str) -> int:
    """The number that a call of the open step will have."""
    return count(state) + list(run.calls).index(call_id) + 1


def place_of(state: SessionState, number: int) -> Place:
    return Place(*_PACKED.unpack_from(state.result_places, (number - 1) * _PACKED.size))


def packed(places: Iterable[Place]) -> bytes:
    return b"".join(_PACKED.pack(*place) for place in places)


def places_of_step(state: SessionState, run: Run) -> list[Place]:
    """One for each call of the open step."""
    reply_sequence = state.history[-1].sequence if state.history else 0
    return [Place(call.result_at, reply_sequence, 0, _is_reading(call.result)) for call in run.calls.values()]


def _is_reading(result: pb.ToolResult | None) -> bool:
    return result is not None and result.internal and result.tool_name in READING_TOOLS


def add_message(state: SessionState, message: pb.Message) -> None:
    """Numbers the results of a message that is about to join the history: late, supplied or copied ones."""
    replies = (each.sequence for each in reversed(state.history) if each.role == pb.ROLE_ASSISTANT)
    reply_sequence = next(replies, 0) if message.role == pb.ROLE_TOOL else 0
    state.result_places += packed(
        Place(message.sequence, reply_sequence, block, _is_reading(result))
        for block, (_, result) in enumerate(results_in([message]))
    )


def withhold(state: SessionState, numbers: Iterable[int]) -> None:
    places = bytearray(state.result_places)
    for number in numbers:
        _PACKED.pack_into(places, (number - 1) * _PACKED.size, *Place(is_withheld=True))
    state.result_places = bytes(places)


def results_in(history: Sequence[pb.Message]) -> Iterator[tuple[pb.Message, pb.ToolResult]]:
    """Each result with its message. A late result's content is in its note."""
    for message in history:
        if message.role == pb.ROLE_TOOL:
            yield from ((message, block.tool_result) for block in message.content)
        elif message.HasField("late_result"):
            yield message, message.late_result


def numbered(state: SessionState) -> list[tuple[int, pb.Message, pb.ToolResult]]:
    """The results in the history."""
    results = list(results_in(state.history))
    return [(number, *each) for number, each in enumerate(results, count(state) - len(results) + 1)]


def by_call_id(state: SessionState) -> dict[str, int]:
    return {result.call_id: number for number, message, result in numbered(state) if message.role == pb.ROLE_TOOL}
