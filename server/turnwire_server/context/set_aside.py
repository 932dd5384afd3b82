"""The last resort for a history that a provider refuses even when summarised: leave out all before the live run."""

from collections.abc import Sequence

from turnwire import v1 as pb
from turnwire_server.context import summary
from turnwire_server.context.tokens import estimate, estimate_text
from turnwire_server.session.compacted import CONTEXT_LABEL, is_note
from turnwire_server.util.wording import short_name

_MAX_CALLS = 50
_EXPLANATION = (
    "The earlier conversation is left out, because the model's provider refused it. "
    "Ask the user for whatever you need from it."
)


def set_aside(history: Sequence[pb.Message], run_sequence: int, todos: Sequence[pb.Todo]) -> pb.Compacted | None:
    """A compaction that quotes nothing of what it removes, since any of that may be the cause. None if nothing goes.

    It keeps the run that began at `run_sequence`, and all from the user's newest message on.
    """
    newest = [message.sequence for message in history if message.role == pb.ROLE_USER][-1:]
    first_kept = min([run_sequence, *newest])
    removed = [
        message
        for message in history
        if message.sequence < first_kept and message.role != pb.ROLE_APP and not is_note(message, CONTEXT_LABEL)
    ]
    if not removed:
        return None
    text = summary.frame("\n".join([_EXPLANATION, *_calls_made(removed)]), todos)
    before = estimate(history)
    after = before - estimate(removed) + estimate_text(text)
    return pb.Compacted(summary=text, first_kept_sequence=first_kept, tokens_before=before, tokens_after=after)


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
