"""Follows the step whose waits were answered in the same request as a new message."""

from turnwire import v1 as pb
from turnwire_server.api.http.chat.outline import Position
from turnwire_server.session.pending import Pending


class AnsweredStep:
    """Is given the session's events from just after the reply that made the step's calls."""

    def __init__(self, start: Position) -> None:
        self.start = start
        self.events: list[pb.Event] = []
        self.ended = False
        self._pending = Pending()
        self._sequence = 0

    def add(self, event: pb.Event) -> None:
        self._sequence = event.sequence or self._sequence
        if event.sequence and event.run_id == self.start.run_id and not self.ended:
            self.ended = event.WhichOneof("kind") in ("step_ended", "run_ended")
            if not self.ended:
                self.events.append(event)
                self._pending.add(event)

    def waits_again(self, answered_by_sequence: int) -> bool:
        return self._pending.suspended and self._sequence >= answered_by_sequence
