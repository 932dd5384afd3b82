"""A result's whole text, and the excerpt that a model gets in place of a long one."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from turnwire import v1 as pb
from turnwire_server.session import documents
from turnwire_server.session.record_pb2 import Excerpt, Plan

MAX_SHOWN_LENGTH = 100_000
START_LENGTH = 6000
END_LENGTH = 2000
Holder = TypeVar("Holder", pb.ToolResult, pb.Message)


def is_text(block: pb.Block) -> bool:
    """Whether every model gets it as text."""
    return block.HasField("text") or (block.HasField("document") and not documents.is_pdf(block))


def whole_text(content: Iterable[pb.Block]) -> str:
    texts = (documents.contents(block.document) if block.HasField("document") else block.text for block in content)
    return "\n".join(filter(None, texts))


def excerpt_of(content: Sequence[pb.Block], number: int, plan: Plan, limit: int = MAX_SHOWN_LENGTH) -> Excerpt | None:
    """None if the text is short enough to be shown whole."""
    if len(text := whole_text(filter(is_text, content))) <= limit:
        return None
    # Where it can it cuts between lines, since half a row reads like a whole one with another value.
    start, end = text[:START_LENGTH], text[-END_LENGTH:]
    start = start[: start.rfind("\n", START_LENGTH // 2) + 1 or None]
    end = end[end.find("\n", 0, END_LENGTH // 2) + 1 :]
    lines = text.count("\n") + (not text.endswith("\n"))
    notice = (
        f"This is result {number}. It has {len(text):,} characters in {lines:,} lines, and its middle is not shown."
    )
    if reader := plan.result_reader:
        notice += f" To read on, call {reader} with n={number} and offset={len(start)}, or with a text to match."
    if any(
        tool.definition.name == "run_code" and tool.source == "builtin" and not tool.disallowed for tool in plan.tools
    ):
        notice += f" To count or add up, call run_code, where result({number}) is all of its text."
    return Excerpt(start=start, notice=f"\n[{notice}]\n", end=end, length=len(text))


def shown(content: Iterable[pb.Block], excerpt: Excerpt) -> list[pb.Block]:
    files = [block for block in content if not is_text(block)]
    return [pb.Block(text=excerpt.start + excerpt.notice + excerpt.end), *files]


def shown_result(result: pb.ToolResult, excerpt: Excerpt) -> pb.ToolResult:
    return _with_content(result, shown(result.content, excerpt))


def shown_note(note: pb.Message, excerpt: Excerpt) -> pb.Message:
    """The same for a late result, whose first block is its heading."""
    return _with_content(note, [note.content[0], *shown(note.content[1:], excerpt)])


def _with_content(whole: Holder, content: list[pb.Block]) -> Holder:
    """A copy would keep the memory of the content that it replaces."""
    fields: dict[str, Any] = {field.name: value for field, value in whole.ListFields()}
    fields["content"] = content
    return type(whole)(**fields)
