"""The one interface behind which remote hosts, MCP servers, built-ins and sub-agents execute calls."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.store.attempt import Attempt

HOST = "host"
MCP = "mcp"
BUILTIN = "builtin"
DELEGATE = "delegate"
DEFERRED = "deferred"
"""A tool with no host: its calls wait until someone supplies their results."""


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


@dataclass(slots=True)
class Answer:
    """What a source got from a tool."""

    output: pb.ToolOutput
    events: Sequence[pb.Event] = ()
    """Changes to the session, logged with the result."""
    child_run: pb.RunInfo | None = None
    on_stored: Callable[[bool], None] | None = None
    """Told whether the result reached the log."""
    outcome_unknown: bool = False
    """The tool cannot tell whether it took effect, and `output` says why."""


def text_answer(text: str, *, is_error: bool = False, events: Sequence[pb.Event] = ()) -> Answer:
    return Answer(pb.ToolOutput(content=[pb.Block(text=text)], is_error=is_error), events)


class Unreachable(Exception):
    """Nothing was there to take the call, so it did not run."""


class Lost(Exception):
    """The call may have run, and no answer will come."""


class Stopped(Exception):
    """The call was interrupted part way. `on_stored` is as an answer's."""

    def __init__(self, on_stored: Callable[[bool], None] | None = None) -> None:
        super().__init__()
        self.on_stored = on_stored


class HandedBack(Exception):
    """The call should go to another host: it provably did not start, or it is idempotent and its host is leaving."""

    def __init__(self, *, started: bool = False, on_stored: Callable[[bool], None] | None = None) -> None:
        super().__init__()
        self.started = started
        self.on_stored = on_stored


class Deferred(Exception):
    """The result will be supplied later, within `seconds` if that is given. `on_stored` is as an answer's."""

    def __init__(self, seconds: float | None, on_stored: Callable[[bool], None] | None = None) -> None:
        super().__init__()
        self.seconds = seconds
        self.on_stored = on_stored


class SubAgentWaiting(Exception):
    """A sub-agent can do nothing until one of these approvals or calls is settled. Its call is resumed then."""

    def __init__(self, awaited_ids: Sequence[str]) -> None:
        self.awaited_ids = awaited_ids


class Source(Protocol):
    """A place where tools run."""

    def executor(self, tenant: str, tool: BoundTool, pinned: bool) -> str | None:
        """Name something that can take a call right now. If `pinned`, it must have the tool's exact schema."""

    async def find_executor(self, tenant: str, tool: BoundTool, pinned: bool) -> str:
        """Wait for one, or raise `Unreachable`. The caller sets the deadline."""

    async def execute(self, delivery: Delivery) -> Answer:
        """Run the call, or carry on with a resumed one. If it has no answer, raise one of the exceptions above."""
