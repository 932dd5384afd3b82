"""Finds tool rules that match no tool but nearly match one. Such a rule is off, and nothing else would say so."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from turnwire_server.policy.rules import ToolRule
from turnwire_server.util.tool_patterns import covers

TYPO_SIMILARITY = 0.8
_SEPARATORS = re.compile(r"[\s_.-]")


def near_misses(rules: Sequence[ToolRule], names: Collection[str], *, typos: bool) -> Iterator[str]:
    """A warning for each rule that misses one of these tools by a separator or, with `typos`, by a letter.

    A rule for another agent's tool can look like a typo, so those are for an operator and not for every run.
    """
    for rule in rules:
        # A rule that reads no result may pass every call, so each run that it applies to is told of a typo.
        for pattern in rule.requirement.patterns if rule.requirement else ():
            is_missed = not covers(pattern, *names)
            if is_missed and (close := _closest(pattern, names, typos or covers(rule.match, *names))):
                yield f"the rule {rule.label!r} reads the results of {pattern!r}, which is no tool; is {close!r} meant?"
    for pattern in dict.fromkeys(rule.match for rule in rules):
        if any(fnmatchcase(name, pattern) for name in names):
            continue
        if covered := next((name for name in names if covers(pattern, name)), None):
            if any(rule.grants for rule in rules if rule.match == pattern):
                yield f"the tool rule with match = {pattern!r} grants nothing to the tool {covered!r}; spell it exactly"
            continue
        if close := _closest(pattern, names, typos):
            yield (
                f"the tool rule with match = {pattern!r} does not apply to the tool {close!r}; "
                "if it is meant to, correct its spelling"
            )


def _closest(pattern: str, names: Collection[str], typos: bool) -> str:
    by_spelling = {_plain(name): name for name in names}
    close = [spelling for spelling in by_spelling if _matches_loosely(by_spelling[spelling], pattern)]
    if typos and not close:
        close = get_close_matches(_plain(pattern), by_spelling, 1, TYPO_SIMILARITY)
    return by_spelling[close[0]] if close else ""


def _matches_loosely(name: str, pattern: str) -> bool:
    # Without its separators, `get_*` would match `getaway`.
    return _plain(name) == _plain(pattern) or fnmatchcase(_snake_case(name), _snake_case(pattern.strip()))


def _plain(name: str) -> str:
    return _SEPARATORS.sub("", unicodedata.normalize("NFKC", name).casefold())


def _snake_case(name: str) -> str:
    return _SEPARATORS.sub("_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)).casefold()
