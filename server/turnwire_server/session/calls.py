"""A tool call's life: its phases, and the events that move it from one to another."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Final

from turnwire import v1 as pb
from turnwire_server.session import arguments

ASKED: Final = "asked"
"""A model or a program has made the call, and nothing has looked at it."""
CHECKED: Final = "checked"
"""Its arguments are final, and no tool has it. The gates decide whether it is sent."""
WAITING: Final = "waiting"
"""It may not be sent until someone outside has answered, as for an approval."""
SENT: Final = "sent"
"""A tool has it, so it may have taken effect."""
DEFERRED: Final = "deferred"
"""Its tool has taken it, and someone outside will supply the result."""
DONE: Final = "done"
"""It has its one result. If that says `unknown`, the session keeps the call until the truth comes."""

CALL_MOVES: dict[str, dict[str, str]] = {
    ASKED: {"tool_started": CHECKED},
    CHECKED: {"approval_requested": WAITING, "tool_dispatched": SENT, "tool_rerouted": SENT, "tool_ended": DONE},
    WAITING: {"approval_decided": CHECKED},
    # Before format 3, a lost call was dispatched again without being handed back.
    SENT: {"tool_handed_back": CHECKED, "call_waiting": DEFERRED, "tool_ended": DONE, "tool_dispatched": SENT},
    DEFERRED: {"tool_ended": DONE},
    DONE: {},
}
"""For each phase: the events that are legal in it, and the phase that each leads to.

A call that ends while it is `ASKED` or `WAITING` is first moved to `CHECKED`, by `close_call`.
"""

INTENT = "_i"
"""The argument in which a model says why it makes a call."""
AGAIN = "_again"
"""The argument in which a model insists on repeating a call."""
_SORTED_JSON = json.JSONEncoder(sort_keys=True)


@dataclass
class Call:
    """One use of a tool, from the model's request to its result. Each move replaces it with a changed copy."""

    request: pb.ToolCall
    phase: str = ASKED
    started: pb.ToolStarted = field(default_factory=pb.ToolStarted)
    """The call as its tool will receive it, once it is checked."""
    arguments_at: int = 0
    """The sequence of the event that has those arguments."""
    earlier_arguments: tuple[str, ...] = ()
    """What they were before a hook or an approver changed them."""
    approval_reason: str | None = None
    """Why a before-hook wants it approved."""
    approval: pb.ApprovalDecided | None = None
    wait_id: str = ""
    """Its latest wait."""

    token: str = ""
    """Names its latest delivery, if any may have run."""
    is_write: bool = False
    """Known once it is dispatched."""
    sent_as: str = ""
    """The id of the earlier call that it repeats, if its tool gets it under that."""
    executor: str = ""
    """The host instance or other source that the latest delivery went to."""
    dispatched_at: float = 0
    dispatches: int = 0
    """How often it was sent with these arguments."""
    deliveries: int = 0
    """Of those, how many may have run."""
    losses: int = 0
    """Of those, how many were lost with their host or server."""
    is_unstarted: bool = False
    """Its latest dispatch came back before the tool began, so the next is the same delivery."""
    returned: pb.CallResult | None = None
    """An answer from its host that was stored while no worker was there to take it."""

    result: pb.ToolResult | None = None
    """With an excerpt in place of a long text."""
    result_at: int = 0
    """The sequence of the event that has all of it."""
    invalid: bool = False

    @cached_property
    def id(self) -> str:
        return self.request.call_id

    @property
    def tool_name(self) -> str:
        return self.started.tool_name or self.request.tool_name

    @property
    def effect_id(self) -> str:
        """The id that its tool knows it by."""
        return self.sent_as or self.id

    @cached_property
    def digests(self) -> tuple[bytes, ...]:
        """Of its arguments as they run, and then as they were asked for. Two calls that share one are identical."""
        return tuple(dict.fromkeys(map(arguments.digest, (self.started.arguments_json, *self.earlier_arguments))))

    @cached_property
    def identity(self) -> bytes:
        """What a loop is known by: equal for requests that differ only in key order, spacing or stated intent."""
        try:
            written = json.loads(self.request.arguments_json)
            written.pop(INTENT, None)
            canonical = _SORTED_JSON.encode(written)
        except (ValueError, TypeError, AttributeError, RecursionError):
            canonical = self.request.arguments_json
        return sha256(f"{self.request.tool_name}\0{canonical}".encode()).digest()


def has_output(result: pb.CallResult) -> bool:
    """Whether a host gave the tool's own result, and not a reason for having none."""
    has_reason = result.HasField("deferred") or result.HasField("outcome_unknown")
    return not (has_reason or result.cancelled or result.not_started or result.abandoned)
