"""A result's whole text, and the excerpt that a model gets in place of a long one.

The log has both. A session's state has only the excerpt, so it stays small however many long results there are.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from turnwire import v1 as pb
from turnwire_server.session import documents
from turnwire_server.session.bound_tools import BUILTIN, above_ceiling
from turnwire_server.session.record_pb2 import Excerpt, Record
from turnwire_server.session.state import Run

MAX_SHOWN_LENGTH = 100_000
MAX_STEP_LENGTH = 1 << 20
"""What a workflow's expressions can read."""
START_LENGTH = 6000
END_LENGTH = 2000
Holder = TypeVar("Holder", pb.ToolResult, pb.Message)


def is_text(block: pb.Block) -> bool:
    """Whether every model gets it as text."""
    return block.HasField("text") or (block.HasField("document") and not documents.is_pdf(block))


def whole_text(content: Iterable[pb.Block]) -> str:
    texts = (documents.contents(block.document) if block.HasField("document") else block.text for block in content)
    return "\n".join(filter(None, texts))


def excerpt_of(content: Iterable[pb.Block], number: int, run: Run) -> Excerpt | None:
    """What a model gets in place of this result. None if it is short enough to be shown whole."""
    text = whole_text(filter(is_text, content))
    if len(text) <= (MAX_STEP_LENGTH if run.info.kind == pb.RUN_KIND_WORKFLOW else MAX_SHOWN_LENGTH):
        return None
    # Where it can it cuts between lines, since half a row reads like a whole one with another value.
    start, end = text[:START_LENGTH], text[-END_LENGTH:]
    start = start[: start.rfind("\n", START_LENGTH // 2) + 1 or None]
    end = end[end.find("\n", 0, END_LENGTH // 2) + 1 :]
    size = f"{len(text):,} characters in {text.count(chr(10), 0, -1) + 1:,} lines"
    notice = f"This is result {number}. It has {size}, and its middle is not shown."
    if reader := run.plan.result_reader:
        notice += f" To read on, call {reader} with n={number} and offset={len(start)}, or with a text to match."
    code = run.tools.get("run_code")
    if code and code.source == BUILTIN and not (code.disallowed or above_ceiling(run.plan.agent, code.definition)):
        notice += f" To count or add up, call run_code, where result({number}) is all of its text."
    return Excerpt(start=start, notice=f"\n[{notice}]\n", end=end, length=len(text))


def shown_result(record: Record) -> pb.ToolResult:
    """The result of a `tool_ended`, as a model gets it."""
    result = record.event.tool_ended.result
    return _with_excerpt(result, [], result.content, record.excerpt) if record.HasField("excerpt") else result


def shown_message(record: Record) -> pb.Message:
    """A `message_added` as a model gets it. A late result has a heading, and a fork a message for each result."""
    message = record.event.message_added
    if not record.HasField("excerpt"):
        return message
    if message.role != pb.ROLE_TOOL:
        return _with_excerpt(message, message.content[:1], message.content[1:], record.excerpt)
    result = message.content[0].tool_result
    return _with_content(message, [pb.Block(tool_result=_with_excerpt(result, [], result.content, record.excerpt))])


def shown_event(record: Record) -> pb.Event:
    if not record.HasField("excerpt"):
        return record.event
    if record.event.HasField("tool_ended"):
        return pb.Event(sequence=record.event.sequence, tool_ended=pb.ToolEnded(result=shown_result(record)))
    return pb.Event(message_added=shown_message(record))


def for_display(content: Sequence[pb.Block]) -> str:
    """A result's text for a page, from an event as its readers get it."""
    text = "\n".join(filter(None, (block.text or block.blob.text_start for block in content)))
    if len(text) <= MAX_SHOWN_LENGTH and not any(block.blob.text_start for block in content):
        return text
    return f"{text[:MAX_SHOWN_LENGTH]}\n[The rest of this result is not shown here.]"


def _with_excerpt(whole: Holder, heading: list[pb.Block], content: Iterable[pb.Block], excerpt: Excerpt) -> Holder:
    files: list[pb.Block] = [block for block in content if not is_text(block)]
    return _with_content(whole, [*heading, pb.Block(text=excerpt.start + excerpt.notice + excerpt.end), *files])


def _with_content(whole: Holder, content: list[pb.Block]) -> Holder:
    """A copy would keep the memory of the content that it replaces."""
    fields: dict[str, Any] = {field.name: value for field, value in whole.ListFields()}
    fields["content"] = content
    return type(whole)(**fields)
