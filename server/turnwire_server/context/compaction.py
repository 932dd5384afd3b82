"""Decides how to shorten a history: first by collapsing results, then by a summary.

Sizes here are estimates. The window and threshold are converted to that unit by what the provider reported.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from pydantic import Field

from turnwire import v1 as pb
from turnwire_server.context import summary, transcript
from turnwire_server.context.tokens import estimate, estimate_blocks, estimate_text
from turnwire_server.session.compacted import SUMMARY_LABEL, apply, is_note, newest_request, stub
from turnwire_server.util import long_work
from turnwire_server.util.settings import Settings

LARGE_WINDOW = 512_000
_MIN_SUMMARY_TOKENS = 150
_MAX_SUMMARY_TOKENS = 4000
_MAX_COLLAPSED = 1000
_PUT_BACK = 3
"""How many of the latest old results are kept whole, if they fit."""
_NAMED = 10
Sizes = dict[int, int]
"""The estimate for each message of a history, by its `id`."""


class CompactionSettings(Settings):
    """The config's `[compaction]`."""

    threshold: float = Field(0.75, ge=0.1, le=0.95)
    """The share of the window at which compaction starts."""
    large_window_threshold: float = Field(0.5, ge=0.1, le=0.95)
    """The same, for a window of 512,000 tokens or more."""


class Pointers(NamedTuple):
    """How a model is told to find the results that it no longer sees."""

    reader: str = ""
    numbers: Mapping[str, int] = {}
    """By call id."""

    def add_to(self, compacted: pb.Compacted, history: Sequence[pb.Message]) -> None:
        if not self.reader:
            return
        numbers = self.numbers
        compacted.result_numbers.update({id_: numbers[id_] for id_ in compacted.collapsed_call_ids if id_ in numbers})
        removed = _results(each for each in history if each.sequence < compacted.first_kept_sequence)
        if named := [f"{numbers[each.call_id]} ({each.tool_name})" for each in removed if each.call_id in numbers]:
            compacted.summary += f"\n\n{self.reader} has the earlier results. The latest: {', '.join(named[-_NAMED:])}."
        if named or compacted.result_numbers:
            compacted.result_reader = self.reader


def threshold(window: int, settings: CompactionSettings) -> int:
    """The size of input, in tokens, at which compaction starts for a model with this window."""
    return int(window * (settings.large_window_threshold if window >= LARGE_WINDOW else settings.threshold))


async def compact(
    history: Sequence[pb.Message],
    *,
    todos: Sequence[pb.Todo],
    pointers: Pointers,
    tokens: int,
    overhead: int,
    note_tokens: int,
    window: int,
    settings: CompactionSettings,
    force: bool,
    summarise: summary.Ask,
    summariser_window: int,
) -> pb.Compacted | None:
    """Works out how to shorten a history. Returns None if there is no need, or nothing to gain.

    `tokens` is the input's size as the provider counts it, and `overhead` the estimate for the prompt and tools.
    `note_tokens` is for the one context note that will take the place of the history's. With `force`, the threshold is
    ignored and each call aims at a third of what is left.
    """
    if not history or (not force and tokens < threshold(window, settings)):
        return None
    # With a window of a million tokens, each pass over the history takes long enough to stall other runs.
    sizes = await long_work.run(lambda: {id(message): estimate([message]) for message in history}, on_thread=True)
    size = max(overhead + sum(sizes[id(message)] for message in history), 1)
    # How many of the provider's tokens one estimated token stands for.
    scale = max(tokens / size, 0.25)
    limit = int(threshold(window, settings) / scale)
    ceiling = int(window * 0.95 / scale)
    messages = apply(history, pb.Compacted())
    pinned = newest_request(messages)
    fixed = overhead + note_tokens + sum(sizes[id(message)] for message in pinned)
    # The size to bring the rest down to: half the threshold in all, but more if the fixed part leaves too little.
    goal = max(limit // 2 - fixed, (limit - fixed) // 3, (ceiling - fixed) // 8, 0)
    # The most that the newest reply and its results may take, and still leave room for a summary.
    newest_room = ceiling - fixed - min(goal, _MAX_SUMMARY_TOKENS)
    if force:
        goal = min(goal, (size - fixed) // 3)
        newest_room = min(newest_room, (size - fixed) * 3 // 5)
    # Where little can be freed, a compaction at every step would cost more than it saves.
    least_gain = 1 if force or size > ceiling else limit // 10

    tail_room = min(limit // 5, goal // 2)
    split = await long_work.run(partial(_Split, messages, sizes, pinned, tail_room, newest_room), on_thread=True)
    compacted = await long_work.run(partial(split.collapse, goal), on_thread=True)
    left = await long_work.run(partial(split.size_after, compacted), on_thread=True)
    if left > goal and split.summary_gain(goal, todos) >= least_gain:
        summarised = await split.summarise(goal, todos, summarise, int(summariser_window / max(scale, 1)))
        if split.size_after(summarised) < left:
            compacted = summarised
            left = split.size_after(summarised)
    after = fixed + left
    if size - after < least_gain:
        return None
    pointers.add_to(compacted, messages)
    compacted.tokens_before = tokens
    compacted.tokens_after = int(after * tokens / size)
    return compacted


class _Split:
    """A history split in two: the old messages, which may be shortened, and the tail, which stays.

    The pinned message is the user's newest. It always stays, so sizes here leave it out.
    """

    def __init__(
        self, messages: list[pb.Message], sizes: Sizes, pinned: list[pb.Message], tail_tokens: int, newest_tokens: int
    ) -> None:
        self.messages = messages
        self.pinned = pinned
        self._sizes = sizes | dict.fromkeys(map(id, pinned), 0)
        groups = _groups(messages)
        # The model has yet to read the newest results, so they stay whole if they possibly can.
        replies = [at for at, group in enumerate(groups) if group[0].role == pb.ROLE_ASSISTANT]
        cut = replies[-1] if replies else len(groups)
        self.tail = [message for group in groups[cut:] for message in group]
        self.oversized: list[str] = []
        excess = self._size(self.tail) - newest_tokens
        for result in sorted(_results(self.tail), key=_saving, reverse=True):
            if excess > 0 and _saving(result) > 0:
                self.oversized.append(result.call_id)
                excess -= _saving(result)
        if excess > 0:
            cut = len(groups)
            self.tail = []
            self.oversized = []
        else:
            room = tail_tokens - self._size(self.tail)
            while cut and not is_note(groups[cut - 1][0], SUMMARY_LABEL):
                if (room := room - self._size(groups[cut - 1])) < 0:
                    break
                cut -= 1
                self.tail[:0] = groups[cut]
        self.old = [message for group in groups[:cut] for message in group]

    def size_after(self, compacted: pb.Compacted) -> int:
        return self._size(apply(self.messages, compacted))

    def collapse(self, goal: int) -> pb.Compacted:
        """Chooses the results to cut to a stub: old and repeated ones, except for the latest few that fit."""
        results = _results(self.messages)
        last_copy = {_content(result): result.call_id for result in results}
        todo_list = [result.call_id for result in results if result.tool_name == "todo"][-1:]
        old = {result.call_id for result in _results(self.old)}.difference(todo_list)
        unread = {result.call_id for result in _results(self.messages[-1:])}
        repeated = {result.call_id for result in results}.difference(last_copy.values(), unread)
        stale = (old | repeated).difference(self.oversized)
        chosen = [result for result in results if result.call_id in stale and _saving(result) > 0][:_MAX_COLLAPSED]
        call_ids = [result.call_id for result in chosen] + self.oversized
        room = goal - self.size_after(pb.Compacted(collapsed_call_ids=call_ids))
        for result in reversed(chosen[-_PUT_BACK:]):
            if result.call_id not in repeated and _saving(result) <= room:
                room -= _saving(result)
                call_ids.remove(result.call_id)
        return pb.Compacted(collapsed_call_ids=call_ids)

    def summary_gain(self, goal: int, todos: Sequence[pb.Todo]) -> int:
        """What a summary of the greatest length would free."""
        return self._size(self.old) - estimate_text(summary.frame("", todos)) - self._summary_tokens(goal)

    async def summarise(self, goal: int, todos: Sequence[pb.Todo], ask: summary.Ask, window: int) -> pb.Compacted:
        """Has the old messages summarised, and adds their last few results if there is room."""
        earlier = "".join(message.content[0].text for message in self.old if is_note(message, SUMMARY_LABEL))
        removed = [message for message in self.old if not is_note(message, SUMMARY_LABEL)]
        body = await summary.write(earlier, removed, self._summary_tokens(goal), ask, window)
        room = min(goal - self.size_after(self._with_summary(summary.frame(body, todos))), _MAX_SUMMARY_TOKENS)
        latest: list[str] = []
        for result in reversed(_results(removed)[-_PUT_BACK:]):
            line = transcript.result_line(result)
            if estimate_text(line) < room // 2:
                room -= estimate_text(line)
                latest.insert(0, line)
        return self._with_summary(summary.frame(body, todos, latest))

    def _summary_tokens(self, goal: int) -> int:
        return max(_MIN_SUMMARY_TOKENS, min(goal // 3, _MAX_SUMMARY_TOKENS))

    def _with_summary(self, text: str) -> pb.Compacted:
        first_kept = self.tail[0].sequence if self.tail else self.messages[-1].sequence + 1
        pinned = next((message.sequence for message in self.pinned if message.sequence < first_kept), 0)
        return pb.Compacted(
            summary=text, first_kept_sequence=first_kept, pinned_sequence=pinned, collapsed_call_ids=self.oversized
        )

    def _size(self, messages: Iterable[pb.Message]) -> int:
        return sum(self._sizes[id(each)] if id(each) in self._sizes else estimate([each]) for each in messages)


def _groups(messages: Iterable[pb.Message]) -> list[list[pb.Message]]:
    """Joins each reply with its tool results. A history may be cut only between groups."""
    groups: list[list[pb.Message]] = []
    for message in messages:
        if message.role == pb.ROLE_TOOL:
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def _results(messages: Iterable[pb.Message]) -> list[pb.ToolResult]:
    return [block.tool_result for message in messages if message.role == pb.ROLE_TOOL for block in message.content]


def _saving(result: pb.ToolResult) -> int:
    """The tokens that cutting a result to a stub would free."""
    return estimate_blocks(result.content) - estimate_blocks(stub(result).content)


def _content(result: pb.ToolResult) -> tuple[str | bytes, ...]:
    return (result.tool_name, *(block.SerializeToString() for block in result.content))
