"""The notes that tell the model what changes during a session: active skills, signals and unknown outcomes.

Notes are only ever appended, so that the provider's cache stays valid, and each holds only what has changed.
What the model already knows is read back from the earlier notes, so a note's wording is part of the stored format.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import orjson

from turnwire import v1 as pb
from turnwire_server.session.compacted import CONTEXT_LABEL, is_note

_SKILL = re.compile(r"The skill (?P<name>[^\n]+?) is (?P<status>active|active again|no longer active)\.(?:\n|\Z)")
_SIGNALS = "Facts from the application: "
_CHANGED_SIGNALS = "These facts from the application have changed, and null means that one no longer holds: "
_UNKNOWN_OUTCOMES = "An earlier call of each of these tools may or may not have taken effect: "
_NO_UNKNOWN_OUTCOMES = "The warning about earlier calls with an unknown outcome no longer applies."
_NOTHING_APPLIES = "The skills, signals and pending confirmations noted earlier no longer apply."
"""Only stores of format 1 have this one."""


@dataclass(slots=True)
class Situation:
    """What the model should know at a step."""

    skills: Mapping[str, str] = field(default_factory=dict)
    """The instructions of each active skill, by name."""
    signals: Mapping[str, str] = field(default_factory=dict)
    warning: str | None = ""
    """From `unknown_outcomes_warning`. None leaves the earlier one standing."""


def unknown_outcomes_warning(tool_names: Collection[str]) -> str:
    if not tool_names:
        return ""
    names = ", ".join(sorted(tool_names))
    return f"{_UNKNOWN_OUTCOMES}{names}. Check before you call one again; that call will wait for approval."


class EarlierNotes:
    """What the notes in a history have told the model so far."""

    def __init__(self, history: Iterable[pb.Message] = ()) -> None:
        self._instructions: dict[str, str] = {}
        self._active_skills: set[str] = set()
        self._signals: dict[str, str] = {}
        self._warning = ""
        for message in history:
            if is_note(message, CONTEXT_LABEL):
                for block in message.content:
                    self._read(block.text)

    def changes(self, now: Situation) -> list[pb.Block]:
        """The content of the note that brings the model up to date. Empty if it already is."""
        parts = [f"The skill {name} is no longer active." for name in sorted(self._active_skills - now.skills.keys())]
        for name, instructions in sorted(now.skills.items()):
            if self._instructions.get(name) != instructions:
                parts.append(f"The skill {name} is active.\n{instructions}")
            elif name not in self._active_skills:
                parts.append(f"The skill {name} is active again.\nFollow its instructions above.")
        names = {*self._signals, *now.signals}
        if changed := {key: now.signals.get(key) for key in names if now.signals.get(key) != self._signals.get(key)}:
            heading = _CHANGED_SIGNALS if self._signals else _SIGNALS
            parts.append(heading + orjson.dumps(changed, option=orjson.OPT_SORT_KEYS).decode())
        if now.warning not in (None, self._warning):
            parts.append(now.warning or _NO_UNKNOWN_OUTCOMES)
        return [pb.Block(text=part) for part in parts]

    def restated(self) -> list[pb.Block]:
        """The one note that says all that still holds, as is written after a compaction has removed the others."""
        skills = {name: self._instructions.get(name, "") for name in self._active_skills}
        return EarlierNotes().changes(Situation(skills, self._signals, self._warning))

    def _read(self, text: str) -> None:
        if skill := _SKILL.match(text):
            if skill["status"] == "active":
                self._instructions[skill["name"]] = text[skill.end() :]
            if skill["status"] == "no longer active":
                self._active_skills.discard(skill["name"])
            else:
                self._active_skills.add(skill["name"])
        elif text.startswith(_SIGNALS):
            # In format 1, other text may follow the JSON.
            self._signals, _ = json.JSONDecoder().raw_decode(text, len(_SIGNALS))
        elif text.startswith(_CHANGED_SIGNALS):
            merged = self._signals | json.loads(text.removeprefix(_CHANGED_SIGNALS))
            self._signals = {key: value for key, value in merged.items() if value is not None}
        elif text.startswith(_UNKNOWN_OUTCOMES):
            self._warning = text
        elif text == _NO_UNKNOWN_OUTCOMES:
            self._warning = ""
        elif text == _NOTHING_APPLIES:
            self._active_skills.clear()
            self._signals.clear()
            self._warning = ""
