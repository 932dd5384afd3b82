"""What a `compacted` event does to the history that a model sees."""

from collections.abc import Sequence

from turnwire import v1 as pb

SUMMARY_LABEL = "summary"
CONTEXT_LABEL = "context"
RECAP_LABEL = "cut_off_calls"
_WRITTEN_AFRESH = (CONTEXT_LABEL, RECAP_LABEL)
STUB_EXCERPT = 160
_STUB_END = "\n[The rest of this result was removed to save space.]"


def apply(history: Sequence[pb.Message], compacted: pb.Compacted) -> list[pb.Message]:
    """The shortened history. Messages that do not change are shared with `history`, which is left as it is."""
    kept = [message for message in history if message.role != pb.ROLE_NOTE or message.label not in _WRITTEN_AFRESH]
    if compacted.summary:
        kept = [message for message in kept if not is_note(message, SUMMARY_LABEL)]
        cut = next((at for at, message in enumerate(kept) if _opens_tail(message, compacted)), len(kept))
        summary = pb.Message(role=pb.ROLE_NOTE, label=SUMMARY_LABEL, content=[pb.Block(text=compacted.summary)])
        pinned = [message for message in kept[:cut] if message.sequence == compacted.pinned_sequence]
        kept = [summary, *pinned, *kept[cut:]]
    call_ids = set(compacted.collapsed_call_ids)
    return [_collapse(message, call_ids) if message.role == pb.ROLE_TOOL else message for message in kept]


def is_note(message: pb.Message, label: str) -> bool:
    return message.role == pb.ROLE_NOTE and message.label == label


def stub(result: pb.ToolResult) -> pb.ToolResult:
    """A result's opening words. The stub of a stub is the same stub."""
    excerpt = "\n".join(block.text for block in result.content if block.text).removesuffix(_STUB_END)[:STUB_EXCERPT]
    return pb.ToolResult(
        call_id=result.call_id,
        tool_name=result.tool_name,
        status=result.status,
        repeat_of_call_id=result.repeat_of_call_id,
        content=[pb.Block(text=excerpt + _STUB_END)],
    )


def _opens_tail(message: pb.Message, compacted: pb.Compacted) -> bool:
    return message.role != pb.ROLE_TOOL and message.sequence >= compacted.first_kept_sequence


def _collapse(message: pb.Message, call_ids: set[str]) -> pb.Message:
    if not any(block.tool_result.call_id in call_ids for block in message.content):
        return message
    content = [
        pb.Block(tool_result=stub(block.tool_result)) if block.tool_result.call_id in call_ids else block
        for block in message.content
    ]
    return pb.Message(role=pb.ROLE_TOOL, sequence=message.sequence, content=content)
