"""What the two protocols share in writing a reply as server-sent events."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, ClassVar, Literal, NamedTuple

from turnwire import v1 as pb
from turnwire_server.api.http.chat.sources import CitedPage
from turnwire_server.util.errors import Refused
from turnwire_server.util.wording import short_name

TextKind = Literal["reasoning", "text"]
MAX_SAFE_INTEGER = 2**53 - 1


class ShownCall(NamedTuple):
    """A call as a page has it."""

    call: pb.ToolStarted
    text: str | None = None
    """Its result, once it has one."""
    failed: bool = False


class EventWriter(ABC):
    """Writes a reply in one chat protocol. Each method adds events, and `take` gives their bytes."""

    headers: ClassVar[dict[str, str]] = {"content-type": "text/event-stream"}
    can_change_earlier_replies: ClassVar[bool] = False

    def __init__(self) -> None:
        self._unsent: list[str] = []

    def add_line(self, data: str) -> None:
        self._unsent.append(f"data: {data}\n\n")

    def take(self) -> bytes:
        data = "".join(self._unsent).encode()
        self._unsent.clear()
        return data

    def refusal(self, error: Refused) -> bytes:
        """The end of a stream that cannot go on."""
        self.fail(error.reason, str(error))
        return self.take()

    def cut_off_calls(self, calls: Sequence[ShownCall]) -> None:
        """Show again, as a step of their own, effects whose replies an edit or a regeneration took away."""
        if calls:
            self.begin_step()
        for call, text, failed in calls:
            self.describe_call(call.call_id, isCutOff=True)
            self.call(call)
            if text is not None:
                self.result(call.call_id, text, failed=failed)

    @abstractmethod
    def begin(self, run_id: str) -> None: ...

    @abstractmethod
    def describe_reply(self, **facts: Any) -> None:
        """Add to the reply's metadata, which has what the protocol has no word for."""

    @abstractmethod
    def describe_call(self, call_id: str, **facts: Any) -> None:
        """The same for one call, before its result."""

    @abstractmethod
    def begin_step(self) -> None:
        """A new reply of the model begins."""

    @abstractmethod
    def text(self, kind: TextKind, more: str) -> None: ...

    @abstractmethod
    def end_text(self) -> None:
        """Close the text or reasoning that is open, if any."""

    @abstractmethod
    def source(self, source: CitedPage) -> None: ...

    @abstractmethod
    def arguments(self, call_id: str, tool_name: str, more: str) -> None:
        """More of the arguments of a call that the model is still writing."""

    @abstractmethod
    def withdraw_step(self) -> None:
        """Take back all that was sent since `begin_step`, as far as the protocol can, and begin the step again."""

    @abstractmethod
    def call(self, call: pb.ToolStarted) -> None:
        """Show a call, or replace the arguments of one that is shown."""

    @abstractmethod
    def result(self, call_id: str, text: str, *, failed: bool) -> None: ...

    @abstractmethod
    def denied(self, call_id: str, approval_id: str, text: str) -> None: ...

    @abstractmethod
    def waits_for_others(self, call: pb.ToolStarted) -> None:
        """The page is not asked about this call, though it may have approved it before."""

    @abstractmethod
    def pause(self, approvals: Sequence[tuple[pb.ToolStarted, pb.Approval]], calls: Sequence[pb.ToolStarted]) -> None:
        """End the stream with what the run waits for."""

    @abstractmethod
    def finish(self, ended: pb.RunEnded) -> None:
        """End the stream of a run that has not failed."""

    @abstractmethod
    def fail(self, code: str, message: str) -> None:
        """End the stream with an error."""


def compact_json(value: Any) -> str:
    """In ASCII, so that nothing in a model's text can end an event's line."""
    return json.dumps(value, separators=(",", ":"))


def describe(approval: pb.Approval) -> dict[str, Any]:
    """For the card that asks a person. `argumentsJson` is the very bytes that the tool will get."""
    return {
        "argumentsJson": approval.arguments_json,
        "cause": short_name(pb.ApprovalCause, approval.cause),
        "earlierPreview": approval.earlier_preview,
        "expiresAt": approval.expire_time.ToJsonString(),
        "intent": approval.intent,
        "origins": list(map(_describe_origin, approval.origins)),
        "preview": approval.preview,
        "reason": approval.reason,
    }


def _describe_origin(origin: pb.ValueOrigin) -> dict[str, Any]:
    return {
        "argument": origin.argument,
        "value": origin.value,
        "source": short_name(pb.ValueSource, origin.source),
        "toolName": origin.tool_name,
        "userSaid": origin.user_said,
    }


def for_javascript(text: str) -> Any:
    """The value of JSON text, or else the text. A number that JavaScript would round becomes a string.

    Otherwise a person would approve order 9007199254740992 while order 9007199254740993 is paid.
    """
    try:
        value = json.loads(text, parse_int=_exact_integer, parse_float=_exact_float, parse_constant=str)
        encoded = json.dumps(value)
    except (ValueError, ArithmeticError, RecursionError):
        return text
    # The AI SDK's parser refuses a whole event that holds one of these keys.
    return text if '"__proto__":' in encoded or '"prototype":' in encoded else value


def _exact_integer(digits: str) -> int | str:
    return int(digits) if len(digits) < 20 and abs(int(digits)) <= MAX_SAFE_INTEGER else digits


def _exact_float(digits: str) -> float | str:
    return float(digits) if Decimal(repr(float(digits))) == Decimal(digits) else digits
