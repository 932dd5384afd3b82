"""AG-UI's requests and events (docs.ag-ui.com)."""

from collections.abc import Sequence
from typing import Any

from ag_ui import core as ag
from pydantic import ConfigDict

from turnwire import v1 as pb
from turnwire_server.api.http.chat.event_writer import EventWriter, TextKind, compact_json, describe, for_javascript
from turnwire_server.api.http.chat.requests import (
    BrowserTool,
    ChatRequest,
    ClientJson,
    as_text,
    file_at,
    file_block,
    parse,
)
from turnwire_server.api.http.chat.sources import CitedPage
from turnwire_server.util.errors import invalid
from turnwire_server.util.ids import new_id

_DECISION_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class _Decision(ClientJson):
    """A person's decision on an approval."""

    model_config = ConfigDict(extra="forbid")  # A misspelt edit must not approve the first amount.

    approved: bool
    reason: str | None = None
    edited_args: dict[str, Any] | None = None


class RunInput(ag.RunAgentInput):
    """The body of a request. A page describes its tools alike in both protocols."""

    tools: list[BrowserTool] | None = None  # type: ignore[assignment]

    def chat_request(self) -> ChatRequest:
        """The protocol has no word for an edit or a regeneration: only a message's id tells of one."""
        users = [message for message in self.messages if message.role == "user"]
        request = ChatRequest(self.thread_id, users[-1].id if users else "", again="if_ended")
        reply_begins = max((index + 1 for index, each in enumerate(self.messages) if each.role == "user"), default=0)
        results_begin = reply_begins
        if users and not any(message.role in ("assistant", "reasoning") for message in self.messages[reply_begins:]):
            request.input = _blocks(users[-1].content, f"messages.{reply_begins - 1}.content")
            request.tools = [tool.definition() for tool in self.tools or ()]
            request.shown_message_ids = {message.id for message in users}
            results_begin = max((at for at, each in enumerate(self.messages) if each.role == "assistant"), default=0)
        replies = (message for message in self.messages if message.role == "assistant")
        request.shown_call_ids = {call.id for message in replies for call in message.tool_calls or ()}
        for index, message in enumerate(self.messages[results_begin:], results_begin):
            if message.role == "tool":
                content = _blocks(message.error or message.content, f"messages.{index}.content")
                failed = bool(message.error)
                request.results.append(pb.ResolveCall(call_id=message.tool_call_id, content=content, is_error=failed))
        if self.messages and self.messages[-1].role == "assistant":
            request.newest_text = self.messages[-1].content or ""
        for index, entry in enumerate(self.resume or ()):
            if entry.status == "cancelled":
                request.dismissed_approval_ids.append(entry.interrupt_id)
            else:
                request.decisions.append(_decision(entry, f"resume.{index}.payload"))
        if request.decisions or reply_begins < len(self.messages):
            request.again = "if_failed"  # A regeneration comes with no answers.
        return request


def _blocks(content: str | list[ag.ContentPart], path: str) -> list[pb.Block]:
    if isinstance(content, str):
        return [pb.Block(text=content)] if content.strip() else []
    blocks = []
    for index, part in enumerate(content):
        if part.type == "text":
            blocks += _blocks(part.text, path)
            continue
        if part.type not in ("image", "document"):
            raise invalid(f"{path}.{index}.type", "give text, an image or a document")
        name = as_text(part.metadata.get("filename", "")) if isinstance(part.metadata, dict) else ""
        where = f"{path}.{index}.source"
        if part.source.type == "data":
            blocks.append(file_block(part.source.mime_type, part.source.value, name, where))
        else:
            blocks.append(file_at(part.source.value, part.source.mime_type or "", name, where))
    return blocks


def _decision(entry: ag.ResumeEntry, path: str) -> pb.Decide | pb.ApproveEdited:
    if not isinstance(entry.payload, dict):
        raise invalid(path, 'give {"approved": true} or {"approved": false}')
    given = parse(_Decision, entry.payload, path)
    if given.approved and given.edited_args is not None:
        edited = as_text(given.edited_args)
        return pb.ApproveEdited(approval_id=entry.interrupt_id, arguments_json=edited, reason=given.reason or "")
    return pb.Decide(approval_id=entry.interrupt_id, approve=given.approved, reason=given.reason or "")


def _question(approval: pb.Approval) -> str:
    """Many pages show only this."""
    question = approval.preview or f"Allow {approval.tool_name} with {approval.arguments_json}?"
    if approval.earlier_preview:
        return f"This has changed since it was approved.\nWas: {approval.earlier_preview}\nNow: {question}"
    return question


class AgUiEventWriter(EventWriter):
    """Writes a reply as AG-UI's events.

    It keeps a copy of the client's messages, since the only way to withdraw one is to send all of the others.
    """

    can_change_earlier_replies = True

    def __init__(self, given: RunInput) -> None:
        super().__init__()
        self._given = given
        self._messages = list(given.messages)
        self._run_id = ""
        """Begins the id of each message that the run makes, so that a later request shows which are its."""
        self._step: list[ag.Message] = []
        """The messages of the current step."""
        self._assistant: ag.AssistantMessage | None = None
        """The message that takes the current step's text and calls."""
        self._open_text: ag.AssistantMessage | ag.ReasoningMessage | None = None
        self._call_facts: dict[str, dict[str, Any]] = {}

    def begin(self, run_id: str) -> None:
        """What the client shows after its last call may be half of a reply, and will be sent again."""
        self._add(ag.RunStartedEvent(thread_id=self._given.thread_id, run_id=self._given.run_id))
        self._run_id = run_id
        for message in (each for each in self._messages if each.id.startswith(run_id)):
            if message.role == "assistant" and message.tool_calls:
                self._assistant = message
                self._step = []
            elif message.role != "tool":
                self._step.append(message)
        self._drop_step()

    def describe_reply(self, **facts: Any) -> None:
        """Not shown: a run is many messages here, and its outcome says how it ended."""

    def describe_call(self, call_id: str, **facts: Any) -> None:
        self._call_facts.setdefault(call_id, {}).update(facts)

    def begin_step(self) -> None:
        self._step = []
        self._assistant = None

    def text(self, kind: TextKind, more: str) -> None:
        role = "assistant" if kind == "text" else "reasoning"
        if self._open_text is None or self._open_text.role != role:
            self.end_text()
            self._open_text = self._begin_text() if kind == "text" else self._begin_reasoning()
        self._open_text.content = (self._open_text.content or "") + more
        event = ag.TextMessageContentEvent if kind == "text" else ag.ReasoningMessageContentEvent
        self._add(event(message_id=self._open_text.id, delta=more))

    def end_text(self) -> None:
        if (message := self._open_text) is None:
            return
        self._open_text = None
        if message.role == "assistant":
            self._add(ag.TextMessageEndEvent(message_id=message.id))
        else:
            self._add(ag.ReasoningMessageEndEvent(message_id=message.id))
            self._add(ag.ReasoningEndEvent(message_id=message.id))

    def source(self, source: CitedPage) -> None:
        """Not shown: AG-UI has no event for one."""

    def arguments(self, call_id: str, tool_name: str, more: str) -> None:
        """Not shown: a page runs any call of its tools that it sees, and hooks may yet change these arguments."""

    def withdraw_step(self) -> None:
        self.end_text()
        self._drop_step()
        self.begin_step()

    def call(self, call: pb.ToolStarted) -> None:
        arguments = as_text(for_javascript(call.arguments_json))
        reply = self._reply_with(call.call_id) or self._reply()
        shown = ag.ToolCall(id=call.call_id, function=ag.FunctionCall(name=call.tool_name, arguments=arguments))
        calls = {each.id: each for each in reply.tool_calls or ()} | {call.call_id: shown}
        reply.tool_calls = list(calls.values())
        self._add(
            ag.ToolCallStartEvent(tool_call_id=call.call_id, tool_call_name=call.tool_name, parent_message_id=reply.id)
        )
        self._add(ag.ToolCallArgsEvent(tool_call_id=call.call_id, delta=arguments))
        self._add(ag.ToolCallEndEvent(tool_call_id=call.call_id))

    def result(self, call_id: str, text: str, *, failed: bool) -> None:
        if not any(message.role == "tool" and message.tool_call_id == call_id for message in self._messages):
            fields: dict[str, Any] = {"role": "tool", "tool_call_id": call_id, "content": text}
            fields["metadata"] = self._call_facts.get(call_id, {}) | ({"isError": True} if failed else {}) or None
            message = ag.ToolMessage(id=new_id(self._run_id), **fields)
            self._keep(message)
            self._add(ag.ToolCallResultEvent(message_id=message.id, **fields))

    def denied(self, call_id: str, approval_id: str, text: str) -> None:
        self.result(call_id, text, failed=True)

    def waits_for_others(self, call: pb.ToolStarted) -> None:
        """A call with no result and no interrupt shows as that."""

    def pause(self, approvals: Sequence[tuple[pb.ToolStarted, pb.Approval]], calls: Sequence[pb.ToolStarted]) -> None:
        replies = (message for message in self._given.messages if message.role == "assistant")
        shown = {each.id: each.function.arguments for message in replies for each in message.tool_calls or ()}
        for call in calls:
            if call.tool_name == "sign_in" and shown.get(call.call_id, call.arguments_json) != call.arguments_json:
                self.call(call)  # The link that the page has may have expired.
        interrupts = [
            ag.Interrupt(
                id=approval.approval_id,
                reason="tool_call",
                message=_question(approval),
                tool_call_id=call.call_id,
                response_schema=_DECISION_SCHEMA,
                expires_at=approval.expire_time.ToJsonString(),
                metadata=describe(approval),
            )
            for call, approval in approvals
        ]
        if interrupts:
            self._finish(ag.RunFinishedInterruptOutcome(interrupts=interrupts))
        else:
            self._finish(ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[call.call_id for call in calls]))

    def finish(self, ended: pb.RunEnded) -> None:
        is_aborted = ended.receipt.stop_reason == pb.STOP_REASON_ABORTED
        outcome = ag.RunFinishedCancelledOutcome() if is_aborted else ag.RunFinishedSuccessOutcome()
        self._finish(outcome, for_javascript(ended.output_json or "null"))

    def fail(self, code: str, message: str) -> None:
        self._add(ag.RunErrorEvent(message=message, code=code))

    def _add(self, event: ag.BaseEvent) -> None:
        self.add_line(compact_json(event.model_dump(by_alias=True)))

    def _finish(self, outcome: ag.RunFinishedOutcome, result: Any = None) -> None:
        given = self._given
        self._add(ag.RunFinishedEvent(thread_id=given.thread_id, run_id=given.run_id, outcome=outcome, result=result))

    def _begin_text(self) -> ag.AssistantMessage:
        self._add(ag.TextMessageStartEvent(message_id=self._reply().id, role="assistant"))
        return self._reply()

    def _begin_reasoning(self) -> ag.ReasoningMessage:
        message = ag.ReasoningMessage(id=new_id(self._run_id), content="")
        self._keep(message)
        self._add(ag.ReasoningStartEvent(message_id=message.id))
        self._add(ag.ReasoningMessageStartEvent(message_id=message.id))
        return message

    def _reply_with(self, call_id: str) -> ag.AssistantMessage | None:
        replies = (message for message in reversed(self._messages) if message.role == "assistant")
        return next((each for each in replies if any(call.id == call_id for call in each.tool_calls or ())), None)

    def _reply(self) -> ag.AssistantMessage:
        if self._assistant is None:
            self._assistant = ag.AssistantMessage(id=new_id(self._run_id))
            self._keep(self._assistant)
        return self._assistant

    def _keep(self, message: ag.Message) -> None:
        self._messages.append(message)
        self._step.append(message)

    def _drop_step(self) -> None:
        if not (dropped := {message.id for message in self._step}):
            return
        self._messages = [message for message in self._messages if message.id not in dropped]
        if not any(message.role == "reasoning" for message in self._messages):
            # A client keeps its reasoning unless the snapshot has some, so this can only be emptied.
            self._messages += [
                ag.ReasoningMessage(id=each.id, content="") for each in self._step if each.role == "reasoning"
            ]
        self._add(ag.MessagesSnapshotEvent(messages=self._messages))
