"""What a run waits for, going by its public events. Every reader of events asks this."""

from collections.abc import Iterator
from operator import attrgetter

from turnwire import v1 as pb
from turnwire_server.session.questions import question_of
from turnwire_server.session.waits import WAIT_KINDS, Wait


def opened_by(event: pb.Event) -> Wait | None:
    """The wait that this event announces, if any."""
    name = event.WhichOneof("kind") or ""
    return Wait(getattr(event, name)) if name in WAIT_KINDS else None


class Pending:
    """The open waits, oldest first. It is given the events of one run, or of a whole session, in order."""

    def __init__(self) -> None:
        self.waits: dict[str, Wait] = {}
        self._suspended_run_id = ""

    def __iter__(self) -> Iterator[Wait]:
        return iter(self.waits.values())

    @property
    def suspended(self) -> bool:
        """Whether the run can do nothing until someone answers."""
        in_flight = (question_of(wait).in_flight for wait in self if wait.is_question)
        return bool(self._suspended_run_id) or any(in_flight)

    @property
    def needs_caller(self) -> bool:
        """Whether the run is suspended, and some of what it waits for is its caller's to see to."""
        return self.suspended and any(wait.kind.needs_caller(wait.request) for wait in self)

    def add(self, event: pb.Event) -> Wait | None:
        """Returns the wait that this event settles, if any."""
        name = event.WhichOneof("kind") or ""
        if wait := opened_by(event):
            self.waits[wait.id] = wait
        elif name in ("run_suspended", "run_waiting"):
            self._suspended_run_id = event.run_id
            # A result can be supplied before its call begins to wait, so this list has the last word.
            listed = {each for kind in WAIT_KINDS.values() for each in getattr(getattr(event, name), kind.listed_in)}
            self.waits = {wait.id: wait for wait in self if wait.id in listed}
        elif name == "run_ended":
            self.waits = {wait.id: wait for wait in self if wait.request.run_id != event.run_id}
        settled = self._settle(name, event) if self.waits else None
        wakes = settled or name in ("attempt_started", "abort_requested", "run_ended") or event.input_queued.steer
        if wakes and event.run_id == self._suspended_run_id:
            self._suspended_run_id = ""
        return settled

    def _settle(self, name: str, event: pb.Event) -> Wait | None:
        for kind in WAIT_KINDS.values():
            if (path := kind.closed_by.get(name)) and (wait_id := attrgetter(f"{name}.{path}")(event)) in self.waits:
                return self.waits.pop(wait_id)
        return None
