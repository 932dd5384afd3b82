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
    try:
        data = a2b_base64(base64, strict_mode=True)
    except ValueError:
        raise invalid(path, "the file's data is not base64") from None
    is_image = media_type.startswith("image/")
    block = pb.Block() if is_image else pb.Block(document=pb.Document(name=name))
    file = block.image if is_image else block.document
    file.media_type, file.data = media_type, data  # Constructors would copy the data three times.
    return block


def file_at(url: str, media_type: str, name: str, path: str) -> pb.Block:
    head, _, base64 = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise invalid(path, "send the file itself, as a base64 data: URL; the server fetches no URL")
    return file_block(media_type or head.removeprefix("data:").partition(";")[0], base64, name, path)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
