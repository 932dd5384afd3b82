"""How a run ended, or what it waits for."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, cast

import grpc
from typing_extensions import TypeVar

from turnwire import v1 as pb
from turnwire._numbers import validate
from turnwire.approvals import Approver
from turnwire.enums import enum_name
from turnwire.errors import TurnwireError
from turnwire.hosting import PrivateToolset

Output = TypeVar("Output", default=Any)
StopReason = Literal[
    "completed",
    "paused",
    "aborted",
    "step_limit",
    "loop_detected",
    "budget_exceeded",
    "model_error",
    "refused",
    "output_limit",
    "blocked",
    "failed",
    "dead_letter",
    "unspecified",
]


@dataclass
class Unfinished:
    """What any client needs to go on waiting for a run."""

    request: pb.AskRequest | pb.InvokeRequest
    tools: PrivateToolset | None = None
    approver: Approver | None = None


@dataclass(kw_only=True)
class Result(Generic[Output]):
    """How a run ended or, if there are `pending_approvals` or `pending_calls`, what it waits for."""

    session_id: str
    run_id: str
    text: str
    receipt: pb.Receipt = field(repr=False)
    """Empty while the run waits."""
    messages: list[pb.Message] = field(default_factory=list, repr=False)
    output_json: str = ""
    pending_approvals: list[pb.Approval] = field(default_factory=list)
    pending_calls: list[pb.PendingCall] = field(default_factory=list)
    tool_result: pb.ToolResult | None = None
    """What `invoke` got."""
    _output_type: Any = field(default=None, repr=False, compare=False)
    _unfinished: Unfinished | None = field(default=None, repr=False, compare=False)

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the run ended. None while it waits."""
        number = self.receipt.stop_reason
        return cast(StopReason, enum_name(pb.StopReason, number)) if number else None

    @property
    def citations(self) -> list[pb.Citation]:
        """The sources that the run's replies cite, in order and each once."""
        cited = (each for message in self.messages for block in message.content for each in block.citations)
        return list({(each.url, each.cited_text): each for each in cited}.values())

    @cached_property
    def output(self) -> Output | None:
        """The structured answer, as the run's `output` model or else as plain data. None if there is none."""
        if not self.output_json:
            return None
        if self._output_type:
            return cast(Output, validate(self._output_type, self.output_json))
        return cast(Output, json.loads(self.output_json))

    def raise_for_failure(self) -> None:
        """Raises unless the run completed. The error's `reason` is the stop reason in capitals, or "WAITING"."""
        if self.stop_reason == "completed":
            return
        if self.stop_reason is None:
            waits = [f"approval of {each.tool_name} ({each.reason})" for each in self.pending_approvals]
            waits += [f"the result of {each.tool_name}" for each in self.pending_calls]
            state = f"waits for {' and '.join(waits)}"
        else:
            failure = self.receipt.error
            state = f"ended as {self.stop_reason}"
            state += f" ({enum_name(pb.FailureCause, failure.cause)})" if failure.cause else ""
            state += f": {failure.message}" if failure.message else ""
        reason = (self.stop_reason or "waiting").upper()
        raise TurnwireError(f"run {self.run_id} {state}", grpc.StatusCode.FAILED_PRECONDITION, reason)
