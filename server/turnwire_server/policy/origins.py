"""Where each value of a call's arguments first appears in its conversation, for whoever approves it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from turnwire import v1 as pb
from turnwire_server.expressions import exact
from turnwire_server.policy import whole_words
from turnwire_server.session.content import clip
from turnwire_server.session.record_pb2 import Passage

MAX_VALUES = 32
MAX_SECONDS = 3
"""Of CPU, for one search."""
SHOWN_BYTES = 200

Spellings = tuple[str, ...]


class OriginSearch:
    """Looks for the values of some calls in passages that it is given in order. All of it is work for a thread."""

    def __init__(self, arguments: Iterable[str]) -> None:
        self._values = {each: _values_of(each) for each in arguments}
        self._found = {spellings: pb.ValueOrigin() for values in self._values.values() for _, spellings in values}
        self._seconds_left: float = MAX_SECONDS

    def add(self, passages: Iterable[Passage]) -> None:
        """Raises TimeoutError."""
        deadline = time.thread_time() + self._seconds_left
        for passage in passages:
            text = whole_words.folded("\0".join(map(_unescaped, passage.texts)))
            is_users = passage.author == Passage.AUTHOR_USER
            for spellings, origin in self._found.items():
                if (is_users or not origin.source) and any(each in text for each in spellings):
                    if time.thread_time() > deadline:
                        raise TimeoutError
                    if is_users and whole_words.is_typed_in(passage, spellings):
                        origin.user_said = True
                        origin.source = origin.source or pb.VALUE_SOURCE_USER
                    elif not is_users and any(whole_words.has_whole(text, each) for each in spellings):
                        _note_first_place(origin, passage)
        self._seconds_left = deadline - time.thread_time()

    def origins(self, *, is_complete: bool) -> dict[str, list[pb.ValueOrigin]]:
        """By each call's arguments. A search that was cut short cannot say that a value is nowhere."""
        for values in self._values.values():
            for shown, spellings in values:
                shown.source = pb.VALUE_SOURCE_NOWHERE if is_complete else pb.VALUE_SOURCE_UNSPECIFIED
                shown.MergeFrom(self._found[spellings])
        return {each: [shown for shown, _ in values if shown.source] for each, values in self._values.items()}


def _note_first_place(origin: pb.ValueOrigin, passage: Passage) -> None:
    origin.source = pb.VALUE_SOURCE_RESULT if passage.tool_names else pb.VALUE_SOURCE_ATTACHMENT
    if passage.tool_names:
        origin.tool_name, origin.call_id, origin.step = passage.tool_names[0], passage.call_id, passage.step


def _values_of(arguments_json: str) -> list[tuple[pb.ValueOrigin, Spellings]]:
    """The texts and numbers in a call's arguments. Each argument has its turn, so that a long list hides no other."""
    try:
        arguments = exact.parse(arguments_json)
    except ValueError:
        return []
    members = arguments.items() if isinstance(arguments, dict) else ()
    each_has = [list(islice(_leaves(name, value), MAX_VALUES)) for name, value in members]
    by_turn = sorted((turn, place) for place, leaves in enumerate(each_has) for turn in range(len(leaves)))
    chosen = (each_has[place][turn] for turn, place in sorted(by_turn[:MAX_VALUES], key=lambda each: each[::-1]))
    return [
        (pb.ValueOrigin(argument=clip(path, SHOWN_BYTES), value=clip(text, SHOWN_BYTES)), tuple(spellings))
        for path, text in chosen
        if (spellings := whole_words.spellings(exact.number(text) if isinstance(text, exact.Digits) else text))
    ]


def _leaves(path: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(f"{path}.{name}", inner)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _leaves(f"{path}[{index}]", inner)
    elif isinstance(value, str) and value:
        yield path, value


def _unescaped(text: str) -> str:
    """In JSON, a value at the start of a line follows the letter of `\\n`."""
    if "\\" in text:
        with suppress(ValueError):
            return f"{text}\0" + "\0".join(leaf for _, leaf in _leaves("", exact.parse(text)))
    return text
