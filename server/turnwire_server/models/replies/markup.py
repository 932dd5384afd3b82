"""Markup that a server has failed to take out of a model's text: `<think>` tags, and calls written as text."""

import re
from dataclasses import replace
from typing import Literal

import orjson

from turnwire import v1 as pb
from turnwire_server.models.adapters.stream_parser import CLOSE_TAG, OPEN_TAG, is_object
from turnwire_server.models.interface import BlockKind, Listener, ModelRequest, Reply

CALL_REMINDER = (
    "No tool was called: your reply held a call as plain text, and text is never run. "
    "Make the call properly, or answer without it."
)

_OPENS_A_CALL = (
    r"(?:<(?:function[= ]|function_calls>|invoke name=|(?:\w+:)?tool_calls?>|\|python_tag\|>"
    r"|[|\uff5c]\s?(?:tool.calls?.(?:section.)?begin|DSML))|\[TOOL_CALLS\])"
)
_STARTS_WITH_CALL = re.compile(rf"\s*{_OPENS_A_CALL}")
_LINE_WITH_CALL = re.compile(rf"^{_OPENS_A_CALL}", re.MULTILINE)


class ThinkTagListener:
    """Passes on text that begins with `<think>` as thinking, up to `</think>`. It holds back what may be a tag."""

    def __init__(self, listener: Listener, *, is_opened: bool = False) -> None:
        """If the prompt `is_opened` with the tag, text is thinking from its start, unless thinking comes apart."""
        self.report = listener.report
        self.read_on_ticks = listener.read_on_ticks
        self._listener = listener
        self._is_opened = is_opened
        self._place: Literal["start", "thinking", "gap", "answer"] = "start"
        self._held = ""
        self._block = 0

    def delta(self, kind: BlockKind, block: int, text: str, tool_name: str = "") -> None:
        if self._place == "answer" or kind != "text":
            self._is_opened &= kind != "thinking"
            self._listener.delta(kind, block, text, tool_name)
            return
        self._block = block
        self._held += text
        if self._place == "start":
            self._read_start()
        if self._place == "thinking":
            self._read_thinking()
        if self._place == "gap":
            self._held = self._held.lstrip()
            if self._held:
                self._place = "answer"
                self.flush()

    def flush(self) -> None:
        """Pass on whatever is held back."""
        if self._held:
            self._listener.delta("thinking" if self._place == "thinking" else "text", self._block, self._held)
            self._held = ""

    def _read_start(self) -> None:
        start = self._held.lstrip()
        if start.startswith(OPEN_TAG):
            self._place = "thinking"
            self._held = start.removeprefix(OPEN_TAG)
        elif OPEN_TAG.startswith(start):
            return
        elif self._is_opened:
            self._place = "thinking"
        else:
            self._place = "answer"
            self.flush()

    def _read_thinking(self) -> None:
        thought, closed, rest = self._held.partition(CLOSE_TAG)
        if not closed and (last := thought.rfind("<")) >= 0 and CLOSE_TAG.startswith(thought[last:]):
            rest = thought[last:]
            thought = thought[:last]
        self._held = thought
        self.flush()
        self._held = rest
        if closed:
            self._place = "gap"


def with_opening_tag(reply: Reply, *, is_certain: bool) -> Reply:
    """The reply, with the `<think>` that its prompt ended with. If that is not certain, a lone closer shows it."""
    if not (reply.content and reply.content[0].text) or any(block.HasField("thinking") for block in reply.content):
        return reply
    before, closed, after = reply.content[0].text.partition(CLOSE_TAG)
    if OPEN_TAG in before and (not is_certain or before.lstrip().startswith(OPEN_TAG)):
        return reply
    if closed:
        began_thinking = is_certain or (bool(after.strip()) and not _only_quotes_the_tag(before, after))
    else:
        began_thinking = is_certain and reply.stop == pb.MODEL_STOP_LENGTH
    opened = pb.Block(text=OPEN_TAG + reply.content[0].text)
    return replace(reply, content=[opened, *reply.content[1:]]) if began_thinking else reply


def _only_quotes_the_tag(before: str, after: str) -> bool:
    in_a_sentence = before.endswith((" ", "'", "(")) or any(before.count(mark) % 2 for mark in '"`')
    return before.count("```") % 2 == 1 or (in_a_sentence and not after.startswith("\n"))


def with_think_tags_read(reply: Reply) -> Reply:
    """The reply, with a leading `<think>` section of its text as a thinking block."""
    first = next((index for index, block in enumerate(reply.content) if block.text), None)
    if first is None or not (text := reply.content[first].text.lstrip()).startswith(OPEN_TAG):
        return reply
    thought, _, answer = text.removeprefix(OPEN_TAG).partition(CLOSE_TAG)
    blocks = [pb.Block(thinking=thought, replay_json='{"field":"content"}')] if thought.strip() else []
    if answer.strip():
        blocks.append(pb.Block(text=answer.lstrip()))
    return replace(reply, content=[*reply.content[:first], *blocks, *reply.content[first + 1 :]])


def with_call_reminder(reply: Reply, request: ModelRequest) -> Reply:
    """The reply, with a reminder if it is a call in text. That may be a quotation, so it is never run."""
    if reply.stop != pb.MODEL_STOP_END or reply.reminder or not request.tools:
        return reply
    text = "".join(block.text for block in reply.content).strip()
    ends_with_call = text.endswith(">") and _LINE_WITH_CALL.search(text)
    if _STARTS_WITH_CALL.match(text) or ends_with_call or _is_json_call(text, request):
        return replace(reply, reminder=CALL_REMINDER)
    return reply


def _is_json_call(text: str, request: ModelRequest) -> bool:
    if request.output_schema_json or not text.startswith("{") or not is_object(text):
        return False
    call = orjson.loads(text)
    has_form = call.keys() - {"type"} in ({"name", "arguments"}, {"name", "parameters"})
    return has_form and any(tool.name == call["name"] for tool in request.tools)
