"""An index of a chat's log: its user messages, runs, calls and approvals, and where a stream of each would begin."""

from dataclasses import dataclass
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session import asides
from turnwire_server.session.content import calls_of
from turnwire_server.session.pending import Pending, opened_by
from turnwire_server.web.chat.replies import shown_id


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


class Outline:
    """The index, which is built by adding a session's events in order."""

    def __init__(self, session: pb.Session) -> None:
        """The session is empty if the chat has none yet."""
        self.session = session
        self.user_messages: list[pb.Event] = []
        self.runs: dict[str, RunOutline] = {}
        """The agents' runs, oldest first."""
        self.calls: dict[str, Position] = {}
        """By the id that a chat shows, the position just after the reply that made the call."""
        self.waits: dict[str, Position] = {}
        """The same, by the id of each wait that there has been."""
        self.pending = Pending()
        self._after_reply = Position(0, "")

    def add(self, event: pb.Event) -> None:
        self.pending.add(event)
        match kind := event.WhichOneof("kind"):
            case "run_queued" | "run_started" if getattr(event, kind).kind == pb.RUN_KIND_AGENT:
                self.runs.setdefault(event.run_id, RunOutline(Position(event.sequence, event.run_id)))
            case "run_ended" if event.run_id in self.runs:
                self.runs[event.run_id].stop_reason = event.run_ended.receipt.stop_reason
            case "run_suspended" | "run_waiting" if event.run_id in self.runs:
                self.runs[event.run_id].has_waited = True
            case "message_added" if event.message_added.label == asides.LABEL:
                pass  # It lies inside a step, where no chat can be cut.
            case "message_added" if event.message_added.role == pb.ROLE_USER:
                self.user_messages.append(event)
            case "message_added" if event.run_id and (calls := calls_of(event.message_added.content)):
                self._after_reply = Position(event.sequence, event.run_id)
                self.calls.update((call.call_id, self._after_reply) for call in calls)
            case _ if wait := opened_by(event):
                self.calls[shown_id(wait)] = self.waits[wait.id] = self._after_reply

    def index_of(self, message_id: str) -> int | None:
        """The place among `user_messages` of the one that has the client's id."""
        ids = [event.message_added.message_id for event in self.user_messages]
        return ids.index(message_id) if message_id and message_id in ids else None
