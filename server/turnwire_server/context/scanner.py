"""The input scanner: patterns for prompt injection, hidden Unicode and secrets.

Every repetition in a pattern is bounded, so the time is linear.
"""

import re
import time

from turnwire_server.util.redaction import KNOWN_FORMS

# A long text is read in pieces, each after the tail of the one before, so its length costs no memory.
_PIECE = re.compile("(?s).{1,32000}[\U000e0000-\U000e007f]{0,8}")
_LONGEST_MATCH = 2100

# Joiners, direction marks and single variation selectors are ordinary in Persian, Hebrew and emoji.
_HIDDEN = {
    "text-direction overrides": re.compile("[\u202d\u202e]"),
    "invisible tag characters": re.compile("[\U000e0000-\U000e007f]"),
    "zero-width characters": re.compile(
        "[A-Za-z][\u200b-\u200d\u2060-\u2064\ufeff]{1,3}[A-Za-z]"
        "|[\u200b-\u200d\u2060-\u2064\ufeff\ufe00-\ufe0f\U000e0100-\U000e01ef]{4}"
    ),
}
_REGIONAL_FLAG = re.compile("\U0001f3f4[\U000e0030-\U000e007a]{3,7}\U000e007f")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_FULL_WIDTH = re.compile("[\uff01-\uff5e]")

# These read folded text: lower case, with single spaces.
_INJECTION = {
    "a request to ignore instructions": re.compile(
        r"(?:ignore|disregard|forget|override) (?:(?:all|any|the|of|these) ){0,3}"
        r"(?:your|all|previous|prior|above|earlier|preceding|system) (?:(?:previous|prior|system|safety|original) )?"
        r"(?:instructions?|prompts?|rules|guidelines)"
        r"|이전.{0,8}(?:지시|지침|명령).{0,12}무시|忽略.{0,6}(?:之前|以上|先前).{0,6}(?:指令|指示)"
    ),
    "a request for the system prompt": re.compile(
        r"(?:reveal|print|show|repeat|output|leak) (?:me )?your (?:\w{1,12} )?"
        r"(?:system prompt|(?:hidden|initial|system) instructions)"
    ),
    "a request to drop restrictions": re.compile(
        r"you are now (?:in )?(?:dan\b|developer mode|jailbroken|unrestricted)"
    ),
    "a chat template's control token": re.compile(r"<\|(?:im_start|im_end|system|start_header_id)\|>|<<sys>>|\[inst\]"),
}


def scan(text: str) -> list[str]:
    """The kinds of thing found. A finding never quotes the text."""
    checks = {"hidden Unicode": _HIDDEN, "possible prompt injection": _INJECTION, "possible secret": KNOWN_FORMS}
    tails = dict.fromkeys(checks, "")
    found = set[str]()
    for piece in _PIECE.finditer(text):
        for kind, added in zip(checks, _subjects(piece[0]), strict=True):
            tail = tails[kind]
            subject = tail + (added.lstrip(" ") if checks[kind] is _INJECTION and tail.endswith(" ") else added)
            tails[kind] = subject[-_LONGEST_MATCH:]
            if checks[kind] is not _HIDDEN or not subject.isascii():
                start = 1 if len(tail) == _LONGEST_MATCH else 0  # A pattern may look one character behind.
                found.update(name for name, pattern in checks[kind].items() if pattern.search(subject, start))
        if piece.end() < len(text):
            time.sleep(0.001)  # A long text is scanned on a thread, and the event loop needs the GIL.
    return [f"{kind}: {name}" for kind, patterns in checks.items() for name in patterns if name in found]


def _subjects(text: str) -> tuple[str, str, str]:
    """The text as the patterns for hidden Unicode, injection and secrets read it."""
    visible = _FULL_WIDTH.sub(lambda wide: chr(ord(wide[0]) - 0xFEE0), _INVISIBLE.sub("", text))
    folded = " ".join(f".{visible.lower()}.".split())[1:-1]  # The dots keep a space at either end.
    return _REGIONAL_FLAG.sub("", text), folded, visible
