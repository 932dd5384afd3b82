"""Makes history from outside the log valid for every provider: each call followed by exactly one result."""

from collections.abc import Iterable

from turnwire import v1 as pb
from turnwire_server.session.content import calls_of, results_message


def paired(history: Iterable[pb.Message]) -> list[pb.Message]:
    """Results move up to their calls, a call with none gets a placeholder, and a result with no call is dropped."""
    groups: list[tuple[pb.Message, list[pb.ToolResult]]] = []
    waiting: dict[str, list[pb.ToolResult]] = {}
    for message in history:
        if message.role == pb.ROLE_TOOL:
            for block in message.content:
                if slots := waiting.get(block.tool_result.call_id):
                    slot = slots.pop(0)
                    slot.content.clear()
                    slot.content.extend(block.tool_result.content)
                    slot.status = block.tool_result.status or pb.TOOL_STATUS_OK
        elif message.content:
            placeholders = [_placeholder(call) for call in calls_of(message.content)]
            for each in placeholders:
                waiting.pop(each.call_id, None)
            for each in placeholders:
                waiting.setdefault(each.call_id, []).append(each)
            groups.append((message, placeholders))
    repaired = []
    for message, results in groups:
        repaired += [message, results_message(results, message.sequence)] if results else [message]
    return repaired


def _placeholder(call: pb.ToolCall) -> pb.ToolResult:
    content = [pb.Block(text="No result was recorded for this call.")]
    return pb.ToolResult(call_id=call.call_id, tool_name=call.tool_name, status=pb.TOOL_STATUS_UNKNOWN, content=content)
