"""What the user has said that the live run's model has yet to read. Whoever approves its calls must see that."""

from collections.abc import Sequence
from copy import copy

from turnwire import v1 as pb
from turnwire_server.session import asides
from turnwire_server.session.content import clip, text_of
from turnwire_server.session.state import Run, SessionState

MAX_MESSAGES = 10
MAX_BYTES = 2048


def said_since(state: SessionState) -> list[str]:
    """It may have come as a follow-up, as an aside, or as a run that is queued."""
    unread: list[tuple[int, Sequence[pb.Block]]] = []
    unread += [(state.input_sequences[id_], each.content) for id_, each in state.inputs.items()]
    unread += [(each.sequence, each.content[1:]) for each in state.held_back if asides.is_from_user(each)]
    unread += [(run.info.after_sequence + 1, run.plan.input) for run in state.queue if _has_words(run)]
    return [_shown(content) for _, content in sorted(unread, key=lambda each: each[0])[-MAX_MESSAGES:]]


def with_words(approval: pb.Approval, said: Sequence[str]) -> pb.Approval:
    """A copy, since readers share the event that holds it."""
    approval = copy(approval)
    approval.said_since[:] = said
    return approval


def _has_words(run: Run) -> bool:
    return bool(run.plan.input) and not run.is_later_start


def _shown(content: Sequence[pb.Block]) -> str:
    """A long message keeps its end too, where "but do not pay" may be."""
    text = text_of(content, "\n") or "[A file, with no words.]"
    if len(text) <= MAX_BYTES and clip(text, MAX_BYTES) == text:
        return text
    half = MAX_BYTES // 2 - 4
    return f"{clip(text[:half], half)} […] {clip(text[-half:][::-1], half)[::-1]}"
