"""Puts a reply's stream together into a `UIMessage`, as the AI SDK does in the page."""

from typing import Any

from turnwire import v1 as pb
from turnwire_server.api.http.chat.ai_sdk import AiSdkEventWriter
from turnwire_server.api.http.chat.event_writer import ShownCall

Json = dict[str, Any]


class WholeReply(AiSdkEventWriter):
    """It is given only stored events, so nothing is ever withdrawn."""

    def __init__(self) -> None:
        super().__init__(set(), can_reset=True)
        self.calls: dict[str, ShownCall] = {}
        self._id = ""
        self._metadata: Json = {}
        self._parts: list[Json] = []
        self._call_parts: dict[str, Json] = {}

    def message(self) -> Json:
        parts = self._parts or [{"type": "step-start"}]  # The AI SDK holds a message with no part to be invalid.
        return {"id": self._id, "role": "assistant", "metadata": self._metadata, "parts": parts}

    def call(self, call: pb.ToolStarted, *, for_the_page: bool = False) -> None:
        self.calls[call.call_id] = ShownCall(call)
        super().call(call, for_the_page=for_the_page)

    def result(self, call_id: str, text: str, *, failed: bool) -> None:
        self.calls[call_id] = self.calls[call_id]._replace(text=text, failed=failed)
        super().result(call_id, text, failed=failed)

    def describe_call(self, call_id: str, **facts: Any) -> None:
        self._metadata.setdefault("calls", {}).setdefault(call_id, {}).update(facts)

    def add_line(self, data: str) -> None:
        """Nothing is sent."""

    def add(self, kind: str, **fields: Any) -> None:
        call = self._call_parts.get(fields.get("toolCallId", ""), {})
        match kind:
            case "start":
                self._id = fields["messageId"]
            case "message-metadata":
                self._metadata |= fields["messageMetadata"]
            case "start-step":
                self._parts.append({"type": "step-start"})
            case "text-start" | "reasoning-start":
                self._parts.append({"type": kind.removesuffix("-start"), "text": "", "state": "done"})
            case "text-delta" | "reasoning-delta":
                self._parts[-1]["text"] += fields["delta"]
            case "source-url":
                self._parts.append({"type": kind, **fields})
            case "tool-input-available":
                if not call:
                    self._call_parts[fields["toolCallId"]] = call
                    self._parts.append(call)
                call.update(type=f"tool-{fields.pop('toolName')}", state="input-available", **fields)
            case "tool-approval-request":
                call.update(state="approval-requested", approval={"id": fields["approvalId"]})
                if "approvalDescriptor" in fields:
                    call["approval"]["descriptor"] = fields["approvalDescriptor"]
            case "tool-output-denied":
                call.update(state="output-denied", approval=call["approval"] | {"approved": False})
            case "tool-output-available" | "tool-output-error":
                call.update(state=kind.removeprefix("tool-"), **fields)
