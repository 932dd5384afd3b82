"""Finds a session's earlier results and attachments in its log, whole, and only as its model may see them."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from itertools import takewhile

from turnwire import v1 as pb
from turnwire_server.live.attempt import Attempt
from turnwire_server.live.journal import Journals
from turnwire_server.plugins import Block, Plugins
from turnwire_server.session import asides, documents, numbering
from turnwire_server.session.compacted import SUMMARY_LABEL, is_note
from turnwire_server.session.content import is_skipped_repeat, results_message
from turnwire_server.session.excerpts import whole_text
from turnwire_server.session.history_repair import paired
from turnwire_server.session.numbering import Place
from turnwire_server.session.state import SessionState
from turnwire_server.store.log import SessionRef
from turnwire_server.util import long_work


class Unreadable(Exception):
    """A result or an attachment cannot be had. The message tells the model why."""


async def transformed(plugins: Plugins, run: pb.RunInfo, history: list[pb.Message]) -> list[pb.Message]:
    """All that a model may be shown of a history. Raises `Block` if a hook says no."""
    for transform in plugins.hooks["transform_context"]:
        copies = deepcopy(history)
        answer = await plugins.gate(transform, run, copies, returns=list)
        messages = copies if answer is None else answer
        if not all(isinstance(each, pb.Message) for each in messages):
            raise Block("the hook transform_context gave something other than messages")
        history = paired(messages)
    return history


class EarlierResults:
    """What one call may read. Its methods raise `Unreadable`."""

    def __init__(self, journals: Journals, plugins: Plugins, attempt: Attempt, call_id: str) -> None:
        self.cut_numbers: set[int] = set()
        """Those that have been read, and are not whole."""
        ahead = takewhile(lambda call: call.id != call_id, attempt.run.calls.values())
        self._follows_other_calls = any(call.tool_name not in numbering.READING_TOOLS for call in ahead)
        self._journals = journals
        self._plugins = plugins
        # A workflow has no model, and its steps read each other's results.
        self._is_transformed = bool(plugins.hooks["transform_context"]) and attempt.info.kind != pb.RUN_KIND_WORKFLOW
        self._info = attempt.info
        self._key = attempt.journal.key
        self._state = attempt.state
        is_aside = attempt.info.source == pb.RUN_SOURCE_ASIDE
        self._copied_from = SessionRef(attempt.tenant, attempt.root_session_id) if is_aside else None
        self._original_state: SessionState | None = None

    async def number(self, n: int) -> int:
        """Counting back passes over what came of reading, so that a second try finds the same result."""
        count = numbering.count(self._state)
        if 0 < n <= count:
            return n
        if n < 0 and self._follows_other_calls:
            raise Unreadable(
                f"Result {n} is unclear, since this reply makes other calls first. Ask again in your next."
            )
        left = -n
        for number in range(count, 0, -1) if 0 < left <= count else ():
            _, place = await self._find(number)
            if not (left := left - (not place.is_reading)):
                return number
        known = f"They are numbered from 1 to {count}" if count else "No earlier step has given one"
        raise Unreadable(f"There is no result {n}. {known}.")

    async def result(self, n: int) -> str:
        number = await self.number(n)
        key, place = await self._find(number)
        unavailable = Unreadable(f"Result {number} is not available.")
        if not place.sequence:
            raise unavailable
        event = await self._event(key, place.sequence)
        message = event.message_added
        if message.HasField("late_result"):
            is_it = partial(_is_late_result, message.late_result.call_id)
            notes = [each for each in await self._shown_with(message) if is_it(each)]
            found = [note.content[1:] for note in notes]
        else:
            whole = message.content[place.block].tool_result if message.content else event.tool_ended.result
            if is_skipped_repeat(whole):  # It quotes only the start of the first.
                if first := numbering.by_call_id(self._state).get(whole.repeat_of_call_id):
                    return await self.result(first)
                raise Unreadable(f"Result {number} is a repeat that was not run. Give the number of the first.")
            if whole.truncated:
                self.cut_numbers.add(number)
            found = [list(each.content) for each in await self._shown_result(key, place, whole)]
        if not found:
            raise unavailable
        return await long_work.run(partial(whole_text, found[-1]), on_thread=True)

    async def document(self, name: str) -> str:
        """The latest attachment of that name."""
        key, state = self._key, self._state
        if name not in state.attachments and self._copied_from:
            key, state = self._copied_from, await self._original()
        if sequence := state.attachments.get(name):
            message = asides.as_note((await self._event(key, sequence)).message_added)
            for shown in reversed(await self._shown_with(message, is_own=key == self._key)):
                for block in shown.content if shown.role != pb.ROLE_APP else ():
                    if block.HasField("document") and block.document.name == name:
                        return await long_work.run(partial(documents.contents, block.document), on_thread=True)
        raise Unreadable(f"There is no attachment named {name[: documents.MAX_NAME_BYTES]!r}.")

    async def _find(self, number: int) -> tuple[SessionRef, Place]:
        """An aside's copy holds only excerpts and stubs, so it reads those results in the session that waits."""
        place = numbering.place_of(self._state, number)
        if place != Place() or self._copied_from is None:
            return self._key, place
        original = await self._original()
        if (ahead := number - numbering.count(original)) <= 0:
            return self._copied_from, numbering.place_of(original, number)
        open_step = numbering.places_of_step(original, original.run) if original.run else []
        return self._copied_from, open_step[ahead - 1] if ahead <= len(open_step) else Place()

    async def _original(self) -> SessionState:
        assert self._copied_from is not None
        self._original_state = self._original_state or (await self._journals.open(self._copied_from)).state
        return self._original_state

    async def _event(self, key: SessionRef, sequence: int) -> pb.Event:
        if not (page := await self._journals.log.read(key, sequence - 1, 1)):
            raise key.missing()
        return page[0].event

    async def _shown_result(self, key: SessionRef, place: Place, whole: pb.ToolResult) -> list[pb.ToolResult]:
        if not self._is_transformed:
            return [whole]
        history = self._history()
        for at, message in enumerate(history):
            results = _results_of([message])
            if any(each.call_id == whole.call_id for each in results):
                results = [whole if each.call_id == whole.call_id else each for each in results]
                history[at] = results_message(results, message.sequence)
                break
        else:
            reply = (await self._event(key, place.reply_sequence)).message_added
            _put_back(history, paired([reply, results_message([whole])]))
        shown = await self._transformed(history)
        return [each for each in _results_of(shown) if each.call_id == whole.call_id]

    async def _shown_with(self, whole: pb.Message, *, is_own: bool = True) -> list[pb.Message]:
        if not self._is_transformed:
            return [whole]
        history = self._history()
        if whole.HasField("late_result"):
            places = [at for at, each in enumerate(history) if _is_late_result(whole.late_result.call_id, each)]
        else:
            places = [at for at, each in enumerate(history) if is_own and each.sequence == whole.sequence]
        if places:
            history[places[-1]] = whole
        else:
            _put_back(history, [whole])
        return await self._transformed(history)

    def _history(self) -> list[pb.Message]:
        """As it was when the model made this call."""
        return self._state.history[: -1 if self._info.kind == pb.RUN_KIND_AGENT else None]

    async def _transformed(self, history: list[pb.Message]) -> list[pb.Message]:
        try:
            return await transformed(self._plugins, self._info, history)
        except Block as block:
            raise Unreadable(f"It is not available: {block}") from None


def _put_back(history: list[pb.Message], summarised: Sequence[pb.Message]) -> None:
    """A hook may judge by age, so they come before all that is left."""
    at = int(bool(history) and is_note(history[0], SUMMARY_LABEL))
    history[at:at] = summarised


def _results_of(history: Sequence[pb.Message]) -> list[pb.ToolResult]:
    return [block.tool_result for message in history if message.role == pb.ROLE_TOOL for block in message.content]


def _is_late_result(call_id: str, message: pb.Message) -> bool:
    return message.late_result.call_id == call_id
