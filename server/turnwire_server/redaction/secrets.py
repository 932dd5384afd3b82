"""Finds keys and passwords: those of a known form, and those that stand where a credential does."""

from collections.abc import Iterator

import regex

from turnwire_server.util.redaction import KEY_NAMES, KNOWN_FORMS, credential_places

_NAMES = rf"{KEY_NAMES}|(?:access|api|auth|bearer|private|refresh)[_-]?token|secret|passw(?:or)?d"
"""A plain `token`, `key` or `code` is most often one that a tool needs back, such as that of a next page."""
_ASSIGNED = (rf"(?:{_NAMES})(?:=|:[ \t]?)(?=[^\s\d]{{0,64}}\d)", r"""[^\s"'&,;\\]{6,}""")
_WHOLE = {
    "a private key": r"{}(?:[ A-Z]*-----)(?:(?s:.){{0,16000}}?-----END [A-Z ]{{0,40}}-----|[\s\w+/=]*)",
    "a signed web token": r"(?<![\w-])[\w-]++{}[\w-]*",
    "a password in a URL": r"(?={})://[^:]*:\K[^@]*",
}
"""`KNOWN_FORMS` match only as much as tells what it is. Any other goes on to the end of its word."""
_PATTERNS = [
    regex.compile(_WHOLE.get(name, r"{}[\w-]*").format(f"(?:{form.pattern})"), regex.ASCII)
    for name, form in KNOWN_FORMS.items()
] + [
    regex.compile(rf"(?:{before})\K{secret}", regex.IGNORECASE)
    for before, secret in (*credential_places(_NAMES, "sig|pwd|pass|jwt"), _ASSIGNED)
]


def find(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _PATTERNS:
        for found in pattern.finditer(text, concurrent=True):
            yield found.span()
