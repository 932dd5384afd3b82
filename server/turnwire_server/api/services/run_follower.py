"""Follows one run's events, for the calls that stream them and for those that wait."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.api import intake
from turnwire_server.commands.embedded import come_back_to
from turnwire_server.live.feeds import EventBatch, Feed
from turnwire_server.live.journal import Journals
from turnwire_server.policy.caller import Caller
from turnwire_server.session.content import late_result_of
from turnwire_server.session.pending import Pending
from turnwire_server.session.run_states import SUSPENDED
from turnwire_server.session.state import SessionState
from turnwire_server.session.unread import said_since, with_words
from turnwire_server.session.waits import WAIT_KINDS
from turnwire_server.store import runs, sessions
from turnwire_server.store.databases.base import Database
from turnwire_server.store.ledger import reading
from turnwire_server.store.log import SessionRef
from turnwire_server.store.sessions import MessagePage
from turnwire_server.util.errors import Refused, invalid
from turnwire_server.util.ids import new_id

MAX_PENDING_BYTES = 2 << 20
Admit = Callable[[str], Awaitable[pb.Ack]]
"""Admits a run, given the id for its session in case that is new."""


async def readable_run(database: Database, caller: Caller, run_id: str) -> pb.RunInfo:
    """Whoever started a run may come back to it without the scope `read`."""
    run = await runs.get(database, caller.tenant, run_id)
    if run.principal != caller.principal:
        caller.require("read")
    return run


async def read_from(journals: Journals, feed: Feed, cursor: int) -> int:
    """Have an open feed give all that comes after a cursor. Returns the session's newest sequence."""
    newest = (await sessions.get(journals.database, feed.key)).last_sequence
    if not 0 <= cursor <= newest:
        message = f"after_sequence is {cursor}, and the session's events go up to {newest}"
        raise Refused(StatusCode.OUT_OF_RANGE, "CURSOR_OUT_OF_RANGE", message, "after_sequence")
    feed.cursor = cursor
    feed.offer(EventBatch(newest))
    return newest


@dataclass
class RunOutcome:
    """Where a run stands, from its events so far: ended, waiting, or still at work."""

    ack: pb.Ack
    ended: pb.RunEnded | None = None
    pending: Pending = field(default_factory=Pending)
    messages: MessagePage = field(default_factory=MessagePage)
    latest: pb.Event = field(default_factory=pb.Event)
    """The last tool result, as it really was if that has come out since; or the last compaction."""
    waits_known_through: int = 0

    def take_waits(self, state: SessionState, run_id: str) -> None:
        """Learn from the state what the events up to its sequence would say of the run's waits."""
        self.waits_known_through = state.sequence
        if run := state.find_run(run_id):
            if run.info.state in SUSPENDED:
                self.pending.add(pb.Event(run_id=run_id, run_suspended=pb.RunSuspended()))
            for wait in run.pending_waits():
                self.pending.waits[wait.id] = wait

    def add(self, event: pb.Event) -> None:
        self.messages.add(event)
        if event.sequence > self.waits_known_through:
            self.pending.add(event)
        match event.WhichOneof("kind"):
            case "run_ended":
                self.ended = event.run_ended
            case "tool_ended" | "compacted":
                self.latest = event
            case "message_added" if event.message_added.HasField("late_result"):
                if event.message_added.late_result.call_id == self.latest.tool_ended.result.call_id:
                    self.latest = pb.Event(tool_ended=pb.ToolEnded(result=late_result_of(event.message_added)))

    def response_fields(self) -> dict[str, Any]:
        """What Ask and Invoke both answer with. Waits that do not fit come once these are settled."""
        fields: dict[str, Any] = {kind.returned_in: [] for kind in WAIT_KINDS.values()}
        size = 0
        for wait in sorted(self.pending, key=lambda wait: list(WAIT_KINDS).index(wait.kind.opened_by)):
            if (size := size + wait.request.ByteSize()) <= MAX_PENDING_BYTES:
                fields[wait.kind.returned_in].append(wait.request)
        receipt = self.ended.receipt if self.ended else None
        return fields | {"session_id": self.ack.session_id, "run_id": self.ack.run_id, "receipt": receipt}


class RunFollower(ExitStack):
    """Starts or attaches to a run, and reads that run's events from its session's feed, which it closes."""

    feed: Feed
    ack: pb.Ack

    def __init__(self, journals: Journals, caller: Caller) -> None:
        super().__init__()
        self._journals = journals
        self._caller = caller
        self._newest = 0
        self._ended_before = False
        self.done = False

    async def start(self, session_id: str, admit: Admit) -> None:
        """Listen first, so that not even the run's first preview is missed."""
        fresh = new_id("ses")
        self._listen(session_id or fresh)
        self.ack = await admit(fresh)
        if self.ack.aside_session_id:
            self.ack.after_sequence = 0  # The run's events have the sequences of the aside's own session.
        if self.ack.session_id != fresh:
            await self.join(self.ack)

    async def attach(self, run_id: str, after_sequence: int = 0) -> None:
        run = await readable_run(self._journals.database, self._caller, run_id)
        ack = pb.Ack(session_id=run.session_id, run_id=run.run_id, after_sequence=after_sequence or run.after_sequence)
        if run.aside_of_session_id:
            ack.session_id = run.aside_of_session_id
            ack.aside_session_id = run.session_id
        await self.join(ack, ended=run.HasField("receipt"))
        if not run.HasField("receipt"):
            await come_back_to(self._journals, runs.RunKey(self._caller.tenant, run.session_id, run.run_id))

    async def join(self, ack: pb.Ack, ended: bool = False) -> None:
        self.ack = ack
        self._ended_before = ended
        self._listen(ack.aside_session_id or ack.session_id)
        self._newest = await read_from(self._journals, self.feed, ack.after_sequence)

    async def next(self) -> list[pb.Event]:
        run_id = self.ack.run_id
        cursor = self.feed.cursor
        events = [each for each in await self.feed.next() if each.run_id == run_id and not each.HasField("run_rated")]
        if self.feed.cursor == cursor and not self._ended_before:
            return events  # Only previews, as in most frames.
        if events and (moved_to := events[-1].run_scheduled.session_id) not in ("", self.feed.key.session_id):
            message = f"run {run_id} has moved to session {moved_to}, with its session's key; attach to it again"
            raise Refused(StatusCode.ABORTED, "SESSION_KEY_MOVED", message)
        # A late result names its run, and may follow that run's end.
        while events and events[-1].HasField("tool_returned") and any(each.HasField("run_ended") for each in events):
            events.pop()
        self.done = bool(events and events[-1].HasField("run_ended"))
        self.done |= self._ended_before and self.feed.cursor >= self._newest
        return events

    async def wait(self, return_on_wait: bool = False) -> RunOutcome:
        """Until the run ends, or waits for something that its caller is to settle."""
        await intake.end()
        outcome = RunOutcome(self.ack)
        if self.ack.input_id:  # Input that joins a live run is not sent the events that came before it.
            outcome.take_waits((await self._journals.open(self.feed.key)).state, self.ack.run_id)
        while not self.done:
            for event in await self.next():
                outcome.add(event)
            returns = outcome.pending.suspended if return_on_wait else outcome.pending.needs_caller
            if returns and self.feed.cursor >= max(self._newest, outcome.waits_known_through):
                break
        return outcome

    def _listen(self, session_id: str) -> None:
        key = SessionRef(self._caller.tenant, session_id)
        if not hasattr(self, "feed") or self.feed.key != key:
            self.close()
            self.feed = self.enter_context(self._journals.feeds.open(key, user=self._caller.customer.user))


async def outcome_of(
    journals: Journals, caller: Caller, request: pb.AskRequest | pb.InvokeRequest, session_id: str, admit: Admit
) -> RunOutcome:
    """Waits for the run that the request starts, or for the earlier one that it names."""
    with RunFollower(journals, caller) as follower:
        if not request.run_id:
            await follower.start(session_id, admit)
        elif len(request.ListFields()) > 1 + request.return_on_wait:
            raise invalid("run_id", "it names an earlier run to wait for, so give nothing else")
        else:
            await follower.attach(request.run_id)
        waiting = follower.wait(request.return_on_wait)
        del request, admit
        outcome = await waiting
    if asked := [(wait, wait.request) for wait in outcome.pending if isinstance(wait.request, pb.Approval)]:
        said = said_since((await journals.open(SessionRef(caller.tenant, outcome.ack.session_id))).state)
        for wait, logged in asked:
            approval = with_words(logged, said)
            if approval.earlier_effects and {"read", "approve"} & caller.scopes:
                await reading.fill_in(journals.database, [approval])
            outcome.pending.waits[wait.id] = wait._replace(request=approval)
    return outcome
