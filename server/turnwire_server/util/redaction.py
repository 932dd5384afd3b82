"""Takes keys and passwords out of text that will be logged, stored or shown."""

import re
from collections.abc import Iterable
from urllib.parse import quote

MASK = "***"
MATCHED_INSIDE_WORDS = 6
"""A shorter secret, such as a local server's key "x", is matched only as a whole word."""
_USER_IN_URL = re.compile(r"(?<=://)[^\s/@]+@")
_AUTH_SCHEMES = {"Basic", "Bearer"}


class Redactor:
    """Masks known secrets, as written or URL-encoded, and the user and password in any URL.

    A secret may be a list of keys or a header such as "Bearer KEY", so each of its words is masked by itself.
    Words under `min_length` are left alone, for callers whose "secrets" may be plain settings such as "1" or "true".
    """

    def __init__(self, secrets: Iterable[str], *, min_length: int = 1) -> None:
        words = {word for secret in secrets for word in re.split(r"[\s,]+", secret) if len(word) >= min_length}
        words -= _AUTH_SCHEMES
        words |= {quote(word, safe="", errors="replace") for word in words}
        # The longest comes first, in case one secret begins with another.
        patterns = [_pattern(word) for word in sorted(words, key=len, reverse=True)]
        self._secrets = re.compile("|".join(patterns)) if patterns else None

    def redact(self, text: str) -> str:
        if self._secrets is not None:
            text = self._secrets.sub(MASK, text)
        return _USER_IN_URL.sub(f"{MASK}@", text)


def _pattern(word: str) -> str:
    return re.escape(word) if len(word) >= MATCHED_INSIDE_WORDS else rf"(?<!\w){re.escape(word)}(?!\w)"
