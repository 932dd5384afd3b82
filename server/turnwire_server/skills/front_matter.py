"""The front matter of a SKILL.md, read as its author meant it. Many public skills are not quite valid YAML."""

import re
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from turnwire_server.util.errors import ConfigError

FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_ENTRY = re.compile(r"""^["']?(\w[\w .-]*?)["']?[ \t]*[:：](.*(?:\n(?:[ \t#-].*)?$)*)""", re.MULTILINE)
"""A key at the start of a line, and its value with the lines that continue it."""
_TEXT_WITH_HASH = re.compile(r"""[ \t]*[^\s"'>|#].* #\S""")
"""YAML would take the end of "Fixes issue #12" for a comment."""


@dataclass(frozen=True)
class _Entry:
    """A key and its value, as they are written."""

    key: str
    text: str
    line: int


class FrontMatter:
    """The values of the `known` keys, at the top level or under `metadata`, however those keys are spelled."""

    def __init__(self, path: Path, text: str, known: Collection[str]) -> None:
        if not (parts := FRONT_MATTER.match(text)):
            raise ConfigError(f"{path}: it must begin with YAML front matter between two lines of ---")
        self.body = text[parts.end() :]
        self.values: dict[str, object] = {}
        self.warnings: list[str] = []
        self._path = path
        self._known = {bare_key(key): key for key in known}
        self._lines: dict[str, int] = {}
        self._unknown: list[_Entry] = []
        self._read(parts[1], _yaml(parts[1]), first_line=text.count("\n", 0, parts.start(1)) + 1)
        self._warn_of_near_misses()

    def place(self, key: str) -> str:
        """The file, and the key's line if it has one."""
        return f"{self._path}:{self._lines[key]}" if key in self._lines else str(self._path)

    def _read(self, text: str, whole: object, first_line: int, *, in_metadata: bool = False) -> None:
        """Takes the values from `whole`, YAML's reading of the text. If it has none, each entry is read by itself."""
        entries = list(_entries(text, first_line))
        if isinstance(whole, dict):
            written = {entry.key for entry in entries}
            entries += [_Entry(key, "", first_line) for key in whole if key not in written]
        elif not in_metadata:
            self._check_for_stray_lines(text, first_line)
        parsed = whole if isinstance(whole, dict) else {}
        seen = set()
        # The top level comes last, so that it overrides `metadata`.
        for entry in sorted(entries, key=lambda entry: bare_key(entry.key) != "metadata"):
            key = self._known.get(bare_key(entry.key))
            if bare_key(entry.key) == "metadata" and not in_metadata:
                self._read_metadata(entry, parsed.get(entry.key))
            elif key is None:
                self._unknown.append(entry)
            elif not (in_metadata and key == "name"):
                if key in seen:
                    self.warnings.append(f"{self._path}:{entry.line}: {key} is given twice, and only this one counts")
                seen.add(key)
                self._lines[key] = entry.line
                self.values[key] = self._value(key, entry, parsed.get(entry.key))

    def _read_metadata(self, entry: _Entry, parsed: object) -> None:
        below = textwrap.dedent(re.sub(r"(?m)^#.*", "", entry.text.partition("\n")[2]))
        whole = parsed or _yaml(entry.text)
        self._read(below, whole, entry.line + 1 if below else entry.line, in_metadata=True)

    def _value(self, key: str, entry: _Entry, parsed: object) -> object:
        as_written = " ".join(re.sub(r"(?m)^#.*|\A[ \t]*[>|][+-]?$", "", entry.text).split())
        if parsed is None and isinstance(alone := _yaml(f"key: {entry.text}".replace("\t", "  ")), dict):
            parsed = alone["key"]
        if key == "description" and (not isinstance(parsed, str) or _TEXT_WITH_HASH.match(entry.text)):
            return as_written
        if parsed is None and as_written.startswith(("[", "{", '"', "'", "- ")):
            raise ConfigError(f"{self.place(key)}: {key} is not valid YAML; check its brackets and quotes")
        return as_written if parsed is None else parsed

    def _check_for_stray_lines(self, text: str, first_line: int) -> None:
        without_entries = _ENTRY.sub(lambda entry: "\n" * entry[0].count("\n"), text)
        for number, line in enumerate(without_entries.split("\n"), first_line):
            if line.strip() and not line.lstrip().startswith("#"):
                raise ConfigError(f"{self._path}:{number}: the front matter must hold keys, as in `description: ...`")

    def _warn_of_near_misses(self) -> None:
        # `written_locks` finds a misspelt allowed-tools.
        missing = [bare for bare, key in self._known.items() if key not in (*self.values, "allowed-tools")]
        for entry in self._unknown:
            for meant in get_close_matches(bare_key(entry.key), missing, n=1, cutoff=0.85):
                advice = f"did you mean {self._known[meant]}?"
                self.warnings.append(f"{self._path}:{entry.line}: the key {entry.key} is ignored; {advice}")


def _entries(text: str, first_line: int) -> Iterator[_Entry]:
    line = first_line
    position = 0
    for entry in _ENTRY.finditer(text):
        line += text.count("\n", position, entry.start())
        position = entry.start()
        yield _Entry(entry[1], entry[2], line)


def bare_key(key: str) -> str:
    """The same for allowed-tools, allowed_tools and allowedTools."""
    return re.sub(r"[-_ ]", "", key).lower()


def _yaml(text: str) -> object:
    """None if the text is not valid YAML."""
    import yaml  # Slow to import, and most runs have no skills.

    try:
        # This loader makes only strings, lists and mappings, so keywords such as `no` and `404` stay words.
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return None
