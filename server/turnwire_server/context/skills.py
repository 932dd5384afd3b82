"""Skills in a run: the router that picks them, the tools that they lock, and the room that their instructions get."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from turnwire_server.context.tokens import clip, estimate_text
from turnwire_server.session.bound_tools import is_finder
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.skills.library import Broken, Skill
from turnwire_server.util.tool_patterns import covers

MAX_ROUTED_LENGTH = 100_000
"""Keywords are looked for in the start and the end of a longer input."""
MAX_ROUTED = 5
_NEVER_LOCKED = ("activate_skill", "read_skill_file")
"""The tools through which the model gets at skills."""
_OTHER_PROGRAMS_TOOL = re.compile(r"(Bash|Read|Write|Edit|Grep|Glob|WebFetch|WebSearch)(\(.*)?|mcp__.*")


def route(skills: Mapping[str, Skill], text: str, signals: Mapping[str, str]) -> list[str]:
    """The best few skills that score at all, best first."""
    half = MAX_ROUTED_LENGTH // 2
    text = _fold(text if len(text) <= MAX_ROUTED_LENGTH else f"{text[:half]} {text[-half:]}")
    stage = _fold(signals.get("stage", ""))
    category = _fold(signals.get("category", ""))
    scores = {
        name: min(60, 30 * sum(_mentions(text, word) for word in skill.keywords))
        + 20 * (stage in map(_fold, skill.stages))
        + 15 * (category in map(_fold, skill.categories))
        + 100 * (skill.hidden_from_model and f"{text} ".startswith(f"/{_fold(name)} "))
        for name, skill in skills.items()
        if not any(_mentions(text, word) for word in skill.negative_keywords)
    }
    partners = {partner for name in scores if scores[name] for partner in skills[name].co_activates}
    for name in partners & scores.keys():
        scores[name] += 10
    return sorted((name for name in scores if scores[name]), key=lambda name: (-scores[name], name))[:MAX_ROUTED]


def _fold(text: str) -> str:
    """Text in the form in which it is compared: lower case, composed, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text.casefold()).split())


def _mentions(text: str, keyword: str) -> bool:
    """Whether folded text holds a keyword.

    An ASCII keyword must be a whole word. Korean attaches particles and Chinese has no spaces, so others match
    anywhere.
    """
    keyword = _fold(keyword)
    if keyword not in text or not keyword.isascii():
        return keyword in text
    return re.search(rf"(?<![a-z0-9]){re.escape(keyword)}(?:e?s)?(?![a-z0-9])", text) is not None


def lock(tools: Sequence[BoundTool], skills: Mapping[str, Skill], broken: Sequence[Broken]) -> list[str]:
    """Gives each tool the skills that lock it. Returns a warning for each lock that rests on a misspelt name."""
    names = [{tool.definition.name, tool.origin_name} - {""} for tool in tools]
    # No skill can have such a name, and so none of these is ever active.
    claims = [(f"{each.name} [broken]", claim) for each in broken for claim in each.tools]
    claims += [(name, claim) for name, skill in skills.items() for claim in skill.tools]
    every_name = set().union(*names)
    unmatched = [(owner, claim) for owner, claim in claims if not _lists(claim, every_name)]
    found = []
    for tool, own_names in zip(tools, names, strict=True):
        if tool.definition.name in _NEVER_LOCKED or is_finder(tool):
            continue
        exact = [(owner, claim) for owner, claim in claims if _lists(claim, own_names)]
        # Any one of a tool's skills opens it, so a guess must not be added to a lock that is certain.
        guessed = [] if exact else [each for each in unmatched if any(_is_typo(each[1], name) for name in own_names)]
        tool.skills.extend(dict.fromkeys(owner for owner, _ in exact + guessed))
        found += [
            f"{skills[owner].path}: allowed-tools lists {claim}, which is no tool, so it locks {tool.definition.name}"
            for owner, claim in guessed
            if owner in skills
        ]
    return found


def _lists(claim: str, tools: Collection[str]) -> bool:
    return any(fnmatchcase(tool, claim) for tool in tools)


def _is_typo(claim: str, tool: str) -> bool:
    """Whether a claim misses a tool only by case, separators, arguments in brackets, or one slip of the keys."""
    if _OTHER_PROGRAMS_TOOL.fullmatch(claim):
        return False
    claim = claim.partition("(")[0]
    if covers(claim, tool):
        return True
    letters, name = (re.sub(r"[-_. ]", "", each.casefold()) for each in (claim, tool))
    # One slip from a short pattern such as `git_*` lie many tools that were not meant.
    if len(letters) < (6 if "*" in letters else 3):
        return False
    agreed = next((at for at, letter in enumerate(letters) if name[at : at + 1] != letter), len(letters))
    rest, unread = letters[agreed:], name[agreed:]
    swapped = rest[1:2] + rest[:1] + rest[2:]
    mended = ((unread, rest[1:]), (unread[1:], rest), (unread[1:], rest[1:]), (unread, swapped))
    return any(fnmatchcase(*pair) for pair in mended)


def warnings(skills: Mapping[str, Skill], tools: Collection[str]) -> list[str]:
    """Where skills that have loaded may not do what their authors meant, for an agent that has these tools."""
    found = [warning for skill in skills.values() for warning in skill.warnings]
    if doubtful := [_locks_of(skill, tools) for skill in skills.values() if _may_not_mean_to_lock(skill)]:
        found.append(
            "allowed-tools locks the tools that it lists until their skill is active. Unlike in other programs, "
            f"it neither approves them nor keeps the skill from using others. Check it in {', '.join(doubtful)}"
        )
    partners = {partner for skill in skills.values() for partner in skill.co_activates}
    idle = [name for name, each in skills.items() if not (each.has_hints or each.hidden_from_model or name in partners)]
    if idle and "activate_skill" not in tools:
        advice = "add activate_skill to the agent's builtin_tools, or give them keywords"
        found.append(f"nothing can activate these skills: {', '.join(idle)}; {advice}")
    return found


def _may_not_mean_to_lock(skill: Skill) -> bool:
    """Whether a skill with `allowed-tools` looks written for another program, where hints do not exist."""
    return bool(skill.tools) and (not skill.has_hints or any(map(_OTHER_PROGRAMS_TOOL.fullmatch, skill.tools)))


def _locks_of(skill: Skill, tools: Collection[str]) -> str:
    locked = [
        tool for tool in tools if tool not in _NEVER_LOCKED and any(fnmatchcase(tool, each) for each in skill.tools)
    ]
    return f"{skill.path} (it locks {', '.join(locked)})" if locked else str(skill.path)


@lru_cache(maxsize=64)
def instructions(active: tuple[Skill, ...], tokens: int) -> Mapping[str, str]:
    """The active skills' instructions, by name. If they do not all fit in `tokens`, the longest are cut.

    It is cached because every step asks, and counting is slow.
    """
    fitted: dict[str, str] = {}
    for skill in sorted(active, key=lambda skill: estimate_text(skill.body)):
        fitted[skill.name] = clip(skill.body, tokens // (len(active) - len(fitted)))
        tokens -= estimate_text(fitted[skill.name])
    return fitted
