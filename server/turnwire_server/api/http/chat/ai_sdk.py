"""The AI SDK's requests, and its UI message stream (ai-sdk.dev/docs/ai-sdk-ui/stream-protocol)."""

from collections.abc import Sequence, Set
from typing import Any, ClassVar, Literal

from pydantic import Field

from turnwire import v1 as pb
from turnwire_server.api.http.chat.event_writer import EventWriter, TextKind, compact_json, describe, for_javascript
from turnwire_server.api.http.chat.requests import BrowserTool, ChatRequest, ClientJson, as_text, file_at, parse
from turnwire_server.api.http.chat.sources import CitedPage
from turnwire_server.util.errors import conflict


class _Approval(ClientJson):
    """The approval of a tool's part, with the decision if there is one."""

    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(ClientJson):
    """One part of a `UIMessage`, such as text, a file or a tool call."""

    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str = ""
    output: Any = None
    error_text: str | None = None
    approval: _Approval | None = None


class _Message(ClientJson):
    """A `UIMessage`."""

    id: str = ""
    role: Literal["user", "assistant"]
    parts: list[_Part]


class _Body(ClientJson):
    """The body that the AI SDK's chat transport posts."""

    id: str
    messages: list[dict[str, Any]] = Field(min_length=1)
    trigger: str = "submit-message"
    message_id: str | None = None
    """The message that is edited or regenerated."""
    tools: list[BrowserTool] | dict[str, BrowserTool] = Field(default_factory=list)


def read_request(data: bytes, *, may_decide: bool) -> ChatRequest:
    """Of all but the last message, only the ids are read, and the answers in the newest reply."""
    body = parse(_Body, data)
    path = f"messages.{len(body.messages) - 1}"
    last = parse(_Message, body.messages[-1], path)
    if last.role == "assistant" and body.trigger == "regenerate-message":
        return ChatRequest(body.id, after_reply_id=last.id)
    if last.role == "assistant":
        return _answers(body.id, last.parts)
    request = ChatRequest(body.id, last.id, again="always" if body.trigger == "regenerate-message" else "if_failed")
    request.is_edit = body.message_id == last.id
    if len(body.messages) > 1:
        request.shown_message_ids = {as_text(message.get("id")) for message in body.messages}
    request.input = [
        file_at(part.url, part.media_type, part.filename or "", f"{path}.parts.{index}.url")
        if part.type == "file"
        else pb.Block(text=part.text)
        for index, part in enumerate(last.parts)
        if part.type == "file" or (part.type == "text" and part.text.strip())
    ]
    if isinstance(body.tools, dict):
        request.tools = [tool.model_copy(update={"name": name}).definition() for name, tool in body.tools.items()]
    else:
        request.tools = [tool.definition() for tool in body.tools]
    _add_answers(request, _calls_in_newest_reply(body.messages))
    if not may_decide:
        request.decisions = []  # A page keeps a decision that was refused, and would be refused every message for it.
    return request


def _calls_in_newest_reply(messages: list[dict[str, Any]]) -> list[_Part]:
    index = max((index for index, each in enumerate(messages) if each.get("role") == "assistant"), default=None)
    if index is None or not isinstance(parts := messages[index].get("parts"), list):
        return []
    calls = ((at, part) for at, part in enumerate(parts) if isinstance(part, dict) and "toolCallId" in part)
    return [parse(_Part, part, f"messages.{index}.parts.{at}") for at, part in calls]


def _answers(chat_id: str, parts: list[_Part]) -> ChatRequest:
    """The stream will add to this message, so its last step must be one that waited."""
    step_starts = [index for index, part in enumerate(parts) if part.type == "step-start"]
    last_step = parts[max(step_starts, default=0) :]
    calls = [part for part in last_step if part.tool_call_id and part.state != "input-streaming"]
    if not calls:
        problem = "the last message is not the user's, and waits for nothing; to resume it, GET the chat's stream"
        raise conflict("NOTHING_TO_CONTINUE", problem)
    request = ChatRequest(chat_id, shown_call_ids={part.tool_call_id for part in calls})
    _add_answers(request, calls)
    return request


def _add_answers(request: ChatRequest, calls: list[_Part]) -> None:
    for part in calls:
        if part.state == "approval-responded" and (given := part.approval) and given.approved is not None:
            request.decisions.append(pb.Decide(approval_id=given.id, approve=given.approved, reason=given.reason or ""))
        elif part.state in ("output-available", "output-error"):
            failed = part.state == "output-error"
            content = [pb.Block(text=as_text(part.error_text if failed else part.output))]
            request.results.append(pb.ResolveCall(call_id=part.tool_call_id, content=content, is_error=failed))


class AiSdkEventWriter(EventWriter):
    """Writes a reply as a UI message stream.

    `providerExecuted` tells the page that a call is not its to run, nor its result a reason to send again.
    """

    headers: ClassVar[dict[str, str]] = {**EventWriter.headers, "x-vercel-ai-ui-message-stream": "v1"}

    def __init__(self, shown_call_ids: Set[str], *, can_reset: bool) -> None:
        """Only version 7 and later know `reset-step`. Version 6 fails on it."""
        super().__init__()
        self._shown_before = shown_call_ids
        self._can_reset = can_reset
        self._in_step = False
        self._open_text: tuple[TextKind, str] | None = None
        self._texts = 0
        self._streaming_calls: dict[str, str] = {}
        """By id, the tool's name."""

    def add(self, kind: str, **fields: Any) -> None:
        self.add_line(compact_json({"type": kind, **fields}))

    def begin(self, run_id: str) -> None:
        # With the same id each time, a replay replaces the message that was cut short.
        self.add("start", messageId=run_id)

    def describe_reply(self, **facts: Any) -> None:
        self.add("message-metadata", messageMetadata=facts)

    def describe_call(self, call_id: str, **facts: Any) -> None:
        self.describe_reply(calls={call_id: facts})  # The page merges them.

    def begin_step(self) -> None:
        self._end_step()
        self._in_step = True
        self.add("start-step")

    def text(self, kind: TextKind, more: str) -> None:
        if self._open_text is None or self._open_text[0] != kind:
            self.end_text()
            self._texts += 1
            self._open_text = kind, str(self._texts)
            self.add(f"{kind}-start", id=self._open_text[1])
        self.add(f"{kind}-delta", id=self._open_text[1], delta=more)

    def end_text(self) -> None:
        if self._open_text is not None:
            kind, text_id = self._open_text
            self.add(f"{kind}-end", id=text_id)
            self._open_text = None

    def source(self, source: CitedPage) -> None:
        self.add("source-url", sourceId=source.id, url=source.url, **({"title": source.title} if source.title else {}))

    def arguments(self, call_id: str, tool_name: str, more: str) -> None:
        if call_id not in self._streaming_calls:
            self._streaming_calls[call_id] = tool_name
            self.add("tool-input-start", toolCallId=call_id, toolName=tool_name, providerExecuted=True)
        self.add("tool-input-delta", toolCallId=call_id, inputTextDelta=more)

    def withdraw_step(self) -> None:
        self.end_text()
        if self._can_reset:
            self.add("reset-step")
        else:
            for call_id, name in self._streaming_calls.items():
                why = "Not run: the model's reply was cut off."
                self.add("tool-input-error", toolCallId=call_id, toolName=name, input={}, errorText=why)
            self.begin_step()
        self._streaming_calls.clear()

    def call(self, call: pb.ToolStarted, *, for_the_page: bool = False) -> None:
        self._streaming_calls.pop(call.call_id, None)
        self.add(
            "tool-input-available",
            toolCallId=call.call_id,
            toolName=call.tool_name,
            input=for_javascript(call.arguments_json),
            providerExecuted=not for_the_page,
            **({"title": call.label} if call.label else {}),
        )

    def result(self, call_id: str, text: str, *, failed: bool) -> None:
        if failed:
            self.add("tool-output-error", toolCallId=call_id, errorText=text, providerExecuted=True)
        else:
            self.add("tool-output-available", toolCallId=call_id, output=for_javascript(text), providerExecuted=True)

    def denied(self, call_id: str, approval_id: str, text: str) -> None:
        if call_id not in self._shown_before:
            self.add("tool-approval-request", toolCallId=call_id, approvalId=approval_id)
        self.add("tool-output-denied", toolCallId=call_id)

    def waits_for_others(self, call: pb.ToolStarted) -> None:
        if call.call_id in self._shown_before:
            self.call(call)  # While the part holds a decision, the page sends that again after every stream.

    def pause(self, approvals: Sequence[tuple[pb.ToolStarted, pb.Approval]], calls: Sequence[pb.ToolStarted]) -> None:
        for call, approval in approvals:
            self.call(call)  # Whatever the page shows by now, it is asked about these arguments.
            self.add(
                "tool-approval-request",
                toolCallId=call.call_id,
                approvalId=approval.approval_id,
                reason=approval.reason,
                approvalDescriptor=describe(approval),
            )
        for call in calls:
            self.call(call, for_the_page=True)
        self._end("finish", finishReason="tool-calls")

    def finish(self, ended: pb.RunEnded) -> None:
        reason = ended.receipt.stop_reason
        if reason == pb.STOP_REASON_ABORTED:
            self._end("abort")
        else:
            self._end("finish", finishReason="length" if reason == pb.STOP_REASON_OUTPUT_LIMIT else "stop")

    def fail(self, code: str, message: str) -> None:
        self._end("error", errorText=message)

    def _end_step(self) -> None:
        self.end_text()
        if self._in_step:
            self.add("finish-step")

    def _end(self, kind: str, **fields: Any) -> None:
        self._end_step()
        self.add(kind, **fields)
        self.add_line("[DONE]")
