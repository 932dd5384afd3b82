"""What a chat client asks for, whichever protocol it speaks."""

import json
from binascii import a2b_base64
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import from_json

from turnwire import v1 as pb
from turnwire_server.api.http.request_checks import checked_json
from turnwire_server.session import documents
from turnwire_server.session.file_types import UnusableFile
from turnwire_server.util.errors import invalid


@dataclass
class ChatRequest:
    """A new message of the user's, or else answers to what the run waits for."""

    chat_id: str
    message_id: str = ""
    """The client's id for the user's newest message."""
    input: list[pb.Block] | None = None
    """That message's content, if the request ends with it."""
    tools: list[pb.ToolDefinition] = field(default_factory=list)
    again: Literal["always", "if_failed", "if_ended"] = "if_failed"
    """When the same message, sent a second time, asks for a new reply and not for the one that it got."""
    is_edit: bool = False
    """Whether the client says so. An edit may leave the message as it was."""
    shown_message_ids: set[str] | None = None
    """The messages that the client shows. None if it may have sent only its newest."""
    decisions: list[pb.Decide | pb.ApproveEdited] = field(default_factory=list)
    dismissed_approval_ids: list[str] = field(default_factory=list)
    """Denied if the caller may decide them, and otherwise left for someone who may."""
    results: list[pb.ResolveCall] = field(default_factory=list)
    shown_call_ids: set[str] = field(default_factory=set)
    """The calls that the client already shows. The stream goes on from the last of them."""
    after_reply_id: str = ""
    """Set if the client regenerates the reply that follows this one, with no message of the user's between."""
    newest_text: str = ""
    """What the client has of the last step of its newest reply, if it says."""


class ClientJson(BaseModel):
    """A part of a request's body. These protocols grow, so unknown keys are kept and not refused."""

    model_config = ConfigDict(alias_generator=to_camel, extra="allow", strict=True)


Parsed = TypeVar("Parsed", bound=BaseModel)


def parse(kind: type[Parsed], data: Any, path: str = "") -> Parsed:
    """Validate a body's bytes, or a part of one, and name the key at fault."""
    try:
        data = from_json(checked_json(data)) if isinstance(data, bytes) else data
        return kind.model_validate(data)
    except ValidationError as error:
        # Of a union's branches, the one that got furthest is the one that was meant.
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        keys = [path] if path else []
        for key in problem["loc"]:  # It names those branches too, which are no keys of the client's.
            if isinstance(key, int) or (isinstance(data, dict) and key in data):
                data = data[key]
                keys.append(str(key))
        if problem["type"] == "missing":
            keys.append(str(problem["loc"][-1]))
        raise invalid(".".join(keys)[:200] or "request", problem["msg"]) from None
    except ValueError as error:
        raise invalid("request", f"it is not JSON: {error}") from None


class BrowserTool(ClientJson):
    """A tool that the page runs."""

    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = Field(None, validation_alias=AliasChoices("parameters", "inputSchema"))

    def definition(self) -> pb.ToolDefinition:
        # A page can vanish in mid-call. With any other tier, a person would have to settle an unknown outcome.
        tool = pb.ToolDefinition(name=self.name, description=self.description, tier=pb.TIER_READ_ONLY)
        tool.input_schema_json = as_text(self.parameters) if self.parameters else ""
        return tool


def file_block(media_type: str, base64: str, name: str, path: str) -> pb.Block:
    return _file(_from_base64(base64, path), media_type, name, path)


def file_at(url: str, media_type: str, name: str, path: str) -> pb.Block:
    head, comma, payload = url.partition(",")
    head = head.lower()
    if not (head.startswith("data:") and comma):
        raise invalid(path, "send the file itself, as a data: URL; the server fetches no URL")
    if head.endswith(";base64"):
        data = _from_base64(_unescaped(payload, path) if "%" in payload else payload, path)
    else:
        data = _unescaped(payload, path)
    own_type, _, parameters = head.removeprefix("data:").removesuffix(";base64").partition(";")
    return _file(data, ";".join(filter(None, (media_type or own_type or "text/plain", parameters))), name, path)


def _unescaped(payload: str, path: str) -> bytes:
    """`unquote_to_bytes` loops in Python, and would hold the event loop for seconds."""
    try:
        return payload.encode().replace(b"\\", b"\\\\").replace(b"%", b"\\x").decode("unicode_escape").encode("latin-1")
    except UnicodeError:
        raise invalid(path, "a % in its data: URL begins no escape; write %25, or send it as base64") from None


def _from_base64(encoded: str | bytes, path: str) -> bytes:
    try:
        return a2b_base64(encoded, strict_mode=True)
    except ValueError:
        raise invalid(path, "the file's data is not base64") from None


def _file(data: bytes, label: str, name: str, path: str) -> pb.Block:
    """The file as it will be logged, so that a message that is sent again is seen to be the same."""
    if not data:
        # As a failed export leaves it. The model can say so, and the rest of the message is not lost.
        data, label = b"[This file is empty.]", "text/plain"
    try:
        return documents.file_block(data, label, name)
    except UnusableFile as problem:
        raise invalid(path, str(problem)) from None


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
