"""The one interface behind which remote hosts, MCP servers, built-ins and sub-agents execute calls."""

import asyncio
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.live.attempt import Attempt
from turnwire_server.session.calls import Call
from turnwire_server.session.questions import Answer, Answers
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.session.transaction import Change
from turnwire_server.util.fairness import Customer


def new_token(session_id: str) -> str:
    """A token names its session, so that any server can store the result that comes back under it."""
    return f"{session_id}.{secrets.token_hex(12)}"


def session_of_token(token: str) -> str:
    return token.partition(".")[0]


@dataclass(slots=True)
class Delivery:
    """A call that is logged as dispatched."""

    attempt: Attempt
    tool: BoundTool
    call: pb.Call
    executor: str
    resumed: bool
    """An earlier attempt dispatched it, so it may have run already."""
    interrupted: asyncio.Future[None]
    """Done when the call should stop. The source has a short grace to answer before its task is cancelled."""
    progress: Callable[[str], None]
    on_stored: Callable[[bool], None] | None = None
    """A source sets this to be told whether the outcome reached the log."""
    logged_id: str = ""
    """The call's id in the log. `call` has an earlier one's if it is an idempotent tool's repeat."""
    dispatches: int = 1
    """How often the call has been dispatched, this time included."""
    answers: Answers = field(default_factory=Answers)
    """To the questions that its last dispatch came back with."""
    ask: Callable[[pb.Question], Awaitable[Answer]] | None = None
    """Puts a question to the user while the call is at its tool."""

    @property
    def host_tenant(self) -> str:
        """The tenant that `executor` is in."""
        return self.tool.host_tenant or self.attempt.tenant

    @property
    def logged(self) -> Call:
        """The call as its session's state has it."""
        return self.attempt.run.calls[self.logged_id]


class Answered(NamedTuple):
    """The tool gave its result."""

    output: pb.ToolOutput
    events: Sequence[pb.Event] = ()
    """Changes to the session, logged with the result."""
    child_run: pb.RunInfo | None = None
    effect_state: pb.EffectState.ValueType | None = None
    """What the tool itself said of its effect, once a hook may have changed `output`."""
    then: Change[None] | None = None
    """What the call does to its session. It is made in the result's commit, unless a hook has made that an error."""


class Unsure(NamedTuple):
    """The tool cannot tell whether it took effect, and `output` says why."""

    output: pb.ToolOutput


class Later(NamedTuple):
    """The result will be supplied later, within `seconds`, or else within the time of an approval."""

    seconds: float = 0


class Asks(NamedTuple):
    """The call cannot go on, and is sent again once the user has answered these within `seconds`."""

    questions: Mapping[str, pb.Question]
    state: str | None = None
    """What its server wants back with the answers."""
    seconds: float = 0


class ChildWaits(NamedTuple):
    """The call's sub-agent can do nothing until one of these waits ends. The call is resumed then."""

    wait_ids: Sequence[str]


class HandedBack(NamedTuple):
    """The call should be dispatched anew: it provably did not start, or it is idempotent and its host is leaving."""

    started: bool = False


class Unreachable(NamedTuple):
    """Nothing was there to take the call, so it did not run."""

    why: str


class Lost(NamedTuple):
    """The call may have run, and no answer will come."""

    why: str


class Stopped(NamedTuple):
    """The call was interrupted part way."""

    why: str = "it was cancelled after it had started"
    status: pb.ToolStatus.ValueType = pb.TOOL_STATUS_ABORTED


Outcome = Answered | Unsure | Later | Asks | ChildWaits | HandedBack | Unreachable | Lost | Stopped
"""All that can come of a delivery."""


def text_answer(text: str, *, is_error: bool = False, events: Sequence[pb.Event] = ()) -> Answered:
    return Answered(pb.ToolOutput(content=[pb.Block(text=text)], is_error=is_error), events)


class Source(ABC):
    """A place where tools run. Unless it says otherwise, it is in this server and can always take a call."""

    has_own_deadlines = False
    """Its calls are waited for however long they take, even once they are told to stop."""
    can_resume = True
    """A later attempt can carry on with a call that an earlier one sent."""
    shows_context = False
    """Its tools are told the tenant, the allowed tools and the active skills. Others are spared the cost."""
    asks_questions = False
    """Its deliveries have `answers` and `ask`. Others are spared the cost."""
    max_open_calls: float = math.inf
    """How many of one step's calls it may have at once, those that wait included."""

    def executor(self, customer: Customer, tool: BoundTool, pinned: bool) -> str | None:
        """Name something that can take a call right now. If `pinned`, it must have the tool's exact schema."""
        return tool.source

    async def find_executor(
        self, customer: Customer, tool: BoundTool, pinned: bool, progress: Callable[[str], None]
    ) -> str | Asks | Unreachable:
        """Wait for one, when there is none right now. The caller sets the deadline."""
        return tool.source

    @abstractmethod
    async def execute(self, delivery: Delivery) -> Outcome:
        """Run the call, or carry on with a resumed one."""
