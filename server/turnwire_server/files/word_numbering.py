"""The numbers of a Word file's clauses and list items, which Word works out and does not save."""

import re
from collections import defaultdict
from typing import Any

from turnwire_server.files.word_styles import Styles, by_id, setting

_ROMAN = (
    *((1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc"), (50, "l"), (40, "xl")),
    *((10, "x"), (9, "ix"), (5, "v"), (4, "iv"), (1, "i")),
)


class Numbering:
    """Counts paragraphs, which it must be given in their order."""

    def __init__(self, numbering: Any, styles: Styles) -> None:
        self._styles = styles
        self._lists = by_id(numbering, "num", "numId")
        self._definitions = by_id(numbering, "abstractNum", "abstractNumId")
        self._counts: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._restarted: set[tuple[str, int]] = set()

    def label(self, paragraph: Any) -> str:
        """Such as "4.2 " or "- ". Empty if the paragraph is in no list."""
        list_id, depth = self._membership(paragraph)
        if (members := self._lists.get(list_id)) is None:
            return ""
        definition_id = self._definition_id(members)
        levels = by_id(self._definitions.get(definition_id), "lvl", "ilvl")
        overrides = by_id(members, "lvlOverride", "ilvl")
        for override in overrides.values():
            levels |= by_id(override, "lvl", "ilvl")
        level = levels.get(str(depth))
        counts = self._counts[definition_id]
        for above in range(depth):
            counts.setdefault(above, int(setting(levels.get(str(above)), "start") or 0))
        restart = setting(overrides.get(str(depth)), "startOverride")
        if restart and (list_id, depth) not in self._restarted:
            self._restarted.add((list_id, depth))
            counts[depth] = int(restart)
        else:
            counts[depth] = counts[depth] + 1 if depth in counts else int(restart or setting(level, "start") or 0)
        for below in [each for each in counts if each > depth and setting(levels.get(str(each)), "lvlRestart") != "0"]:
            del counts[below]
        if setting(level, "numFmt") == "bullet":
            return "  " * depth + "- "

        def counter(found: re.Match[str]) -> str:
            place = int(found[1]) - 1
            style = "decimal" if setting(level, "isLgl") else setting(levels.get(str(place)), "numFmt")
            return _formatted(counts.get(place, 1), style)

        label = re.sub("%([1-9])", counter, setting(level, "lvlText"))
        return label and f"{label} "

    def _membership(self, paragraph: Any) -> tuple[str, int]:
        """Its list and its depth there, either of which may come from its style."""
        list_id, depth = (self._styles.of_paragraph(paragraph, "pPr", "numPr", name) for name in ("numId", "ilvl"))
        return list_id, min(int(depth or 0), 8)

    def _definition_id(self, members: Any) -> str:
        """A definition may only point to a style, whose own list has the levels."""
        definition_id = setting(members, "abstractNumId")
        style_id = setting(self._definitions.get(definition_id), "numStyleLink")
        list_id = self._styles.setting(style_id, "pPr", "numPr", "numId")
        return setting(self._lists.get(list_id), "abstractNumId") or definition_id


def _formatted(number: int, style: str) -> str:
    if style == "none":
        return ""
    text = f"{number:02}" if style == "decimalZero" else str(number)
    if style.endswith("Letter") and 0 < number < 1000:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif style.endswith("Roman") and 0 < number < 4000:
        text = ""
        for value, letters in _ROMAN:
            times, number = divmod(number, value)
            text += letters * times
    return text.upper() if style.startswith("upper") else text
