"""The names of the protocol's enum values, and the words and figures that the command line and console share."""

import json
import re
import unicodedata
from typing import Any

from turnwire import v1 as pb
from turnwire.enums import enum_name

_NOT_PLAIN = re.compile(r"[^\n\t -~]")
_REAL_OUTCOMES: dict[int, str] = {pb.TOOL_STATUS_OK: "it succeeded", pb.TOOL_STATUS_ERROR: "it failed"}


def short_name(enum: Any, value: int) -> str:
    """RUN_STATE_DEAD_LETTER becomes "dead_letter". A value that the enum lacks becomes its number."""
    return enum_name(enum, value) if value in enum.DESCRIPTOR.values_by_number else str(value)


def word(enum: Any, value: int) -> str:
    """RUN_STATE_DEAD_LETTER becomes "dead letter"."""
    return short_name(enum, value).replace("_", " ")


def duration(milliseconds: int) -> str:
    return f"{milliseconds / 1000:.1f} s" if milliseconds < 100_000 else f"{milliseconds / 60_000:,.1f} min"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def with_reason(what: str, reason: str) -> str:
    return f"{what}: {reason}" if reason else what


def visible(text: str) -> str:
    """Writes as escapes the characters that are invisible or reorder their neighbours, since people decide by this."""

    def escaped(found: re.Match[str]) -> str:
        is_hidden = unicodedata.category(found[0]) in ("Cc", "Cf", "Zl", "Zp")
        return json.dumps(found[0])[1:-1] if is_hidden else found[0]

    return _NOT_PLAIN.sub(escaped, text)


def attachment(block: pb.Block) -> str:
    """An image, a document or a blob, by its name or else its type, and its size."""
    match block.WhichOneof("kind"):
        case "image":
            return f"{block.image.media_type}, {count(len(block.image.data), 'byte')}"
        case "document":
            return f"{block.document.name or block.document.media_type}, {count(len(block.document.data), 'byte')}"
    return f"{block.blob.document_name or block.blob.media_type}, {count(block.blob.size_bytes, 'byte')}"


def run_state(run: pb.RunInfo) -> str:
    """A live run's state, or why an ended one stopped."""
    if run.state != pb.RUN_STATE_ENDED:
        return word(pb.RunState, run.state)
    closed = run.receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER
    return word(pb.StopReason, run.receipt.stop_reason) + (", closed" if closed else "")


def call_status(result: pb.ToolResult) -> str:
    return "error, may have taken effect" if result.in_doubt else word(pb.ToolStatus, result.status)


def real_outcome(status: int) -> str:
    """Of a result that came late, or that someone supplied."""
    return _REAL_OUTCOMES.get(status, "")


def settled(settlement: pb.Settlement) -> str:
    outcome = real_outcome(settlement.status) + (", and may have taken effect" if settlement.in_doubt else "")
    return with_reason(f"settled by {settlement.settled_by}", outcome)


def settlements(receipt: pb.Receipt, most: int = 3) -> list[str]:
    """A few words on each unknown call that has been settled, up to `most`, and a count of the rest."""
    told = [f"{each.tool_name} {settled(each)}" for each in receipt.settlements[:most]]
    return told + [f"{len(receipt.settlements) - most:,} more settled"] * (len(receipt.settlements) > most)


def still_unknown(receipt: pb.Receipt) -> int:
    return max(receipt.tools.unknown - len(receipt.settlements), 0)


def request_settings(request: pb.ModelRequest) -> dict[str, str]:
    """The settings that a request to a model has, by name."""
    settings = {
        "temperature": f"{request.temperature:g}" if request.HasField("temperature") else "",
        "max output tokens": str(request.max_output_tokens or ""),
        "reasoning effort": request.reasoning_effort,
        "tool calls": "forbidden" if request.forbid_tools else "",
        "provider tools": ", ".join(request.provider_tools),
        "output schema": request.output_schema_json,
    }
    return {name: value for name, value in settings.items() if value}
