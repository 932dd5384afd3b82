"""Runs a recorded session again. `turnwire sessions export` writes the tests that use this."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

from turnwire import v1 as pb
from turnwire._toolset import Tools
from turnwire.content import Input, ToolOutput, input_blocks
from turnwire.enums import enum_name
from turnwire.options import RunOptions
from turnwire.result import Result
from turnwire.sync import SyncClient
from turnwire.tools import Deny, NeedsApproval, OutcomeUnknown, Tool, ToolContext, ToolError, as_tool

_REPEAT_CAUSES = (pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME, pb.APPROVAL_CAUSE_REPEAT)


@dataclass(frozen=True)
class RecordedCall:
    """A call of a tool, and how it ended. `status` is a word such as "ok", "error", "blocked" or "unknown"."""

    tool: str
    arguments: dict[str, Any]
    status: str
    text: str = ""
    approved_arguments: dict[str, Any] | None = None
    """What ran, if an approver changed the arguments."""
    in_doubt: bool = False
    """It was an error, and may have taken effect first."""
    approved_repeat: bool = False
    """A person allowed it, though it might repeat an earlier call."""


class Replay:
    """One session, in which `tools` run for real and every other recorded tool gives what it gave before.

    Of those others, the ones named in `writes` have effects, so the server skips their repeats as it did then.
    """

    def __init__(
        self, client: SyncClient, calls: Iterable[RecordedCall], tools: Tools = (), writes: Iterable[str] = ()
    ) -> None:
        self._client = client
        self._unmatched = list(calls)
        self._by_call_id: dict[str, RecordedCall] = {}
        self._session_id: str | None = None
        real = [as_tool(each) for each in ([tools] if callable(tools) else tools)]
        self._stand_ins = {call.tool for call in self._unmatched} - {each.definition.name for each in real}
        anything = {"type": "object"}
        # An unknown call that was settled as failed is no effect now, but it held its tool then.
        writing = {*writes, *(call.tool for call in self._unmatched if call.status == "unknown")}
        self._tools: Tools = [
            *real,
            *(
                Tool.from_schema(name, "", anything, self._answer, repeatable=name not in writing)
                for name in sorted(self._stand_ins)
            ),
        ]

    def ask(self, input: Input | None = None, **options: Unpack[RunOptions]) -> Result:
        """Runs the next turn to its end. A recorded call runs only if it ran then, and with the same arguments."""
        own = RunOptions(session_id=self._session_id, tools=self._tools, before_tool=self._before_call)
        result: Result = self._client.ask(input, **own | options)
        self._session_id = result.session_id
        while result.pending_approvals or result.pending_calls:
            for call in result.pending_calls:
                self._client.resolve_call(call.session_id, call.call_id, self._output(call.call_id))
            if result.pending_approvals:
                # One at a time, with the skipped last, since settling an unknown outcome withdraws the others.
                self._decide(min(result.pending_approvals, key=self._was_skipped))
            result = self._client.wait(result)
        return result

    def _was_skipped(self, approval: pb.Approval) -> bool:
        recorded = self._by_call_id.get(approval.call_id)
        return recorded is not None and recorded.status == "skipped"

    def _decide(self, approval: pb.Approval) -> None:
        recorded = self._by_call_id.get(approval.call_id)
        if recorded and recorded.status not in ("blocked", "skipped") and self._may_run(approval, recorded):
            self._client.approve(approval.approval_id, arguments=recorded.approved_arguments)
        elif not self._was_skipped(approval):
            self._client.deny(approval.approval_id)
        elif unknown := self._unknown_call(approval.tool_name):
            self._client.resolve_call(unknown.session_id, unknown.call_id, "It was settled in the recorded session.")
        else:
            steer = pb.Input(content=input_blocks("The recorded session was steered here."))
            self._client.send(pb.Command(run_id=approval.run_id, steer=steer))

    def _may_run(self, approval: pb.Approval, recorded: RecordedCall) -> bool:
        """A real tool repeats an effect only where a person allowed that."""
        return approval.cause not in _REPEAT_CAUSES or recorded.approved_repeat or recorded.tool in self._stand_ins

    def _unknown_call(self, tool_name: str) -> pb.PendingCall | None:
        calls = self._client.list_calls(self._session_id or "", state="unknown")
        return next((call for call in calls if call.tool_name == tool_name), None)

    async def _before_call(self, call: ToolContext) -> Deny | NeedsApproval | None:
        """Holds a call that was stopped or changed then, since the test's server may lack the rule that did it."""
        if (recorded := self._match(call)) is None:
            return None
        if recorded.status == "blocked" and call.tool_name in self._stand_ins:
            return Deny(recorded.text)
        if recorded.status in ("blocked", "skipped") or recorded.approved_arguments not in (None, call.arguments):
            return NeedsApproval("it did not run as asked in the recorded session")
        return None

    def _match(self, call: ToolContext) -> RecordedCall | None:
        """Pairs a call with the first recorded one that is like it. Calls of one reply come in any order."""
        alike = (each for each in self._unmatched if (each.tool, each.arguments) == (call.tool_name, call.arguments))
        if call.call_id not in self._by_call_id and (recorded := next(alike, None)):
            self._unmatched.remove(recorded)
            self._by_call_id[call.call_id] = recorded
        return self._by_call_id.get(call.call_id)

    async def _answer(self, arguments: dict[str, Any], call: ToolContext) -> ToolOutput:
        if (recorded := self._by_call_id.get(call.call_id)) is None:
            raise ToolError(f"the recording has no more calls of {call.tool_name} with {json.dumps(arguments)}")
        if recorded.status == "unknown":
            raise OutcomeUnknown(recorded.text)
        if recorded.in_doubt:
            raise RuntimeError(recorded.text)
        return self._output(call.call_id)

    def _output(self, call_id: str) -> ToolOutput:
        if (recorded := self._by_call_id.get(call_id)) is None:
            return ToolOutput("The recording has no such call.", is_error=True)
        return ToolOutput(recorded.text, is_error=recorded.status != "ok")


def call_statuses(messages: Iterable[pb.Message]) -> list[tuple[str, str]]:
    """Each call's tool and status, such as `("refund", "blocked")`, in the order in which the model made them."""
    blocks = [block for message in messages for block in message.content]
    results = {block.tool_result.call_id: block.tool_result for block in blocks if block.HasField("tool_result")}
    ended = (results[block.tool_call.call_id] for block in blocks if block.tool_call.call_id in results)
    return [(each.tool_name, enum_name(pb.ToolStatus, each.status)) for each in ended]
