"""Expands `@file:path[:a-b]` and `@folder:path` in a user's input, and warns of references that stay text."""

import os
import re
from collections import deque
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path

from turnwire import v1 as pb
from turnwire_server.context.tokens import clip, estimate_text
from turnwire_server.session.documents import contents
from turnwire_server.util.folders import Unreadable, is_private, located, read_inside

MAX_REFERENCES = 32
MAX_ENTRIES = 500
MAX_SEARCHED_CHARACTERS = 8_000_000
SPARE_TOKENS = 256
"""How far past its cut a file is read, so that `redact` sees the whole of a match that the cut would split."""
_REFERENCE = re.compile(r'@(?<![A-Za-z0-9_]@)(file|folder):("[^"\n]{1,1024}"(?::\d+(?:-\d+)?)?|\S{1,1024})')
# The kinds that other programs expand. A decorator goes on with a call, an attribute or a definition.
_UNSUPPORTED = re.compile(
    r"@(?<![\w.+-]@)((?:url|git):(?=\S)|(?:diff|staged)(?![\w(/@-]|\.\w|\r?\n\s*(?:@|def |async |class )))", re.ASCII
)
_RANGE = re.compile(r"(.+):(\d{1,12})(?:-(\d{1,12}))?")
_CUT = "\n[Cut short.]"

Loaded = Mapping[str, pb.Block | Unreadable]
"""The named files that are not UTF-8 text, by path."""


def named_files(text: str) -> list[str]:
    """The paths that `expand` will read."""
    targets = (target for kind, target in _references(text)[:MAX_REFERENCES] if kind == "file")
    return list(dict.fromkeys(map(_path, targets)))


def expand(
    text: str,
    workspace: Path | None,
    token_budget: int,
    loaded: Loaded | None = None,
    redact: Callable[[str], str] = str,
) -> tuple[str, list[str]]:
    """Returns the text that the references stand for, within the budget, and the problems that were met.

    References inside that text are not expanded.
    """
    references = _references(text)
    problems = [
        f"@{kind} stays as text, because only @file: and @folder: are expanded"
        for kind in dict.fromkeys(_UNSUPPORTED.findall(text))
    ]
    if workspace is None:
        kinds = dict.fromkeys(kind for kind, _ in references)
        return "", problems + [f"@{kind}: stays as text, because the agent has no workspace" for kind in kinds]
    sections = []
    for kind, target in references[:MAX_REFERENCES]:
        label = f"@{kind}:{target}"
        opening = f"--- {label} ---\n"
        closing = f"\n--- end of {label} ---"
        room = token_budget - estimate_text(f"{opening}{_CUT}{closing}\n\n")
        if room <= 0:
            problems.append(f"{label}: left out, because references may fill only half of the window")
            continue
        try:
            if kind == "file":
                content = _file(workspace, target, room + SPARE_TOKENS, loaded or {})
            else:
                content = _listing(workspace, target.strip('"'))
        except Unreadable as error:
            problems.append(f"{label}: {error}")
            content = clip(f"[Not included: {error}]", room)
        has_more = len(content) > (most := (room + SPARE_TOKENS) * 4)
        content = redact(content[:most])
        if has_more:  # Marks may be shorter than their matches, and must not bring the spare end within the room.
            room = max(min(room, estimate_text(content) - SPARE_TOKENS), 0)
        if has_more or estimate_text(content) > room:
            problems.append(f"{label}: cut short, because references may fill only half of the window")
            content = clip(content, room) + _CUT
        sections.append(opening + content.removesuffix("\n") + closing)
        token_budget -= estimate_text(sections[-1] + "\n\n")
    if len(references) > MAX_REFERENCES:
        problems.append(f"only the first {MAX_REFERENCES} of {len(references)} references were expanded")
    return "\n\n".join(sections), problems


def _references(text: str) -> list[tuple[str, str]]:
    found = (match.groups() for match in _REFERENCE.finditer(text))
    return list(dict.fromkeys((kind, _without_punctuation(target)) for kind, target in found))


def _path(target: str) -> str:
    return (ranged[1] if (ranged := _RANGE.fullmatch(target)) else target).strip('"')


def _without_punctuation(target: str) -> str:
    """Drop what ends the sentence or the quotation, but not the dots of `.` and `..`."""
    path = target.rstrip(",;:!?)]}'`" if target.startswith('"') else ",;:!?)]}'`\"")
    return path if path.rpartition("/")[2] in (".", "..") else path.rstrip(".,;:!?)]}'`") or target


def _file(workspace: Path, target: str, tokens: int, loaded: Loaded) -> str:
    """The start of a file, or the lines that a range after its path names."""
    if not (ranged := _RANGE.fullmatch(target)):
        return _start_of(workspace, _path(target), tokens * 4 + 1, loaded)
    first = int(ranged[2])
    last = int(ranged[3] or ranged[2])
    if not 1 <= first <= last:
        raise Unreadable("lines count from 1, and a range must not run backwards")
    text = _start_of(workspace, _path(target), MAX_SEARCHED_CHARACTERS + 1, loaded)
    lines = text.removesuffix("\n").split("\n", last)
    if len(text) > MAX_SEARCHED_CHARACTERS and len(lines) <= last:
        raise Unreadable(f"a range must lie within the first {MAX_SEARCHED_CHARACTERS:,} characters")
    if first > len(lines):
        raise Unreadable(f"the file ends at line {len(lines)}")
    return "\n".join(lines[first - 1 : last])


def _start_of(workspace: Path, path: str, characters: int, loaded: Loaded) -> str:
    if (file := loaded.get(path)) is None:
        return read_inside(workspace, path, characters)
    if isinstance(file, Unreadable):
        raise file
    return contents(file.document)[:characters] if file.HasField("document") else "[This image is attached below.]"


def _listing(workspace: Path, name: str) -> str:
    """Paths below a folder, the nearest first. Private entries are left out, and links are not followed."""
    paths: list[str] = []
    with located(workspace, name) as top:
        waiting = deque([""])
        while waiting and len(paths) <= MAX_ENTRIES:
            folder = waiting.popleft()
            with os.scandir(top / folder) as entries:
                shown = islice((entry for entry in entries if not is_private(entry.name)), MAX_ENTRIES + 1)
                for entry in sorted(shown, key=lambda entry: entry.name):
                    is_folder = entry.is_dir(follow_symlinks=False)
                    paths.append(folder + entry.name + "/" * is_folder)
                    if is_folder and os.access(entry, os.R_OK | os.X_OK):
                        waiting.append(paths[-1])
    listing = "\n".join(sorted(paths[:MAX_ENTRIES])).encode(errors="replace").decode()
    return listing + (f"\n[Only {MAX_ENTRIES} entries are shown.]" if len(paths) > MAX_ENTRIES else "")
