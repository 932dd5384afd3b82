"""An index of a chat's log: its user messages, runs, calls and approvals, and where a stream of each would begin."""

from collections import Counter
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
    other_session_id: str = ""
    """The session that has its events, if that is an aside's, or one that the chat was forked from."""


@dataclass
class RunOutline:
    """Where one run begins in the log, and how it ended."""

    start: Position
    stop_reason: pb.StopReason.ValueType | None = None
    """None while it is live."""


class Fork(NamedTuple):
    """How a session began as a copy of another."""

    original_id: str
    sequence: int
    """Its own events come after this."""
    kept_messages: int
    """How many of the user's messages it copied, not counting asides."""
    kept_steps: Counter[str]
    """How many of the model's messages it copied, by run."""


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


@dataclass
class Aside:
    """A question that was answered while a run waited. `Chat.asides` fills in what only its own session has."""

    run_id: str
    question: UserMessage
    answer_digest: bytes | None = None
    message_id: str | None = None
    start: Position | None = None

    def is_answered_by(self, text: str) -> bool:
        return self.answer_digest == sha256(text.encode()).digest()


class Outline:
    """The index, which is built by adding a session's events in order.

    It is kept between requests, and may outlast its session's erasure, so it holds nothing that anyone said.
    """

    def __init__(self, session_id: str = "") -> None:
        self.session_id = session_id
        self.fork: Fork | None = None
        self.sequence = 0
        """Of the last event added."""
        self.user_messages: list[UserMessage] = []
        self.message_indexes: dict[str, int] = {}
        """By the client's id, a message's place among `user_messages`."""
        self.runs: dict[str, RunOutline] = {}
        """The agents' runs, oldest first."""
        self.first_run_id = ""
        """The first of them to have a reply."""
        self.reply_ids: Counter[str] = Counter()
        """The runs that have replied, oldest first, with how many messages. Copies count too."""
        self.asides: dict[str, Aside] = {}
        self.newest_aside: Aside | None = None
        """If the user has said nothing since."""
        self.has_copied_asides = False
        self.live_run: Position | None = None
        self.calls: dict[str, Position] = {}
        """By the id that a chat shows, the position just after the reply that made the call."""
        self.waits: dict[str, Position] = {}
        """The same, by the id of each wait that there has been."""
        self._after_reply = Position(0, "")

    def entries(self) -> int:
        """A message's digests count as one more."""
        others = len(self.reply_ids) + len(self.runs) + len(self.calls) + len(self.waits)
        return 2 * len(self.user_messages) + 3 * len(self.asides) + others

    def add(self, event: pb.Event) -> None:
        if event.sequence <= self.sequence:
            return  # Another request has added it.
        self.sequence = event.sequence
        kind = event.WhichOneof("kind")
        if kind == "run_started":
            self.live_run = Position(event.sequence, event.run_id)
        elif kind == "run_ended" and self.live_run and self.live_run.run_id == event.run_id:
            self.live_run = None
        message = event.message_added
        if message.role == pb.ROLE_ASSISTANT and (run_id := event.run_id or message.run_id):
            self.reply_ids[run_id] += 1
        if not self.first_run_id and event.run_id in self.runs and begins_reply(event):
            self.first_run_id = event.run_id
        match kind:
            case "forked" if event.forked.to_session_id == self.session_id:
                self.fork = Fork(
                    event.forked.from_session_id, event.sequence, len(self.user_messages), self.reply_ids.copy()
                )
            case "run_queued" | "run_started" if getattr(event, kind).kind == pb.RUN_KIND_AGENT:
                self.runs.setdefault(event.run_id, RunOutline(Position(event.sequence - 1, event.run_id)))
            case "run_ended" if event.run_id in self.runs:
                self.runs[event.run_id].stop_reason = event.run_ended.receipt.stop_reason
            case "message_added" if asides.is_aside(message):
                self._add_aside(event)  # It lies inside a step, where no chat can be cut.
            case "message_added" if message.role == pb.ROLE_USER:
                message_id = shown_message_id(message, len(self.user_messages))
                self.message_indexes.setdefault(message_id, len(self.user_messages))
                self.user_messages.append(_user_message(event, message_id))
                self.newest_aside = None
            case "message_added" if event.run_id and (calls := calls_of(message.content)):
                self._after_reply = Position(event.sequence, event.run_id)
                self.calls.update((call.call_id, self._after_reply) for call in calls)
            case _ if wait := opened_by(event):
                self.calls[shown_id(wait)] = self.waits[wait.id] = self._after_reply

    def _add_aside(self, event: pb.Event) -> None:
        if not event.run_id:
            self.has_copied_asides = True
        elif event.message_added.role == pb.ROLE_USER:
            self.newest_aside = self.asides[event.run_id] = Aside(event.run_id, _user_message(event, ""))
        elif aside := self.asides.get(event.run_id):
            aside.answer_digest = _size_and_digest(event.message_added.content[0])[1]

    def ends_with(self, message_id: str) -> bool:
        """Whether this is the user's newest message."""
        return self.message_indexes.get(message_id) == len(self.user_messages) - 1


def begins_reply(event: pb.Event) -> bool:
    """A reply follows its run's message, if there is one. A run whose message was blocked has none."""
    return event.HasField("attempt_started") or event.message_added.role == pb.ROLE_USER


def shown_message_id(message: pb.Message, index: int) -> str:
    """A message that came by another way than a chat has no id of its own. Its place is the same in every fork."""
    return message.message_id or f"message_{index}"


def _user_message(event: pb.Event, message_id: str) -> UserMessage:
    content = tuple(map(_size_and_digest, event.message_added.content))
    return UserMessage(event.sequence, message_id, event.run_id, content)


def _size_and_digest(block: pb.Block) -> tuple[int, bytes | None]:
    """A large block is read back as a blob, so only its size can be compared."""
    if block.HasField("blob"):
        return block.blob.size_bytes, None
    data = data_of(block)
    return len(data), sha256(data).digest()
