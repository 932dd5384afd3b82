"""History as lines of plain text that fit a budget, for an auxiliary model or a digest."""

from collections.abc import Iterable, Sequence

from turnwire import v1 as pb
from turnwire_server.context.tokens import clip, estimate_text
from turnwire_server.session import documents
from turnwire_server.util.wording import short_name

USER = "User: "
ASSISTANT = "Assistant: "
_SPEAKERS = {pb.ROLE_USER: USER, pb.ROLE_ASSISTANT: ASSISTANT, pb.ROLE_NOTE: "Note: "}
_GAP = "[Some lines are left out.]"
_LONGEST_LINE = 4000
_SHORTEST_LINE = 30
_USER_WEIGHT = 4


def lines(messages: Iterable[pb.Message]) -> list[str]:
    """One line for each message, call and result, so that no tool's output can pass for a line of the user's."""
    found = []
    for message in messages:
        if message.role in _SPEAKERS and (text := _flat(message.content)):
            found.append(_SPEAKERS[message.role] + text)
        for block in message.content:
            if block.HasField("tool_call"):
                found.append(" ".join(f"Call {block.tool_call.tool_name}: {block.tool_call.arguments_json}".split()))
            elif block.HasField("tool_result"):
                found.append(result_line(block.tool_result))
    return found


def result_line(result: pb.ToolResult) -> str:
    status = short_name(pb.ToolStatus, result.status)
    return f"Result of {' '.join(result.tool_name.split())} ({status}): {_flat(result.content)}"


def fit(lines: Sequence[str], tokens: int) -> str:
    """Joins lines into a text of at most `tokens`.

    It shortens the longest lines, and if that is not enough, leaves lines out. The user's words are the last to go.
    """
    weighed = [(estimate_text(line), _USER_WEIGHT if line.startswith(USER) else 1) for line in lines]
    width = _LONGEST_LINE
    while width > _SHORTEST_LINE and sum(min(size, width * weight) + 1 for size, weight in weighed) > tokens:
        width = max(width * 3 // 4, _SHORTEST_LINE)
    costs = [min(size, width * weight) + 1 for size, weight in weighed]
    newest_first = range(len(lines) - 1, -1, -1)
    asks = [at for at in newest_first if lines[at].startswith(USER)]
    room = tokens if sum(costs) <= tokens else tokens - estimate_text(_GAP) - 1
    reserve = room // 3
    chosen: set[int] = set()
    # The first ask usually states the goal. The reserve is for the latest steps.
    for candidates, floor in ((asks[-1:], 0), (asks, reserve), (newest_first, 0)):
        for at in candidates:
            if at not in chosen:
                if room - costs[at] < floor:
                    break
                chosen.add(at)
                room -= costs[at]
    kept = [clip(lines[at], costs[at] - 1) for at in sorted(chosen)]
    return "\n".join(kept if len(kept) == len(lines) else [_GAP, *kept])


def _flat(blocks: Iterable[pb.Block]) -> str:
    """The text of some content, on one line."""
    return " ".join(" ".join(_words(block)[: _LONGEST_LINE * 16] for block in blocks).split())


def _words(block: pb.Block) -> str:
    match block.WhichOneof("kind"):
        case "image" | "blob":
            return "[attachment]"
        case "document":
            return documents.as_text(block.document)
    return block.text
