"""An index of a chat's log: its user messages, runs, calls and approvals, and where a stream of each would begin."""

from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.api.http.chat.replies import shown_id
from turnwire_server.session import asides
from turnwire_server.session.content import calls_of, data_of
from turnwire_server.session.pending import opened_by


class Position(NamedTuple):
    """Where a stream begins."""

    after_sequence: int
    run_id: str
    aside_session_id: str = ""
    """For an aside, the session that has its events."""


@dataclass
class RunOutline:
    """Where one run begins in the log, and how it ended."""

    start: Position
    stop_reason: pb.StopReason.ValueType | None = None
    """None while it is live."""
    has_waited: bool = False


class UserMessage(NamedTuple):
    """Where a message of the user's is in the log."""

    sequence: int
    message_id: str
    run_id: str
    content: tuple[tuple[int, bytes | None], ...]
    """The size and digest of each block."""

    def is_same(self, content: list[pb.Block]) -> bool:
        pairs = zip(self.content, map(_size_and_digest, content), strict=False)
        same = (logged in ((size, digest), (size, None)) for logged, (size, digest) in pairs)
        return len(content) == len(self.content) and all(same)


class Outline:
    """The index, which is built by adding a session's events in order.

    It is kept between requests, and may outlast its session's erasure, so it holds nothing that anyone said.
    """

    def __init__(self) -> None:
        self.sequence = 0
        """Of the last event added."""
        self.user_messages: list[UserMessage] = []
        self.message_indexes: dict[str, int] = {}
        """By the client's id, a message's place among `user_messages`."""
        self.runs: dict[str, RunOutline] = {}
        """The agents' runs, oldest first."""
        self.live_run: Position | None = None
        self.calls: dict[str, Position] = {}
        """By the id that a chat shows, the position just after the reply that made the call."""
        self.waits: dict[str, Position] = {}
        """The same, by the id of each wait that there has been."""
        self._after_reply = Position(0, "")

    def entries(self) -> int:
        """A message's digests count as one more."""
        return 2 * len(self.user_messages) + len(self.runs) + len(self.calls) + len(self.waits)

    def add(self, event: pb.Event) -> None:
        if event.sequence <= self.sequence:
            return  # Another request has added it.
        self.sequence = event.sequence
        kind = event.WhichOneof("kind")
        if kind == "run_started":
            self.live_run = Position(event.sequence, event.run_id)
        elif kind == "run_ended" and self.live_run and self.live_run.run_id == event.run_id:
            self.live_run = None
        match kind:
            case "run_queued" | "run_started" if getattr(event, kind).kind == pb.RUN_KIND_AGENT:
                self.runs.setdefault(event.run_id, RunOutline(Position(event.sequence, event.run_id)))
            case "run_ended" if event.run_id in self.runs:
                self.runs[event.run_id].stop_reason = event.run_ended.receipt.stop_reason
            case "run_suspended" | "run_waiting" if event.run_id in self.runs:
                self.runs[event.run_id].has_waited = True
            case "message_added" if event.message_added.label == asides.LABEL:
                pass  # It lies inside a step, where no chat can be cut.
            case "message_added" if event.message_added.role == pb.ROLE_USER:
                if message_id := event.message_added.message_id:
                    self.message_indexes.setdefault(message_id, len(self.user_messages))
                content = tuple(map(_size_and_digest, event.message_added.content))
                self.user_messages.append(UserMessage(event.sequence, message_id, event.run_id, content))
            case "message_added" if event.run_id and (calls := calls_of(event.message_added.content)):
                self._after_reply = Position(event.sequence, event.run_id)
                self.calls.update((call.call_id, self._after_reply) for call in calls)
            case _ if wait := opened_by(event):
                self.calls[shown_id(wait)] = self.waits[wait.id] = self._after_reply
                if wait.is_question and event.run_id in self.runs:  # No `run_waiting` follows one in flight.
                    self.runs[event.run_id].has_waited = True

    def ends_with(self, message_id: str) -> bool:
        """Whether this is the user's newest message."""
        return self.message_indexes.get(message_id) == len(self.user_messages) - 1


def shown_message_id(message_id: str, sequence: int) -> str:
    """A message that came by another way than a chat has no id of its own."""
    return message_id or f"user_{sequence}"


def _size_and_digest(block: pb.Block) -> tuple[int, bytes | None]:
    """A large block is read back as a blob, so only its size can be compared."""
    if block.HasField("blob"):
        return block.blob.size_bytes, None
    data = data_of(block)
    return len(data), sha256(data).digest()
