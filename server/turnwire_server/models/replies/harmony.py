"""Finds where a model has spilled Harmony, its internal format, into a reply, and picks the action. Pure."""

import hashlib
import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from turnwire import v1 as pb
from turnwire_server.models.adapters.json_members import members

TEMPERATURE_STEP = 0.05
MAX_USES = 2
"""Of each action, between two clean replies."""

_MARKER = r"\bto=functions\.[\w-]+"
_TOKEN_OR_MARKER = re.compile(rf"(?P<token><\|(?:start|end|channel|message|call|return)\|>)|{_MARKER}", re.ASCII)
_SECOND_MARKER = re.compile(_MARKER, re.ASCII)
_CHANNEL_WORD = re.compile(r"\b(?:analysis|commentary|final|assistant|user|system|developer|tool)+[ \t]*\Z", re.ASCII)
_GLITCH_WORD = "(?:changedFiles|RTLU|Jsii|Japgolly)"
_GLITCH_BEFORE = re.compile(rf"{_GLITCH_WORD}.{{0,16}}\Z", re.DOTALL)
_GLITCH_AFTER = re.compile(rf".{{0,16}}{_GLITCH_WORD}", re.DOTALL)
_CODE_WORD = re.compile(r"\bcode\b", re.ASCII)
_FAKE_RESULT = re.compile(r"\bcode_output\b|\bCell \d+:", re.ASCII)
_NON_LATIN_RUN = re.compile("[\u0370-\u1dff\u1f00-\u1fff\u3040-\ud7ff\uf900-\ufdff\U00020000-\U0003ffff]{2,}")
_NOT_WRITING = re.compile(rf"[\s\0]+|{_MARKER}", re.ASCII)
_NEAR = 32
_FAR = 200
_ASCII_SHARE = 0.85
_MIN_ASCII = 12
"""Fewer characters than this say nothing about a text's language."""

_FENCE = re.compile(r"[ \t>]*+(?:(?:[-*+]|\d+[.)]) +)?(`{3,}+(?!.*`)|~{3,}+)(.*)")
_BACKTICKS = re.compile("`+")
_JSON_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"?', re.DOTALL)


@dataclass(frozen=True, slots=True)
class Leak:
    """A leak that was found in a reply, and what is done about it."""

    audit: pb.LeakDetected
    kept: list[pb.Block]
    """What is left of the reply. Empty unless the action is "truncate"."""


@dataclass(frozen=True, slots=True)
class _BlockLeak:
    """The leak in one block of a reply."""

    surface: str
    signals: set[str]
    remainder: list[pb.Block] | None = None
    """What a cut would leave of the block, or None if it may not be cut."""
    tail: str = ""


def inspect(
    content: Sequence[pb.Block], truncatable: Mapping[str, Mapping[str, str]], truncations: int, retries: int
) -> Leak | None:
    """`truncatable` maps a tool's name to {argument: marker}. The counts are of actions taken since a clean reply."""
    for index, block in enumerate(content):
        if block_leak := _examine(block, truncatable):
            kept = [] if block_leak.remainder is None else _kept(content[:index], block_leak.remainder)
            cuttable = any(block.text.strip() or block.HasField("tool_call") for block in kept)
            if cuttable and truncations < MAX_USES:
                return Leak(_audit("truncate", block_leak, block_leak.tail + _all_text(content[index + 1 :])), kept)
            action = "retry" if not cuttable and retries < MAX_USES else "escalate"
            return Leak(_audit(action, block_leak, _all_text(content)), [])
    return None


def _all_text(blocks: Sequence[pb.Block]) -> str:
    return "".join(block.text or block.thinking or block.tool_call.arguments_json for block in blocks)


def _audit(action: str, block_leak: _BlockLeak, removed: str) -> pb.LeakDetected:
    return pb.LeakDetected(
        action=action,
        surface=block_leak.surface,
        signals=sorted(block_leak.signals),
        removed_length=len(removed),
        removed_sha256=hashlib.sha256(removed.encode(errors="replace")).hexdigest(),
    )


def _kept(clean: Sequence[pb.Block], remainder: list[pb.Block]) -> list[pb.Block]:
    """Providers tie reasoning to the items that follow it, so the group that is cut loses all its replay data."""
    group = max((index for index, block in enumerate(clean) if block.HasField("thinking")), default=len(clean))
    kept = list(clean[:group])
    for block in clean[group:]:
        if block.thinking or not block.HasField("thinking"):
            kept.append(pb.Block())
            kept[-1].CopyFrom(block)
            kept[-1].ClearField("replay_json")
    return kept + remainder


def _examine(block: pb.Block, truncatable: Mapping[str, Mapping[str, str]]) -> _BlockLeak | None:
    if block.HasField("tool_call"):
        return _examine_call(block.tool_call, truncatable.get(block.tool_call.tool_name, {}))
    cut, signals = _scan(block.text or block.thinking)
    if not signals:
        return None
    if block.thinking:
        return _BlockLeak("thinking", signals)
    clean = block.text[:cut].rstrip()
    return _BlockLeak("text", signals, [pb.Block(text=clean)] if clean else [], block.text[len(clean) :])


def _examine_call(call: pb.ToolCall, markers: Mapping[str, str]) -> _BlockLeak | None:
    raw = call.arguments_json
    # A leak can also land in the name, or break the JSON and stand outside any string.
    outside = _scan(call.tool_name)[1] | _scan(_JSON_STRING.sub('""', raw))[1]
    leaking = [(literal, *found) for literal in _JSON_STRING.finditer(raw) if (found := _scan(_decoded(literal)))[1]]
    signals = outside.union(*(signals for _, _, signals in leaking))
    if not signals:
        return None
    if len(leaking) == 1 and not outside and not call.truncated:
        literal, cut, _ = leaking[0]
        value = _decoded(literal)
        marker = _marker_for(literal, markers)
        if marker is not None and value[:cut].strip():
            encoded = json.dumps(value[:cut] + marker, ensure_ascii=False).encode(errors="backslashreplace").decode()
            arguments = raw[: literal.start()] + encoded + raw[literal.end() :]
            shortened = pb.ToolCall(call_id=call.call_id, tool_name=call.tool_name, arguments_json=arguments)
            shortened.wrapper_name = call.wrapper_name
            return _BlockLeak("arguments", signals, [pb.Block(tool_call=shortened)], value[cut:])
    return _BlockLeak("arguments", signals)


def _decoded(literal: re.Match[str]) -> str:
    if "\\" not in literal[1]:
        return literal[1]
    try:
        return str(json.loads(f'"{literal[1]}"', strict=False))
    except ValueError:
        return literal[1]


def _marker_for(literal: re.Match[str], markers: Mapping[str, str]) -> str | None:
    """The marker of the truncatable argument whose whole value this is."""
    try:
        places, end = members(literal.string)
    except ValueError:
        return None
    if literal.string[end:].strip():
        return None
    return next((marker for name, marker in markers.items() if places.get(name) == slice(*literal.span())), None)


def _scan(text: str) -> tuple[int, set[str]]:
    """Where the first leaking line starts, and all the signs that the text shows."""
    first = len(text)
    signals: set[str] = set()
    if "<|" in text or "to=functions." in text:
        prose = _Prose("\n".join(_without_code(text.split("\n"))))
        for candidate in _TOKEN_OR_MARKER.finditer(prose.text):
            if found := {"control_token"} if candidate["token"] else prose.second_signs(*candidate.span()):
                first = min(first, candidate.start())
                signals |= found
    return text.rfind("\n", 0, first) + 1, signals


class _Prose:
    """A text whose code is blanked out. Each marker costs a bounded amount of work."""

    def __init__(self, text: str) -> None:
        self.text = text

    def second_signs(self, start: int, end: int) -> set[str]:
        before = self.text[max(0, start - _NEAR) : start]
        after = self.text[end : end + _FAR]
        signs = {
            "channel_word": _CHANNEL_WORD.search(before),
            "glitch_word": _GLITCH_BEFORE.search(before) or _GLITCH_AFTER.match(after),
            "script_run": self._has_stray_script(start, end),
            "marker_cascade": _CODE_WORD.search(after) and _SECOND_MARKER.search(after),
            "fake_result": _FAKE_RESULT.search(after),
        }
        return {name for name, seen in signs.items() if seen}

    def _has_stray_script(self, start: int, end: int) -> bool:
        first = bisect_left(self._runs, start - _NEAR, key=lambda run: run[1])
        last = bisect_left(self._runs, end + _NEAR + 1, key=lambda run: run[0])
        if first >= last:
            return False
        # Only one run is set aside. Setting all near ones aside would make a short Korean answer look English.
        longest = max(stop - begin for begin, stop in self._runs[first:last])
        ascii_count, total = self._writing
        return ascii_count >= max(_MIN_ASCII, _ASCII_SHARE * (total - longest))

    @cached_property
    def _runs(self) -> list[tuple[int, int]]:
        return [run.span() for run in _NON_LATIN_RUN.finditer(self.text)]

    @cached_property
    def _writing(self) -> tuple[int, int]:
        """How many characters are ASCII, and how many there are, apart from space, code and markers."""
        writing = _NOT_WRITING.sub("", self.text)
        return len(writing.encode("ascii", errors="ignore")), len(writing)


def _without_code(lines: list[str]) -> Iterator[str]:
    """Code becomes NULs, so that every position stays where it was."""
    opened = ""
    for line in lines:
        fence = _FENCE.match(line)
        yield "\0" * len(line) if opened or fence else _without_inline_code(line)
        if fence and not opened:
            opened = fence[1]
        elif fence and fence[1].startswith(opened) and not fence[2].strip():
            opened = ""


def _without_inline_code(line: str) -> str:
    runs = list(_BACKTICKS.finditer(line))
    last_of_length = {len(run[0]): run for run in runs}
    pieces = []
    position = 0
    opening = None
    for run in runs:
        if opening is None:
            opening = None if last_of_length[len(run[0])] is run else run
        elif len(run[0]) == len(opening[0]):
            pieces += [line[position : opening.start()], "\0" * (run.end() - opening.start())]
            position = run.end()
            opening = None
    return "".join([*pieces, line[position:]])
