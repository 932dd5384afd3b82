"""AG-UI's requests and events (docs.ag-ui.com)."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ConfigDict, Field

from turnwire import v1 as pb
from turnwire_server.errors import invalid
from turnwire_server.ids import new_id
from turnwire_server.web.chat.event_writer import EventWriter, ShownCall, TextKind, describe, for_javascript
from turnwire_server.web.chat.requests import BrowserTool, ChatRequest, ClientJson, as_text, file_at, file_block, parse

Json = dict[str, Any]
_DECISION_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class _Source(ClientJson):
    """Where the bytes of an image or a document are."""

    type: Literal["data", "url"]
    value: str
    mime_type: str = ""


class _Part(ClientJson):
    """One part of a message's content."""

    type: Literal["text", "image", "document"]
    text: str = ""
    source: _Source | None = None
    metadata: Any = None


class _Call(ClientJson):
    """A tool call that the client has been shown."""

    id: str


class _Message(ClientJson):
    """One message of the client's thread."""

    id: str
    role: str
    content: Any = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""
    error: str | None = None


class _Decision(ClientJson):
    """A person's decision on an approval."""

    model_config = ConfigDict(extra="forbid")  # A misspelt edit must not approve the first amount.

    approved: bool
    reason: str | None = None
    edited_args: Json | None = None


class _Resume(ClientJson):
    """The client's answer to one interrupt."""

    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: _Decision | None = None


class RunInput(ClientJson):
    """The body of a request."""

    thread_id: str
    run_id: str
    messages: list[_Message]
    tools: list[BrowserTool] = Field(default_factory=list)
    resume: list[_Resume] | None = None

    def chat_request(self) -> ChatRequest:
        """The protocol has no word for an edit or a regeneration: the client cuts its list of messages short."""
        users = [message for message in self.messages if message.role == "user"]
        request = ChatRequest(self.thread_id, users[-1].id if users else "", again="if_ended")
        reply_begins = max((index + 1 for index, each in enumerate(self.messages) if each.role == "user"), default=0)
        reply = self.messages[reply_begins:]
        if users and not any(message.role in ("assistant", "reasoning", "tool") for message in reply):
            request.input = _blocks(users[-1].content, f"messages.{reply_begins - 1}.content")
            request.tools = [tool.definition() for tool in self.tools]
            request.follows_message_id = users[-2].id if len(users) > 1 else ""
            return request
        request.shown_call_ids = {call.id for message in self.messages for call in message.tool_calls or ()}
        for index, message in enumerate(reply, reply_begins):
            if message.role == "tool":
                content = _blocks(message.error or message.content, f"messages.{index}.content")
                failed = bool(message.error)
                request.results.append(pb.ResolveCall(call_id=message.tool_call_id, content=content, is_error=failed))
        for index, entry in enumerate(self.resume or ()):
            if entry.status == "cancelled":
                request.dismissed_approval_ids.append(entry.interrupt_id)
            else:
                request.decisions.append(_decision(entry, f"resume.{index}.payload"))
        return request


def _blocks(content: Any, path: str) -> list[pb.Block]:
    if isinstance(content, str):
        return [pb.Block(text=content)] if content.strip() else []
    if not isinstance(content, list):
        raise invalid(path, "give text, or a list of parts")
    blocks = []
    for index, given in enumerate(content):
        part = parse(_Part, given, f"{path}.{index}")
        if part.source is None:
            blocks += _blocks(part.text, path)
            continue
        name = as_text(part.metadata.get("filename", "")) if isinstance(part.metadata, dict) else ""
        where = f"{path}.{index}.source"
        if part.source.type == "data":
            blocks.append(file_block(part.source.mime_type, part.source.value, name, where))
        else:
            blocks.append(file_at(part.source.value, part.source.mime_type, name, where))
    return blocks


def _decision(entry: _Resume, path: str) -> pb.Decide | pb.ApproveEdited:
    if (given := entry.payload) is None:
        raise invalid(path, 'give {"approved": true} or {"approved": false}')
    if given.approved and given.edited_args is not None:
        edited = as_text(given.edited_args)
        return pb.ApproveEdited(approval_id=entry.interrupt_id, arguments_json=edited, reason=given.reason or "")
    return pb.Decide(approval_id=entry.interrupt_id, approve=given.approved, reason=given.reason or "")


class AgUiEventWriter(EventWriter):
    """Writes a reply as AG-UI's events.

    It keeps a copy of the client's messages, since the only way to withdraw one is to send all of the others.
    """

    def __init__(self, given: RunInput) -> None:
        super().__init__()
        self._ids = {"threadId": given.thread_id, "runId": given.run_id}
        self._messages = [message.model_dump(by_alias=True, exclude_unset=True) for message in given.messages]
        self._run_id = ""
        """Begins the id of each message that the run makes, so that a later request shows which are its."""
        self._step: list[Json] = []
        """The messages of the current step."""
        self._assistant: Json | None = None
        """The message that takes the current step's text and calls."""
        self._open_text: Json | None = None

    def begin(self, run_id: str) -> None:
        """What the client shows after its last call may be half of a reply, and will be sent again."""
        self.add("RUN_STARTED", **self._ids)
        self._run_id = run_id
        for message in self._messages:
            if message["id"].startswith(run_id) and message.get("toolCalls"):
                self._assistant = message
                self._step = []
            elif message["id"].startswith(run_id) and message["role"] != "tool":
                self._step.append(message)
        self._drop_step()

    def begin_step(self) -> None:
        self._step = []
        self._assistant = None

    def text(self, kind: TextKind, more: str) -> None:
        role = "assistant" if kind == "text" else "reasoning"
        if self._open_text is None or self._open_text["role"] != role:
            self.end_text()
            self._open_text = self._reply() if kind == "text" else self._new_message(role)
            if kind == "reasoning":
                self.add("REASONING_START", messageId=self._open_text["id"])
            self.add(f"{kind.upper()}_MESSAGE_START", messageId=self._open_text["id"], role=role)
        self._open_text["content"] = self._open_text.get("content", "") + more
        self.add(f"{kind.upper()}_MESSAGE_CONTENT", messageId=self._open_text["id"], delta=more)

    def end_text(self) -> None:
        if (message := self._open_text) is None:
            return
        self._open_text = None
        is_text = message["role"] == "assistant"
        for kind in ["TEXT_MESSAGE_END"] if is_text else ["REASONING_MESSAGE_END", "REASONING_END"]:
            self.add(kind, messageId=message["id"])

    def arguments(self, call_id: str, tool_name: str, more: str) -> None:
        """Not shown: a page runs any call of its tools that it sees, and hooks may yet change these arguments."""

    def withdraw_step(self) -> None:
        self.end_text()
        self._drop_step()
        self.begin_step()

    def call(self, call: ShownCall) -> None:
        value = for_javascript(call.arguments_json)
        arguments = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        reply = self._reply()
        shown = {"id": call.id, "type": "function", "function": {"name": call.tool_name, "arguments": arguments}}
        calls = {each["id"]: each for each in reply.get("toolCalls") or ()} | {call.id: shown}
        reply["toolCalls"] = list(calls.values())
        self.add("TOOL_CALL_START", toolCallId=call.id, toolCallName=call.tool_name, parentMessageId=reply["id"])
        self.add("TOOL_CALL_ARGS", toolCallId=call.id, delta=arguments)
        self.add("TOOL_CALL_END", toolCallId=call.id)

    def result(self, call_id: str, text: str, *, failed: bool) -> None:
        if not any(message.get("toolCallId") == call_id for message in self._messages):
            message = self._new_message("tool")
            message.update(toolCallId=call_id, content=text)
            flag = {"metadata": {"isError": True}} if failed else {}
            message.update(flag)
            self.add("TOOL_CALL_RESULT", messageId=message["id"], toolCallId=call_id, content=text, role="tool", **flag)

    def denied(self, call_id: str, approval_id: str, text: str) -> None:
        self.result(call_id, text, failed=True)

    def pause(self, approvals: Sequence[tuple[ShownCall, pb.Approval]], calls: Sequence[ShownCall]) -> None:
        interrupts = [
            {
                "id": approval.approval_id,
                "reason": "tool_call",
                "message": approval.preview or f"Allow {approval.tool_name} with {approval.arguments_json}?",
                "toolCallId": call.id,
                "responseSchema": _DECISION_SCHEMA,
                "expiresAt": approval.expire_time.ToJsonString(),
                "metadata": describe(approval),
            }
            for call, approval in approvals
        ]
        if interrupts:
            self.add("RUN_FINISHED", **self._ids, outcome={"type": "interrupt", "interrupts": interrupts})
        else:
            pending = [call.id for call in calls]
            self.add("RUN_FINISHED", **self._ids, outcome={"type": "success", "pendingToolCallIds": pending})

    def finish(self, ended: pb.RunEnded) -> None:
        outcome = "cancelled" if ended.receipt.stop_reason == pb.STOP_REASON_ABORTED else "success"
        output = for_javascript(ended.output_json or "null")
        self.add(
            "RUN_FINISHED", **self._ids, outcome={"type": outcome}, **({} if output is None else {"result": output})
        )

    def fail(self, code: str, message: str) -> None:
        self.add("RUN_ERROR", message=message, code=code)

    def _reply(self) -> Json:
        if self._assistant is None:
            self._assistant = self._new_message("assistant")
        return self._assistant

    def _new_message(self, role: str) -> Json:
        message = {"id": new_id(self._run_id), "role": role}
        self._messages.append(message)
        self._step.append(message)
        return message

    def _drop_step(self) -> None:
        if not (dropped := {message["id"] for message in self._step}):
            return
        self._messages = [message for message in self._messages if message["id"] not in dropped]
        if not any(message["role"] == "reasoning" for message in self._messages):
            # A client keeps its reasoning unless the snapshot has some, so this can only be emptied.
            self._messages += [message | {"content": ""} for message in self._step if message["role"] == "reasoning"]
        self.add("MESSAGES_SNAPSHOT", messages=self._messages)
