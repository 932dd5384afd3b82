"""Where each value of a call's arguments first appears in its conversation, for whoever approves it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.expressions import exact
from turnwire_server.policy import whole_words
from turnwire_server.session.content import clip
from turnwire_server.session.record_pb2 import Passage

MAX_VALUES = 32
SHOWN_BYTES = 200
_SOURCES = {Passage.AUTHOR_USER: pb.VALUE_SOURCE_USER, Passage.AUTHOR_ATTACHMENT: pb.VALUE_SOURCE_ATTACHMENT}

Spellings = tuple[str, ...]


def values_of(arguments_json: str) -> list[tuple[pb.ValueOrigin, Spellings]]:
    """The texts and numbers in a call's arguments. Each argument has its turn, so that a long list hides no other."""
    try:
        arguments = exact.from_json(arguments_json)
    except ValueError:
        return []
    members = arguments.items() if isinstance(arguments, dict) else ()
    each_has = [list(islice(_leaves(name, value), MAX_VALUES)) for name, value in members]
    by_turn = sorted((turn, place) for place, leaves in enumerate(each_has) for turn in range(len(leaves)))
    return [each_has[place][turn] for turn, place in sorted(by_turn[:MAX_VALUES], key=lambda each: each[::-1])]


def _leaves(path: str, value: object) -> Iterator[tuple[pb.ValueOrigin, Spellings]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(f"{path}.{name}", inner)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _leaves(f"{path}[{index}]", inner)
    elif spellings := tuple(whole_words.spellings(value)):
        text = value if isinstance(value, str) else spellings[0]
        yield pb.ValueOrigin(argument=clip(path, SHOWN_BYTES), value=clip(text, SHOWN_BYTES)), spellings


class Search:
    """Looks for values in passages that it is given in order."""

    def __init__(self, values: Iterable[Spellings]) -> None:
        self.origins = {each: pb.ValueOrigin(source=pb.VALUE_SOURCE_NOWHERE) for each in values}

    def add(self, passage: Passage) -> None:
        is_users = passage.author == Passage.AUTHOR_USER
        text = whole_words.folded("\0".join(map(_unescaped, passage.texts)))
        for spellings, origin in self.origins.items():
            is_new = origin.source == pb.VALUE_SOURCE_NOWHERE
            if (is_new or is_users) and any(whole_words.has_whole(text, each) for each in spellings):
                origin.user_said |= is_users
                if is_new and passage.tool_names:
                    origin.source = pb.VALUE_SOURCE_RESULT
                    origin.tool_name, origin.call_id, origin.step = passage.tool_names[0], passage.call_id, passage.step
                elif is_new:
                    origin.source = _SOURCES[passage.author]


def _unescaped(text: str) -> str:
    """In JSON, a value at the start of a line follows the letter of `\\n`."""
    if "\\" in text:
        with suppress(ValueError):
            return f"{text}\0" + "\0".join(_strings(schemas.parse(text)))
    return text


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
    elif isinstance(value, str):
        yield value
