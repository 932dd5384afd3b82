"""What a `compacted` event does to the history that a model sees."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from turnwire import v1 as pb
from turnwire_server.session.content import calls_of, results_message, text_of
from turnwire_server.util.wording import short_name

SUMMARY_LABEL = "summary"
CONTEXT_LABEL = "context"
RECAP_LABEL = "cut_off_calls"
SCHEDULED_LABEL = "scheduled"
_WRITTEN_AFRESH = (CONTEXT_LABEL, RECAP_LABEL)
STUB_EXCERPT = 160
_STUB_END = "\n[The rest of this result was removed to save space.]"
_ANY_STUB_END = re.compile(
    r"\n\[The rest of (this result was removed to save space|result \d+ was removed\. \w+ has it)\.]\Z"
)
_WITHHELD = "[This is left out, because the model's provider refused it.]"
_WITHHELD_CALLS = "[The text of this reply and its calls' arguments are left out, because the provider refused them.]"


def apply(history: Sequence[pb.Message], compacted: pb.Compacted) -> list[pb.Message]:
    """The shortened history. Messages that do not change are shared with `history`, which is left as it is."""
    kept = [message for message in history if message.role != pb.ROLE_NOTE or message.label not in _WRITTEN_AFRESH]
    if compacted.summary:
        kept = [message for message in kept if not is_note(message, SUMMARY_LABEL)]
        cut = next((at for at, message in enumerate(kept) if _opens_tail(message, compacted)), len(kept))
        summary = pb.Message(role=pb.ROLE_NOTE, label=SUMMARY_LABEL, content=[pb.Block(text=compacted.summary)])
        pinned = [message for message in kept[:cut] if message.sequence == compacted.pinned_sequence]
        kept = [summary, *pinned, *kept[cut:]]
    if withheld := set(compacted.withheld_sequences):
        kept = [_emptied(each) if each.sequence in withheld and each.role != pb.ROLE_TOOL else each for each in kept]
    changes: dict[str, Callable[[pb.ToolResult], pb.ToolResult]] = {
        call_id: partial(stub, number=compacted.result_numbers.get(call_id, 0), reader=compacted.result_reader)
        for call_id in compacted.collapsed_call_ids
    }
    changes |= dict.fromkeys(compacted.withheld_call_ids, _blank)
    return [_shortened(message, changes) if message.role == pb.ROLE_TOOL else message for message in kept]


def is_note(message: pb.Message, label: str) -> bool:
    return message.role == pb.ROLE_NOTE and message.label == label


def newest_request(history: Sequence[pb.Message]) -> list[pb.Message]:
    """What the model is working on, if anything: a user's message, or the note of a turn that it scheduled."""
    return [each for each in history if each.role == pb.ROLE_USER or is_note(each, SCHEDULED_LABEL)][-1:]


def withheld_calls(history: Sequence[pb.Message], compacted: pb.Compacted) -> set[str]:
    """The ids of the calls whose arguments or results the event withholds."""
    sequences = set(compacted.withheld_sequences)
    emptied = (message for message in history if message.sequence in sequences)
    return {*compacted.withheld_call_ids, *(call.call_id for each in emptied for call in calls_of(each.content))}


def stub(result: pb.ToolResult, number: int = 0, reader: str = "") -> pb.ToolResult:
    """A result's opening words, and where the rest is. The stub of a stub is the same stub."""
    text = text_of(result.content, "\n")
    if len(text) < 2 * STUB_EXCERPT and (found := _ANY_STUB_END.search(text)) and found.start() <= STUB_EXCERPT:
        return _with_text(result, text)
    end = f"\n[The rest of result {number} was removed. {reader} has it.]" if number else _STUB_END
    return _with_text(result, text[:STUB_EXCERPT] + end)


def _blank(result: pb.ToolResult) -> pb.ToolResult:
    status = short_name(pb.ToolStatus, result.status)
    return _with_text(
        result, f"[This call ended {status}. The text of its result is left out: the provider refused it.]"
    )


def _with_text(result: pb.ToolResult, text: str) -> pb.ToolResult:
    return pb.ToolResult(
        call_id=result.call_id,
        tool_name=result.tool_name,
        status=result.status,
        repeat_of_call_id=result.repeat_of_call_id,
        internal=result.internal,
        content=[pb.Block(text=text)],
    )


def _opens_tail(message: pb.Message, compacted: pb.Compacted) -> bool:
    return message.role != pb.ROLE_TOOL and message.sequence >= compacted.first_kept_sequence


def _emptied(message: pb.Message) -> pb.Message:
    """A message without its words. It still shows which tools were called."""
    emptied = pb.Message()
    emptied.CopyFrom(message)
    calls = calls_of(message.content)
    # The first block of a late result says only how its call ended.
    del emptied.content[1 if is_note(message, "late_result") else 0 :]
    emptied.content.add(text=_WITHHELD_CALLS if calls else _WITHHELD)
    for call in calls:
        bare = pb.ToolCall(call_id=call.call_id, tool_name=call.tool_name, arguments_json="{}")
        bare.wrapper_name = call.wrapper_name
        emptied.content.add(tool_call=bare)
    return emptied


def _shortened(message: pb.Message, changes: Mapping[str, Callable[[pb.ToolResult], pb.ToolResult]]) -> pb.Message:
    results = [block.tool_result for block in message.content]
    if not any(result.call_id in changes for result in results):
        return message
    shorter = (changes[result.call_id](result) if result.call_id in changes else result for result in results)
    return results_message(shorter, message.sequence)
