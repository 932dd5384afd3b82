"""The settings in a Word file's XML, and those that its styles hand down."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from docx.oxml.ns import qn

_MAX_STYLE_DEPTH = 20


def setting(element: Any, *path: str) -> str:
    """The value of the element at this path of names. Empty if there is none."""
    found = None if element is None else element.find("/".join(qn(f"w:{name}") for name in path))
    return "" if found is None else str(found.get(qn("w:val"), "true"))


def by_id(parent: Any, name: str, key: str) -> dict[str, Any]:
    return {} if parent is None else {each.get(qn(f"w:{key}")): each for each in parent.iterfind(qn(f"w:{name}"))}


class Styles:
    """A file's styles, each of which may be based on another."""

    def __init__(self, root: Any) -> None:
        self._styles = by_id(root, "style", "styleId")
        self.setting = cache(self._setting)

    def of_paragraph(self, paragraph: Any, *path: str) -> str:
        return setting(paragraph, *path) or self.setting(setting(paragraph, "pPr", "pStyle"), *path)

    def of_run(self, run: Any) -> dict[str, str]:
        """How the run's text is drawn, as far as that changes what it says."""
        paragraph = next(run.iterancestors(qn("w:p")), None)
        own, outer = setting(run, "rPr", "rStyle"), setting(paragraph, "pPr", "pStyle")
        return {
            name: setting(run, "rPr", name) or self.setting(own, "rPr", name) or self.setting(outer, "rPr", name)
            for name in ("vanish", "strike", "dstrike", "vertAlign")
        }

    def _setting(self, style_id: str, *path: str) -> str:
        return next(filter(None, (setting(style, *path) for style in self._lineage(style_id))), "")

    def _lineage(self, style_id: str) -> Iterator[Any]:
        for _ in range(_MAX_STYLE_DEPTH):
            if (style := self._styles.get(style_id)) is None:
                return
            yield style
            style_id = setting(style, "basedOn")
