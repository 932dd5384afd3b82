"""Turns a skill on in mid-run. The loop then appends its instructions as a note."""

from collections.abc import Collection

from turnwire import v1 as pb
from turnwire_server.tools.builtins.definition import define
from turnwire_server.tools.source import Answered, text_answer

DEFINITION = define(
    "activate_skill",
    "Activate one of the listed skills, to get its instructions and be able to use its tools.",
    {"name": {"type": "string", "description": "The skill's name"}},
    ["name"],
    intent="Activate the skill {name}",
    exclusive=True,
)


def activate(known: Collection[str], active: Collection[str], name: str) -> Answered:
    if name not in known:
        return no_such_skill(name, known)
    events = [] if name in active else [pb.Event(skills_changed=pb.SkillsChanged(names=sorted([*active, name])))]
    return text_answer(f"The skill {name} is active.", events=events)


def no_such_skill(name: str, known: Collection[str]) -> Answered:
    choice = f"The skills are: {', '.join(sorted(known))}." if known else "This agent has no skills."
    return text_answer(f"There is no skill {name[:100]!r}. {choice}", is_error=True)
