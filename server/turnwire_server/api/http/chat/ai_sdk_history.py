"""A chat's stored conversation as the AI SDK's `UIMessage`s, for a page that has just loaded."""

from base64 import b64encode
from collections.abc import AsyncIterator
from typing import Any

from turnwire import v1 as pb
from turnwire_server.api.http.chat.chats import Chat
from turnwire_server.api.http.chat.drafts import texts_in
from turnwire_server.api.http.chat.event_writer import for_javascript
from turnwire_server.api.http.chat.outline import shown_message_id
from turnwire_server.api.http.chat.replies import shown_id
from turnwire_server.api.http.chat.sources import sources_in
from turnwire_server.session.content import calls_of, message_of
from turnwire_server.session.excerpts import for_display
from turnwire_server.session.pending import Pending

Json = dict[str, Any]


async def ui_messages(chat: Chat) -> AsyncIterator[Json]:
    """Large files are fetched for one message at a time."""
    history = _History()
    await chat.read(history.add)
    for message in history.messages:
        parts = [await _fetched(chat, part) if isinstance(part, pb.Blob) else part for part in message["parts"]]
        yield message | {"parts": parts}


async def _fetched(chat: Chat, blob: pb.Blob) -> Json:
    data = await chat.blob(blob)
    is_text = blob.media_type == "text/plain" and not blob.HasField("document_name")
    return {"type": "text", "text": data.decode()} if is_text else _file(blob.media_type, data, blob.document_name)


class _History:
    """Builds messages from events. A reply has its run's id, as in the stream, so resuming it replaces it."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._calls: dict[str, Json] = {}
        self._pending = Pending()
        self._replies: dict[str, list[Json]] = {}
        self._copied_reply_id = ""
        """For a reply that names no run, such as one that a caller supplied."""

    def add(self, event: pb.Event) -> None:
        if call := self._calls.get(event.tool_started.call_id):
            call["input"] = for_javascript(event.tool_started.arguments_json)
            call.update({"title": event.tool_started.label} if event.tool_started.label else {})
        if (settled := self._pending.add(event)) and event.HasField("approval_decided"):
            _add_decision(self._calls.get(shown_id(settled), {}), event.approval_decided)
        if (message := message_of(event)) is None:
            return
        if message.role == pb.ROLE_USER:
            message_id = shown_message_id(message.message_id, event.sequence)
            parts = [self._user_part(block) for block in message.content]
            self.messages.append({"id": message_id, "role": "user", "parts": parts})
            self._copied_reply_id = f"reply_{event.sequence}"
        elif message.role == pb.ROLE_ASSISTANT:
            self._add_step(event.run_id or message.run_id or self._copied_reply_id, message, event.sequence)
        elif message.role == pb.ROLE_TOOL:
            for block in message.content:
                self._add_result(block.tool_result)

    def _user_part(self, block: pb.Block) -> Json | pb.Blob:
        match block.WhichOneof("kind"):
            case "image":
                return _file(block.image.media_type, block.image.data)
            case "document":
                return _file(block.document.media_type, block.document.data, block.document.name)
            case "blob":
                return block.blob
        return {"type": "text", "text": block.text}

    def _add_step(self, reply_id: str, reply: pb.Message, sequence: int) -> None:
        if reply_id not in self._replies:
            self._replies[reply_id] = []
            self.messages.append({"id": reply_id, "role": "assistant", "parts": self._replies[reply_id]})
        parts = self._replies[reply_id]
        parts.append({"type": "step-start"})
        parts += [{"type": kind, "text": text, "state": "done"} for kind, text in texts_in(reply).items() if text]
        parts += [source.as_ui_part() for source in sources_in(reply, sequence)]
        for call in calls_of(reply.content):
            self._calls[call.call_id] = {
                "type": f"tool-{call.tool_name}",
                "toolCallId": call.call_id,
                "state": "input-available",
                "input": for_javascript(call.arguments_json),
                "providerExecuted": True,
            }
            parts.append(self._calls[call.call_id])

    def _add_result(self, result: pb.ToolResult) -> None:
        call = self._calls.get(result.call_id, {})
        text = for_display(result.content)
        if result.status == pb.TOOL_STATUS_OK:
            call.update(state="output-available", output=for_javascript(text))
        elif call.get("state") != "output-denied":
            call.update(state="output-error", errorText=text)


def _add_decision(call: Json, decided: pb.ApprovalDecided) -> None:
    if decided.arguments_json:
        call["input"] = for_javascript(decided.arguments_json)
    if decided.verdict in (pb.VERDICT_DENIED, pb.VERDICT_EXPIRED):
        call.update(state="output-denied", approval={"id": decided.approval_id, "approved": False})


def _file(media_type: str, data: bytes, name: str = "") -> Json:
    part = {"type": "file", "mediaType": media_type, "url": f"data:{media_type};base64,{b64encode(data).decode()}"}
    return part | ({"filename": name} if name else {})
