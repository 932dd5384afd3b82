"""The notes that tell the model what changes during a session: active skills and signals.

Notes are only ever appended, so that the provider's cache stays valid, and each holds only what has changed.
"""

from collections.abc import Mapping

import orjson

from turnwire import v1 as pb
from turnwire_server.session.compacted import CONTEXT_LABEL
from turnwire_server.session.state import Briefing, Situation

_SIGNALS = "Facts from the application: "
_CHANGED_SIGNALS = "These facts from the application have changed, and null means that one no longer holds: "


def context_note(told: Briefing, now: Situation) -> pb.Message:
    """The note that brings the model up to date. It has no content if the model already is."""
    before = told.situation
    parts = [f"The skill {name} is no longer active." for name in sorted(before.skills.keys() - now.skills.keys())]
    for name, instructions in sorted(now.skills.items()):
        if told.instructions.get(name) != instructions:
            parts.append(f"The skill {name} is active.\n{instructions}")
        elif name not in before.skills:
            parts.append(f"The skill {name} is active again.\nFollow its instructions above.")
    if changed := _changes(before.signals, now.signals):
        heading = _CHANGED_SIGNALS if before.signals else _SIGNALS
        parts.append(heading + orjson.dumps(changed, option=orjson.OPT_SORT_KEYS).decode())
    return pb.Message(role=pb.ROLE_NOTE, label=CONTEXT_LABEL, content=[pb.Block(text=part) for part in parts])


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str | None]:
    return {key: now.get(key) for key in {*before, *now} if now.get(key) != before.get(key)}
