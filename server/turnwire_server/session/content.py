"""Helpers that take text, calls and times out of messages and events."""

from collections.abc import Iterable

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from turnwire import v1 as pb

PAUSED_LABEL = "paused"
"""Marks a reply that its provider paused, and that the next reply continues."""


def text_of(blocks: Iterable[pb.Block], separator: str = "") -> str:
    return separator.join([text for block in blocks if (text := block.text)])


def copy_blocks(blocks: Iterable[pb.Block], into: RepeatedCompositeFieldContainer[pb.Block]) -> None:
    """`extend` and constructors would serialize each block and parse it again, which takes several times as long."""
    for block in blocks:
        into.add().CopyFrom(block)


def data_of(block: pb.Block) -> bytes:
    """A file's bytes, or a text's."""
    return block.image.data or block.document.data or block.text.encode()


def calls_of(blocks: Iterable[pb.Block]) -> list[pb.ToolCall]:
    return [block.tool_call for block in blocks if block.HasField("tool_call")]


def results_message(results: Iterable[pb.ToolResult], sequence: int = 0) -> pb.Message:
    message = pb.Message(role=pb.ROLE_TOOL, sequence=sequence)
    for result in results:
        message.content.add().tool_result.CopyFrom(result)
    return message


def message_of(event: pb.Event) -> pb.Message | None:
    """The message that callers see for this event, if it stands for one."""
    if event.HasField("tool_ended"):
        return results_message([event.tool_ended.result], event.sequence)
    return event.message_added if event.HasField("message_added") else None


def is_skipped_repeat(result: pb.ToolResult) -> bool:
    return result.status == pb.TOOL_STATUS_SKIPPED and bool(result.repeat_of_call_id)


def reads_as_error(result: pb.ToolResult) -> bool:
    """A model that took a repeat's answer for a failure would try again."""
    return result.status != pb.TOOL_STATUS_OK and not is_skipped_repeat(result)


def late_result_of(note: pb.Message) -> pb.ToolResult:
    """The real result that a note tells of."""
    result = pb.ToolResult(content=note.content[1:])
    result.MergeFrom(note.late_result)
    return result


def seconds_of(event: pb.Event) -> float:
    time = event.time
    return time.seconds + time.nanos / 1e9


def clip(text: str, size_bytes: int) -> str:
    return text if len(text) * 4 <= size_bytes else text.encode()[:size_bytes].decode(errors="ignore")
