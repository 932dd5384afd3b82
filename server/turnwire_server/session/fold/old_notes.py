"""Reads a context note of formats 1 and 2, whose logs hold only its words. The wording here must never change."""

import json
import re

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import ContextNote
from turnwire_server.session.state import Situation

_SKILL = re.compile(r"The skill (?P<name>[^\n]+?) is (?P<status>active|active again|no longer active)\.(?:\n|\Z)")
_SIGNALS = re.compile("Facts from the application: |(These facts from the application have changed, .+? holds: )")
_NOTHING_APPLIES = "The skills, signals and pending confirmations noted earlier no longer apply."


def read(message: pb.Message, before: Situation) -> ContextNote:
    """The fields that the note would be logged with today."""
    skills, signals = set(before.skills), before.signals
    instructions = {}
    for text in (block.text for block in message.content):
        if skill := _SKILL.match(text):
            if skill["status"] == "active":
                instructions[skill["name"]] = text[skill.end() :]
            skills = skills - {skill["name"]} if skill["status"] == "no longer active" else skills | {skill["name"]}
        elif heading := _SIGNALS.match(text):
            # In format 1, other text may follow the JSON.
            stated, _ = json.JSONDecoder().raw_decode(text, heading.end())
            merged = {**signals, **stated} if heading[1] else stated
            signals = {key: value for key, value in merged.items() if value is not None}
        elif text == _NOTHING_APPLIES:
            return ContextNote()
    return ContextNote(skills=sorted(skills), instructions=instructions, signals=signals)
