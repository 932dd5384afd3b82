"""Python values as the protocol's blocks: a caller's input, and what a tool returns."""

import json
import mimetypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from turnwire import v1 as pb


@dataclass(frozen=True)
class Image:
    """A PNG, JPEG, GIF, WebP or HEIC picture, as input or as a tool's result."""

    data: bytes
    media_type: str = "image/png"

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        return cls(Path(path).read_bytes(), mimetypes.guess_type(path)[0] or "application/octet-stream")


@dataclass(frozen=True)
class Document:
    """A PDF, xlsx, docx or text file, as input or as a tool's result. The model sees its `name`."""

    data: bytes
    media_type: str = "application/pdf"
    name: str = ""

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """The server tells what the file is by its bytes, so the media type that its name suggests is only a hint."""
        file = Path(path)
        return cls(file.read_bytes(), mimetypes.guess_type(file)[0] or "application/octet-stream", file.name)


@dataclass(frozen=True)
class ToolOutput:
    """A tool's result in full. `details` reaches the caller as JSON, and never the model."""

    content: object = None
    details: object = None
    is_error: bool = False


Part = str | Image | Document | pb.Block
Input = Part | Sequence[Part]


def input_blocks(content: Input | None) -> list[pb.Block]:
    if content is None:
        return []
    parts = [content] if isinstance(content, Part) else content
    if not isinstance(parts, list | tuple) or not all(isinstance(part, Part) for part in parts):
        raise TypeError(f"input must be text, an Image, a Document, a Block or a list of those, not {content!r:.80}")
    return [_block(part) for part in parts]


def tool_output(value: object) -> pb.ToolOutput:
    if isinstance(value, pb.ToolOutput):
        return value
    if isinstance(value, BaseException):
        raise TypeError("an exception is not a result; for a call that failed, give ToolOutput(text, is_error=True)")
    if isinstance(value, ToolOutput):
        details = _result_json(value.details)
        return pb.ToolOutput(content=_output_blocks(value.content), details_json=details, is_error=value.is_error)
    return pb.ToolOutput(content=_output_blocks(value))


def json_text(value: object) -> str:
    return "" if value is None else to_json(value, inf_nan_mode="strings").decode()


def require_text(name: str, value: object) -> None:
    """Protobuf's own error for a wrong type does not say which argument has it."""
    if not isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")


def valid_unicode(text: str) -> str:
    """The text with U+FFFD for each half of a surrogate pair that stands alone, as in an emoji that was cut."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def text_of(content: Iterable[pb.Block]) -> str:
    """The text of a message's or a result's blocks. Of one that is a blob it gives the start, and says so."""
    return "".join(block.text or _start_of(block.blob) for block in content)


def _start_of(blob: pb.Blob) -> str:
    return blob.text_start and f"{blob.text_start}\n[The whole text is in the blob {blob.blob_id}.]"


def _output_blocks(value: object) -> list[pb.Block]:
    if value is None:
        return []
    # A list is data, and goes as JSON, unless it holds something that only a block can carry.
    if isinstance(value, list | tuple) and any(isinstance(item, Image | Document | pb.Block) for item in value):
        return [_output_block(item) for item in value]
    return [_output_block(value)]


def _output_block(value: object) -> pb.Block:
    if isinstance(value, str):
        return pb.Block(text=valid_unicode(value))
    return _block(value) if isinstance(value, Part) else pb.Block(text=_result_json(value))


def _result_json(value: object) -> str:
    try:
        return json_text(value)
    except PydanticSerializationError:  # Pydantic's writer refuses half an emoji.
        return valid_unicode(json.dumps(value, default=to_jsonable_python, ensure_ascii=False, separators=(",", ":")))


def _block(value: Part) -> pb.Block:
    if isinstance(value, str):
        return pb.Block(text=value)
    if isinstance(value, Image | Document) and isinstance(value.data, str | Path):
        kind = type(value).__name__
        raise TypeError(f"{kind} takes bytes; encode a text, or read a file with {kind}.from_file(path)")
    if isinstance(value, Image):
        return pb.Block(image=pb.Image(media_type=value.media_type, data=value.data))
    if isinstance(value, Document):
        return pb.Block(document=pb.Document(media_type=value.media_type, data=value.data, name=value.name))
    return value
