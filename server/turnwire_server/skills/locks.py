"""Finds the tools that a SKILL.md means to lock, in text that may have any typo. It must err towards finding them."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from turnwire_server.skills.front_matter import FRONT_MATTER, bare_key

COMMAS = "[,，、;；،]"
KEY_SIMILARITY = 0.8
_KEY = re.compile(r"""[\s{"'-]*([a-z]{3,9}[-_ ]?[a-z]{3,6})["']?(\s*[:：=]|\s|$)(.*)""", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s)#.*")


def tool_patterns(text: str) -> list[str]:
    """The patterns in a value of `allowed-tools`, such as `pay, Bash(git add:*)`."""
    return re.findall(r"[^\s,(]+(?:\([^()]*\))?", re.sub(COMMAS, ",", text))


def written_locks(text: str) -> Iterator[tuple[int, str]]:
    """Each pattern under a key that is nearly `allowed-tools`, however it is indented, with that key's line."""
    key_line = key_depth = 0
    for number, line in enumerate((fenced[0] if (fenced := FRONT_MATTER.match(text)) else text).splitlines(), 1):
        value = _COMMENT.sub("", line)
        depth = len(line) - len(line.lstrip())
        # An indented line with no colon is prose in a description.
        if (entry := _KEY.match(value)) and (entry[2].strip() or not depth) and _is_the_key(entry[1]):
            key_line, key_depth, value = number, depth, entry[3]
        elif value.strip() and depth <= key_depth and not value.lstrip().startswith("- "):
            key_line = 0
        for word in tool_patterns(value) if key_line else ():
            if (pattern := word.strip("[]{}\"'")).strip("-+>|"):
                yield key_line, pattern


def _is_the_key(key: str) -> bool:
    bare = bare_key(key)
    # `disallowed-tools` is a key of other programs.
    return not bare.startswith("dis") and SequenceMatcher(None, bare, "allowedtools").ratio() >= KEY_SIMILARITY
