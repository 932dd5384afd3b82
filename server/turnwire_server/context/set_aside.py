"""Leaves out of a history what a provider refuses: single messages, or as a last resort all before the live run."""

from collections.abc import Sequence

from turnwire import v1 as pb
from turnwire_server.context import summary
from turnwire_server.context.tokens import estimate, estimate_text
from turnwire_server.session.compacted import apply, is_note, newest_request
from turnwire_server.session.content import results_message
from turnwire_server.util.wording import short_name

_MAX_CALLS = 50
_EXPLANATION = (
    "The earlier conversation is left out, because the model's provider refused it. "
    "Ask the user for whatever you need from it."
)


def before_run(history: Sequence[pb.Message], run_sequence: int) -> list[pb.Message]:
    """What may be left out, with each result as a message: nothing of this run, nor from the user's newest on."""
    first_kept = _first_kept(history, run_sequence)
    earlier = []
    for message in apply(history, pb.Compacted()):
        if message.sequence >= first_kept or message.role == pb.ROLE_APP:
            continue
        if message.role == pb.ROLE_TOOL:
            earlier += [results_message([block.tool_result], message.sequence) for block in message.content]
        else:
            earlier.append(message)
    return earlier


def excerpt(messages: Sequence[pb.Message], part: range) -> list[pb.Message]:
    """A part of some messages. A call and its result need each other, so one that is outside comes emptied."""
    start, stop = part.start, part.stop
    while start and messages[start].role == pb.ROLE_TOOL:
        start -= 1
    while stop < len(messages) and messages[stop].role == pb.ROLE_TOOL:
        stop += 1
    return apply(messages[start:stop], _without([*messages[start : part.start], *messages[part.stop : stop]]))


def withhold(history: Sequence[pb.Message], refused: Sequence[pb.Message]) -> pb.Compacted:
    """A compaction that empties these messages, and changes no other."""
    compaction = _without(refused)
    compaction.tokens_before = estimate(history)
    compaction.tokens_after = estimate(apply(history, compaction))
    return compaction


def set_aside(history: Sequence[pb.Message], run_sequence: int, todos: Sequence[pb.Todo]) -> pb.Compacted | None:
    """A compaction that quotes nothing of what it removes, since any of that may be the cause. None if nothing goes."""
    if not (removed := before_run(history, run_sequence)):
        return None
    first_kept = _first_kept(history, run_sequence)
    text = summary.frame("\n".join([_EXPLANATION, *_calls_made(removed)]), todos)
    before = estimate(history)
    after = before - estimate(removed) + estimate_text(text)
    return pb.Compacted(
        summary=text, first_kept_sequence=first_kept, tokens_before=before, tokens_after=after, is_set_aside=True
    )


def _without(messages: Sequence[pb.Message]) -> pb.Compacted:
    return pb.Compacted(
        withheld_sequences=[each.sequence for each in messages if each.role != pb.ROLE_TOOL],
        withheld_call_ids=[each.content[0].tool_result.call_id for each in messages if each.role == pb.ROLE_TOOL],
    )


def _first_kept(history: Sequence[pb.Message], run_sequence: int) -> int:
    newest = [message.sequence for message in newest_request(history)]
    return min([run_sequence, *newest])


def _calls_made(messages: Sequence[pb.Message]) -> list[str]:
    """The model must know what it has already done, or it may do it again."""
    lines = []
    for message in messages:
        if is_note(message, "late_result"):
            lines.append(f"- {message.content[0].text.strip().removesuffix(':')}")
        elif message.role == pb.ROLE_TOOL:
            for block in message.content:
                status = short_name(pb.ToolStatus, block.tool_result.status)
                lines.append(f"- {block.tool_result.tool_name}: {status}")
    return ["Its latest tool calls, and how they ended:", *lines[-_MAX_CALLS:]] if lines else []
