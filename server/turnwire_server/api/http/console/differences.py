"""What differs between two versions of an agent: setting by setting, line by line, and then word by word."""

import json
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from google.protobuf.json_format import MessageToDict

from turnwire import v1 as pb
from turnwire_server.util.wording import count

CONTEXT_LINES = 2
MAX_COMPARED = 2000
"""Lines or words, between the first difference and the last. More would take too long, and count as all changed."""
_WORD = re.compile(r"\w+|\s+|.")
Kind = Literal["kept", "removed", "added", "skipped"]


class Piece(NamedTuple):
    """Some words of a passage."""

    text: str
    is_changed: bool = False


class Passage(NamedTuple):
    """Lines that have one fate."""

    kind: Kind
    pieces: list[Piece]


class Setting(NamedTuple):
    """One setting, in both versions."""

    name: str
    is_changed: bool
    passages: list[Passage]


def differences(old: pb.AgentVersion, new: pb.AgentVersion) -> list[Setting]:
    """Every setting that either has. One that is the same in both is whole."""
    before, after = _settings(old), _settings(new)
    pairs = {name: (before.get(name, []), after.get(name, [])) for name in after | before}
    return [
        Setting(name, was != now, list(_passages(was, now)) if was != now else [_passage("kept", now)])
        for name, (was, now) in pairs.items()
    ]


def _settings(version: pb.AgentVersion) -> dict[str, list[str]]:
    settings = MessageToDict(version.agent, preserving_proto_field_name=True) | {"end_users": version.end_users}
    return {
        name: _lines(value)
        for name, value in (settings | {"extends": version.extends or None}).items()
        if value is not None
    }


def _lines(value: object) -> list[str]:
    if isinstance(value, list):
        return [line for each in value for line in _lines(each)]
    # An empty text is quoted, since it means something other than no text.
    return (value if value and isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)).split("\n")


def _passages(old: list[str], new: list[str]) -> Iterator[Passage]:
    for is_same, was, now in _stretches(old, new):
        if is_same and len(now) > 2 * CONTEXT_LINES + 1:
            yield _passage("kept", now[:CONTEXT_LINES])
            yield _passage("skipped", [count(len(now) - 2 * CONTEXT_LINES, "unchanged line")])
            yield _passage("kept", now[-CONTEXT_LINES:])
        elif is_same:
            yield _passage("kept", now)
        elif was and now:
            words = _stretches(_WORD.findall("\n".join(was)), _WORD.findall("\n".join(now)))
            yield Passage("removed", [Piece("".join(each), not same) for same, each, _ in words if each])
            yield Passage("added", [Piece("".join(each), not same) for same, _, each in words if each])
        else:
            yield _passage("removed", was) if was else _passage("added", now)


def _passage(kind: Kind, lines: Sequence[str]) -> Passage:
    return Passage(kind, [Piece("\n".join(lines))])


def _stretches(old: list[str], new: list[str]) -> list[tuple[bool, list[str], list[str]]]:
    """Both, cut into parts that are the same and parts that are not."""
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    was, now = old[start : len(old) - end], new[start : len(new) - end]
    middle = [(False, was, now)]
    if max(len(was), len(now)) <= MAX_COMPARED:
        codes = SequenceMatcher(None, was, now).get_opcodes()
        middle = [(tag == "equal", was[a:b], now[c:d]) for tag, a, b, c, d in codes]
    head, tail = old[:start], old[len(old) - end :]
    return [each for each in [(True, head, head), *middle, (True, tail, tail)] if each[1] or each[2]]


def _shared(old: list[str], new: list[str]) -> int:
    """How many items both begin with."""
    return next(
        (at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), min(len(old), len(new))
    )
